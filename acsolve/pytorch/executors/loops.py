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
from acsolve.pytorch.compat import tree_leaves
from acsolve.pytorch.executors.inductor.alone import compile_alone, compile_in_order
from acsolve.pytorch.executors.inductor.compat import detect_fake_mode
from acsolve.pytorch.executors.inductor.loading import Half
from acsolve.pytorch.fx.nodes import PRODUCTS, TRANSPOSES, ancestors, descendants, op_name
from acsolve.pytorch.fx.values import Layout
from acsolve.pytorch.rewrites.compat import (
    below_autograd,
    inductor_failures,
    no_autocast,
    own_compilation,
)
from acsolve.pytorch.rewrites.loops.loop import LIBRARY, add_product, allocate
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
    only_if: list[Tensor],
) -> list[Tensor]:
    """The chunks' lengths differ by at most 1. They run from the last to the first."""
    totals, parsed, rows = allocate(shapes, program), read(program), len(split[0])
    if only_if and not any(tensor.any() for tensor in only_if):
        return [total.zero_() for total in totals]
    # With dynamic shapes, a smaller batch takes fewer rounds of a planned body.
    chunks = (-(-rows // parsed.planned_rows) if parsed.planned else min(chunks, rows)) or 1
    combines = [result.combine for result in parsed.results]
    # The same state on every call, whatever the caller's, or Dynamo would compile the body again.
    with torch.no_grad(), below_autograd(), no_autocast():
        pieces = zip(*(tensor.detach().tensor_split(chunks) for tensor in split), strict=True)
        shared, length = [*(tensor.detach() for tensor in whole), *sizes], None
        targets = [
            total.tensor_split(chunks) if combine == "rows" else [total] * chunks
            for total, combine in zip(totals, combines, strict=True)
        ]
        for total, combine in zip(totals, combines, strict=True):
            if parsed.planned and combine != "rows":
                total.fill_(neutral(combine, total.dtype))
        for done, (piece, *own) in enumerate(reversed(list(zip(pieces, *targets, strict=True)))):
            inputs = [*piece, *shared, *([len(piece[0]), *own] if parsed.planned else [])]
            if len(piece[0]) != length:
                length, body = len(piece[0]), _runnable(program, inputs, fused, dynamic)
            shares = parsed.by_result(body(*inputs))
            for index, combine in enumerate(() if parsed.planned else combines):
                _fold(own[index], combine, done == 0, *shares[index])
            del shares  # or two chunks would be alive at once
    return totals


def _fold(total: Tensor, combine: Combine, first: bool, *share: Tensor) -> None:
    if combine == "product":
        add_product(total, first, *share)
    elif combine == "rows" or first:
        total.copy_(share[0])
    else:
        merge: Any = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}[combine]
        merge(total, *share, out=total)


def _runnable(program: str, inputs: list[Any], fused: bool, dynamic: bool) -> Runnable:
    """The function that runs a loop's body on a chunk like `inputs`."""
    if not fused:
        return _plain(program)
    if dynamic:
        return _dynamic(program)
    return _specialised(program, inputs, dynamic)[0]


def generated(program: str, inputs: list[Any], dynamic: bool) -> Half | None:
    """Inductor's code for a loop's body at these layouts, or None if the body runs unfused."""
    with own_compilation():
        return _specialised(program, _made(inputs), dynamic)[1]


def _specialised(program: str, inputs: list[Any], dynamic: bool) -> tuple[Runnable, Half | None]:
    # With every size in the key, Dynamo's guards would only slow each chunk down.
    layouts = [x if isinstance(x, int) else Layout.of(x) for x in inputs]
    if (key := (program, dynamic, *layouts)) not in _static:
        if (parsed := read(program)).planned:
            with own_compilation():
                limit = None if dynamic else parsed.planned_peak  # as in `_in_order`
                _static[key] = compile_in_order(parsed.module(), _made(layouts), limit)
        else:
            _static[key] = _compile(_for_inductor(program), inputs)
    return _static[key]


def _made(layouts: list[Any]) -> list[Any]:
    return [x.empty() if isinstance(x, Layout) else x for x in layouts]


@cache
def _plain(program: str) -> Runnable:
    return read(program).module().forward


@cache
def _dynamic(program: str) -> Runnable:
    if read(program).planned:
        return torch.compile(read(program).module().forward, backend=_in_order)
    body = _for_inductor(program).forward
    return torch.compile(body, backend=lambda *graph: _compile(*graph)[0], dynamic=True)


def _in_order(module: GraphModule, _: object) -> Runnable:
    """A limit in bytes would hold only at the traced sizes, so no fusion may raise the peak."""
    traced = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    mode: Any = detect_fake_mode()  # Dynamo gives a compiler a new one
    with mode, torch.no_grad():
        fakes = [
            Layout(x.shape, x.stride(), x.dtype, x.device).empty() if isinstance(x, Tensor) else x
            for x in traced
        ]
        return compile_in_order(module, fakes, None)[0]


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
