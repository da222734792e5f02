"""The step: the mean loss and its gradient on one batch, taken whole or in parts."""

import dataclasses
import logging
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .. import precision
from ..optim.chains import global_norm
from ..optim.dtypes import widened
from ..optim.trees import as_float
from .batch_norm import has_statistics, in_parts
from .fields import HyperparameterError
from .settings import Settings
from .workload import Batch, Logits, ModelState, Params, Updates, Workload, example_count, spec_of

_LOG = logging.getLogger(__name__)


class Gradient(NamedTuple):
    """The result of one forward and backward pass. The gradients are float32, and unscaled."""

    loss: jax.Array
    grads: Updates
    n_valid: jax.Array
    model_state: ModelState
    fp8_amax: jax.Array | None

    def norm(self) -> jax.Array:
        """Returns the global norm."""
        return global_norm(self.grads)


@dataclasses.dataclass(frozen=True)
class Objective:
    """The workload's mean loss, as a trial's settings and this step's scales make it."""

    workload: Workload
    settings: Settings
    loss_scale: precision.LossScale | None = None
    loss_scale_state: dict[str, jax.Array] | None = None
    fp8_ranges: jax.Array | None = None

    def forward(
        self, params: Params, batch: Batch, model_state: ModelState, rng: jax.Array
    ) -> tuple[Logits, ModelState]:
        """Runs the model in training mode and in float32. Returns its logits and its new state."""
        rate = self.settings.dropout_rate
        dropout: dict[str, float] = {} if rate is None else {"dropout_rate": rate}
        mode = spec_of(self.workload).ForwardPassMode.TRAIN

        def run(batch: Batch, rng: jax.Array) -> tuple[Logits, ModelState]:
            return self.workload.model_fn(
                params, batch, model_state, mode, rng, update_batch_norm=True, **dropout
            )

        most = self.settings.norm_batch_size
        return (
            in_parts(run, batch, rng, most)
            if most and has_statistics(model_state)
            else run(batch, rng)
        )

    def loss(self, logits: Logits, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """Returns the mean over the valid examples, or zero if there are none, and their number."""
        loss = self.workload.loss_fn(
            label_batch=batch["targets"],
            logits_batch=logits,
            mask_batch=batch.get("weights"),
            label_smoothing=self.settings.label_smoothing,
        )
        n_valid = jnp.asarray(loss["n_valid_examples"], jnp.float32)
        # Dividing here, and not each gradient afterwards, saves a pass over the parameters.
        return as_float(loss["summed"]) / jnp.where(n_valid > 0, n_valid, 1), n_valid

    def gradient(
        self, params: Params, batch: Batch, model_state: ModelState, rng: jax.Array
    ) -> Gradient:
        scaler, scale = self.loss_scale, self.loss_scale_state or {}

        def scaled_loss(
            params: Params, ranges: jax.Array | None
        ) -> tuple[jax.Array, tuple[jax.Array, jax.Array, ModelState]]:
            model = precision.autocast(self.forward, self.settings.precision, fp8_ranges=ranges)
            logits, new_state = model(params, batch, model_state, rng)
            loss, n_valid = self.loss(logits, batch)
            return scaler.scale(scale, loss) if scaler else loss, (loss, n_valid, new_state)

        differentiate = jax.grad(scaled_loss, argnums=(0, 1), has_aux=True)
        (grads, amax), (loss, n_valid, new_state) = differentiate(params, self.fp8_ranges)
        grads = scaler.unscale(scale, widened(grads)) if scaler else widened(grads)
        return Gradient(loss, grads, n_valid, new_state, amax)

    def accumulated_gradient(
        self, params: Params, batch: Batch, model_state: ModelState, rng: jax.Array
    ) -> Gradient:
        """Takes the batch in `grad_accumulation_steps` parts, to save memory.

        Each part is weighted by its valid examples, so uneven masks still give the batch's mean.
        """
        count = self.settings.grad_accumulation_steps
        if (parts := _split(batch, count)) is None:
            return self.gradient(params, batch, model_state, rng)

        def add(total: Gradient, inputs: tuple[Batch, jax.Array]) -> tuple[Gradient, None]:
            part = self.gradient(params, inputs[0], total.model_state, inputs[1])
            loss, grads = jax.tree.map(lambda t, x: t + part.n_valid * x, total[:2], part[:2])
            new_state = align(total.model_state, part.model_state)[1]
            amax = jax.tree.map(jnp.maximum, total.fp8_amax, part.fp8_amax)
            return Gradient(loss, grads, total.n_valid + part.n_valid, new_state, amax), None

        zero = jnp.zeros((), jnp.float32)
        grads, amax = jax.tree.map(jnp.zeros_like, (widened(params), self.fp8_ranges))
        nothing = Gradient(zero, grads, zero, model_state, amax)
        total, _ = jax.lax.scan(add, nothing, (parts, jax.random.split(rng, count)))
        factor = 1 / jnp.where(total.n_valid > 0, total.n_valid, 1)
        return total._replace(
            loss=total.loss * factor, grads=jax.tree.map(lambda g: g * factor, total.grads)
        )


def _split(batch: Batch, parts: int) -> Batch | None:
    """Stacks the parts along a new first axis, or gives `None` if the batch stays whole."""
    if parts == 1:
        return None
    if (size := example_count(batch)) is None:
        _LOG.warning(
            "This batch has no common example axis, as with packed graphs, so it is taken in one "
            "part. The gradient is the same, but grad_accumulation_steps saves no memory."
        )
        return None
    if size % parts:
        raise HyperparameterError(
            f"grad_accumulation_steps ({parts}) must divide the batch size ({size})."
        )
    # Every `parts`-th example, so that each part is spread over the devices as the batch is.
    return jax.tree.map(lambda x: x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1), batch)


def _by_path(tree: ModelState) -> dict[str, jax.Array]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def align(old: ModelState, new: ModelState) -> tuple[ModelState, ModelState]:
    """Gives two model states one structure, so that a step can choose between them.

    On their first call some models turn `{}` into `None`, a FrozenDict into a dict, or statistics
    of shape (n,) into (1, 1, n). Keeping the old form spares a second compile. If the leaves
    themselves changed, the new structure wins, and a leaf without an old value counts as zero.
    """
    before, after = _by_path(old), _by_path(new)
    form, paths = (old, before) if before.keys() == after.keys() else (new, after)
    kept, updated = [], []
    for path in paths:
        fits = path in before and jnp.size(before[path]) == jnp.size(after[path])
        kept.append(before[path] if fits else jnp.zeros_like(after[path]))
        updated.append(jnp.reshape(after[path], jnp.shape(kept[-1])))
    structure = jax.tree.structure(form)
    return jax.tree.unflatten(structure, kept), jax.tree.unflatten(structure, updated)


def stays_finite(old: ModelState, new: ModelState) -> jax.Array:
    """Returns false if any value of the aligned states was finite and no longer is."""
    verdicts = [
        jnp.all(jnp.isfinite(after) | ~jnp.isfinite(before))
        for before, after in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
        if jnp.issubdtype(jnp.result_type(after), jnp.inexact)
    ]
    return jnp.all(jnp.array(verdicts, bool))
