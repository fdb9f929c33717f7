"""Which gradients can be handed over inside backward, and the graph that the planner then sees."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor, fx

from acsolve.core.graph import Op
from acsolve.core.updates import UPDATE, guarded
from acsolve.pytorch import compat
from acsolve.pytorch.extraction.extract import Extraction
from acsolve.pytorch.fx import roles
from acsolve.pytorch.fx.values import form


@dataclass(frozen=True)
class Sink:
    """Where backward hands over one input's gradient."""

    slot: int  # of the input, among the joint graph's primals
    place: int  # and among the inputs of Dynamo's graph
    edge: int  # and among those that are tensors, which autograd's edges number
    gradient: fx.Node
    op: int  # the op after whose first execution it is handed over
    freed: int = 0  # its bytes, if the plan has no room for it from then on
    # Whether that op, a matrix product, is itself replaced by one into `.grad`, or its transpose.
    product: bool = False
    transposed: bool = False


def with_sinks(
    found: Extraction, weights: Collection[int], freed: Collection[int], consumed: bool
) -> tuple[Extraction, list[Sink]]:
    """`found` as it runs if the inputs at the places `weights` get their gradients early.

    Those at the places `freed` need no memory afterwards: they are added to a `.grad` that is
    counted elsewhere or, if `consumed`, the user's hooks update the weight and drop them.
    """
    if not weights:
        return found, []
    graph, sinks = found.graph, [sink for sink in _sinks(found) if sink.place in weights]
    ops, buffers, gradients = list(graph.ops), list(graph.buffers), list(found.gradients)
    for index, sink in enumerate(sinks):
        weight, buffer = found.inputs[sink.slot], gradients[sink.slot]
        if sink.place not in freed or weight is None or buffer is None:
            continue
        sink = replace(sink, freed=buffers[buffer].size)
        buffers[buffer], gradients[sink.slot] = replace(buffers[buffer], kept=False), None
        if consumed:
            name = f"update_{buffers[weight].name}"
            ops.append(Op(name, (buffer,), pinned=UPDATE, updates=(weight,)))
            sink = replace(sink, op=len(ops) - 1)
        elif (transposed := _product_layout(sink.gradient)) is not None:
            buffers[buffer] = replace(buffers[buffer], size=0)
            ops[sink.op] = replace(ops[sink.op], pinned="it adds its product to a gradient")
            sink = replace(sink, product=True, transposed=transposed)
        sinks[index] = sink
    if not any(sink.freed for sink in sinks):
        return found, sinks
    graph, nodes = replace(graph, ops=tuple(ops), buffers=tuple(buffers)), found.nodes
    if consumed:
        graph, order = guarded(graph)
        nodes = tuple(nodes[old] if old < len(nodes) else None for old in order)
        moved = {old: new for new, old in enumerate(order)}
        sinks = [replace(sink, op=moved[sink.op]) for sink in sinks]
    return replace(found, graph=graph, nodes=nodes, gradients=tuple(gradients)), sinks


def _sinks(found: Extraction) -> list[Sink]:
    """The gradients that backward makes for one input alone, and never reads again."""
    graph, inputs = found.graph, found.joint.graph.find_nodes(op="placeholder")
    primals = [node for node in inputs if not roles.is_backward_input(node)]
    gradients = roles.outputs(found.joint)[found.forward_outputs :]
    # With tensor subclasses or effects, the inputs are not those that autograd knows.
    if not gradients or not all(compat.is_plain_input(node.meta.get("desc")) for node in primals):
        return []
    sinks, edge, uses = [], 0, Counter(found.gradients)
    for slot, (primal, gradient) in enumerate(zip(primals, gradients, strict=False)):
        if (buffer := found.gradients[slot]) is not None and uses[buffer] == 1:
            op, strided = graph.producer[buffer], gradient.meta["val"].layout is torch.strided
            if (
                strided
                and op is not None
                and op > (graph.boundary or 0)
                and not graph.readers[buffer]
            ):
                sinks.append(Sink(slot, found.places[slot], edge, gradient, op))
        edge += isinstance(primal.meta.get("val"), Tensor)
    return sinks


def _product_layout(gradient: fx.Node) -> bool | None:
    """Whether a gradient is a product's transpose (True), a product (False), or neither."""
    node = gradient
    while roles.is_view(node) and len(node.users) == 1:
        node = roles.source(node)
    if node.target is not torch.ops.aten.mm.default or len(node.users) > 1:
        return None
    wanted, product = repr(form(gradient.meta["val"])), node.meta["val"]
    if wanted == repr(form(product)):
        return False
    return True if wanted == repr(form(product.t())) else None
