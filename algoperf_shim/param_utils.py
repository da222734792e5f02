"""Parameter shapes and types as the official `algoperf.param_utils` gives them, quirks included."""

import jax
from flax.core import FrozenDict

from . import spec
from .spec import ParameterType

_PROJECTIONS = {
    "key": ParameterType.ATTENTION_K,
    "query": ParameterType.ATTENTION_Q,
    "value": ParameterType.ATTENTION_V,
    "out": ParameterType.ATTENTION_OUT,
}
_NORMS = {
    "batchnorm": "BATCH_NORM",
    "bn": "BATCH_NORM",
    "layernorm": "LAYER_NORM",
    "ln": "LAYER_NORM",
}


def jax_param_shapes(params: spec.ParameterContainer) -> spec.ParameterShapeTree:
    """Returns a `ShapeTuple` for each parameter."""
    return jax.tree.map(lambda leaf: spec.ShapeTuple(leaf.shape), params)


def jax_param_types(
    param_shapes: spec.ParameterShapeTree, parent_name: str = ""
) -> spec.ParameterTypeTree:
    """Guesses each type from the names on its path, in any pytree.

    The keys of dicts come back lower-cased. Other containers keep their form.
    """
    if isinstance(param_shapes, (dict, FrozenDict)):
        return {
            key.lower() if isinstance(key, str) else key: _type_of(parent_name, str(key).lower())
            if jax.tree_util.all_leaves([child])
            else jax_param_types(child, f"{parent_name}/{str(key).lower()}")
            for key, child in param_shapes.items()
        }
    return jax.tree.map_with_path(lambda path, _: _type_at(parent_name, path), param_shapes)


def _type_at(parent_name: str, path: jax.tree_util.KeyPath) -> ParameterType:
    if path and getattr(path[-1], "name", None) == "value":  # The box around a flax variable.
        path = path[:-1]
    name = "/".join((parent_name, *(jax.tree_util.keystr((key,), simple=True) for key in path)))
    layers, _, leaf = name.lower().rpartition("/")
    if leaf == "weight":  # Equinox has this one name for both of flax's.
        leaf = "scale" if any(word in layers for word in _NORMS) else "kernel"
    return _type_of(layers, leaf)


def _type_of(layers: str, leaf: str) -> ParameterType:
    norm = next((kind for word, kind in _NORMS.items() if word in layers), None)
    if norm and leaf in ("scale", "bias"):
        return ParameterType[f"{norm}_{leaf.upper()}"]
    if "conv" in layers:
        return ParameterType.BIAS if "bias" in leaf else ParameterType.CONV_WEIGHT
    if "embedding" in leaf or ("embedding" in layers and leaf == "kernel"):
        return ParameterType.EMBEDDING
    if "attention" in layers:
        if leaf == "kernel":
            found = (kind for word, kind in _PROJECTIONS.items() if word in layers)
            return next(found, ParameterType.WEIGHT)
        named = {
            "bias": ParameterType.ATTENTION_BIAS,
            "in_proj_weight": ParameterType.ATTENTION_QKV,
        }
        return named.get(leaf, ParameterType.WEIGHT)
    return ParameterType.BIAS if "bias" in leaf else ParameterType.WEIGHT
