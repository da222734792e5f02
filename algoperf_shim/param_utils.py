"""Parameter shapes and types as the official `algoperf.param_utils` gives them, quirks included."""

from collections.abc import Mapping

import jax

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
    return jax.tree.map(lambda leaf: spec.ShapeTuple(leaf.shape), params)


def jax_param_types(
    param_shapes: spec.ParameterShapeTree, parent_name: str = ""
) -> spec.ParameterTypeTree:
    """Guesses each type from the names on its path. The result's keys are lower-cased."""
    return {
        key.lower(): jax_param_types(child, f"{parent_name}/{key.lower()}")
        if isinstance(child, Mapping)
        else _type_of(parent_name, key.lower())
        for key, child in param_shapes.items()
    }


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
