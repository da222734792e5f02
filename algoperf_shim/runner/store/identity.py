"""A trial is known by what it ran, and never by its number or its folder's name."""

import dataclasses
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from submissions.harness import fields_of

from ...files import JsonObject, read_json, write_json
from ..plan.loading import LoadedSubmission
from ..plan.options import Options
from ..plan.search_space import Point
from ..plan.tuning import self_tuning_point
from ..trial.progress import CRASHED, Outcome
from .folders import is_discarded
from .versions import Version

_FILE = "identity.json"
# With the batch size. A step limit is not among them, since a trial can go on under a higher one.
_BUDGET = ("tuning_ruleset", "step_hint", "eval_period_steps", "eval_period_sec", "loader_sec")


def _text(value: object) -> str:
    """0 and 0.0 are one value, and the order of keys means nothing."""
    plain = json.dumps(value, default=lambda other: re.sub(" at 0x[0-9a-f]+", "", repr(other)))
    return json.dumps(json.loads(plain, parse_int=float), sort_keys=True)


@dataclasses.dataclass(frozen=True)
class Identity:
    """The parts are canonical JSON, so that equal trials have equal identities."""

    version: Version | None  # A release before format version 2 recorded none.
    seed: int
    budget: str
    settings: str  # Resolved, if there is a version, and else as they were given.

    def write(self, folder: Path) -> None:
        parts = {"budget": json.loads(self.budget), "settings": json.loads(self.settings)}
        version = self.version and self.version._asdict()
        write_json(folder / _FILE, {"version": version, "seed": self.seed, **parts})


class Planned(NamedTuple):
    point: Point | None
    identity: Identity

    @property
    def identities(self) -> tuple[Identity, Identity]:
        """Its own, and what an earlier release's trial of the same point would have."""
        old = dataclasses.replace(self.identity, version=None, settings=_text(self.point))
        return self.identity, old


def _budget(flags: JsonObject) -> str:
    budget = {name: flags.get(name) for name in (*_BUDGET, "batch_size")}
    return _text(budget | {"stop_at_target": flags.get("stop_at_target") is not False})


def planned(
    version: Version, submission: LoadedSubmission, options: Options, point: Point | None
) -> Planned:
    """`options` have their batch size filled in."""
    values = self_tuning_point(submission, {}) if point is None else point
    if settings := submission.check(values, "--hparam"):
        values = {name: getattr(settings, name) for name in fields_of(type(settings))}
    budget = _budget(vars(options))
    return Planned(point, Identity(version, options.rng_seed or 0, budget, _text(values)))


def read_outcome(folder: Path) -> Outcome | None:
    path = folder / "outcome.json"
    return Outcome(**read_json(path)) if path.exists() else None


def write_outcome(folder: Path, outcome: Outcome) -> None:
    write_json(folder / "outcome.json", dataclasses.asdict(outcome))


def read_identity(folder: Path) -> Identity | None:
    """Returns `None` for a trial that has not begun."""
    if (folder / _FILE).exists():
        found = read_json(folder / _FILE)
        version = found["version"] and Version(**found["version"])
        return Identity(version, found["seed"], _text(found["budget"]), _text(found["settings"]))
    if not (folder / "flags_0.json").exists():
        return None
    flags, path = read_json(folder / "flags_0.json"), folder / "hparams.json"
    point = read_json(path) if path.exists() else None
    return Identity(None, flags.get("rng_seed") or 0, _budget(flags), _text(point))


class Stored(NamedTuple):
    folder: Path
    identity: Identity | None
    outcome: Outcome | None

    @property
    def number(self) -> int:
        return int(self.folder.name.removeprefix("trial_"))

    @property
    def is_result(self) -> bool:
        return bool(self.identity and self.outcome and self.outcome.ending != CRASHED)


def stored_in(folder: Path, pattern: str = "") -> list[Stored]:
    """The trials in a workload's folder, or in those below `folder` that match the pattern."""
    paths = (p for p in folder.glob(f"{pattern}trial_*") if re.fullmatch(r"trial_\d+", p.name))
    found = [
        Stored(p, read_identity(p), read_outcome(p)) for p in paths if not is_discarded(p.parent)
    ]
    return sorted(found, key=lambda trial: (trial.folder.parent, trial.number))


def set_aside(trial: Stored) -> None:
    """Moves a trial that came to no result into a hidden folder beside it."""
    (hidden := trial.folder.with_name(".set_aside")).mkdir(exist_ok=True)
    shutil.move(trial.folder, tempfile.mkdtemp(dir=hidden))


def copy_result(source: Path, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
        shutil.copytree(source, Path(scratch, folder.name)).rename(folder)


def study_numbers(trials: list[Stored], seeds: list[int]) -> dict[int, int]:
    """By seed. A seed keeps the `study_N` that it has, and a new one gets the first free number."""
    found: dict[int, int] = {}
    for trial in trials:
        if trial.identity and (match := re.fullmatch(r"study_(\d+)", trial.folder.parts[-3])):
            found.setdefault(trial.identity.seed, int(match[1]))
    for seed in seeds:
        found.setdefault(seed, min(set(range(len(found) + 1)) - set(found.values())))
    return found
