"""Decides the ruleset and each trial's hyperparameters."""

import json
import logging
from pathlib import Path

from submissions.core.settings import takes_dropout_rate

from ... import spec
from ...errors import ShimError
from .loading import LoadedSubmission, hparams_dir
from .options import Options, Ruleset
from .search_space import Configuration, check_hparam_names, load_configurations, overridden

_LOG = logging.getLogger(__name__)
_EXTERNAL_ONLY = ("tuning_search_space", "hparam_start_index", "hparam_end_index")


def default_ruleset(options: Options, submission: LoadedSubmission) -> Ruleset:
    """Returns "external" if there is a search space or an override, and else "self"."""
    tunable = options.tuning_search_space or submission.search_space or options.hparams
    return "external" if tunable else "self"


def self_tuning_configuration(
    submission: LoadedSubmission, overrides: Configuration
) -> Configuration:
    """Returns the hyperparameters that self-tuning sets, with the overrides applied."""
    own = submission.definition.settings.SELF_TUNING if submission.definition else {}
    configuration = overridden(own, overrides, submission.field_names)
    submission.check(configuration, "--hparam")
    return configuration


def search_space_of(options: Options, submission: LoadedSubmission) -> Path | None:
    """Returns the path of the search space that was given, or else of the submission's own."""
    path = options.tuning_search_space or submission.search_space
    return Path(path).expanduser() if path else None


def adapt_to_workload(
    configuration: Configuration | None,
    options: Options,
    submission: LoadedSubmission,
    workload: spec.Workload,
) -> Configuration | None:
    """Returns a configuration without the dropout or label smoothing that a workload lacks.

    Only our own defaults are dropped. Label smoothing that the user asked for is refused.
    """
    smooths = getattr(workload, "smooths_labels", True)
    takes = {"dropout_rate": takes_dropout_rate(workload), "label_smoothing": smooths}
    lacking = {hparam for hparam, is_taken in takes.items() if not is_taken}
    space = None if options.tuning_ruleset == "self" else search_space_of(options, submission)
    is_ours = space is None or space.resolve().parent == hparams_dir()
    dropped = {hparam for hparam in lacking if is_ours and options.hparams.get(hparam) is None}
    if "label_smoothing" in lacking - dropped and (configuration or {}).get("label_smoothing"):
        raise ShimError(
            "label_smoothing would have no effect, since the workload's loss has no argument of "
            "that name. Add one, or remove the hyperparameter."
        )
    return configuration and {
        hparam: value for hparam, value in configuration.items() if hparam not in dropped
    }


def under_step_limit(
    configuration: Configuration | None, submission: LoadedSubmission, workload: spec.Workload
) -> Configuration | None:
    """Returns the hyperparameters with which a slow loader can't change a budget of steps.

    Echoing buys time, and on a small data set its extra updates overfit. So it is off unless the
    hyperparameters ask for it, and then an echo does not advance the schedule.
    """
    if submission.definition is None:
        return configuration
    given = self_tuning_configuration(submission, {}) if configuration is None else configuration
    if configuration is None and not takes_dropout_rate(
        workload
    ):  # Only as a default may it be unused.
        given.pop("dropout_rate", None)
    if given.get("echo_limit"):
        return {"echo_worth": 0.0, **given}
    return (
        {**given, "echo_limit": 0} if submission.definition.settings.echo_limit else configuration
    )


def trial_configurations(
    options: Options, submission: LoadedSubmission
) -> dict[int, Configuration | None]:
    """Returns each trial's checked configuration, by its number from 1."""
    overrides = dict(options.hparams)
    check_hparam_names(overrides, "--hparam")
    ignored = submission.definition.settings.IGNORED if submission.definition else {}
    for hparam in overrides.keys() & ignored.keys() - submission.field_names:
        raise ShimError(f"--hparam {hparam} would have no effect: {ignored[hparam]}. Remove it.")
    if options.tuning_ruleset == "self":
        asked = [name for name in _EXTERNAL_ONLY if getattr(options, name) is not None]
        if (options.num_tuning_trials or 1) > 1:
            asked.append("num_tuning_trials")
        if asked:
            raise ShimError(
                f"Self-tuning runs one trial and reads no search space. Remove --{asked[0]}, or "
                "pass --tuning_ruleset=external with a --tuning_search_space."
            )
        return {1: self_tuning_configuration(submission, overrides) if overrides else None}

    path = search_space_of(options, submission)
    if path is None and not overrides:
        raise ShimError(
            f"External tuning needs a search space, and {submission.name} comes with none. Pass "
            "--tuning_search_space=FILE, or --tuning_ruleset=self."
        )
    start = options.hparam_start_index or 0
    end = options.hparam_end_index
    count = options.num_tuning_trials or end or start + 1
    configurations = load_configurations(path, count, options.rng_seed or 0) if path else [{}]
    if len(configurations) < count:
        _LOG.warning(
            "%d trials were asked for, but %s has only %d.", count, path, len(configurations)
        )
    chosen: dict[int, Configuration | None] = {}
    for number, configuration in list(enumerate(configurations, 1))[start:end]:
        chosen[number] = overridden(configuration, overrides, submission.field_names)
        sources = [f"{path}, trial {number}"] if path else []
        if overrides:
            sources.append("--hparam")
        submission.check(chosen[number], ", with ".join(sources))
    if not chosen:
        raise ShimError(
            f"--hparam_start_index and --hparam_end_index select none of the {len(configurations)} "
            "trials. They count from 0, and the end is left out."
        )
    _warn_of_duplicates(chosen)
    return chosen


def _warn_of_duplicates(configurations: dict[int, Configuration | None]) -> None:
    first: dict[str, int] = {}
    pairs = [
        (n, first.setdefault(json.dumps(p, sort_keys=True), n)) for n, p in configurations.items()
    ]
    if duplicates := [pair for pair in pairs if pair[0] != pair[1]]:
        duplicate, original = duplicates[0]
        _LOG.warning(
            "Trial %d repeats the configuration of trial %d, and the %d trials try only %d "
            "configurations. To try each combination once, list them, or use "
            "`algoperf-shim tune --grid`.",
            duplicate,
            original,
            len(configurations),
            len(first),
        )
