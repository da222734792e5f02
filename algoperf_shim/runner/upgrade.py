"""Lets a trial go on from a checkpoint that an earlier release wrote."""

import dataclasses
import math
import re
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from submissions.core.random_keys import is_key
from submissions.core.roles import parse_overrides, roles_of, types_of
from submissions.core.state import TrainState
from submissions.optim.pacing import new_levels
from submissions.optim.paths import Names, named_leaves
from submissions.optim.role import Kind

from .. import spec
from .checkpoint import Checkpoint, leaves_by_path
from .search_space import Point

PINNED_ROLES = "pinned_roles"  # The entry of a checkpoint's progress that the first release lacks.

_LEVELS = ("optimizer_state", "optimizer", "1")
_HEAD = re.compile(r"(lm_|output_)?(head|logits|classifier)|output(_layer|_proj)?")
_SPLITS_INTO_HEADS = re.compile(r"(query|key|value|q|k|v|kv|qkv)(_proj)?")


def pinned_roles(saved: Checkpoint, workload: spec.Workload) -> dict[str, str]:
    """Returns the overrides that give each parameter the role that its saved state was made for."""
    if PINNED_ROLES in saved.progress:
        return saved.progress[PINNED_ROLES]
    params = workload.init_model_fn(jax.random.PRNGKey(0))[0]
    types, heads, pinned = types_of(workload), _first_heads(workload, params), {}
    for leaf, role in zip(
        named_leaves(params), jax.tree.leaves(roles_of(workload, params)), strict=True
    ):
        names, rank = tuple(map(str.lower, leaf.names)) or ("",), len(role.shape)
        kind, inputs = _first_role(names, role.shape, types.get(names, ""), names[0] in heads)
        axes = "i" * inputs + "o" * (rank - inputs) if inputs else ""
        if (kind, axes) != (role.kind, role.axes):
            pinned[f"/{leaf.path}"] = f"{kind}:{axes}" if axes else kind
    return pinned


def with_roles(point: Point | None, self_tuned: Point, pinned: dict[str, str]) -> Point | None:
    """Returns the trial's hyperparameters with the pinned roles among them."""
    if not pinned:
        return point
    keys = self_tuned if point is None else point
    return {**keys, "roles": [*pinned.items(), *(parse_overrides(keys.get("roles")) or ())]}


def with_todays_state(saved: Checkpoint, fresh: TrainState) -> Checkpoint:
    """Widens half-precision state, adds remainders of zero, and turns typed keys into data."""
    if PINNED_ROLES in saved.progress:
        return saved
    leaves = dict(saved.leaves)
    for path, wanted in leaves_by_path({"optimizer_state": fresh}).items():
        if path[1] == "remainder":
            leaves[path] = jnp.zeros(wanted.shape, wanted.dtype)
        elif is_key(leaves.get(path)):
            leaves[path] = jax.random.key_data(leaves[path])
        elif path in leaves:
            leaves[path] = leaves[path].astype(wanted.dtype)
    return dataclasses.replace(saved, leaves=leaves)


def with_sprints_levels(saved: Checkpoint, fresh: TrainState) -> Checkpoint:
    """A sprint that had no adaptive rate goes on with one that has no history."""
    wanted = leaves_by_path({"optimizer_state": fresh})
    if wanted.keys() - saved.leaves.keys() != {_LEVELS} or np.shape(wanted[_LEVELS]) != (3,):
        return saved
    return dataclasses.replace(saved, leaves={**saved.leaves, _LEVELS: new_levels()})


def _first_heads(workload: spec.Workload, params: object) -> set[str]:
    keys = [str(key) for key in params] if isinstance(params, Mapping) else []
    try:
        named = [key for key in keys if workload.is_output_params(key)]
    except (AttributeError, NotImplementedError):
        named = []
    named = named or [key for key in keys if _HEAD.fullmatch(key.lower())]
    numbered = sorted((len(key), key) for key in keys if re.fullmatch(r"Dense_\d+", key))
    return {key.lower() for key in named or [key for _, key in numbered[-1:]]}


def _first_role(names: Names, shape: tuple[int, ...], hint: str, is_head: bool) -> tuple[Kind, int]:
    """The first release's rules. Returns the kind, and how many leading axes are the fan-in."""
    leaf, layer, last = names[-1], "".join(names[-2:-1]), len(shape) - 1
    is_gain_or_shift = leaf in ("scale", "bias") or len(shape) < 2
    if is_gain_or_shift and ("NORM" in hint or "norm" in layer):
        return "norm", 0
    if "BIAS" in hint or "bias" in leaf:
        return "bias", 0
    if is_gain_or_shift:
        return "vector", 0
    if hint == "EMBEDDING" or "embed" in leaf or shape[0] >= 100_000:
        return "embedding", last
    if is_head:
        return "head", last

    def sides(cut: int) -> tuple[int, int]:
        return math.prod(shape[:cut]), math.prod(shape[cut:])

    if hint in ("ATTENTION_Q", "ATTENTION_K", "ATTENTION_V") or _SPLITS_INTO_HEADS.fullmatch(layer):
        inputs = 1
    elif hint == "ATTENTION_OUT" or layer == "out":
        inputs = last
    elif len(shape) > 2 and shape[-2] == 1:
        return "depthwise", last
    elif hint == "CONV_WEIGHT" or len(shape) > 3:
        inputs = last
    else:
        inputs = min(range(1, len(shape)), key=lambda cut: max(sides(cut)))
    return ("hidden", inputs) if min(sides(inputs)) > 1 else ("vector", 0)
