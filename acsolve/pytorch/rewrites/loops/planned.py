"""A loop's body as a joint graph of its own, which is chunked and planned like any other."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from acsolve.pytorch import compat as torch_compat
from acsolve.pytorch.costs.pricing import Pricing
from acsolve.pytorch.extraction.compat import has_lowering
from acsolve.pytorch.fx import roles
from acsolve.pytorch.fx.nodes import (
    ancestors,
    arguments,
    descendants,
    value,
    with_arguments,
)
from acsolve.pytorch.fx.values import Layout
from acsolve.pytorch.rewrites import compat
from acsolve.pytorch.rewrites.editor import ADDED, Editor
from acsolve.pytorch.rewrites.loops.pricing import chunk_inputs, loop_call
from acsolve.pytorch.rewrites.loops.program import read, write
from acsolve.pytorch.rewrites.loops.rows import Combine

aten = torch.ops.aten

_ADDING = {aten.mm.default: aten.addmm_.default, aten.bmm.default: aten.baddbmm_.default}
_EXTREMES = {"max": aten.maximum.default, "min": aten.minimum.default}


class Total(NamedTuple):
    """One of a loop's results, or a chunk's rows of it."""

    combine: Combine
    layout: Layout


class Body(NamedTuple):
    """A body at one size of chunk. Its outputs are its shares of the `totals`."""

    module: GraphModule
    forward_outputs: int
    totals: tuple[Total, ...]


def body_of(loop: Node, chunks: int) -> Body:
    """The body of a loop whose sizes are static, for a count that divides its rows."""
    named, call = arguments(loop), loop_call(loop, chunks, Pricing())
    program, (layouts,) = read(named["program"]), chunk_inputs(call)
    tracer = _Tracer()
    mode = value(loop).fake_mode  # type: ignore[attr-defined]
    with mode, compat.enable_python_dispatcher(), compat.no_autocast(), torch.no_grad():
        shares = program.by_result(tracer.trace(program.body, layouts, program.tangent))
        outputs = [share[0] if len(share) == 1 else tracer.product(*share) for share in shares]
    graph = tracer.graph
    graph.output(tuple(outputs))
    late = descendants(filter(roles.is_tangent, graph.nodes))
    results = list(takewhile(lambda node: node not in late, outputs))
    forward = ancestors(results)
    for node in graph.nodes:
        node.meta["partitioner_tag"] = "is_forward" if node in forward else "is_backward"
    editor = Editor(graph)
    if named["fused"]:
        editor.decompose_additions(compat.inductor_decompositions())
    totals = (
        Total(result.combine, total._replace(shape=(layouts[0].shape[0], *total.shape[1:])))
        if result.combine == "rows"
        else Total(result.combine, total)
        for result, total in zip(program.results, call.outputs, strict=True)
    )
    return Body(GraphModule({}, editor.graph), len(results), tuple(totals))


def adding_to(body: GraphModule, forward_outputs: int, totals: Sequence[Total]) -> GraphModule:
    """A copy of a body that takes the totals as inputs, and adds to each as soon as it can."""
    graph = Editor(body.graph).graph
    output, last = graph.output_node(), graph.find_nodes(op="placeholder")[-1]
    shares = torch_compat.tree_leaves(output.args)
    output.args, tracer = ((),), _Tracer(graph)
    with value(last).fake_mode, torch.no_grad():  # type: ignore[attr-defined]
        for place, (share, (combine, layout)) in enumerate(zip(shares, totals, strict=True)):
            with graph.inserting_after(last):
                last = tracer.input(f"arg_total_{place}", layout)
            anchor = share.next
            while anchor.op == "placeholder":
                anchor = anchor.next
            with graph.inserting_before(anchor):
                tracer.side = "is_forward" if place < forward_outputs else "is_backward"
                tracer.fold(last, combine, share, alone=shares.count(share) == 1)
    return GraphModule({}, graph)


def set_body(loop: Node, body: Graph, peak: int) -> None:
    """Give a copy of a loop the body that a plan made, which takes `peak` bytes."""
    for place, node in enumerate(body.find_nodes(op="placeholder")):
        node.target = f"arg{place}"  # by this name Inductor knows that it cannot free an input
    program = replace(read(arguments(loop)["program"]), body=body, planned_peak=peak)
    loop.args, loop.kwargs = with_arguments(loop, program=write(program))


class _Tracer:
    """Adds ops to a graph, each with its fake value. A fake mode must be active."""

    def __init__(self, graph: Graph | None = None) -> None:
        self.graph, self.side = graph or Graph(), ""

    def trace(self, body: Graph, inputs: Sequence[Layout], tangent: int | None) -> list[Node]:
        """Copy a body, with its sizes as numbers."""
        copies: dict[Node, Any] = {}
        for place, node in enumerate(body.find_nodes(op="placeholder")):
            name = "tangents_1" if place == tangent else f"arg{place}"
            copies[node] = self.input(name, inputs[place])
        for node in (node for node in body.nodes if node.op == "call_function"):
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            if node.target is aten.sym_size.int:
                copies[node] = value(args[0]).shape[args[1]]
            elif node.target is operator.mul:
                copies[node] = args[0] * args[1]
            elif node.target is aten.reshape.default:
                copies[node] = self._reshape(*args)
            elif node.target is aten.contiguous.default:
                copies[node] = self._contiguous(*args)
            else:
                copies[node] = self._call(node.target, *args, **kwargs)
        return [copies[node] for node in torch_compat.tree_leaves(body.output_node().args)]

    def input(self, name: str, layout: Layout) -> Node:
        node = self.graph.placeholder(name)
        node.meta["val"] = layout.empty()
        return node

    def product(self, left: Node, right: Node) -> Node:
        with self.graph.inserting_after(max(left, right, self._last_input)):
            target = aten.mm.default if value(left).dim() == 2 else aten.bmm.default
            return self._call(target, left, right)

    def fold(self, total: Node, combine: Combine, share: Node, alone: bool) -> None:
        dtype = value(total).dtype
        if combine == "rows":
            self._call(aten.copy_.default, total, share)
        elif combine in _EXTREMES:
            self._call(aten.copy_.default, total, self._call(_EXTREMES[combine], total, share))
        elif value(share).dtype != dtype and value(total).device.type == "cpu":
            # The CPU's kernel would make this copy itself.
            wide = self._call(torch.ops.prims.convert_element_type.default, share, dtype)
            self._call(aten.add_.Tensor, total, wide)
        elif share.target in _ADDING and alone and not share.users and value(share).dtype == dtype:
            self._call(_ADDING[share.target], total, *share.args)
            self.graph.erase_node(share)
        else:
            self._call(aten.add_.Tensor, total, share)

    @property
    def _last_input(self) -> Node:
        last: Node = self.graph.find_nodes(op="placeholder")[-1]
        return last

    def _reshape(self, source: Node, sizes: list[int]) -> Node:
        """As few views as will do, and a copy if the strides leave no choice."""
        while source.target is aten.view.default:
            source = roles.source(source)
        tensor: Tensor = value(source)
        if list(tensor.shape) == list(sizes):
            return source
        if torch_compat.storage_id(tensor.reshape(sizes)) != torch_compat.storage_id(tensor):
            source = self._contiguous(source)
        return self._call(aten.view.default, source, sizes)

    def _contiguous(self, source: Node) -> Node:
        if value(source).is_contiguous():
            return source
        return self._call(aten.clone.default, source, memory_format=torch.contiguous_format)

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        node = self.graph.call_function(target, args, kwargs)
        given, named = map_arg((args, kwargs), lambda operand: operand.meta["val"])
        node.meta = {"val": target(*given, **named), "partitioner_tag": self.side}
        if not has_lowering(target):
            node.meta[ADDED] = True
        return node
