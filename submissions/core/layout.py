"""Says where each array of a trial lives. By default, all but the batch is replicated."""

import dataclasses
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from ..optim.trees import PyTree
from . import optional
from .workload import Params

T = TypeVar("T")
Shardings: TypeAlias = PyTree  # A `NamedSharding` for each leaf of some tree.


@dataclasses.dataclass(frozen=True)
class Layout:
    """Data parallelism. `features/sharded_layout.py` overrides the methods to shard more."""

    mesh: Mesh | AbstractMesh
    is_on_cpu: bool
    structure: jax.tree_util.PyTreeDef  # Of the parameters.
    shapes: tuple[jax.ShapeDtypeStruct, ...]

    @property
    def replicated(self) -> NamedSharding:
        """A whole copy on each device."""
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def batch_sharded(self) -> NamedSharding:
        """The first axis divided among the devices."""
        return NamedSharding(self.mesh, PartitionSpec("batch"))

    @property
    def abstract_params(self) -> Params:
        """The parameters' shapes and dtypes."""
        return jax.tree.unflatten(self.structure, self.shapes)

    @property
    def shards_state(self) -> bool:
        """Whether the devices divide the optimizer's state among them."""
        return False

    def for_state(self, state: PyTree) -> Shardings:
        """Returns the shardings of the state."""
        return jax.tree.map(lambda _: self.replicated, state)

    def for_training(self) -> Shardings:
        """Returns the shardings of the weights between two steps."""
        return self.for_evaluation()

    def for_evaluation(self) -> Shardings:
        """Returns the shardings that the workload gave its weights, and expects to evaluate."""
        return jax.tree.map(lambda _: self.replicated, self.abstract_params)

    def unshard(self, params: T) -> T:
        """Constrains the weights, or their gradient, for a pass over the batch."""
        return params

    def shard_for_update(self, params: T, roles: Any) -> T:
        """Constrains the weights, or their gradient, for the optimizer."""
        return params

    def shard_for_training(self, params: T) -> T:
        """Constrains the updated weights to `for_training`."""
        return params

    def shard_like_state(self, params: T) -> T:
        """Constrains the weights to the shardings of their moments, which moves no data."""
        return params


def layout_of(mode: str, params: Params, accelerators: Mesh | AbstractMesh | None = None) -> Layout:
    """Returns the layout for a value of `sharding` and for the workload's initial weights.

    With `accelerators`, it is for those and not for the devices at hand. A step can then be traced,
    and perhaps compiled, but not run.
    """
    leaves, structure = jax.tree.flatten(params)
    layout = Layout(
        mesh=accelerators or Mesh(np.array(jax.devices()), ("batch",)),
        is_on_cpu=accelerators is None and jax.default_backend() == "cpu",
        structure=structure,
        shapes=tuple(jax.ShapeDtypeStruct(x.shape, jnp.result_type(x)) for x in leaves),
    )
    found = [getattr(leaf, "sharding", None) for leaf in leaves]
    own = [s if isinstance(s, NamedSharding) and not s.is_fully_replicated else None for s in found]
    if not any(own) and (mode == "replicated" or layout.mesh.size == 1):
        return layout
    optional.require("sharded_layout")
    from .features.sharded_layout import sharded_layout

    return sharded_layout(layout, mode, own, keeps_mesh=accelerators is not None)
