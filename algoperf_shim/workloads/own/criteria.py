"""A user's loss and metric: their shapes, their label smoothing and their defaults."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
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
    """The criteria of a workload are its loss and its metrics."""

    loss: Measure  # It takes `label_smoothing` third.
    loss_type: spec.LossType
    metrics: dict[str, Measure]  # Those that are logged besides the loss.
    target_metric: str
    higher_is_better: bool
    smooths: bool  # Whether `label_smoothing` reaches the loss.


def summed(values: jax.Array, weights: jax.Array | None) -> dict[str, jax.Array]:
    """Returns a batch's weighted sum and count, as `loss_fn` does.

    Each value counts once, so the mean is over tokens if there is a value for each token.
    """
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
    """Casts outputs of lower precision to float32, in which a loss is taken."""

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
    """Checks a user's loss and metric against the model's outputs, and fills in the defaults.

    `outputs` and `batch` are shapes, with a batch size that no other axis is likely to have.
    """
    if not callable(loss):
        raise ShimError(f"The loss is {loss!r}. Give a function of outputs and targets.")
    accuracy = _accuracy(loss, outputs, batch["targets"])
    smoothed = _with_smoothing(loss) or (lambda outputs, targets, amount: loss(outputs, targets))
    _check_labels_shape(loss, outputs, batch["targets"])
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
    return Criteria(smoothed, loss_type, metrics, name, higher, _with_smoothing(loss) is not None)


def check_labels(loss: Measure, outputs: spec.Tensor, split: Split) -> None:
    """Refuses labels out of range and negative weights, for which JAX would raise no error."""
    labels = split["targets"]
    weights = split.get("weights")
    if weights is not None and (weights < 0).any():
        raise ShimError("Some weights are below 0. Give padding a weight of 0, and the rest more.")
    rows = len(jax.tree.leaves(outputs)[0])
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), labels)
    if not _accuracy(loss, outputs, shapes):
        return
    is_by_label = weights is not None and weights.shape == labels.shape[: weights.ndim]
    if not (labels := labels[weights != 0] if is_by_label else labels).size:
        return
    span = f"The labels run from {labels.min()} to {labels.max()}"
    classes = outputs.shape[-1]
    if loss is _BINARY or loss is _ON_ONE_HOT:
        if labels.min() < 0 or labels.max() > 1:
            raise ShimError(f"{span}, and this loss takes them between 0 and 1. Convert them.")
        if loss is _ON_ONE_HOT and not np.allclose(labels.sum(-1), 1, atol=0.01):
            raise ShimError(
                "softmax_cross_entropy takes labels that sum to 1 for each example. Make them "
                "one-hot, and give padding a weight of 0."
            )
    elif labels.min() < 0 or labels.max() >= classes:
        raise ShimError(
            f"{span}, and the model has {classes} outputs. Number the classes from 0, and give "
            "padding a weight of 0."
        )


def _check_labels_shape(loss: Measure, outputs: Any, targets: Any) -> None:
    """Refuses class numbers in a column, which a dense loss would broadcast over all classes."""
    if (
        not (hasattr(outputs, "shape") and hasattr(targets, "shape"))
        or outputs.shape == targets.shape
    ):
        return
    is_dense = loss is _BINARY or loss is _ON_ONE_HOT
    is_column = targets.shape == (*outputs.shape[:-1], 1) and jnp.issubdtype(
        targets.dtype, jnp.integer
    )
    if is_column and not is_dense:
        logits = np.random.RandomState(0).randn(2, *outputs.shape[1:]).astype(np.float32)
        labels = jnp.ones((2, *targets.shape[1:]), targets.dtype)
        # `_check_shape` reports a loss that fails.
        with contextlib.suppress(TypeError, ValueError, AssertionError, IndexError):
            # A loss that broadcasts the label does not change when the classes are permuted.
            is_dense = outputs.shape[-1] > 1 and np.allclose(
                loss(jnp.asarray(logits), labels), loss(jnp.roll(logits, 1, -1), labels)
            )
    if is_dense:
        raise ShimError(
            f"This loss needs targets of the outputs' shape, {outputs.shape[1:]} for an example, "
            f"and they have {targets.shape[1:]}. Give both the same shape. Class numbers take no "
            "axis of their own, and softmax_cross_entropy_with_integer_labels."
        )


def _with_smoothing(loss: Measure) -> Measure | None:
    if known := next((smoothed for plain, smoothed in _SMOOTHED if plain is loss), None):
        return known
    if "label_smoothing" in parameters_of(loss):
        return lambda outputs, targets, amount: loss(outputs, targets, label_smoothing=amount)
    return None


def _pairs_all(measure: Measure, outputs: Any, targets: Any) -> bool:
    """Returns whether an axis of size 1 makes a measure compare each output with many targets."""
    if not (hasattr(outputs, "shape") and hasattr(targets, "shape")):
        return False
    own, other = ([size for size in x.shape if size != 1] for x in (outputs, targets))
    if outputs.shape == targets.shape or own != other:
        return False
    steps = jax.make_jaxpr(measure)(outputs, targets).jaxpr
    return _largest(steps) >= math.prod(own) * min(own) > math.prod(own)


def _largest(jaxpr: Any) -> int:
    inner = (_largest(x) for step in jaxpr.eqns for x in step.params.values() if hasattr(x, "eqns"))
    sizes = (getattr(x.aval, "size", 0) for step in jaxpr.eqns for x in step.outvars)
    return max([0, *inner, *sizes])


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
        if size in shape[1:] or _pairs_all(measure, widened(outputs), batch["targets"]):
            raise ShimError(
                f"{given} {what} pairs every example with every other. Give both the same shape."
            )
        summed(values, batch.get("weights"))

    jax.eval_shape(attempt, outputs, batch)
