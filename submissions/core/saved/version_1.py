"""Migrates version 1, which had no record, and which the first two releases both wrote."""

import csv
import dataclasses
import functools
import itertools
import logging
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ...optim.heads import Heads, last_numbered, named_heads
from ...optim.paths import Names, named_leaves
from ...optim.sites import Site
from ..hyperparameters import given_values
from ..layout import Layout
from ..resolving import trial_settings
from ..roles import is_output_layer, overrides_for, roles_by_path, types_of
from ..schedule import horizon_of, timeline_of
from ..settings import Settings
from ..step import init_state
from ..step_config import configure
from ..workload import Params, Workload
from .form import Form, Leaves, leaves_by_path
from .record import Asked, Record, record_of
from .version_2 import SPRINT_KEYS, is_sprint

_LOG = logging.getLogger(__name__)
_LEVELS = ("optimizer", "1")  # The running means of the second release's sprint.
_PACED = (("weigh",), ("rate",))  # The links that keep those now.
_HEAD = re.compile(r"(lm_|output_)?(head|logits|classifier)|output(_layer|_proj)?")
_SECOND_NUMBERED = re.compile(r"(dense|linear|fc|layers?|lin|w|)_?(\d+)")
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


def record(leaves: Leaves, asked: Asked, form: Form, notes: Mapping[str, Any] | None) -> Record:
    """Works out what the trial began with, from its keys and its release's defaults."""
    algorithm, workload, keys = asked
    given = given_values(algorithm.settings, notes["hparams"] if notes else keys)
    if algorithm.settings.__name__ == "AdemamixSettings":
        given = _ADEMAMIX_DEFAULTS | given
    if given.get("echo_limit") or ("repeats",) in leaves:
        given |= {"echo_worth": 1 / 8, "echo_rate_power": 1 / 3}
    first = second = trial_settings(algorithm, workload, algorithm.settings(**given))
    if is_sprint(first):  # A key at null followed its rule, but for the clip, which was off.
        given = {k: value for k, value in given.items() if value is not None or k == "grad_clip"}
        horizon = horizon_of(first, workload)
        first, second = (
            trial_settings(algorithm, workload, algorithm.settings(**rules(horizon, given) | given))
            for rules in (_first_sprint, _second_sprint)
        )
    params = form.config.layout.abstract_params
    as_first = record_of(first, workload, params)._replace(roles=_first_roles(workload, params))
    if notes:
        is_first = "pinned_roles" not in notes
    elif first == second:  # Then only the roles can differ, which show in the state's shapes.
        is_first = "roles" not in given and _shapes(leaves) != _shapes(leaves_by_path(form.shapes))
    else:
        is_first = _is_first_sprint(leaves, first, second, workload)
    if is_first:
        return as_first
    if _LEVELS in leaves and is_sprint(second):
        _LOG.warning("From here on, the logged learning_rate includes sprint's adaptive factor.")
    noted = (notes or {}).get("pinned_roles", {}).items()
    pinned = (*_second_heads(workload, params), *noted, *(second.roles or ()))
    return record_of(dataclasses.replace(second, roles=pinned or None), workload, params)


def leaves(old: Leaves, asked: Asked, settings: Settings, layout: Layout) -> Leaves:
    """Returns the leaves under today's paths."""
    config = configure(asked.algorithm, asked.workload, settings, layout)
    wanted = leaves_by_path(jax.eval_shape(init_state, config, layout.abstract_params))
    # The sides of `on_matrices` had lists, but for those that kept the tree under "inner".
    new = {_without_inner(path, wanted): leaf for path, leaf in old.items()}
    if is_sprint(settings):
        at = ("optimizer", "0")
        new = {(at[0], "direction", *p[2:]) if p[:2] == at else p: x for p, x in new.items()}
        if (levels := new.pop(_LEVELS, None)) is not None:
            means = dict(zip(("weight", "stake", "norm"), np.asarray(levels), strict=True))
            new |= {p: np.asarray(means.get(p[-1], 0)) for p in wanted if p[1:2] in _PACED}
    for path, like in wanted.items():
        if path not in new and path[0] in ("repeats", "remainder"):
            new[path] = np.zeros(like.shape, like.dtype)
        elif path not in new:
            lists = (path[:n] for n in range(len(path), 2, -1) if _is_list(path[:n], new))
            if node := next(lists, None):
                items = (new.pop((*node, str(number)), None) for number in itertools.count())
                paths = [p for p in wanted if p[: len(node)] == node]
                new |= {p: x for p, x in zip(paths, items, strict=False) if x is not None}
    return new


def _is_list(at: Names, new: Leaves) -> bool:
    return (*at, "0") in new and not {"matrices", "rest"}.isdisjoint(at)


def _without_inner(path: Names, wanted: Leaves) -> Names:
    shorter = re.sub(r"\b(matrices|rest)\0inner\0", "\\1\0", "\0".join(path))
    return path if path in wanted else tuple(shorter.split("\0"))


def _shapes(leaves: Leaves) -> list[tuple[int, ...]]:
    return sorted(leaf.shape for path, leaf in leaves.items() if path[0] == "optimizer")


def _is_first_sprint(leaves: Leaves, first: Settings, second: Settings, workload: Workload) -> bool:
    """Tells the releases apart in a checkpoint of the official runner's.

    With a given rate their states are alike, and the runner's log shows which warm-up it had.
    """
    if _LEVELS in leaves or ("repeats",) in leaves:
        return False
    if vars(second)["adaptive_rate"]:
        return True
    log = Path(getattr(workload.metrics_logger, "_csv_path", ""))
    rows = csv.DictReader(log.read_text("utf-8").splitlines() if log.is_file() else [])
    steps = (row for row in rows if row.get("learning_rate"))  # Evaluations have rows too.
    logged = next((row["learning_rate"] for row in steps if float(row["global_step"]) == 1), None)
    rates = [s.learning_rate / max(timeline_of(s, workload).warmup, 1) for s in (first, second)]
    if logged and not math.isclose(*rates):
        return abs(float(logged) - rates[0]) < abs(float(logged) - rates[1])
    _LOG.warning(
        "Nothing shows which release began this sprint, so it goes on as the second's would. If it "
        "was the first, pass the keys that CHANGELOG.md lists for that."
    )
    return False


def _first_sprint(horizon: int, given: Mapping[str, Any]) -> dict[str, Any]:
    r = 700 / max(horizon, 350)
    return _both_sprints(r) | {
        **{"learning_rate": 0.013 * r**0.3, "weight_decay": 0.3 * r ** (1 / 4)},
        **{"beta1": 1 - 0.12 * r ** (1 / 6), "gradient_share": 0.27 * r ** (1 / 6)},
        "precondition_frequency": round(10 / r ** (1 / 3)),
        **{"average_span_factor": 0.12 * r ** (1 / 3), "weight_decay_mask": "matrices"},
        **{"schedule": "quadratic", "adaptive_rate": False, "adaptive_decay": False},
    }


def _second_sprint(horizon: int, given: Mapping[str, Any]) -> dict[str, Any]:
    r = 700 / max(horizon, 500)
    phases = {
        "warmup_factor": min(0.05 * r ** (1 / 4) * max(horizon, 500) / horizon, 0.2),
        "decay_steps_factor": max(900 / horizon, 1.0),
    }
    return _both_sprints(r) | {
        **{"learning_rate": 0.022 * r**0.38, "weight_decay": 0.6 * r ** (1 / 6)},
        **{"beta1": 1 - 0.12 * r ** (1 / 4), "gradient_share": 0.2 * r ** (1 / 6)},
        "precondition_frequency": round(10 / r ** (1 / 2)),
        **{"average_span_factor": 0.1 * r ** (1 / 3), "weight_decay_mask": "by_role"},
        **{"schedule": "inverse", "adaptive_rate": "learning_rate" not in given},
        "adaptive_decay": "weight_decay" not in given,
        **(phases if given.get("schedule", "inverse") == "inverse" else {}),
    }


def _both_sprints(r: float) -> dict[str, Any]:
    return {
        **{"beta2": 1 - 0.07 * r ** (1 / 2), "factor_decay": 1 - 0.03 * r ** (1 / 2)},
        **{"warmup_factor": 0.02, "decay_steps_factor": 1.0, "grad_clip": 1e-3, "epsilon": 1e-10},
        **{"max_preconditioner_dim": 512, "width_power": 0.25, "weight_average": "growing"},
        **{"echo_limit": 0, "paced_by_loss": True, "fine_tuning": False},
        **{"label_smoothing": 0.0, **SPRINT_KEYS},
    }


def _second_heads(workload: Workload, params: Params) -> list[tuple[str, str]]:
    """Returns overrides that give the second release's roles.

    It found a head by name or number alone. It took only the last axis for the fan-out of a head
    or of a transposed convolution, whatever the bias showed.
    """

    def find(matrices: Sequence[Site], masked: Sequence[Names]) -> Heads:
        named = named_heads(matrices, masked, functools.partial(is_output_layer, workload))
        return named or (last_numbered(matrices, masked, _SECOND_NUMBERED), "its number")

    heads = overrides_for(find, workload, params, ())
    roles = roles_by_path(workload, params, heads).items()
    wide = ((p, *role.split(":")) for p, role in roles if re.match(r"head:.*oo$|.*i+oi$", role))
    return [*heads, *((f"/{p}", f"{kind}:{x[:-1].replace('o', 'i')}o") for p, kind, x in wide)]


def _first_roles(workload: Workload, params: Params) -> dict[str, str]:
    keys = [str(key) for key in params] if isinstance(params, Mapping) else []
    heads = [key for key in keys if is_output_layer(workload, key)]
    heads = heads or [key for key in keys if _HEAD.fullmatch(key.lower())]
    numbered = sorted((len(key), key) for key in keys if re.fullmatch(r"Dense_\d+", key))
    heads, types, roles = heads or [key for _, key in numbered[-1:]], types_of(workload), {}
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
