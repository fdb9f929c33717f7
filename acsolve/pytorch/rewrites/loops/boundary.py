"""The ops around a loop, which turn whole tensors into one entry for each of its rows, and back."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from acsolve.pytorch.fx.nodes import memory_order, same, shape, value
from acsolve.pytorch.rewrites.editor import Editor
from acsolve.pytorch.rewrites.loops.rows import Cut, Rows, inverse


class LoopBoundary:
    """Prepares the inputs of one loop, with ops that it adds before `anchor`."""

    def __init__(self, editor: Editor, anchor: Node, device: torch.device) -> None:
        self.editor, self._anchor, self._device = editor, anchor, device
        self._positions: dict[tuple[Cut, ...], Node] = {}
        self._kept: dict[tuple[Cut, ...], Node] = {}

    def is_view(self, node: Node, rows: Rows) -> bool:
        """Whether `by_row` is as cheap as looking up each chunk by its `coordinates`."""
        strides = [value(node).stride(dim) for dim in rows.dims]
        neighbours = zip(strides, strides[1:], rows.sizes(node)[1:], strict=False)
        merge = all(same(slow, fast * size) for slow, fast, size in neighbours)
        return (merge and not rows.cuts) or rows.repeats

    def by_row(self, node: Node, rows: Rows) -> Node:
        """`node` as [row, ...]. A row that it lacks is a copy of another, and so valid input."""

        def arrange(tensor: Tensor, positions: Tensor | None) -> Tensor:
            tensor = tensor.permute(rows.order(node)).reshape(
                rows.count(node), *rows.row_shape(node)
            )
            return tensor if positions is None else tensor[positions.to(tensor.device)]

        positions = self._position(rows.cuts) if rows.cuts else None
        return self.editor.record(self._anchor, arrange, node, positions)  # type: ignore[no-any-return]

    def coordinates(self, node: Node, rows: Rows) -> list[Node]:
        """For each of the rows' dimensions, the index of every row along it."""

        def unravel(positions: Tensor | None) -> list[Tensor]:
            sizes = rows.sizes(node)
            if positions is None:
                positions = torch.arange(math.prod(sizes), device=value(node).device)
            return [positions // math.prod(sizes[i + 1 :]) % size for i, size in enumerate(sizes)]

        positions = self._position(rows.cuts) if rows.cuts else None
        return self.editor.record(self._anchor, unravel, positions)  # type: ignore[no-any-return]

    def kept(self, cuts: tuple[Cut, ...]) -> Node:
        if cuts not in self._kept:
            self._kept[cuts] = self.editor.record(self._anchor, torch.ge, self._position(cuts), 0)
        return self._kept[cuts]

    def _position(self, cuts: tuple[Cut, ...]) -> Node:
        if cuts not in self._positions:
            self._positions[cuts] = self.editor.record(self._anchor, _positions, cuts, self._device)
        return self._positions[cuts]


def _positions(cuts: Sequence[Cut], device: torch.device) -> Tensor:
    """For each row of the seed, its number among those that `cuts` keep, or -1."""
    numbers = torch.arange(cuts[-1].outer * cuts[-1].length * cuts[-1].inner, device=device)
    for cut in reversed(cuts):
        dropped = torch.full((cut.outer, cut.size, cut.inner), -1, device=device)
        kept = numbers.view(cut.outer, cut.length, cut.inner)
        numbers = dropped.slice_scatter(kept, 1, *cut.bounds).flatten()
    return numbers


def restore(total: Tensor, node: Node, rows: Rows | None) -> Tensor:
    """Give a loop's result the shape, type and order in memory that `node` had."""
    like = value(node)
    if rows is None:
        total = total.to(like.dtype)
        return total if all(map(same, total.stride(), like.stride())) else ordered_like(total, like)
    for cut in rows.cuts:
        total = total.reshape(cut.outer, cut.size, cut.inner, *rows.row_shape(node))
        total = torch.ops.aten.slice(total, 1, *cut.bounds)
    order = rows.order(node)
    total = total.reshape([shape(node)[dim] for dim in order]).permute(inverse(order))
    return ordered_like(total, like)


def ordered_like(tensor: Tensor, like: Tensor) -> Tensor:
    """The tensor with its dimensions in the same order in memory as `like`'s."""
    slowest_first = memory_order(like)
    return tensor.permute(slowest_first).contiguous().permute(inverse(slowest_first))
