"""The checks that train the submission on the probe, and compare runs with a reference run."""

import itertools
from types import ModuleType

import jax
import numpy as np

from submissions.core.hyperparameters import as_mapping

from ... import spec
from ...runner.trial.compiles import compiles
from ...workloads.batches import Batch
from .findings import Finding, Findings, Subject
from .probe import Probe, ProbeTrial, batch_at, flat

# A difference below this fraction of the distance that the weights moved is never a finding.
_ROUNDING = 0.01
_STEPS, _PATIENT_STEPS = 12, 300
_REGULARISERS = {"dropout_rate": "workload.model_fn", "label_smoothing": "workload.loss_fn"}


class ReferenceRun:
    """The reference run trains on the probe without evaluating, and records what happens."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.probe = Probe()
        self.tolerance = _ROUNDING

    def run(self, steps: int) -> None:
        """Trains for so many steps, and records the weights, the statistics and the compiles."""
        self.steps = steps
        trial = self.new_trial()
        self.start = flat(trial.params)
        self.first_statistics = flat(trial.model_state)
        self.compiled = []
        self.form = jax.device_get((trial.params, trial.model_state))
        for _ in range(steps):
            with compiles() as names:
                trial.train(1)
            self.compiled.append(names)
        self.trained = flat(trial.params)
        self.trained_statistics = flat(trial.model_state)
        self.weights = flat(trial.evaluated().params)
        self.statistics = flat(trial.model_state)
        jax.effects_barrier()

    def new_trial(self, **changes: float) -> ProbeTrial:
        """Returns a fresh trial on the probe, with some hyperparameters changed."""
        configuration = (
            None
            if self.subject.configuration is None
            else {**self.subject.configuration, **changes}
        )
        return ProbeTrial(self.subject.submission.module, self.probe, configuration)

    def gap(self, weights: np.ndarray, expected: np.ndarray | None = None) -> float:
        """Returns ‖weights − expected‖ / ‖this run's final weights − its initial weights‖.

        `expected` defaults to this run's final weights.
        """
        distance = np.linalg.norm(weights - (self.weights if expected is None else expected))
        return float(np.nan_to_num(distance / np.linalg.norm(self.weights - self.start), nan=1))


def learning(reference: ReferenceRun) -> Findings:
    """Makes the reference run, and checks that the weights move downhill and stay finite."""
    reference.run(_STEPS)
    if np.array_equal(reference.weights, reference.start):  # It may update them only now and then.
        reference.run(_PATIENT_STEPS)
    if not np.isfinite(reference.weights).all():
        yield Finding(
            f"The weights are not finite after {reference.steps} steps on ordinary data.",
            "Look for a division by zero, as by a learning rate or a moment that starts at 0.",
        )
    elif np.array_equal(reference.weights, reference.start):
        yield Finding(
            f"The weights have not moved after {reference.steps} steps.",
            "Return the updated parameters from update_params, and check the learning rate.",
        )
    elif _climbs(reference):
        yield Finding(
            "It goes uphill: its steps point along the gradient, and not against it.",
            "Check the update's sign. `descend` and `optax.scale_by_learning_rate` both flip it.",
        )


def _climbs(reference: ReferenceRun) -> bool:
    """Returns whether the weights moved along the gradient. The loss can't tell in a warm-up."""
    probe = Probe()
    (params, state) = reference.form

    @jax.jit
    def gradient(batch: Batch) -> spec.ParameterContainer:
        def loss(weights: spec.ParameterContainer) -> jax.Array:
            logits, _ = probe.model_fn(
                weights,
                batch,
                state,
                mode=spec.ForwardPassMode.TRAIN,
                rng=jax.random.PRNGKey(0),
                update_batch_norm=True,
            )
            return probe.loss_fn(batch["targets"], logits, batch["weights"])["summed"]

        return jax.grad(loss)(params)

    uphill = sum(flat(gradient(batch_at(step))) for step in range(reference.steps))
    return bool(np.dot(uphill, reference.trained - reference.start) > 0)


def repeatability(reference: ReferenceRun) -> Findings:
    """Checks that the same seed gives the same weights.

    It also measures how much rounding changes the result, and sets the later checks' tolerance.
    """
    second = reference.new_trial().train(reference.steps).evaluated()
    if (gap := reference.gap(flat(second.params))) > _ROUNDING:
        yield Finding(
            f"A second trial with the same seed differs by {gap:.0%}.",
            "Trials share a process. Keep no state in the module, and draw only from `rng`.",
        )
    trial = reference.new_trial()
    trial.queue = ({**b, "inputs": np.nextafter(b["inputs"], np.float32(9))} for b in trial.queue)
    noise = reference.gap(flat(trial.train(reference.steps).evaluated().params))
    reference.tolerance = max(_ROUNDING, 3 * noise)


def recompiling(reference: ReferenceRun) -> Findings:
    """Checks that later steps compile nothing."""
    late = reference.compiled[reference.steps // 2 :]
    if sum(map(bool, late)) > len(late) // 2:
        name = next(names[0] for names in late if names)
        yield Finding(
            f"It compiles {name} again at each step.",
            "Define jitted functions once, outside update_params. Pass the step, the learning "
            "rate and all else that changes as ordinary arguments, not static ones.",
        )


def regularisation(reference: ReferenceRun) -> Findings:
    """Checks that the dropout rate and the label smoothing reach the workload."""
    subject = reference.subject
    for key, function in _REGULARISERS.items():
        fix = f"Pass {key} to {function}."
        declared = _declared(subject, key)
        if subject.configuration is not None:
            reference.new_trial(**{key: 0.125}).train(2)
            jax.effects_barrier()
            if 0.125 not in reference.probe.received[key]:
                what = "The search space sets" if declared else "A search space might set"
                yield Finding(f"{what} {key}, but the workload never gets it.", fix, bool(declared))
        elif declared and not any(reference.probe.received[key]):
            yield Finding(f"It sets {key} to {declared}, but the workload never gets it.", fix)


def _declared(subject: Subject, key: str) -> object:
    """Returns whether, or to what, the submission sets a regulariser.

    A self-tuning entry may keep the value in a constant, or in a mapping or an object of them.
    """
    if subject.configuration is not None:
        return key in subject.configuration
    if settings := subject.submission.check(None, "SELF_TUNING"):
        return getattr(settings, key)
    constants = vars(subject.submission.module)
    holders = (value for value in constants.values() if not isinstance(value, ModuleType))
    for holder in (constants, *holders):
        for name, value in (as_mapping(holder) or {}).items():
            if str(name).lower().strip("_") == key and isinstance(value, float) and value:
                return value
    return None


def batch_norm(reference: ReferenceRun) -> Findings:
    """Checks that batch norm trains on the batch, and that its statistics are updated."""
    if reference.probe.gradient_modes == {False}:
        yield Finding(
            "Gradients are taken with update_batch_norm=False, so batch norm trains on its running "
            "statistics and not on the batch's. Deep batch-norm models then barely learn.",
            "Pass update_batch_norm=True to model_fn, and return the state that it gives.",
        )
    if np.array_equal(reference.statistics, reference.first_statistics):
        yield Finding(
            "The batch-norm statistics are never updated.",
            "Return from update_params the state that model_fn gives with update_batch_norm=True.",
        )
    elif reference.gap(reference.trained) > _ROUNDING and np.array_equal(
        reference.statistics, reference.trained_statistics
    ):
        yield Finding(
            "prepare_for_eval changes the weights but not the batch-norm statistics.",
            "Unless those already belong to the evaluated weights, run a few batches through them.",
            is_failure=False,
        )


def evaluation(reference: ReferenceRun) -> Findings:
    """Checks that evaluations along the way do not change the result."""
    trial = reference.new_trial().train(reference.steps, evaluate_after=(1, 5, 9)).evaluated()
    if (gap := reference.gap(flat(trial.params))) > reference.tolerance:
        yield Finding(
            f"Three evaluations on the way change the result by {gap:.0%}.",
            "The next update_params gets what prepare_for_eval returned. Keep the training "
            "weights in the optimizer state, and go on from those.",
        )


def masked_batch(reference: ReferenceRun) -> Findings:
    """Checks that a batch without any valid example leaves the weights finite."""
    trial = reference.new_trial().train(3)
    empty = batch_at(0)
    empty["weights"][:] = 0
    trial.queue = itertools.chain([empty], trial.queue)
    if not np.isfinite(flat(trial.train(reference.steps).evaluated().params)).all():
        yield Finding(
            "One batch with no valid example turns the weights to NaN for good.",
            "Divide by jnp.maximum(n_valid_examples, 1), or skip such a step.",
        )
