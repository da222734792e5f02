"""Migrates version 1, which had no record, and which the first two releases both wrote."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ...optim.heads import Heads, last_numbered, named_heads
from ...optim.parameter_info import ParameterInfo
from ...optim.paths import Names, named_leaves
from ..checkpoint import Leaves, Record, StateFormat, settings_as_json
from ..features.roles import is_output_layer, overrides_for, roles_by_path, types_of
from ..hyperparameters import field_name, fields_of, given_values
from ..settings import Settings, resolve_settings, total_steps_of
from ..step import init_state
from ..step_config import StepConfig, configure
from ..workload import Hyperparameters, Params, Workload, leaves_by_path
from .earlier_sprint import RUNNING_MEANS, is_sprint

_RELEASE_1, _RELEASE_2 = "0.1", "0.2"
_HEAD = re.compile(r"(lm_|output_)?(head|logits|classifier)|output(_layer|_proj)?")
_NUMBERED_LAYER = re.compile(r"(dense|linear|fc|layers?|lin|w|)_?(\d+)")
_SPLITS_INTO_HEADS = re.compile(r"(query|key|value|q|k|v|kv|qkv)(_proj)?")
_ADEMAMIX_DEFAULTS = {  # Of both releases.
    "learning_rate": 2e-3,
    "beta1": 0.8,
    "beta2": 0.995,
    "beta3": 0.9995,
    "alpha": 8.0,
    "alpha_warmup_steps": 500_000,
    "beta3_warmup_steps": 500_000,
    "weight_decay": 0.1,
}


def record(
    leaves: Leaves,
    today: StateFormat,
    hyperparameters: Hyperparameters,
    notes: Mapping[str, Any] | None,
) -> tuple[Record, str]:
    """Works out what the trial began with, and which release began it."""
    cls, workload = type(today.settings), today.config.workload
    began_with = hyperparameters
    params = today.config.layout.abstract_params
    if notes:
        fields = fields_of(cls)
        began_with = notes["hparams"] and {
            key: x for key, x in notes["hparams"].items() if field_name(key, fields) in fields
        }
    given = given_values(cls, began_with)
    if "beta3_warmup_steps" in fields_of(cls):
        given = _ADEMAMIX_DEFAULTS | given
    if given.get("echo_limit") or ("repeats",) in leaves:
        given |= {"echo_worth": 1 / 8}
    settings = resolve_settings(cls, cls(**given), workload, params)
    total_steps = total_steps_of(settings, workload)

    if notes:
        release = _RELEASE_2 if "pinned_roles" in notes else _RELEASE_1
    elif is_sprint(settings):
        release = _release_of_sprint(leaves, given)
    else:  # Only the roles can differ, which show in the state's shapes.
        fits = "roles" in given or _shapes(leaves) == _shapes(leaves_by_path(today.shapes))
        release = _RELEASE_2 if fits else _RELEASE_1
    if is_sprint(settings):
        began = _sprint_settings(release, total_steps)
        given = began | {k: x for k, x in given.items() if x is not None or k == "grad_clip"}
        settings = resolve_settings(cls, cls(**given), workload, params)

    if release == _RELEASE_1:
        roles = _first_roles(workload, params)
        return Record(settings_as_json(settings), total_steps, roles), release
    noted = (notes or {}).get("pinned_roles", {}).items()
    pinned = (*_second_heads(workload, params), *noted, *(settings.roles or ()))
    values = settings_as_json(dataclasses.replace(settings, roles=pinned or None))
    return Record(values, total_steps, roles_by_path(workload, params, pinned)), release


def leaves(old: Leaves, settings: Settings, today: StepConfig) -> Leaves:
    """Returns the leaves under today's paths."""
    config = configure(today.submission, today.workload, settings, today.layout)
    wanted = leaves_by_path(jax.eval_shape(init_state, config, today.layout.abstract_params))
    if is_sprint(settings):
        at = ("optimizer", "0")
        old = {(at[0], "direction", *p[2:]) if p[:2] == at else p: x for p, x in old.items()}
    # `on_matrices` stored its two states' leaves in lists, or in a tree under "inner".
    new = {_without_inner(path, wanted): leaf for path, leaf in old.items()}
    for path, like in wanted.items():
        if path not in new and path[0] in ("repeats", "remainder"):
            new[path] = np.zeros(like.shape, like.dtype)
        elif path not in new:
            lists = (path[:n] for n in range(len(path), 2, -1) if _is_list(path[:n], new))
            if node := next(lists, None):
                items = (new.pop((*node, str(number)), None) for number in itertools.count())
                paths = [p for p in wanted if p[: len(node)] == node]
                new |= {p: x for p, x in zip(paths, items, strict=False) if x is not None}
    return _with_factors_in_their_bases(new)


def _with_factors_in_their_bases(old: Leaves) -> Leaves:
    """Rotates the Kronecker factors of `scale_by_tiled_soap` into their eigenbases."""
    new = dict(old)
    for path, factor in old.items():
        if path[-2:-1] == ("factors",) and (*path[:-2], "moments", "mu") in old:
            basis = np.asarray(old[*path[:-2], "bases", path[-1]])
            new[path] = basis.swapaxes(-1, -2) @ np.asarray(factor) @ basis
    return new


def _is_list(at: Names, new: Leaves) -> bool:
    return (*at, "0") in new and not {"matrices", "rest"}.isdisjoint(at)


def _without_inner(path: Names, wanted: Leaves) -> Names:
    shorter = re.sub(r"\b(matrices|rest)\0inner\0", "\\1\0", "\0".join(path))
    return path if path in wanted else tuple(shorter.split("\0"))


def _shapes(leaves: Leaves) -> list[tuple[int, ...]]:
    return sorted(leaf.shape for path, leaf in leaves.items() if path[0] == "optimizer")


def _release_of_sprint(leaves: Leaves, given: Mapping[str, Any]) -> str:
    """Returns the release that wrote a sprint state. A given learning rate can hide which."""
    if RUNNING_MEANS in leaves or ("repeats",) in leaves:
        return _RELEASE_2
    return _RELEASE_1 if given.get("learning_rate") is None else f"{_RELEASE_1} or {_RELEASE_2}"


def _sprint_settings(release: str, total_steps: int) -> dict[str, Any]:
    """Returns that release's default learning rate, schedule and clipping."""
    if release == _RELEASE_1:
        peak, schedule = 0.013 * (700 / max(total_steps, 350)) ** 0.3, "quadratic"
    else:
        peak, schedule = 0.022 * (700 / max(total_steps, 500)) ** 0.38, "inverse"
    return {"learning_rate": peak, "schedule": schedule, "grad_clip": 1e-3}


def _second_heads(workload: Workload, params: Params) -> list[tuple[str, str]]:
    """Returns overrides that give the second release's roles.

    It found a head by name or number alone. It took only the last axis for the fan-out of a head
    or of a transposed convolution, whatever the bias showed.
    """

    def find(matrices: Sequence[ParameterInfo], masked: Sequence[Names]) -> Heads:
        named = named_heads(matrices, masked, functools.partial(is_output_layer, workload))
        return named or (last_numbered(matrices, masked, _NUMBERED_LAYER), "its number")

    heads = overrides_for(find, workload, params, ())
    roles = roles_by_path(workload, params, heads).items()
    wide = ((p, *role.split(":")) for p, role in roles if re.match(r"head:.*oo$|.*i+oi$", role))
    return [*heads, *((f"/{p}", f"{kind}:{x[:-1].replace('o', 'i')}o") for p, kind, x in wide)]


def _first_roles(workload: Workload, params: Params) -> dict[str, str]:
    """Returns each parameter's role as the first release found it."""
    keys = [str(key) for key in params] if isinstance(params, Mapping) else []
    heads = [key for key in keys if is_output_layer(workload, key)]
    heads = heads or [key for key in keys if _HEAD.fullmatch(key.lower())]
    numbered = sorted((len(key), key) for key in keys if re.fullmatch(r"Dense_\d+", key))
    heads = heads or [key for _, key in numbered[-1:]]
    types, roles = types_of(workload), {}
    for leaf in named_leaves(params):
        names, shape = tuple(map(str.lower, leaf.names)) or ("",), leaf.value.shape
        is_head = any(name in heads for name in leaf.names[:1])
        kind, inputs = _first_role(names, shape, types.get(names, ""), is_head)
        axes = ":" + "i" * inputs + "o" * (len(shape) - inputs)
        roles[leaf.path] = kind + axes * bool(inputs)
    return roles


def _first_role(names: Names, shape: tuple[int, ...], hint: str, is_head: bool) -> tuple[str, int]:
    """Returns the kind, and how many leading axes are the fan-in."""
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
