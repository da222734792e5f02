"""Chooses the folders of a command's trials, so that nothing is pooled or overwritten.

A score takes all trials under one label for one submission, and all under one workload's name for
one workload. So another version of either gets a name of its own, such as `mine_v2`.
"""

import dataclasses
import itertools
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .identity import Identity

_LOG = logging.getLogger(__name__)


class Place(NamedTuple):
    """A place names the folder `LABEL/study_N/WORKLOAD_jax`."""

    label: str
    study: int
    workload: str

    def folder(self, root: Path) -> Path:
        """Returns this place's folder below `root`."""
        return root / self.label / f"study_{self.study}" / f"{self.workload}_jax"


def place_of(folder: Path) -> Place | None:
    """Returns the place of a workload's folder, or `None` if it is not in a study."""
    study = re.fullmatch(r"study_(\d+)", folder.parent.name)
    return study and Place(folder.parents[1].name, int(study[1]), folder.name.removesuffix("_jax"))


class ExistingTrial(NamedTuple):
    """An existing trial is one that is stored, or that a running command has planned."""

    place: Place
    identity: Identity
    steps: int  # Those that it took, or 0 while it has no result.
    counts: bool = True  # It is false for one that crashed or was abandoned.


@dataclasses.dataclass(frozen=True, eq=False)
class TrialGroup:
    """A group describes the trials of one label, workload and seed, which need a folder."""

    label: str
    workload: str
    identity: Identity  # The identity of the group's first trial.
    max_steps: int | None = None  # A search, whose trials differ in their budgets, has none.
    has_one_configuration: bool = False
    earlier_names: Collection[str] = ()  # Where trials of earlier releases ran this workload.


def places_for(
    wanted: Sequence[TrialGroup], existing_trials: Sequence[ExistingTrial]
) -> dict[TrialGroup, Place]:
    """Returns a place for each group, where its trials mix with no different ones."""
    counted = [existing for existing in existing_trials if existing.counts]
    names: dict[str, str] = {}
    for one in wanted:
        if one.workload not in names:
            others = {other.workload for other in wanted} - {one.workload}
            names[one.workload] = _workload_name(one, counted, taken=others | {*names.values()})
    labels: dict[str, str] = {}
    for label in dict.fromkeys(one.label for one in wanted):
        others = {one.label for one in wanted} - {label}
        own = [one for one in wanted if one.label == label]
        labels[label] = _label(own, names, counted, taken=others | {*labels.values()})
    places = {}
    known = list(existing_trials)
    for one in wanted:
        label, name = labels[one.label], names[one.workload]
        places[one] = Place(label, _study_number(one.identity.seed, label, name, known), name)
        known.append(ExistingTrial(places[one], one.identity, steps=0))
    return places


def _versions_of(name: str, taken: Collection[str]) -> Iterator[str]:
    every = itertools.chain([name], (f"{name}_v{number}" for number in itertools.count(2)))
    return (candidate for candidate in every if candidate not in taken)


def _workload_name(
    one: TrialGroup, existing_trials: Sequence[ExistingTrial], taken: Collection[str]
) -> str:
    def is_same(existing: ExistingTrial) -> bool:
        if (version := existing.identity.version) is None:
            return existing.place.workload in one.earlier_names
        return (
            one.identity.version is not None and version.workload == one.identity.version.workload
        )

    versions = _versions_of(one.workload, taken)
    for name in itertools.chain(sorted(one.earlier_names), versions):
        if all(
            is_same(existing) for existing in existing_trials if existing.place.workload == name
        ):
            break
    if name != one.workload and name not in one.earlier_names:
        _LOG.warning(
            "The earlier results on %s are of another version of its code, data or target, and "
            "they stay as they are. This version goes by the name %s.",
            one.workload,
            name,
        )
    return name


def _label(
    wanted: Sequence[TrialGroup],
    names: dict[str, str],
    existing_trials: Sequence[ExistingTrial],
    taken: Collection[str],
) -> str:
    def difference(label: str) -> str | None:
        pairs = itertools.product(wanted, (x for x in existing_trials if x.place.label == label))
        found = (_difference(one, names[one.workload], existing) for one, existing in pairs)
        return next(filter(None, found), None)

    asked = wanted[0].label
    label = next(x for x in _versions_of(asked, taken) if not difference(x))
    if label != asked:
        _LOG.warning(
            "The earlier results of %s have %s, and they stay as they are. This version has the "
            "label %s.",
            asked,
            difference(asked),
            label,
        )
    return label


def _difference(one: TrialGroup, workload: str, existing: ExistingTrial) -> str | None:
    """Returns what keeps the wanted trials from joining one that has their label."""
    new, old = one.identity, existing.identity
    if not (new.version and old.version):
        return "the code of an earlier release"
    if (old.version.code, old.version.plugin) != (new.version.code, new.version.plugin):
        return "another version of the code"
    if one.max_steps is None:  # The files that a search writes name each workload once.
        is_namesake = re.fullmatch(rf"{re.escape(one.workload)}(_v\d+)?", existing.place.workload)
        is_other = is_namesake and existing.place.workload != workload
        return "another version of the workload" if is_other else None
    if existing.place.workload != workload:
        return None
    if old.budget != new.budget or existing.steps > one.max_steps:
        return "another batch size or budget"
    is_other = one.has_one_configuration and old.settings != new.settings
    return "other hyperparameters" if is_other else None


def _study_number(
    seed: int, label: str, workload: str, existing_trials: Sequence[ExistingTrial]
) -> int:
    """Returns the N of the `study_N` that a seed already has, or else the first free one."""
    here = [x for x in existing_trials if (x.place.label, x.place.workload) == (label, workload)]
    blocked = {x.place.study for x in here if x.identity.seed != seed}
    same = (x.place.study for x in (*here, *existing_trials) if x.identity.seed == seed)
    in_use = {existing.place.study for existing in existing_trials}
    free = (number for number in itertools.count() if number not in in_use)
    return next(number for number in itertools.chain(same, free) if number not in blocked)
