"""Run a loop over chunks. Its body is compiled once for each size of chunk, or once for all."""

import copy
import itertools
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from acsolve.core.errors import PlanWarning
from acsolve.pytorch.codegen.inductor.alone import compile_alone, compile_in_order
from acsolve.pytorch.codegen.inductor.loading import Half
from acsolve.pytorch.compat import tree_leaves
from acsolve.pytorch.fx.nodes import (
    PRODUCTS,
    TRANSPOSES,
    ancestors,
    descendants,
    op_name,
)
from acsolve.pytorch.fx.values import Layout
from acsolve.pytorch.rewrites.compat import (
    below_autograd,
    inductor_failures,
    no_autocast,
    own_compilation,
)
from acsolve.pytorch.rewrites.loops.loop import (
    LIBRARY,
    PRODUCT_BLOCKS,
    allocate,
    has_widening_product,
)
from acsolve.pytorch.rewrites.loops.program import LoopProgram, neutral, read
from acsolve.pytorch.rewrites.loops.rows import Combine
from acsolve.pytorch.rewrites.loops.rules import is_pointwise

aten = torch.ops.aten
Runnable = Callable[..., Sequence[Any]]

_static: dict[object, tuple[Runnable, Half | None]] = {}


@torch.library.impl("acsolve::chunk_loop", "CompositeExplicitAutograd", lib=LIBRARY)
def _run(
    split: list[Tensor],
    whole: list[Tensor],
    sizes: list[int],
    shapes: list[int],
    program: str,
    chunks: int,
    fused: bool,
    dynamic: bool,
) -> list[Tensor]:
    """The chunks' lengths differ by at most 1, and the shorter ones come last.

    Those of a planned body are all equal.
    """
    totals, parsed = allocate(shapes, program), read(program)
    chunks = min(chunks, len(split[0])) or 1
    combines = [result.combine for result in parsed.results]
    # The same state on every call, whatever the caller's, or Dynamo would compile the body again.
    with torch.no_grad(), below_autograd(), no_autocast():
        pieces = zip(*(tensor.detach().tensor_split(chunks) for tensor in split), strict=True)
        shared = [*(tensor.detach() for tensor in whole), *sizes]
        targets = [
            total.tensor_split(chunks) if combine == "rows" else [total] * chunks
            for total, combine in zip(totals, combines, strict=True)
        ]
        if parsed.planned:
            for total, combine in zip(totals, combines, strict=True):
                if combine != "rows":
                    total.fill_(neutral(combine, total.dtype))
            calls = [[*piece, *shared, *own] for piece, *own in zip(pieces, *targets, strict=True)]
            body = _runnable(program, calls[0], fused, dynamic)
            for inputs in calls:
                body(*inputs)
            return totals
        length = None
        for chunk, piece in enumerate(pieces):
            if piece[0].shape[0] != length:
                length = piece[0].shape[0]
                body = _runnable(program, [*piece, *shared], fused, dynamic)
            shares = parsed.by_result(body(*piece, *shared))
            for index, combine in enumerate(combines):
                _fold(targets[index][chunk], combine, chunk == 0, *shares[index])
            del shares  # or two chunks would be alive at once
    return totals


def _fold(total: Tensor, combine: Combine, first: bool, *share: Tensor) -> None:
    if combine == "product":
        _add_product(total, first, *share)
    elif combine == "rows" or first:
        total.copy_(share[0])
    else:
        merge: Any = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}[combine]
        merge(total, *share, out=total)


def _add_product(total: Tensor, first: bool, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        (total.addmm_ if total.dim() == 2 else total.baddbmm_)(left, right, beta=0 if first else 1)
    elif has_widening_product(total.device, total.dim()):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=0 if first else 1, out=total)
    else:
        blocks = (tensor.tensor_split(PRODUCT_BLOCKS, dim=-2) for tensor in (total, left))
        for block, part in zip(*blocks, strict=True):
            (block.copy_ if first else block.add_)(part @ right)


def _runnable(program: str, inputs: list[Any], fused: bool, dynamic: bool) -> Runnable:
    """The function that runs a loop's body on a chunk like `inputs`."""
    if not fused:
        return _plain(program)
    if dynamic:
        return _dynamic(program)
    return _specialised(program, inputs)[0]


def generated(program: str, inputs: list[Layout | int]) -> Half | None:
    """Inductor's code for a loop's body at these sizes, or None if the body runs unfused."""
    with own_compilation():
        return _specialised(program, [x.empty() if isinstance(x, Layout) else x for x in inputs])[1]


def _specialised(program: str, inputs: list[Any]) -> tuple[Runnable, Half | None]:
    # With every size in the key, Dynamo's guards would only slow each chunk down.
    forms = (x if isinstance(x, int) else (x.shape, x.stride(), x.dtype, x.device) for x in inputs)
    if (key := (program, *forms)) not in _static:
        if (peak := read(program).planned_peak) is None:
            _static[key] = _compile(_for_inductor(program), inputs)
        else:
            layouts = [Layout.of(x) for x in inputs]
            with own_compilation():
                fakes = [layout.empty() for layout in layouts]
                _static[key] = compile_in_order(read(program).module(), fakes, peak)
    return _static[key]


@cache
def _plain(program: str) -> Runnable:
    return read(program).module().forward


@cache
def _dynamic(program: str) -> Runnable:
    body = _for_inductor(program).forward
    return torch.compile(body, backend=lambda *graph: _compile(*graph)[0], dynamic=True)


def _for_inductor(text: str) -> GraphModule:
    program = read(text)
    module = program.module()
    if program.results[0].device.type == "cpu":
        _finish_forward_first(module.graph, program)
        module.recompile()
    return module


def _finish_forward_first(graph: Graph, program: LoopProgram) -> None:
    """Let Inductor write the logits' gradient over the logits, which halves a chunk's memory.

    Its CPU code does so only if every other reader of the logits is an ancestor of the gradient.
    So the gradient gets a mask that reads the chunk's other results, and is never true.
    """
    outputs = tree_leaves(graph.output_node().args)
    pairs = [share for share in program.by_result(outputs) if len(share) == 2]
    pairs += [node.args[-2:] for node in graph.nodes if op_name(node) in PRODUCTS]
    factors = {_base(factor) for pair in pairs for factor in pair}
    gradients = [node for node in graph.nodes if node in factors and is_pointwise(node)]
    late = descendants(gradients)
    others = [node for node in outputs if node not in late and _base(node).op != "placeholder"]
    if not gradients or not others:
        return
    needed = ancestors(others)
    for node in [node for node in graph.nodes if node > gradients[0] and node in needed]:
        gradients[0].prepend(node)
    with graph.inserting_before(gradients[0]):
        never = [graph.call_function(aten.lt.Tensor, (node, node)) for node in others]
        masks = [graph.call_function(aten.any.default, (node,)) for node in never]
    for node, mask in itertools.product(gradients, masks):
        with graph.inserting_after(node):
            masked = graph.call_function(aten.masked_fill.Scalar, (node, mask, 0))
        node.replace_all_uses_with(masked, lambda user, masked=masked: user is not masked)


def _base(node: Node) -> Node:
    return _base(node.all_input_nodes[0]) if op_name(node) in ("reshape", *TRANSPOSES) else node


def _compile(module: GraphModule, inputs: list[Any]) -> tuple[Runnable, Half | None]:
    unfused = GraphModule(module, copy.deepcopy(module.graph))
    try:
        return compile_alone(module, inputs)
    except inductor_failures() as error:
        message = f"acsolve: a chunked loop runs unfused, as Inductor failed: {error!r:.200}"
        warnings.warn(message, PlanWarning, stacklevel=2)
        return unfused.forward, None
