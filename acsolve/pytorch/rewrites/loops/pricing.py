"""The work of a loop, from its body's on the largest chunk."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils.flop_counter import register_flop_formula

from acsolve.lowering.facts import Work, allocated
from acsolve.pytorch import compat
from acsolve.pytorch.costs.kernel import Kernel
from acsolve.pytorch.costs.pricing import Pricing
from acsolve.pytorch.extraction.extract import work_of
from acsolve.pytorch.fx import roles
from acsolve.pytorch.fx.nodes import value, with_arguments
from acsolve.pytorch.fx.values import Layout
from acsolve.pytorch.rewrites.compat import no_autocast
from acsolve.pytorch.rewrites.loops.loop import (
    PRODUCT_BLOCKS,
    chunk_loop,
    has_widening_product,
    loops_in,
)
from acsolve.pytorch.rewrites.loops.program import read

aten = torch.ops.aten


def check_loops(graph: Graph) -> None:
    """Raise now, while a rewrite can still be declined, if a loop's body cannot run."""
    for call in set(loop_calls(graph, 1, Pricing()).values()):
        loop_work(call, Pricing())


def loop_calls(graph: Graph, chunks: int, pricing: Pricing) -> dict[Node, Kernel]:
    """Each loop in a graph, as it is called with that many chunks."""
    return {loop: loop_call(loop, chunks, pricing) for loop in loops_in(graph)}


def loop_call(loop: Node, chunks: int, pricing: Pricing) -> Kernel:
    """A loop as it is called with that many chunks. It is equal for repeated layers."""
    return Kernel.of(
        chunk_loop, *with_arguments(loop, chunks=chunks), loop.meta["val"], pricing.sizing
    )


def scratch_as_compiled(call: Kernel, count: Callable[..., tuple[int, int] | None]) -> int:
    """A loop's scratch. `count` gives the peak of the code that is generated for its body and the
    bytes that it returns, or None if the body runs unfused.
    """
    *_, program, _, _, dynamic, _ = call.args
    pricing, most = Pricing.of("flops", {}, probing=True), 0
    # With dynamic shapes, code for the longest chunk stands for the code that serves all lengths.
    for inputs in chunk_inputs(call)[: 1 if dynamic else 2]:
        if (counted := count(program, inputs, dynamic)) and read(program).planned:
            return counted[0]
        body = _traced(program, inputs)
        if counted:
            peak, returned = counted
        else:
            work, returned = work_of(body, pricing)
            peak = returned + work.scratch
        most = max(most, peak, *(returned + fold.scratch for fold in _folds(call, body)))
    return most


@register_flop_formula(torch.ops.acsolve.chunk_loop, get_raw=True)
def _count_flops(*args: Any, out_val: list[Tensor]) -> int:
    """For PyTorch's FLOP counter, which cannot see into the op."""
    skipped = args[-1] and not any(tensor.any() for tensor in args[-1])
    return 0 if skipped else loop_work(Kernel.of(chunk_loop, args, {}, out_val), Pricing()).flops


def loop_work(call: Kernel, pricing: Pricing) -> Work:
    """The work of all of a loop's chunks. On Inductor, it predicts how the body is fused."""
    split, _, _, _, program, chunks, fused, *_ = call.args
    rows, inputs = split[0].shape[0], chunk_inputs(call)[0]
    chunks, body = min(chunks, rows), _traced(program, inputs)
    work, returned = work_of(body, pricing, fused)
    parts = [work, *_folds(call, body)]
    one = Work.of_parts(parts, returned + max(part.scratch for part in parts))
    return one.repeated(chunks, Fraction(rows, inputs[0].shape[0]))


def chunk_inputs(call: Kernel) -> list[list[Any]]:
    """The body's inputs for the longer chunks, and then for the shorter ones if there are any."""
    split, whole, sizes, _, program, chunks, *_ = call.args
    rows = split[0].shape[0]
    lengths = dict.fromkeys((-(-rows // chunks), max(1, rows // chunks)))
    results = list(zip(call.outputs, read(program).results, strict=True))

    def inputs(length: int) -> list[Any]:
        def piece(layout: Layout) -> Layout:
            return layout._replace(shape=(length, *layout.shape[1:]))

        totals = (piece(total) if result.combine == "rows" else total for total, result in results)
        return [
            *map(piece, split),
            *whole,
            *sizes,
            *((length, *totals) if read(program).planned else ()),
        ]

    return list(map(inputs, lengths))


def _folds(call: Kernel, body: GraphModule) -> list[Work]:
    if (program := read(call.args[4])).planned:
        return []
    shares = program.by_result(Layout.of(value(node)) for node in roles.outputs(body))
    return [_fold(total, *share) for total, share in zip(call.outputs, shares, strict=True)]


def _fold(total: Layout, left: Layout, right: Layout | None = None) -> Work:
    """Adding one chunk's share to a result."""
    if right is None:
        return Work(bytes_moved=2 * left.touched_bytes)
    flops = 2 * total.extent * left.shape[-1]
    moved = left.touched_bytes + right.touched_bytes + 2 * total.touched_bytes
    # A factor that is no plain matrix, such as a broadcast, is copied first.
    copies = sum(
        allocated(math.prod(factor.shape) * factor.dtype.itemsize, factor.device)
        for factor in (left, right)
        if 0 in factor.stride or 1 not in factor.stride[-2:]
    )
    if left.dtype == total.dtype or has_widening_product(total.device, len(total.shape)):
        return Work(flops, moved, copies, half=left.dtype.itemsize <= 2)
    # A block's product, its copy in float32, and the kernel's own float32 total.
    block = total.extent // total.shape[-2] * -(-total.shape[-2] // PRODUCT_BLOCKS)
    temporaries = block * (left.dtype.itemsize + 2 * total.dtype.itemsize)
    product = Work(flops, moved, kernels=PRODUCT_BLOCKS, half=True)
    adding = Work(bytes_moved=moved, kernels=PRODUCT_BLOCKS)
    return Work.of_parts((product, adding), copies + temporaries)


def _traced(program: str, inputs: list[Layout | int]) -> GraphModule:
    """A loop's body, with fake values of the sizes that it has on these inputs."""
    body = read(program).module()
    with compat.FakeTensorMode(), no_autocast(), torch.no_grad():
        for node, given in zip(body.graph.find_nodes(op="placeholder"), inputs, strict=True):
            node.meta["val"] = given.empty() if isinstance(given, Layout) else given
        for node in body.graph.nodes:
            if node.op == "call_function":
                args, kwargs = map_arg((node.args, node.kwargs), lambda n: n.meta["val"])
                node.meta["val"] = node.target(*args, **kwargs)
            if node.target in (aten.reshape.default, aten.contiguous.default):
                _mark_copy(node)
    return body


def _mark_copy(reshape: Node) -> None:
    """`reshape` and `contiguous` count as views, but copy if the strides leave no choice."""
    source = roles.source(reshape)
    if compat.storage_id(value(reshape)) != compat.storage_id(value(source)):
        reshape.target, reshape.args = aten.clone.default, (source,)
