"""The checks of a submission on a workload that the user names."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from ...declaring import PathLike
from ...runner.plan.loading import load_workload
from ...runner.plan.objects import Source
from ...runner.store import checkpoint
from ...runner.store.restore import restore
from ...runner.trial.calls import Calls
from ...runner.trial.compiles import compiles
from ...runner.trial.progress import Progress
from ...workloads import prepare_data
from ...workloads.batches import Batch
from .findings import Finding, Findings, Subject

_STEPS, _SAVED_AT = 8, 4


class OnWorkload:
    """Holds a short run on the user's workload, which all checks of that workload share."""

    def __init__(self, subject: Subject, source: Source, data_dir: PathLike | None) -> None:
        self.subject = subject
        name, self.workload = load_workload(source)
        self.data_dir = prepare_data(self.workload, data_dir)
        self.batch_size = subject.submission.batch_size(name, self.workload)

    def new_trial(self) -> Calls:
        """Returns a trial with fresh weights, from the same seed each time."""
        module, configuration = self.subject.submission.module, self.subject.configuration
        return Calls(module, self.workload, configuration, _key(0), _key(1))

    def queue(self, start: int) -> Iterator[Batch]:
        """Returns the training batches from this index on."""
        queue = self.workload._build_input_queue(_key(2), "train", self.data_dir, self.batch_size)
        return itertools.islice(queue, start, None)

    def train(self, trial: Calls, queue: Iterator[Batch], steps: range) -> list[str]:
        """Returns what the last step compiled, and leaves the trial ready to evaluate."""
        for step in steps:
            batch = trial.data_selection(queue, step, _key(step))
            with compiles() as compiled:
                trial.update_params(batch, step, _key(step), Progress().train_state)
            jax.block_until_ready(trial.params)
        trial.prepare_for_eval(steps.stop, _key(steps.stop))
        return compiled

    def run(self) -> None:
        """Trains, and keeps the state halfway and the weights at the end."""
        self.trial = trial = self.new_trial()
        self.start = _flat(trial.params)
        self.first_state = _flat(trial.model_state)
        queue = self.queue(0)
        self.train(trial, queue, range(_SAVED_AT))
        self.saved = jax.tree.map(_copied, trial.trees)
        self.compiled = self.train(trial, queue, range(_SAVED_AT, _STEPS))
        self.weights = _flat(trial.params)


def _key(number: int) -> jax.Array:
    return jax.random.PRNGKey(number)


def _copied(leaf: object) -> object:
    return leaf.copy() if isinstance(leaf, jax.Array) else leaf  # The next step donates it.


def _flat(tree: object) -> np.ndarray:
    leaves = (x for x in jax.tree.leaves(tree) if not _is_key(x))
    return np.concatenate([np.empty(0), *(np.ravel(x) + np.float64(0) for x in leaves)])


def _is_key(leaf: jax.Array) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)


def workload_training(run: OnWorkload) -> Findings:
    """Makes the short run, and checks that it trains and does not recompile."""
    run.run()
    if not np.isfinite(run.weights).all() or np.array_equal(run.weights, run.start):
        yield Finding(
            f"After {_STEPS} steps the weights have not moved, or are not finite.",
            "Look for NaN in the data and in the loss's gradient, and check the learning rate.",
        )
    if run.compiled:
        yield Finding(
            f"Step {_STEPS} still compiles {run.compiled[0]}.",
            "Give every batch one shape, and keep the form of the model's state.",
            is_failure=False,
        )
    if run.first_state.size and np.array_equal(_flat(run.trial.model_state), run.first_state):
        yield Finding(
            "The model has state, and training never changes it.",
            "If that is batch norm's, let it use the batch's statistics in training.",
            is_failure=False,
        )


def workload_evaluation(run: OnWorkload) -> Findings:
    """Checks that an evaluation is finite and repeatable, and reports the target's metric."""
    workload, trial = run.workload, run.trial
    first, second = (
        workload.eval_model(
            workload.eval_batch_size, trial.params, trial.model_state, key, run.data_dir, None, 0
        )
        for key in (_key(0), _key(1))
    )
    column = f"validation/{workload.target_metric_name}"
    if column not in first:
        yield Finding(
            f"An evaluation gives {', '.join(first)}, but not {column}.",
            "Return the metric that target_metric_name names.",
        )
    elif bad := [name for name, value in first.items() if not np.isfinite(value)]:
        yield Finding(f"{bad[0]} is not finite.", "Look for NaN in that split, or in the metric.")
    elif workload.has_reached_validation_target(first):
        yield Finding(
            f"The target is met after {_STEPS} steps, at {first[column]:.4g}.",
            "Set a harder one, and check its direction. This one can't tell optimizers apart.",
            is_failure=False,
        )
    if any(abs(first[name] - second[name]) > 1e-5 * abs(first[name]) for name in first):
        yield Finding(
            "Two evaluations of the same weights differ.",
            "Turn dropout and other noise off in evaluation: give the model an argument `train`.",
        )


def workload_checkpoints(run: OnWorkload) -> Findings:
    """Checks that a trial that resumes from a checkpoint ends with the same weights."""
    trial = run.new_trial()
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.save(Path(folder), _SAVED_AT, run.saved, {})
        saved = checkpoint.load_latest(Path(folder))
    assert saved is not None
    trial.trees = restore(saved, trial.trees)
    run.train(trial, run.queue(_SAVED_AT), range(_SAVED_AT, _STEPS))
    gap = np.linalg.norm(_flat(trial.params) - run.weights)
    if not gap <= 0.01 * np.linalg.norm(run.weights - run.start):
        yield Finding(
            "A resumed trial differs from an unbroken one.",
            "Let the batches depend on the seed alone, and keep all that changes in the state.",
        )


CHECKS = (workload_training, workload_evaluation, workload_checkpoints)
