"""A study's plan: one task for each submission, workload and seed, in the official layout."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from .. import spec
from ..errors import ShimError
from ..files import JsonObject
from ..workloads import SUITE, load_workload, prepare_data, workload_name
from . import records
from .config import run_config
from .entrants import Entrant
from .experiment import is_finished, run_experiment
from .job import budget_of, rescaled
from .loading import load_submission
from .loop import OnStep
from .progress import Outcome
from .tuning import trial_points


@dataclasses.dataclass(frozen=True)
class StudyTask:
    """The trials that share a process, and so a compile. `options` are those of `run_config`."""

    title: str
    folder: Path
    trials: tuple[int, ...]
    options: JsonObject
    budget: float  # Each trial's, in seconds.

    @property
    def expected_trials(self) -> int:
        return len(self.trials)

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


def load_workloads(
    references: Sequence[str], data_dir: str | None
) -> dict[str, tuple[str, spec.Workload]]:
    """By name, each with the reference that loads it again. Their data is checked."""
    found: dict[str, str] = {}
    for reference in (name for r in references for name in (SUITE if r == "suite" else [r])):
        if found.setdefault(name := workload_name(reference), reference) != reference:
            raise ShimError(f"Two workloads are named {name}. Give each a file of its own name.")
    loaded = {name: (reference, load_workload(reference)[1]) for name, reference in found.items()}
    for _, workload in loaded.values():
        prepare_data(workload, data_dir)
    return loaded


def plan(
    entrants: Mapping[str, Entrant],
    workloads: Sequence[str],
    num_studies: int,
    max_steps_factor: float,
    options: JsonObject,
) -> list[StudyTask]:
    """Checks every submission, hyperparameter and data file, and writes nothing.

    Submissions take turns, so that a machine's drift in speed falls on all of them alike.
    """
    loaded = load_workloads(workloads, options["data_dir"])
    root, tasks = Path(options["experiment_dir"]).expanduser(), []
    for study in range(num_studies):
        for name, (reference, workload) in loaded.items():
            for label, entrant in entrants.items():
                own = {
                    **options,
                    "workload": reference,
                    "experiment_name": f"{label}/study_{study}",
                    "rng_seed": (seed := options["rng_seed"] + study),
                    **entrant.options(name, workload, seed),
                }
                own |= _in_examples(own, name, workload)
                steps = max_steps_factor * own.get("step_hint", workload.step_hint)
                own["max_global_steps"] = options["max_global_steps"] or max(int(steps), 1)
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


def _in_examples(options: JsonObject, name: str, workload: spec.Workload) -> JsonObject:
    """At another batch size, the horizon and the evaluations keep their place in the data."""
    if not options["batch_size"]:
        return {}
    usual = load_submission(options["submission_path"]).batch_size(name, workload)
    steps = {"step_hint": workload.step_hint}
    if not (options["eval_period_steps"] or options["eval_period_sec"]):
        steps["eval_period_steps"] = getattr(workload, "eval_period_steps", 0)
    return {key: rescaled(n, usual, options["batch_size"]) for key, n in steps.items() if n}


def _checked_trials(options: JsonObject, folder: Path) -> tuple[int, ...]:
    config = run_config(**options)
    submission = load_submission(config.submission_path)
    if earlier := records.last_flags(folder):
        if any(earlier.get(key) != config[key] for key in ("hparams", "step_hint")):
            raise ShimError(
                f"{folder} was run with other hyperparameters or another batch size. Give these a "
                "folder of their own, with --submissions=LABEL=NAME."
            )
        records.inherit_flags(config, folder, submission.name)
    return tuple(trial_points(config, submission))
