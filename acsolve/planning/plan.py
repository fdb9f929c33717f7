"""The plan for one graph."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from acsolve.core.graph import Graph
from acsolve.core.schedule import Schedule, plain_schedule
from acsolve.core.simulate import simulate
from acsolve.core.solution import Solution, Status
from acsolve.core.step import Run, spelled_out
from acsolve.planning.footprint import Footprint, Share
from acsolve.planning.variants import Variant, Variants


@dataclass(frozen=True)
class Plan:
    """A variant of a graph and its solution, which has no schedule if none was found."""

    variants: Variants
    variant: Variant
    solution: Solution
    share: Share | None = None  # what it was made to fit; None if it is as low as can be
    least_cost: float = 0.0  # of any plan of any variant, within the user's limit
    is_run_again: bool = False  # it holds only its inputs, and backward first runs all of forward
    is_beyond_limit: bool = False  # it stands in, since a solver proved that no plan fits
    compiled: Run | None = None  # what a compiler's code for it does with memory
    declined: tuple[str, ...] = ()  # the splits that were looked for and not found, and why

    @classmethod
    def plain(cls, variants: Variants, variant: Variant, solver: str = "") -> "Plan":
        """The plan that recomputes nothing."""
        graph = variants.graph(variant)
        solution = Solution(Status.FEASIBLE, solver, "peak", None)
        return cls(variants, variant, rescored(solution, graph, plain_schedule(graph)))

    @property
    def graph(self) -> Graph:
        return self.variants.graph(self.variant)

    @property
    def found(self) -> bool:
        return self.solution.schedule is not None

    @cached_property
    def predicted(self) -> Run:
        graph, ports = self.variants.lower(self.variant)
        return spelled_out(Run(graph, self.solution.require(), ports), self.solution.transfers)

    @property
    def run(self) -> Run:
        """The best account of its memory: the compiled code's, or else the prediction."""
        return self.compiled or self.predicted

    @cached_property
    def footprint(self) -> Footprint:
        return Footprint.of(self.run.graph, self.run.schedule)

    @cached_property
    def key(self) -> Hashable:
        """Equal for the plans of one graph that have the same code, at whatever sizes."""
        return self.variant, self.solution.schedule, self.variants.freed

    @cached_property
    def forward_cost(self) -> int:
        schedule, graph = self.solution.require(), self.graph
        return sum(graph.ops[op].cost for op in schedule[: schedule.index(graph.boundary)])

    @cached_property
    def run_again(self) -> "Plan":
        """The same code, with nothing saved: ordinary checkpointing, even of pinned ops."""
        if self.is_run_again:
            return self
        graph, schedule, ports = self.run
        ops = (
            x if i == graph.boundary or x.updates else replace(x, pinned="")
            for i, x in enumerate(graph.ops)
        )
        graph, turn = replace(graph, ops=tuple(ops)), schedule.index(graph.boundary)
        twice = Run(graph, (*schedule[: turn + 1], *schedule[:turn], *schedule[turn + 1 :]), ports)
        extra = (self.cost + self.forward_cost) / (self.graph.base_cost or 1) - 1
        solution = replace(self.solution, status=Status.FEASIBLE, saved_bytes=0, extra_cost=extra)
        return replace(self, solution=solution, compiled=twice, is_run_again=True)

    @property
    def cost(self) -> float:
        return self.graph.base_cost * (1 + (self.solution.extra_cost or 0))

    @property
    def chunks(self) -> int:
        """Of the loss, in each micro-batch if there are any."""
        return (self.variant.body or self.variant).chunks

    @property
    def body(self) -> "Plan | None":
        """The plan of one micro-batch, if the graph runs as several."""
        if self.variant.body is None or self.variants.splits is None:
            return None
        variants = self.variants.splits.body(self.variant.batches)
        assert variants is not None
        plain = Plan.plain(variants, self.variant.body, self.solution.solver)
        return plain.changed(self.variant.body_schedule)

    @property
    def splits(self) -> tuple[str, ...]:
        """A sentence for each rewrite besides the loss's."""
        variant, splits, body = self.variant, self.variants.splits, self.body
        if splits is None:
            return ()
        found = []
        if self.variants.form.unmasked:
            found.append("Attention is causal, so it runs with no mask of length x length.")
        regions = splits.tiles(variant.whole_blocks).regions if variant.tiles else ()
        for region, count in zip(regions, variant.tiles, strict=True):
            found.append(f"{region.label} runs in {count} tiles.")
        if body:
            (region,) = splits.batches().regions
            found += (f"{region.label} runs as {variant.batches} micro-batches.", *body.splits)
        return tuple(found)

    @property
    def sizes(self) -> Mapping[str, int]:
        """With dynamic shapes, the largest that the plan is for."""
        return self.variants.sizes

    @property
    def notes(self) -> tuple[str, ...]:
        """What `explain` adds about this graph, beside the warnings."""
        variants, budget = self.variants, self.variants.regional_budget
        own = f"the code's own region_activation_memory_budget, {budget}, holds"
        chunked = variants.chunked if self.variant.chunks > 1 else ()
        declined = dict.fromkeys((*variants.declined, *self.declined))
        return (*([] if budget is None else [own]), *declined, *chunked, *self.splits)

    @property
    def warnings(self) -> tuple[str, ...]:
        """Notes that the user must not miss."""
        reason = self.solution.reason if self.found else ""
        return (
            *self.variants.warnings,
            *([f"{reason}; nothing is recomputed in it"] * bool(reason)),
        )

    def changed(
        self,
        schedule: Schedule | None = None,
        variant: Variant | None = None,
        variants: Variants | None = None,
    ) -> "Plan":
        """The plan with another schedule, variant or sizes, scored again."""
        variants, variant = variants or self.variants, variant or self.variant
        graph, schedule = variants.graph(variant), schedule or self.solution.require()
        solution = rescored(self.solution, graph, schedule)
        return replace(self, variants=variants, variant=variant, solution=solution, compiled=None)


def rescored(solution: Solution, graph: Graph, schedule: Schedule) -> Solution:
    """`solution` with the figures of `schedule` on `graph`. A new schedule has no proof."""
    transfers, link = solution.transfers if schedule == solution.schedule else (), graph.link
    if link and sum(link.room_for(graph.buffers[t.buffer].size) for t in transfers) > link.capacity:
        transfers = ()  # at larger sizes than they were chosen for
    seen = simulate(graph, schedule, transfers)
    proof_holds = solution.schedule is not None and (
        solution.schedule == schedule or seen.extra_cost == 0
    )
    return replace(
        solution,
        status=solution.status if proof_holds else Status.FEASIBLE,
        schedule=schedule,
        transfers=transfers,
        peak_bytes=seen.peak_bytes,
        saved_bytes=seen.saved_bytes,
        extra_cost=seen.extra_cost,
        lower_bound=min(solution.lower_bound, seen.extra_cost),
        peak_op=graph.ops[schedule[seen.peak_step]].name,
        lowest_bytes=None,
    )
