"""Causal attention as ops that run on a tile of tokens, with the keys and values of all tokens.

A tile attends to its own keys and then to the earlier ones, and merges the two by their
log-sum-exps. Loops run their tiles from the last to the first. So once backward has done a tile, no
other query will see its keys, and their gradients are complete. Until then they are summed in a
workspace, which no other op reads.

The tokens are numbered example by example, and `places` holds a tile's numbers, on the host.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils.flop_counter import register_flop_formula

from acsolve.pytorch.costs.custom import WORST_CASES
from acsolve.pytorch.fx.nodes import arguments, hint, is_attention, is_fixed, op_name, same, shape
from acsolve.pytorch.rewrites.editor import Editor
from acsolve.pytorch.rewrites.flash import WIDTHS, exchange
from acsolve.pytorch.rewrites.loops.loop import LIBRARY
from acsolve.pytorch.rewrites.loops.rules import Axes, mask_of, rule

aten = torch.ops.aten

_KEY_BLOCKS = 32  # backward's kernels make a key's gradient for each head, so they get few keys
_LOGSUMEXP_PADDING = 32  # rows, for the efficient kernel
_TOKENS = ("batch", None, "token", None)

_COMMON = "Tensor query, Tensor key, Tensor value, Tensor places, float? scale, bool efficient"
LIBRARY.define(f"causal_attention({_COMMON}) -> (Tensor, Tensor)")
LIBRARY.define(
    f"causal_attention_backward({_COMMON}, Tensor gradient, Tensor out, Tensor logsumexp, "
    "Tensor workspace) -> (Tensor, Tensor, Tensor)"
)
FORWARD = torch.ops.acsolve.causal_attention.default
BACKWARD = torch.ops.acsolve.causal_attention_backward.default


def make_row_wise(editor: Editor) -> None:
    """Put these ops in the place of each fused kernel that is causal and has no mask or dropout."""
    for node in list(filter(_suits, editor.graph.nodes)):
        settings = arguments(node)["scale"], "efficient" in op_name(node)
        exchange(editor, node, partial(_record, settings), partial(_record_backward, settings))


def _suits(node: Node) -> bool:
    if not is_attention(node) or is_fixed(node) or "logsumexp" in (named := arguments(node)):
        return False
    query, key, value = (shape(named[name]) for name in ("query", "key", "value"))
    # The flash kernel stands in for cuDNN's.
    if "cudnn" in op_name(node) and not (same(key[3], value[3]) and hint(key[3]) in WIDTHS):
        return False
    alike = len(query) == 4 and same(query[0], key[0]) and same(query[2], key[2])
    # ROCm's kernels lay out the log-sum-exp and the seed in other ways.
    return alike and named["is_causal"] and mask_of(node) is None and not torch.version.hip


def _record(settings: tuple[Any, ...], query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    batch, _, length, _ = query.shape
    places = torch.arange(batch * length, device="cpu").view(batch, 1, length)
    operands = query, aten.alias(key), aten.alias(value)  # these are read whole, unlike the queries
    return [*operands, *FORWARD(*operands, places, *settings), places]


def _record_backward(settings: tuple[Any, ...], gradient: Tensor, *saved: Tensor) -> Any:
    query, key, value, out, sums, places = saved
    sizes = (1, key.shape[1], key.shape[2], key.shape[3] + value.shape[3])
    workspace = torch.empty(sizes, dtype=sums.dtype, device=key.device)
    return BACKWARD(query, key, value, places, *settings, gradient, out, sums, workspace)


@rule(f"<{FORWARD}>", f"<{BACKWARD}>")
def _by_token(node: Node) -> Axes:
    named = arguments(node)
    names = ("query", "places", "gradient", "out", "logsumexp")
    operands = [(named[name], _TOKENS) for name in names if name in named]
    return Axes(operands, _TOKENS, parts=[_TOKENS] * 3)


class _Run(NamedTuple):
    """Some rows of a tile, which are the tokens from `start` to `end` of one example."""

    rows: slice
    example: int
    start: int
    end: int


def _runs(places: Tensor, length: int) -> Iterator[_Run]:
    """From the last to the first."""
    first = int(places[0, 0, 0])
    stop = first + places.numel()
    for example in reversed(range(first // length, -(-stop // length))):
        offset = example * length
        start, end = max(first, offset), min(stop, offset + length)
        yield _Run(slice(start - first, end - first), example, start - offset, end - offset)


def _longest_run(places: Tensor, length: int) -> Iterator[_Run]:
    """One that takes at least as much memory as any, and can be found without reading `places`."""
    rows = min(places.numel(), length - 1)
    yield _Run(slice(0, rows), 0, length - rows, length)


def _results(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, heads, length, _width = query.shape
    dtype = torch.promote_types(query.dtype, torch.float32)
    sums = query.new_empty((batch, length, heads), dtype=dtype).transpose(1, 2)
    return query.new_empty(batch, length, heads, value.shape[3]).transpose(1, 2), sums


def _gradients(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    sizes = ((query.shape[0], query.shape[2], x.shape[1], x.shape[3]) for x in (query, key, value))
    return tuple(query.new_empty(size).transpose(1, 2) for size in sizes)


def _in_one_row(tensors: Sequence[Tensor]) -> list[Tensor]:
    """As one example, laid out as the kernels assume. It is a view, if they are already."""
    return [x.transpose(1, 2).flatten(0, 1).contiguous()[None].transpose(1, 2) for x in tensors]


def _keys(key: Tensor, value: Tensor, example: int, tokens: slice) -> list[Tensor]:
    """The kernels take the last stride to be 1, and Inductor chooses those of a loop's inputs."""
    parts = (x[example : example + 1, :, tokens] for x in (key, value))
    return [x if x.stride(3) == 1 else x.contiguous() for x in parts]


def _forward(
    runs: Any, query: Tensor, key: Tensor, value: Tensor, places: Tensor, *how: Any
) -> Any:
    results = _results(query, key, value)
    queries, out, sums = _in_one_row([query, *results])
    for rows, example, start, end in runs(places, key.shape[2]):
        own, earlier = (_keys(key, value, example, at) for at in (slice(start, end), slice(start)))
        mixed, total = _kernel([queries[:, :, rows], *own], True, *how)
        if start:
            other, more = _kernel([queries[:, :, rows], *earlier], False, *how)
            total = torch.logaddexp(total, more)
            share = (more - total).exp()[..., None]
            mixed = mixed.to(share.dtype).lerp_(other.to(share.dtype), share)
        out[:, :, rows], sums[:, :, rows] = mixed, total
    return results


def _backward(
    runs: Any, query: Tensor, key: Tensor, value: Tensor, places: Tensor, *rest: Any
) -> Any:
    scale, efficient, *saved, workspace = rest
    results, length = _gradients(query, key, value), key.shape[2]
    by_token, outputs = _in_one_row([query, *saved]), _in_one_row(results)
    totals = workspace.split([key.shape[3], value.shape[3]], dim=3)
    for rows, example, start, end in runs(places, length):
        if end == length:
            workspace.zero_()
        queries, gradient, out, sums = (x[:, :, rows] for x in by_token)
        of_queries = torch.zeros_like(queries, dtype=workspace.dtype)
        step = max(end - start, -(-length // _KEY_BLOCKS))
        blocks = (slice(first, min(first + step, start)) for first in range(0, start, step))
        for keys in (slice(start, end), *blocks):
            given = (gradient, queries, *_keys(key, value, example, keys), out, sums.contiguous())
            shares = _kernel_backward(given, keys.start == start, scale, efficient)
            for place, total in enumerate((of_queries, *(x[:, :, keys] for x in totals))):
                total.add_(shares[place])
            del shares
        for place, total in enumerate((of_queries, *(x[:, :, start:end] for x in totals))):
            outputs[place][:, :, rows] = total
    return results


def _kernel(given: Sequence[Tensor], causal: bool, scale: Any, efficient: bool) -> Any:
    """The result and the log-sum-exps, for the queries, keys and values."""
    if efficient:
        kernel = aten._scaled_dot_product_efficient_attention
        out, sums, *_ = kernel(*given, None, True, 0.0, causal, scale=scale)
        return out, sums[:, :, : out.shape[2]]
    flash = aten._scaled_dot_product_flash_attention
    kernel = flash if given[0].is_cuda else aten._scaled_dot_product_flash_attention_for_cpu
    return kernel(*given, 0.0, causal, scale=scale)[:2]


def _kernel_backward(given: Sequence[Tensor], causal: bool, scale: Any, efficient: bool) -> Any:
    """With no dropout, the kernels take a generator's state but do not read it."""
    _, query, key, _, out, sums = given
    if not query.is_cuda:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return kernel(*given, 0.0, causal, scale=scale)
    if efficient:
        sums = torch.constant_pad_nd(sums, (0, -query.shape[2] % _LOGSUMEXP_PADDING), math.inf)
        state = [torch.empty((), dtype=torch.int64, device="cpu")] * 2
        return aten._scaled_dot_product_efficient_attention_backward(
            *given[:4], None, out, sums, *state, 0.0, [True] * 3 + [False], causal, scale=scale
        )
    state = [query.new_empty(size, dtype=torch.uint64) for size in ((2,), ())]
    return aten._scaled_dot_product_flash_attention_backward(
        *given, None, None, query.shape[2], key.shape[2], 0.0, causal, *state, scale=scale
    )


def _flops(products: tuple[int, int], query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    """As PyTorch counts attention's: with every key, and these many products of each width."""
    return int(2 * math.prod(query[:3]) * key[2] * (products[0] * key[3] + products[1] * value[3]))


for _op, _run, _fake, _products in (
    (FORWARD, _forward, _results, (1, 1)),
    (BACKWARD, _backward, _gradients, (3, 2)),
):
    LIBRARY.impl(_op, partial(_run, _runs), "CompositeExplicitAutograd")
    torch.library.register_fake(_op, _fake, lib=LIBRARY)
    register_flop_formula(_op.overloadpacket)(partial(_flops, _products))
    WORST_CASES[_op] = partial(_run, _longest_run)
