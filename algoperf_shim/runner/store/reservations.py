"""Lets several commands share a folder: each reserves the places of its trials while it runs."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import filelock
import msgspec

from . import identity as store
from .folders import claim
from .identity import Stored
from .labels import ExistingTrial, Place, TrialGroup, place_of, places_for

ALL_WORKLOADS = "*/study_*/*_jax/"
_FOLDER = ".commands"


@contextlib.contextmanager
def reserved(root: Path, wanted: Sequence[TrialGroup]) -> Iterator[dict[TrialGroup, Place]]:
    """Reserves a place for each group of trials, and yields the places.

    Trials there that crashed, or that no command will finish, are set aside to run again.
    """
    folder = root / _FOLDER
    with contextlib.ExitStack() as stack:
        with claim(folder, resume=True, overwrite=False, wait=True):
            planned = _of_running_commands(folder)
            stored = store.stored_in(root, ALL_WORKLOADS)
            places = places_for(wanted, [*planned, *filter(None, map(_as_existing, stored))])
            own = [ExistingTrial(place, one.identity, steps=0) for one, place in places.items()]
            path = Path(tempfile.mkdtemp(dir=folder))
            stack.enter_context(filelock.FileLock(path / "lock"))
            (path / "trials.json").write_bytes(msgspec.json.encode(own))
            in_use = {existing.place for existing in planned}
            _clear_up(stored, {place: one for one, place in places.items() if place not in in_use})
        yield places


def _as_existing(trial: Stored) -> ExistingTrial | None:
    if not (trial.identity and (place := place_of(trial.folder.parent))):
        return None
    steps = trial.outcome.steps if trial.outcome else 0
    return ExistingTrial(place, trial.identity, steps, counts=trial.is_result)


def _of_running_commands(folder: Path) -> list[ExistingTrial]:
    """Returns the trials that running commands have reserved, and removes stale reservations.

    The system frees a command's lock however it ends, so a free lock marks a stale one.
    """
    found = []
    for path in (path for path in folder.iterdir() if path.is_dir()):
        try:
            filelock.FileLock(path / "lock", timeout=0).acquire().lock.release()
        except filelock.Timeout:
            found += msgspec.json.decode(
                (path / "trials.json").read_bytes(), type=list[ExistingTrial]
            )
        else:
            for file in list(path.iterdir()):
                file.unlink()
            path.rmdir()
    return found


def _clear_up(stored: Sequence[Stored], places: Mapping[Place, TrialGroup]) -> None:
    for trial in stored:
        place = place_of(trial.folder.parent)
        if trial.is_result or place is None or place not in places:
            continue
        one, old = places[place], trial.identity
        may_go_on = old and old.version == one.identity.version
        if one.has_one_configuration:
            may_go_on = old == one.identity
        if not may_go_on:
            store.set_aside(trial)
        elif trial.outcome and any(trial.folder.glob("checkpoint_*.zip")):
            (trial.folder / "outcome.json").unlink()
        elif trial.outcome:
            store.set_aside(trial)
