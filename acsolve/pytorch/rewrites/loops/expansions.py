"""Rewrites of an op that has no placement into simpler ops that may have one.

Each is ordinary torch code, which the editor records into the graph. An expansion gets the op, the
tensor whose rows are known, and those rows; it gives what replaces the op, or None.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from acsolve.pytorch.compat import is_dense
from acsolve.pytorch.fx.nodes import (
    Size,
    arguments,
    descendants,
    formula,
    hint,
    is_fixed,
    is_random,
    is_tensor,
    is_tuple,
    op_name,
    same,
    shape,
    tensor_inputs,
    value,
)
from acsolve.pytorch.rewrites.compat import decomposition_table
from acsolve.pytorch.rewrites.editor import Editor, Unrecordable
from acsolve.pytorch.rewrites.loops.boundary import ordered_like
from acsolve.pytorch.rewrites.loops.rows import Rows, inverse
from acsolve.pytorch.rewrites.loops.rules import (
    POINTWISE_LOSSES,
    axes_of,
    is_pointwise,
    reduced_dims,
)

aten = torch.ops.aten
Expansion = Callable[[Editor, Node, Node, Rows], Any]
EXPANSIONS: dict[str, Expansion] = {}

_NONE, _MEAN = 0, 1  # values of `reduction`
_FILLS = {
    "zeros_like": 0, "new_zeros": 0, "empty_like": 0, "new_empty": 0, "new_empty_strided": 0,
    "ones_like": 1, "new_ones": 1, "full_like": None, "new_full": None,
}  # fmt: skip


def expand(editor: Editor, node: Node, known: Node, rows: Rows, *ways: Expansion) -> bool:
    """Replace `node` by the first of `ways` that applies, if any does."""
    if is_fixed(node):
        return False
    for way in ways:
        before = node.prev
        try:
            result = way(editor, node, known, rows)
        except Unrecordable:
            result = None
        if result is not None and is_tuple(node):
            result = {x.args[1]: _for_draws(editor, x, result[x.args[1]], node) for x in node.users}
        elif result is not None:
            result = _for_draws(editor, node, result, node)
        added = []
        while (before := before.next) is not node:
            added.append(before)
        if result is not None and is_tuple(node):
            for item in list(node.users):
                editor.replace(item, result[item.args[1]])
        elif result is not None:
            editor.replace(node, result)
        editor.prune([*added, *node.users, node])
        if result is not None:
            return True
    return False


def _for_draws(editor: Editor, old: Node, new: Any, anchor: Node) -> Any:
    """Random ops fill a tensor in the order of its memory, so what they follow from keeps that."""
    if not (is_tensor(old) and isinstance(new, Node) and is_dense(like := value(old))):
        return new
    steps = zip(like.shape, like.stride(), value(new).stride(), strict=True)
    if all(same(size, 1) or same(was, now) for size, was, now in steps):
        return new
    if not any(map(is_random, descendants([old]))):
        return new
    return editor.record(anchor, lambda tensor: ordered_like(tensor, like), new)


def simplify(editor: Editor, node: Node, known: Node, rows: Rows) -> Any:
    """Expand an op without making more passes over the rows necessary."""
    name = op_name(node)
    if name in EXPANSIONS and (result := EXPANSIONS[name](editor, node, known, rows)) is not None:
        return result
    if (axes := axes_of(node)) is None or (axes.parts and "layer_norm" in name):
        return decompose(editor, node, known, rows)
    broadcasts = is_pointwise(node) or name.removesuffix("_backward") in POINTWISE_LOSSES
    return _broadcast_operands(editor, node, known, rows) if broadcasts else None


def decompose(editor: Editor, node: Node, known: Node, rows: Rows) -> Any:
    """PyTorch's own decomposition, unless that is made of primitives, which have no rules."""
    if node.target not in decomposition_table:
        return None
    before = node.prev
    result = editor.record(node, decomposition_table[node.target], *node.args, **node.kwargs)
    while (before := before.next) is not node:
        primitive = getattr(before.target, "namespace", "") == "prims"
        if before.target is node.target or (
            primitive and op_name(before) != "convert_element_type"
        ):
            return None
    return None if result is NotImplemented else result


def expansion(*names: str) -> Callable[[Expansion], Expansion]:
    def register(function: Expansion) -> Expansion:
        EXPANSIONS.update(dict.fromkeys(names, function))
        return function

    return register


def _broadcast_operands(editor: Editor, node: Node, known: Node, rows: Rows) -> Any:
    """An operand that varies over only some of the rows' dimensions is expanded to all of them."""
    full = shape(node)
    dims = [dim + len(full) - len(shape(known)) for dim in rows.dims]
    stretched: dict[Node, Node] = {}
    for operand in tensor_inputs(node):
        sizes = [1] * (len(full) - len(shape(operand))) + list(shape(operand))
        if 0 < sum(same(sizes[dim], 1) for dim in dims) < len(dims):
            wanted = [full[dim] if dim in dims else size for dim, size in enumerate(sizes)]
            if op_name(node) == "expand" and all(map(same, wanted, full)):
                return None
            stretched[operand] = editor.record(node, Tensor.expand, operand, wanted)
    args, kwargs = map_arg((node.args, node.kwargs), lambda n: stretched.get(n, n))
    return editor.record(node, node.target, *args, **kwargs) if stretched else None  # type: ignore[arg-type]


@expansion(*_FILLS)
def _fill(editor: Editor, node: Node, known: Node, rows: Rows) -> Any:
    """These read a tensor only for its type."""
    fill, like = arguments(node).get("fill_value", _FILLS[op_name(node)]), value(node)
    return editor.record(node, torch.full, like.shape, fill, dtype=like.dtype, device=like.device)


@expansion("slice", "slice_backward", "slice_scatter")
def _whole_slice(editor: Editor, node: Node, known: Node, rows: Rows) -> Any:
    named = arguments(node)
    source = named.get("src", tensor_inputs(node)[0])
    if all(map(same, shape(source), shape(node))) and value(source).dtype == value(node).dtype:
        return source
    if op_name(node) == "slice_backward":
        return decompose(editor, node, known, rows)
    return None


@expansion("as_strided", "as_strided_scatter")
def _plain_strides(editor: Editor, node: Node, known: Node, rows: Rows) -> Any:
    """PyTorch traces some reshapes this way, as after global pooling, and dynamic diagonals."""
    named = arguments(node)
    sizes, strides = map_arg((named["size"], named["stride"]), lambda size: size.meta["val"])
    base = value(named["self"])
    whole, part = (
        (base.shape, _packed_order(base.shape, base.stride())),
        (sizes, _packed_order(sizes, strides)),
    )
    if named["storage_offset"] or formula(base.storage_offset()) != 0 or whole[1] is None:
        return None
    if (base.dim(), len(sizes)) == (2, 1) and all(same(n, sizes[0]) for n in base.shape):
        diagonal = aten.diagonal_scatter if "src" in named else aten.diagonal
        is_diagonal = same(strides[0], sizes[0] + 1)
        return editor.record(node, diagonal, *tensor_inputs(node)) if is_diagonal else None
    if part[1] is None or not same(math.prod(sizes), math.prod(base.shape)):
        return None
    (_, old), (wanted, new) = (part, whole) if "src" in named else (whole, part)

    def reshape(source: Tensor) -> Tensor:
        return source.permute(old).reshape([wanted[dim] for dim in new]).permute(inverse(new))

    return editor.record(node, reshape, named.get("src", named["self"]))


def _packed_order(sizes: Sequence[Size], strides: Sequence[Size]) -> Any:
    """The dimensions from slowest to fastest, or None if they leave gaps or overlap."""
    order, step = sorted(range(len(sizes)), key=lambda dim: -hint(strides[dim])), 1
    for dim in reversed(order):
        if not (same(sizes[dim], 1) or same(strides[dim], step)):
            return None
        step *= sizes[dim]
    return order


@expansion("select")
def _select(editor: Editor, node: Node, known: Node, rows: Rows) -> Any:
    def select(source: Tensor, dim: int, index: int) -> Tensor:
        return source.narrow(dim, index, 1).squeeze(dim)

    return editor.record(node, select, *node.args)


@expansion("select_scatter")
def _select_scatter(editor: Editor, node: Node, known: Node, rows: Rows) -> Any:
    def scatter(base: Tensor, part: Tensor, dim: int, index: int) -> Tensor:
        start = index % base.shape[dim]
        return base.slice_scatter(part.unsqueeze(dim), dim, start, start + 1)

    return editor.record(node, scatter, *node.args)


@expansion("split", "split_with_sizes")
def _split(editor: Editor, node: Node, known: Node, rows: Rows) -> Any:
    def split(source: Tensor, dim: int) -> list[Tensor]:
        parts, start = [], 0
        for part in node.meta["val"]:
            parts.append(source.narrow(dim, start, part.shape[dim]))
            start += part.shape[dim]
        return parts

    return editor.record(node, split, node.args[0], arguments(node)["dim"])


@expansion("cat")
def _join(editor: Editor, node: Node, known: Node, rows: Rows) -> Any:
    def join(parts: list[Tensor], dim: int) -> Tensor:
        like, start = value(node), 0
        joined = torch.zeros(like.shape, dtype=like.dtype, device=like.device)
        for part in parts:
            joined = joined.slice_scatter(part.to(like.dtype), dim, start, start + part.shape[dim])
            start += part.shape[dim]
        return joined

    return editor.record(node, join, *arguments(node).values())


@expansion("sum", "mean", "amax", "amin", "linalg_vector_norm")
def _reduce_in_steps(editor: Editor, node: Node, known: Node, rows: Rows) -> Any:
    """A reduction over columns and some or all of the rows takes the columns first."""
    name, dims, named = op_name(node), reduced_dims(node), arguments(node)
    columns = [
        dim
        for dim in dims
        if dim not in rows.dims and not same(shape(tensor_inputs(node)[0])[dim], 1)
    ]
    every_row = set(rows.dims) <= set(dims)
    if known is node or not (columns or every_row) or named.get("ord", 2) != 2:
        return None

    def reduce(source: Tensor) -> Tensor:
        first = dims if every_row else columns
        function: Any = getattr(torch, name) if name in ("amax", "amin") else torch.sum
        if source.is_floating_point():
            source = source.to(torch.promote_types(value(node).dtype, torch.float32))
        result = function(source * source if "ord" in named else source, first, keepdim=True)
        result = result if every_row else function(result, dims, keepdim=True)
        if name == "mean":
            result = result / math.prod(source.shape[dim] for dim in dims)
        result = result.sqrt() if "ord" in named else result
        return result.reshape(shape(node)).to(value(node).dtype)  # type: ignore[no-any-return]

    return editor.record(node, reduce, known)


@expansion(*POINTWISE_LOSSES)
def _pointwise_loss(editor: Editor, node: Node, known: Node, rows: Rows) -> Any:
    named = arguments(node)

    def loss(*args: Any) -> Any:
        each = node.target(*args)  # type: ignore[operator]
        return each.mean() if named["reduction"] == _MEAN else each.sum()

    unreduced = (named | {"reduction": _NONE}).values()
    return editor.record(node, loss, *unreduced) if named["reduction"] else None


@expansion(*(f"{name}_backward" for name in POINTWISE_LOSSES))
def _pointwise_loss_backward(editor: Editor, node: Node, known: Node, rows: Rows) -> Any:
    named = arguments(node)

    def backward(grad: Tensor, *args: Any) -> Any:
        grad = grad / math.prod(shape(node)) if named["reduction"] == _MEAN else grad
        return node.target(grad.expand(shape(node)), *args)  # type: ignore[operator]

    unreduced = (named | {"reduction": _NONE}).values()
    return editor.record(node, backward, *unreduced) if named["reduction"] else None


@expansion("nll_loss_forward", "nll_loss2d_forward")
def _nll_loss(editor: Editor, node: Node, known: Node, rows: Rows) -> Any:
    """The divisor comes from the labels alone, so a chunk's gradient need not wait for the rest."""

    def loss(scores: Tensor, labels: Tensor, weights: Any, reduction: int, ignored: int) -> Any:
        each, _ = node.target(scores, labels, weights, _NONE, ignored)  # type: ignore[operator]
        if reduction == _NONE:
            return each, torch.zeros((), dtype=each.dtype, device=each.device)
        counted = labels != ignored
        shares = counted if weights is None else weights[labels * counted] * counted
        wide = torch.promote_types(each.dtype, torch.float32)
        total, divisor = each.sum(dtype=wide), shares.sum().to(wide)
        return (total / divisor if reduction == _MEAN else total).to(each.dtype), divisor.to(
            each.dtype
        )

    return None if axes_of(node) else editor.record(node, loss, *arguments(node).values())


@expansion("nll_loss_backward", "nll_loss2d_backward")
def _nll_loss_backward(editor: Editor, node: Node, known: Node, rows: Rows) -> Any:
    def backward(grad: Tensor, scores: Tensor, labels: Tensor, *rest: Any) -> Any:
        weights, reduction, ignored, divisor = rest
        grad = (grad / divisor if reduction == _MEAN else grad).expand(labels.shape)
        unused = torch.zeros((), dtype=scores.dtype, device=scores.device)
        return node.target(grad, scores, labels, weights, _NONE, ignored, unused)  # type: ignore[operator]

    named = arguments(node)
    return editor.record(node, backward, *named.values()) if named["reduction"] else None
