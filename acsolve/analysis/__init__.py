"""Questions about a graph or a plan. Every answer is the same under any hash seed.

A node is an op, an input or a parameter, by name. The candidates are the costly ops that a knapsack
solver chooses among.
"""

from acsolve.analysis.costly import candidate_memory, candidate_runtime, candidates
from acsolve.analysis.networks import candidate_graph, dependency_graph, full_graph, reduced_graph
from acsolve.analysis.plans import Decision, alive_at_peak, decisions, score_recorded
from acsolve.analysis.structure import (
    bytes_read,
    consumers,
    cut_points,
    leaf_nodes,
    levels,
    op_names,
    top_nodes,
)
from acsolve.analysis.tradeoff import Point, frontier, knee

__all__ = [
    "Decision",
    "Point",
    "alive_at_peak",
    "bytes_read",
    "candidate_graph",
    "candidate_memory",
    "candidate_runtime",
    "candidates",
    "consumers",
    "cut_points",
    "decisions",
    "dependency_graph",
    "frontier",
    "full_graph",
    "knee",
    "leaf_nodes",
    "levels",
    "op_names",
    "reduced_graph",
    "score_recorded",
    "top_nodes",
]
