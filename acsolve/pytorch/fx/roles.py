"""What each node of a joint graph is: a view, a size, a random draw, or unsafe to run twice."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils.checkpoint import CheckpointPolicy

from acsolve.lowering import pins
from acsolve.pytorch import compat
from acsolve.pytorch.fx import custom_ops
from acsolve.pytorch.fx.compat import triton_module
from acsolve.pytorch.fx.values import SYMBOLIC, tensors_of

aten = torch.ops.aten

SNAPSHOT_KEY = "acsolve_snapshot"  # a copy of an input, for ops to read
RESULT_KEY = "acsolve_result"  # a copy of a result, for the caller
LATE_KEY = "acsolve_late"  # a copy of a forward op that may only run in backward

_UNDECLARED_VIEWS = (aten._unsafe_view.default, aten._reshape_alias.default)
_PURE_HIGHER_ORDER = (
    *("cond", "while_loop", "while_loop_stack_output", "scan", "associative_scan", "map_impl"),
    *("invoke_subgraph", "flex_attention", "flex_attention_backward", "out_dtype"),
)
_SIZE_QUERIES = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset)
_FRAME = re.compile(r'(?:[^"]*[/\\])?([^"]*)", line (\d+)')
_OWN_CODE = str(Path(__file__).parents[1])  # the only frame, where a block is one of PyTorch's own
_RECOMPUTE = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


class Unplannable(Exception):
    """A graph does something that acsolve's model of a step cannot express."""


def is_tangent(node: fx.Node) -> bool:
    return node.op == "placeholder" and "tangents" in str(node.target)


def is_backward_input(node: fx.Node) -> bool:
    return is_tangent(node) or (node.op == "placeholder" and str(node.target).startswith("bwd_"))


def is_view(node: fx.Node) -> bool:
    """A node that shares its first argument's storage and runs no kernel."""
    if node.target is operator.getitem:
        return is_view(source(node))
    target = node.target
    return isinstance(target, compat.OpOverload) and (target.is_view or target in _UNDECLARED_VIEWS)


def is_result(node: fx.Node) -> bool:
    """One of the results of an op that has several."""
    return node.target is operator.getitem and not is_view(node)


def is_size(node: fx.Node) -> bool:
    """Arithmetic or a check on sizes: it reads no tensor's data."""
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    if getattr(node.target, "overloadpacket", node.target) in _SIZE_QUERIES:
        return True
    if not is_number(node) and not str(node.target).startswith(("aten._assert", "aten.sym_")):
        return False
    return all(map(is_number, node.all_input_nodes))


def is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))


def size_depends_on_data(node: fx.Node) -> bool:
    """As that of `nonzero` does, or of what is kept from each round of a `while_loop`."""
    return any(free_unbacked_symbols(value.shape) for value in tensors_of(node))


def source(node: fx.Node) -> fx.Node:
    """The node that a view or a part is taken from."""
    first = node.args[0]
    assert isinstance(first, fx.Node)
    return first


def base(node: fx.Node) -> fx.Node:
    """The node at the start of a chain of views."""
    while is_view(node):
        node = source(node)
    return node


def results(node: fx.Node) -> Iterator[fx.Node]:
    """The node, and the nodes that unpack its results."""
    yield node
    for user in node.users:
        if user.target is operator.getitem:
            yield from results(user)


def bodies(node: fx.Node) -> list[fx.GraphModule]:
    """The subgraphs that a higher-order op runs."""
    owner = node.graph.owning_module
    names = [str(given.target) for given in node.all_input_nodes if given.op == "get_attr"]
    found = (operator.attrgetter(name)(owner) for name in names)
    return [body for body in found if isinstance(body, fx.GraphModule)]


def draws(node: fx.Node) -> bool:
    """Whether the op may advance a random generator."""
    target = node.target
    if not isinstance(target, compat.OpOverload):
        return False
    if target.namespace not in pins.BUILT_IN:
        return not _is_known_pure(node)
    if torch.Tag.nondeterministic_seeded not in target.tags:
        return False
    # Inductor's own random ops are functions of a seed tensor.
    seeded = target.namespace == "prims" and compat.argument(node, "seed") is not None
    return not seeded and compat.argument(node, "dropout_p") != 0


def side(node: fx.Node) -> str:
    """PyTorch's tag: "is_" or "must_be_in_", then "forward" or "backward". It may be missing."""
    return str(node.meta.get("partitioner_tag", ""))


def pin(node: fx.Node) -> str:
    """Why an op must run exactly once, or nothing."""
    if reason := _unsafe(node):
        return reason
    if SNAPSHOT_KEY in node.meta:
        return pins.SNAPSHOT
    if RESULT_KEY in node.meta:
        return pins.RESULT
    parts = list(results(node))
    if any(part.meta.get("recompute") is CheckpointPolicy.MUST_SAVE for part in parts):
        return pins.MUST_SAVE
    if any(part.meta.get("unbacked_bindings") or is_number(part) for part in parts):
        return pins.ON_HOST
    if side(node).startswith("must_be_in_"):
        return f"it {side(node).replace('_', ' ')}"
    return pins.CHECK if node.meta.get("val") is None else ""


def _unsafe(node: fx.Node) -> str:
    """Why an op must run once and in order, with the ops in its bodies, or nothing."""
    target: Any = node.target
    if _is_known_pure(node):
        return ""
    if isinstance(target, compat.HigherOrderOperator):
        if target.name() == "triton_kernel_wrapper_functional":  # its cost is unknown too
            return "" if node.meta.get("recompute") in _RECOMPUTE else pins.CUSTOM
        if target.name() not in _PURE_HIGHER_ORDER:
            return pins.EFFECT if target.name() == "with_effects" else pins.CUSTOM
        inner = (n for body in bodies(node) for n in body.graph.nodes if n.op == "call_function")
        return next(
            filter(None, (_unsafe(n) or (pins.GENERATOR if draws(n) else "") for n in inner)), ""
        )
    if not isinstance(target, compat.OpOverload):
        return "" if target is operator.getitem or is_size(node) else pins.CUSTOM
    impure = node.is_impure(impure_random=False) and not str(target).startswith("aten._assert")
    return pins.hazard(
        target.namespace,
        mutates=compat.mutates(target),
        effect=impure and not is_size(node),
        checkpointed=node.meta.get("recompute") in _RECOMPUTE,
        unrepeatable=draws(node) and not _replayable(node),
    )


def _is_known_pure(node: fx.Node) -> bool:
    """True for a custom op or a Triton kernel that `custom_ops` lists, unless it has dropout."""
    if str(node.target) == "triton_kernel_wrapper_functional":
        return triton_module(node.kwargs["kernel_idx"]) in custom_ops.PURE_TRITON_MODULES
    return custom_ops.is_pure(node.target) and not compat.argument(node, "dropout_p")


def _replayable(node: fx.Node) -> bool:
    """Whether restoring the default generator of the op's device makes it draw the same again."""
    if str(node.target).startswith("prims.") or compat.argument(node, "generator") is not None:
        return False
    device = generator_device(node)
    if device is not None and device.type == "cuda":
        # PyTorch saves the current card's generator, and a graph runs with its only card current.
        return only_card(node.graph) is not None
    return device is not None and device.type == "cpu"


def only_card(graph: fx.Graph) -> torch.device | None:
    """The CUDA device that a graph's tensors are on. None unless there is exactly one."""
    cards = {x.device for node in graph.nodes for x in tensors_of(node) if x.device.type == "cuda"}
    return cards.pop() if len(cards) == 1 else None


def generator_device(node: fx.Node) -> torch.device | None:
    values = (given.meta.get("val") for given in node.args if isinstance(given, fx.Node))
    devices = (value.device for value in values if isinstance(value, torch.Tensor))
    named = node.kwargs.get("device")
    return named if isinstance(named, torch.device) else next(devices, None)


def forward_nodes(joint: fx.GraphModule, forward_outputs: int) -> set[fx.Node]:
    """The nodes that eager runs in forward: what its results need, and what it draws or changes."""
    late: set[fx.Node] = set()
    wanted = {n for n in outputs(joint)[:forward_outputs] if isinstance(n, fx.Node)}
    for node in joint.graph.nodes:
        if (
            is_backward_input(node)
            or side(node) == "must_be_in_backward"
            or (side(node) == "is_backward" and compat.mutates(node.target))
            or not late.isdisjoint(node.all_input_nodes)
        ):
            late.add(node)
        elif side(node).endswith("_forward") or (
            not side(node) and node.op == "call_function" and (draws(node) or _unsafe(node))
        ):
            wanted.add(node)
    if early := wanted & late:
        raise Unplannable(f"forward's result {early.pop().name} depends on backward")
    return reachable(wanted, lambda node: node.all_input_nodes)


def outputs(module: fx.GraphModule) -> list[Any]:
    return list(compat.tree_leaves(module.graph.output_node().args))


def descriptions(module: fx.GraphModule) -> list[Any]:
    """What AOTAutograd says that each output is; None where it does not say."""
    described = compat.tree_leaves(module.graph.output_node().meta.get("desc", []))
    return list(described) or [None] * len(outputs(module))


def source_line(node: fx.Node) -> str:
    """The innermost line of the user's code that the node was traced at, as `model.py:12`."""
    innermost = (node.meta.get("stack_trace") or "").rpartition('File "')[2]
    frame = None if innermost.startswith(_OWN_CODE) else _FRAME.match(innermost)
    return ":".join(frame.groups()) if frame else ""


def reachable(
    nodes: Iterable[fx.Node], neighbours: Callable[[fx.Node], Iterable[fx.Node]]
) -> set[fx.Node]:
    """The nodes, their neighbours, and so on."""
    found = set(nodes)
    pending = list(found)
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found
