"""Circuits: which edges between heads and MLPs carry a behaviour, and whether they suffice."""

from mechkit.circuits.edge_map import EdgeMap, patch_edges
from mechkit.circuits.exchange import read_graph
from mechkit.circuits.faithful import Faithfulness, faithfulness
from mechkit.circuits.found import Circuit
from mechkit.circuits.search import circuit

__all__ = [
    "Circuit",
    "EdgeMap",
    "Faithfulness",
    "circuit",
    "faithfulness",
    "patch_edges",
    "read_graph",
]
