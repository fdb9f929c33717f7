"""One call of a step once its forward is over, in the planner's terms."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from acsolve.core.budget import Limit
from acsolve.core.step import Call, Overhead, Resident, StepGraph
from acsolve.planning.assignment import Candidates
from acsolve.planning.plan import Plan
from acsolve.planning.step_plan import StepPlan
from acsolve.planning.variants import Variant
from acsolve.pytorch.executors.eager.profile import Profile
from acsolve.pytorch.fx.values import Sizes
from acsolve.pytorch.regions.calls import RegionCall
from acsolve.pytorch.regions.measurement import LOOSENESS
from acsolve.pytorch.regions.slots import Level
from acsolve.pytorch.regions.trace import EagerCode, Gradient, Traced
from acsolve.pytorch.runtime.account import Account, Need
from acsolve.pytorch.runtime.placement import Demand

if TYPE_CHECKING:
    from acsolve.pytorch.executors.traced import TracedRegion

_WHILE_SUMMED = 3  # autograd holds two gradients of a shared weight, and then their sum


@dataclass(eq=False)
class Visit:
    """What is remembered of one call to a region, when the call itself is gone."""

    name: str
    call: Callable[[], RegionCall | None] = lambda: None
    reached: Sequence[Level] = ()  # the levels that it has gone down to, so far
    is_repeatable: bool = False
    excess: int = 0  # bytes that its backward may take beyond its lowest plan's
    is_exact: bool = True
    is_borrowed: bool = False  # whether its figures are those of a larger call
    movable: int = 0  # the bytes of its inputs that can wait on the host
    away: Sequence[int] = ()  # those of each of its tensors that has

    def follow(self, call: RegionCall) -> None:
        self.call, self.reached, self.away = weakref.ref(call), call.reached, call.shipment.sizes
        self.is_repeatable = not call.obstacle


@dataclass(eq=False, kw_only=True)
class EagerVisit(Visit):
    profile: Profile = field(init=False)
    is_enclosed: bool = False  # by the model's own checkpoint


@dataclass(eq=False, kw_only=True)
class TracedVisit(Visit):
    region: "TracedRegion"
    freed: dict[int, int]  # by place among the graph's inputs, the gradients that need no room
    plan: Plan = None  # type: ignore[assignment]  # that it ran under
    sizes: Sizes = field(default_factory=dict)  # that a plan for it is to cover
    # By position among its arguments, the gradients for which that plan has no room.
    gradients: dict[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    traced: Traced
    limit: Limit
    cap: int | None
    resident: Resident
    overhead: Overhead
    reserves_gradients: bool  # whether `resident` has room for those that do not exist yet
    consumed: bool  # whether hooks free the gradients
    asked: Limit | None = None  # before "auto" was made a size
    counts_outside: bool = False  # whether the limit covers the code outside the model
    batch: int | None = None  # the first dimension of the first input
    chunks: int = 1  # of an eager loss
    unchunked: int = 0  # the bytes that its logits would have taken

    @classmethod
    def of(
        cls, traced: Traced, account: Account, reserves_gradients: bool, consumed: bool
    ) -> "Outcome":
        blank = cls(
            traced, account.room.limit, None, Resident(), Overhead(), reserves_gradients, consumed
        )
        return blank.under(account)

    def under(self, account: Account) -> "Outcome":
        """The same calls, in the room that this account has."""
        limit, resident, cap = account.room.limit, account.resident, account.cap
        if limit.kind == "peak" and account.size is not None:
            cap = account.overhead.on(account.capacity())
            resident = replace(resident, other=max(0, account.size - cap - resident.total))
            limit = replace(
                limit, size=cap + resident.total if account.room.is_auto else limit.size
            )
        return replace(
            self,
            limit=limit,
            cap=cap,
            resident=resident,
            overhead=account.overhead,
            asked=account.room.limit,
            counts_outside=account.room.reads_allocator(account.device),
        )

    @property
    def is_exact(self) -> bool:
        """Whether every part is counted at its own size, and none by an estimate."""
        return self.traced.is_exact and all(x.is_exact for x in self.visits if isinstance(x, Visit))

    @property
    def is_borrowed(self) -> bool:
        """Whether any eager part is counted by the measurement of a larger one."""
        blocks = (x for x in self.visits if isinstance(x, Visit))
        return self.traced.is_borrowed or any(x.is_borrowed for x in blocks)

    @property
    def is_estimated(self) -> bool:
        """Whether the code after the last region has a custom backward."""
        last = self.visits[-1] if self.visits else None
        backward = last.measurement.backward if isinstance(last, EagerCode) else None
        return backward is not None and not backward.is_exact

    @property
    def has_lowered(self) -> bool:
        return any(visit.reached or visit.away for visit in self.visits if isinstance(visit, Visit))

    @property
    def gradient_bytes(self) -> int:
        """Of those that autograd must hold, if another call is still to add to them."""
        return sum(gradient.size for gradient in self.traced.gradients.values())

    def needs(self, floor: StepPlan) -> list[Need]:
        """For each call's backward, in forward's order, the step's peak under the `floor` plans."""
        found, following = [], None
        for visit, ops in zip(self.visits[::-1], floor.unrolled.backward[::-1], strict=True):
            excess = 0
            if isinstance(visit, Visit) and visit.call() is not None:
                following, excess = visit.call, visit.excess
            found.append(Need(following, floor.unrolled.peak_in(ops) + excess, excess))
        return found[::-1]

    @property
    def visits(self) -> Sequence[Any]:
        return self.traced.visits

    @cached_property
    def route(self) -> list[TracedVisit]:
        return [visit for visit in self.visits if isinstance(visit, TracedVisit)]

    @property
    def is_one_graph(self) -> bool:
        return len(self.visits) == 1 and bool(self.route) and self.route[0].region.origin.whole

    def needs_room(self, gradient: Gradient, uses: int) -> bool:
        """Whether a leaf's gradient takes the step's own memory. A shared one waits for a sum."""
        if uses > 1 or self.limit.fraction:
            return True
        counted = (self.consumed and gradient.has_hooks) or (
            self.reserves_gradients and gradient.is_parameter
        )
        return gradient.is_missing and not counted

    @cached_property
    def step(self) -> StepGraph:
        """With room for the gradients that a traced region's plan wrongly took to be free."""
        step, known, uses = self.traced.step, self.traced.gradients, self._uses
        unplanned: dict[int | None, int] = {}
        calls = []
        for call, visit in zip(step.calls, self.visits, strict=True):
            is_traced = isinstance(visit, TracedVisit)
            calls.append(
                replace(
                    call,
                    keeps_arguments=is_traced and visit.is_repeatable,
                    away=getattr(visit, "movable", 0),
                )
            )
            for position, size in visit.gradients.items() if is_traced else ():
                if (gradient := known.get(index := call.arguments[position])) is None:
                    continue
                alone = self.needs_room(gradient, 1)
                if uses[index] > 1 and (
                    gradient.is_missing or self.reserves_gradients or self.consumed
                ):
                    unplanned[index] = size * (_WHILE_SUMMED - (not alone and not self.consumed))
                elif alone and self.limit.size:
                    unplanned[index] = size
        step = StepGraph() if self.is_one_graph else replace(step, calls=tuple(calls))
        return replace(
            step,
            uncompiled=step.uncompiled + sum(unplanned.values()),
            resident=self.resident,
            overhead=self.overhead,
        )

    def unplanned(self) -> StepPlan:
        """The step with nothing recomputed or split."""
        visits = enumerate(self.visits)
        return self.with_plans(
            [
                Plan.plain(x.plan.variants, Variant()) if x in self.route else self._plan(i, None)
                for i, x in visits
            ]
        )

    def demand(self, floor: StepPlan, account: Account) -> Demand:
        plain, room = self.unplanned(), (self.cap or 0) - account.margin()
        blocks = sum(isinstance(visit, Visit) for visit in self.visits) or 1
        price = (floor.cost - plain.cost) / max(plain.used() - floor.used(), 1)
        spare = int(room - LOOSENESS * floor.used()), room - plain.used()
        return Demand(*spare, plain.cost / 3 / blocks, price)

    def comparisons(self) -> dict[str, Any]:
        """What a report says of other ways to run the step."""
        unplanned, floors = self.unplanned(), self.floors(with_traced=False)
        again = sum(
            plain.forward_cost if isinstance(visit, TracedVisit) else floor.cost - plain.cost
            for visit, floor, plain in zip(self.visits, floors, unplanned.by_call, strict=True)
        )
        room = (self.cap or 0) - self.gradient_bytes * (
            not self.reserves_gradients or not self.limit.whole
        )
        room = self.cap or 0 if self.limit.kind == "budget" else room
        return {
            **{
                name: getattr(self, name) for name in ("asked", "counts_outside", "batch", "chunks")
            },
            "roomy_batch": max(
                0, (self.batch or 0) * room // max(unplanned.used() + self.unchunked, 1)
            ),
            "offloaded_bytes": sum(sum(x.away) for x in self.visits if isinstance(x, Visit)),
            "checkpointing_cost": again / (unplanned.cost or 1),
        }

    def with_plans(self, plans: Sequence[Plan]) -> StepPlan:
        return StepPlan.of(self.step, plans, self.limit, self.cap)

    def as_run(self) -> StepPlan:
        """With each call as far down as it has gone by now."""
        sent = (sum(getattr(visit, "away", ())) for visit in self.visits)
        calls = tuple(
            replace(call, away=size) for call, size in zip(self.step.calls, sent, strict=False)
        )
        plans = [self._plan(index, _deepest(visit)) for index, visit in enumerate(self.visits)]
        return StepPlan.of(replace(self.step, calls=calls), plans, self.limit, self.cap)

    def floors(self, with_traced: bool) -> list[Plan]:
        """For each call, its plan once it has given up all that it can."""

        def level(visit: Any) -> Level | None:
            if isinstance(visit, EagerVisit):
                return visit.profile.levels.lowest if visit.is_repeatable else None
            lowers = with_traced and isinstance(visit, TracedVisit) and visit.is_repeatable
            return Level(frozenset(), 0) if lowers else None

        return [self._plan(index, level(visit)) for index, visit in enumerate(self.visits)]

    def candidates(self, frugal: bool = True) -> tuple[StepGraph, list[Candidates], list[Any]]:
        """The distinct graphs, and a visit to each. Unless `frugal`, plans keep the gradients."""
        floors, graphs, numbers = self.floors(False), dict[Any, Any](), list[int]()
        for floor, visit in zip(floors, self.visits, strict=True):
            if isinstance(visit, TracedVisit):
                freed = frozenset(visit.freed if frugal else ())
                key: Any = (visit.region, *visit.sizes.values(), freed)
                if key not in graphs:
                    graphs[key] = visit.region.candidates(visit.sizes, freed), visit
            elif (key := id(floor)) not in graphs:
                graphs[key] = Candidates.only(floor, self._plan(len(numbers), None)), visit
            numbers.append(list(graphs).index(key))
        calls = tuple(
            replace(call, graph=n) for call, n in zip(self.step.calls, numbers, strict=True)
        )
        # New plans make room for the gradients that are missing, where the plans that ran had none.
        shared = (
            self.step if max(self._uses.values(), default=0) > 1 else self.traced.step
        ).uncompiled
        step = replace(self.step, calls=calls, uncompiled=shared)
        return (
            step,
            [graph for graph, _ in graphs.values()],
            [visit for _, visit in graphs.values()],
        )

    @cached_property
    def _uses(self) -> Any:
        return self.traced.uses()

    def _plan(self, index: int, level: Level | None) -> Plan:
        visit, call = self.visits[index], self.traced.step.calls[index]
        if isinstance(visit, TracedVisit):
            return visit.plan.run_again if level else visit.plan
        if isinstance(visit, EagerCode):
            return visit.plan(*self._kept(call))
        level = visit.profile.levels.lowest if visit.is_enclosed else level
        return visit.profile.plan(level, *self._kept(call))  # type: ignore[no-any-return]

    def _kept(self, call: Call) -> tuple[tuple[bool, ...], bool]:
        """For each argument whether its gradient takes room, and whether any leaf's does."""
        known = self.traced.gradients
        leaves = {i: self.needs_room(known[i], self._uses[i]) for i in call.arguments if i in known}
        return tuple(leaves.get(index, True) for index in call.arguments), any(leaves.values())


def _deepest(visit: Any) -> Level | None:
    if not isinstance(visit, Visit) or not visit.reached:
        return None
    if isinstance(visit, TracedVisit):
        return visit.reached[-1]
    levels = visit.profile.levels  # type: ignore[attr-defined]
    return visit.reached[-1] if visit.reached[-1] in levels.all else levels.lowest
