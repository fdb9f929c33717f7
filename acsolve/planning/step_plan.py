"""A step with a plan for each of its calls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from acsolve.core.budget import Limit
from acsolve.core.step import StepGraph, Unrolled
from acsolve.planning.plan import Plan


@dataclass(frozen=True)
class StepPlan:
    """`plans` are in the order in which the step's calls number their graphs."""

    step: StepGraph
    plans: tuple[Plan, ...]
    limit: Limit
    cap: int | None  # the bytes that the limit leaves to the step; None if it names none

    @classmethod
    def of(cls, step: StepGraph, by_call: Sequence[Plan], limit: Limit, cap: int | None) -> Self:
        """From one plan for each call. Calls with the same plan share a graph."""
        distinct = {id(plan): plan for plan in by_call}
        number = {key: index for index, key in enumerate(distinct)}
        calls = (replace(c, graph=number[id(p)]) for c, p in zip(step.calls, by_call, strict=True))
        return cls(replace(step, calls=tuple(calls)), tuple(distinct.values()), limit, cap)

    @property
    def by_call(self) -> list[Plan]:
        return [self.plans[call.graph] for call in self.step.calls]

    @property
    def found(self) -> bool:
        return all(plan.found for plan in self.plans)

    @property
    def cost(self) -> float:
        costs = [plan.cost for plan in self.plans]
        return sum(costs[call.graph] for call in self.step.calls)

    @cached_property
    def unrolled(self) -> Unrolled:
        return self.step.unroll([plan.run for plan in self.plans])

    def used(self) -> int:
        """The figure that the limit is on: the step's peak, or the bytes that its calls save."""
        if self.limit.kind == "peak":
            return self.step.overhead.on(max(self.unrolled.peak, self.step.resident.after))
        return sum(plan.solution.saved_bytes or 0 for plan in self.by_call)

    def excess(self) -> int:
        """The bytes by which the step is over its limit; 0 if it fits."""
        return 0 if self.cap is None else max(0, self.used() - self.cap)

    def with_plans(self, by_call: Sequence[Plan]) -> "StepPlan":
        return StepPlan.of(self.step, by_call, self.limit, self.cap)
