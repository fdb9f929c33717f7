"""What is known of each case: PyTorch's plan, the best plan, the best bound, and if it is open."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import msgspec

from acsolve import Graph, Schedule, Transfer, schedule_from_saved, simulate
from acsolve.corpus.case import Case, cases_of
from acsolve.solvers.moments import stronger_bound
from acsolve.trials import record
from experiments.corpus import tracks

CLOSED, SETTLED = 0.005, 0.001  # of the step, from the bound. A settled bound is left as it is
STRONG = ("auto", "checkmate", "rockmate")


def first_cases(graph: Graph, partitions: Iterable[frozenset[int]]) -> tuple[Case, ...]:
    """Fix the limits, and give each the cheapest of PyTorch's partitions that fits."""
    forward = {b for op in graph.ops[: graph.boundary] for b in op.writes}
    # A sharded weight is either held for backward or gathered again, as FSDP offers.
    weights = {b for op in graph.ops if op.target == tracks.GATHERED for b in op.writes}
    choices = {saved & forward - weights for saved in partitions}
    plans = {schedule_from_saved(graph, s | held) for s in choices for held in (set(), weights)}
    runs = sorted(
        ((simulate(graph, plan), plan) for plan in plans), key=lambda x: (x[0].cost, x[1])
    )
    return tuple(
        replace(case, pytorch=next((p for run, p in runs if run.peak_bytes <= case.limit), ()))
        for case in cases_of(graph, tracks.GRAPHS[graph.name].track)
    )


def with_bound(graph: Graph, case: Case, seconds: float) -> Case:
    """The best plan shows the moments that matter, so a case needs one first."""
    if not case.schedule or graph.link or case.best - case.bound <= SETTLED:
        return case
    bound = stronger_bound(graph, case.limit, case.schedule, seconds)
    return replace(case, bound=max(case.bound, bound / graph.base_cost))


def with_runs(graph: Graph, case: Case, folder: Path) -> Case:
    """Take the cheapest plan of a benchmark's runs, and see whether they close the case."""
    strong = []
    for path in sorted(folder.glob(f"records/{case.graph}-*.json")):
        run = record.load(path)
        if run.config["peak"] != f"{case.limit}B":
            continue
        if run.succeeded:
            case = offered(graph, case, run.plans[0].schedule, run.plans[0].transfers)
        if run.solver in STRONG and run.status != "unsupported":
            strong.append(run.succeeded and run.predicted.extra_cost - case.bound <= CLOSED)
    return replace(case, closed=all(strong)) if len(strong) > 1 else case


def offered(graph: Graph, case: Case, schedule: Schedule, transfers: tuple[Transfer, ...]) -> Case:
    """The case with this plan, if it fits and is cheaper."""
    run = simulate(graph, schedule, transfers)
    if run.peak_bytes <= case.limit and run.extra_cost < case.best:
        return replace(case, schedule=schedule, transfers=transfers, best=run.extra_cost)
    return case


def as_stored(case: Case) -> dict[str, object]:
    """JSON has no infinity, which is the cost of no plan."""
    return {k: v for k, v in msgspec.to_builtins(case).items() if k != "best" or case.schedule}
