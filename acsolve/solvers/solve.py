"""`solve`: state the problem, ask a solver, and have its answer judged."""

import time
from dataclasses import replace

from acsolve.core.budget import Amount, Kind, Limit
from acsolve.core.errors import InputError
from acsolve.core.graph import Graph
from acsolve.core.link import Link
from acsolve.core.schedule import plain_schedule, without_unread
from acsolve.core.simulate import simulate
from acsolve.core.solution import Solution, Status
from acsolve.core.updates import guarded
from acsolve.solvers import flow, peak_search, registry
from acsolve.solvers.allowance import check_work
from acsolve.solvers.judge import judge, replay
from acsolve.solvers.protocol import ALL_SCHEDULES, Answer, Problem, Solver


def solve(
    graph: Graph,
    *,
    budget: Amount | None = None,
    peak: Amount | None = None,
    solver: str | Solver = "auto",
    effort: float = 1.0,
    time_limit: float | None = None,
    link: Link | None = None,
) -> Solution:
    """The cheapest schedule that `solver` finds within a `budget` or a `peak`.

    `effort` scales a deterministic amount of work. `time_limit`, in seconds, lets the solver use
    all of that time instead. With a `link`, or one in the graph, saved buffers may be offloaded.
    """
    if link and isinstance(graph, Graph):
        graph = replace(graph, link=link)
    return solve_within(graph, Limit.parse(budget, peak), solver, effort, time_limit, quick=False)


def solve_within(
    graph: Graph,
    limit: Limit,
    solver: str | Solver = "auto",
    effort: float = 1.0,
    time_limit: float | None = None,
    quick: bool = True,
) -> Solution:
    """`solve` as a training job calls it: `quick`, unless it was given more effort or time."""
    if not isinstance(graph, Graph):
        raise InputError(
            f"solve takes a Graph, not a {type(graph).__name__}: "
            "get one from acsolve.capture or acsolve.load"
        )
    check_work(effort, time_limit)
    method, name = registry.get(solver), registry.name_of(solver)
    if reason := _obstacle(graph, limit.kind, method):
        return Solution(Status.UNSUPPORTED, name, limit.kind, limit.size, reason=reason)
    start = time.perf_counter()
    quick = quick and effort <= 1 and time_limit is None
    problem = Problem(graph, limit.kind, _in_bytes(graph, limit), effort, time_limit, quick)
    solution = judge(problem, ask(method, problem), name, limit.lowest)
    return replace(solution, seconds=time.perf_counter() - start)


def ask(solver: Solver, problem: Problem) -> Answer:
    """The solver's answer, not yet judged. A `budget` solver meets a peak by the shared search."""
    if reason := _obstacle(problem.graph, problem.kind, solver):
        return Answer(Status.UNSUPPORTED, reason=reason)
    graph = problem.graph
    if graph.link and not (
        getattr(solver, "offloads", False) and problem.kind == "peak" and graph.boundary is not None
    ):
        answer = ask(solver, replace(problem, graph=replace(graph, link=None)))
        narrower = isinstance(answer, Answer) and answer.scope and problem.kind == "peak"
        return (
            replace(answer, scope=f"{answer.scope}, with nothing offloaded") if narrower else answer
        )
    if graph.has_updates and not getattr(solver, "takes_updates", False):
        return _ask_around_updates(solver, problem)
    if problem.kind in solver.limits:
        return solver.solve(problem)
    return peak_search.search(solver, problem)


def _ask_around_updates(solver: Solver, problem: Problem) -> Answer:
    """Ask about a graph whose pins and edges keep the rule for updates, and which has none."""
    unplanned = plain_schedule(problem.graph)
    if problem.used(simulate(problem.graph, unplanned)) <= problem.limit:
        return Answer(Status.OPTIMAL, unplanned, ALL_SCHEDULES)
    graph, order = guarded(problem.graph)
    plain = replace(graph, ops=tuple(replace(op, updates=()) for op in graph.ops))
    asked = replace(problem, graph=plain)
    answer = ask(solver, asked)
    if schedule := replay(asked, answer, registry.name_of(solver))[0]:
        # Transfers name steps, so a schedule that has them is left as long as it is.
        schedule = schedule if answer.transfers else without_unread(plain, schedule)
        answer = replace(answer, schedule=tuple(order[op] for op in schedule))
    if graph == problem.graph or not answer.scope:
        return answer
    return replace(answer, scope=f"{answer.scope}, with backward run once")


def budget_range(graph: Graph) -> tuple[int, int]:
    """The saved bytes that budgets 0 and 1 stand for."""
    return graph.budget_range or (
        flow.frontier(graph).fewest.saved_bytes,
        simulate(graph, plain_schedule(graph)).saved_bytes,
    )


def _in_bytes(graph: Graph, limit: Limit) -> int:
    if limit.fraction is None:
        return limit.size or 0
    if limit.kind == "budget":
        return limit.between(*budget_range(graph)) or 0
    return limit.between(0, simulate(graph, plain_schedule(graph)).peak_bytes) or 0


def _obstacle(graph: Graph, kind: Kind, solver: Solver) -> str:
    """Why the solver cannot be asked at all, if it cannot."""
    if graph.partial and (kind == "peak" or not getattr(solver, "takes_partial", False)):
        return (
            f"the graph is only a knapsack ({graph.partial}), "
            "so give a budget to greedy, dp, hirschberg or ilp"
        )
    if graph.boundary is None and (kind == "budget" or "peak" not in solver.limits):
        return (
            "the graph has no boundary between forward and backward, and so no saved tensors: "
            "give a peak to auto or anneal"
        )
    if kind not in solver.limits and "budget" not in solver.limits:
        return "it plans for a peak, not for saved bytes: give peak=, or use auto, mincut or milp"
    return ""
