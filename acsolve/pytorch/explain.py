"""`explain`: what a compiled step's plan is, and how good it is."""

from collections import Counter
from collections.abc import Iterator

from acsolve.core.budget import format_bytes
from acsolve.core.errors import InputError
from acsolve.core.graph import Graph
from acsolve.core.schedule import Schedule, plain_schedule
from acsolve.core.simulate import simulate
from acsolve.core.solution import Status
from acsolve.planning.plan import Plan
from acsolve.planning.report import StepReport
from acsolve.planning.summary import summary
from acsolve.pytorch.step import step_of

_KINDS_SHOWN = 5


def report(step: object) -> StepReport:
    """The figures behind `explain`, for the latest call that trained."""
    found = step_of(step).driver.report
    if found is None:
        raise InputError("the step has no plan yet: call it once, with gradients enabled")
    return found


def explain(step: object) -> str:
    """A summary, and then each graph's plan, with anything that was declined and why."""
    driver = step_of(step).driver
    if (latest := driver.report) is None:
        return (
            f"No plan yet for {driver.options.limit}: call the step once, with gradients enabled."
        )
    others = [found for found in driver.planner.reports if found.plans != latest.plans]
    parts = [describe(latest), *(f"For other inputs: {describe(found)}" for found in others)]
    return "\n\n".join(["\n".join(summary(latest))] * (latest.peak_bytes is not None) + parts)


def describe(report: StepReport) -> str:
    lines = list(_step_lines(report))
    for index, plan in enumerate(report.plans):
        if plan.variants.is_eager:
            lines += (line for note in plan.notes if (line := f"  note: {note}") not in lines)
            continue
        lines.append(f"graph {index} ({plan.graph.name}): {len(plan.graph.ops)} ops")
        lines += [f"  {line}" for line in _graph_lines(plan, len(report.plans) == 1)]
    return "\n".join(lines)


def _step_lines(report: StepReport) -> Iterator[str]:
    size = report.limit_bytes if report.limit.size is None else None
    yield f"{report.limit}{'' if size is None else f' ({format_bytes(size)})'}: {report.status}"
    if report.peak_bytes is None:
        yield f"  {report.reason}"
        yield from (f"  {line}" for line in report.at_peak)
    else:
        shown, weights = report.limit.format, sum(x.graph.parameter_bytes for x in report.plans)
        parameters = f", parameters {shown(weights)}" * (len(report.calls) == 1 and weights > 0)
        yield f"  predicted peak {shown(report.peak_bytes)}{parameters}"
        yield from (f"  {line}" for line in report.at_peak)
        yield f"  saved for backward {shown(report.saved_bytes or 0)}"
        yield f"  {_cost(report.extra_cost or 0, report.lower_bound)}"
    yield from (f"  note: {note}" for note in report.notes)


def _graph_lines(plan: Plan, alone: bool) -> Iterator[str]:
    graph, solution = plan.graph, plan.solution
    proved = solution.status is Status.OPTIMAL and solution.scope
    status = f"{solution.status} among {solution.scope}" if proved else solution.status
    solver = f"solver {solution.solver}" if solution.solver else "no solver needed"
    yield f"{solver}, cost {graph.cost_model}: {status}, {solution.seconds:.2f} s"
    if solution.schedule is not None:
        yield from _memory(plan)
        yield "runs again whole" if plan.is_run_again else _recomputed(graph, solution.schedule)
        if body := plan.body:
            yield f"each micro-batch {_recomputed(body.graph, body.solution.require())}"
        if graph.link and solution.transfers:
            sent = sum(graph.buffers[transfer.buffer].size for transfer in solution.transfers)
            count, rate = len(solution.transfers), format_bytes(int(1e9 * graph.link.bandwidth))
            yield f"offloads {format_bytes(sent)} in {count} tensors, at {rate}/s"
        if not alone:
            yield f"extra cost {solution.extra_cost:.2%} of its own"
    if plan.chunks > 1:
        yield f"runs its largest tensors in {plan.chunks} chunks"
    if plan.variants.freed:
        yield "each weight's gradient is handed over as soon as it is complete, and not kept"
    if plan.sizes:
        sizes = (f"{plan.variants.relations[name]} {n}" for name, n in plan.sizes.items())
        yield f"dynamic shapes: the figures hold for {', '.join(sizes)}"
    pins = Counter(op.pinned for op in graph.ops if op.pinned and op.target)
    yield from (f"pinned, {count} op{'s' * (count > 1)}: {why}" for why, count in pins.items())
    yield from (f"note: {note}" for note in (*plan.warnings, *plan.notes))


def _memory(plan: Plan) -> Iterator[str]:
    graph, solution = plan.graph, plan.solution
    plain = simulate(graph, plain_schedule(graph))
    op = next(op for op in graph.ops if op.name == solution.peak_op)
    place = ", ".join(filter(None, (op.name, op.module, op.source)))
    peak, saved = (format_bytes(size or 0) for size in (solution.peak_bytes, solution.saved_bytes))
    yield f"peak {peak} ({format_bytes(plain.peak_bytes)} with no recomputation), at {place}"
    yield f"saves {saved} of {format_bytes(plain.saved_bytes)}"


def _recomputed(graph: Graph, schedule: Schedule) -> str:
    repeats = Counter(schedule) - Counter(set(schedule))
    names = (graph.ops[op].target.removeprefix("aten.") for op in repeats.elements())
    kinds = Counter(name.removesuffix(".default").removesuffix(".Tensor") for name in names)
    listed = [f"{count} {kind}" for kind, count in kinds.most_common(_KINDS_SHOWN)]
    listed += ["..."] * (len(kinds) > _KINDS_SHOWN)
    ops = f"{kinds.total()} op{'s' * (kinds.total() > 1)}"
    return f"recomputes {ops}: {', '.join(listed)}" if kinds else "recomputes nothing"


def _cost(extra: float, bound: float) -> str:
    gap = f"at most {extra - bound:.2%} of the step from the best schedule of these graphs"
    return f"extra cost {extra:.2%}, lower bound {bound:.2%}: {gap}"
