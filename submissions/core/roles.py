"""Authoring: what each parameter is for, judged by its shape, type and generic layer names."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Literal, TypeAlias

import jax

from ..optim.trees import PyTree
from .workload import Params, Workload

Kind = Literal["hidden", "embedding", "head", "norm", "bias", "depthwise", "vector"]
Roles: TypeAlias = PyTree  # A `Role` for each leaf of the parameters.

_HEAD = re.compile(r"(lm_|output_)?(head|logits|classifier)|output(_layer|_proj)?")
_SPLITS_INTO_HEADS = re.compile(r"(query|key|value|q|k|v|kv|qkv)(_proj)?")
_TABLE_ROWS = 100_000  # No layer has this many inputs; a lookup table does.


@dataclasses.dataclass(frozen=True)
class Role:
    """`fold` is a hidden matrix's (fan-in, fan-out), and `None` for all other kinds."""

    kind: Kind
    fold: tuple[int, int] | None = None
    shape: tuple[int, ...] = dataclasses.field(default=(), compare=False)  # The parameter's.


def roles_of(workload: Workload, params: Params) -> Roles:
    """A `Role` for each leaf. The workload is asked only for its types and its output layer."""
    types, heads = _types(workload), _output_layers(workload, params)

    def role(path: jax.tree_util.KeyPath, leaf: jax.Array) -> Role:
        names = _names(path) or ("",)
        found = _role(names, tuple(leaf.shape), types.get(names, ""), names[0] in heads)
        return dataclasses.replace(found, shape=tuple(leaf.shape))

    return jax.tree.map_with_path(role, params)


def _names(path: jax.tree_util.KeyPath) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True).lower() for key in path)


def _types(workload: Workload) -> dict[tuple[str, ...], str]:
    """By path. The official tree's keys are lower-cased, so its leaves come in another order."""
    try:
        typed = jax.tree.leaves_with_path(workload.model_params_types)
    except (AttributeError, ValueError):
        return {}
    return {_names(path): getattr(kind, "name", "") for path, kind in typed}


def _output_layers(workload: Workload, params: Params) -> set[str]:
    keys = [str(key) for key in params] if isinstance(params, Mapping) else []
    try:
        named = [key for key in keys if workload.is_output_params(key)]
    except (AttributeError, NotImplementedError):
        named = []
    named = named or [key for key in keys if _HEAD.fullmatch(key.lower())]
    # Failing both: flax numbers layers in the order of their creation.
    numbered = sorted((len(key), key) for key in keys if re.fullmatch(r"Dense_\d+", key))
    return {key.lower() for key in named or [key for _, key in numbered[-1:]]}


def _role(names: tuple[str, ...], shape: tuple[int, ...], kind: str, in_output_layer: bool) -> Role:
    leaf, layer = names[-1], names[-2] if len(names) > 1 else ""
    is_gain_or_shift = leaf in ("scale", "bias") or len(shape) < 2
    if is_gain_or_shift and ("NORM" in kind or "norm" in layer):
        return Role("norm")
    if "BIAS" in kind or "bias" in leaf:
        return Role("bias")
    if is_gain_or_shift:
        return Role("vector")
    if kind == "EMBEDDING" or "embed" in leaf or shape[0] >= _TABLE_ROWS:
        return Role("embedding")
    if in_output_layer:
        return Role("head")

    folds = [(math.prod(shape[:cut]), math.prod(shape[cut:])) for cut in range(1, len(shape))]
    if kind in ("ATTENTION_Q", "ATTENTION_K", "ATTENTION_V") or _SPLITS_INTO_HEADS.fullmatch(layer):
        fold = folds[0]  # (model, heads, head size)
    elif kind == "ATTENTION_OUT" or layer == "out":
        fold = folds[-1]  # (heads, head size, model)
    elif len(shape) > 2 and shape[-2] == 1:
        # A first convolution on one channel looks the same, and is as poor a matrix.
        return Role("depthwise")
    elif kind == "CONV_WEIGHT" or len(shape) > 3:
        fold = folds[-1]  # (window..., in, out)
    else:
        fold = min(folds, key=max)  # The squarest, which is right for each layout above.
    return Role("hidden", fold) if min(fold) > 1 else Role("vector")
