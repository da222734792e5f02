"""Molecules as graphs, and many of them packed into one graph of fixed size."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import ShimError
from ..spec import Tensor

NODE_FEATURES, EDGE_FEATURES = 32, 5

_ELEMENTS = (6, 7, 8, 9, 15, 16, 17, 35, 53)
# The mean molecule has 19 atoms and 39 directed bonds. One that no longer fits is left out.
_NODES, _EDGES, _SLACK = 21, 44, 8


class GraphsTuple(NamedTuple):
    """This has the fields of jraph's graphs. Nodes and edges beyond the counted are padding."""

    nodes: Tensor
    edges: Tensor
    receivers: Tensor
    senders: Tensor
    globals: Tensor
    n_node: Tensor
    n_edge: Tensor


def empty_graphs(count: int) -> GraphsTuple:
    """Returns a packed graph of padding alone, with room for so many molecules."""
    nodes, edges = _NODES * (count + _SLACK), _EDGES * (count + _SLACK)
    return GraphsTuple(
        np.zeros((nodes, NODE_FEATURES), np.float32),
        np.zeros((edges, EDGE_FEATURES), np.float32),
        np.full(edges, nodes - 1, np.int32),  # Padding edges loop on a padding node.
        np.full(edges, nodes - 1, np.int32),
        None,
        np.zeros(count, np.int32),
        np.zeros(count, np.int32),
    )


def owners_of(graph: GraphsTuple) -> jax.Array:
    """Returns each node's graph. Padding gets an index past the last, which segment sums drop."""
    nodes = jnp.arange(len(graph.nodes))
    return jnp.searchsorted(jnp.cumsum(graph.n_node), nodes, "right", method="compare_all")


def _ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns `arange(start, start + size)` for each pair, end to end."""
    return np.repeat(starts - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())


@dataclasses.dataclass(frozen=True)
class Molecules:
    """This holds all molecules as one graph, and where each one starts in it."""

    all: GraphsTuple  # End to end, with each edge's nodes numbered within its molecule.
    first_node: np.ndarray
    first_edge: np.ndarray

    def pack(self, index: np.ndarray) -> tuple[GraphsTuple, np.ndarray]:
        """Returns the chosen molecules as one padded graph, and which of them fit."""
        packed, n_node, n_edge = (
            empty_graphs(len(index)),
            self.all.n_node[index],
            self.all.n_edge[index],
        )
        fits = (n_node.cumsum() < len(packed.nodes)) & (n_edge.cumsum() <= len(packed.edges))
        n_node, n_edge = n_node * fits, n_edge * fits
        nodes, edges = (
            _ranges(self.first_node[index], n_node),
            _ranges(self.first_edge[index], n_edge),
        )
        shift = np.repeat(n_node.cumsum() - n_node, n_edge)
        packed.nodes[: len(nodes)] = self.all.nodes.take(nodes, axis=0)
        packed.edges[: len(edges)] = self.all.edges.take(edges, axis=0)
        packed.senders[: len(edges)] = self.all.senders[edges] + shift
        packed.receivers[: len(edges)] = self.all.receivers[edges] + shift
        return packed._replace(n_node=n_node, n_edge=n_edge), fits


def read_molecules(smiles: Sequence[str]) -> Molecules:
    """Parses SMILES strings into graphs, with RDKit."""
    try:
        from rdkit import Chem
    except ImportError:
        raise ShimError(
            "The tox21 workload needs RDKit, from the extra `suite`. In the project's folder, run: "
            "pip install '.[suite]'"
        ) from None
    atoms, bonds, sizes = [], [], []
    for text in smiles:
        # Unsanitised, since which valences RDKit accepts differs between its releases.
        molecule = Chem.MolFromSmiles(text, sanitize=False)
        molecule.UpdatePropertyCache(strict=False)
        Chem.FastFindRings(molecule)
        sizes.append((molecule.GetNumAtoms(), 2 * molecule.GetNumBonds()))
        atoms += [_atom(molecule.GetAtomWithIdx(i)) for i in range(molecule.GetNumAtoms())]
        for bond in map(molecule.GetBondWithIdx, range(molecule.GetNumBonds())):
            order = {1.0: 0, 2.0: 1, 1.5: 2}.get(bond.GetBondTypeAsDouble(), 3)
            ends, ring = (bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()), bond.IsInRing()
            bonds += [(*ends, order, ring), (*ends[::-1], order, ring)]
    nodes = np.zeros((len(atoms), NODE_FEATURES), np.float32)
    np.put_along_axis(nodes, np.array(atoms), 1, axis=1)
    senders, receivers, orders, rings = np.array(bonds).T
    edges = np.column_stack([np.eye(EDGE_FEATURES - 1)[orders], rings])
    n_node, n_edge = np.array(sizes, np.int32).T
    graphs = GraphsTuple(nodes, edges.astype(np.float32), receivers, senders, None, n_node, n_edge)
    return Molecules(graphs, n_node.cumsum() - n_node, n_edge.cumsum() - n_edge)


def _atom(atom: Any) -> tuple[int, ...]:
    """Returns the positions of the ones among an atom's features."""
    number = atom.GetAtomicNum()
    return (
        _ELEMENTS.index(number) if number in _ELEMENTS else 9,
        10 + min(atom.GetDegree(), 6),
        17 + min(atom.GetTotalNumHs(), 4),
        24 + max(min(atom.GetFormalCharge(), 2), -2),
        27 + atom.GetIsAromatic(),
        29 + atom.IsInRing(),
    )
