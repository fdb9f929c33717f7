"""A step's report in five plain lines, by submodule and not by op."""

import math
import re
from collections import Counter

from acsolve.core.simulate import simulate
from acsolve.planning.plan import Plan
from acsolve.planning.report import StepReport, describe_parts

_KINDS = {
    "norms": r"norm|^ln",
    "attention": r"att[en]|mixer",
    "MLP": r"mlp|ffn|feed_?forward|^ff$|expert|moe|intermediate|^fc\d",
    "logits": r"head|logit",
}
_OTHER, _SHOWN = "the rest", 4


def summary(report: StepReport) -> list[str]:
    """For a step that has plans which fit."""
    limit = report.limit
    is_named = (report.asked or limit).size is not None
    room = f" ({limit.format(report.limit_bytes)})" if report.limit_bytes and not is_named else ""
    used = report.peak_bytes if limit.kind == "peak" else report.saved_bytes
    parts = f": {describe_parts(report.peak_parts, limit)}" * bool(report.peak_parts)
    extra = f"{report.extra_cost or 0:.1%} of a step, where checkpointing every layer adds"
    return [
        f"Limit: {report.asked or limit}{room}. Predicted: {limit.format(used or 0)}{parts}.",
        _saved_and_recomputed(report),
        f"Extra work: {extra} {report.checkpointing_cost:.1%}, by the cost model.",
        f"Not counted: {_not_counted(report)}.",
        _batch_advice(report),
    ]


def _saved_and_recomputed(report: StepReport) -> str:
    saved, cost, again = Counter[str](), Counter[str](), Counter[str]()
    for plan, calls in _counted(report.calls):
        graph, schedule = plan.graph, plan.solution.require()
        turn, runs = schedule.index(graph.boundary), Counter(schedule)
        for life in () if plan.is_run_again else simulate(graph, schedule).lifetimes:
            if life.start < turn < life.end and not graph.buffers[life.buffer].kept:
                saved[_kind(graph.ops[schedule[life.start]].module)] += (
                    calls * graph.buffers[life.buffer].size
                )
        for index, op in enumerate(graph.ops[: graph.boundary]):
            cost[_kind(op.module)] += calls * op.cost
            again[_kind(op.module)] += calls * op.cost * (runs[index] - 1 + plan.is_run_again)
    held = describe_parts(tuple((+saved).most_common(_SHOWN)), report.limit) or "nothing"
    shares = (f"{size / cost[kind]:.0%} of {kind}" for kind, size in (+again).most_common(_SHOWN))
    chunks = max(report.chunks, *(plan.chunks for plan in report.calls), 1)
    notes = f" The logits are computed in {chunks} chunks, and not saved." * (chunks > 1)
    for count, body in ((x.variant.batches, x.body) for x in report.plans if x.body):
        extra = body.solution.extra_cost or 0
        notes += f" It runs as {count} micro-batches, inside which recomputation adds {extra:.1%}."
    on_host = {"saved tensors": report.offloaded_bytes, "weights": report.streamed_bytes}
    if listed := describe_parts(tuple((+Counter(on_host)).items()), report.limit):
        notes += f" It offloads {listed} to the host."
    return f"Saved for backward: {held}. Recomputed: {', '.join(shares) or 'nothing'}.{notes}"


def _counted(calls: tuple[Plan, ...]) -> list[tuple[Plan, int]]:
    plans = {id(plan): plan for plan in calls}
    return [(plans[key], count) for key, count in Counter(map(id, calls)).items()]


def _kind(module: str) -> str:
    """Of the layer's child that a module's path leads through."""
    name = re.split(r"(?:^|\.)\d+\.", module, maxsplit=1)[-1].partition(".")[0]
    known = (kind for kind, pattern in _KINDS.items() if re.search(pattern, name.lower()))
    return next(known, name if name and not name.isdigit() else _OTHER)


def _not_counted(report: StepReport) -> str:
    if not report.limit.whole:
        return "weights, inputs, optimizer state, and whatever is allocated outside the model"
    if report.counts_outside:
        return "CUDA's own context, and buffers that libraries take without PyTorch, such as NCCL's"
    state = "" if report.resident.state else "an optimizer's state until it has stepped, "
    return f"{state}other models, and whatever is allocated outside this one"


def _batch_advice(report: StepReport) -> str:
    batch, size = report.batch, report.roomy_batch
    if not (report.extra_cost and batch):
        return (
            "Nothing is recomputed at this batch size."
            if not report.extra_cost
            else "A smaller input would recompute less."
        )
    if not size:
        return "Even a batch of 1 would need recomputation, at this length."
    steps = math.ceil(batch / (size := min(size, max(batch - 1, 1))))
    return f"Nothing would be recomputed at a batch of about {size}, accumulated {steps} times."
