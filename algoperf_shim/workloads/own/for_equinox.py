"""An Equinox module, which takes one example, as a pure function of a batch."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from ... import spec
from ...errors import ShimError
from .calling import ForwardPass, call

# A module, or the pair that `eqx.nn.make_with_state` returns.
Given = eqx.Module | tuple[eqx.Module, eqx.nn.State]


class EquinoxModel:
    """Runs an Equinox model as a pure function. It keeps the structure, and none of the arrays."""

    def __init__(self, given: Given) -> None:
        model, state = _with_state(given)
        params, buffers, self._static = _parts(model)
        self._forms: list[Any] = [jax.tree.structure(tree) for tree in (params, buffers, state)]
        self._indices = {index.marker: index for index in _find(self._static, eqx.nn.StateIndex)}
        norms = _find(self._static, eqx.nn.BatchNorm)
        self._batch_mode_norms = [norm for norm in norms if norm.mode == "batch"]
        axes = {n.axis_name if isinstance(n.axis_name, str) else n.axis_name[0] for n in norms}
        if len(axes) > 1:
            raise ShimError(f"The batch norms name the axes {sorted(axes)}. Give them one name.")
        self._axis = axes.pop() if axes else "batch"

    def __getstate__(self) -> dict[str, Any]:
        """Replaces each tree structure by a tree of zeros that has it.

        Equinox's structures hold a sentinel object, whose identity a pickle does not keep.
        """
        trees = [jax.tree.unflatten(form, [0] * form.num_leaves) for form in self._forms]
        return vars(self) | {"_forms": trees}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forms = [jax.tree.structure(tree) for tree in state["_forms"]]

    def arrays_of(self, given: Given) -> spec.ModelInitState:
        """Returns a model's parameters and state as plain pytrees."""
        model, state = _with_state(given)
        params, buffers, _ = _parts(model)
        # A lambda in a static field is a new one in each model, and would make the trees differ.
        params = jax.tree.unflatten(self._forms[0], jax.tree.leaves(params))
        return params, self._saved(state, jax.tree.leaves(buffers))

    def __call__(
        self,
        params: spec.ParameterContainer,
        saved: spec.ModelAuxiliaryState,
        inputs: spec.Tensor,
        forward_pass: ForwardPass,
    ) -> tuple[spec.Tensor, spec.ModelAuxiliaryState]:
        buffers = (saved or {}).get("buffers", [])
        model = eqx.combine(params, jax.tree.unflatten(self._forms[1], buffers), self._static)
        model = eqx.nn.inference_mode(model, not forward_pass.train)
        if forward_pass.train and forward_pass.dropout_rate is not None:
            model = _with_dropout(model, forward_pass.dropout_rate)

        def one(example: spec.Tensor, key: jax.Array) -> tuple[spec.Tensor, eqx.nn.State]:
            offered = forward_pass._replace(key=key).offered()
            state = self._state(saved)
            if not self._indices:
                return call(model.__call__, [example], offered), state
            return call(model.__call__, [example, state], offered)

        keys = jax.random.split(forward_pass.key, len(jax.tree.leaves(inputs)[0]))
        outputs, state = jax.vmap(one, out_axes=(0, None), axis_name=self._axis)(inputs, keys)
        return outputs, self._saved(state, buffers)

    def _saved(self, state: eqx.nn.State, buffers: list[jax.Array]) -> spec.ModelAuxiliaryState:
        """Returns the state in plain containers, with batch norm's statistics named and debiased.

        Averaged weights get statistics of their own by those names. In the mode "ema" a layer
        trains on its running statistics, so there they stay as training left them.
        """
        saved: dict[str, Any] = {
            name: jax.tree.leaves(state.get(index)) for name, index in self._indices.items()
        }
        for name, weight in self._weights_of_history(saved).items():
            saved[name] = {"mean": saved[name][0] / weight, "var": saved[name][1] / weight}
        return (saved | {"buffers": buffers} if buffers else saved) or None

    def _state(self, saved: spec.ModelAuxiliaryState) -> eqx.nn.State:
        """Undoes `_saved`."""
        values = dict(saved or {})
        for name, weight in self._weights_of_history(values).items():
            values[name] = [values[name]["mean"] * weight, values[name]["var"] * weight]
        leaves = [leaf for name in self._indices for leaf in values[name]]
        return jax.tree.unflatten(self._forms[2], leaves)

    def _weights_of_history(self, values: dict[str, Any]) -> dict[str, jax.Array]:
        """Returns the bias correction by which Equinox divides each running statistic."""
        weights = {}
        for norm in self._batch_mode_norms:
            count = values[norm.batch_counter.marker][0].astype(jnp.float32)
            weight = jnp.where(count == 0, 1, 1 - norm.momentum**count)
            weights[norm.batch_state_index.marker] = weight
        return weights


def _with_state(given: Given) -> tuple[eqx.Module, eqx.nn.State]:
    if isinstance(given, tuple):
        return given
    try:
        return eqx.nn.make_with_state(lambda: given)()
    except ValueError:
        raise ShimError(
            "This Equinox model came from make_with_state. Pass the pair (model, state)."
        ) from None


def _parts(model: eqx.Module) -> tuple[Any, Any, Any]:
    """Splits a model into its floating arrays, its other arrays, and all else."""
    params, rest = eqx.partition(model, eqx.is_inexact_array)
    return params, *eqx.partition(rest, eqx.is_array)


def _find(model: eqx.Module, kind: type) -> list[Any]:
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def _with_dropout(model: eqx.Module, rate: float) -> Any:
    """Returns a model with this rate in its dropout layers. Attention keeps its own, as in flax."""
    return jax.tree.map(
        lambda node: eqx.nn.Dropout(rate) if type(node) is eqx.nn.Dropout else node,
        model,
        is_leaf=lambda node: isinstance(node, (eqx.nn.Dropout, eqx.nn.MultiheadAttention)),
    )
