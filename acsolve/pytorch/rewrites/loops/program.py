"""A loop's body, written as text.

The text is an argument of the loop's op, so it is part of every cache key, and a graph that comes
from a cache runs in a process that never saw the rewrite.
"""

import json
import math
import operator
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import lru_cache, reduce
from itertools import islice
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from acsolve.pytorch.compat import OpOverload
from acsolve.pytorch.rewrites.editor import Unrecordable
from acsolve.pytorch.rewrites.loops.rows import Combine

VERSION = 3


@dataclass(frozen=True)
class LoopResult:
    """One result of a loop. The body gives a chunk's share; for a product, its two factors."""

    combine: Combine
    dtype: torch.dtype
    device: torch.device
    rank: int  # the op's `shapes` argument holds the sizes


@dataclass(frozen=True)
class LoopProgram:
    """`body(*split, *whole, *sizes)` gives the shares of all `results`, in a flat tuple.

    A body that was planned also takes its number of rows and then the results, to which it adds.
    """

    body: Graph
    results: tuple[LoopResult, ...]
    tangent: int | None = None  # the input that is 1, in a body that computes gradients from it
    planned_peak: int | None = None  # in bytes, if the body's order is a plan's
    planned_rows: int = 0  # the most in a chunk, for that plan

    @property
    def planned(self) -> bool:
        return self.planned_peak is not None

    def by_result(self, shares: Iterable[Any]) -> list[list[Any]]:
        remaining = iter(shares)
        return [list(islice(remaining, 1 + (r.combine == "product"))) for r in self.results]

    def module(self) -> GraphModule:
        graph = Graph()
        graph.output(graph.graph_copy(self.body, {}))
        return GraphModule({}, graph)


def neutral(combine: Combine, dtype: torch.dtype) -> float:
    """The number that changes no result when it is combined with it."""
    if combine in ("sum", "product"):
        return 0
    if dtype == torch.bool:
        return combine == "min"
    if dtype.is_floating_point:
        return math.inf if combine == "min" else -math.inf
    return torch.iinfo(dtype).max if combine == "min" else torch.iinfo(dtype).min


def write(program: LoopProgram) -> str:
    numbers = {node: number for number, node in enumerate(program.body.nodes)}

    def encode(item: object) -> object:
        if isinstance(item, Node):
            return {"node": numbers[item]}
        if isinstance(item, OpOverload):
            return {"op": str(item)}
        if isinstance(item, torch.device):
            return {"device": str(item)}
        if isinstance(item, torch.dtype | torch.layout | torch.memory_format):
            return {"torch": str(item).removeprefix("torch.")}
        for module in (operator, torch):  # arithmetic on sizes, and `getitem`
            if getattr(module, name := getattr(item, "__name__", ""), None) is item:
                return {module.__name__: name}
        raise Unrecordable(f"a loop's body cannot hold {item!r}")

    nodes = [(n.op, n.target, n.args, list(n.kwargs.items())) for n in program.body.nodes]
    results = [list(asdict(result).values()) for result in program.results]
    fields = [VERSION, nodes, results, program.tangent, program.planned_peak, program.planned_rows]
    return json.dumps(fields, default=encode, separators=(",", ":"))


@lru_cache(maxsize=256)
def read(text: str) -> LoopProgram:
    def decode(entry: dict[str, Any]) -> object:
        ((kind, name),) = entry.items()
        match kind:
            case "node":
                return _Number(name)
            case "op":
                return reduce(getattr, name.split("."), torch.ops)
            case "device":
                return torch.device(name)
        return getattr(torch if kind == "torch" else operator, name)

    version, nodes, results, *rest = json.loads(text, object_hook=decode)
    if version != VERSION:
        raise ValueError(f"a chunked loop has format {version}, not {VERSION}: compile it again")
    graph = Graph()
    made: list[Node] = []
    for op, target, args, kwargs in nodes:
        args, kwargs = torch.fx.node.map_aggregate(
            (args, dict(kwargs)), lambda item: made[item] if isinstance(item, _Number) else item
        )
        made.append(graph.create_node(op, target, tuple(args), kwargs))
    return LoopProgram(graph, tuple(LoopResult(*result) for result in results), *rest)


class _Number(int):
    """Stands for an earlier node."""
