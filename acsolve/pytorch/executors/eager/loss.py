"""A head and its cross-entropy, a chunk of rows at a time, so that the logits never exist whole."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from acsolve.pytorch.regions import backward, compat
from acsolve.pytorch.regions.deferred import POINTWISE, Change, Deferred, Observers, evaluate
from acsolve.pytorch.regions.state import Modes
from acsolve.pytorch.rewrites.loops.loop import add_product

aten = torch.ops.aten

_FLOAT = 4
_CROSS_ENTROPY = inspect.signature(functional.cross_entropy)
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_IDLE = (aten.detach.default, aten.alias.default, aten.clone.default)


def bytes_per_row(weight: Tensor, dtype: torch.dtype, trains: bool) -> int:
    """What a row of logits takes in a cross-entropy: itself, and up to three copies in float32."""
    return len(weight) * (dtype.itemsize + (2 + trains) * max(_FLOAT, dtype.itemsize))


def gradient_total_bytes(weight: Tensor, dtype: torch.dtype) -> int:
    """The sum of the chunks' gradients, which is kept in float32 and then rounded."""
    width = dtype.itemsize + _FLOAT * (dtype.itemsize < _FLOAT)
    return weight.numel() * width * weight.requires_grad


@dataclass(frozen=True)
class _Loss:
    """All about one cross-entropy but the head's operands."""

    changes: Sequence[Change]  # from the head's result to the loss's input
    columns: Sequence[Change]  # the same for a chunk of its rows
    rows: Tensor  # for each label, its row of the head's input
    labels: Tensor
    options: dict[str, Any]  # of `cross_entropy`
    modes: Modes
    observers: Observers
    chunk: int  # rows

    def whole(self, logits: Tensor) -> Tensor:
        with self.modes.restored(), torch.enable_grad():
            return functional.cross_entropy(logits, self.labels, **self.options)

    def divisor(self) -> Tensor | int:
        if self.options["reduction"] != "mean":
            return 1
        counted, weight = self.labels != self.options["ignore_index"], self.options["weight"]
        weighed: Tensor = counted if weight is None else weight[self.labels * counted] * counted
        return weighed.sum()


def chunked_cross_entropy(
    chunk: Callable[[int], int], node: Any, operands: Sequence[Any], *args: Any, **kwargs: Any
) -> Tensor | None:
    """`cross_entropy` on the deferred logits of the head whose autograd `node` this is.

    `chunk` gives the rows of a chunk, from those of the whole. It is None if it cannot be chunked.
    """
    bound = _CROSS_ENTROPY.bind(*args, **kwargs)
    bound.apply_defaults()
    options = dict(bound.arguments)
    logits, labels = options.pop("input"), options.pop("target")
    legacy = options.pop("size_average"), options.pop("reduce")
    ordinary = type(labels) is type(operands[0]) and labels.dtype is torch.long
    if not ordinary or legacy != (None, None) or compat.saving_hooks():
        return None
    if (
        not _leads_to(logits, node)
        or (found := _by_rows(logits)) is None
        or found[0].shape != labels.shape
    ):
        return None
    if not labels.numel() or getattr(options["weight"], "requires_grad", False):
        return None
    rows, columns = found
    loss = _Loss(
        logits.changes, columns, rows.flatten(), labels, options, Modes.now(),
        logits.head.observers, chunk(labels.numel()),
    )  # fmt: skip
    return ChunkedLoss.apply(logits, *operands, loss)  # type: ignore[no-any-return,no-untyped-call]


class ChunkedLoss(torch.autograd.Function):
    """Backward hands the gradients straight to the head's operands, unless the logits' is observed.

    For a scalar loss they are computed in forward, while each chunk of logits is at hand.
    """

    @staticmethod
    def forward(
        context: Any, _: Tensor, x: Tensor, weight: Tensor, bias: Any, loss: _Loss
    ) -> Tensor:
        needed, is_scalar = context.needs_input_grad[1:4], loss.options["reduction"] != "none"
        # In float16, gradients underflow without the loss scale, which only backward brings.
        early = is_scalar and loss.modes.grad and x.dtype is not torch.half
        divisor = loss.divisor()
        scale = loss.labels.new_ones((), dtype=torch.promote_types(x.dtype, torch.float)) / divisor
        losses, gradients = _in_chunks(loss, (x, weight, bias), needed if early else (), scale)
        context.loss, context.is_early = loss, early
        context.save_for_backward(x, weight, bias, loss.labels, *gradients)
        if not is_scalar:
            return losses.view(loss.labels.shape).clone()  # a view could not be changed in place
        total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float)) / divisor
        return total.to(losses.dtype)

    @staticmethod
    def backward(context: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        loss, [gradient] = context.loss, given
        x, weight, bias, _, *gradients = context.saved_tensors
        if not compat.faking() and (loss.observers.exist or torch.is_grad_enabled()):
            return _through_logits(loss, (x, weight, bias), gradient), None, None, None, None
        if not context.is_early:
            scale = gradient.flatten() if gradient.dim() else gradient / loss.divisor()
            return (
                None,
                *_in_chunks(loss, (x, weight, bias), context.needs_input_grad[1:4], scale)[1],
                None,
            )
        if compat.faking():
            return None, *gradients, None
        times = Tensor.mul if compat.keeps_graph() or compat.is_batched(gradient) else Tensor.mul_
        return None, *(g if g is None else times(g, gradient.to(g.device)) for g in gradients), None


def _in_chunks(
    loss: _Loss, operands: Sequence[Any], needed: Sequence[bool], scale: Tensor
) -> tuple[Tensor, list[Tensor | None]]:
    """Each row's loss, and the `needed` gradients of their sum, with each row's times `scale`."""
    (x, weight, bias), labels, losses = operands, loss.labels.flatten(), []
    inputs, wide = x.reshape(-1, x.shape[-1]), torch.promote_types(x.dtype, torch.float)
    for_x, for_weight, for_bias = needed or (False,) * 3
    to_x = torch.zeros_like(inputs, memory_format=torch.contiguous_format) if for_x else None
    to_weight = weight.new_empty(weight.shape, dtype=wide) if for_weight else None
    to_bias = torch.zeros_like(bias, dtype=wide) if for_bias else None
    for start in range(0, len(labels), loss.chunk):
        part = slice(start, start + loss.chunk)
        with torch.no_grad(), compat.no_autocast():
            rows = inputs[loss.rows[part]]
            logits = functional.linear(rows, weight, bias)
        with torch.set_grad_enabled(any(needed)):
            found = _scored(loss, logits.requires_grad_(any(needed)), labels[part])
        losses.append(found.detach())
        if any(needed):
            factor = (scale[part] if scale.dim() else scale).to(found).expand_as(found)
            [logits] = torch.autograd.grad(found, logits, factor)
            with torch.no_grad(), compat.no_autocast():
                if to_x is not None:
                    to_x.index_copy_(0, loss.rows[part], logits @ weight)
                if to_weight is not None:
                    add_product(to_weight, start == 0, logits.T, rows)
                if to_bias is not None:
                    to_bias += logits.sum(0)
        del logits
    totals = (to_x if to_x is None else to_x.view(x.shape), to_weight, to_bias)
    return torch.cat(losses), [g if g is None else g.to(x.dtype) for g in totals]


def _scored(loss: _Loss, logits: Tensor, labels: Tensor) -> Tensor:
    modes = Modes(torch.is_grad_enabled(), loss.modes.autocast, loss.modes.switches)
    for change in loss.columns:
        logits = change(logits)
    with modes.restored():
        options: dict[str, Any] = loss.options | {"reduction": "none"}
        return functional.cross_entropy(logits, labels.to(logits.device), **options)


def _through_logits(loss: _Loss, operands: Sequence[Any], gradient: Tensor) -> Tensor:
    """The gradient of the whole logits, as eager code would give it."""
    records = torch.is_grad_enabled()
    with compat.no_autocast():
        logits = evaluate(operands, loss.changes)
    logits = logits if logits.requires_grad else logits.requires_grad_()
    return torch.autograd.grad(loss.whole(logits), logits, gradient, create_graph=records)[0]


def _leads_to(logits: Deferred, head: Any) -> bool:
    """Whether autograd has only PyTorch's own derivatives between the two."""
    if not torch.is_grad_enabled():
        return True
    node = logits.grad_fn
    while node is not None and node is not head and backward.is_native(node):
        node = node.next_functions[0][0]
    return node is head and logits.requires_grad == (head is not None)


def _by_rows(logits: Deferred) -> tuple[Tensor, list[Change]] | None:
    """The head's row at each place of the logits, and what has been done along each row."""
    *leading, width = logits.head.shape
    rows = torch.arange(torch.Size(leading).numel(), device=logits.head.operands[0].device)
    rows, axis = rows.view(*leading, 1), len(leading)  # that of the classes
    columns: list[Change] = []
    for change in (change for change in logits.changes if change.op not in _IDLE):
        op, args, is_last = change.op, change.args, axis == rows.dim() - 1
        if op in POINTWISE:
            if not is_last and any(isinstance(x, Tensor) and x.numel() > 1 for x in args):
                return None
            flat = tuple(x.reshape(x.shape[-1:]) if isinstance(x, Tensor) else x for x in args)
            columns.append(change._replace(args=flat, kwargs=_without_format(change.kwargs)))
        elif op in _RESHAPES:
            if not is_last or change.shape[-1:] != (width,):
                return None
            rows, axis = rows.reshape(*change.shape[:-1], 1), len(change.shape) - 1
        elif op is aten.slice.Tensor and (*args, 0)[0] % rows.dim() == axis:
            columns.append(change._replace(args=(1, *args[1:])))
            width = change.shape[axis]
        elif op is aten.select.int and args[0] % rows.dim() == axis:
            return None
        else:
            # No other dimension has a stride of 0, so that shows where the classes go.
            marked = rows.contiguous().expand(*rows.shape[:axis], 2, *rows.shape[axis + 1 :])
            marked = change(marked)
            axis = marked.stride().index(0)
            rows = marked.narrow(axis, 0, 1)
    return (rows.squeeze(axis), columns) if axis == 1 else None


def _without_format(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name != "memory_format"}
