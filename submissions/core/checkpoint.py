"""Turns a trial's state into the form that the runner holds and saves, and reads that back."""

import dataclasses
import json
import logging
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from .._version import __version__
from ..optim.trees import PyTree
from . import optional
from .hyperparameters import HyperparameterError, fields_of, given_values
from .settings import PRECISION_KEYS, Settings, total_steps_of
from .step import Carry, jitted
from .step_config import StepConfig
from .workload import Hyperparameters, ModelState, Params, leaves_by_path

FORMAT_VERSION = 4  # Raise it when the layout changes, and add a migration.

State: TypeAlias = PyTree
Leaves: TypeAlias = dict[tuple[str, ...], Any]

_LOG = logging.getLogger(__name__)
_BLOCK_STACKS = {"moments", "factors", "bases"}  # Their length depends on the number of devices.
# These suit the machine or the reader, so a resumed trial takes them if they are given.
_CHANGEABLE = ("sharding", "log_period", "diagnostics_period", "echo_limit", "echo_buffer")


class Weights(NamedTuple):
    """What the runner evaluates."""

    params: Params
    model_state: ModelState


class Record(NamedTuple):
    """What a trial began with. It goes on with that, whatever becomes of the defaults."""

    settings: dict[str, Any]  # As JSON has them.
    horizon: int  # The total steps.
    roles: dict[str, str]  # By path, if the trial uses roles.


class Stored(NamedTuple):
    """A state that was read, in today's layout, with the settings to go on with."""

    settings: Settings
    record: Record
    leaves: Leaves
    weights: Weights


def unstarted() -> State:
    """Returns the state before the first step. Flax can restore any state into a single leaf."""
    return np.array(FORMAT_VERSION, np.int32)


def is_unstarted(state: State) -> bool:
    """Returns whether the state is from `unstarted`."""
    return hasattr(state, "shape")


def settings_as_json(settings: Settings) -> dict[str, Any]:
    """Returns the settings as JSON values. Other objects can be compared, but not read back."""
    values = {name: getattr(settings, name) for name in fields_of(type(settings))}
    if scale := settings.loss_scale:
        values["loss_scale"] = getattr(scale, "fixed_scale", None) or dataclasses.asdict(scale)
    text = json.dumps(values, default=lambda x: {"repr": re.sub(" at 0x[0-9a-f]+", "", repr(x))})
    return json.loads(text)


class StateFormat:
    """Turns one trial's state into the stored form, and back."""

    def __init__(self, settings: Settings, config: StepConfig) -> None:
        self.settings, self.config = settings, config
        params, roles = config.layout.abstract_params, {}
        if config.roles is not None:
            from .features.roles import spelled_by_path

            roles = spelled_by_path(jax.tree.unflatten(config.layout.structure, config.roles))
        total_steps = total_steps_of(settings, config.workload)
        self.record = Record(settings_as_json(settings), total_steps, roles)
        self.shapes = jax.eval_shape(jitted(config).init_state, config, params)
        self._has_keys = any(map(_is_key, jax.tree.leaves(self.shapes)))
        self._header = {
            "version": unstarted(),
            "release": np.frombuffer(__version__.encode(), np.uint8),
            "record": np.frombuffer(json.dumps(self.record._asdict()).encode(), np.uint8),
        }

    def for_runner(self, training: Carry, evaluated: Weights | None = None) -> Carry:
        """Returns the stored form. If other weights are evaluated, it holds the training ones."""
        state = {**training.state, **self._header}
        weights = Weights(training.params, training.model_state)
        if self._has_keys:  # The official checkpoints can't hold typed random keys.
            state = jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else x, state)
        if self.config.evaluates_other_weights:  # Between evaluations these are the same buffers.
            state["swap"] = {"evaluating": np.array(bool(evaluated)), "held": weights._asdict()}
        return Carry(state, *(evaluated or weights))

    def from_stored(self, stored: Stored) -> tuple[Carry, Weights | None]:
        """Undoes `for_runner`. Loss and fp8 scales start afresh if the precision has changed."""
        leaves, weights = stored.leaves, stored.weights
        if any(stored.record.settings[k] != self.record.settings[k] for k in PRECISION_KEYS):
            leaves = {path: x for path, x in leaves.items() if path[0] not in ("loss_scale", "fp8")}
            if "loss_scale" in self.shapes:
                from .features.mixed_precision import initial_scales

                leaves |= leaves_by_path(jax.device_get(initial_scales(self.settings)))
        unused = leaves.keys() - leaves_by_path(self.shapes).keys()
        if unused := {path for path in unused if path[0] not in (*self._header, "swap")}:
            raise _mismatch(min(unused))
        state = _restore_tree(leaves, (), like=self.shapes)
        if not leaves.get(("swap", "evaluating"), False):
            return Carry(state, *weights), None
        return Carry(state, *_restore_tree(leaves, ("swap", "held"), like=weights)), weights


def read(
    carry: Carry,
    today: StateFormat,
    hyperparameters: Hyperparameters,
    notes: Mapping[str, Any] | None,
) -> Stored:
    """Reads whatever state the runner hands back. `notes` are what the shim saved beside it."""
    state, params, model_state = _without_device_axes(carry)
    leaves, weights = leaves_by_path(state), Weights(params, model_state)
    version = int(leaves.get(("version",), 1))
    if version > FORMAT_VERSION:
        raise HyperparameterError(
            f"The checkpoint has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade algoperf-submissions."
        )
    if version == FORMAT_VERSION:
        record = read_record(leaves)
        return Stored(resumed_settings(record, today, hyperparameters), record, leaves, weights)
    if not optional.is_present("migrate", folder="migrations"):
        raise HyperparameterError(
            "An earlier release wrote this checkpoint, and an exported entry reads only its own. "
            "Resume with the entry that wrote it, or with the file that this was exported from."
        )
    from .migrations.migrate import migrate

    return migrate(version, leaves, weights, today, hyperparameters, notes)


def read_record(leaves: Leaves) -> Record:
    """Returns the record among a stored state's leaves."""
    return Record(**json.loads(np.asarray(leaves["record",]).tobytes()))


def resumed_settings(
    begun: Record, today: StateFormat, hyperparameters: Hyperparameters, warn: bool = True
) -> Settings:
    """Returns today's settings with the trial's own put back, and warns of those that differ."""
    if begun == today.record:
        return today.settings
    settings, workload, now = today.settings, today.config.workload, today.record.settings
    fields, given = fields_of(type(settings)), given_values(type(settings), hyperparameters).keys()
    changeable = (given & _CHANGEABLE) | set(PRECISION_KEYS if given & PRECISION_KEYS else ())
    kept: dict[str, Any] = {}
    for name in sorted(now.keys() & begun.settings.keys() - changeable):
        if (value := begun.settings[name]) != now[name]:
            try:
                is_tuple = isinstance(value, list) and isinstance(getattr(settings, name), tuple)
                kept[name] = fields[name].read(tuple(value) if is_tuple else value)
            except ValueError as error:
                raise HyperparameterError(
                    f"The checkpoint began with {name} = {value}, which can't be put back: "
                    f"{error}. Give the hyperparameter that value, or start a new trial."
                ) from None
    if total_steps_of(dataclasses.replace(settings, **kept), workload) != begun.horizon:
        kept["step_hint_factor"] = (begun.horizon + 0.5) / workload.step_hint
    changed = set(kept)
    if begun.roles:
        optional.require("roles")
        from .features.roles import pinning_overrides

        overrides, asked = kept.get("roles", settings.roles) or (), settings.roles or ()
        params = today.config.layout.abstract_params
        if pins := pinning_overrides(begun.roles, workload, params, overrides):
            kept["roles"], changed = (*overrides, *pins), changed | {"roles"}
        elif overrides[: len(asked)] == asked:  # The others name the traced output layers.
            changed.discard("roles")
    if changed and warn and jax.process_index() == 0:
        changes = (f"{name} is {kept[name]} and not {now[name]}" for name in sorted(changed))
        _LOG.warning("The trial keeps the settings that it began with: %s.", "; ".join(changes))
    return dataclasses.replace(settings, **kept)


def _without_device_axes(carry: Carry) -> Carry:
    """Undoes the official runner's resume, which stacks a copy for each device onto every leaf.

    The runner holds those copies until the first step is over, and they would not fit beside it.
    So one of each goes to the host, and the devices' are freed.
    """
    first = (0,) * np.ndim(carry.state["step"])
    if not first:
        return carry

    def on_host(leaf: jax.Array | np.ndarray) -> np.ndarray:
        if isinstance(leaf, np.ndarray):
            return np.asarray(leaf[first])
        shard = np.asarray(leaf.addressable_data(0))  # It may lack the axis that was sharded.
        copy = np.array(shard[first[leaf.ndim - shard.ndim :]])
        leaf.delete()
        return copy

    return jax.tree.map(on_host, carry)


def _is_key(leaf: jax.Array) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _restore_tree(leaves: Leaves, prefix: tuple[str, ...], like: PyTree) -> PyTree:
    found = [_restore_leaf(leaves, prefix + path, x) for path, x in leaves_by_path(like).items()]
    return jax.tree.unflatten(jax.tree.structure(like), found)


def _restore_leaf(leaves: Leaves, path: tuple[str, ...], like: jax.Array) -> jax.Array | np.ndarray:
    if path not in leaves:
        raise _mismatch(path)
    leaf = leaves[path]
    if _is_key(like) and not _is_key(leaf):
        kinds = []
        jax.eval_shape(lambda key: kinds.append(jax.random.key_impl(key)), like)
        leaf = jax.random.wrap_key_data(leaf, impl=kinds[0])
    if leaf.ndim == like.ndim == 3 and len(leaf) != like.shape[0] and _BLOCK_STACKS & set(path):
        padding = [(0, max(like.shape[0] - len(leaf), 0)), (0, 0), (0, 0)]
        leaf = np.pad(np.asarray(leaf)[: like.shape[0]], padding)
    if leaf.shape != like.shape:
        raise _mismatch(path)
    return leaf if leaf.dtype == like.dtype else leaf.astype(like.dtype)


def _mismatch(path: tuple[str, ...]) -> HyperparameterError:
    return HyperparameterError(
        f"The checkpoint does not fit this run: they differ at optimizer_state/{'/'.join(path)}. "
        "Resume with the submission and the workload that wrote it, or start a new trial."
    )
