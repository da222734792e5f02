"""A user's loss and metric: their shapes, their label smoothing and their defaults."""

import dataclasses
import logging
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ... import spec
from ...errors import ShimError
from ..batches import Split
from .calling import parameters_of

Measure = Callable[..., jax.Array]  # Of a batch's outputs and targets, for each example.

_LOG = logging.getLogger(__name__)
_ON_INTEGERS = optax.softmax_cross_entropy_with_integer_labels
_ON_ONE_HOT = optax.softmax_cross_entropy
_BINARY = optax.sigmoid_binary_cross_entropy


def _on_integers(logits: jax.Array, labels: jax.Array, label_smoothing: float) -> jax.Array:
    uniform = -jax.nn.log_softmax(logits).mean(-1)
    return (1 - label_smoothing) * _ON_INTEGERS(logits, labels) + label_smoothing * uniform


def _on_one_hot(logits: jax.Array, labels: jax.Array, label_smoothing: float) -> jax.Array:
    return _ON_ONE_HOT(logits, optax.smooth_labels(labels.astype(logits.dtype), label_smoothing))


def _binary(logits: jax.Array, labels: jax.Array, label_smoothing: float) -> jax.Array:
    smooth = (1 - label_smoothing) * labels.astype(logits.dtype) + label_smoothing / 2
    return _BINARY(logits, smooth)


_SMOOTHED = ((_ON_INTEGERS, _on_integers), (_ON_ONE_HOT, _on_one_hot), (_BINARY, _binary))


@dataclasses.dataclass(frozen=True)
class Criteria:
    loss: Measure  # It takes `label_smoothing` third.
    loss_type: spec.LossType
    metrics: dict[str, Measure]  # Those that are logged besides the loss.
    target_metric: str
    higher_is_better: bool


def summed(values: jax.Array, weights: jax.Array | None) -> dict[str, jax.Array]:
    """Each value counts once, so the mean is over tokens if there is a value for each."""
    values = values if values.dtype == jnp.float64 else values.astype(jnp.float32)
    weights = jnp.ones(len(values)) if weights is None else jnp.asarray(weights)
    if weights.shape != values.shape[: weights.ndim]:
        raise ShimError(
            f"The weights of a batch have shape {weights.shape}, and the loss or metric has "
            f"{values.shape}. Give one weight for each example, or one for each of those values."
        )
    weights = jnp.expand_dims(weights.astype(values.dtype), range(weights.ndim, values.ndim))
    weights = jnp.broadcast_to(weights, values.shape)
    masked = jnp.where(weights != 0, values, 0) * weights
    return {"summed": masked.sum(), "n_valid_examples": weights.sum(), "per_example": masked}


def widened(outputs: spec.Tensor) -> spec.Tensor:
    """A loss is taken in float32 at least, whatever the model computes in."""

    def widen(x: jax.Array) -> jax.Array:
        is_narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
        return x.astype(jnp.float32) if is_narrow else x

    return jax.tree.map(widen, outputs)


def criteria_of(
    loss: Measure,
    metric: str | Measure | None,
    higher_is_better: bool | None,
    outputs: spec.Tensor,
    batch: Split,
) -> Criteria:
    """`outputs` and `batch` are shapes, with a batch size that no other axis is likely to have."""
    if not callable(loss):
        raise ShimError(f"The loss is {loss!r}. Give a function of outputs and targets.")
    accuracy = _accuracy(loss, outputs, batch["targets"])
    smoothed = _with_smoothing(loss, warn=accuracy is not None)
    _check_shape(lambda o, t: smoothed(o, t, 0.0), "loss", outputs, batch)
    metrics = {"accuracy": accuracy} if accuracy else {}
    if callable(metric):
        if higher_is_better is None:
            raise ShimError("With a metric of your own, pass higher_is_better=True or False.")
        _check_shape(metric, "metric", outputs, batch)
        name = getattr(metric, "__name__", "")
        name = name if name.isidentifier() and name not in ("loss", "num_examples") else "metric"
        metrics[name] = metric
    elif (name := metric or next(iter(metrics), "loss")) not in (*metrics, "loss"):
        choices = " or ".join(map(repr, (*metrics, "loss")))
        raise ShimError(
            f"The metric is {name!r}. For these outputs and targets, give {choices}, or a function."
        )
    loss_type = (
        spec.LossType.SOFTMAX_CROSS_ENTROPY if accuracy else spec.LossType.MEAN_SQUARED_ERROR
    )
    if loss is _BINARY:
        loss_type = spec.LossType.SIGMOID_CROSS_ENTROPY
    higher = name != "loss" if higher_is_better is None else higher_is_better
    return Criteria(smoothed, loss_type, metrics, name, higher)


def check_labels(loss: Measure, outputs: spec.Tensor, splits: Iterable[Split]) -> None:
    """JAX would wrap a label that is out of range, or make its loss NaN."""
    for split in splits if loss is _ON_INTEGERS else ():
        labels, classes = split["targets"], outputs.shape[-1]
        labels = labels[split["weights"] != 0] if "weights" in split else labels
        if np.any((labels < 0) | (labels >= classes)):
            raise ShimError(
                f"The labels run from {labels.min()} to {labels.max()}, and the model has "
                f"{classes} outputs. Number the classes from 0, and give padding a weight of 0."
            )


def _with_smoothing(loss: Measure, warn: bool) -> Measure:
    if known := next((smoothed for plain, smoothed in _SMOOTHED if plain is loss), None):
        return known
    if "label_smoothing" in parameters_of(loss):
        return lambda outputs, targets, amount: loss(outputs, targets, label_smoothing=amount)
    if warn:
        _LOG.warning("The loss has no argument label_smoothing, so that key has no effect.")
    return lambda outputs, targets, amount: loss(outputs, targets)


def _accuracy(loss: Measure, outputs: Any, targets: Any) -> Measure | None:
    if loss is _BINARY:
        return lambda logits, labels: (logits > 0) == (labels.astype(jnp.float32) > 0.5)
    if loss is _ON_ONE_HOT:
        return lambda logits, labels: logits.argmax(-1) == labels.argmax(-1)
    if not (hasattr(outputs, "shape") and hasattr(targets, "shape")):
        return None
    has_classes = outputs.shape[:-1] == targets.shape and outputs.shape[-1] > 1
    if has_classes and jnp.issubdtype(targets.dtype, jnp.integer):
        return lambda logits, labels: logits.argmax(-1) == labels.astype(int)
    return None


def _check_shape(measure: Measure, what: str, outputs: spec.Tensor, batch: Split) -> None:
    size = len(jax.tree.leaves(batch)[0])

    def shown(tree: object) -> str:
        return str(jax.tree.map(lambda x: x.str_short(), tree)).replace("'", "")

    def attempt(outputs: spec.Tensor, batch: Split) -> None:
        types = (shown(jax.tree.map(jax.typeof, x)) for x in (outputs, batch["targets"]))
        given = "On outputs {} and targets {}, the".format(*types).replace(str(size), "batch")
        try:
            values = measure(widened(outputs), batch["targets"])
        except (TypeError, ValueError, AssertionError, IndexError) as error:
            reason = str(error).replace(str(size), "batch")
            raise ShimError(f"{given} {what} fails: {reason}") from error
        shape = getattr(values, "shape", ())
        if shape[:1] != (size,):
            raise ShimError(
                f"{given} {what} does not give a value for each example. Return an array whose "
                "first axis is the batch's, without taking its mean."
            )
        if size in shape[1:]:
            raise ShimError(
                f"{given} {what} pairs every example with every other. Give both the same shape."
            )
        summed(values, batch.get("weights"))

    jax.eval_shape(attempt, outputs, batch)
