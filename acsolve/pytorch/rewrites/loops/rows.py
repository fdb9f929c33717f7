"""Where a tensor keeps the rows that a loop runs over.

The rows of a region are those of its seed: for a language model's head, the batch's tokens. A later
tensor may spread them over several dimensions, merge them with its columns, or hold only some.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from torch.fx import Node

from acsolve.pytorch.fx.nodes import Size, count, formula, hint, shape

# How the chunks' results become one: joined row by row, or merged across rows. An op with
# "terms", such as a weight's gradient, adds up its rows in a way of its own, so none can be masked.
Combine = Literal["rows", "sum", "max", "min", "product", "terms"]

# Why an op is blocked.
MIXES = "mixes the rows"
NO_RULE = "has no chunking rule"
RANDOM = "is random"
LEAVES = "leaves the graph"


@dataclass(frozen=True)
class Cut:
    """A slice that drops rows: seen as [outer, size, inner], they keep `length` of `size`."""

    key: tuple[Any, ...]  # equal for cuts that keep the same rows
    position: int = field(compare=False)  # of the sliced dimension, among those of the rows
    outer: Size = field(compare=False)
    size: Size = field(compare=False)
    inner: Size = field(compare=False)
    length: Size = field(compare=False)
    bounds: tuple[Size | None, Size | None, Size] = field(compare=False)  # start, end and step


@dataclass(frozen=True)
class Rows:
    dims: tuple[int, ...]  # slowest first; none of them has size 1
    # The slices that the rows have been through. A loop still runs over every row of the seed, and
    # masks the dropped ones wherever they could reach a result.
    cuts: tuple[Cut, ...] = ()
    # Entries of the last dimension for each row: above 1 after a view merged rows and columns.
    repeat: Size = field(default=1, compare=False)
    _repeat: Any = field(init=False)  # its formula: to compare a dynamic size would add a guard

    def __post_init__(self) -> None:
        object.__setattr__(self, "_repeat", formula(self.repeat))

    @property
    def repeats(self) -> bool:
        return bool(self._repeat != 1)

    def sizes(self, node: Node) -> list[Size]:
        return [shape(node)[dim] for dim in self.dims]

    def count(self, node: Node) -> Size:
        entries = math.prod(self.sizes(node))
        return entries // self.repeat if self.repeats else entries

    def width(self, node: Node) -> int:
        """The elements in each row."""
        return count(shape(node)) // max(1, hint(self.count(node)))

    def order(self, node: Node) -> list[int]:
        """The permutation that puts the rows first."""
        return [*self.dims, *(dim for dim in range(len(shape(node))) if dim not in self.dims)]

    def row_shape(self, node: Node) -> list[Size]:
        """The shape of one row, as a loop takes and gives it."""
        return [self.repeat, *(shape(node)[dim] for dim in self.order(node)[len(self.dims) :])]


@dataclass(frozen=True)
class Placement:
    """How an op runs on a chunk. Operands that are not listed are read whole."""

    operands: dict[Node, Rows]
    result: Rows | None  # None if the op reduces across the rows
    combine: Combine = "rows"


class Blocked(Exception):
    """An op that cannot run a chunk at a time."""

    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(f"{node.name} {reason}")
        self.node, self.reason = node, reason


class Mixes(Blocked):
    def __init__(self, node: Node) -> None:
        super().__init__(node, MIXES)


def inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
