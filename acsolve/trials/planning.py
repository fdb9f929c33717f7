"""The part of a trial that needs no torch: a fair clock for solvers, and stored graphs."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from acsolve.analysis.plans import score_recorded
from acsolve.core.budget import Limit
from acsolve.core.errors import AcsolveError, InputError
from acsolve.core.graph import Graph
from acsolve.core.link import Link
from acsolve.core.schedule import Schedule
from acsolve.core.solution import Solution, Status
from acsolve.formats.load import load
from acsolve.solvers import builtin, registry
from acsolve.solvers.builtin import rotor
from acsolve.solvers.chains import chain_of
from acsolve.solvers.conformance.graphs import chain_graph
from acsolve.solvers.flow import frontier
from acsolve.solvers.solve import solve, solve_within
from acsolve.trials.config import Trial
from acsolve.trials.folder import digest_of
from acsolve.trials.progress import GraphPlan, Progress
from acsolve.trials.record import Predicted
from acsolve.trials.rivals import RECORDED

_NANOSECONDS = 10**9  # in a second. They are the cost models' unit


def plan_file(trial: Trial) -> Iterator[Progress]:
    assert trial.graph is not None
    stored = stored_graph(Path(trial.graph).expanduser(), trial.index, trial.rank)
    graph = _with_link(stored, trial)
    state = Progress.first(trial).then("solving", graph_digest=digest_of(stored), **sizes([graph]))
    yield state
    if trial.solver_name == RECORDED:
        yield _as_recorded(graph, state)
        return
    with solver_clock(trial) as times:
        solution = solve(graph, **trial.problem())
    plan = GraphPlan(graph, solution.schedule, transfers=solution.transfers)
    predicted = Predicted(limit_bytes=solution.limit_bytes)
    if solution.schedule is not None:
        predicted = Predicted(
            peak_bytes=solution.peak_bytes,
            saved_bytes=solution.saved_bytes,
            extra_cost=solution.extra_cost,
            lower_bound=solution.lower_bound,
            extra_flops=extra_flops([graph], [(graph, solution.schedule)]),
            limit_bytes=solution.limit_bytes,
            **offloaded([plan]),
        )
    yield replace(state, plans=(plan,)).done(
        status=solution.status,
        scope=solution.scope,
        reason=_why_not(solution),
        predicted=predicted,
        **times,
    )


def _as_recorded(graph: Graph, state: Progress) -> Progress:
    """Score the plan that came with the graph, as any other is scored."""
    if (recorded := graph.recorded) is None:
        return state.done(status=Status.UNSUPPORTED, reason="the graph holds no recorded plan")
    seen = score_recorded(graph)
    notes = (f"The plan is {recorded.planner}'s", *filter(None, [recorded.note]))
    plan = GraphPlan(graph, recorded.schedule, notes, recorded.transfers)
    predicted = Predicted(
        peak_bytes=None if graph.partial else seen.peak_bytes,
        saved_bytes=seen.saved_bytes,
        extra_cost=seen.extra_cost,
        extra_flops=extra_flops([graph], [(graph, recorded.schedule)]),
        budget=recorded.budget,
        **offloaded([plan]),
    )
    return replace(state, plans=(plan,)).done(status=Status.FEASIBLE, predicted=predicted)


def _with_link(graph: Graph, trial: Trial) -> Graph:
    """The keys for offloading change the graph's link, or give it one."""
    if (far := trial.make_offload()) is None:
        return graph
    if far.bandwidth is None:
        if graph.link is None:
            raise InputError(f"{trial.graph}: has no link, so offload needs offload_bandwidth")
        return replace(graph, link=replace(graph.link, capacity=far.capacity))
    if graph.cost_model == "flops":
        raise InputError(f"{trial.graph}: offload_bandwidth needs costs in time, not in FLOPs")
    figures: dict[str, Any] = {"capacity": far.capacity, "bandwidth": far.bandwidth / _NANOSECONDS}
    return replace(graph, link=replace(graph.link, **figures) if graph.link else Link(**figures))


def offloaded(plans: Sequence[GraphPlan]) -> dict[str, Any]:
    """What a record says of its transfers: nothing, unless a graph has a link."""
    if not any(plan.graph.link for plan in plans):
        return {}
    sent = [plan.graph.buffers[t.buffer].size for plan in plans for t in plan.transfers]
    return {"offloaded_bytes": sum(sent), "transfers": len(sent)}


@contextmanager
def solver_clock(trial: Trial) -> Iterator[dict[str, float]]:
    """Time a solve that neither loads its back end nor finds work left by an earlier trial."""
    solver = registry.get(trial.make_solver())
    if type(solver).__module__.startswith(builtin.__name__) and trial.limit:
        limit = Limit.parse(**{trial.limit.kind: 0.7})
        solve_within(chain_graph(0, layers=6), limit, solver, 0.01, quick=False)
    for remembered in (frontier, chain_of, rotor.table_of):
        remembered.cache_clear()
    times: dict[str, float] = {}
    wall, processor = time.perf_counter(), _processor_time()
    yield times
    times["solve_seconds"] = time.perf_counter() - wall
    times["solve_cpu_seconds"] = _processor_time() - processor


def sizes(graphs: Sequence[Graph]) -> dict[str, Any]:
    """What a record says of its graphs."""
    return {
        "ops": sum(len(graph.ops) for graph in graphs),
        "parameter_bytes": sum(graph.parameter_bytes for graph in graphs),
        "cost_model": next((graph.cost_model for graph in graphs), ""),
    }


def _why_not(solution: Solution) -> str:
    try:
        solution.require()
    except AcsolveError as error:
        return solution.reason if solution.status is Status.UNSUPPORTED else str(error)
    return ""


def extra_flops(graphs: Sequence[Graph], plans: Sequence[tuple[Graph, Schedule]]) -> float | None:
    """What `plans` run beyond `graphs`, which they may have chunked."""
    once = sum(op.flops for graph in graphs for op in graph.ops)
    planned = sum(graph.ops[op].flops for graph, schedule in plans for op in schedule)
    return planned / once - 1 if once else None


@lru_cache(maxsize=4)
def stored_graph(path: Path, index: int | None, rank: int | None) -> Graph:
    return load(path, index=index, rank=rank)


def _processor_time() -> float:
    others = os.times()  # CBC runs as a program of its own
    return time.process_time() + others.children_user + others.children_system
