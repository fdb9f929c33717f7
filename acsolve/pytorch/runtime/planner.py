"""The runtime's side of planning: a first plan for each graph, and a verdict on each call."""

import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from acsolve.core.errors import BudgetError, PlanWarning
from acsolve.core.step import StepGraph
from acsolve.planning import assignment, one_graph
from acsolve.planning.plan import Plan
from acsolve.planning.report import StepReport, assess, cut_short
from acsolve.planning.step_plan import StepPlan
from acsolve.pytorch import compat
from acsolve.pytorch.capture import dynamic
from acsolve.pytorch.capture.dynamo import Origin
from acsolve.pytorch.executors.gradients.delivery import Slack
from acsolve.pytorch.regions.measurement import LOOSENESS
from acsolve.pytorch.regions.signature import Signature
from acsolve.pytorch.regions.trace import EagerCode, Traced
from acsolve.pytorch.runtime import notes
from acsolve.pytorch.runtime.account import Account, Overflow
from acsolve.pytorch.runtime.assigning import Assignment, assigned, may_keep, with_headroom
from acsolve.pytorch.runtime.outcome import EagerVisit, Outcome, TracedVisit
from acsolve.pytorch.runtime.regions import Means, Regions

if TYPE_CHECKING:
    from acsolve.pytorch.executors.traced import TracedRegion
    from acsolve.pytorch.runtime.call import StepCall

_MOST_KEPT = 32  # assignments, and verdicts
_MUCH_SMALLER = 1.5  # inputs this many times smaller than an assignment's are worth their own
_PLANS_BEFORE_ADVICE = 3  # for growing inputs, before a warning suggests `largest=`
_NOTABLE = 0.01  # the part of the peak above which uncompiled code is worth a warning
_DOUBT = 0.03  # of a prediction, when only a real failure could show it to be right


class WouldRunOut(BudgetError, torch.OutOfMemoryError):
    """The device itself is too small, so it is also the error that PyTorch would have raised."""


@dataclass(eq=False)
class Refusal(BaseException):
    """A call does not fit by these means. The model's own code must not catch it."""

    report: StepReport
    means: Means
    is_whole_step: bool = True  # whether the report covers all of the call
    may_fit_now: bool = False  # under the plans that have been made since it began
    is_hopeless: bool = False  # by any means
    is_narrow: bool = False  # whether it might have fitted, with luck
    is_undone: bool = False  # whether the call has left no trace, and so can be made again


class Planner:
    def __init__(self, regions: Regions, settings: dict[str, Any]) -> None:
        self.regions, self.settings = regions, settings
        self.breaks: dict[str, None] = {}  # a line for each graph break
        self._assignments: list[Assignment] = []
        self._caps: list[tuple[Signature, int]] = []  # what a fraction or "min" has come to
        self._verdicts: dict[Hashable, StepPlan] = {}
        self._latest: Callable[[], StepReport] | None = None
        self._enclosing: weakref.WeakSet[Any] = weakref.WeakSet()
        self._wish: int | None = None  # training's peak, which evaluation keeps below if it can
        self._slack = Slack(regions.options.limit)
        self._grown = 0

    @property
    def report(self) -> StepReport | None:
        return self._latest() if self._latest else None

    @property
    def reports(self) -> list[StepReport]:
        """One for each route of traced regions that has plans."""
        return [self._noted(assess(x.planned, ran=True), x.outcome) for x in self._assignments]

    # A graph that has just been traced

    def start(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        origin: Origin,
        account: Account,
        largest: dynamic.Largest,
    ) -> "TracedRegion":
        """One that is all of its step is planned for the limit. Any other gets its lowest plan."""
        from acsolve.pytorch.executors.build import Builder
        from acsolve.pytorch.executors.traced import TracedRegion

        regions, options = self.regions, self.regions.options
        is_alone = origin.whole or not options.shared
        guarded = origin.whole or regions.model is None
        builder = Builder(options, self.settings, regions.goal, self._slack.claim, guarded)
        region, freed = TracedRegion(module, inputs, origin, builder), regions.freed(origin, inputs)
        visit = TracedVisit(origin.name, region=region, freed={i: inputs[i].nbytes for i in freed})
        outcome = Outcome.of(
            Traced(StepGraph(), (visit,), {}, True, False), account, True, options.consumed
        )

        def first() -> Plan:
            assert region.joint is not None
            visit.sizes = dynamic.sizes_to_plan(
                region.joint.shapes, region.joint.shapes.traced, largest
            )
            variants = region.variants(visit.sizes, freed)
            if regions.goal == "trace":
                return Plan.plain(variants, variants.plainest)
            if not variants.trains and options.limit.size is None and not options.limit.whole:
                return one_graph.below(variants, self._wish, regions.solve)
            if is_alone and regions.goal == "run":
                return self._alone(outcome, account)
            room = (
                replace(options.limit, size=outcome.cap) if options.limit.whole else options.limit
            )
            lowest = (
                one_graph.lowest if origin.whole else partial(one_graph.holding_least, limit=room)
            )
            plan = lowest(variants, solve=regions.solve)
            plan.solution.require()
            return plan

        region.start(inputs, first)
        if (plan := region.first.plan) is None or regions.goal != "run":
            return region
        visit.plan, visit.sizes = plan, plan.sizes
        if origin.whole and (plan.variants.trains or outcome.cap is not None):
            planned = (outcome := self._capped(outcome)).with_plans([plan])
            if (
                plan.share
                and plan.compiled
                and planned.used() > (self._aim(outcome, account) or 2**62)
            ):
                planned = assigned(outcome, self._aim(outcome, account), regions.solve)
                region.prefer(planned.plans[0])
            if planned.excess() > self._tolerance(outcome, account):
                raise self._refusal(planned, outcome, Means.WHOLE)
        for message in plan.warnings:
            _warn(message)
        return region

    def _alone(self, outcome: Outcome, account: Account) -> Plan:
        [visit], limit, solve = outcome.route, outcome.limit, self.regions.solve
        for frugal in (False, True) if may_keep(outcome) else (True,):
            variants = visit.region.variants(visit.sizes, frozenset(visit.freed if frugal else ()))
            graphs, step = [assignment.Candidates(variants)], outcome.step
            cap = outcome.cap if outcome.cap is not None else assignment.cap_of(step, graphs, limit)
            aim = self._aim(replace(outcome, cap=cap), account)
            planned = assignment.assign(
                step, graphs, limit, cap, solve, cap - aim if cap and aim else 0
            )
            if planned.found and not planned.excess():
                break
        if not planned.found:
            raise self._refusal(planned, outcome, Means.WHOLE)
        if variants.sizes and variants.trains:
            self._note_growth()
        return with_headroom(replace(planned, cap=aim), visit.region)

    # The start of a call

    def cap_for(self, signature: Signature) -> int | None:
        """The bytes that a fraction or "min" came to for the same inputs."""
        if not torch.is_grad_enabled():
            return self._wish
        return next((cap for known, cap in self._caps if known == signature), None)

    def assignments(self) -> tuple[Any, list[Assignment]]:
        if region := compat.enclosing_checkpoint():
            self._enclosing.add(region)
        return self._choose, self._assignments

    def _choose(self, call: "StepCall", agreeing: Sequence[Assignment]) -> list[Assignment]:
        """The smallest first. If the room has changed since it was made, it is made anew."""
        account, options = call.account, self.regions.options
        found = sorted(agreeing, key=lambda x: (x.volume, x.planned.cost))
        # Under the user's `checkpoint`, a second run must save the same tensors.
        if self._enclosing or not (call.is_limited and (options.limit.size or options.limit.whole)):
            return found
        outcome = found[0].outcome.under(account)
        aim = self._aim(outcome, account, found[0].lowest)
        if suited := [x for x in found if x.volume == found[0].volume and x.suits(aim)]:
            return [*suited, *found]
        planned = assigned(outcome, aim, self.regions.solve)
        return (
            [self._keep(outcome, planned, aim, found[0].volume), *found] if planned.found else found
        )

    # The end of a call

    def settle(self, outcome: Outcome, call: "StepCall", trains: bool, may_rerun: bool) -> StepPlan:
        """Plan for later calls, and lower this one until its backward fits. Gives its floor."""
        account, means = call.account, call.means
        if outcome.cap is None and trains and call.is_limited:
            outcome = self._capped(outcome, call)
            account.cap = outcome.cap
        floor = self.judged(outcome.with_plans(outcome.floors(with_traced=False)))
        if not trains or self.regions.goal != "run":
            return floor
        followed = self._assignment(outcome, call) if outcome.route else None
        self._warn_of_uncompiled(outcome, floor, means)
        if call.is_limited and outcome.cap is not None:
            lowered = any(visit.reached for visit in outcome.route)
            over_as_run = floor.excess() > 0 and not outcome.is_one_graph
            if outcome.route and (lowered or over_as_run):
                floor = self.judged(outcome.with_plans(outcome.floors(with_traced=True)))
            account.needs, account.gradients = outcome.needs(floor), outcome.gradient_bytes
            account.lowers_traced = lowered or over_as_run
            account.is_estimated = outcome.is_estimated
            account.prepare_backward()
            if floor.excess() > self._tolerance(outcome, account) and not outcome.limit.lowest:
                refusal = self._refusal(floor, outcome, means)
                refusal.may_fit_now = bool(
                    followed and not followed.planned.excess() and followed.outcome is outcome
                )
                raise refusal
            is_wary = account.is_wary and may_rerun
            if is_wary and floor.unrolled.peak + account.holes() > outcome.cap:
                raise replace(self._refusal(floor, outcome, means), is_narrow=True)
            if floor.excess() and may_rerun and outcome.is_borrowed and account.room.asked:
                self.regions.forget_measurements()  # only its own can show whether it fits
                raise replace(self._refusal(floor, outcome, means), may_fit_now=True)
        elif floor.excess() and outcome.limit.size:
            raise replace(self._refusal(floor, outcome, means), may_fit_now=True)
        self._slack.bytes = (
            (outcome.cap or 0) - floor.used() if outcome.limit.size and call.is_limited else None
        )
        self._wish = None if outcome.cap is None else outcome.overhead.within(outcome.cap)
        has_eager = any(isinstance(visit, EagerVisit) for visit in outcome.visits)
        planned = (
            partial(_beside, followed, outcome) if followed and not has_eager else outcome.as_run
        )
        self._latest = partial(_report, weakref.ref(self), planned, outcome, floor)
        return floor

    def judged(self, planned: StepPlan) -> StepPlan:
        """The same, sharing its simulation with an earlier call's that was like it."""
        key = (
            *map(id, planned.plans),
            planned.step.calls,
            planned.step.shared,
            planned.step.uncompiled,
        )
        if key not in self._verdicts:
            self._verdicts = dict(list(self._verdicts.items())[-_MOST_KEPT:]) | {key: planned}
        vars(planned)["unrolled"] = self._verdicts[key].unrolled
        return planned

    def _assignment(self, outcome: Outcome, call: "StepCall") -> Assignment | None:
        """The one that later calls like this are to follow."""
        volume, options = call.signature.volume, self.regions.options
        followed = next((x for x in call.assignments if len(x.plans) == len(outcome.route)), None)
        if self._enclosing or all(visit.region.joint is None for visit in outcome.route):
            return followed
        if followed and (
            outcome.is_one_graph
            or not followed.saves_memory
            or volume * _MUCH_SMALLER > followed.volume
        ):
            return followed
        aim = self._aim(outcome, call.account)
        planned = outcome.with_plans(outcome.floors(with_traced=False))
        if options.shared and (not outcome.is_one_graph or planned.excess()):
            planned = assigned(outcome, aim, self.regions.solve)
            if not planned.found or planned.excess() > self._tolerance(outcome, call.account):
                lowest = self.lowest_refusal(outcome, call.means) if planned.found else None
                raise lowest or self._refusal(planned, outcome, call.means)
        made = self._keep(outcome, planned, aim, volume)
        if (
            call.means is Means.WHOLE
            and made.saves_memory
            and len(made.plans) > 1
            and any(x.sizes for x in made.plans)
        ):
            self._note_growth()
        return made

    def _keep(
        self, outcome: Outcome, planned: StepPlan, aim: int | None, volume: int
    ) -> Assignment:
        lowest = outcome.with_plans(outcome.floors(with_traced=False)).used()
        made = Assignment(outcome, planned, aim, volume, lowest)
        self._assignments = [made, *self._assignments[:_MOST_KEPT]]
        return made

    def _capped(self, outcome: Outcome, call: "StepCall | None" = None) -> Outcome:
        """With the bytes that a fraction or "min" stands for. Traced plans for "min" need none."""
        if outcome.cap is not None or outcome.limit.kind == "budget":
            return outcome
        if outcome.limit.lowest:
            if outcome.route:
                return outcome
            cap = outcome.with_plans(outcome.floors(with_traced=False)).used()
        else:
            step, graphs, _ = outcome.candidates()
            step = replace(step, uncompiled=step.uncompiled + outcome.unchunked)
            cap = assignment.cap_of(step, graphs, outcome.limit) or 0
        if call is not None:
            self._caps = [(call.signature, cap), *self._caps[:_MOST_KEPT]]
        return replace(outcome, cap=cap)

    def _aim(self, outcome: Outcome, account: Account, lowest: int | None = None) -> int | None:
        """The bytes for traced plans to fill: calls that wait together share what is to spare."""
        if outcome.cap is None or outcome.limit.kind == "budget":
            return outcome.cap
        aim = outcome.cap - account.margin() - account.gradients_waiting()
        if (
            lowest is not None
            and (calls := account.room.most_pending) > 1
            and not outcome.is_one_graph
        ):
            aim = min(aim, lowest + (aim - lowest) // calls)
        return max(aim, 1)

    def _tolerance(self, outcome: Outcome, account: Account) -> int:
        """By how much a prediction may be over the cap, and the call still go on."""
        doubt = (LOOSENESS - 1) * (not outcome.is_exact) + _DOUBT * account.room.is_auto
        return int(doubt * max(outcome.cap or 0, 0))

    # Refusals and reports

    def lowest_refusal(self, outcome: Outcome, means: Means) -> Refusal:
        step, graphs, _ = outcome.candidates()
        lowest = assignment.lowest(
            step, graphs, outcome.limit, outcome.cap, self.regions.solve, outcome.cap
        )
        return self._refusal(lowest, outcome, means)

    def cut_short(self, outcome: Outcome, overflow: Overflow, means: Means) -> Refusal:
        """For a call that was stopped before it went over the limit."""
        planned = outcome.with_plans(outcome.floors(with_traced=False))
        report = cut_short(planned, overflow.needed, overflow.place)
        strayed = any(x.plan is not x.region.first_at(x.sizes) for x in outcome.route)
        self._assignments = [] if strayed else self._assignments
        report = self._noted(report, outcome).noting(notes.CUT_SHORT)
        return Refusal(report, means, is_whole_step=False, may_fit_now=strayed)

    def refused(self, refusal: Refusal, unstepped: int, on_card: bool) -> BudgetError:
        report = refusal.report.noting(*self.breaks, *notes.advice(refusal.report, unstepped))
        report = report.noting(notes.CALL_AGAIN) if refusal.may_fit_now else report
        # ZeRO-3 is both, and its blocks cannot be traced.
        stays_eager = self.regions.is_distributed != self.regions.keeps_order
        if stays_eager and refusal.means is Means.EAGER and not refusal.is_hopeless:
            report = report.noting(notes.RANKS_STAY_EAGER)
        self._latest = lambda: report
        if report.limit.kind != "peak" or report.limit_bytes is None:
            return report.error()
        limit = self.regions.options.limit
        report = report.noting(notes.RUNS_OUT.format("CUDA" if on_card else "it"))
        return report.error(BudgetError if limit.size or not limit.whole else WouldRunOut)

    def _refusal(self, planned: StepPlan, outcome: Outcome, means: Means) -> Refusal:
        hopeless = outcome.resident.after > (outcome.cap or 2**62)
        return Refusal(self._noted(assess(planned), outcome), means, is_hopeless=hopeless)

    def _noted(self, report: StepReport, outcome: Outcome) -> StepReport:
        return report.noting(*notes.of_regions(outcome, self.regions.options.backend))

    def _warn_of_uncompiled(self, outcome: Outcome, floor: StepPlan, means: Means) -> None:
        if means is not Means.WHOLE or floor.excess():
            return
        code = [visit.measurement.peak for visit in outcome.visits if isinstance(visit, EagerCode)]
        if code and not outcome.route:
            _warn(notes.NOTHING_COMPILED)
        elif code and sum(code) > _NOTABLE * floor.unrolled.peak:
            _warn(notes.UNCOMPILED)

    def _note_growth(self) -> None:
        self._grown += 1
        if self._grown == _PLANS_BEFORE_ADVICE and self.regions.options.limit.size is not None:
            _warn(notes.KEEPS_GROWING)


def _beside(followed: Assignment, outcome: Outcome) -> StepPlan:
    """An assignment's plans, with what training holds now."""
    step = replace(followed.planned.step, resident=outcome.resident)
    return replace(followed.planned, step=step)


def _report(
    planner: Any, planned: Callable[[], StepPlan], outcome: Outcome, floor: StepPlan
) -> StepReport:
    report = planner()._noted(assess(planned(), ran=True), outcome).noting(*planner().breaks)
    lowest = floor.used() + outcome.resident.total if not outcome.route else None
    placement = planner().regions.placement
    streamed = (
        sum(x.nbytes for unit in placement.streamed for x in unit.weights) if placement else 0
    )
    return replace(report, lowest_bytes=lowest, streamed_bytes=streamed, **outcome.comparisons())  # type: ignore[no-any-return]


def _warn(message: str) -> None:
    warnings.warn(f"acsolve: {message}", PlanWarning, stacklevel=2)
