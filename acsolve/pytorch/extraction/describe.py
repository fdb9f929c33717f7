"""Describe the nodes of a live FX graph to the lowering."""

from collections.abc import Collection

import torch
from torch import fx

from acsolve.lowering import pins
from acsolve.lowering.facts import UNBOUNDED_SIZE, Node, Role, Traits, Value
from acsolve.pytorch import compat
from acsolve.pytorch.extraction.compat import has_lowering
from acsolve.pytorch.fx import roles
from acsolve.pytorch.fx.values import Sizing, tensors_of

aten, prims = torch.ops.aten, torch.ops.prims

# Inductor has lowerings for these, but they call a library.
_LIBRARY = (
    *(aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._int_mm, aten._scaled_mm),
    *(aten.convolution, aten.convolution_backward),
)
# Each element of their result is a function of its index, as with the pointwise ops.
_BY_INDEX = (
    *(aten.clone, aten.full, aten.scalar_tensor, aten.constant_pad_nd, aten.slice_scatter),
    *(aten.select_scatter, aten.embedding, aten.gather, aten.index, aten.repeat),
    *(prims.convert_element_type, prims.iota, prims.rev),
)
_LOOKUPS = (aten.embedding, aten.gather, aten.index, aten.index_select, aten.nll_loss_forward)


def describe(
    graph: fx.Graph,
    sizing: Sizing,
    forward: Collection[fx.Node] | None = None,
    parameters: Collection[str] = (),
    fused: bool = False,
) -> dict[fx.Node, Node]:
    """The facts about each node but the output. With no `forward`, the graph has no backward."""
    nominal = Sizing(dict.fromkeys(sizing.sizes, UNBOUNDED_SIZE))

    def value(tensor: torch.Tensor) -> Value:
        storage, sparse = compat.storage_id(tensor), tensor.layout is not torch.strided
        fixed = nominal.layout(tensor) if fused and nominal.sizes else None
        return Value(sizing.layout(tensor), storage, sparse, tensor, fixed)

    found: dict[fx.Node, Node] = {}
    for node in graph.nodes:
        if node.op == "output":
            break
        role = _role(node, parameters, trains=forward is not None)
        values = tuple(map(value, tensors_of(node)))
        inputs = tuple(found[given] for given in node.all_input_nodes)
        early = forward is None or node in forward
        traits = _traits(node, fused) if role == "op" else Traits()
        found[node] = Node(node.name, role, inputs, values, early, roles.is_number(node), traits)
    return found


def is_kernel(node: fx.Node) -> bool:
    return node.op == "call_function" and _role(node) == "op"


def is_fused(node: fx.Node) -> bool:
    """Whether Inductor writes the op's code, and does not call a library."""
    packet = getattr(node.target, "overloadpacket", None)
    generated = packet is not None and packet not in _LIBRARY and has_lowering(node.target)
    return generated and not roles.draws(node) and roles.pin(node) not in pins.IN_ORDER


def readers(node: fx.Node) -> list[fx.Node]:
    """The nodes that use a value, directly or through views."""
    found = []
    for user in node.users:
        if roles.is_view(user) or roles.is_result(user):
            found += readers(user)
        elif not roles.is_size(user):
            found.append(user)
    return found


def _role(node: fx.Node, parameters: Collection[str] = (), trains: bool = False) -> Role:
    if node.op == "placeholder":
        if trains and roles.is_backward_input(node):
            return "tangent"
        return "parameter" if node.name in parameters else "input"
    if node.op == "get_attr" or roles.is_size(node):
        return "size"
    return "view" if roles.is_view(node) else "part" if roles.is_result(node) else "op"


def _traits(node: fx.Node, fused: bool) -> Traits:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    packet, generated = getattr(node.target, "overloadpacket", None), fused and is_fused(node)
    return Traits(
        target=str(node.target),
        module=compat.module_name(next(reversed(stack.values()))[0] if stack else ""),
        source=roles.source_line(node),
        pin=roles.pin(node),
        generator=getattr(roles.generator_device(node), "type", "") if roles.draws(node) else None,
        lookup=packet in _LOOKUPS,
        generated=generated,
        pointwise=generated and _is_pointwise(node),
        late=roles.LATE_KEY in node.meta,
    )


def _is_pointwise(node: fx.Node) -> bool:
    tags, packet = (getattr(node.target, name) for name in ("tags", "overloadpacket"))
    return torch.Tag.pointwise in tags or packet in _BY_INDEX or "inductor_" in str(packet)
