"""Who takes part in a study, each under a label and with settings of its own."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax

from submissions.core import Settings
from submissions.harness import field_name, fields_of, first_settings, is_number

from ... import spec
from ...errors import ShimError, did_you_mean
from ...workloads import example_batch
from .loading import builtin_names, load_submission
from .options import Options
from .presets import BASELINE, is_preset, preset_of, read_preset
from .search_space import Point, overridden
from .tuning import self_tuning_point, suited


@dataclasses.dataclass(frozen=True)
class Entrant:
    source: str  # A submission, the baseline or a settings file.
    hparams: Point = dataclasses.field(default_factory=dict)
    batch_size: int | None = None
    scaled: tuple[str, float] | None = None  # A key, and a factor on the value that it would have.

    def options(self, shared: Options, name: str, workload: spec.Workload) -> Options:
        """What is already tuned runs one trial under either ruleset."""
        preset = preset_of(self.source, name, workload) if is_preset(self.source) else None
        path = preset.submission_path if preset else self.source
        hparams = overridden(shared.hparams, self.hparams, load_submission(path).field_names)
        options = shared.but(submission_path=path, hparams=hparams, batch_size=self.batch_size)
        if preset:
            options = preset.under(options, name).but(tuning_ruleset="self")
            options.num_tuning_trials = options.tuning_search_space = None
        return _scaled(options, name, workload, *self.scaled) if self.scaled else options


def resolved(options: Options, name: str, workload: spec.Workload) -> Settings | None:
    """What a self-tuning trial would take its first step with, if it runs on the shared step."""
    submission = load_submission(options.submission_path)
    if submission.definition is None:
        return None
    point = self_tuning_point(submission, options.hparams)
    point = suited(point, options.but(tuning_ruleset="self"), submission, workload) or {}
    size = options.batch_size or submission.batch_size(name, workload)
    start = workload.init_model_fn(jax.random.PRNGKey(0))
    batch = example_batch(workload, size, options.data_dir)
    return first_settings(submission.definition, workload, point, *start, batch)


def _scaled(
    options: Options, title: str, workload: spec.Workload, key: str, factor: float
) -> Options:
    """For a decay rate such as a momentum's, the factor is on its distance from 1."""
    submission = load_submission(options.submission_path)
    name, point = field_name(key, submission.field_names), options.hparams
    value, is_decay = point.get(key), False
    if settings := submission.check(self_tuning_point(submission, point), "--hparam"):
        value = getattr(settings, name, None)
        value = getattr(resolved(options, title, workload), name, None) if value is None else value
        field = fields_of(type(settings)).get(name)
        key, is_decay = name, bool(field and field.is_decay_rate)
    if not (is_number(value) and value):
        raise ShimError(
            f"{submission.name} has {value!r} for {key}, which no factor changes. Choose a key "
            "that it has, or give that one a value with --hparam."
        )
    new = float(f"{1 - (1 - value) * factor if is_decay else value * factor:.12g}")
    new = round(new) if isinstance(value, int) and new >= 1 else new
    return options.but(hparams=overridden(point, {key: new}, submission.field_names))


def entrants_of(
    submissions: Sequence[str], overrides: Point, batch_sizes: Mapping[str, int]
) -> dict[str, Entrant]:
    """By label. Each gets the keys of `overrides` that begin with `LABEL:`, and its batch size."""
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
    return {x: Entrant(sources[x], points.get(x, {}), batch_sizes.get(x)) for x in sources}


def check_label(label: str) -> None:
    if Path(label).name != label or label.startswith("."):
        raise ShimError(f"The label {label!r} can't name a folder. Use a plain name.")


def label_of(source: str) -> str:
    if not is_preset(source):
        return load_submission(source).name
    return source if source == BASELINE else str(read_preset(source).name)


def _labelled(submissions: Sequence[str]) -> dict[str, str]:
    """By folder name, from `NAME`, `FILE.py`, `FILE.json`, `LABEL=any of these` or `all`."""
    entries: dict[str, str] = {}
    for item in (name for s in submissions for name in (builtin_names() if s == "all" else [s])):
        label, _, path = ("", "", item) if Path(item).exists() else item.rpartition("=")
        check_label(label := label or label_of(path))
        if entries.setdefault(label, path) != path:
            raise ShimError(f"Two submissions are named {label}. Tell them apart as LABEL=PATH.")
    return entries
