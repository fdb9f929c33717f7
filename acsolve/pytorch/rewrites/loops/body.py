"""Build the body of one pass: the region's ops, on a chunk of rows.

A tensor keeps its rank in the body. Its last row dimension holds the chunk and the others have size
1, so every `dim` argument stays right and only shapes are rewritten.
"""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from acsolve.pytorch.compat import tree_leaves
from acsolve.pytorch.fx.nodes import (
    Size,
    arguments,
    is_fixed,
    is_layer,
    is_random,
    is_tensor,
    op_name,
    shape,
    tensor_inputs,
    value,
    with_arguments,
)
from acsolve.pytorch.rewrites.loops.boundary import LoopBoundary
from acsolve.pytorch.rewrites.loops.placement import RESHAPES, place
from acsolve.pytorch.rewrites.loops.program import LoopProgram, LoopResult, neutral
from acsolve.pytorch.rewrites.loops.region import Region
from acsolve.pytorch.rewrites.loops.rows import Blocked, Cut, Placement, Rows, inverse
from acsolve.pytorch.rewrites.loops.rules import SIZED, assumed_orders, is_pointwise

aten = torch.ops.aten


class BodyBuilder:
    """`split`, `whole` and `sizes` map the joint graph's nodes that it reads to its inputs."""

    def __init__(self, region: Region, boundary: LoopBoundary, nodes: Sequence[Node]) -> None:
        self.split: dict[Node, Node] = {}
        self.whole: dict[Node, Node] = {}
        self.sizes: dict[Node, Node] = {}
        self._region, self._boundary, self._nodes = region, boundary, set(nodes)
        self._graph = Graph()
        self._values: dict[tuple[Node, Rows | None], Any] = {}
        self._length = self._call(aten.sym_size.int)  # gets its operand once there is one
        for symbol in region.symbols:
            self._input(self.sizes, symbol)
        for node in nodes:
            placement = region.placed[node]
            self._values[node, placement.result] = self._compute(node, placement)

    def finish(self, exits: Sequence[Node]) -> LoopProgram:
        self._graph.output(tuple(tree_leaves([self._share(node) for node in exits])))
        inputs = [*self.split.values(), *self.whole.values(), *self.sizes.values()]
        for placeholder in inputs:
            self._length.prepend(placeholder)
        self._length.args = (next(iter(self.split.values())), 0)
        tangent = next((self.whole.get(one) for one in self._region.constants), None)
        place = None if tangent is None else inputs.index(tangent)
        return LoopProgram(self._graph, tuple(map(self._result, exits)), place)

    def _compute(self, node: Node, placement: Placement) -> Any:
        def chunk_of(operand: Node) -> Any:
            return self._operand(operand, placement.operands.get(operand))

        rows = placement.result
        if placement.combine == "terms":
            return self._copy(node, chunk_of)
        if rows is None:
            return self._reduce(node, placement)
        cut = any(wanted.cuts != rows.cuts for wanted in placement.operands.values())
        if cut and op_name(node) == "slice_scatter":
            base, part = arguments(node)["self"], arguments(node)["src"]
            kept = self._mask(placement.operands[part].cuts, node, rows)
            chunk = self._reshape(chunk_of(part), self._shape(node, rows))
            return self._call(aten.where.self, kept, chunk, chunk_of(base))
        if cut or op_name(node) in RESHAPES:
            (source,) = placement.operands
            return self._reshape(chunk_of(source), self._shape(node, rows))
        changed: dict[str, Any] = {}
        if op_name(node) in (*SIZED, "slice_backward"):
            changed["size" if op_name(node) in SIZED else "input_sizes"] = self._shape(node, rows)
        for name, order in assumed_orders(node).items():
            chunk = self._permute(chunk_of(arguments(node)[name]), list(order))
            dense = self._call(aten.contiguous.default, chunk)
            changed[name] = self._permute(dense, inverse(list(order)))
        # This kernel takes its indices to be laid out as forward would lay them out for the chunk.
        if re.fullmatch(r"max_pool.*_backward", op_name(node)):
            indices = arguments(node)["indices"]
            if indices not in self._nodes:
                raise Blocked(node, "needs its forward in the same loop")
        return self._copy(node, chunk_of, **changed)

    def _reduce(self, node: Node, placement: Placement) -> Any:
        """A chunk's share of a reduction across rows, to which the dropped rows add nothing."""

        def masked(operand: Node) -> Any:
            chunk = self._operand(operand, rows := placement.operands[operand])
            if not rows.cuts:
                return chunk
            dropped = self._call(aten.logical_not.default, self._mask(rows.cuts, operand, rows))
            fill = neutral(placement.combine, value(operand).dtype)
            return self._call(aten.masked_fill.Scalar, chunk, dropped, fill)

        if placement.combine == "product":
            return list(map_arg(node.args, masked))
        (source,) = placement.operands
        chunk, wide = masked(source), self._result(node).dtype
        if placement.combine != "sum":
            return self._copy(node, lambda _: chunk)
        if value(source).dtype != wide:
            chunk = self._call(aten._to_copy.default, chunk, dtype=wide)
        return self._copy(node, lambda _: chunk, dtype=wide)

    def _copy(self, node: Node, operand: Callable[[Node], Node], **changes: Any) -> Node:
        given = with_arguments(node, **changes) if changes else (node.args, node.kwargs)
        args, kwargs = map_arg(given, lambda n: n if n.graph is self._graph else operand(n))
        return self._call(node.target, *args, **kwargs)

    def _operand(self, node: Node, rows: Rows | None = None) -> Any:
        """A chunk of the node's value or, with no `rows`, all of it."""
        if (node, rows) not in self._values:
            self._values[node, rows] = self._inline(node, rows) or self._take(node, rows)
        return self._values[node, rows]

    def _inline(self, node: Node, rows: Rows | None) -> Node | None:
        """Constants and arithmetic on the labels cost nothing once fused, and save an input."""
        region = self._region
        if node in region.placed or not is_tensor(node) or node.op != "call_function":
            return None
        if region.remade and node in region.constants:  # a planned body takes them as tangents
            return None
        if rows is None:
            own = region.remade and (node in region.scaled or op_name(node) == "full")
            passable = all(map(_can_pass, node.all_input_nodes))
            inlined = _is_constant(node) or (own and passable)
            return self._copy(node, self._operand) if inlined else None
        cheap = (op_name(node) in RESHAPES or is_pointwise(node)) and rows.width(node) <= 1
        # A mask of bytes takes less than the random numbers that it is made of.
        drawn = any(map(is_random, node.all_input_nodes))
        remade = node in region.remade and not (drawn or is_layer(node))
        if not (cheap or remade):
            return None
        try:
            placement = place(node, node, rows)
        except Blocked:
            return None
        return self._compute(node, placement) if all(map(_can_pass, node.all_input_nodes)) else None

    def _take(self, node: Node, rows: Rows | None) -> Node:
        """Read a value that exists whole."""
        if not _can_pass(node):
            raise Blocked(node, "gives neither a tensor nor a size")
        if rows is None:
            return self._input(self.whole if is_tensor(node) else self.sizes, node)
        order = rows.order(node)
        if self._region.is_wide(node, rows) and not self._boundary.is_view(node, rows):
            indices = [self._input(self.split, n) for n in self._boundary.coordinates(node, rows)]
            source = self._permute(self._input(self.whole, node), order)
            chunk = self._call(aten.index.Tensor, source, indices)
        else:
            chunk = self._input(self.split, self._boundary.by_row(node, rows))
        sizes = self._shape(node, rows)
        return self._permute(self._reshape(chunk, [sizes[dim] for dim in order]), inverse(order))

    def _share(self, node: Node) -> Any:
        if (rows := self._region.placed[node].result) is None:
            return self._values[node, None]
        rows_first = self._permute(self._values[node, rows], rows.order(node))
        return self._reshape(rows_first, [self._length, *map(self._size, rows.row_shape(node))])

    def _result(self, node: Node) -> LoopResult:
        placement, like = self._region.placed[node], value(node)
        if placement.result:
            rank = 1 + len(placement.result.row_shape(node))
            return LoopResult("rows", like.dtype, like.device, rank)
        combine = "sum" if placement.combine == "terms" else placement.combine
        adds = combine in ("sum", "product") and like.is_floating_point()
        dtype = torch.promote_types(like.dtype, torch.float32) if adds else like.dtype
        return LoopResult(combine, dtype, like.device, like.dim())

    def _mask(self, cuts: tuple[Cut, ...], node: Node, rows: Rows) -> Node:
        """True for the rows that `cuts` keep, ready to broadcast against a chunk of `node`."""
        kept = self._input(self.split, self._boundary.kept(cuts))
        if rows.repeats:
            column = self._reshape(kept, [-1, 1])
            kept = self._call(aten.expand.default, column, [-1, self._size(rows.repeat)])
        last = rows.dims[-1]
        return self._reshape(kept, [-1 if dim == last else 1 for dim in range(len(shape(node)))])

    def _shape(self, node: Node, rows: Rows) -> list[Node | int]:
        sizes = [1 if dim in rows.dims else self._size(s) for dim, s in enumerate(shape(node))]
        sizes[rows.dims[-1]] = self._length
        if rows.repeats:
            sizes[rows.dims[-1]] = self._call(operator.mul, self._length, self._size(rows.repeat))
        return sizes

    def _size(self, size: Size) -> Node | int:
        found = self._boundary.editor.size(size)
        return self._input(self.sizes, found) if isinstance(found, Node) else found

    def _input(self, group: dict[Node, Node], node: Node) -> Node:
        if node not in group:
            number = len(self.split) + len(self.whole) + len(self.sizes)
            group[node] = self._graph.placeholder(f"input_{number}")
        return group[node]

    def _reshape(self, chunk: Node, sizes: Sequence[Node | int]) -> Node:
        return self._call(aten.reshape.default, chunk, sizes)

    def _permute(self, chunk: Node, order: list[int]) -> Node:
        return chunk if order == sorted(order) else self._call(aten.permute.default, chunk, order)

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        return self._graph.call_function(target, args, kwargs)


def _can_pass(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor | torch.SymInt)


def _is_constant(node: Node) -> bool:
    """A number, or a run of integers."""
    if not is_tensor(node) or is_fixed(node) or not all(map(_can_pass, node.all_input_nodes)):
        return False
    if op_name(node) in RESHAPES:
        return _is_constant(tensor_inputs(node)[0])
    is_number = op_name(node) in ("scalar_tensor", "full", "zeros", "ones") and not shape(node)
    return is_number or op_name(node) in ("iota", "arange")
