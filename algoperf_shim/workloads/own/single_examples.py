"""Refuses a source whose items are single examples, where batches are expected.

Shapes give most of them away as they are read. They can't tell a sequence with a target at each
position from a batch with a target for each example.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from ... import spec
from ...errors import ShimError
from ..base import QUICK_COMPILE
from ..batches import Split, size_of, take
from .arrays import BATCH_THEM
from .calling import ForwardPass
from .models import Functions

_ROWS = 8  # Of the batch that the model is tried on.


def check_not_tokens(examples: Split, batch_size: int) -> None:
    """Refuses inputs that could as well be one sequence of tokens as a batch of single tokens."""
    inputs = examples["inputs"]
    if isinstance(inputs, np.ndarray) and inputs.ndim == 1 and inputs.dtype.kind in "iu":
        raise ShimError(
            f"The first item of data has {batch_size} integers as its inputs, which may be one "
            f"sequence or a batch. {BATCH_THEM} If each integer is an example, give the inputs "
            "and the targets a second axis, as x[:, None] does."
        )


def check_not_sequences(functions: Functions, inputs: spec.Tensor) -> None:
    """Refuses items that the model itself treats as single examples.

    Such a model mixes an item's rows, as attention and convolution do, and keeps the items of a
    stack apart. One that mixes the examples of a batch on purpose mixes those of a stack too.
    """
    rows = np.random.RandomState(0).randint(size_of(inputs), size=(2, _ROWS, _ROWS))
    if not _mixes_rows(functions, inputs, rows[:, 0]):
        return
    try:
        is_for_stacks = not _mixes_rows(functions, inputs, rows)
    except Exception:  # The user's model may refuse the extra axis in any way.
        return
    if is_for_stacks:
        raise ShimError(
            "data must give batches, but the model treats each of its items as one example: the "
            f"outputs for one row depend on the other rows. {BATCH_THEM}"
        )


def _mixes_rows(functions: Functions, inputs: spec.Tensor, rows: np.ndarray) -> bool:
    """Returns whether, in evaluation, the first or last row's outputs depend on those between.

    Args:
        functions: The model.
        inputs: The examples' inputs.
        rows: Two batches of indices into `inputs`.
    """
    edited = rows[0].copy()
    edited[1:-1] = rows[1, 1:-1]
    batches = [take(inputs, index) for index in (rows[0], edited)]
    key = jax.random.PRNGKey(0)
    jit = functools.partial(jax.jit, compiler_options=QUICK_COMPILE)
    init = functions.init if functions.has_weights else jit(functions.init)
    params, state = init(key, batches[0])

    @jit
    def outputs_of(params: spec.Tensor, state: spec.Tensor, batch: spec.Tensor) -> spec.Tensor:
        params = jax.tree.map(_perturbed, params)
        return jax.tree.leaves(functions.apply(params, state, batch, ForwardPass(False, key))[0])

    before, after = (jax.device_get(outputs_of(params, state, batch)) for batch in batches)
    return any(
        not np.allclose(a[[0, -1]].astype(complex), b[[0, -1]].astype(complex), equal_nan=True)
        for a, b in zip(before, after, strict=True)
        if a.shape[:1] == (_ROWS,)
    )


def _perturbed(weights: spec.Tensor) -> spec.Tensor:
    """Perturbs weights, since a layer that starts at zero would hide the layers before it."""
    pattern = jnp.sin(jnp.arange(weights.size, dtype=jnp.float32)).reshape(weights.shape)
    return weights + (0.02 * pattern).astype(weights.dtype)
