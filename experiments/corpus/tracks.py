"""From a captured step to the graph that a track poses."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from acsolve import Buffer, Graph, Link, Op

# Round figures for PCIe 5.0 x16 and for NVLink among eight H100s, in bytes a nanosecond.
HOST = Link(capacity=200 * 2**30, bandwidth=50, latency=10_000)
RANKS, NVLINK, COLLECTIVE_LATENCY = 8, 360, 20_000
GATHERED = "all_gather"


class Posed(NamedTuple):
    source: str
    track: str


def accumulating(graph: Graph) -> Graph:
    """Each gradient is added to a `.grad` that lies with the weights, and is then freed."""
    gradients = {b for op in graph.ops[graph.boundary + 1 :] for b in op.writes}
    buffers = (replace(x, kept=x.kept and b not in gradients) for b, x in enumerate(graph.buffers))
    return replace(graph, buffers=tuple(buffers))


def in_fixed_order(graph: Graph) -> Graph:
    """Every op first runs after the one before it, as under eager autograd."""
    ops = [replace(op, after=(index,)) for index, op in enumerate(graph.ops[1:])]
    return replace(graph, ops=(graph.ops[0], *ops))


def sharded(graph: Graph) -> Graph:
    """One rank under ZeRO-3. A gathered weight takes memory, and may be gathered again.

    The buffers of `graph` keep their indices. Collectives do not overlap compute.
    """
    ops, buffers, moved, gathered = [], list(graph.buffers), {}, set()

    def cost(buffer: int) -> int:
        return COLLECTIVE_LATENCY + graph.buffers[buffer].size * (RANKS - 1) // (RANKS * NVLINK)

    for index, op in enumerate(graph.ops):
        for b in op.reads:
            if (weight := buffers[b]).kind == "parameter" and b not in gathered:
                gathered.add(b)
                buffers[b] = replace(weight, kind="activation")
                buffers.append(Buffer(f"{weight.name}_shard", weight.size // RANKS, "parameter"))
                gather = Op(f"gather_{weight.name}", (len(buffers) - 1,), (b,), cost(b))
                ops.append(replace(gather, target=GATHERED, module=op.module))
        moved[index] = len(ops)
        ops.append(replace(op, after=tuple(moved[earlier] for earlier in op.after)))
        for b in op.writes if index > graph.boundary else ():
            if buffers[b].kept:
                reduce = Op(f"reduce_{buffers[b].name}", (b,), (), cost(b), pinned="a collective")
                ops.append(replace(reduce, target="reduce_scatter", module=op.module))
    return replace(graph, ops=tuple(ops), buffers=tuple(buffers), boundary=moved[graph.boundary])


TRANSFORMS: dict[str, Callable[[Graph], Graph]] = {
    "fixed_order": in_fixed_order,
    "offload": lambda graph: replace(graph, link=HOST),
    "sharded": sharded,
}
_WHOLE = "vgg16 llama_layer unet resnet18 convnext distilbert vit_b llama3_8b"
GRAPHS = {name: Posed(name, "recompute") for name in _WHOLE.split()} | {
    "llama_layer_fixed": Posed("llama_layer", "fixed_order"),
    "unet_fixed": Posed("unet", "fixed_order"),
    "resnet18_offload": Posed("resnet18", "offload"),
    "llama_stage_offload": Posed("llama_stage", "offload"),
    "llama_lora": Posed("llama_lora", "lora"),
    "llama70_stage_sharded": Posed("llama70_stage", "sharded"),
}


def pose(name: str, step: Graph) -> Graph:
    transform = TRANSFORMS.get(GRAPHS[name].track, lambda graph: graph)
    return replace(accumulating(transform(step)), name=name, budget_range=None)
