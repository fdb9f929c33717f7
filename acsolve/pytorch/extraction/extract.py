"""From a live FX graph to acsolve's: describe its nodes, price its ops, and lower it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import starmap

import torch
from torch import fx

from acsolve.core.graph import Graph
from acsolve.core.schedule import Schedule
from acsolve.core.simulate import simulate
from acsolve.lowering import fusion, pins
from acsolve.lowering.facts import LOOP, Facts, Node, Work
from acsolve.lowering.lower import CostFormula, Lowering
from acsolve.lowering.structure import Structure
from acsolve.pytorch import compat
from acsolve.pytorch.costs import higher_order, models, probe, smaller
from acsolve.pytorch.costs.kernel import Kernel, flops
from acsolve.pytorch.costs.pricing import Pricing
from acsolve.pytorch.extraction.describe import describe
from acsolve.pytorch.fx import batch_norm, roles
from acsolve.pytorch.fx.values import tensors_of


@dataclass(frozen=True, eq=False)
class Extraction:
    """A joint graph as a `Graph`, with what it takes to turn a schedule back into code."""

    joint: fx.GraphModule
    forward_outputs: int
    graph: Graph
    nodes: tuple[fx.Node | None, ...]  # for each op; None for those that run no kernel
    inlined: frozenset[fx.Node]  # not ops: a compiler computes them inside their reader
    # The buffer of each primal, forward output and primal's gradient; None if it is no tensor.
    inputs: tuple[int | None, ...]
    results: tuple[int | None, ...]
    gradients: tuple[int | None, ...]
    # Where each primal and forward output is among those of Dynamo's graph; -1 if unknown.
    places: tuple[int, ...]
    result_places: tuple[int, ...]
    facts: Mapping[fx.Node, Node] = field(repr=False)
    lowering: Lowering = field(repr=False)  # its indices hold only while nothing `overwrites`
    counts: Mapping[fx.Node, int] = field(default_factory=dict)  # each loop's number of chunks
    overwrites: Mapping[fx.Node, int] = field(default_factory=dict)  # see `rewrites.in_place`
    # For each loop over micro-batches: its body, that body's plan, and the most rows in a round.
    bodies: Mapping[fx.Node, tuple["Extraction", Schedule, int]] = field(default_factory=dict)

    @property
    def scratch(self) -> dict[fx.Node, int]:
        """Of each node that runs a kernel, even if it is only a part of an op."""
        work = self.lowering.work
        own = {node: work[fact].scratch for node, fact in self.facts.items() if fact in work}
        return own | {loop: self.graph.ops[self.nodes.index(loop)].scratch for loop in self.counts}

    def with_loops(
        self, counts: Mapping[fx.Node, int], loops: Mapping[fx.Node, Work]
    ) -> "Extraction":
        """The same ops and buffers, where each loop runs that many chunks and does that work."""
        ops = list(self.graph.ops)
        for node, work in loops.items():
            index, cost = self.nodes.index(node), self.lowering.cost(self.facts[node], work)
            ops[index] = replace(ops[index], cost=cost, scratch=work.scratch, flops=work.flops)
        graph = replace(self.graph, ops=tuple(ops))
        return replace(self, graph=graph, counts=counts)

    def with_body(
        self, loop: fx.Node, body: "Extraction", schedule: Schedule, rows: int
    ) -> "Extraction":
        """The same, where each round of a loop runs `schedule`, on top of the work it has."""
        ops, index = list(self.graph.ops), self.nodes.index(loop)
        # A loop with a condition seldom runs, so it needs room but is taken to cost nothing.
        rounds = 0 if compat.argument(loop, "only_if") else self.counts[loop]
        executed = [body.graph.ops[op] for op in schedule]
        ops[index] = replace(
            ops[index],
            cost=ops[index].cost + rounds * sum(op.cost for op in executed),
            flops=rounds * sum(op.flops for op in executed),
            scratch=simulate(body.graph, schedule).peak_bytes,
        )
        graph = replace(self.graph, ops=tuple(ops))
        bodies = {**self.bodies, loop: (body, schedule, rows)}
        return replace(self, graph=graph, bodies=bodies)


def extract(
    joint: fx.GraphModule,
    forward_outputs: int,
    name: str,
    parameters: Collection[str],
    pricing: Pricing,
    fused: bool,
) -> Extraction:
    """Lower a joint graph, whose `parameters` are names of placeholders. Loops are not priced."""
    forward = roles.forward_nodes(joint, forward_outputs)
    nodes = describe(joint.graph, pricing.sizing, forward, parameters, fused)
    returned = [nodes[n] if isinstance(n, fx.Node) else None for n in roles.outputs(joint)]
    primals = [n for n in joint.graph.find_nodes(op="placeholder") if nodes[n].role != "tangent"]
    # A token, which orders side effects, is an input with no place among the gradients.
    given = (nodes[n] for n in primals if not compat.is_token(n.meta.get("desc")))
    gradients = dict(zip(given, returned[forward_outputs:], strict=False))
    statistics = [nodes[part] for node in nodes for part in batch_norm.new_statistics(node)]
    results = returned[:forward_outputs]
    facts = Facts(list(nodes.values()), results, gradients, statistics, compat.HOLDS_TANGENTS)
    structure = Structure(facts, fusion.inlined(facts) if fused else ())
    _check_mutations(nodes, structure)
    cost_name, model = models.resolve(pricing.cost, main_device(joint))
    lowering = _lowered(nodes, structure, pricing, model.nanoseconds, fused)

    node_at = {lowering.op_of[fact]: n for n, fact in nodes.items() if fact in structure.reads}
    return Extraction(
        joint,
        forward_outputs,
        replace(lowering.graph, name=name, cost_model=cost_name),
        nodes=tuple(map(node_at.get, range(len(lowering.graph.ops)))),
        inlined=frozenset(node for node, fact in nodes.items() if fact in structure.inlined),
        inputs=tuple(lowering.buffer_holding(nodes[node]) for node in primals),
        results=tuple(map(lowering.buffer_holding, facts.results)),
        gradients=tuple(lowering.buffer_holding(gradients.get(nodes[node])) for node in primals),
        places=tuple(compat.place_of(node.meta.get("desc")) for node in primals),
        result_places=tuple(map(compat.place_of, roles.descriptions(joint)[:forward_outputs])),
        facts=nodes,
        lowering=lowering,
    )


def plain_graph(module: fx.GraphModule, probing: bool = True) -> Graph:
    """Lower a graph that has no backward. What it returns is `kept`, and its costs are FLOPs."""
    return _plain(module, Pricing.of("flops", {}, probing)).graph


def work_of(body: fx.GraphModule, pricing: Pricing, fused: bool = False) -> tuple[Work, int]:
    """The work of a graph that runs once, in its own order, and the bytes that it returns."""
    lowering = _plain(body, replace(pricing, cost="flops"), fused)
    graph = lowering.graph
    parts = list(starmap(lowering.as_part, lowering.work.items()))
    returned = sum(buffer.size for buffer in graph.buffers if buffer.kept)
    scratch = simulate(graph, range(len(graph.ops))).peak_bytes - returned
    return Work.of_parts(parts, scratch), returned


def main_device(module: fx.GraphModule) -> torch.device:
    devices = (value.device for node in module.graph.nodes for value in tensors_of(node))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _plain(module: fx.GraphModule, pricing: Pricing, fused: bool = False) -> Lowering:
    nodes = describe(module.graph, pricing.sizing, fused=fused)
    results = [nodes[node] for node in module.graph.output_node().all_input_nodes]
    facts = Facts(list(nodes.values()), results)
    structure = Structure(facts, fusion.inlined(facts) if fused else ())
    return _lowered(nodes, structure, pricing, None, fused)


def _lowered(
    nodes: Mapping[fx.Node, Node],
    structure: Structure,
    pricing: Pricing,
    formula: CostFormula | None,
    fused: bool,
) -> Lowering:
    work: dict[Node, Work] = {}
    kernels: dict[Node, Kernel] = {}
    for node, op in nodes.items():
        if op not in structure.reads:
            continue
        if op.traits.generated or op.traits.target == LOOP:  # neither can be run alone
            work[op] = Work(bytes_moved=structure.bytes_moved(op))
            continue
        call = Kernel.of(node.target, node.args, node.kwargs, node.meta.get("val"), pricing.sizing)
        if bodies := [work_of(body, pricing) for body in roles.bodies(node)]:
            work[op] = higher_order.work(node, call, bodies, fused)
        else:
            kernels[op] = call
    distinct = list(dict.fromkeys(kernels.values()))
    scratch = pricing.scratch(distinct)
    floors = {nodes[node]: size for node, size in smaller.scratch(nodes, pricing).items()}
    for op, kernel in kernels.items():
        most = max(scratch.get(kernel, 0), floors.get(op, 0))
        work[op] = Work(flops(kernel), structure.bytes_moved(op), most)
    measured = probe.nanoseconds(distinct, pricing.cap) if pricing.cost == "measured" else {}
    timings = {op: measured[kernel] for op, kernel in kernels.items() if kernel in measured}
    return Lowering(structure, work, formula, timings)


def _check_mutations(nodes: Mapping[fx.Node, Node], structure: Structure) -> None:
    """A plan can only let an op change one of the graph's inputs."""
    for node, op in nodes.items():
        if op.traits.pin != pins.MUTATION:
            continue
        if not node.args or not isinstance(node.args[0], fx.Node):
            raise roles.Unplannable(f"{node.target} changes a list of tensors in place")
        if any(s.value and s.owner.role == "op" for s in structure.behind[op.inputs[0]].storages):
            raise roles.Unplannable(f"{node.target} changes an intermediate tensor in place")
