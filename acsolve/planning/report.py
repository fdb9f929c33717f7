"""The predicted figures of a whole step, or why it has no plan and what would change that."""

from collections import Counter
from dataclasses import dataclass, field, replace

from acsolve.core.budget import Limit, format_bytes
from acsolve.core.errors import AcsolveError, BudgetError
from acsolve.core.solution import Solution, Status
from acsolve.core.step import UNCOMPILED, Resident, Unrolled
from acsolve.planning.plan import Plan
from acsolve.planning.step_plan import StepPlan
from acsolve.planning.variants import Variant

_PARTS_SHOWN = 5  # of the peak


@dataclass(frozen=True)
class StepReport:
    """Predictions for a whole step. The figures are None unless it has plans that fit."""

    plans: tuple[Plan, ...]  # of the graphs that train
    limit: Limit
    status: Status
    limit_bytes: int | None = None
    peak_bytes: int | None = None
    saved_bytes: int | None = None
    extra_cost: float | None = None  # as a fraction of the step with no recomputation or chunking
    lower_bound: float = 0.0  # on the extra cost within the user's limit, at any count of chunks
    solve_seconds: float = 0.0
    lowest_bytes: int | None = None  # the lowest figure found, with no plan or block by block
    peak_op: str = ""  # where the peak occurs
    peak_parts: tuple[tuple[str, int], ...] = ()  # what fills it, largest first
    reason: str = ""  # why there is no plan
    notes: tuple[str, ...] = ()
    resident: Resident = field(
        default_factory=Resident
    )  # with `memory=`, what the figures hold beside the step
    calls: tuple[Plan, ...] = ()  # the plan of each call, in order
    # For the summary of a step that has run:
    asked: Limit | None = None  # the limit before "auto" was made a size
    batch: int | None = None  # the first dimension of its first input
    roomy_batch: int = 0  # at which nothing would be recomputed
    chunks: int = 1  # of a loss that is in no graph
    checkpointing_cost: float = 0.0  # as `extra_cost`, if each region held only its inputs
    offloaded_bytes: int = 0  # of saved tensors that waited on the host, besides a plan's transfers
    streamed_bytes: int = 0  # of weights that live there
    counts_outside: bool = False  # whether the limit covers the code outside the model

    def noting(self, *notes: str) -> "StepReport":
        return replace(self, notes=(*self.notes, *notes))

    @property
    def at_peak(self) -> list[str]:
        """Lines that say what fills the peak."""
        parts = describe_parts(self.peak_parts, self.limit)
        return [f"the peak holds {parts}"] * bool(self.peak_parts)

    def error(self, kind: type[BudgetError] = BudgetError) -> BudgetError:
        """The refusal, with what fills the peak and whatever kept the planner from lowering it."""
        declined = (note for plan in self.plans for note in (*plan.warnings, *plan.notes))
        lines = dict.fromkeys((self.reason, *self.at_peak, *self.notes, *declined))
        return kind("\n  ".join(lines), self.lowest_bytes, self.peak_op)


def assess(planned: StepPlan, ran: bool = False) -> StepReport:
    """Have `simulate` judge the plans as one step. One that `ran` is not refused after the fact."""
    limit, cap = planned.limit, planned.cap
    trained = tuple(plan for plan in planned.plans if plan.variants.trains) or planned.plans
    seconds = sum(plan.solution.seconds for plan in planned.plans)
    resident = planned.step.resident
    report = StepReport(
        trained, limit, Status.FEASIBLE, limit.size or cap, solve_seconds=seconds, resident=resident
    )
    for plan in planned.plans:
        if not plan.found:
            return _refused(report, plan.solution)

    # Only the plans know the ops and tensors by name. Compiled code has the last word on bytes.
    predicted = planned.step.unroll(
        [x.run if x.is_run_again else x.predicted for x in planned.plans]
    )
    place = predicted.graph.ops[predicted.peak_step].name
    peak, runs = planned.unrolled.peak, planned.by_call
    saved = sum(plan.solution.saved_bytes or 0 for plan in runs)
    parts = peak_parts(predicted) if limit.kind == "peak" else ()
    if resident.after > peak:
        peak, place = resident.after, "the optimizer's step"
        parts = (("fresh gradients and optimizer temporaries", peak),)
    overhead = planned.step.overhead.on(peak) - peak
    parts += (("fragmentation and workspaces", overhead),) * bool(overhead)
    parts = (*((+Counter(resident.parts)).most_common()), *parts)
    peak += overhead + resident.total
    used, cap = (peak if limit.kind == "peak" else saved), report.limit_bytes
    report = replace(report, peak_op=place, peak_parts=parts, calls=tuple(runs))
    if cap is not None and used > cap and not ran:
        return _over(report, used, place)

    base = sum(plan.variants.graph(Variant()).base_cost for plan in runs) or 1
    cost = sum(plan.cost for plan in runs)
    bound = min(cost, sum(plan.least_cost or plan.graph.base_cost for plan in runs))
    # A solver's proof is for one graph at one count of chunks, under a limit of its own.
    apart = (len(runs) == 1 or cap is None) and all(len(p.variants.counts) == 1 for p in runs)
    proved = (apart or cost <= bound) and all(p.solution.status is Status.OPTIMAL for p in runs)
    if limit.kind == "budget" and cap is None:
        cap = sum(plan.solution.limit_bytes or 0 for plan in runs)
    return replace(
        report,
        status=Status.OPTIMAL if proved else Status.FEASIBLE,
        limit_bytes=cap,
        peak_bytes=peak,
        saved_bytes=saved,
        extra_cost=max(0.0, cost / base - 1),
        lower_bound=max(0.0, bound / base - 1),
    )


def cut_short(planned: StepPlan, needed: int, place: str) -> StepReport:
    """For the beginning of a step, which was about to take `needed` bytes at `place`."""
    step, report = planned.step, assess(planned, ran=True)
    used = max(step.overhead.on(needed) + step.resident.total, report.peak_bytes or 0)
    return _over(replace(report, peak_bytes=None, saved_bytes=None, extra_cost=None), used, place)


def overfull(limit: Limit, resident: Resident) -> StepReport:
    """For a step that does not fit before it has begun."""
    parts = tuple((+Counter(resident.parts)).most_common())
    report = StepReport(
        (), limit, Status.INFEASIBLE, limit.size, peak_parts=parts, resident=resident
    )
    return _over(report, resident.total + resident.after, "the start of the step")


def _over(report: StepReport, used: int, place: str) -> StepReport:
    exact, limit = f"{report.limit.format(used)} ({used} B)", report.limit
    room = (
        f", which is {limit.format(report.limit_bytes)}"
        if report.limit_bytes and not limit.size
        else ""
    )
    where = f", at {place}" * (limit.kind == "peak")
    reason = f"no plan was found within {limit}{room}: the lowest is {exact}{where}"
    status = Status.INFEASIBLE if any(x.is_beyond_limit for x in report.plans) else Status.UNKNOWN
    return replace(report, status=status, lowest_bytes=used, peak_op=place, reason=reason)


def peak_parts(step: Unrolled) -> tuple[tuple[str, int], ...]:
    """The bytes alive at the peak, by kind, with activations of one shape counted together."""
    graph, moment = step.graph, step.peak_step
    sizes = Counter({f"scratch of {graph.ops[moment].name}": graph.ops[moment].scratch})
    for life in step.simulation.lifetimes:
        buffer = graph.buffers[life.buffer]
        if life.start <= moment <= life.end:
            kind = f"{buffer.type} activations" if buffer.type else "activations"
            if buffer.name == UNCOMPILED:
                kind = f"tensors of {UNCOMPILED}"
            elif buffer.kept:
                kind = "gradients" if life.start > (graph.boundary or 0) else "results"
            sizes[kind] += buffer.size
    away = step.simulation.memory[moment] - step.peak
    for kind in ("activations", f"tensors of {UNCOMPILED}", *sizes):
        gone = min(away, sizes[kind])
        sizes[kind], away = sizes[kind] - gone, away - gone
    parts = (+sizes).most_common()
    rest = sum(size for _, size in parts[_PARTS_SHOWN:])
    return (*parts[:_PARTS_SHOWN], *([("others", rest)] * bool(rest)))


def describe_parts(parts: tuple[tuple[str, int], ...], limit: Limit | None = None) -> str:
    formatted = limit.format if limit else format_bytes
    return ", ".join(f"{formatted(size)} of {kind}" for kind, size in parts)


def _refused(report: StepReport, solution: Solution) -> StepReport:
    try:
        solution.require()
    except AcsolveError as error:
        report = replace(report, reason=str(error))
    return replace(
        report,
        status=solution.status,
        limit_bytes=solution.limit_bytes,
        lowest_bytes=solution.lowest_bytes,
        peak_op=solution.peak_op,
    )
