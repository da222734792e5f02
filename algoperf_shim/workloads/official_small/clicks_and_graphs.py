"""The official DLRM and graph network, made small."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ... import spec
from .. import adult, tox21
from ..batches import Batch
from ..graphs import owners_of
from ..layers import Dropout
from .parts import Dense
from .resizable import Resizable

_ROWS, _NUMBERS = 8192, 6  # The embedding is too long for a preconditioner, as the official one is.


class _Dlrm(nn.Module):
    width: int = 96
    depth: int = 3  # The hidden layers of the top MLP. The last is half as wide as the others.

    @nn.compact
    def __call__(self, batch: Batch, train: bool, _: bool, rate: float) -> jax.Array:
        normal = nn.initializers.normal
        numbers, ids = jnp.split(batch["inputs"], [_NUMBERS], axis=1)
        for width in (math.ceil(self.width / 3), 8):
            numbers = nn.relu(Dense(width, bias_init=normal(width**-0.5))(numbers))
        table = self.param("embedding_table", nn.initializers.uniform(_ROWS**-0.5), (_ROWS, 8))
        features = jnp.concatenate([numbers[:, None], table[ids.astype(jnp.int32)]], axis=1)
        pairs = (features @ features.mT)[:, *np.triu_indices(features.shape[1])]

        def dense(x: jax.Array, width: int) -> jax.Array:
            spread = normal((2 / (x.shape[1] + width)) ** 0.5)
            return nn.Dense(width, kernel_init=spread, bias_init=normal(width**-0.5))(x)

        x = jnp.concatenate([numbers, pairs], axis=1)
        for _layer in range(self.depth - 1):
            x = nn.relu(dense(x, self.width))
        x = nn.relu(dense(x, self.width // 2))
        return dense(Dropout()(x, train, rate), 1)


class SmallCriteo(Resizable, adult.Workload):
    """Like criteo1tb: a DLRM without normalisation, with a long embedding of small entries."""

    model, max_allowed_runtime_sec = _Dlrm(), 600  # type: ignore[assignment]
    family, width_multiple = "small_criteo", 2
    chosen_batch_size = adult.Workload.default_batch_size

    def is_output_params(self, param_key: spec.ParameterKey) -> bool:
        """Returns whether a top-level key of the parameters names the output layer."""
        return param_key == f"Dense_{2 + self.model.depth}"  # The bottom MLP has the first two.


class _GraphNetwork(nn.Module):
    width: int = 24
    depth: int = 2  # Rounds of message passing.

    @nn.compact
    def __call__(self, batch: Batch, train: bool, _: bool, rate: float) -> jax.Array:
        graph, width = batch["inputs"], self.width
        owners, count = owners_of(graph), len(graph.n_node)

        def updated(*parts: jax.Array) -> jax.Array:
            x = nn.relu(nn.LayerNorm()(nn.Dense(width)(jnp.hstack(parts))))
            return Dropout()(x, train, rate)

        nodes = nn.Dense(width, name="node_embedding")(graph.nodes)
        edges = nn.Dense(width, name="edge_embedding")(graph.edges)
        wholes, ends = jnp.zeros((count, tox21.TASKS)), (graph.senders, graph.receivers)
        for _round in range(self.depth):
            around = wholes[jnp.minimum(owners, count - 1)]
            edges = updated(edges, *(nodes[end] for end in ends), around[graph.senders])
            sums = (jax.ops.segment_sum(edges, end, len(nodes)) for end in ends)
            nodes = updated(nodes, *sums, around)
            of_edges = jax.ops.segment_sum(edges, owners[graph.senders], count)
            wholes = updated(jax.ops.segment_sum(nodes, owners, count), of_edges, wholes)
        return nn.Dense(tox21.TASKS, name="head")(wholes)


class SmallOgbg(Resizable, tox21.Workload):
    """Like ogbg: edges, nodes and graphs are updated in turn, with layer norm and dropout."""

    model, output_layer, chosen_batch_size = _GraphNetwork(), "head", 32  # type: ignore[assignment]
    family = "small_ogbg"
    step_hint, eval_period_steps, max_allowed_runtime_sec = 900, 15, 600
    num_eval_train_examples = num_test_examples = 256
