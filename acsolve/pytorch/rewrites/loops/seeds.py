"""Find the ops that make a loss's large values: their rows are much wider than their inputs'."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch.fx import Graph, Node

from acsolve.pytorch.fx.nodes import (
    PRODUCTS,
    ancestors,
    count,
    forward_results,
    hint,
    is_layer,
    is_tensor,
    op_name,
    shape,
    tensor_inputs,
    value,
)
from acsolve.pytorch.rewrites.loops.placement import place
from acsolve.pytorch.rewrites.loops.rows import Blocked, Rows
from acsolve.pytorch.rewrites.loops.rules import is_pointwise

_WIDENING = 2  # a seed's rows are at least this many times as wide as those that it reads
_MINOR = 16  # a value this many times smaller than a seed's does not set the peak


@dataclass(frozen=True)
class Choice:
    """One dimension along which to cut a seed."""

    rows: Rows
    width: int
    narrow: int  # rows no wider than this, such as those that the seed reads, may exist whole


@dataclass(frozen=True)
class Seed:
    name: str  # of its node, in the joint graph and in any copy
    choices: tuple[Choice, ...]  # best first


def find_seeds(graph: Graph, forward_outputs: int) -> list[Seed]:
    """The widening ops at the end of forward, largest first.

    An op that two more layers follow belongs to the model's trunk, where recomputation does better.
    """
    forward = ancestors(forward_results(graph, forward_outputs))
    layers: dict[Node, int] = {}  # the most layers on a path from a node to forward's results
    found: dict[Node, list[Choice]] = {}
    for node in reversed(graph.nodes):
        if node in forward:
            after = max((layers[user] for user in node.users if user in forward), default=0)
            layers[node] = after + is_layer(node)
            if after <= (op_name(node) in PRODUCTS) and (ways := list(choices(node))):
                found[node] = ways
    nodes = sorted(found, key=lambda node: (-count(shape(node)), not is_layer(node), node))

    # A teacher's head may read wider rows than the student's, and they too stay outside the region.
    narrow: dict[int, int] = {}
    for best, *_ in found.values():
        narrow[best.width] = max(best.narrow, narrow.get(best.width, 0))
    return [
        Seed(node.name, tuple(_widened(choice, narrow) for choice in found[node]))
        for node in nodes
        if count(shape(node)) * _MINOR > count(shape(nodes[0]))
    ]


def _widened(choice: Choice, narrow: dict[int, int]) -> Choice:
    return replace(choice, narrow=max(choice.narrow, narrow.get(choice.width, 0)))


def choices(node: Node) -> Iterator[Choice]:
    """The dimensions along which an op widens its rows, best first."""
    if not is_tensor(node) or not value(node).is_floating_point() or not count(shape(node)):
        return
    rank, elements = len(shape(node)), count(shape(node))
    if op_name(node) in PRODUCTS:
        dims = [rank - 2, *range(rank - 2), rank - 1]
    elif is_pointwise(node):
        outer = all(count(shape(given)) * _WIDENING <= elements for given in tensor_inputs(node))
        dims = list(range(rank)) if outer else []
    else:
        return
    for rows in (Rows((dim,)) for dim in dims if hint(shape(node)[dim]) > 1):
        try:
            operands = place(node, node, rows).operands
        except Blocked:
            continue
        reads = max((wanted.width(operand) for operand, wanted in operands.items()), default=0)
        if reads and (width := rows.width(node)) >= _WIDENING * reads:
            yield Choice(rows, width, max(reads, width // _MINOR))
