"""Who takes part in a study, each under a label and with settings of its own."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from .. import spec
from ..errors import ShimError, did_you_mean
from ..files import JsonObject
from ..workloads import SUITE
from .loading import builtin_names, load_submission
from .presets import Preset, Setting, is_preset, read_preset, without_self_tuning
from .search_space import Point, overridden

BASELINE = "tuned_nadamw"
TUNING_SEED = 100  # Studies count from 0, so theirs are fresh.

_LOG = logging.getLogger(__name__)
_ONE_TRIAL = {"tuning_ruleset": "self", "num_tuning_trials": None, "tuning_search_space": None}


@dataclasses.dataclass(frozen=True)
class Entrant:
    source: str | Preset  # A submission, the baseline or a settings file.
    for_all: Setting  # What is already tuned leaves this alone.
    own: Setting

    def options(self, name: str, workload: spec.Workload, seed: int) -> JsonObject:
        """Those of `run_config`. What is already tuned runs one trial under either ruleset."""
        preset = _baseline(name, workload) if self.source == BASELINE else self.source
        if isinstance(preset, str):
            return self._laid_over(self.for_all) | {"submission_path": preset}
        if seed == preset.tuning_seed:
            _LOG.warning(
                "%s was tuned on seed %d, so that study flatters it. Choose another --rng_seed.",
                preset.name,
                seed,
            )
        point, size = preset.by_workload.get(name, preset.general)
        point = overridden(without_self_tuning(load_submission(preset.submission_path)), point)
        path = {"submission_path": preset.submission_path}
        return self._laid_over(Setting(point, size)) | path | _ONE_TRIAL

    def _laid_over(self, base: Setting) -> JsonObject:
        return {
            "hparams": overridden(base.hparams, self.own.hparams),
            "batch_size": self.own.batch_size or base.batch_size,
        }


def _baseline(name: str, workload: spec.Workload) -> Preset:
    if not (tuned := getattr(workload, "baseline", None)):
        raise ShimError(
            f"{BASELINE} has settings for {', '.join(SUITE)}, but not for {name}. Run "
            "`algoperf-shim tune` for nadamw on it, and name the tuned.json that it writes."
        )
    return Preset(BASELINE, "nadamw", Setting(tuned), {}, TUNING_SEED, None)


def entrants_of(
    submissions: Sequence[str], overrides: Point, batch_sizes: Mapping[str, int]
) -> dict[str, Entrant]:
    """By label. A key of `overrides` may begin with `LABEL:`, and the label "" stands for all."""
    sources = _labelled(submissions)
    points: dict[str, Point] = {}
    for key, value in overrides.items():
        label, _, name = key.rpartition(":")
        points.setdefault(label, {})[name] = value
    for label in sorted({*points, *batch_sizes} - {"", *sources}):
        raise ShimError(
            f"No submission has the label {label!r}.{did_you_mean(label, sources)} The labels are "
            f"{', '.join(sources)}."
        )

    def setting(label: str) -> Setting:
        return Setting(points.get(label, {}), batch_sizes.get(label))

    return {label: Entrant(sources[label], setting(""), setting(label)) for label in sources}


def check_label(label: str) -> None:
    if Path(label).name != label or label.startswith("."):
        raise ShimError(f"The label {label!r} can't name a folder. Use a plain name.")


def _labelled(submissions: Sequence[str]) -> dict[str, str | Preset]:
    """By folder name, from `NAME`, `FILE.py`, `FILE.json`, `LABEL=any of these` or `all`."""
    entries: dict[str, str | Preset] = {}
    for item in (name for s in submissions for name in (builtin_names() if s == "all" else [s])):
        label, _, path = ("", "", item) if Path(item).exists() else item.rpartition("=")
        source = read_preset(path) if is_preset(path) else path
        if isinstance(source, Preset):
            label = label or source.name
        label = label or (path if path == BASELINE else load_submission(path).name)
        check_label(label)
        if entries.setdefault(label, source) != source:
            raise ShimError(f"Two submissions are named {label}. Tell them apart as LABEL=PATH.")
    return entries
