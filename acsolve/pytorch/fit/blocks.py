"""What a step takes when it runs block by block, as `enable` runs it."""

from bisect import bisect_left
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from torch import nn

from acsolve.core.budget import format_bytes
from acsolve.core.errors import BudgetError
from acsolve.core.step import Resident
from acsolve.planning.step_plan import StepPlan
from acsolve.pytorch.fit.job import UNCOUNTED_CODE, Job
from acsolve.pytorch.fit.repeats import Rehearsed, rehearsed
from acsolve.pytorch.regions import finding
from acsolve.pytorch.runtime.engines import Buffers, Unit
from acsolve.pytorch.runtime.outcome import EagerVisit, Outcome
from acsolve.pytorch.runtime.placement import WINDOW
from acsolve.pytorch.runtime.regions import Means
from acsolve.pytorch.runtime.room import CAUTION


class Way(NamedTuple):
    """Predictions for one way to run a step."""

    needed: int  # the least that the limit could be
    nanoseconds: float | None  # of forward and backward, if that is predicted
    on_host: int = 0  # bytes


class Ways(NamedTuple):
    plain: Way
    checkpointing: Way  # every block is run again, and the logits are whole
    planned: Way  # its time is under the job's limit
    with_host: Way


def blocks_of(job: Job) -> list[nn.Module]:
    is_module = isinstance(job.model, nn.Module)
    return finding.blocks_of(job.model, job.request.blocks) if is_module else []  # type: ignore[arg-type]


class ByBlock:
    def __init__(self, job: Job) -> None:
        assert isinstance(job.model, nn.Module)
        self.job, self._blocks, backend = job, blocks_of(job), job.options.backend
        self._means = [Means.EAGER] * (backend in ("auto", "eager"))
        stays_eager = backend == "eager" or (backend == "auto" and job.gpus > 1)  # as a rank does
        self._means += [Means.TRACED] * (not stays_eager)
        self._factor = UNCOUNTED_CODE if backend == "inductor" else 1.0
        self._inside = {weight for block in self._blocks for weight in block.parameters()}
        self._weights, self._units = list(job.model.parameters()), list[Unit]()
        if job.gpus > 1:
            root = (x for x in self._weights if x not in self._inside)
            self._units = [Unit.foreseen(x.parameters(), True, job.gpus) for x in self._blocks]
            self._units.append(Unit.foreseen(root, False, job.gpus))
        self._rehearsed = cache(self._rehearse)

    @property
    def is_quick(self) -> bool:
        return self._means[0] is Means.EAGER

    def plainly(self, size: int) -> int:
        """As `needed`, by the plainest means alone."""
        return self._needed(size, self._means[0])

    def needed(self, size: int) -> int:
        """By the plainest means that fits, or else the lowest. The optimizer's step is left out."""
        return self._needed(size, self._means_for(size))

    def confirms(self, size: int) -> bool:
        return True

    def extra_cost(self, size: int) -> float | None:
        means = self._means_for(size)
        plain = self._rehearsed(size, means).outcome.unplanned()
        return max(0, self._cost(size, means) / plain.cost - 1)

    def refusal(self, size: int) -> BudgetError:
        needed, limit = self.needed(size), self.job.options.limit
        message = f"no plan fits {limit} at size {size}: the lowest is {format_bytes(needed)}"
        return BudgetError(message, needed)

    def stock(self, size: int) -> tuple[Way, Way]:
        """Without acsolve: with no checkpointing, and with it around every block."""
        outcome, resident = (
            self._rehearsed(size, Means.EAGER, True).outcome,
            self.job.resident(size),
        )
        plain, again = outcome.unplanned(), _floor(outcome)
        peaks = (self._total(outcome, x, resident) for x in (plain, again))
        return Way(next(peaks), plain.cost), Way(next(peaks), again.cost)

    def ways(self, size: int) -> Ways:
        means = self._means_for(size)
        lowest = self._needed(size, means, updates=True)
        cost = self._cost(size, means) if lowest <= self.job.limit else None
        plain, again = self.stock(size)
        if cost and plain.needed <= (1 - CAUTION.margin) * self.job.limit:
            cost = plain.nanoseconds  # with such room, the loss is not chunked either
        with_host = self._with_host(size, means)
        if min(lowest, with_host.needed) > self.job.limit > self._away(size).total:
            with_host = min(
                with_host, self._with_host(size, self._means[-1]), key=lambda x: x.needed
            )
        return Ways(plain, again, Way(lowest, cost), with_host)

    def _rehearse(self, size: int, means: Means, is_stock: bool = False) -> Rehearsed:
        self.job.say(f"{'tracing a block at' if means else 'rehearsing'} size {size}")
        return rehearsed(self.job, size, means, is_stock)

    def _means_for(self, size: int) -> Means:
        """As in the runtime, a block is traced only if nothing else fits, and that might."""
        plainest, limit = self._means[0], self.job.limit
        least = self.job.resident(size).total + sum(self._rehearsed(size, plainest).movable)
        if self._needed(size, plainest) <= limit or least > limit:
            return plainest
        return min(self._means, key=lambda means: self._needed(size, means))

    def _needed(self, size: int, means: Means, updates: bool = False) -> int:
        outcome = self._rehearsed(size, means).outcome
        return self._total(outcome, _floor(outcome), self.job.resident(size), updates)

    def _total(
        self, outcome: Outcome, planned: StepPlan, resident: Resident, updates: bool = True
    ) -> int:
        """All that the card holds at the peak, which with `updates` may be in the optimizer.

        Without, it is for choosing a size or a plan, and leaves FSDP2's streams their pools and a
        card its margin: a size at the very limit fails there for the holes between its tensors.
        """
        gradients, buffers = resident.gradients, Buffers.of(self._units, bool(outcome.route))
        peak = int(planned.unrolled.peak * (self._factor if outcome.route else 1)) + buffers.live
        peak += gradients * outcome.reserves_gradients
        if updates:
            peak = max(peak, gradients + max(resident.after, buffers.at_the_end))
        elif self.job.device.type == "cuda":
            peak += buffers.pools + int(CAUTION.margin * self.job.limit)
        return resident.total - gradients + self.job.overhead.on(peak)

    def _cost(self, size: int, means: Means) -> float:
        """Eager blocks go down level by level until the step fits. Traced ones are lowest."""
        outcome, resident = self._rehearsed(size, means).outcome, self.job.resident(size)
        eager = [x for x in outcome.visits if isinstance(x, EagerVisit) and x.is_repeatable]
        if outcome.route or not eager:
            return _floor(outcome).cost
        ladders = [(visit, visit.profile.levels.all) for visit in eager]
        depths = range(max(len(levels) for _, levels in ladders))
        steps = [(x, levels[i]) for i in depths for x, levels in ladders if i < len(levels)]

        def after(count: int) -> StepPlan:
            reached = dict(steps[:count])
            for visit in eager:
                visit.reached = [reached[visit]] if visit in reached else []
            return outcome.as_run()

        def fits(count: int) -> bool:
            return self._total(outcome, after(count), resident, updates=False) <= self.job.limit

        return after(bisect_left(range(len(steps)), True, key=fits)).cost

    def _with_host(self, size: int, means: Means) -> Way:
        """The blocks' inputs wait there. On one card their weights live there too."""
        outcome, movable = self._rehearsed(size, means)
        before, resident = self.job.resident(size), self._away(size)
        streamed = (before.total - before.buffers) - (resident.total - resident.buffers)
        outcome = replace(outcome, reserves_gradients=True) if streamed else outcome
        floor = _floor(outcome)
        calls = (replace(x, away=n) for x, n in zip(floor.step.calls, movable, strict=True))
        floor = replace(floor, step=replace(floor.step, calls=tuple(calls)))
        needed = self._total(outcome, floor, resident) + max(movable, default=0)  # one in transit
        return Way(needed, None, streamed + sum(movable))

    def _away(self, size: int) -> Resident:
        """What stays on a card once its blocks are on the host, with their gradients and state."""
        resident = self.job.resident(size)
        if self.job.gpus > 1:
            return resident
        inside, trained = self._inside, [x for x in self._weights if x.requires_grad]
        share = sum(x.nbytes for x in trained if x not in inside) / sum(x.nbytes for x in trained)
        largest = max(sum(x.nbytes for x in block.parameters()) for block in self._blocks)
        return replace(
            resident,
            weights=resident.weights - sum(x.nbytes for x in inside),
            buffers=resident.buffers + WINDOW * largest,
            **{x: int(share * getattr(resident, x)) for x in ("gradients", "state", "after")},
        )


def _floor(outcome: Outcome) -> StepPlan:
    ways = (False, True) if outcome.route else (False,)
    return min((outcome.with_plans(outcome.floors(x)) for x in ways), key=lambda x: x.unrolled.peak)
