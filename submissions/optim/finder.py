"""Finds each parameter's role from its shape, its name, its module's class and its neighbours."""

import dataclasses
import difflib
import fnmatch
import functools
import re
from collections.abc import Callable, Mapping, Sequence

import jax
import optax

from .axes import axes_of, survey
from .heads import Heads, likely_heads
from .paths import Names, named_leaves
from .role import MATRIX_KINDS, Kind, Role, Roles, fits, parse_role
from .sites import Site, split_names
from .trees import Params

_TABLE = re.compile(r"(?<!un)embed|(^|_)(emb|wte|wpe)($|_)")
_TABLE_ROWS = 100_000  # No layer has this many inputs; a lookup table does.
# A state-space layer or a linear recurrence keeps a rate or a pole for each channel and state.
_ELEMENTWISE = re.compile(
    r"(\w+_)?(a|nu|theta|gamma|dt|lambda|decay)_log|log_(a|dt|step|lambda|nu|theta|decay)(_\w+)?"
    r"|(a|lambda)_(re|im|real|imag|param)|inv_dt|time_(decay|first|faaaa)"
)
_UNSURE = "a guess at the axes"

# It gets the matrices, and the names of the parameters that another optimizer has.
FindHeads = Callable[[Sequence[Site], Sequence[Names]], Heads]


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
    """A runner knows the name of each leaf's type, by its lower-cased path, and its heads."""
    leaves = named_leaves(params)
    hints = [types.get(tuple(map(str.lower, leaf.names)), "") for leaf in leaves]
    sites = survey(leaves, hints)
    matrices = [site for site in sites if _vector_kind(site) is None]
    masked = [x for x in named_leaves(params, _is_masked) if _is_masked(x.value)]
    heads, why_head = find_heads(matrices, [split_names(x.names) for x in masked])
    roles = {site: _guess(site, why_head if site in heads else "") for site in sites}
    for pattern, text in overrides:
        is_anothers = any(_matches(leaf.path, pattern) for leaf in masked)
        if not is_anothers or any(_matches(leaf.path, pattern) for leaf in leaves):
            roles.update(_overridden(sites, pattern, text))
    return jax.tree.unflatten(jax.tree.structure(params), roles.values())


def _is_masked(node: object) -> bool:
    return isinstance(node, optax.MaskedNode)


def _vector_kind(site: Site) -> Kind | None:
    if 0 in site.shape or _ELEMENTWISE.fullmatch(site.name):
        return "vector"
    is_vector = site.is_gain or site.is_shift or len(site.own_shape) < 2
    if site.in_norm and (is_vector or any("Norm" in name for name in site.equinox)):
        return "norm"
    return "bias" if site.is_shift else "vector" if is_vector else None


def _is_table(site: Site) -> bool:
    if site.hint == "EMBEDDING" or "Embedding" in site.equinox or _TABLE.search(site.name):
        return True
    if site.own_axis_names[0] == "vocab" and site.name != "kernel":
        return True
    if (site.transposed and site.bias) or site.equinox or site.name == "kernel":  # A projection.
        in_name = "embedding" in site.layer
    else:
        in_name = bool(_TABLE.search(site.layer)) and not site.bias
    return in_name and len(site.own_shape) == 2


def _has_many_rows(site: Site) -> bool:
    return site.own_shape[0] >= _TABLE_ROWS and not site.equinox


def _guess(site: Site, why_head: str) -> Role:
    whole = tuple(site.leaf.value.shape)
    if kind := _vector_kind(site):
        return Role(kind, whole, "", "its name or rank")
    # A head that is stored with its fan-out first may have as many rows as a table.
    if _is_table(site) or (_has_many_rows(site) and not (why_head and site.transposed)):
        return _matrix("embedding", site, "its name or size")
    if why_head or site.own_axis_names[-1] == "vocab":
        return _matrix("head", site, why_head or "its axes' names")

    shape, by_heads = site.own_shape, site.splits_into_heads or site.joins_heads
    # A first convolution on one channel looks the same, and is as poor a matrix.
    channels = (1, 0) if site.transposed else (-2, -1)  # The axes of the inputs and the outputs.
    if len(shape) > 2 and shape[channels[site.swaps_channels]] == 1 and not by_heads:
        return _matrix("depthwise", site, "its shape")
    if 1 in (Role("hidden", whole, axes_of(site, True)).fold or ()):
        return Role("vector", whole, "", "a side of 1")
    is_plain = len(shape) == 2 or by_heads or site.has_window or site.named_inputs
    is_sure = site.bias or (is_plain and not site.in_doubt)
    return _matrix("hidden", site, "its shape" if is_sure else _UNSURE)


def _matrix(kind: Kind, site: Site, reason: str) -> Role:
    axes = axes_of(site, kind == "hidden")
    if kind == "embedding" and site.transposed and not (site.bias or site.equinox):
        axes = axes.translate(str.maketrans("io", "oi"))  # A table's rows always come first.
    return Role(kind, tuple(site.leaf.value.shape), axes, reason)


def _overridden(sites: Sequence[Site], pattern: str, text: str) -> dict[Site, Role]:
    """A wildcard may also match parameters of another rank. Those keep their roles."""
    asked = parse_role(text)
    matched = [site for site in sites if _matches(site.leaf.path, pattern)]
    if not matched:
        paths = [site.leaf.path for site in sites]
        nearest = "".join(difflib.get_close_matches(pattern, paths, n=1, cutoff=0))
        raise ValueError(f"no parameter has the path {pattern!r}. The nearest is {nearest!r}")

    roles, alone = {}, matched[0] if len(matched) == 1 else None
    for site in matched:
        role = dataclasses.replace(asked, shape=tuple(site.leaf.value.shape))
        if fits(role) and (role.axes or asked.kind not in MATRIX_KINDS):
            roles[site] = role
        elif role.axes and len(role.axes) == len(role.shape):
            raise ValueError(
                f"{site.leaf.path} has the shape {role.shape}, which the parts of {text!r} do not "
                "divide. Give numbers that do"
            )
        elif not role.axes and len(site.shape if site is alone else site.own_shape) > 1:
            site.stacks = min(site.stacks, len(site.shape) - 2)  # Named alone, it was no stack.
            roles[site] = _matrix(asked.kind, site, "an override")
    if not roles:
        raise ValueError(
            f"{matched[0].leaf.path} has the shape {matched[0].leaf.value.shape}, which {text!r} "
            'does not fit. A matrix needs two axes or more, each with a letter, as in "hidden:io"'
        )
    return roles


def _matches(path: str, pattern: str) -> bool:
    full = pattern if pattern.startswith("/") else f"*/{pattern}"
    return path == pattern.removeprefix("/") or fnmatch.fnmatchcase(f"/{path}", full)
