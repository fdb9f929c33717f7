"""Take the logits out of the results of a graph that also returns their loss.

The graph returns the head's input in their place, and the caller gets a deferred tensor.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from acsolve.pytorch import compat
from acsolve.pytorch.fx.nodes import ancestors
from acsolve.pytorch.regions.deferred import WIDENING, deferred_linear

Code = Callable[..., Any]

_PRODUCTS = ("linear", "matmul")
# What models do to logits between the head and the loss. None draws numbers or changes an operand.
_PURE = frozenset(
    ("float", "to", "type_as", "contiguous", "view", "reshape", "flatten", "transpose", "permute")
) | {"getitem", "mul", "div", "truediv", "add", "tanh"}


def deferring_logits(
    module: fx.GraphModule, defers: Callable[[int], bool]
) -> Callable[[Code], Code]:
    """Change one of Dynamo's graphs, and give a decorator that restores its results at run time.

    `defers` says whether logits of that many elements are worth it.
    """
    graph, output = module.graph, module.graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    losses = ancestors([x for x in results if _is_tensor(x) and _value(x).dim() == 0])
    found = {
        place: _head_of(x) for place, x in enumerate(results) if _is_tensor(x) and defers(_size(x))
    }
    heads = {place: head for place, head in found.items() if head and not losses.isdisjoint(head)}
    if not heads:
        return lambda code: code
    programs = {place: _program(module, head, results[place]) for place, head in heads.items()}
    arguments = graph.find_nodes(op="placeholder")
    needed = (x for _, operands in programs.values() for x in operands if x not in arguments)
    staying = [x for place, x in enumerate(results) if place not in heads]
    returned = [*staying, *(x for x in dict.fromkeys(needed) if x not in staying)]
    output.args = (tuple(returned),)
    module.recompile()

    def restoring(code: Code) -> Code:
        def run(*given: Any) -> list[Any]:
            values = list(code(*given))
            known = dict(zip((*arguments, *returned), (*given, *values), strict=True))
            del values[len(staying) :]
            for place, (program, operands) in programs.items():
                values.insert(place, program(*(known[x] for x in operands)))
            return values

        return run

    return restoring


def _head_of(node: fx.Node) -> set[fx.Node] | None:
    """The ops from a widening product to `node`, if all can be run again later."""
    name, operands = _name_of(node), list(filter(_is_tensor, node.all_input_nodes))
    changed = (compat.version_of(_value(x)) for x in (node, *operands) if x.op != "placeholder")
    if node.op not in ("call_function", "call_method") or not operands or any(changed):
        return None
    if name in _PRODUCTS:
        is_layer = len(operands) > 1 and _value(operands[1]).dim() == 2 and not node.kwargs
        return {node} if is_layer and _size(node) >= WIDENING * _size(operands[0]) else None
    large = [x for x in operands if WIDENING * _size(x) > _size(node)]
    parts = [_head_of(x) for x in large] if name in _PURE else []
    return {node}.union(*filter(None, parts)) if parts and all(parts) else None


def _program(
    module: fx.GraphModule, head: set[fx.Node], result: fx.Node
) -> tuple[Code, list[fx.Node]]:
    """The head as a function, and the nodes that it takes."""
    nodes = [x for x in module.graph.nodes if x in head or compat.changes_mode(x)]
    read = dict.fromkeys(x for node in nodes for x in node.all_input_nodes)
    operands, graph = [x for x in read if x not in nodes], fx.Graph()
    copies = {x: graph.placeholder(x.name) for x in operands}
    for node in nodes:
        op, target = node.op, node.target
        if _name_of(node) in _PRODUCTS:
            op, target = "call_function", _linear if _name_of(node) == "linear" else _matmul
        copies[node] = graph.create_node(
            op, target, *fx.map_arg((node.args, dict(node.kwargs)), copies.__getitem__)
        )
    graph.output(copies[result])
    return fx.GraphModule({}, graph).forward, operands


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return deferred_linear(x, weight, bias)


def _matmul(x: Tensor, weight: Tensor) -> Tensor:
    return deferred_linear(x, weight.t())


def _name_of(node: fx.Node) -> str:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return name.strip("_") if name.startswith("__") else name


def _value(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _is_tensor(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(_value(node), Tensor)


def _size(node: fx.Node) -> int:
    count = _value(node).numel()
    return count if isinstance(count, int) else compat.hint(count) or 0
