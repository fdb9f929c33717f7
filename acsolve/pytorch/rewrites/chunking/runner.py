"""Turn a loop's program into a function, compiled once for each size of chunk or once for all."""

import copy
import itertools
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from acsolve.core.errors import PlanWarning
from acsolve.pytorch.codegen.inductor.alone import compile_alone, compile_in_order
from acsolve.pytorch.codegen.inductor.loading import Half
from acsolve.pytorch.compat import tree_leaves
from acsolve.pytorch.fx.values import Layout
from acsolve.pytorch.rewrites.chunking.compat import inductor_failures, own_compilation
from acsolve.pytorch.rewrites.chunking.nodes import (
    PRODUCTS,
    TRANSPOSES,
    ancestors,
    descendants,
    op_name,
)
from acsolve.pytorch.rewrites.chunking.program import LoopProgram, read
from acsolve.pytorch.rewrites.chunking.rules import is_pointwise

aten = torch.ops.aten
Runnable = Callable[..., Sequence[Any]]

_static: dict[object, tuple[Runnable, Half | None]] = {}


def runnable(program: str, inputs: list[Any], fused: bool, dynamic: bool) -> Runnable:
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
