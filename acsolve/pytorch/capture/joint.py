"""One traced training graph, and the acsolve graphs that it gives in each variant and size."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeVar

from torch import fx

from acsolve.core.graph import Graph
from acsolve.lowering.facts import Work
from acsolve.planning.variants import Variant
from acsolve.pytorch import compat
from acsolve.pytorch.capture.dynamo import Origin
from acsolve.pytorch.costs.models import Cost
from acsolve.pytorch.costs.pricing import Pricing
from acsolve.pytorch.extraction.extract import Extraction, extract
from acsolve.pytorch.fx.shapes import Shapes
from acsolve.pytorch.fx.values import Sizes, form, tensors_of
from acsolve.pytorch.rewrites import REWRITES
from acsolve.pytorch.rewrites.contract import Rewritten, Setting, attempt
from acsolve.pytorch.rewrites.in_place import running_in_place
from acsolve.pytorch.rewrites.loops.loop import loops_in, rows_in_chunk, rows_of
from acsolve.pytorch.rewrites.loops.planned import Total, adding_to, body_of
from acsolve.pytorch.rewrites.loops.pricing import loop_call, loop_work
from acsolve.pytorch.rewrites.prepare import PASSES
from acsolve.pytorch.rewrites.tiles import KIND
from acsolve.solvers import flow

T = TypeVar("T")
PLAIN = Variant()


@dataclass(frozen=True, eq=False)
class Joint:
    """A forward and backward graph after the passes, from which the planner asks for variants.

    A variant is for given `sizes`, by default the traced ones. Without `probing`, no kernel is run
    to learn its scratch memory. Each variant is made once, and making it changes no other. No
    region is looked for until a variant needs it.
    """

    module: fx.GraphModule = field(repr=False)
    forward_outputs: int
    origin: Origin
    cost: Cost
    fused: bool  # whether Inductor will compile it
    parameters: frozenset[str]  # by the name of the placeholder
    shapes: Shapes
    cap: int | None  # the step's, in bytes
    totals: tuple[Total, ...] = ()  # if it is a loop's body, what its outputs are added to
    symbols: Mapping[str, str] = field(default_factory=dict)  # and its names for the loop's sizes
    _made: dict[tuple[object, ...], Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(
        cls,
        module: fx.GraphModule,
        forward_outputs: int,
        origin: Origin,
        cost: Cost,
        fused: bool,
        cap: int | None = None,
    ) -> Self:
        """Take over a graph that AOTAutograd traced, and run the passes on it."""
        parameters = frozenset(
            node.name
            for node in module.graph.find_nodes(op="placeholder")
            if origin.parameters.get(compat.place_of(node.meta.get("desc")))
        )
        setting = Setting(forward_outputs, parameters, origin.whole, fused, origin.is_block)
        for rewrite in PASSES:
            rewrite(module, setting)
        shapes = Shapes(module.graph)
        return cls(module, forward_outputs, origin, cost, fused, parameters, shapes, cap)

    def graph(
        self, variant: Variant = PLAIN, sizes: Sizes | None = None, probing: bool = True
    ) -> Graph:
        """A variant's graph. Its ops and buffers do not depend on how many rounds a loop has."""
        return self.extraction(variant, sizes, probing).graph

    def extraction(
        self, variant: Variant = PLAIN, sizes: Sizes | None = None, probing: bool = True
    ) -> Extraction:
        """A variant's graph, with what `emit` needs to turn a schedule into code."""
        given = {**self.shapes.traced, **(sizes or {})}
        pricing = self._once(self._pricing, frozenset(given.items()), probing)
        return self._once(self._variant, variant, pricing)

    def ranged_graph(self, chunks: int = 1, sizes: Sizes | None = None) -> Graph:
        """A variant's graph, with the saved bytes that budgets 0 and 1 stand for."""
        return self._once(_with_budget_range, self.extraction(Variant(chunks), sizes))

    def body(self, batches: int) -> "Joint":
        """The step on one of that many micro-batches."""
        return self._once(self._body, batches)

    def own_sizes(self, outer: Sizes) -> Sizes:
        """For a loop's body, the sizes that those of the whole step stand for."""
        return {own: outer[name] for name, own in self.symbols.items() if name in outer}

    def rewritten(self, variant: Variant) -> tuple[fx.GraphModule, Rewritten]:
        """The module after a variant's rewrites, and what the last of them did."""
        setting = Setting(self.forward_outputs, self.parameters, self.origin.whole, self.fused)
        module, last = self.module, Rewritten()
        for rewrite in (rewrite for rewrite in REWRITES if rewrite.is_in(variant)):
            module, last = self._once(attempt, rewrite, module, setting)
        return module, last

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two traces of the same code, unless a size that is not symbolic differs."""
        lines = (
            (node.name, str(node.target), node.args, node.kwargs, *map(form, tensors_of(node)))
            for node in self.module.graph.nodes
        )
        return hashlib.sha256(repr(list(lines)).encode()).hexdigest()

    @cached_property
    def regional_budget(self) -> float | None:
        """The budget that the user's code gives this graph, in PyTorch's own way."""
        budgets = map(compat.regional_budget, self.module.graph.nodes)
        return min((budget for budget in budgets if budget is not None), default=None)

    def _once(self, make: Callable[..., T], *arguments: object) -> T:
        key = (make.__name__, *arguments)
        if key not in self._made:
            self._made[key] = make(*arguments)
        made: T = self._made[key]
        return made

    def _pricing(self, sizes: frozenset[tuple[str, int]], probing: bool) -> Pricing:
        return Pricing.of(self.cost, dict(sizes), probing, self.cap)

    def _variant(self, variant: Variant, pricing: Pricing) -> Extraction:
        found = self._once(self._extract, self.rewritten(variant)[0], pricing)
        found = self._once(running_in_place, found) if variant.in_place else found
        loops = loops_in(found.joint.graph)
        if variant.batches > 1:
            return self._with_body(found, loops, variant, pricing)
        counts = {
            loop: variant.tiles[loop.meta[KIND]] if KIND in loop.meta else variant.chunks
            for loop in loops
        }
        calls = {loop: loop_call(loop, count, pricing) for loop, count in counts.items()}
        works = {loop: self._once(loop_work, call, pricing) for loop, call in calls.items()}
        return found.with_loops(counts, works) if loops else found

    def _with_body(
        self, found: Extraction, loops: list[fx.Node], variant: Variant, pricing: Pricing
    ) -> Extraction:
        """Until its body is planned, a loop over micro-batches only clears its results."""
        totals = [pricing.sizing.layout(total) for total in tensors_of(loops[0])]
        clearing = Work(bytes_moved=sum(x.touched_bytes for x in totals), kernels=len(totals))
        rows = rows_in_chunk(loops[0], variant.batches)
        rounds = -(-pricing.sizing.number(rows_of(loops[0])) // rows)
        found = found.with_loops(dict.fromkeys(loops, rounds), dict.fromkeys(loops, clearing))
        for loop in loops if variant.body else ():
            body = self.body(variant.batches)
            inside = body.extraction(variant.body or PLAIN, body.own_sizes(pricing.sizing.sizes))
            found = found.with_body(loop, inside, variant.body_schedule, rows)
        return found

    def _extract(self, module: fx.GraphModule, pricing: Pricing) -> Extraction:
        results = self.forward_outputs
        if self.totals:
            module, results = adding_to(module, results, self.totals), 0
        return extract(module, results, self.origin.name, self.parameters, pricing, self.fused)

    def _body(self, batches: int) -> "Joint":
        loop, *_ = loops_in(self.rewritten(Variant(batches=batches))[0].graph)
        body = body_of(loop, rows_in_chunk(loop, batches))
        origin, shapes = Origin(f"{self.origin.name}, one micro-batch"), Shapes(body.module.graph)
        return replace(self, origin=origin, parameters=frozenset(), shapes=shapes, **body._asdict())


def _with_budget_range(extraction: Extraction) -> Graph:
    low = flow.frontier(extraction.graph).fewest.saved_bytes
    return replace(extraction.graph, budget_range=(low, max(low, _default_bytes(extraction))))


def _default_bytes(extraction: Extraction) -> int:
    """The bytes that PyTorch's own partitioner saves, counted by storage."""
    original = extraction.joint
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    graph.output(graph.graph_copy(original.graph, copies))
    saved = set(
        compat.default_saved_nodes(
            compat.make_graph_module(original, graph), extraction.forward_outputs
        )
    )
    nodes = (extraction.facts[node] for node, copy in copies.items() if copy in saved)
    found = (extraction.graph.buffers[b] for b in extraction.lowering.buffers_behind(nodes))
    return sum(buffer.size for buffer in found if buffer.kind == "activation")
