"""A study's plan: one task for each submission, workload and seed, in the official layout."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from submissions.core import AdamSettings

from .. import spec
from ..errors import ShimError
from ..files import JsonObject
from ..workloads import SUITE, load_workload, prepare_data, workload_name
from . import records
from .config import run_config
from .experiment import is_finished, run_experiment
from .job import budget_of
from .loading import builtin_names, load_submission
from .loop import OnStep
from .progress import Outcome
from .tuning import trial_points

BASELINE = "tuned_nadamw"


@dataclasses.dataclass(frozen=True)
class StudyTask:
    """The trials that share a process, and so a compile. `options` are those of `run_config`."""

    title: str
    folder: Path
    trials: tuple[int, ...]
    options: JsonObject
    budget: float  # Each trial's, in seconds.

    def outcomes(self) -> dict[int, Outcome]:
        """Of the trials that need not run again."""
        found = {n: records.read_outcome(self.folder / f"trial_{n}") for n in self.trials}
        return {
            n: o for n, o in found.items() if o and is_finished(o, self.options["max_global_steps"])
        }

    def next_trial(self) -> int | None:
        return min(set(self.trials) - self.outcomes().keys(), default=None)

    def run(self, on_step: OnStep) -> None:
        config = run_config(**self.options, resume_last_run=True)
        run_experiment(config, lambda job, number: on_step, keep_going=True)


def plan(
    submissions: Sequence[str],
    workloads: Sequence[str],
    num_studies: int,
    max_steps_factor: float,
    options: JsonObject,
) -> list[StudyTask]:
    """Checks every submission, hyperparameter and data file, and writes nothing.

    Submissions take turns, so that a machine's drift in speed falls on all of them alike.
    """
    entries = _labelled(submissions)
    references = [name for item in workloads for name in (SUITE if item == "suite" else [item])]
    loaded = {workload_name(name): (name, load_workload(name)[1]) for name in references}
    for _, workload in loaded.values():
        prepare_data(workload, options["data_dir"])
    root, tasks = Path(options["experiment_dir"]).expanduser(), []
    for study in range(num_studies):
        for name, (reference, workload) in loaded.items():
            for label, path in entries.items():
                own = {
                    **options,
                    **(
                        _baseline(name, workload) if path == BASELINE else {"submission_path": path}
                    ),
                    "workload": reference,
                    "experiment_name": f"{label}/study_{study}",
                    "rng_seed": options["rng_seed"] + study,
                    "max_global_steps": options["max_global_steps"]
                    or max(int(max_steps_factor * workload.step_hint), 1),
                }
                folder = root / own["experiment_name"] / f"{name}_jax"
                tasks.append(
                    StudyTask(
                        f"{label} on {name}, study {study}",
                        folder,
                        _checked_trials(own, folder),
                        own,
                        budget_of(workload, own["tuning_ruleset"]),
                    )
                )
    return tasks


def _labelled(submissions: Sequence[str]) -> dict[str, str]:
    """By folder name, from `NAME`, `FILE.py`, `LABEL=either` or `all`."""
    entries: dict[str, str] = {}
    for item in (name for s in submissions for name in (builtin_names() if s == "all" else [s])):
        label, _, path = ("", "", item) if Path(item).exists() else item.rpartition("=")
        label = label or (path if path == BASELINE else load_submission(path).name)
        if Path(label).name != label or label.startswith("."):
            raise ShimError(f"The label {label!r} can't name a folder. Use a plain name.")
        if entries.setdefault(label, path) != path:
            raise ShimError(f"Two submissions are named {label}. Tell them apart as LABEL=PATH.")
    return entries


def _baseline(name: str, workload: spec.Workload) -> JsonObject:
    """Already tuned, so it runs one trial under either ruleset."""
    if not (tuned := getattr(workload, "baseline", None)):
        raise ShimError(f"{BASELINE} has settings for {', '.join(SUITE)}, but not for {name}.")
    one_trial = {"tuning_ruleset": "self", "num_tuning_trials": None, "tuning_search_space": None}
    # It was tuned without what nadamw sets for self-tuning, such as dropout.
    unset = {key: getattr(AdamSettings, key) for key in AdamSettings.SELF_TUNING}
    return {"submission_path": "nadamw", "hparams": unset | tuned, **one_trial}


def _checked_trials(options: JsonObject, folder: Path) -> tuple[int, ...]:
    config = run_config(**options)
    submission = load_submission(config.submission_path)
    if earlier := records.last_flags(folder):
        if earlier.get("hparams") != config.hparams:
            raise ShimError(
                f"{folder} was run with other --hparam values. Give these a folder of their own, "
                "with --submissions=LABEL=NAME."
            )
        records.inherit_flags(config, folder, submission.name)
    return tuple(trial_points(config, submission))
