"""Finds the trials under a folder: `SUBMISSION/study_N/WORKLOAD_FRAMEWORK/trial_N`."""

import dataclasses
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import ShimError
from ..files import JsonObject, parsing
from .divergence import DIVERGED, LOSSES, diverged_from
from .problems import Problem, in_brief
from .tables import STEP, read_columns
from .targets import OFFICIAL_BUDGETS, Target, known_targets, target_from

_EVALUATIONS = "eval_measurements.csv"
_MEASUREMENTS = "measurements.csv"  # It repeats the evaluations, among the rows of the steps.
_MAY_END_UNEVALUATED = ("crashed", "out of time", DIVERGED)
_UNFINISHED = "has not finished; it counts as missing its target"
_STUDY = re.compile(r"study_\d+")
_WORKLOAD = re.compile(r"(.+)_(?:jax|pytorch)(?:_[\d_-]+)?")  # Official runs may add a timestamp.
_TRIAL = re.compile(r"trial_(\d+)")
# What the runners, our commands and file managers leave beside the trials.
_EXPECTED = re.compile(
    r".*\.(log|json|html|pdf|svg|png|tex|md)|(scores|speedups|finals|\w+_to_targets)\.csv"
    r"|Thumbs\.db|desktop\.ini|__MACOSX"
)


class Evaluation(NamedTuple):
    """An evaluation holds the target's metric, with the step and the time of its measurement."""

    steps: float
    time: float
    value: float


@dataclasses.dataclass(frozen=True)
class Trial:
    """A trial holds what scoring and reports read from one `trial_N` folder."""

    submission: str
    study: str
    workload: str
    number: int
    folder: Path
    target: Target
    evaluations: list[Evaluation]
    outcome: JsonObject  # Empty for a trial of the official runner.
    ruleset: str | None  # As its flags record it.
    cut_short: bool  # It missed its target, and did not come to its proper end.
    facts: JsonObject = dataclasses.field(default_factory=dict)  # Its flags, and its version.
    losses: Sequence[float] = ()  # The validation loss at each evaluation, if it has one.
    schedule_steps: int | None = None  # The step at which its learning-rate schedule ends.
    metric_resolution: float = 0.0  # What one more correct example adds to an accuracy.

    @property
    def is_timed(self) -> bool:
        """Returns whether its seconds count, which they don't if it reused compiled programs."""
        return self.facts.get("timed") is not False

    @property
    def is_tuned_on_other_code(self) -> bool:
        """Returns whether its hyperparameters were tuned on another version of the code."""
        return bool(self.facts.get("tuned_on_other_code"))

    @property
    def seed(self) -> int | None:
        """Returns its seed, or `None` for the official runner, whose seeds are random."""
        return self.facts.get("rng_seed") if "submission_name" in self.facts else None

    @property
    def batch_size(self) -> int:
        """Returns its batch size, or 1 if that is not recorded."""
        return self.facts.get("batch_size") or 1

    @property
    def examples(self) -> int:
        """Returns the number of fresh examples that it trained on."""
        return self.outcome.get("steps", 0) * self.batch_size

    @property
    def echoed_batches(self) -> int:
        """Returns the number of echoed batches, which its steps and examples do not count."""
        return self.outcome.get("echoed_batches", 0)

    def hit(self) -> int | None:
        """Returns the index of the first evaluation that meets the target, if any does."""
        return next(
            (i for i, e in enumerate(self.evaluations) if self.target.is_met_by(e.value)), None
        )

    def to_target(self, by: str) -> float:
        """Returns the "time" or the "steps" that it took to meet the target, or infinity."""
        return math.inf if (hit := self.hit()) is None else getattr(self.evaluations[hit], by)

    def divergence_index(self) -> int | None:
        """Returns the index of the evaluation from which on it has diverged, if it has."""
        metrics = [evaluation.value for evaluation in self.evaluations]
        found = diverged_from(losses=self.losses, metrics=metrics)
        is_marked = self.evaluations and self.outcome.get("ending") == DIVERGED
        return 0 if found is None and is_marked else found

    def diverged(self) -> bool:
        """Returns whether it has diverged."""
        return self.divergence_index() is not None

    def final_loss(self) -> float:
        """Returns its last validation loss, or infinity if it diverged or crashed.

        A workload that reports no loss gives its metric, negated if higher is better.
        """
        if not self.evaluations or self.diverged() or self.outcome.get("ending") == "crashed":
            return math.inf
        sign = -1 if self.target.higher_is_better else 1
        last = self.losses[-1] if self.losses else sign * self.evaluations[-1].value
        return last if math.isfinite(last) else math.inf

    def final_metric(self) -> float:
        """Returns the target's metric at its last evaluation, or NaN without one."""
        return self.evaluations[-1].value if self.evaluations else math.nan

    def has_final_result(self) -> bool:
        """Returns whether it ended under our runner, and its evaluations go up to that end."""
        return "ending" in self.outcome and not _is_cut_off(self.evaluations, self.outcome)

    def was_pruned(self) -> bool:
        """Returns whether `tune` stopped it early for lagging."""
        return self.outcome.get("ending") == "stopped early"

    def is_of_a_search(self) -> bool:
        """Returns whether it belongs to a search, which leaves a search.json above the study."""
        return (self.folder.parents[2] / "search.json").is_file()

    def best_value(self) -> float:
        """Returns the best plausible value of the target's metric, or NaN without one."""
        values = (e.value for e in self.evaluations if not self.target.is_too_good(e.value))
        best = max if self.target.higher_is_better else min
        return best(filter(math.isfinite, values), default=math.nan)


@dataclasses.dataclass
class Logs:
    """The logs hold the trials below a folder, their targets, and the problems in reading them."""

    root: Path
    trials: list[Trial] = dataclasses.field(default_factory=list)
    targets: dict[str, Target] = dataclasses.field(default_factory=dict)
    problems: list[Problem] = dataclasses.field(default_factory=list)

    def note(self, path: Path, problem: str) -> None:
        """Records a problem with a file or a folder."""
        self.problems.append(Problem(str(path.relative_to(self.root)), problem))

    def read_json(self, path: Path) -> JsonObject:
        """Returns a file's JSON object, or an empty one if the file is missing or damaged."""
        try:
            with parsing(path):
                value = json.loads(path.read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            self.note(path, "is damaged; it is ignored")
        return value if isinstance(value, dict) else {}


def read_logs(root: Path) -> Logs:
    """Reads every trial below a folder.

    `root` holds submissions, or is one. Without `study_N` folders there is one study.
    """
    if not root.is_dir():
        raise ShimError(f"{root} is not a folder. Unpack an archive first, and name the folder.")
    logs = Logs(root)
    known = known_targets()
    is_submission = any(_STUDY.fullmatch(p.name) or _holds_trials(p) for p in _children(root))
    for submission in [root] if is_submission else _folders(logs, root):
        name = submission.resolve().name if is_submission else submission.name
        before = len(logs.trials)
        for (study, workload), folders in _workload_folders(logs, submission).items():
            _add_fullest(logs, (name, study, workload), folders, known)
        if len(logs.trials) == before:
            logs.note(submission, "holds no trial that can be scored; it is ignored")
    if not logs.trials:
        raise ShimError(
            f"{root} holds no logs. Name the folder with SUBMISSION/study_N/WORKLOAD_jax/trial_N "
            f"in it. {' '.join(list(in_brief(logs.problems))[:3])}"
        )
    return logs


def _children(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _is_expected(path: Path) -> bool:
    """Returns whether a path is an expected file, or a folder of saved tables or figures."""
    if path.is_file() or path.name == "__MACOSX":
        return bool(_EXPECTED.fullmatch(path.name))
    if not path.is_dir() or _TRIAL.match(path.name) or _WORKLOAD.fullmatch(path.name):
        return False
    inside = _children(path)
    return bool(inside) and all(p.is_file() and _is_expected(p) for p in inside)


def _folders(logs: Logs, parent: Path) -> Iterator[Path]:
    for path in itertools.filterfalse(_is_expected, _children(parent)):
        if path.is_dir():
            yield path
        else:
            logs.note(path, "is a stray file; it is ignored")


def _holds_trials(path: Path) -> bool:
    """Returns whether a path is a workload's folder. A submission's name may end in _jax too."""
    return bool(_WORKLOAD.fullmatch(path.name)) and any(path.glob("trial_*"))


def _workload_folders(logs: Logs, submission: Path) -> dict[tuple[str, str], list[Path]]:
    """Returns a submission's workload folders, by study and workload."""
    found: dict[tuple[str, str], list[Path]] = {}
    for child in _folders(logs, submission):
        is_study = _STUDY.fullmatch(child.name)
        for folder in _folders(logs, child) if is_study else [child]:
            if match := _WORKLOAD.fullmatch(folder.name):
                found.setdefault((child.name if is_study else "study_0", match[1]), []).append(
                    folder
                )
            else:
                logs.note(folder, "is neither study_N nor WORKLOAD_FRAMEWORK; it is ignored")
    return found


def _add_fullest(
    logs: Logs, name: tuple[str, str, str], folders: list[Path], known: dict[str, Target]
) -> None:
    """Adds the trials of the one folder, among several for a workload, with the most whole ones."""
    read = {folder: Logs(logs.root, targets=dict(logs.targets)) for folder in folders}
    for folder, part in read.items():
        for trial in sorted(_folders(part, folder), key=lambda path: len(path.name)):
            if match := _TRIAL.fullmatch(trial.name):
                _add_trial(part, (*name, int(match[1])), trial, known)
            else:
                part.note(trial, "is not a trial_N folder; it is ignored")

    def fullness(folder: Path) -> tuple[int, int, int, str]:
        begun = [trial for trial in read[folder].trials if trial.evaluations]
        whole = sum(not trial.cut_short for trial in begun)
        return whole, len(begun), len(read[folder].trials), folder.name

    *others, kept = sorted(folders, key=fullness)
    for folder in others:
        logs.note(folder, f"is ignored for another folder of its workload and study: {kept.name}")
    logs.trials += read[kept].trials
    logs.problems += read[kept].problems
    logs.targets |= read[kept].targets


def _add_trial(
    logs: Logs, name: tuple[str, str, str, int], folder: Path, known: dict[str, Target]
) -> None:
    submission, study, workload, number = name
    meta_data, flags, outcome = (
        logs.read_json(folder / f"{stem}.json") for stem in ("meta_data_0", "flags_0", "outcome")
    )
    is_ours = bool(outcome) or "submission_name" in flags
    if not (is_ours or (folder / _EVALUATIONS).exists()):
        logs.note(folder, f"has no {_EVALUATIONS}; it is left out, as on the leaderboard")
        return
    recorded = target_from(meta_data)
    earlier = logs.targets.get(workload)
    target = recorded or earlier or known.get(workload)
    if target is None:
        logs.note(folder, f"is ignored: no target is known for {workload}, or for its direction")
        return
    if earlier not in (None, target) and recorded:
        raise ShimError(
            f"{folder} ran to a target of {target.metric} {target.value:g}, and other trials on "
            f"{workload} to {earlier and earlier.value:g}. Score them in folders of their own."
        )
    target = logs.targets.setdefault(workload, target)
    evaluations, losses = _evaluations(logs, folder / _EVALUATIONS, target)
    interruption = None
    if _is_cut_off(evaluations, outcome):
        copies, copied_losses = _evaluations(Logs(logs.root), folder / _MEASUREMENTS, target)
        if _is_cut_off(copies, outcome):
            interruption = f"has a log that was cut off before its last step, {outcome['steps']:,}"
        else:
            logs.note(folder / _EVALUATIONS, f"was cut off; {_MEASUREMENTS} is read in its place")
            evaluations, losses = copies, copied_losses
    if outcome.get("ending") == "crashed":
        interruption = f"crashed: {str(outcome.get('message')).rstrip('.')}"
    reached = any(target.is_met_by(evaluation.value) for evaluation in evaluations)
    if not (reached or outcome):
        budget = meta_data.get("workload.max_allowed_runtime_sec", OFFICIAL_BUDGETS.get(workload))
        interruption = _UNFINISHED if is_ours else _interruption(folder, evaluations, budget)
    if interruption:
        logs.note(folder, interruption)
    cut_short = bool(interruption) and not reached
    identity = logs.read_json(folder / "identity.json")
    examples = meta_data.get("workload.num_validation_examples")
    is_counted = target.metric in ("accuracy", "error_rate") and isinstance(examples, int)
    if "schedule_steps" in outcome or not outcome:
        schedule_steps = outcome.get("schedule_steps")
    else:
        settings = (identity.get("settings") or {}) | logs.read_json(folder / "hparams.json")
        schedule_steps = _schedule_steps(meta_data.get("workload.step_hint"), settings)
    logs.trials.append(
        Trial(
            submission=submission,
            study=study,
            workload=workload,
            number=number,
            folder=folder,
            target=target,
            evaluations=evaluations,
            outcome=outcome,
            ruleset=flags.get("tuning_ruleset"),
            cut_short=cut_short,
            facts=flags | {"version": identity.get("version")},
            losses=losses,
            schedule_steps=schedule_steps,
            metric_resolution=1 / examples if is_counted and examples else 0.0,
        )
    )


def _is_cut_off(evaluations: list[Evaluation], outcome: JsonObject) -> bool:
    """Returns whether a log has lost rows. Our runner always evaluates at the last step."""
    if outcome.get("ending") in _MAY_END_UNEVALUATED:
        return False
    return (evaluations[-1].steps if evaluations else 0) < outcome.get("steps", 0)


def _schedule_steps(step_hint: object, settings: JsonObject) -> int | None:
    """Returns where the schedule ends, for logs of earlier releases that do not record it."""
    factor = settings.get("step_hint_factor") or 1
    if settings.get("schedule") in ("constant", "inverse"):  # These have no last step.
        return None
    if isinstance(step_hint, int | float) and isinstance(factor, int | float):
        return int(step_hint * factor)
    return None


def _interruption(folder: Path, evaluations: list[Evaluation], budget: object) -> str | None:
    """Returns a warning if a trial of the official runner seems to have been interrupted.

    That runner ends a trial's measurements with a row that has only the time.
    """
    path = folder / _MEASUREMENTS
    times = read_columns(path, ("score", "total_duration"), lambda problem: None)
    if times.get("score") and "total_duration" in times:
        closed = times["score"][-1] > 0 and math.isnan(times["total_duration"][-1])
        return None if closed else _UNFINISHED
    if evaluations and isinstance(budget, (int, float)) and evaluations[-1].time < budget / 2:
        return (
            f"ends after {evaluations[-1].time:,.0f} of its {budget:,.0f} s, so it may have been "
            "interrupted; it counts as missing its target"
        )
    return None


def _evaluations(logs: Logs, path: Path, target: Target) -> tuple[list[Evaluation], list[float]]:
    """Returns a log's evaluations, and the validation loss at each if the file has it."""
    if not path.exists():
        return [], []
    wanted = (STEP, "score", target.column)
    columns = read_columns(path, (*wanted, *LOSSES), lambda problem: logs.note(path, problem))
    if path.name == _MEASUREMENTS:
        columns = _evaluated_rows(columns)
    if missing := [name for name in wanted if name not in columns]:
        if columns:
            logs.note(path, f"has no {missing[0]} column; the trial counts as missing its target")
        return [], []
    rows = [
        Evaluation(steps, time, value)
        for steps, time, value in zip(
            columns[STEP], columns["score"], columns[target.column], strict=True
        )
    ]
    loss_column = next((columns[name] for name in LOSSES if columns.get(name)), [])
    losses = {id(row): loss for row, loss in zip(rows, loss_column, strict=False)}
    timed = sorted(row for row in rows if 0 < row.time < math.inf and 0 < row.steps < math.inf)
    if len(timed) < len(rows):
        count = f"{len(rows) - len(timed)} of {len(rows)}"
        logs.note(path, f"has rows without a time or a step, which are left out: {count}")
    elif not rows:
        logs.note(path, "has no rows")
    if false := next((row for row in timed if target.is_too_good(row.value)), None):
        where = f"{target.metric} {false.value:g} at step {false.steps:.0f}"
        logs.note(path, f"has a result that can't be true, and does not count: {where}")
    if back := next((b for a, b in itertools.pairwise(timed) if b.time < a.time), None):
        logs.note(path, f"has a time that runs backwards at step {back.steps:.0f}; check the file")
    return timed, [losses[id(row)] for row in timed if losses]


def _evaluated_rows(columns: dict[str, list[float]]) -> dict[str, list[float]]:
    """Keeps the rows that have a validation result."""
    results = [values for name, values in columns.items() if name.startswith("validation/")]
    kept = [not all(map(math.isnan, row)) for row in zip(*results, strict=True)]
    return {name: list(itertools.compress(values, kept)) for name, values in columns.items()}
