"""A likeness of ogbg: a graph network on Tox21 (NIH, EPA and FDA, through MoleculeNet)."""

import csv

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from .. import spec
from .batches import Batch, Split, cut, shuffled
from .data import DataFile
from .graphs import empty_graphs, owners_of, read_molecules
from .layers import Dropout
from .suite import SuiteWorkload

TASKS, _WIDTH = 12, 48


class GraphNetwork(nn.Module):
    """This network has three rounds of message passing, and then pools each graph's nodes."""

    @nn.compact
    def __call__(self, batch: Batch, train: bool, _: bool, dropout_rate: float) -> jax.Array:
        graph = batch["inputs"]
        nodes = nn.Dense(_WIDTH, name="node_embedding")(graph.nodes)
        edges = nn.Dense(_WIDTH, name="edge_embedding")(graph.edges)
        for _round in range(3):
            messages = nn.relu(nn.Dense(_WIDTH)(nodes)[graph.senders] + edges)
            received = jax.ops.segment_sum(messages, graph.receivers, len(nodes))
            nodes += nn.relu(nn.LayerNorm()(nn.Dense(_WIDTH)(jnp.hstack([nodes, received]))))
        pooled = jax.ops.segment_sum(nodes, owners_of(graph), len(graph.n_node))
        pooled /= jnp.sqrt(jnp.maximum(graph.n_node, 1))[:, None]
        hidden = nn.relu(nn.LayerNorm()(nn.Dense(2 * _WIDTH)(pooled)))
        return nn.Dense(TASKS)(Dropout()(hidden, train, dropout_rate))


class Workload(SuiteWorkload, name="tox21"):
    """Like ogbg: graph network on molecules, with masked labels."""

    files = (
        DataFile(
            "molecules",
            "tox21.csv.gz",
            "https://raw.githubusercontent.com/deepchem/deepchem/"
            "fbe3b911a94a6eb8c84c1a9e7ac67a472c49ea80/datasets/tox21.csv.gz",
            "1689278aa402ef8da840be1126c547253338d390cc8526714910a3b2a39fa1c9",
        ),
    )
    model, output_layer, default_dropout = GraphNetwork(), "Dense_7", 0.1
    packing = True
    target_metric_name = "mean_average_precision"
    loss_type = spec.LossType.SIGMOID_CROSS_ENTROPY
    num_train_examples, num_validation_examples = 5783, 1536
    num_eval_train_examples = num_test_examples = 512
    default_batch_size, eval_batch_size = 64, 256
    step_hint, eval_period_steps = 1000, 16

    def _load(self, *contents: bytes) -> dict[str, Split]:
        rows = list(csv.reader(contents[0].decode().splitlines()))[1:]
        # A molecule that has several rows is one example, or it could be in two splits.
        smiles, owner = np.unique([row[-1] for row in rows], return_inverse=True)
        labels = np.full((len(smiles), TASKS), -1, np.float32)
        np.maximum.at(labels, owner, [[float(cell or -1) for cell in row[:TASKS]] for row in rows])
        self._molecules = read_molecules(smiles.tolist())
        examples = {
            "inputs": np.arange(len(smiles)),
            "targets": np.maximum(labels, 0),
            "weights": (labels >= 0).astype(np.float32),
        }
        return cut(shuffled(examples), self.num_train_examples, self.num_validation_examples)

    def _collate(self, examples: Split) -> Batch:
        graphs, fits = self._molecules.pack(examples["inputs"])
        return {**examples, "inputs": graphs, "weights": examples["weights"] * fits[:, None]}

    def example_batch(self, batch_size: int) -> Batch:
        """Returns a batch of the right shapes and dtypes, for tracing without the data."""
        labels = np.zeros((batch_size, TASKS), np.float32)
        return {"inputs": empty_graphs(batch_size), "targets": labels, "weights": labels + 1}

    def _losses(self, labels: jax.Array, logits: jax.Array, label_smoothing: float) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(logits, labels + label_smoothing * (0.5 - labels))

    def _measure(
        self, logits: spec.Tensor, batch: Batch, params: spec.ParameterContainer
    ) -> dict[str, jax.Array]:
        return {"scored": jnp.stack([batch["targets"], logits, batch["weights"]], axis=-1)}

    def _summarize(self, measured: dict[str, np.ndarray]) -> dict[str, float]:
        from sklearn.metrics import average_precision_score

        by_task = np.concatenate(measured.pop("scored")).transpose(1, 2, 0)
        # Weights that have diverged rank all alike.
        each = [average_precision_score(y[w > 0], np.nan_to_num(s[w > 0])) for y, s, w in by_task]
        return {**super()._summarize(measured), "mean_average_precision": float(np.mean(each))}
