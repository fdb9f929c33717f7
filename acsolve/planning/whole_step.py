"""Plan all of a step's graphs under one limit, and correct a plan whose code takes too much.

How the cap is shared is a heuristic. Each plan that it proposes is kept only if `simulate` finds
that the whole step still fits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from acsolve.core import allocator
from acsolve.core.budget import Limit
from acsolve.core.solution import Status
from acsolve.core.step import StepGraph, Unrolled
from acsolve.planning import one_graph
from acsolve.planning.footprint import Footprint, Share
from acsolve.planning.plan import Plan
from acsolve.planning.reserving import Layout, Reserved
from acsolve.planning.solving import Solve
from acsolve.planning.variants import Variant, Variants
from acsolve.solvers import flow

_PROPOSALS = 3  # for one graph's share, before the graph stays at its lowest plan
_USUAL_SMALL_POOL = 8 * allocator.PAGE  # beyond what small tensors hold at the peak
_CORRECTIONS = 4  # of one graph's plan, before its code is generated for the lowest one


@dataclass(frozen=True)
class StepPlan:
    """A plan for each graph of a step, in the order in which the calls number them."""

    step: StepGraph
    plans: tuple[Plan, ...]
    limit: Limit

    @cached_property
    def cap(self) -> int | None:
        """The bytes left to the step. There is no cap for peak="min" or a fractional budget."""
        return cap_of(self.step, [plan.variants for plan in self.plans], self.limit)

    @property
    def found(self) -> bool:
        return all(plan.found for plan in self.plans)

    def unroll(self) -> Unrolled:
        return self.step.unroll([plan.run for plan in self.plans])

    @cached_property
    def reserved(self) -> Reserved | None:
        """What the step takes from a CUDA card. None on other devices, and under a budget."""
        counted = [p.variants.workspaces for p in self.plans if p.variants.workspaces is not None]
        if not counted:
            return None
        inside_ops = max(plan.variants.small_pool(plan.variant) for plan in self.plans)
        return Reserved.of(self.unroll(), max(counted), inside_ops)

    @cached_property
    def layout(self) -> Layout | None:
        """The same, with the arena that the step is given under its cap."""
        binds = any(
            plan.solution.extra_cost or plan.chunks > 1 or plan.variant.is_split
            for plan in self.plans
        )
        return self.reserved.within(self.cap, binds) if self.reserved else None

    @property
    def overhead(self) -> int:
        """The bytes that the step needs beyond its tensors' peak."""
        return self.reserved.total - self.reserved.tensors if self.reserved else 0

    def used(self) -> int:
        """The figure that the limit is on: the step's peak, or the bytes that its calls save."""
        if self.limit.kind == "peak":
            peak = self.reserved.total if self.reserved else self.unroll().peak
            return max(peak, self.step.resident.after)
        return sum(self.plans[call.graph].solution.saved_bytes or 0 for call in self.step.calls)

    def excess(self) -> int:
        """The bytes by which the step is over its limit; 0 if it fits."""
        return 0 if (cap := self.cap) is None else max(0, self.used() - cap)

    def merged(self, keys: Sequence[object]) -> "StepPlan":
        """The step with graphs of equal keys taken as one, under the first one's plan."""
        first = {key: keys.index(key) for key in keys}
        number = {key: index for index, key in enumerate(first)}
        calls = tuple(replace(call, graph=number[keys[call.graph]]) for call in self.step.calls)
        plans = tuple(self.plans[index] for index in first.values())
        return StepPlan(replace(self.step, calls=calls), plans, self.limit)

    def with_plan(self, index: int, plan: Plan) -> "StepPlan":
        return replace(self, plans=(*self.plans[:index], plan, *self.plans[index + 1 :]))


def plan_step(
    step: StepGraph,
    graphs: Sequence[Variants],
    limit: Limit,
    solve: Solve,
    known: Sequence[Plan] = (),
) -> StepPlan:
    """The cheapest plans found that fit together. With none, the lowest or the nearest misses.

    `known` has plans that some of the graphs already run under. A provisional one is taken as its
    graph's lowest. Any other may serve another path through the step, so its graph does not grow.
    """
    cap = cap_of(step, graphs, limit)
    if limit.kind == "budget":
        plans = _sharing_budget(step, graphs, limit, solve)
    elif len(step.calls) > 1 or step.shared:
        return _sharing_peak(step, graphs, limit, solve, known)
    elif cap is None or cap < max(1, step.resident.after):
        plans = (one_graph.lowest(graphs[0], solve),)
    elif graphs[0].workspaces is not None:
        return _with_overhead(step, graphs[0], limit, cap, solve)
    else:
        plans = (one_graph.within_share(graphs[0], Share.all_of(cap - step.uncompiled), solve),)
    return StepPlan(step, plans, limit)


def corrected(planned: StepPlan, index: int, excess: int, attempt: int, solve: Solve) -> Plan:
    """A plan for less memory, since the code of graph `index` put the step `excess` bytes over.

    It asks for less at each `attempt`. The last resort is the lowest plan, which has no share.
    """
    plan = planned.plans[index]
    assert plan.share is not None
    asked = Footprint.of(plan.predicted.graph, plan.predicted.schedule)
    over = [max(0, took - limit) for took, limit in zip(plan.footprint, plan.share, strict=True)]
    figures = zip(plan.share, asked, over if any(over) else [excess] * len(over), strict=True)
    share = Share(*(min(limit, need) - n * attempt if n else limit for limit, need, n in figures))
    if attempt <= _CORRECTIONS:
        tighter = one_graph.within_share(plan.variants, share, solve)
        if tighter.found:
            return replace(tighter, share=plan.share, least_cost=plan.least_cost)
    if len(planned.step.calls) > 1:
        last_resort = one_graph.holding_least(plan.variants, planned.limit, solve)
    else:
        last_resort = one_graph.lowest(plan.variants, solve)
    return replace(last_resort, least_cost=plan.least_cost)


def cap_of(step: StepGraph, graphs: Sequence[Variants], limit: Limit) -> int | None:
    """The bytes left to the step. A fraction is of its peak with no recomputation or chunking."""
    if limit.kind == "budget" or limit.fraction is None:
        return limit.size and limit.size - step.resident.total
    plain = StepPlan(step, tuple(Plan.plain(graph, Variant()) for graph in graphs), limit)
    return (limit.between(0, plain.unroll().peak) or 0) + plain.overhead


def _with_overhead(
    step: StepGraph, graph: Variants, limit: Limit, cap: int, solve: Solve
) -> StepPlan:
    """Plan a step's only graph for less than the cap, by what the allocator adds to its tensors."""
    plain = StepPlan(step, (Plan.plain(graph, graph.plainest),), limit)
    whole = Share.all_of(cap - step.uncompiled - (graph.workspaces or 0))
    aim = cap - plain.overhead
    if plain.used() > cap:
        # Part of the overhead shrinks with the tensors.
        aim += int(allocator.SLACK * max(0, plain.unroll().peak - aim))
        aim = max(aim, int(whole.forward / (1 + allocator.SLACK)) - _USUAL_SMALL_POOL)
    for _ in range(_PROPOSALS):
        plan = one_graph.within_share(graph, Share.all_of(aim - step.uncompiled), solve)
        if not plan.found:
            break
        if plan.solution.extra_cost:  # what was proved, was for a smaller cap
            plan = replace(plan, solution=replace(plan.solution, status=Status.FEASIBLE))
        plan = replace(plan, least_cost=one_graph.least_cost(plan, whole))
        if (planned := StepPlan(step, (plan,), limit)).used() <= cap:
            return planned
        aim = cap - planned.overhead - allocator.PAGE
    return StepPlan(step, (one_graph.lowest(graph, solve),), limit)


def _sharing_budget(
    step: StepGraph, graphs: Sequence[Variants], limit: Limit, solve: Solve
) -> tuple[Plan, ...]:
    """A size is shared so that every graph is at the same fraction of its own range."""
    if limit.size is None or len(step.calls) == 1:
        return tuple(one_graph.within_budget(graph, limit, solve) for graph in graphs)
    cuts = [flow.frontier(graph.graph(graph.plainest)) for graph in graphs]
    ranges = [(cut.fewest.saved_bytes, cut.free.saved_bytes) for cut in cuts]
    low, high = (sum(ranges[call.graph][end] for call in step.calls) for end in (0, 1))
    spare = max(0, limit.size - low - step.uncompiled - sum(x.size for x in step.shared))
    plans = []
    for graph, cut, (least, most) in zip(graphs, cuts, ranges, strict=True):
        own = Limit("budget", least + (most - least) * spare // max(high - low, 1))
        plan = one_graph.within_budget(graph, own, solve)
        plans.append(replace(plan, least_cost=plan.graph.base_cost + cut.bound(limit.size)))
    return tuple(plans)


def _sharing_peak(
    step: StepGraph, graphs: Sequence[Variants], limit: Limit, solve: Solve, known: Sequence[Plan]
) -> StepPlan:
    """Start from the lowest plans, and let each graph in turn grow into its part of the slack."""
    running = {plan.variants: plan for plan in known}
    settled = {graph: plan for graph, plan in running.items() if not plan.provisional}
    highest = tuple(settled.get(graph) or Plan.plain(graph, graph.plainest) for graph in graphs)
    planned, cap = StepPlan(step, highest, limit), cap_of(step, graphs, limit)
    if cap is None or planned.used() > cap:
        floors = (
            replace(running[graph], provisional=False)
            if graph in running.keys() - settled.keys()
            else one_graph.holding_least(graph, limit, solve)
            for graph in graphs
        )
        planned = StepPlan(step, tuple(floors), limit)
        if not planned.found or planned.excess():
            return planned
    cap = planned.used() if cap is None else cap

    runs = [[call.graph for call in step.calls].count(index) for index in range(len(graphs))]
    needs = zip(highest, planned.plans, runs, strict=True)
    wants = [_wanted(high.footprint, low.footprint, times) for high, low, times in needs]
    # The costliest graph goes last, and takes whatever the others leave.
    waiting = sorted(range(len(graphs)), key=lambda index: highest[index].cost)
    while waiting:
        index = waiting.pop(0)
        earlier = sum(wants[other].held for other in waiting if other < index)
        others = sum(max(wants[other]) for other in waiting)
        parts = _part(wants[index].held, others), _part(max(wants[index]), earlier)
        share = _share(planned, index, cap, *parts)
        if graphs[index] in settled:
            share = Share(*map(min, share, highest[index].footprint))
        planned = _grown(planned, index, share, cap, solve)

    plans = (
        replace(
            plan,
            share=None if limit.lowest else _share(planned, index, cap, 1, 1),
            least_cost=one_graph.least_cost(plan, Share.all_of(cap)),
        )
        for index, plan in enumerate(planned.plans)
    )
    return replace(planned, plans=tuple(plans))


def _grown(planned: StepPlan, index: int, share: Share, cap: int, solve: Solve) -> StepPlan:
    """With the cheapest plan for graph `index` in `share`, or in less if that is too much."""
    present = planned.plans[index]
    for _ in range(_PROPOSALS):
        plan = one_graph.within_share(present.variants, share, solve)
        if not plan.found or plan.cost > present.cost:
            break
        proposal = planned.with_plan(index, plan)
        if (excess := proposal.used() - cap) <= 0:
            return proposal
        share = Share(*(size - excess for size in map(min, share, plan.footprint)))
    return planned


def _share(planned: StepPlan, index: int, cap: int, held_part: float, peak_part: float) -> Share:
    """Graph `index`'s footprint, and these parts of the slack that each of its figures has."""
    unrolled, own = planned.unroll(), planned.plans[index].footprint
    calls = [i for i, call in enumerate(planned.step.calls) if call.graph == index]
    forward, backward = ([half[i] for i in calls] for half in (unrolled.forward, unrolled.backward))

    def slack(ops: range) -> int:
        return cap - planned.overhead - unrolled.peak_in(ops)

    # What a graph holds is alive until its backward, once for each of its runs so far.
    held = min(
        int(held_part * slack(range(there.stop, back.start))) // min(earlier + 2, len(calls))
        for earlier, (there, back) in enumerate(zip(forward, backward, strict=True))
    )
    forward_slack, backward_slack = (
        max(
            0, min(int(peak_part * slack(ops)) - earlier * held for earlier, ops in enumerate(half))
        )
        for half in (forward, backward)
    )
    return Share(own.forward + forward_slack, own.held + held, own.backward + backward_slack)


def _wanted(high: Footprint, low: Footprint, runs: int) -> Footprint:
    """The bytes that would take a graph from its present plan to no recomputation."""
    forward, held, backward = (max(0, a - b) for a, b in zip(high, low, strict=True))
    return Footprint(forward, held * runs, backward)


def _part(own: int, others: int) -> float:
    return own / (own + others) if others else 1.0
