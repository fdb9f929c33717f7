"""The planner: give each call of a step one of its region's candidate plans, under one limit.

What a call holds adds to the memory of every later one, so the choice is a knapsack with a limit on
each prefix. That model only proposes: `simulate` has the last word.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from acsolve.core.budget import Limit
from acsolve.core.solution import Status
from acsolve.core.step import StepGraph
from acsolve.planning import one_graph
from acsolve.planning.footprint import Footprint, Share
from acsolve.planning.plan import Plan
from acsolve.planning.solving import Solve
from acsolve.planning.step_plan import StepPlan
from acsolve.planning.variants import Variant, Variants
from acsolve.solvers import flow

WORTH_COMPILING = 0.005  # the part of the step's cost that one more plan must save

_HELD_PARTS = (0.0, 0.12, 0.3, 0.55, 0.8)  # of what a region would hold with no recomputation
_ROOM_PARTS = (1.0, 0.5, 0.2, 0.05)  # of the room at its tightest call, if it needs more than that
_MOST_STATES = 200  # that the knapsack keeps for each call
_ATTEMPTS = 6  # each for a little less, before the step stays at its lowest plans
_TAILORINGS = 3  # of a plan for a region that is called once


@dataclass(frozen=True)
class Candidates:
    """The plans that one region may run under."""

    variants: Variants
    ready: tuple[Plan, ...] = ()  # that can run now
    lowest: Plan | None = None  # if it is known
    is_open: bool = True  # whether more plans can be made
    is_repeatable: bool = False  # whether the whole region may run again, whatever is pinned in it
    unplanned: Plan | None = None  # how it runs with no limit, if that is not a plain `Variant`

    @classmethod
    def only(cls, plan: Plan, unplanned: Plan | None = None) -> "Candidates":
        return cls(plan.variants, (plan,), plan, is_open=False, unplanned=unplanned)

    def plain(self) -> Plan:
        """The plan that recomputes least."""
        if not self.is_open:
            return min(self.ready, key=lambda plan: plan.cost)
        return self.known(Plan.plain(self.variants, self.variants.plainest))

    def known(self, plan: Plan) -> Plan:
        """The ready plan that is the same as this one, if there is any."""
        return next((x for x in self.ready if plan.found and x.key == plan.key), plan)


def cap_of(step: StepGraph, graphs: Sequence[Candidates], limit: Limit) -> int | None:
    """The bytes left to the step. A fraction is of its peak with no recomputation or chunking."""
    if limit.kind == "budget" or limit.fraction is None:
        return limit.size and limit.size - step.resident.total
    plain = tuple(graph.unplanned or Plan.plain(graph.variants, Variant()) for graph in graphs)
    peak = StepPlan(step, plain, limit, None).unrolled.peak
    return step.overhead.on(limit.between(0, peak) or 0)


def assign(
    step: StepGraph,
    graphs: Sequence[Candidates],
    limit: Limit,
    cap: int | None,
    solve: Solve,
    spare: int = 0,
) -> StepPlan:
    """The cheapest plans found that leave `spare` bytes of `cap`, or else the lowest.

    If a solver finds nothing at all, the result has its nearest miss.
    """
    if limit.kind == "budget":
        return StepPlan(step, _sharing_budget(step, graphs, limit, solve), limit, cap)
    aim = None if cap is None else cap - spare
    if len(step.calls) == 1 and not step.shared:
        return StepPlan(step, (_alone(step, graphs[0], aim, solve),), limit, cap)
    planned = StepPlan(step, tuple(graph.plain() for graph in graphs), limit, cap)
    if aim is not None and planned.used() <= aim:
        return planned
    floor = lowest(step, graphs, limit, cap, solve, aim)
    if not floor.found or (aim is not None and floor.used() > aim):
        return floor
    aim = floor.used() if aim is None else aim
    runs = Counter(call.graph for call in step.calls)
    offers = [
        _proposals(floor, index, aim, solve) if graph.is_open and runs[index] > 1 else []
        for index, graph in enumerate(graphs)
    ]
    planned = _cheapest(floor, graphs, offers, aim)
    once = [
        i
        for i, call in enumerate(step.calls)
        if runs[call.graph] == 1 and graphs[call.graph].is_open
    ]
    return _tailored(planned, {i: graphs[step.calls[i].graph] for i in once}, aim, solve)


def lowest(
    step: StepGraph,
    graphs: Sequence[Candidates],
    limit: Limit,
    cap: int | None,
    solve: Solve,
    aim: int | None = None,
) -> StepPlan:
    """Each region under its lowest plan, and run again whole if that is needed to reach `aim`."""
    alone = len(step.calls) == 1 and not step.shared
    plans = tuple(
        graph.lowest
        or graph.known(
            one_graph.lowest(graph.variants, solve)
            if alone
            else one_graph.holding_least(graph.variants, limit, solve)
        )
        for graph in graphs
    )
    planned = StepPlan(step, plans, limit, cap)
    if alone or not planned.found or (aim is not None and planned.used() <= aim):
        return planned
    pairs = zip(graphs, plans, strict=True)
    again = tuple(
        p.run_again if g.is_repeatable and p.run_again.footprint.held < p.footprint.held else p
        for g, p in pairs
    )
    return min(planned, replace(planned, plans=again), key=StepPlan.used)


def _alone(step: StepGraph, graph: Candidates, aim: int | None, solve: Solve) -> Plan:
    """A graph that is all of its step gets a schedule for just that many bytes."""
    room = None if aim is None else step.overhead.within(aim)
    if not graph.is_open:
        fitting = (
            x
            for x in graph.ready
            if room is not None and max(x.footprint) <= room - step.uncompiled
        )
        return min(
            fitting, key=lambda x: x.cost, default=min(graph.ready, key=lambda x: max(x.footprint))
        )
    if room is not None and room - step.uncompiled >= max(1, step.resident.after - step.uncompiled):
        plan = one_graph.within_share(graph.variants, Share.all_of(room - step.uncompiled), solve)
        if plan.found:
            return plan
        # The lowest plan's code is then counted, so that a refusal names a peak that can be met.
        low = one_graph.lowest(graph.variants, solve)
        is_proved = plan.solution.status is Status.INFEASIBLE
        return replace(low, is_beyond_limit=is_proved) if low.found else plan
    return one_graph.lowest(graph.variants, solve)


def _sharing_budget(
    step: StepGraph, graphs: Sequence[Candidates], limit: Limit, solve: Solve
) -> tuple[Plan, ...]:
    """A size is shared so that every graph is at the same fraction of its own range."""
    plans = [graph.plain() for graph in graphs]
    planned = [index for index, graph in enumerate(graphs) if graph.is_open]
    if limit.size is None or len(step.calls) == 1:
        for index in planned:
            plans[index] = one_graph.within_budget(graphs[index].variants, limit, solve)
        return tuple(plans)
    cuts = {index: flow.frontier(plans[index].graph) for index in planned}
    ranges = [(plan.solution.saved_bytes or 0,) * 2 for plan in plans]
    for index, cut in cuts.items():
        ranges[index] = cut.fewest.saved_bytes, cut.free.saved_bytes
    low, high = (sum(ranges[call.graph][end] for call in step.calls) for end in (0, 1))
    spare = max(0, limit.size - low - step.uncompiled)
    for index, cut in cuts.items():
        least, most = ranges[index]
        own = Limit("budget", least + (most - least) * spare // max(high - low, 1))
        plan = one_graph.within_budget(graphs[index].variants, own, solve)
        plans[index] = replace(plan, least_cost=plan.graph.base_cost + cut.bound(limit.size))
    return tuple(plans)


# Regions that are called many times


class _Option(NamedTuple):
    """A plan, with its footprint above that of its region's lowest."""

    plan: Plan
    cost: float
    above: Footprint


class _Room(NamedTuple):
    """The bytes left in one call's two halves."""

    graph: int
    forward: int
    backward: int


def _rooms(planned: StepPlan, aim: int) -> list[_Room]:
    unrolled, room = planned.unrolled, planned.step.overhead.within(aim)
    halves = zip(planned.step.calls, unrolled.forward, unrolled.backward, strict=True)
    return [
        _Room(call.graph, room - unrolled.peak_in(forward), room - unrolled.peak_in(backward))
        for call, forward, backward in halves
    ]


def _proposals(floor: StepPlan, graph: int, aim: int, solve: Solve) -> list[Plan]:
    """Plans for one region, from its lowest to no recomputation, that some call might afford."""
    variants = floor.plans[graph].variants
    low, high = floor.plans[graph].footprint, Plan.plain(variants, variants.plainest).footprint
    rooms = [min(room[1:]) for room in _rooms(floor, aim) if room.graph == graph]
    wanted = max(high.forward - low.forward, high.backward - low.backward)

    def share(held: float, peak: float) -> Share:
        limits = low.forward + peak, low.held + held, low.backward + peak
        return Share(*(int(limit) for limit in limits))

    holding = (part * max(0, high.held - low.held) for part in _HELD_PARTS)
    shares = [share(held, min(wanted, max(rooms))) for held in holding if held <= max(rooms)]
    squeezed = [part * min(rooms) for part in _ROOM_PARTS if part * min(rooms) < wanted]
    shares += (share(peak / len(rooms), peak) for peak in squeezed)
    found = (one_graph.within_share(variants, limits, solve) for limits in dict.fromkeys(shares))
    return [plan for plan in found if plan.found]


def _cheapest(
    floor: StepPlan, graphs: Sequence[Candidates], offers: Sequence[Sequence[Plan]], aim: int
) -> StepPlan:
    """The cheapest choice found within `aim`, with those `offers` that are worth compiling."""
    options, unbuilt = [], set[int]()
    for low, graph, offered in zip(floor.plans, graphs, offers, strict=True):
        known = {x.key for x in graph.ready}
        new = {x.key: x for x in (graph.plain(), *offered) if x.key not in known}
        unbuilt.update(map(id, new.values()))
        plans = (low, *graph.ready, *new.values())
        above = (Footprint(*map(int.__sub__, x.footprint, low.footprint)) for x in plans)
        options.append([_Option(x, x.cost, more) for x, more in zip(plans, above, strict=True)])
    base = sum(plan.graph.base_cost for plan in floor.by_call)
    rooms, less = _rooms(floor, aim), 0
    for attempt in range(_ATTEMPTS):
        tighter = [_Room(graph, there - less, back - less) for graph, there, back in rooms]
        chosen = _with_few_plans(tighter, options, unbuilt, WORTH_COMPILING * base)
        planned = floor.with_plans([option.plan for option in chosen])
        if (excess := planned.used() - aim) <= 0:
            return planned
        less += excess * 2**attempt
    return floor


def _with_few_plans(
    rooms: list[_Room], options: list[list[_Option]], unbuilt: set[int], price: float
) -> list[_Option]:
    """Drop the least used of the `unbuilt` plans, while doing without costs less than `price`."""
    chosen, needed = _knapsack(rooms, options), set[int]()
    for _ in unbuilt:
        uses = Counter(id(option.plan) for option in chosen)
        if not (optional := sorted(uses.keys() & unbuilt - needed, key=uses.__getitem__)):
            break
        dropped = {optional[0]} | (unbuilt - uses.keys())
        fewer = [[x for x in own if x is own[0] or id(x.plan) not in dropped] for own in options]
        other = _knapsack(rooms, fewer)
        if sum(o.cost for o in other) <= sum(o.cost for o in chosen) + price:
            chosen, options = other, fewer
        else:
            needed.add(optional[0])
    return chosen


def _knapsack(rooms: list[_Room], options: list[list[_Option]]) -> list[_Option]:
    """Dynamic programming over the bytes held so far, keeping only undominated choices."""
    states: list[tuple[int, float, tuple[_Option, ...]]] = [(0, 0.0, ())]
    for graph, forward, backward in rooms:
        grown = [
            (held + option.above.held, cost + option.cost, (*chosen, option))
            for held, cost, chosen in states
            for option in options[graph]
            if held + option.above.forward <= max(0, forward)
            and held + option.above.backward <= max(0, backward)
        ]
        states = []
        for state in sorted(grown, key=lambda state: state[:2]):
            if not states or state[1] < states[-1][1]:
                states.append(state)
        if not states:
            return [options[room.graph][0] for room in rooms]
        states = [*states[: -1 : len(states) // _MOST_STATES + 1], states[-1]]
    return list(states[-1][2])


# Regions that are called once


def _tailored(planned: StepPlan, calls: dict[int, Candidates], aim: int, solve: Solve) -> StepPlan:
    """Let each of these calls in turn grow into its part of what is left, the costliest last."""
    highest, plans = {i: graph.plain() for i, graph in calls.items()}, planned.by_call
    wants = {
        i: Footprint(
            *(max(0, a - b) for a, b in zip(high.footprint, plans[i].footprint, strict=True))
        )
        for i, high in highest.items()
    }
    waiting = sorted(calls, key=lambda i: highest[i].cost)
    while waiting:
        index = waiting.pop(0)
        earlier = sum(wants[other].held for other in waiting if other < index)
        others = sum(max(wants[other]) for other in waiting)
        parts = _part(wants[index].held, others), _part(max(wants[index]), earlier)
        share = _share(planned, index, aim, *parts)
        for _ in range(_TAILORINGS if plans[index].cost > highest[index].cost else 0):
            plan = calls[index].known(one_graph.within_share(calls[index].variants, share, solve))
            if not plan.found or plan.cost > plans[index].cost:
                break
            proposal = planned.with_plans([*plans[:index], plan, *plans[index + 1 :]])
            if (excess := proposal.used() - aim) <= 0:
                planned, plans = proposal, proposal.by_call
                break
            share = Share(*(size - excess for size in map(min, share, plan.footprint)))
    for index in calls:  # a solver's bound and proof were for a share, and not for the limit
        plan = plans[index]
        proved = (
            replace(plan.solution, status=Status.FEASIBLE)
            if plan.solution.extra_cost
            else plan.solution
        )
        plans[index] = replace(
            plan, solution=proved, least_cost=one_graph.least_cost(plan, Share.all_of(aim))
        )
    return planned.with_plans(plans)


def _share(planned: StepPlan, call: int, aim: int, held_part: float, peak_part: float) -> Share:
    """A call's footprint, and these parts of the slack that each of its figures has."""
    unrolled, own = planned.unrolled, planned.by_call[call].footprint
    forward, backward = unrolled.forward[call], unrolled.backward[call]

    def slack(ops: range, part: float) -> int:
        return max(0, int(part * (planned.step.overhead.within(aim) - unrolled.peak_in(ops))))

    return Share(
        own.forward + slack(forward, peak_part),
        own.held + slack(range(forward.stop, backward.start), held_part),
        own.backward + slack(backward, peak_part),
    )


def _part(own: int, others: int) -> float:
    return own / (own + others) if others else 1.0
