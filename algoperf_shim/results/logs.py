"""Finds the trials under a folder: `SUBMISSION/study_N/WORKLOAD_FRAMEWORK/trial_N`."""

import dataclasses
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import ShimError
from ..files import JsonObject
from .tables import STEP, read_columns
from .targets import Target, known_targets, target_from

REPORT_NAME = "report.html"

_STUDY = re.compile(r"study_\d+")
_WORKLOAD = re.compile(r"(.+)_(?:jax|pytorch)(?:_[\d_-]+)?")  # Official runs may add a timestamp.
_TRIAL = re.compile(r"trial_(\d+)")


class Evaluation(NamedTuple):
    steps: float
    time: float
    value: float


@dataclasses.dataclass(frozen=True)
class Trial:
    submission: str
    study: str
    workload: str
    number: int
    folder: Path
    target: Target
    evaluations: list[Evaluation]
    outcome: JsonObject  # Empty for a trial of the official runner.

    def to_target(self, by: str) -> float:
        """The "time" or "steps" at the first evaluation that meets the target, or infinity."""
        reached = (e for e in self.evaluations if self.target.is_met_by(e.value))
        return next((getattr(evaluation, by) for evaluation in reached), math.inf)


@dataclasses.dataclass
class Logs:
    """`problems` has a sentence for all that was left out or looked wrong."""

    root: Path
    trials: list[Trial] = dataclasses.field(default_factory=list)
    targets: dict[str, Target] = dataclasses.field(default_factory=dict)
    problems: list[str] = dataclasses.field(default_factory=list)

    def note(self, path: Path, problem: str) -> None:
        self.problems.append(f"{path.relative_to(self.root)} {problem}.")

    def read_json(self, path: Path) -> JsonObject:
        try:
            value = json.loads(path.read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError):
            value = None
        if not isinstance(value, dict):
            self.note(path, "is damaged; it is ignored")
        return value if isinstance(value, dict) else {}


def read_logs(root: Path) -> Logs:
    """`root` holds submissions, or is one. Without `study_N` folders there is one study."""
    if not root.is_dir():
        raise ShimError(f"{root} is not a folder. Unpack an archive first, and name the folder.")
    logs, known = Logs(root), known_targets()
    is_submission = any(_STUDY.fullmatch(p.name) or _holds_trials(p) for p in _children(root))
    for submission in [root] if is_submission else _folders(logs, root):
        name, before = (
            submission.resolve().name if is_submission else submission.name,
            len(logs.trials),
        )
        for study, workload, folder in _workload_folders(logs, submission):
            for trial in _folders(logs, folder):
                if match := _TRIAL.fullmatch(trial.name):
                    _add_trial(logs, (name, study, workload, int(match[1])), trial, known)
                else:
                    logs.note(trial, "is not a trial_N folder; it is ignored")
        if len(logs.trials) == before:
            logs.note(submission, "holds no trial that can be scored; it is ignored")
    if not logs.trials:
        raise ShimError(
            f"{root} holds no logs. Name the folder with SUBMISSION/study_N/WORKLOAD_jax/trial_N "
            f"in it. {' '.join(logs.problems[:3])}"
        )
    return logs


def _children(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _folders(logs: Logs, parent: Path) -> Iterator[Path]:
    for path in _children(parent):
        if path.is_dir():
            yield path
        elif path != logs.root / REPORT_NAME:
            logs.note(path, "is a stray file; it is ignored")


def _holds_trials(path: Path) -> bool:
    """A submission's name may end in _jax too, so the name alone does not tell."""
    return bool(_WORKLOAD.fullmatch(path.name)) and any(path.glob("trial_*"))


def _workload_folders(logs: Logs, submission: Path) -> Iterator[tuple[str, str, Path]]:
    found: dict[tuple[str, str], Path] = {}
    for child in _folders(logs, submission):
        is_study = _STUDY.fullmatch(child.name)
        for folder in _folders(logs, child) if is_study else [child]:
            if not (match := _WORKLOAD.fullmatch(folder.name)):
                logs.note(folder, "is neither study_N nor WORKLOAD_FRAMEWORK; it is ignored")
                continue
            key = (child.name if is_study else "study_0", match[1])
            if key in found:
                logs.note(found[key], f"is ignored: {folder.name} has the same workload and study")
            found[key] = folder
    return ((study, workload, folder) for (study, workload), folder in found.items())


def _add_trial(
    logs: Logs, name: tuple[str, str, str, int], folder: Path, known: dict[str, Target]
) -> None:
    workload = name[2]
    recorded = target_from(logs.read_json(folder / "meta_data_0.json"))
    target = logs.targets.get(workload) or known.get(workload) or recorded
    if target is None:
        logs.note(folder, f"is ignored: no target is known for {workload}, or for its direction")
        return
    if recorded not in (None, target):
        logs.note(
            folder, f"ran with another target; it is scored by {target.metric} {target.value:g}"
        )
    logs.targets[workload] = target
    outcome = logs.read_json(folder / "outcome.json")
    if outcome.get("ending") == "crashed":
        logs.note(folder, f"crashed: {str(outcome.get('message')).rstrip('.')}")
    elif not outcome and "submission_name" in logs.read_json(folder / "flags_0.json"):
        logs.note(folder, "has not finished")
    logs.trials.append(Trial(*name, folder, target, _evaluations(logs, folder, target), outcome))


def _evaluations(logs: Logs, folder: Path, target: Target) -> list[Evaluation]:
    path, wanted = folder / "eval_measurements.csv", (STEP, "score", target.column)
    columns = read_columns(path, wanted, lambda problem: logs.note(path, problem))
    if missing := [name for name in wanted if name not in columns]:
        if columns:
            logs.note(path, f"has no {missing[0]} column; the trial counts as missing its target")
        return []
    rows = list(map(Evaluation, *columns.values()))
    timed = sorted(row for row in rows if 0 < row.time < math.inf and 0 < row.steps < math.inf)
    if len(timed) < len(rows):
        logs.note(
            path, f"has {len(rows) - len(timed)} rows without a time or a step; they are left out"
        )
    elif not rows:
        logs.note(path, "has no rows")
    return timed
