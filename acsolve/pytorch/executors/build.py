"""Compile one of Dynamo's graphs: trace its backward, have it planned, and generate its code."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, Literal

import torch
from torch import fx

from acsolve.core.graph import Buffer, Graph, Op
from acsolve.core.schedule import plain_schedule
from acsolve.core.step import Ports
from acsolve.planning.options import Options
from acsolve.planning.plan import Plan
from acsolve.planning.variants import Variant, Variants
from acsolve.pytorch import compat, progress, tracing
from acsolve.pytorch.capture.dynamo import Code, Origin
from acsolve.pytorch.capture.joint import Joint
from acsolve.pytorch.costs.pricing import Pricing
from acsolve.pytorch.executors.compat import overwritten_inputs
from acsolve.pytorch.executors.emit import emit
from acsolve.pytorch.executors.gradients.delivery import Claim, delivering
from acsolve.pytorch.executors.gradients.ops import FUNCTIONS
from acsolve.pytorch.executors.inductor.compat import names_in, without_patterns
from acsolve.pytorch.executors.inductor.compiler import Halves, Inductor
from acsolve.pytorch.executors.inductor.dry_run import dry_run, with_loops_counted
from acsolve.pytorch.executors.inductor.tuning import tune_when_there_is_room
from acsolve.pytorch.extraction.extract import work_of
from acsolve.pytorch.extraction.sinks import Sink, with_sinks
from acsolve.pytorch.fx import roles
from acsolve.pytorch.fx.shapes import Shapes
from acsolve.pytorch.offload.link import far_memory
from acsolve.pytorch.offload.ops import send, through
from acsolve.pytorch.rewrites.loops.pricing import loop_calls


@dataclass(frozen=True, eq=False)
class CompiledGraph:
    """One graph of a step, ready to run. It has no plan if the limit does not concern it."""

    code: Code
    plan: Plan | None = None
    joint: Joint | None = None  # None if it cannot be planned, and so saves what eager saves
    # Where the tensors at its plan's ports are among its arguments and its results; -1 if not.
    places: tuple[int, ...] = ()
    result_places: tuple[int, ...] = ()
    card: torch.device | None = None  # its CUDA device, if it has exactly one
    # By place, the bytes of each gradient that its plan has no room to keep.
    freed: Mapping[int, int] = field(default_factory=dict)
    halves: Sequence[Any] = ()  # Inductor's code, which `dry_run` can count at other sizes
    overwrites: tuple[int, ...] = ()  # the places of the arguments that it changes in place

    @cached_property
    def read_again(self) -> set[int]:
        """The places of the arguments that its recomputed ops read, and that it leaves alone."""
        if self.plan is None or not self.plan.variants.trains:
            return set()
        graph, ports = self.plan.variants.lower(self.plan.variant)
        schedule = self.plan.solution.require()
        late = schedule[schedule.index(graph.boundary) :]
        read = {b for op in late if op not in graph.backward_only for b in graph.ops[op].reads}
        pairs = zip(self.places, ports.inputs, strict=False)
        return {place for place, b in pairs if place >= 0 and b in read} - set(self.overwrites)


class Retraced(BaseException):
    """AOTAutograd has traced another graph than the one that a plan was made for."""


@dataclass(frozen=True)
class Builder:
    """How a step's graphs are compiled.

    With the `goal` "count", Inductor's code is generated and counted, but the FX graphs run in its
    place, as they can on fake tensors. With "trace", no code is generated at all.
    """

    options: Options
    settings: dict[str, Any] = field(default_factory=dict)  # Inductor's
    goal: Literal["run", "count", "trace"] = "run"
    claim: Claim = lambda size, cause: None  # called by a backward that needs more than its plan
    guarded: bool = True  # whether Dynamo is to compile again for sizes beyond those of a plan

    def build(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        origin: Origin,
        choose: Callable[[Joint], Plan],
        known: Joint | None = None,
    ) -> CompiledGraph:
        """Compile `module` under the plan that `choose` gives for its joint graph.

        If that graph is `known` from an earlier build, it must be the same again.
        """
        return _Build(self, origin, choose, known).run(module, inputs)


class _Build:
    """The callbacks of one run of AOTAutograd, which has no way to return what they learn."""

    def __init__(
        self, builder: Builder, origin: Origin, choose: Callable[[Joint], Plan], known: Joint | None
    ) -> None:
        self.builder, self.options, self.origin = builder, builder.options, origin
        self.choose, self.known, self.overwrites = choose, known, tuple[int, ...]()
        self.has_peak = self.options.limit.kind == "peak"
        self.fused = self.options.backend == "inductor"
        counted = self.has_peak and builder.goal != "trace"
        # Inductor knows nothing of a loop's scratch, and would hold other buffers through it.
        steered = counted or self.options.chunk not in ("auto", False, 1)
        self.inductor = Inductor(self.partition, builder.settings, steered, counted)
        self.graph = CompiledGraph(lambda: None)  # gains its plan, and at last its code
        self.sinks: list[Sink] = []
        self.cards: set[torch.device | None] = set()  # the only one of each half

    def run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> CompiledGraph:
        with compat.always_partitioning(compile_backward_now=self.has_peak):
            if self.fused:
                code = self.inductor.trace(module, inputs, self.compile_half)
            else:
                with compat.keeping_unused_draws():
                    code = compat.aot_autograd(
                        fw_compiler=self.compile_half,
                        bw_compiler=lambda *half: self.compile_half(*half, is_backward=True),
                        inference_compiler=lambda *half: self.compile_half(
                            *half, is_inference=True
                        ),
                        partition_fn=self.partition,
                        keep_inference_input_mutations=True,
                    )(module, inputs)
        plan, halves = self._counted(), self.inductor.halves
        # PyTorch keeps this object, through its callbacks, for as long as it keeps the code.
        self.choose, self.known = lambda _: plan, None  # type: ignore[assignment,return-value]
        found = {"card": self._card, "halves": halves, "overwrites": self.overwrites}
        return replace(self.graph, code=code, plan=plan, **found)  # type: ignore[arg-type]

    def partition(
        self, module: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **_: Any
    ) -> Halves:
        """Split a joint graph into forward and backward, as its plan says."""
        try:
            if inputs:
                return self._planned(module, num_fwd_outputs, self.origin)
            # A nested region comes with no inputs. It saves everything, and the step's plan treats
            # each of its calls as one op.
            region = self._joint(module, num_fwd_outputs, Origin()).extraction()
            return emit(region, plain_schedule(region.graph))
        except roles.Unplannable as cause:
            halves: Halves = compat.default_partition(
                module, inputs, num_fwd_outputs=num_fwd_outputs
            )
            if inputs:
                self._unplanned(cause, *halves)
            return halves

    def compile_half(self, half: fx.GraphModule, examples: Any, **keywords: Any) -> Code:
        """Turn forward or backward into something that runs."""
        compat.keep_saved_tensors_intact()
        self.overwrites = self.overwrites or overwritten_inputs()
        if keywords.get("is_inference") and self.has_peak:
            half = self._planned_inference(half)
        code = self._compiled(half, examples, keywords)
        if keywords.get("is_backward") and self.sinks:
            return delivering(code, self.sinks, self.options.consumed, self.builder.claim)
        offload, sends = (
            self.options.offload,
            half.graph.find_nodes(op="call_function", target=send),
        )
        if offload and sends and self.builder.goal == "run":
            return through(far_memory(offload, sends[0].meta["val"].device), code)
        return code

    def _compiled(self, half: fx.GraphModule, examples: Any, keywords: dict[str, Any]) -> Code:
        card = roles.only_card(half.graph) if self.builder.goal == "run" else None
        self.cards.add(card)
        if not self.fused or self.builder.goal == "trace":
            return _on_card(_interpreted(half, examples), card)
        limit = self._fusion_limit(keywords.get("is_backward", False))
        if self.builder.goal == "run":
            code = self._generate(half, examples, limit, keywords)
            if card:
                code.current_callable = _on_card(code.current_callable, card)
                if self.has_peak:
                    tune_when_there_is_room(names_in(code))
            return code  # type: ignore[no-any-return]
        untouched = compat.make_graph_module(half, copy.deepcopy(half.graph))
        self._generate(half, examples, limit, keywords)
        return _interpreted(untouched, examples)

    def _generate(
        self, half: fx.GraphModule, examples: Any, limit: int | None, keywords: dict[str, Any]
    ) -> Any:
        direction = "backward" if keywords.get("is_backward") else "forward"
        progress.say(f"generating the {direction} kernels of {self.origin.name}")
        # A pattern could merge a product into a later op, and so read a weight after its update.
        updates = self.options.consumed and keywords.get("is_backward")
        with without_patterns() if updates else nullcontext():
            return self.inductor.generate(half, examples, limit, **keywords)

    @property
    def _card(self) -> torch.device | None:
        cards = self.cards - {None}
        return cards.pop() if len(cards) == 1 else None

    def _joint(self, module: fx.GraphModule, results: int, origin: Origin) -> Joint:
        cap = self.options.limit.size if self.has_peak else None
        return Joint.of(module, results, origin, self.options.cost, self.fused, cap)

    def _planned(self, module: fx.GraphModule, results: int, origin: Origin) -> Halves:
        joint = self._joint(module, results, origin)
        if joint.fingerprint != (joint := self.known or joint).fingerprint:
            raise Retraced
        progress.say(f"planning {origin.name}, of {len(module.graph.nodes)} nodes")
        plan = self.choose(joint)
        if self.options.limit.size is not None and self.builder.guarded:
            joint.shapes.guard(plan.sizes)
        if origin.trains and self.builder.goal == "run":
            tracing.log_plan(plan.graph, plan.solution)
        found = joint.extraction(plan.variant, plan.sizes)
        weights = origin.parameters if self.has_peak else ()
        found, self.sinks = with_sinks(found, weights, plan.variants.freed, self.options.consumed)
        freed = {sink.place: sink.freed for sink in self.sinks if sink.freed}
        self.graph = CompiledGraph(
            self.graph.code, plan, joint, found.places, found.result_places, freed=freed
        )
        return emit(found, plan.solution.require(), self.sinks, self.fused, plan.solution.transfers)

    def _planned_inference(self, module: fx.GraphModule) -> fx.GraphModule:
        """A graph with no backward, such as one under `no_grad`, has a peak to plan too."""
        for node in module.graph.nodes:
            # PyTorch takes a change in place with gradients off for one that backward makes.
            node.meta.pop("partitioner_tag", None)
        try:
            results = len(roles.outputs(module))
            forward, _ = self._planned(module, results, replace(self.origin, trains=False))
        except roles.Unplannable as cause:
            self._unplanned(cause, module)
            return module
        output = forward.graph.output_node()
        output.meta = module.graph.output_node().meta | output.meta
        return forward

    def _unplanned(self, cause: Exception, *halves: fx.GraphModule) -> None:
        """Such a graph saves what eager saves, and counts against the limit as one op each way."""
        if self.options.limit.size is not None:
            (shapes := Shapes(halves[0].graph)).guard(shapes.traced)
        pricing = Pricing.of("flops", {}, probing=True)
        (forward, held), *others = (work_of(half, pricing) for half in halves)
        ops = [Op("forward", (), (0,), scratch=forward.scratch), Op("boundary")]
        ops += (Op("backward", (0,), (1,), scratch=work.scratch) for work, _ in others)
        buffers = [Buffer("saved", held), *(Buffer("gradients", n, kept=True) for _, n in others)]
        pinned = tuple(replace(op, pinned="its graph cannot be planned") for op in ops)
        graph = Graph(pinned, tuple(buffers), 1, self.origin.name)
        note = f"{self.origin.name} cannot be planned, so it recomputes nothing: {cause}"
        variants = Variants(lambda _: (graph, Ports()), trains=bool(others), warnings=(note,))
        self.graph = CompiledGraph(self.graph.code, Plan.plain(variants, Variant(), "none"))

    def _fusion_limit(self, backward: bool) -> int | None:
        """For the buffers that Inductor counts: all but the tangents and the caller's results."""
        joint, plan = self.graph.joint, self.graph.plan
        if joint is None or plan is None or plan.share is None or plan.sizes != joint.shapes.traced:
            return None
        if not backward:
            return plan.share.forward
        graph = plan.graph
        caller = graph.ops[graph.boundary or 0]
        results = [buffer for buffer in caller.reads if graph.buffers[buffer].kept]
        return plan.share.backward - sum(graph.buffers[b].size for b in (*results, *caller.writes))

    def _counted(self) -> Plan | None:
        """The plan, with what Inductor's code for it really takes."""
        plan, joint, halves = self.graph.plan, self.graph.joint, self.inductor.halves
        if plan is None or joint is None or not self.fused or self.builder.goal == "trace":
            return plan
        with compat.unset_fake_temporarily():
            if halves:
                run = dry_run(plan, joint, halves)
            elif plan.chunks > 1:  # under a budget, where only the loops are compiled by now
                looped = joint.extraction(plan.variant, plan.sizes).joint.graph
                pricing = Pricing.of("flops", plan.sizes, probing=False)
                calls = loop_calls(looped, plan.chunks, pricing)
                run = with_loops_counted(plan, {loop.name: call for loop, call in calls.items()})
            else:
                return plan
        return replace(plan, compiled=run)


def _on_card(code: Code, card: torch.device | None) -> Code:
    """`code` with `card` current, since that is the card whose generator PyTorch replays."""

    @wraps(code)
    def run(arguments: list[Any]) -> Any:
        with torch.cuda.device(card):
            return code(arguments)

    return code if card is None else run


def _interpreted(half: fx.GraphModule, examples: list[Any]) -> Code:
    """FX lets go of a value after its last reader, so each unread input is given one."""
    graph = half.graph
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for node in graph.find_nodes(op="placeholder"):
            if not node.users:
                graph.call_function(id, (node,))
    for node in graph.nodes:
        node.target = FUNCTIONS.get(node.target, node.target)
    return compat.boxed_nop(half, examples)
