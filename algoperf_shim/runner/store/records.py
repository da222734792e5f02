"""The JSON files that describe a trial, and what a resumed run takes from them."""

import importlib.metadata
import logging
import math
import platform
from collections.abc import Collection
from pathlib import Path

import jax

from submissions import __version__
from submissions.core.hyperparameters import field_name, plain
from submissions.core.settings import PRECISION_KEYS

from ... import spec
from ...errors import ShimError
from ...files import JsonObject, read_json, write_json
from ..plan.job import Job
from ..plan.loading import LoadedSubmission
from ..plan.options import Options
from ..plan.search_space import Configuration, overridden
from .folders import is_discarded
from .identity import BUDGET

_LOG = logging.getLogger(__name__)
# A resumed run keeps these: another value would make it a different experiment.
_INHERITED = ("rng_seed", *BUDGET, "stop_at_target", "timed")
# It keeps each of these groups unless it is given a flag of that group.
_REPLACEABLE = (
    ("data_dir",),
    ("tuning_search_space",),
    ("num_tuning_trials", "hparam_start_index", "hparam_end_index"),
)
_CHANGEABLE = (
    # These depend on the machine.
    *PRECISION_KEYS,
    "sharding",
    "echo_limit",
    "echo_buffer",
    # These change only what is logged.
    "log_period",
    "diagnostics_period",
)
_WORKLOAD_FACTS = (
    "target_metric_name",
    "validation_target_value",
    "test_target_value",
    "step_hint",
    "max_allowed_runtime_sec",
    "eval_period_time_sec",
    "num_train_examples",
    "num_validation_examples",
)


def last_flags(folder: Path) -> JsonObject | None:
    """Returns the flags of the latest start of any trial in a workload's folder."""
    starts = folder.glob("trial_*/flags_*.json")
    latest = max(starts, key=lambda path: (path.stat().st_mtime_ns, path.name), default=None)
    return None if latest is None or is_discarded(folder) else read_json(latest)


def inherit_flags(options: Options, folder: Path, submission: LoadedSubmission) -> None:
    """Fills in what the last run used, and refuses flags that contradict it."""
    if (saved := last_flags(folder)) is None:
        _LOG.warning("There is nothing to resume in %s; starting from the beginning.", folder)
        return
    if "submission_name" not in saved:
        raise ShimError(f"{folder} was written by the official runner. Resume it with that one.")
    given = {
        "submission_name": submission.name,
        **{name: getattr(options, name) for name in _INHERITED},
    }
    saved = {"timed": True} | saved  # A release without this flag timed every trial.
    for name, value in given.items():
        begun = saved.get(name) is not False if name == "stop_at_target" else saved.get(name)
        if value is not None and value != begun:
            raise ShimError(
                f"{folder} was started with {name} {begun}, not {value}. Resume it as it "
                "was, or choose another --experiment_name."
            )
    vars(options).update({name: saved.get(name) for name in _INHERITED})
    for names in _REPLACEABLE:
        if all(getattr(options, name) is None for name in names):
            vars(options).update({name: saved.get(name) for name in names})
    begun_with = _still_known(saved.get("hparams", {}), submission.field_names)
    options.hparams = overridden(begun_with, options.hparams, submission.field_names)


def _still_known(saved: Configuration, fields: Collection[str]) -> Configuration:
    """Leaves out the hyperparameters that the submission no longer has, so that it can resume."""
    return {
        hparam: x
        for hparam, x in saved.items()
        if not fields or field_name(hparam, fields) in fields
    }


def resumed_configuration(
    folder: Path,
    self_tuned: Configuration | None,
    asked: Configuration | None,
    overrides: Configuration,
    fields: Collection[str],
) -> Configuration | None:
    """Returns the configuration with which a trial resumes.

    It keeps the hyperparameters that it began with, except for those in `_CHANGEABLE`.
    """
    if not (folder / "flags_0.json").exists():
        return asked
    path = folder / "hparams.json"
    saved = read_json(path) if path.exists() else None
    if saved and (gone := saved.keys() - _still_known(saved, fields).keys()):
        _LOG.warning("The trial goes on without %s, which the submission lacks.", sorted(gone))
        saved = _still_known(saved, fields)
    if saved is None and asked is not None:
        saved = self_tuned  # A trial without hyperparameters ran with those of self-tuning.
    if saved is not None:
        saved |= {k: v for k, v in (asked or {}).items() if k in _CHANGEABLE}
    changed = [k for k, v in (asked or {}).items() if (k, v) not in (saved or {}).items()]
    if refused := [hparam for hparam in changed if hparam in overrides]:
        raise ShimError(
            f"{folder} began with another {refused[0]}, which can't change in mid-trial. Remove "
            "that --hparam, or choose another --experiment_name."
        )
    if changed:
        _LOG.warning(
            "Keeping %s, though the search space now differs in %s.", path, ", ".join(changed)
        )
    return saved


def times_started(folder: Path) -> int:
    """Returns how often the trial in a folder has been started or resumed."""
    return len(list(folder.glob("flags_*.json")))


def write_start(
    folder: Path, job: Job, configuration: Configuration | None, options: Options
) -> None:
    """Writes a trial's hyperparameters, and numbered flags and metadata for this start."""
    count = times_started(folder)
    if configuration is not None:
        write_json(folder / "hparams.json", configuration)
    else:  # A start that was cut short may have left one.
        (folder / "hparams.json").unlink(missing_ok=True)
    write_json(folder / f"meta_data_{count}.json", _meta_data(job))
    flags = {
        **options.as_flags(),
        "batch_size": job.batch_size,
        "submission_name": job.submission.name,
    }
    for name in ("tuning_search_space", "data_dir"):  # A resume may start in another folder.
        flags[name] = flags[name] and str(Path(flags[name]).expanduser().absolute())
    write_json(folder / f"flags_{count}.json", flags)
    (folder / "outcome.json").unlink(missing_ok=True)


def write_tuning(folder: Path, options: Options) -> None:
    """Notes how a finished trial's configuration was found, if that has changed since it ran."""
    path = folder / "flags_0.json"
    names = ("tuned_with", "tuned_on_other_code")
    flags = read_json(path)
    tuning = {name: getattr(options, name) for name in names}
    if any((flags.get(name) or None) != (value or None) for name, value in tuning.items()):
        write_json(path, flags | tuning)


def _meta_data(job: Job) -> JsonObject:
    facts = {f"workload.{name}": plain(getattr(job.workload, name)) for name in _WORKLOAD_FACTS}
    higher = higher_is_better(job.workload)
    return {
        **facts,
        **({} if higher is None else {"workload.higher_is_better": higher}),
        **{
            f"{name}_version": importlib.metadata.version(name) for name in ("jax", "optax", "flax")
        },
        "algoperf_submissions_version": __version__,
        "rng_seed": job.seed,
        "device_kind": jax.devices()[0].device_kind,
        "device_count": jax.device_count(),
        "process_count": jax.process_count(),
        "os_platform": platform.platform(),
        "python_version": platform.python_version(),
    }


def higher_is_better(workload: spec.Workload) -> bool | None:
    """Returns whether a workload's metric should be high, or `None` if that is unknown.

    A workload does not declare it, so this asks whether an infinite value meets its target.
    """
    column = f"validation/{workload.target_metric_name}"
    try:
        return bool(workload.has_reached_validation_target({column: math.inf}))
    except KeyError:
        return None
