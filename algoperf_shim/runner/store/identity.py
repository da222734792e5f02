"""The one rule for "the same trial": the same code, data, hyperparameters, seed and budget.

A trial's number and the names of its folders are no part of it.
"""

import dataclasses
import json
import math
import re
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from submissions.core.hyperparameters import fields_of

from ...files import JsonObject, read_json, write_json
from ..plan.loading import LoadedSubmission
from ..plan.options import Options
from ..plan.search_space import Configuration
from ..plan.tuning import self_tuning_configuration
from ..trial.progress import CRASHED, SCHEDULE_OVER, STEP_LIMIT, Outcome
from .folders import is_discarded
from .versions import Version

_FILE = "identity.json"
_FORMAT_VERSION = 4
# A step limit is not among these, since a trial can go on under a higher one.
BUDGET = (
    "tuning_ruleset",
    "batch_size",
    "step_hint",
    "eval_period_steps",
    "eval_period_sec",
    "loader_sec",
)


def _text(value: object) -> str:
    """Returns canonical JSON, in which 0 equals 0.0 and the keys are sorted."""
    plain = json.dumps(value, default=lambda other: re.sub(" at 0x[0-9a-f]+", "", repr(other)))
    return json.dumps(json.loads(plain, parse_int=float), sort_keys=True)


@dataclasses.dataclass(frozen=True)
class Identity:
    """An identity holds all that determines a trial's result.

    The parts are canonical JSON, so that equal trials have equal identities.
    """

    version: Version | None  # It is not known for a trial of an earlier release.
    seed: int
    budget: str
    settings: str  # With every default filled in, for a submission on the shared step.

    def write(self, folder: Path) -> None:
        """Writes `identity.json`. An earlier release's content is kept under the key "earlier"."""
        before = read_json(folder / _FILE) if (folder / _FILE).exists() else {}
        earlier = before.get("earlier") if "format_version" in before else before
        content = {
            "format_version": _FORMAT_VERSION,
            "version": self.version and self.version._asdict(),
            "seed": self.seed,
            "budget": json.loads(self.budget),
            "settings": json.loads(self.settings),
        }
        write_json(folder / _FILE, content | ({"earlier": earlier} if earlier else {}))


def identity_of(
    version: Version,
    submission: LoadedSubmission,
    options: Options,
    configuration: Configuration | None,
) -> Identity:
    """Returns the identity of a trial. `options` must have their batch size filled in."""
    values = self_tuning_configuration(submission, {}) if configuration is None else configuration
    if settings := submission.check(values, "--hparam"):
        values = {name: getattr(settings, name) for name in fields_of(type(settings))}
    budget: JsonObject = {name: getattr(options, name) for name in BUDGET}
    budget |= {"stop_at_target": options.stop_at_target is not False, "timed": bool(options.timed)}
    # Under a step limit echoing is on only if asked for, even where it is the default.
    if (configuration or {}).get("echo_limit"):
        budget["asks_for_echoing"] = True
    return Identity(version, options.rng_seed or 0, _text(budget), _text(values))


def read_identity(folder: Path) -> Identity | None:
    """Returns the identity of the trial in a folder, or `None` if it has not begun."""
    found = read_json(folder / _FILE) if (folder / _FILE).exists() else {}
    if "format_version" in found:
        version = Version(**found["version"])
        return Identity(version, found["seed"], _text(found["budget"]), _text(found["settings"]))
    if not (folder / "flags_0.json").exists():
        return None
    return Identity(None, read_json(folder / "flags_0.json").get("rng_seed") or 0, "", "")


def read_outcome(folder: Path) -> Outcome | None:
    """Returns the outcome of the trial in a folder, or `None` if it has not ended."""
    try:
        return Outcome(**read_json(folder / "outcome.json"))
    except FileNotFoundError:
        return None


def write_outcome(folder: Path, outcome: Outcome) -> None:
    """Writes a trial's `outcome.json`."""
    write_json(folder / "outcome.json", dataclasses.asdict(outcome))


def is_finished(outcome: Outcome, max_global_steps: int | None) -> bool:
    """Returns whether a trial has nothing left to do under a step limit.

    One that a lower limit or its schedule ended goes on under a higher limit.
    """
    if outcome.ending == SCHEDULE_OVER:
        return outcome.steps >= (max_global_steps or 0)
    return outcome.ending != STEP_LIMIT or outcome.steps >= (max_global_steps or math.inf)


class Stored(NamedTuple):
    """A stored trial holds a folder's path, and the identity and the outcome in it."""

    folder: Path
    identity: Identity | None
    outcome: Outcome | None

    @property
    def number(self) -> int:
        """Returns the N of the folder `trial_N`."""
        return int(self.folder.name.removeprefix("trial_"))

    @property
    def is_result(self) -> bool:
        """Returns whether the trial has ended without a crash."""
        return bool(self.identity and self.outcome and self.outcome.ending != CRASHED)


def read_stored(folder: Path) -> Stored:
    """Reads the identity and the outcome of the trial in a folder."""
    return Stored(folder, read_identity(folder), read_outcome(folder))


def trial_folders(folder: Path, pattern: str = "") -> list[Path]:
    """Returns the trial folders in `folder`, or in its subfolders that match `pattern`."""
    paths = (p for p in folder.glob(f"{pattern}trial_*") if re.fullmatch(r"trial_\d+", p.name))
    kept = (path for path in paths if not is_discarded(path.parent))
    return sorted(kept, key=lambda path: (path.parent, len(path.name), path.name))


def stored_in(folder: Path, pattern: str = "") -> list[Stored]:
    """Reads the trials in `folder`, or in its subfolders that match `pattern`."""
    return [read_stored(path) for path in trial_folders(folder, pattern)]


def free_folder(folder: Path) -> Path:
    """Returns the first `trial_N` that a workload's folder does not have."""
    number = 1
    while (folder / f"trial_{number}").exists():
        number += 1
    return folder / f"trial_{number}"


def set_aside(trial: Stored) -> None:
    """Moves a trial that came to no result into a hidden folder beside it."""
    (hidden := trial.folder.with_name(".set_aside")).mkdir(exist_ok=True)
    shutil.move(trial.folder, tempfile.mkdtemp(dir=hidden))


def copy_result(source: Path, folder: Path) -> None:
    """Copies a trial's folder atomically."""
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
        shutil.copytree(source, Path(scratch, folder.name)).rename(folder)
