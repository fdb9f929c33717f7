"""Questions about FX nodes and their sizes. None of them adds a guard."""

import math
from collections.abc import Collection, Iterable
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node

from acsolve.pytorch.compat import OpOverload, tree_leaves
from acsolve.pytorch.fx import roles
from acsolve.pytorch.fx.values import Sizing

# Typed as torch types a shape: with dynamic shapes a size is really a SymInt.
Size = int
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
TRANSPOSES = ("permute", "transpose", "t")
CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
ATTENTIONS = (
    CPU_ATTENTION,
    *(f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")),
)


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), Tensor)


def is_tuple(node: Node) -> bool:
    return isinstance(node.meta.get("val"), tuple | list)


def value(node: Node) -> Tensor:
    """The node's fake tensor; the first, if it has several.

    A backward op may leave out its input's gradient. Its first operand has the same rows.
    """
    found: Tensor | None = node.meta["val"][0] if is_tuple(node) else node.meta["val"]
    return value(node.all_input_nodes[0]) if found is None else found


def shape(node: Node) -> tuple[Size, ...]:
    return tuple(value(node).shape)


def tensor_inputs(node: Node) -> list[Node]:
    return [operand for operand in node.all_input_nodes if is_tensor(operand)]


def op_name(node: Node) -> str:
    """The name of a built-in op without its overload, such as "sum"; else the whole target."""
    target = node.target
    if isinstance(target, OpOverload) and target.namespace in ("aten", "prims"):
        return str(target.overloadpacket.__name__)
    return "getitem" if getattr(target, "__name__", "") == "getitem" else f"<{target}>"


def arguments(node: Node) -> dict[str, Any]:
    """An op's arguments by name, in order, with the defaults filled in."""
    assert isinstance(node.target, OpOverload)
    return {
        formal.name: node.args[index]
        if index < len(node.args)
        else node.kwargs.get(formal.name, formal.default_value)
        for index, formal in enumerate(node.target._schema.arguments)
    }


def with_arguments(node: Node, **changes: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The node's args and kwargs, with the named ones changed."""
    positional = list(arguments(node))[: len(node.args)]
    args = tuple(changes.pop(name, old) for name, old in zip(positional, node.args, strict=True))
    return args, {**node.kwargs, **changes}


def is_random(node: Node) -> bool:
    seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    if is_attention(node):
        return bool(arguments(node)["dropout_p"])
    return seeded or op_name(node).startswith("inductor_rand")


def has_effect(node: Node) -> bool:
    """Whether the node must stay even if nothing reads it."""
    return node.is_impure(impure_random=False) or is_random(node)


def is_fixed(node: Node) -> bool:
    """Whether the node must run exactly once, and where it stands."""
    tagged = roles.side(node).startswith("must_be") or roles.SNAPSHOT_KEY in node.meta
    return tagged or has_effect(node)


def is_attention(node: Node) -> bool:
    """One of PyTorch's fused attention kernels, forward or backward."""
    return op_name(node).removesuffix("_backward") in ATTENTIONS


def is_layer(node: Node) -> bool:
    name = op_name(node)
    return name in PRODUCTS or "convolution" in name or "attention" in name


def has_weights(node: Node) -> bool:
    return is_layer(node) or op_name(node) == "embedding"


def is_zero(item: Any) -> bool:
    """Whether an argument is the number 0, or a tensor of zeros."""
    if not isinstance(item, Node):
        return bool(item == 0)
    name = op_name(item)
    if name in ("full", "scalar_tensor"):
        return is_zero(item.args[-1])
    copies = roles.is_view(item) or name in ("clone", "_to_copy", "convert_element_type")
    return name in ("zeros", "zeros_like", "new_zeros") or (copies and is_zero(item.args[0]))


def forward_results(graph: Graph, forward_outputs: int) -> list[Node]:
    outputs = tree_leaves(graph.output_node().args)
    return [node for node in outputs[:forward_outputs] if isinstance(node, Node)]


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """The nodes, and all that they need."""
    return roles.reachable(nodes, lambda node: node.all_input_nodes)


def descendants(nodes: Iterable[Node]) -> set[Node]:
    """The nodes, and all that needs them."""
    return roles.reachable(nodes, lambda node: node.users)


def source_through(node: Node, names: Collection[str]) -> Node:
    """The node before a chain of the ops that have these names."""
    return source_through(node.all_input_nodes[0], names) if op_name(node) in names else node


def hint(size: Size | torch.SymInt) -> int:
    """The size in the call that is being compiled; its upper bound if it depends on the data."""
    if not isinstance(size, torch.SymInt):
        return size
    return int(Sizing().number(size) if size.node.hint is None else size.node.hint)


def memory_order(tensor: Tensor) -> list[int]:
    """Its dimensions, from the slowest in memory to the fastest. Broadcast ones come first."""
    return sorted(range(tensor.dim()), key=lambda dim: -(hint(tensor.stride()[dim]) or math.inf))


def count(sizes: Iterable[Size]) -> int:
    return math.prod(map(hint, sizes))


def formula(size: Size | torch.SymInt) -> Any:
    """A form of a size in which equal sizes compare equal."""
    return sympy.expand(size.node.expr) if isinstance(size, torch.SymInt) else size


def same(left: Size, right: Size) -> bool:
    """Whether two sizes are equal in every call."""
    return hint(left) == hint(right) and bool(formula(left) == formula(right))
