"""Run configurations: the submissions of a command, each with its own hyperparameters."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax

from submissions.core import Settings
from submissions.core.features.output_layers import first_settings
from submissions.core.hyperparameters import field_name, fields_of, is_number
from submissions.core.settings import RunInfo, total_steps_of

from ... import spec
from ...errors import ShimError, did_you_mean
from ...rivals import RIVALS
from ...workloads import example_batch
from .accepting import several, submission_source
from .loading import builtin_names, load_submission
from .objects import Source
from .options import Options
from .search_space import Configuration, overridden
from .settings_files import BASELINE, SettingsFile, baseline_for, read_settings_file, tuned_rival
from .tuning import adapt_to_workload, self_tuning_configuration


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """A run configuration is a submission with the settings that a command runs it with."""

    source: Source
    settings_file: SettingsFile | None = None
    is_baseline: bool = False  # If true, each workload supplies its own tuned configuration.
    hparams: Configuration = dataclasses.field(default_factory=dict)
    batch_size: int | None = None
    # A hyperparameter's name, and a factor on the value that it would otherwise have.
    scaled: tuple[str, float] | None = None

    @property
    def is_configured(self) -> bool:
        """Returns whether it has tuned hyperparameters, from a settings file or as the baseline."""
        return self.is_baseline or self.settings_file is not None

    @property
    def label(self) -> str:
        """Returns its default label, which is its settings file's name or its submission's."""
        if self.is_configured:
            return str(self.settings_file.name) if self.settings_file else BASELINE
        return load_submission(self.source).name

    def settings_file_for(
        self, name: str | None, workload: spec.Workload | None
    ) -> SettingsFile | None:
        """Returns its tuned settings for a workload, or `None` if it has none."""
        return baseline_for(name, workload) if self.is_baseline else self.settings_file

    def check_workloads(self, names: Collection[str]) -> None:
        """Refuses the workloads that its settings file has no configuration for."""
        if self.settings_file:
            self.settings_file.check_workloads(names)

    def options(self, shared: Options, name: str, workload: spec.Workload) -> Options:
        """Returns its options on a workload. If it is tuned, they ask for one self-tuning trial."""
        hparams = overridden(shared.hparams, self.hparams, load_submission(self.source).field_names)
        options = shared.but(
            submission_path=self.source, hparams=hparams, batch_size=self.batch_size
        )
        if settings_file := self.settings_file_for(name, workload):
            options = settings_file.under(options, name).but(tuning_ruleset="self")
            options.num_tuning_trials = options.tuning_search_space = None
        if self.scaled is None:
            return options
        hparam, factor = self.scaled
        return _scaled(options, name, workload, hparam=hparam, factor=factor)

    def for_all_workloads(self, shared: Options) -> Options:
        """Returns its options as a leaderboard entry, which can't know its workload."""
        options = shared.but(submission_path=self.source)
        settings_file = self.settings_file_for(None, None)
        return settings_file.for_entry(options) if settings_file else options


def run_config_of(given: Any) -> RunConfig:
    """Returns the run configuration for a submission, a settings file or a result of `tune`.

    It also takes the names of the tuned baseline and rivals, such as `tuned_muon`.
    """
    if isinstance(run_config := getattr(given, "run_config", given), RunConfig):
        return run_config
    source = submission_source(given)
    if source == BASELINE:
        return RunConfig("nadamw", is_baseline=True)
    if source in [f"tuned_{rival}" for rival in RIVALS]:
        settings_file = tuned_rival(str(source).removeprefix("tuned_"))
    elif isinstance(source, str) and source.lower().endswith(".json"):
        settings_file = read_settings_file(source)
    else:
        return RunConfig(source)
    return RunConfig(settings_file.submission_path, settings_file)


def run_configs_of(
    submissions: Any, overrides: Configuration, batch_sizes: Mapping[str, int | None]
) -> dict[str, RunConfig]:
    """Returns the run configurations by label.

    Each gets the overrides that are named `LABEL:NAME`, and the batch size for its label.
    """
    run_configs = _labelled(submissions)
    configurations: dict[str, Configuration] = {}
    for hparam, value in overrides.items():
        label, _, name = hparam.rpartition(":")
        configurations.setdefault(label, {})[name] = value
    check_labels_exist({*configurations, *batch_sizes} - {""}, run_configs)
    return {
        label: dataclasses.replace(
            run_config, hparams=configurations.get(label, {}), batch_size=batch_sizes.get(label)
        )
        for label, run_config in run_configs.items()
    }


def without_labels(overrides: Configuration) -> Configuration:
    """Returns the overrides without a label, which apply to every submission."""
    return {hparam: value for hparam, value in overrides.items() if ":" not in hparam}


def check_labels_exist(asked: Collection[str], labels: Collection[str]) -> None:
    """Raises `ShimError` if one of the labels asked for is not among `labels`."""
    for label in sorted(set(asked) - set(labels)):
        raise ShimError(
            f"No submission has the label {label!r}.{did_you_mean(label, labels)} The labels are "
            f"{', '.join(labels)}."
        )


def check_label(label: str) -> None:
    """Raises `ShimError` if a label can't be the name of a folder."""
    if not label or Path(label).name != label or label.startswith("."):
        raise ShimError(f"The label {label!r} can't name a folder. Use a plain name.")


def _labelled(submissions: Any) -> dict[str, RunConfig]:
    """Returns the run configurations by label, expanding `LABEL=SUBMISSION` and `all`."""
    items = []
    for label, item in several(submissions):
        if label is None and isinstance(item, str) and item == "all":
            items += [(name, name) for name in builtin_names()]
        elif label is None and isinstance(item, str) and not Path(item).exists():
            items.append(item.rpartition("=")[::2])
        else:
            items.append((label or "", item))
    run_configs: dict[str, RunConfig] = {}
    for given_label, item in items:
        run_config = run_config_of(item)
        check_label(label := given_label or run_config.label)
        if run_configs.setdefault(label, run_config) != run_config:
            raise ShimError(
                f"Two submissions are named {label}. Tell them apart as LABEL=PATH, or in Python "
                "with a mapping from labels to submissions."
            )
    return run_configs


def resolved(options: Options, name: str, workload: spec.Workload) -> Settings | None:
    """Returns the settings of a self-tuning trial's first step, with every default filled in.

    It returns `None` for a submission that is not built on `Submission`.
    """
    submission = load_submission(options.submission_path)
    if submission.definition is None:
        return None
    size = options.batch_size or submission.batch_size(name, workload)
    batch = example_batch(workload, size, options.data_dir)
    configuration = _self_tuning_configuration(options, workload)
    params, model_state = _first_weights(workload)
    return first_settings(
        submission.definition.settings, configuration, workload, params, model_state, batch
    )


def resolved_for(settings: Settings, workload: spec.Workload, total_steps: int) -> Settings:
    """Returns the settings for a run of this length. It makes the model only if they ask for it."""
    run = RunInfo(total_steps, workload, settings.roles, lambda: _first_weights(workload)[0])
    return settings.resolve(run)


def _self_tuning_configuration(options: Options, workload: spec.Workload) -> Configuration:
    submission = load_submission(options.submission_path)
    configuration = self_tuning_configuration(submission, options.hparams)
    return (
        adapt_to_workload(configuration, options.but(tuning_ruleset="self"), submission, workload)
        or {}
    )


@functools.lru_cache(maxsize=1)
def _first_weights(workload: spec.Workload) -> spec.ModelInitState:
    return workload.init_model_fn(jax.random.PRNGKey(0))


def _value_in_use(options: Options, name: str, workload: spec.Workload, field: str) -> Any:
    """Returns the value that a hyperparameter resolves to, making the model only if needed."""
    submission = load_submission(options.submission_path)
    given = submission.check(_self_tuning_configuration(options, workload), "--hparam")
    assert given is not None
    settings = resolved_for(given, workload, total_steps_of(given, workload))
    value = getattr(settings, field, None)
    is_plain = isinstance(value, float)
    return value if is_plain else getattr(resolved(options, name, workload), field, None)


def _scaled(
    options: Options, title: str, workload: spec.Workload, hparam: str, factor: float
) -> Options:
    """Returns the options with one hyperparameter multiplied by a factor.

    For a β, such as a momentum's, the factor multiplies 1 − β.
    """
    submission = load_submission(options.submission_path)
    name = field_name(hparam, submission.field_names)
    configuration = options.hparams

    def with_value(value: object) -> Options:
        return options.but(
            hparams=overridden(configuration, {hparam: value}, submission.field_names)
        )

    value: Any = configuration.get(hparam)
    is_decay = False
    if settings := submission.check(
        self_tuning_configuration(submission, configuration), "--hparam"
    ):
        field = fields_of(type(settings)).get(name)
        hparam = name
        is_decay = bool(field and field.is_decay_rate)
        value = getattr(settings, name, None)
        if value is None and (value := _value_in_use(options, title, workload, name)):
            # Other hyperparameters may multiply a given value, as they have multiplied this one.
            multiplier = _value_in_use(with_value(value), title, workload, name) / value
            value = value if multiplier == 1 else value / multiplier
    if not (is_number(value) and value):
        raise ShimError(
            f"{submission.name} has {value!r} for {hparam}, which no factor changes. Choose a "
            "hyperparameter that it has, or give that one a value with --hparam."
        )
    new = float(f"{1 - (1 - value) * factor if is_decay else value * factor:.12g}")
    return with_value(round(new) if isinstance(value, int) and new >= 1 else new)
