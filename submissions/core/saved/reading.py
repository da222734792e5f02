"""Reads whatever state the runner hands back, of any version."""

import json
import logging
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ..fields import HyperparameterError
from ..state import Carry, Weights
from . import earlier_sprint, version_1
from .form import VERSION, Form, Stored, leaves_by_path
from .record import Asked, Record, resumed_settings

_LOG = logging.getLogger(__name__)


def read(carry: Carry, asked: Asked, form: Form, notes: Mapping[str, Any] | None) -> Stored:
    """`form` is that of the settings in use. `notes` are what the shim saved beside the state."""
    state, *weights = _without_device_axes(carry)
    leaves = leaves_by_path(state)
    version = int(leaves.get(("version",), 1))
    if version > VERSION:
        raise HyperparameterError(
            f"The checkpoint has format version {version}, and this release reads up to "
            f"{VERSION}. Upgrade algoperf-submissions."
        )
    if version == 2:
        raise HyperparameterError(
            "The checkpoint has format version 2, which no release wrote. Resume it on the commit "
            "that wrote it."
        )
    layout, release = form.config.layout, "0401450"
    if version == 1:
        record, release = version_1.record(leaves, asked, form, notes)
    else:
        record = Record(**json.loads(np.asarray(leaves["record",]).tobytes()))
    settings = form.settings
    is_earlier_sprint = version < 4 and earlier_sprint.is_sprint(settings)
    if is_earlier_sprint:
        shapes = {path: shape for path, (_, shape) in zip(layout.paths, layout.shapes, strict=True)}
        record = earlier_sprint.record(record, shapes)
    if record != form.record:
        settings, changes = resumed_settings(record, settings, asked, layout.abstract_params)
        if changes and not is_earlier_sprint and jax.process_index() == 0:
            _LOG.warning("The trial keeps the settings that it began with: %s.", "; ".join(changes))
    if version == 1:
        leaves = version_1.leaves(leaves, asked, settings, layout)
    if is_earlier_sprint:
        settings = earlier_sprint.settings(settings, leaves, asked.workload, release)
        leaves = earlier_sprint.leaves(leaves)
    return Stored(settings, record, leaves, Weights(*weights))


def _without_device_axes(carry: Carry) -> Carry:
    """Each official resume stacks a copy for each device onto every leaf. A scalar shows it.

    The runner holds those copies until the first step is over, and they would not fit beside it.
    So one of each goes to the host, and the devices' are freed.
    """
    first = (0,) * np.ndim(carry.state["step"])
    if not first:
        return carry

    def on_host(leaf: jax.Array | np.ndarray) -> np.ndarray:
        if isinstance(leaf, np.ndarray):
            return np.asarray(leaf[first])
        shard = np.asarray(leaf.addressable_data(0))  # It may lack the axis that was split.
        copy = np.array(shard[first[leaf.ndim - shard.ndim :]])
        leaf.delete()
        return copy

    return jax.tree.map(on_host, carry)
