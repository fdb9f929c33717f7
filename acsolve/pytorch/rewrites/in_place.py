"""Without a compiler, let a pointwise op write over an operand that nothing else reads.

The op that makes the operand then runs as a part of each execution of the pointwise one. So
whatever the schedule, the tensor that is overwritten is fresh, and never one that was saved.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from acsolve.core.graph import Op
from acsolve.lowering.facts import Value
from acsolve.pytorch import compat
from acsolve.pytorch.extraction.extract import Extraction
from acsolve.pytorch.fx import roles
from acsolve.pytorch.fx.values import form

aten = torch.ops.aten

# Each is one elementwise kernel, which gives the same bits when it writes over its first operand.
_FORWARD = (
    *("add.Tensor", "sub.Tensor", "mul.Tensor", "div.Tensor", "neg", "exp", "log", "sqrt"),
    *("rsqrt", "sin", "cos", "tanh", "sigmoid", "relu", "gelu", "silu"),
)
_BACKWARD = ("gelu", "silu", "tanh", "sigmoid", "threshold", "leaky_relu", "elu", "softplus")
_COMMUTATIVE = (aten.add.Tensor, aten.mul.Tensor)
_WHOLE_VIEWS = (
    *(aten.view.default, aten._unsafe_view.default, aten.t.default, aten.transpose.int),
    *(aten.permute.default, aten.unsqueeze.default),
)


def _overload(name: str, suffix: str = "") -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet + suffix), overload or "default")


_IN_PLACE = {_overload(name): _overload(name, "_") for name in _FORWARD}
_IN_PLACE[aten.pow.Tensor_Scalar] = aten.pow_.Scalar
_WITH_OUTPUT = {
    _overload(f"{name}_backward"): _overload(f"{name}_backward.grad_input") for name in _BACKWARD
}


def running_in_place(found: Extraction) -> Extraction:
    """The graph in which each op that can run in place is one with the maker of its operand."""
    index, ops = {node: i for i, node in enumerate(found.nodes) if node}, list(found.graph.ops)
    awaited = {earlier for op in ops for earlier in op.after}  # these cannot wait for a reader
    overwrites, makers = {}, set()
    for node, place in _candidates(found, index):
        maker, reader = index[overwritten(node, place)], index[node]
        if maker not in awaited:
            ops[reader], overwrites[node] = _joined(ops[maker], ops[reader]), place
            makers.add(maker)
    return _without(replace(found, overwrites=overwrites), ops, makers)


def _candidates(found: Extraction, index: Mapping[fx.Node, int]) -> Iterator[tuple[fx.Node, int]]:
    """The ops that can overwrite an argument, with its place."""
    graph, facts = found.graph, found.facts
    # Autograd would not let the caller change a result that is a view of another tensor.
    returned = {roles.base(node) for node in found.joint.graph.output_node().all_input_nodes}
    ops = {node: graph.ops[i] for node, i in index.items()}
    reads = {node: set(op.reads) for node, op in ops.items()}
    values = {buffer: storage.value for storage, buffer in found.lowering.buffer_of.items()}
    for node in ops:
        if not (node.target in _IN_PLACE or node.target in _WITH_OUTPUT):
            continue
        for place in () if node in returned or facts[node].traits.pin else _places(node):
            maker = _maker(node, node.args[place], ops)
            if maker is None or facts[maker].forward != facts[node].forward:
                continue
            held = (b for b in reads[maker] - reads[node] if graph.producer[b] is not None)
            if _no_larger([values[buffer] for buffer in held], maker.meta["val"]):
                reads[node] = (reads[node] | reads[maker]) - set(ops[maker].writes)
                yield node, place
                break


def overwritten(node: fx.Node, place: int) -> fx.Node:
    """The op whose result `node` writes over."""
    operand = node.args[place]
    assert isinstance(operand, fx.Node)
    return roles.base(operand)


def overwrite(node: fx.Node, place: int) -> None:
    if node.target in _WITH_OUTPUT:
        node.target = _WITH_OUTPUT[node.target]
        node.update_kwarg("grad_input", node.args[0])
    else:
        node.target = _IN_PLACE[node.target]
        node.args = node.args[::-1] if place else node.args


def _places(node: fx.Node) -> tuple[int, ...]:
    if node.target not in _COMMUTATIVE or len(node.args) != 2 or node.kwargs:
        return (0,)
    first, second = (getattr(given, "meta", {}).get("val") for given in node.args)
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return (0,)
    return (0, 1) if first.dtype == second.dtype and first.dim() else (0,)


def _maker(reader: fx.Node, operand: object, ops: Mapping[fx.Node, Op]) -> fx.Node | None:
    """The op that makes `operand` for `reader` alone, laid out as the reader's result is."""
    result = reader.meta["val"]
    if not (isinstance(operand, fx.Node) and isinstance(operand.meta.get("val"), Tensor)):
        return None
    if repr(form(operand.meta["val"])) != repr(form(result)) or not _is_plain(result):
        return None
    while len(operand.users) == 1 and operand.target in _WHOLE_VIEWS:
        operand = roles.source(operand)
    if len(operand.users) != 1 or operand not in ops:
        return None
    if getattr(operand.target, "namespace", "") != "aten" or not operand.all_input_nodes:
        return None
    own = len(ops[operand].writes) == 1 and isinstance(operand.meta["val"], Tensor)
    return operand if own and not (ops[operand].pinned or roles.draws(operand)) else None


def _is_plain(value: Tensor) -> bool:
    return value.dtype.is_floating_point and value.dim() > 0 and compat.is_dense(value)


def _no_larger(held: list[Value | None], made: Tensor) -> bool:
    """Whether holding an op's inputs in place of its result takes no more, at any sizes."""
    if len(held) != 1:
        return not held
    return held[0] is not None and statically_known_true(_bytes(held[0].tensor) <= _bytes(made))


def _bytes(value: Tensor) -> int:
    return value.numel() * value.element_size()


def _joined(first: Op, second: Op) -> Op:
    reads = (*first.reads, *(buffer for buffer in second.reads if buffer not in first.writes))
    return replace(
        second,
        reads=tuple(dict.fromkeys(reads)),
        cost=first.cost + second.cost,
        scratch=max(first.scratch, second.scratch),
        after=tuple(sorted({*first.after, *second.after})),
        flops=first.flops + second.flops,
        target=first.target,
    )


def _without(found: Extraction, ops: Sequence[Op], gone: Collection[int]) -> Extraction:
    """`found` with these ops, less those that are `gone` and what they wrote."""
    graph, dropped = found.graph, {buffer for op in gone for buffer in ops[op].writes}
    op_at, buffer_at = _renumbered(len(ops), gone), _renumbered(len(graph.buffers), dropped)
    kept = (
        replace(
            op,
            reads=tuple(buffer_at[buffer] for buffer in op.reads),
            writes=tuple(buffer_at[buffer] for buffer in op.writes),
            after=tuple(op_at[earlier] for earlier in op.after),
        )
        for op in map(ops.__getitem__, op_at)
    )
    buffers = tuple(graph.buffers[buffer] for buffer in buffer_at)
    graph = replace(graph, ops=tuple(kept), buffers=buffers, boundary=op_at[graph.boundary or 0])
    inputs, results, gradients = (
        tuple(None if buffer is None else buffer_at[buffer] for buffer in listed)
        for listed in (found.inputs, found.results, found.gradients)
    )
    found = replace(found, inputs=inputs, results=results, gradients=gradients)
    return replace(found, graph=graph, nodes=tuple(found.nodes[op] for op in op_at))


def _renumbered(count: int, gone: Collection[int]) -> dict[int, int]:
    return {old: new for new, old in enumerate(i for i in range(count) if i not in gone)}
