"""Plan one graph: whether to split it, and then its variant and its schedule.

A graph runs whole, with the wide parts of its layers or whole blocks in tiles, or as micro-batches.
Looking for a form takes time, so it is done only where that form could do much better.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import partial

from acsolve.core.budget import Limit
from acsolve.core.schedule import without_unread
from acsolve.core.simulate import simulate
from acsolve.core.solution import Status
from acsolve.lowering.facts import LOOP
from acsolve.planning import one_form
from acsolve.planning.footprint import Footprint, Share
from acsolve.planning.plan import Plan
from acsolve.planning.solving import Solve
from acsolve.planning.variants import Region, Variant, Variants
from acsolve.solvers import flow

_GAIN = 0.01  # splitting changes the rounding, so it must save this part of the cost
_WORTH_BATCHES = 0.02  # the extra cost from which micro-batches are looked for
_WORTH_TILES = {False: 0.15, True: 0.4}  # and tiles, of wide parts and then of whole blocks
_TILE_PART = 1 / 32  # of the cap, for a tile's largest value
_CROWDED = 0.75  # of a step's cap: above it, one of its graphs leaves too little to the others
_RETRIES = 4  # of a body's plan, where the loop takes more than the body's tensors

Candidate = tuple[float, Callable[[], Plan | None]]  # a bound on a cost or peak, and its search


def within_budget(variants: Variants, limit: Limit, solve: Solve) -> Plan:
    """The cheapest plan whose saved bytes are within `limit`."""
    variant = variants.plainest
    graph = variants.graph(variant)
    if limit.fraction is not None and variants.regional_budget is not None:
        limit = Limit("budget", fraction=Fraction(str(variants.regional_budget)))
    if limit.fraction:
        graph = replace(graph, budget_range=variants.budget_range(variant))
    solution = solve(graph, limit)
    return Plan(
        variants, variant, solution, least_cost=graph.base_cost * (1 + solution.lower_bound)
    )


def within_share(variants: Variants, share: Share, solve: Solve) -> Plan:
    """The cheapest plan found that fits `share`. With none, it is the nearest miss."""
    splits = variants.splits
    if splits is None or one_form.fits_plainly(variants, variants.plainest, share):
        return one_form.within_share(variants, share, solve)
    base = variants.graph(Variant()).base_cost
    plans: list[Plan] = []
    bounds, declined = [_bound(variants, share)], list[str]()

    def best() -> float:
        return min((_rank(plan) for plan in plans if plan.found), default=math.inf)

    waiting: list[Candidate] = [(bounds[0], partial(one_form.within_share, variants, share, solve))]
    if bounds[0] <= base * (1 + _WORTH_BATCHES):
        plans += filter(None, [waiting.pop()[1]()])
    if best() > base * (1 + _WORTH_BATCHES):
        batched = _batched(variants, share, solve)
        declined += splits.batches().declined
        bounds += (bound for bound, _ in batched)
        waiting += ((bound * (1 + _GAIN), search) for bound, search in batched)
    for bound, search in sorted(waiting, key=lambda candidate: candidate[0]):
        if bound < best() or best() == math.inf:
            plans += filter(None, [search()])
    for whole_blocks, worth in _WORTH_TILES.items():
        if best() <= base * (1 + worth):
            break
        declined += splits.tiles(whole_blocks).declined
        for tiled in _tiled(variants, share, whole_blocks):
            bounds.append(_bound(tiled, share))
            if bounds[-1] * (1 + _GAIN) < best():
                plans.append(_with_fewest_tiles(one_form.within_share(tiled, share, solve), share))
            if best() < math.inf:
                break
    found = [plan for plan in plans if plan.found]
    plan = min(found, key=_rank) if found else min(plans, key=_nearness)
    # Alone, the whole form has its solver's bound too.
    least = plan.least_cost if len(bounds) == 1 else min(*bounds, plan.cost)
    return _of(variants, replace(plan, least_cost=least), declined, len(bounds) > 1)


def lowest(variants: Variants, solve: Solve) -> Plan:
    """The plan with the lowest peak that can be found."""
    if (splits := variants.splits) is None:
        return one_form.lowest(variants, solve)
    forms, declined = [variants], list[str]()
    for whole_blocks in _WORTH_TILES:
        forms += _tiled(variants, Share.all_of(0), whole_blocks)
        declined += splits.tiles(whole_blocks).declined
    waiting: list[Candidate] = [
        (_floor(form), partial(one_form.lowest, form, solve)) for form in forms
    ]
    for count in (region.counts[-1] for region in splits.batches().regions):
        around = -_room(variants, Variant(batches=count), Share.all_of(0))
        waiting.append((around, partial(_lowest_batched, variants, count, solve)))
    plans: list[Plan] = []
    for floor, search in sorted(waiting, key=lambda candidate: candidate[0]):
        if floor <= min(map(_height, plans), default=math.inf):
            plans += filter(None, [search()])
    plan = min(plans, key=lambda plan: (_height(plan), plan.cost))
    if plan.found:
        share = Share.all_of(plan.solution.peak_bytes or 0)
        plan = _with_fewest_tiles(plan, share)
        plan = replace(plan, least_cost=least_cost(plan, share)) if plan.variant.is_split else plan
    return _of(variants, plan, [*splits.batches().declined, *declined], len(waiting) > 1)


def holding_least(variants: Variants, limit: Limit, solve: Solve) -> Plan:
    """The plan that leaves the most memory to the step's other graphs, whatever they are.

    It saves only what is pinned, so its backward begins by running forward again.
    """
    if limit.kind == "budget":
        return within_budget(variants, Limit.parse(budget=0), solve)
    plan = one_form.lowest(variants, solve)
    if limit.lowest or (plan.solution.peak_bytes or 0) > _CROWDED * (limit.size or math.inf):
        plan = lowest(variants, solve)
    graph, schedule = plan.graph, plan.solution.schedule
    if schedule is None:
        return plan
    turn = schedule.index(graph.boundary)
    again = tuple(op for op in schedule[:turn] if not graph.ops[op].pinned)
    return plan.changed(without_unread(graph, schedule[: turn + 1] + again + schedule[turn + 1 :]))


def below(variants: Variants, cap: int | None, solve: Solve) -> Plan:
    """A plan within a `cap` that is only a wish: if none is found, the lowest."""
    if cap is None:
        return Plan.plain(variants, variants.plainest)
    plan = within_share(variants, Share.all_of(cap), solve)
    return replace(plan if plan.found else lowest(variants, solve), share=None)


def least_cost(plan: Plan, share: Share) -> float:
    """No plan within `share` costs less, unless it is split further than `plan` is."""
    if plan.variant.is_split:
        return plan.variants.graph(Variant()).base_cost
    return one_form.least_cost(plan.variants, share)


def _of(variants: Variants, plan: Plan, declined: list[str], compared: bool) -> Plan:
    """The plan of one form as the graph's. A solver's proof does not hold across forms."""
    solution = plan.solution
    if compared and solution.status is Status.OPTIMAL:
        solution = replace(solution, status=Status.FEASIBLE)
    return replace(plan, variants=variants, solution=solution, declined=(*declined, *plan.declined))


def _bound(form: Variants, share: Share) -> float:
    return min(one_form.cost_bounds(form, share).values(), default=math.inf)


def _floor(form: Variants) -> float:
    return flow.peak_floor(form.graph(form.leanest(form.counts[-1])))[0]


def _rank(plan: Plan) -> float:
    return plan.cost * (1 + _GAIN * plan.variant.is_split)


def _height(plan: Plan) -> float:
    return (plan.solution.peak_bytes or math.inf) * (1 + _GAIN * plan.variant.is_split)


def _nearness(miss: Plan) -> float:
    return miss.solution.lowest_bytes or math.inf


# Tiles


def _tiled(whole: Variants, share: Share, whole_blocks: bool) -> list[Variants]:
    """The form with tiles that are small beside `share`, and as a last resort the smallest."""
    assert whole.splits is not None

    def enough(region: Region) -> int:
        small = (n for n in region.counts if region.bytes / n <= _TILE_PART * share.forward)
        return next(small, region.counts[-1])

    regions = whole.splits.tiles(whole_blocks).regions
    choices = (tuple(map(enough, regions)), tuple(region.counts[-1] for region in regions))
    forms = (replace(whole.form, tiles=n, whole_blocks=whole_blocks) for n in choices if n)
    # Wide parts are looked for in the graph whose loss is chunked, if that can be.
    counts = (1,) if whole_blocks else whole.counts[1:] or whole.counts
    return [replace(whole, form=form, counts=counts) for form in dict.fromkeys(forms)]


def _with_fewest_tiles(plan: Plan, share: Share) -> Plan:
    """Lower each region's count for as long as the same schedule fits."""
    if not (plan.found and plan.variant.tiles and plan.variants.splits):
        return plan
    for place, region in enumerate(plan.variants.splits.tiles(plan.variant.whole_blocks).regions):
        for count in reversed([n for n in region.counts if n < plan.variant.tiles[place]]):
            tiles = (*plan.variant.tiles[:place], count, *plan.variant.tiles[place + 1 :])
            fewer = plan.changed(variant=replace(plan.variant, tiles=tiles))
            if not share.holds(fewer.footprint):
                break
            plan = fewer
    return plan


# Micro-batches


def _batched(variants: Variants, share: Share, solve: Solve) -> list[Candidate]:
    """The fewest micro-batches that should need no recomputation, and the count before that."""
    splits = variants.splits
    assert splits is not None
    if not (regions := splits.batches().regions):
        return []
    counts = regions[0].counts
    room = _room(variants, Variant(batches=counts[0]), share)
    if room <= 0:
        return []
    graph, schedule, _ = variants.plain_run(variants.plainest)
    activations = max(Footprint.of(graph, schedule))
    enough = next((i for i, n in enumerate(counts) if activations <= n * room), len(counts) - 1)
    candidates: list[Candidate] = []
    for count in counts[max(0, enough - 1) : enough + 1]:
        outside = variants.graph(Variant(batches=count)).base_cost
        body = splits.body(count)
        bound = outside + count * _bound(body, Share.all_of(room)) if body else math.inf
        if bound < math.inf or count == counts[enough]:
            candidates.append((bound, partial(_plan_batched, variants, count, share, room, solve)))
    if enough < len(counts) - 1:  # the last resort
        candidates.append(
            (math.inf, partial(_plan_batched, variants, counts[-1], share, room, solve))
        )
    return candidates


def _room(variants: Variants, variant: Variant, share: Share) -> int:
    """The bytes of `share` that are left during its loops, beside the sums of gradients."""
    graph, schedule, _ = variants.plain_run(variant)
    memory, turn = simulate(graph, schedule).memory, schedule.index(graph.boundary)
    loops = (step for step, op in enumerate(schedule) if graph.ops[op].target == LOOP)
    return min((share.forward if n < turn else share.backward) - memory[n] for n in loops)


def _plan_batched(
    variants: Variants, count: int, share: Share, room: int, solve: Solve
) -> Plan | None:
    if variants.splits is None or (inside := variants.splits.body(count)) is None:
        return None
    for attempt in range(1, _RETRIES + 1):
        body = within_share(inside, Share.all_of(room), solve)
        if not body.found:
            missed = body.solution.lowest_bytes
            lowest = missed and missed - _room(variants, Variant(batches=count), Share.all_of(0))
            solution = replace(body.solution, lowest_bytes=lowest, limit_bytes=share.forward)
            return Plan(variants, Variant(batches=count), solution, share)
        form = _with_body(variants, count, body)
        excess = -_room(form, form.plainest, share)
        # From what the body took, not what it was given, or the same plan would come back.
        room = (body.solution.peak_bytes or 0) - excess * attempt**2
        if excess <= 0 or room <= 0:
            break
    return _seconds_of(body, one_form.within_share(form, share, solve))


def _lowest_batched(variants: Variants, count: int, solve: Solve) -> Plan | None:
    if variants.splits is None or (inside := variants.splits.body(count)) is None:
        return None
    if not (body := lowest(inside, solve)).found:
        return Plan(variants, Variant(batches=count), body.solution)
    return _seconds_of(body, one_form.lowest(_with_body(variants, count, body), solve))


def _with_body(variants: Variants, count: int, body: Plan) -> Variants:
    form = Variant(batches=count, body=body.variant, body_schedule=body.solution.require())
    return replace(variants, form=form, counts=(1,))


def _seconds_of(body: Plan, plan: Plan) -> Plan:
    solution = replace(plan.solution, seconds=plan.solution.seconds + body.solution.seconds)
    return replace(plan, solution=solution)
