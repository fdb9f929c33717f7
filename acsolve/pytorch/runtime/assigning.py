"""Plans for the calls to traced regions, which must be chosen and compiled before they run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from acsolve.planning import assignment, one_graph
from acsolve.planning.assignment import WORTH_COMPILING
from acsolve.planning.footprint import Share
from acsolve.planning.plan import Plan
from acsolve.planning.solving import Solve
from acsolve.planning.step_plan import StepPlan
from acsolve.pytorch import progress
from acsolve.pytorch.runtime.outcome import Outcome, TracedVisit

_CORRECTIONS = 4  # of plans whose code takes more than they do, before the step takes the lowest
_WORTH_REPLANNING = 0.05  # the part by which the room must have grown
# A plan is stretched to sizes this much larger, if it still fits, so that they need no new code.
_HEADROOM = (16.0, 4.0, 2.0, 1.25)


@dataclass(frozen=True, eq=False)
class Assignment:
    """A plan for each call of one traced step. It serves any like it that is no larger."""

    outcome: Outcome
    planned: StepPlan
    aim: int | None  # the bytes that it was made to fit
    volume: int  # of the step's inputs
    lowest: int  # the step's peak under the plans that it first ran with

    @cached_property
    def plans(self) -> list[Plan]:
        """Along the outcome's route."""
        pairs = zip(self.outcome.visits, self.planned.by_call, strict=True)
        return [plan for visit, plan in pairs if isinstance(visit, TracedVisit)]

    @cached_property
    def used(self) -> int:
        return self.planned.used()

    @cached_property
    def saves_memory(self) -> bool:
        """Whether it pays anything for that."""
        return any(x.solution.extra_cost or x.chunks > 1 or x.variant.is_split for x in self.plans)

    def suits(self, aim: int | None) -> bool:
        """Whether the planner would do much the same, now that there are `aim` bytes."""
        if aim is None or self.aim is None:
            return True
        fits = self.used <= aim or self.aim < self.used  # else it is the lowest already
        return fits and not (
            self.saves_memory and aim > max(self.aim, self.used) * (1 + _WORTH_REPLANNING)
        )


def assigned(outcome: Outcome, aim: int | None, solve: Solve) -> StepPlan:
    """The cheapest plans found within `aim`, each with its code. With none, the lowest.

    Plans that keep every gradient also serve `autograd.grad`, and so are preferred.
    """
    for frugal in (False, True) if may_keep(outcome) else (True,):
        planned = _with_code(outcome, frugal, aim, solve)
        if planned.found and not planned.excess():
            break
    return planned


def may_keep(outcome: Outcome) -> bool:
    """Whether it is worth looking for plans that keep the gradients which they need not."""
    freed, limit = (
        sum(size for visit in outcome.route for size in visit.freed.values()),
        outcome.limit,
    )
    return not (limit.whole or outcome.consumed) and 0 < freed < (limit.size or 0)


def _with_code(outcome: Outcome, frugal: bool, aim: int | None, solve: Solve) -> StepPlan:
    limit, cap = outcome.limit, outcome.cap
    spare = 0 if cap is None or aim is None else cap - aim
    for attempt in range(1, _CORRECTIONS + 1):
        step, graphs, _ = outcome.candidates(frugal)
        progress.say(f"choosing plans for {len(outcome.route)} calls")
        hoped = assignment.assign(step, graphs, limit, cap, solve, spare)
        if not hoped.found or (hoped.excess() and not frugal):
            return hoped
        real = _built(hoped, outcome.visits)
        most = max(hoped.used(), aim or 0) if cap is not None else real and real.used()
        if real and (limit.kind == "budget" or real.used() <= (most or 0)):
            return real
        step, graphs, _ = outcome.candidates(frugal)
        if all(graph.ready for graph in graphs):
            closed = [replace(graph, is_open=False) for graph in graphs]
            ready = assignment.assign(
                step, closed, limit, cap, solve, cap - aim if cap and aim else 0
            )
            if ready.used() <= (aim or 0) and ready.cost <= hoped.cost * (1 + WORTH_COMPILING):
                return ready
        if real is None or hoped.used() > (aim or 0):
            break
        spare = (cap or 0) - hoped.used() + (real.used() - (aim or 0)) * attempt
    step, graphs, _ = outcome.candidates(frugal)
    lowest = assignment.lowest(step, graphs, limit, cap, solve, aim)
    return _built(lowest, outcome.visits) or outcome.as_run()


def _built(planned: StepPlan, visits: Sequence[Any]) -> StepPlan | None:
    """With code for each plan, and the figures of that code."""
    built: dict[int, Plan | None] = {}
    for plan, visit in zip(planned.by_call, visits, strict=True):
        if id(plan) not in built:
            built[id(plan)] = visit.region.build(plan) if isinstance(visit, TracedVisit) else plan
    plans = [built[id(plan)] for plan in planned.by_call]
    return planned.with_plans([x for x in plans if x]) if all(plans) else None


def with_headroom(planned: StepPlan, region: Any) -> Plan:
    """The plan of a step's only graph, for sizes as much larger as the limit allows."""
    [plan], shapes = planned.plans, region.joint.shapes
    grows = shapes.growing and planned.limit.size and plan.sizes == shapes.traced
    for factor in _HEADROOM if grows and not planned.excess() else ():
        sizes = {
            name: int(n * factor) if name in shapes.growing else n for name, n in plan.sizes.items()
        }
        if not shapes.covered_by(sizes):
            continue
        resident = planned.step.resident
        inputs = round(resident.inputs * (shapes.growth(plan.sizes, sizes) - 1))

        def stretched(probing: bool, sizes: Any = sizes, inputs: int = inputs) -> Plan | None:
            larger = plan.changed(variants=region.variants(sizes, plan.variants.freed, probing))
            return (
                larger
                if planned.with_plans([larger]).used() + inputs <= (planned.cap or 0)
                else None
            )

        # Probing kernels takes time, so first see if the plan fits even with no scratch.
        if stretched(False) and (larger := stretched(True)):
            whole = Share.all_of(planned.cap or 0)
            least = (
                one_graph.least_cost(larger, whole)
                if planned.limit.kind == "peak"
                else larger.graph.base_cost
            )
            return replace(larger, least_cost=least)
    return plan
