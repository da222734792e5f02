"""Finds each parameter's role from its shape, its name, its module's class and its neighbours."""

import dataclasses
import difflib
import fnmatch
import functools
import re
from collections.abc import Callable, Mapping, Sequence

import jax
import optax

from .heads import Heads, likely_heads
from .parameter_info import ParameterInfo, axes_of, describe_parameters, split_names
from .paths import Names, named_leaves
from .role import MATRIX_KINDS, Kind, Role, Roles, fits, parse_role
from .trees import Params

_EMBEDDING = re.compile(r"(?<!un)embed|(^|_)(emb|wte|wpe)($|_)")
_EMBEDDING_ROWS = 100_000  # No layer has this many inputs; an embedding may.
# A state-space layer or a linear recurrence keeps a decay or a pole for each channel and state.
_ELEMENTWISE = re.compile(
    r"(\w+_)?(a|nu|theta|gamma|dt|lambda|decay)_log|log_(a|dt|step|lambda|nu|theta|decay)(_\w+)?"
    r"|(a|lambda)_(re|im|real|imag|param)|inv_dt|time_(decay|first|faaaa)"
)
_UNSURE = "a guess at the axes"

# It gets the matrices, and the names of the parameters that another optimizer has.
FindHeads = Callable[[Sequence[ParameterInfo], Sequence[Names]], Heads]


def find_roles(params: Params, overrides: Mapping[str, str] | None = None) -> Roles:
    """Returns a tree like `params`, with a `Role` for each leaf. Shapes can stand in for arrays.

    Args:
        params: From linen, NNX or Equinox, or any nesting of dicts and lists.
        overrides: Maps a path to a role, as in `{"blocks/*/gate": "vector", "mix": "hidden:sio"}`.
            A path may hold shell wildcards and may leave out its leading names, unless it starts
            with a slash. A role is a kind, perhaps with the `axes` of a `Role` after a colon. A
            later entry beats an earlier one.

    Raises:
        ValueError: If nothing tells a parameter's fan-in from its fan-out or from a stack.
    """
    find_heads = functools.partial(likely_heads, is_output=None)
    roles = roles_with_hints(params, list((overrides or {}).items()), {}, find_heads)
    if unsure := [x for x in named_leaves(roles) if x.value.reason == _UNSURE]:
        listed = ", ".join(f"{x.path} {x.value.shape}" for x in unsure[:8])
        raise ValueError(
            f"Names and shapes don't tell which axes are the fan-in of {listed}"
            f"{f' and {len(unsure) - 8} more' * (len(unsure) > 8)}. Give a letter for each axis, "
            "s for a stack, i for the fan-in and o for the fan-out, as in "
            f'roles={{"{unsure[0].path}": "{unsure[0].value.spelled}"}}. '
            'What is no matrix has the role "vector".'
        )
    return roles


def roles_with_hints(
    params: Params,
    overrides: Sequence[tuple[str, str]],
    types: Mapping[Names, str],
    find_heads: FindHeads,
) -> Roles:
    """Returns the roles as `find_roles` does, with what a runner knows, and guesses if it must.

    Args:
        params: The parameters, or their shapes.
        overrides: Pairs of a path pattern and a role.
        types: The name of each leaf's type, such as "CONV_WEIGHT", by its lower-cased path.
        find_heads: Picks the output layers among the matrices.
    """
    leaves = named_leaves(params)
    hints = [types.get(tuple(map(str.lower, leaf.names)), "") for leaf in leaves]
    infos = describe_parameters(leaves, hints)
    matrices = [param for param in infos if _vector_kind(param) is None]
    masked = [x for x in named_leaves(params, _is_masked) if _is_masked(x.value)]
    heads, why_head = find_heads(matrices, [split_names(x.names) for x in masked])
    roles = {param: _guess(param, why_head if param in heads else "") for param in infos}
    for pattern, text in overrides:
        is_masked_out = any(_matches(leaf.path, pattern) for leaf in masked)
        if not is_masked_out or any(_matches(leaf.path, pattern) for leaf in leaves):
            roles.update(_overridden(infos, pattern, text))
    return jax.tree.unflatten(jax.tree.structure(params), roles.values())


def _is_masked(node: object) -> bool:
    return isinstance(node, optax.MaskedNode)


def _vector_kind(param: ParameterInfo) -> Kind | None:
    if 0 in param.shape or _ELEMENTWISE.fullmatch(param.name):
        return "vector"
    is_vector = param.is_gain or param.is_bias or len(param.layer_shape) < 2
    if param.in_norm and (is_vector or any("Norm" in name for name in param.equinox)):
        return "norm"
    return "bias" if param.is_bias else "vector" if is_vector else None


def _is_embedding(param: ParameterInfo) -> bool:
    if param.hint == "EMBEDDING" or "Embedding" in param.equinox or _EMBEDDING.search(param.name):
        return True
    if param.layer_axis_names[0] == "vocab" and param.name != "kernel":
        return True
    is_projection = (param.transposed and param.bias) or param.equinox or param.name == "kernel"
    if is_projection:
        in_name = "embedding" in param.layer
    else:
        in_name = bool(_EMBEDDING.search(param.layer)) and not param.bias
    return in_name and len(param.layer_shape) == 2


def _has_many_rows(param: ParameterInfo) -> bool:
    return param.layer_shape[0] >= _EMBEDDING_ROWS and not param.equinox


def _guess(param: ParameterInfo, why_head: str) -> Role:
    whole = tuple(param.leaf.value.shape)
    if kind := _vector_kind(param):
        return Role(kind, whole, "", "its name or rank")
    # A head that is stored with its fan-out first may have as many rows as an embedding.
    if _is_embedding(param) or (_has_many_rows(param) and not (why_head and param.transposed)):
        return _matrix("embedding", param, "its name or size")
    if why_head or param.layer_axis_names[-1] == "vocab":
        return _matrix("head", param, why_head or "its axes' names")

    shape, by_heads = param.layer_shape, param.splits_into_heads or param.joins_heads
    # A first convolution on one channel looks the same, and gains as little as a matrix.
    channels = (1, 0) if param.transposed else (-2, -1)  # The axes of the inputs and the outputs.
    if len(shape) > 2 and shape[channels[param.swaps_channels]] == 1 and not by_heads:
        return _matrix("depthwise", param, "its shape")
    if 1 in (Role("hidden", whole, axes_of(param, True)).fold or ()):
        return Role("vector", whole, "", "a side of 1")
    is_plain = len(shape) == 2 or by_heads or param.has_window or param.named_inputs
    is_sure = param.bias or (is_plain and not param.is_stack_ambiguous)
    return _matrix("hidden", param, "its shape" if is_sure else _UNSURE)


def _matrix(kind: Kind, param: ParameterInfo, reason: str) -> Role:
    axes = axes_of(param, kind == "hidden")
    if kind == "embedding" and param.transposed and not (param.bias or param.equinox):
        axes = axes.translate(str.maketrans("io", "oi"))  # An embedding is (vocabulary, width).
    return Role(kind, tuple(param.leaf.value.shape), axes, reason)


def _overridden(
    infos: Sequence[ParameterInfo], pattern: str, text: str
) -> dict[ParameterInfo, Role]:
    """Returns the roles that one override sets. It skips matches whose rank does not fit."""
    asked = parse_role(text)
    matched = [param for param in infos if _matches(param.leaf.path, pattern)]
    if not matched:
        paths = [param.leaf.path for param in infos]
        nearest = "".join(difflib.get_close_matches(pattern, paths, n=1, cutoff=0))
        raise ValueError(f"no parameter has the path {pattern!r}. The nearest is {nearest!r}")

    roles, alone = {}, matched[0] if len(matched) == 1 else None
    for param in matched:
        role = dataclasses.replace(asked, shape=tuple(param.leaf.value.shape))
        if fits(role) and (role.axes or asked.kind not in MATRIX_KINDS):
            roles[param] = role
        elif role.axes and len(role.axes) == len(role.shape):
            raise ValueError(
                f"{param.leaf.path} has the shape {role.shape}, which the parts of {text!r} do not "
                "divide. Give numbers that do"
            )
        elif not role.axes and len(param.shape if param is alone else param.layer_shape) > 1:
            param.stacks = min(param.stacks, len(param.shape) - 2)  # Named alone, it was no stack.
            roles[param] = _matrix(asked.kind, param, "an override")
    if not roles:
        raise ValueError(
            f"{matched[0].leaf.path} has the shape {matched[0].leaf.value.shape}, which {text!r} "
            'does not fit. A matrix needs two axes or more, each with a letter, as in "hidden:io"'
        )
    return roles


def _matches(path: str, pattern: str) -> bool:
    full = pattern if pattern.startswith("/") else f"*/{pattern}"
    return path == pattern.removeprefix("/") or fnmatch.fnmatchcase(f"/{path}", full)
