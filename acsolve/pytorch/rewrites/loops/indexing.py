"""Expansions of ops that address rows by number, and of those that reach across rows."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from acsolve.pytorch.fx.nodes import arguments, op_name, same, shape, tensor_inputs, value
from acsolve.pytorch.rewrites.editor import Editor
from acsolve.pytorch.rewrites.loops.expansions import decompose, expansion
from acsolve.pytorch.rewrites.loops.placement import RESHAPES
from acsolve.pytorch.rewrites.loops.rows import Rows


def cross_rows(editor: Editor, node: Node, known: Node, rows: Rows) -> Any:
    """Turn a softmax or a look-up across the rows into reductions, each of which takes a pass."""
    name = op_name(node)
    if "softmax" in name or name.startswith("nll_loss"):
        return decompose(editor, node, known, rows)
    if name == "logsumexp":
        return editor.record(node, _logsumexp, *arguments(node).values())
    if name not in ("gather", "scatter", "scatter_add") or "reduce" in arguments(node):
        return None
    source, dim, index, *rest = arguments(node).values()
    one_each = list(shape(source))
    one_each[dim] = 1
    if not all(all(map(same, shape(other), one_each)) for other in tensor_inputs(node)[1:]):
        return None

    def look_up(source: Tensor, index: Tensor, other: Any) -> Tensor:
        hit = _positions(source, dim) == index
        if name == "gather":
            return source.masked_fill(~hit, 0).sum(dim, keepdim=True, dtype=source.dtype)
        return torch.where(hit, source + other if name == "scatter_add" else other, source)

    return editor.record(node, look_up, source, index, *rest)


def _logsumexp(source: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    wide = source.to(torch.promote_types(source.dtype, torch.float32))
    most = wide.amax(dims, keepdim=True).nan_to_num(posinf=0, neginf=0)
    result = ((wide - most).exp().sum(dims, keepdim=True).log() + most).to(source.dtype)
    return result if keepdim else result.squeeze(dims)


def _positions(tensor: Tensor, dim: int) -> Tensor:
    """Each element's index along `dim`, ready to broadcast."""
    numbers = torch.arange(tensor.shape[dim], device=tensor.device)
    return numbers.view(-1, *[1] * (tensor.dim() - 1 - dim % tensor.dim()))


@expansion("index", "index_put")
def _one_per_row(editor: Editor, node: Node, known: Node, rows: Rows) -> Any:
    """`scores[arange(n), labels]` is a gather, and its gradient a scatter."""
    source, (*leading, labels), *rest = arguments(node).values()
    sizes = shape(source)[:-1]
    if len(leading) != len(sizes) or value(labels).dtype == torch.bool:
        return None
    if not all(_counts_along(index, sizes, dim) for dim, index in enumerate(leading)):
        return None
    if len(shape(labels)) > len(sizes):
        return None

    def pick(source: Tensor, labels: Tensor, values: Any = None, accumulate: bool = False) -> Any:
        labels = torch.where(labels < 0, labels + source.shape[-1], labels)
        index = labels.to(source.device, torch.int64).expand(sizes).unsqueeze(-1)
        if values is None:
            return source.gather(-1, index).squeeze(-1)
        put = source.scatter_add if accumulate else source.scatter
        return put(-1, index, values.to(source.device).expand(sizes).unsqueeze(-1))

    return editor.record(node, pick, source, labels, *rest)


def _counts_along(index: Node | None, sizes: tuple[int, ...], dim: int) -> bool:
    """Whether `index` is 0, 1, 2, ... along `dim` of `sizes`, and broadcasts along the others."""
    if index is None:
        return False
    padded = [1] * (len(sizes) - len(shape(index))) + list(shape(index))
    wanted = [size if other == dim else 1 for other, size in enumerate(sizes)]
    if len(padded) != len(wanted) or not all(map(same, padded, wanted)):
        return False
    while op_name(index) in (*RESHAPES, "_to_copy", "device_put"):
        index = tensor_inputs(index)[0]
    if op_name(index) not in ("arange", "iota"):
        return False
    return bool(arguments(index).get("start", 0) == 0 and arguments(index).get("step", 1) == 1)


def _is_main_diagonal(node: Node, matrix: Node) -> bool:
    square = len(shape(matrix)) == 2 and same(*shape(matrix))
    return square and arguments(node)["offset"] == 0


@expansion("diagonal", "diagonal_copy")
def _diagonal(editor: Editor, node: Node, known: Node, rows: Rows) -> Any:
    def diagonal(matrix: Tensor) -> Tensor:
        along = 1 if rows.dims == (0,) else 0
        return matrix.gather(along, _positions(matrix, 1).unsqueeze(along)).squeeze(along)

    (matrix,) = tensor_inputs(node)
    return editor.record(node, diagonal, matrix) if _is_main_diagonal(node, matrix) else None


@expansion("diagonal_scatter")
def _diagonal_scatter(editor: Editor, node: Node, known: Node, rows: Rows) -> Any:
    def scatter(matrix: Tensor, diagonal: Tensor) -> Tensor:
        on_diagonal = _positions(matrix, 0) == _positions(matrix, 1)
        return torch.where(on_diagonal, diagonal.unsqueeze(1 if rows.dims == (0,) else 0), matrix)

    matrix, diagonal = node.args[:2]
    return editor.record(node, scatter, matrix, diagonal) if _is_main_diagonal(node, node) else None


@expansion("eye")
def _identity(editor: Editor, node: Node, known: Node, rows: Rows) -> Any:
    like = value(node)
    return editor.record(node, lambda: (_positions(like, 0) == _positions(like, 1)).to(like.dtype))
