"""An FX graph from a stored one, for the tools that take FX: printers, drawers and passes."""

import operator
import re
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from acsolve.core.graph import Buffer, Graph
from acsolve.core.schedule import plain_schedule
from acsolve.core.simulate import simulate

_TYPE = re.compile(r"([a-z]+)(\d*)\w*\[([\d, ]*)\]")
_KINDS = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint", "c": "complex"}


def stored_op(*reads: Tensor, writes: Sequence[tuple[list[int], torch.dtype]]) -> object:
    """Stands for an op, whose arguments a graph does not store. It makes tensors with no data."""
    results = tuple(torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in writes)
    return results[0] if len(results) == 1 else results


def rebuild(graph: Graph, schedule: Sequence[int] | None = None) -> fx.Graph:
    """A node for each execution in `schedule`, by default the graph's own order.

    Inputs, parameters and tangents are placeholders, and results and gradients the output. Each
    node has a meta tensor as `meta["val"]`, and each op's node has its `Op` as `meta["op"]`.

    A graph does not store its ops' other arguments, so the nodes are only stand-ins.
    """
    schedule = plain_schedule(graph) if schedule is None else schedule
    simulate(graph, schedule)
    rebuilt = fx.Graph()
    latest: dict[int, fx.Node] = {}
    for index, producer in enumerate(graph.producer):
        if producer in (None, graph.boundary):
            node = latest[index] = rebuilt.placeholder(_identifier(graph.buffers[index].name))
            node.target = node.name  # which FX has made unique
            node.meta["val"] = stored_op(writes=[_layout(graph.buffers[index])])
    returned: dict[int, fx.Node] = {}
    for index in schedule:
        op = graph.ops[index]
        reads = tuple(latest[buffer] for buffer in op.reads)
        if index == graph.boundary:
            returned = dict(zip(op.reads, reads, strict=True)) | returned
            continue
        writes = [_layout(graph.buffers[buffer]) for buffer in op.writes]
        name = _identifier(op.name)
        node = rebuilt.create_node("call_function", stored_op, reads, {"writes": writes}, name)
        node.meta |= {"val": stored_op(writes=writes), "op": op}
        for place, buffer in enumerate(op.writes):
            latest[buffer] = node
            if len(op.writes) > 1:
                name = _identifier(graph.buffers[buffer].name)
                part = rebuilt.create_node(
                    "call_function", operator.getitem, (node, place), name=name
                )
                part.meta["val"], latest[buffer] = node.meta["val"][place], part
            if graph.buffers[buffer].kept:
                returned.setdefault(buffer, latest[buffer])
    rebuilt.output(tuple(returned.values()))
    return rebuilt


def _identifier(name: str) -> str:
    """FX turns names into Python code and runs it, and these come from a file."""
    safe = re.sub(r"[^0-9A-Za-z_]", "_", name)
    return safe if re.match(r"[A-Za-z]|_[^_]", safe) and safe != "self" else f"node_{safe}"


def _layout(buffer: Buffer) -> tuple[list[int], torch.dtype]:
    """The stored type; failing that, as many bytes."""
    if match := _TYPE.fullmatch(buffer.type):
        dtype = getattr(torch, _KINDS.get(match[1], match[1]) + match[2], None)
        if isinstance(dtype, torch.dtype):
            return [int(size) for size in re.findall(r"\d+", match[3])], dtype
    return [buffer.size], torch.uint8
