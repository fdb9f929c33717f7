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
from acsolve.pytorch.extraction.compat import has_lowering
from acsolve.pytorch.fx import roles
from acsolve.pytorch.fx.nodes import (
    Size,
    ancestors,
    arguments,
    descendants,
    same,
    value,
    with_arguments,
)
from acsolve.pytorch.rewrites import compat
from acsolve.pytorch.rewrites.editor import ADDED, Editor
from acsolve.pytorch.rewrites.loops.loop import rows_of
from acsolve.pytorch.rewrites.loops.program import LoopProgram, read, write
from acsolve.pytorch.rewrites.loops.rows import Combine

aten = torch.ops.aten

_ADDING = {aten.mm.default: aten.addmm_.default, aten.bmm.default: aten.baddbmm_.default}
_EXTREMES = {"max": aten.maximum.default, "min": aten.minimum.default}

Total = tuple[Combine, Tensor]  # one of a loop's results, or a chunk's rows of it


class Body(NamedTuple):
    """A body for chunks of up to some number of rows. Its outputs are shares of the `totals`."""

    module: GraphModule
    forward_outputs: int
    totals: tuple[Total, ...]
    symbols: dict[str, str]  # from the names of the loop's dynamic sizes to the body's own


def body_of(loop: Node, most_rows: int) -> Body:
    """The body of a loop. Its number of rows is dynamic, unless every chunk has `most_rows`."""
    named, mode = arguments(loop), compat.own_fake_mode()
    program, rows = read(named["program"]), rows_of(loop)
    symbols: dict[Any, Size] = {}
    even = most_rows == 1 or (isinstance(rows, int) and rows % most_rows == 0)
    length = most_rows if even else compat.new_size(mode, "rows", most_rows)

    def own(item: Any, in_chunks: bool = False) -> Any:
        """The same size, or a tensor of the same layout, with the body's own symbols."""
        if not isinstance(item, Tensor):
            return compat.translated(item, mode, symbols)
        sizes = [length, *map(own, item.shape[1:])] if in_chunks else list(map(own, item.shape))
        strides = list(map(own, item.stride()))
        return torch.empty_strided(sizes, strides, dtype=item.dtype, device=item.device)

    tracer = _Tracer()
    with mode, compat.enable_python_dispatcher(), compat.no_autocast(), torch.no_grad():
        given = (*named["split"], *named["whole"], *named["sizes"])
        inputs = [own(n.meta["val"], place < len(named["split"])) for place, n in enumerate(given)]
        shares = program.by_result(tracer.trace(program, [*inputs, length]))
        outputs = [share[0] if len(share) == 1 else tracer.product(*share) for share in shares]
        pairs = zip(program.results, loop.meta["val"], strict=True)
        totals = tuple((r.combine, own(total, r.combine == "rows")) for r, total in pairs)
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
    names = {str(outer): str(inner) for outer, inner in symbols.items()}
    return Body(GraphModule({}, editor.graph), len(results), totals, names)


def adding_to(body: GraphModule, forward_outputs: int, totals: Sequence[Total]) -> GraphModule:
    """A copy of a body that takes the totals as inputs, and adds to each as soon as it can."""
    graph = Editor(body.graph).graph
    output, last = graph.output_node(), graph.find_nodes(op="placeholder")[-1]
    shares = torch_compat.tree_leaves(output.args)
    output.args, tracer = ((),), _Tracer(graph)
    with totals[0][1].fake_mode, torch.no_grad():  # type: ignore[attr-defined]
        for place, (share, (combine, total)) in enumerate(zip(shares, totals, strict=True)):
            with graph.inserting_after(last):
                last = tracer.input(f"arg_total_{place}", total)
            anchor = share.next
            while anchor.op == "placeholder":
                anchor = anchor.next
            with graph.inserting_before(anchor):
                tracer.side = "is_forward" if place < forward_outputs else "is_backward"
                tracer.fold(last, combine, share, alone=shares.count(share) == 1)
    return GraphModule({}, graph)


def set_body(loop: Node, body: Graph, peak: int, rows: int) -> None:
    """Give a copy of a loop the body that a plan made, which takes `peak` bytes for `rows`."""
    for view in body.find_nodes(op="call_function", target=aten.view.default):
        view.target = aten.reshape.default  # Inductor may give the loop's inputs other strides
    program = read(arguments(loop)["program"])
    planned = replace(program, body=body, planned_peak=peak, planned_rows=rows)
    loop.args, loop.kwargs = with_arguments(loop, program=write(planned))


class _Tracer:
    """Adds ops to a graph, each with its fake value. A fake mode must be active."""

    def __init__(self, graph: Graph | None = None) -> None:
        self.graph, self.side = graph or Graph(), ""

    def trace(self, program: LoopProgram, inputs: Sequence[Any]) -> list[Node]:
        """Copy a body, whose last input is its number of rows. Static sizes become numbers."""
        names = (f"arg{n}" if n != program.tangent else "tangents_1" for n in range(len(inputs)))
        made = list(map(self.input, names, inputs))
        *given, length = (x if isinstance(x, int) else n for x, n in zip(inputs, made, strict=True))
        copies: dict[Node, Any] = {}
        copies.update(zip(program.body.find_nodes(op="placeholder"), given, strict=True))
        for node in (node for node in program.body.nodes if node.op == "call_function"):
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            if node.target is aten.sym_size.int:
                copies[node] = length
            elif node.target is operator.mul and all(isinstance(x, int) for x in args):
                copies[node] = args[0] * args[1]
            elif node.target is aten.reshape.default:
                copies[node] = self._reshape(*args)
            elif node.target is aten.contiguous.default:
                copies[node] = self._contiguous(*args)
            else:
                copies[node] = self._call(node.target, *args, **kwargs)
        return [copies[n] for n in torch_compat.tree_leaves(program.body.output_node().args)]

    def input(self, name: str, example: Any) -> Node:
        node = self.graph.placeholder(name)
        node.meta["val"] = example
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

    def _reshape(self, source: Node, sizes: list[Any]) -> Node:
        """As few views as will do, and a copy if the strides leave no choice."""
        while source.target is aten.view.default:
            source = roles.source(source)
        tensor, wanted = value(source), list(map_arg(sizes, lambda size: size.meta["val"]))
        if tensor.dim() == len(sizes) and all(map(same, tensor.shape, wanted)):
            return source
        if torch_compat.storage_id(tensor.reshape(wanted)) != torch_compat.storage_id(tensor):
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
