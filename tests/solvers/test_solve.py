import subprocess
import sys
from dataclasses import dataclass
from typing import ClassVar

import pytest

from acsolve import (
    BudgetError,
    Buffer,
    Graph,
    InputError,
    Op,
    ScheduleError,
    Status,
    simulate,
    solve,
)
from acsolve.solvers import SAVED_SETS, Answer, registry
from acsolve.solvers.conformance.graphs import plain_graph, training_graph
from acsolve.solvers.conformance.oracles import best_for_budget, best_for_peak


@dataclass(frozen=True)
class Says:
    answer: object
    limits: ClassVar = ("budget", "peak")

    def solve(self, problem):
        return self.answer


def layers(count=8):
    """Each layer widens its input tenfold and narrows it again. Backward reads both."""
    buffers, ops = [Buffer("x", 100, "input")], []

    def add(name, reads, size, **options):
        buffers.append(Buffer(name, size))
        ops.append(Op(name, reads, (len(buffers) - 1,), 10, **options))
        return len(buffers) - 1

    for i in range(count):
        add(f"narrow{i}", (add(f"wide{i}", (2 * i,), 1000),), 100)
    gradient = add("boundary", (2 * count,), 100, pinned="the boundary")
    for i in reversed(range(count)):
        gradient = add(f"back{i}", (gradient, 2 * i, 2 * i + 1), 100)
    return Graph(tuple(ops), tuple(buffers), boundary=2 * count)


@pytest.mark.parametrize("solver", ["mincut", "milp", "dp"])
def test_a_budget_solver_finds_the_valley_that_neither_end_of_the_budget_reaches(solver):
    graph = layers()
    assert min(solve(graph, budget=end, solver=solver).peak_bytes for end in (0, 1)) > 7000
    solution = solve(graph, peak=3000, solver=solver)
    assert solution.peak_bytes == simulate(graph, solution.schedule).peak_bytes <= 3000
    assert 0 < solution.lower_bound <= solution.extra_cost


@pytest.mark.parametrize("solver", ["mincut", "greedy"])
def test_the_lowest_peak_that_an_error_names_can_be_asked_for(solver):
    for graph in layers(), *map(training_graph, range(10)):
        lowest = solve(graph, peak="min", solver=solver)
        with pytest.raises(BudgetError, match=lowest.peak_op) as error:
            solve(graph, peak="1B", solver=solver).require()
        assert error.value.lowest_bytes == lowest.peak_bytes
        assert solve(graph, peak=f"{lowest.peak_bytes}B", solver=solver).schedule


def test_an_ample_peak_recomputes_nothing():
    solution = solve(layers(), peak=1, solver="greedy")
    assert (solution.status, solution.extra_cost) == ("optimal", 0)


def test_proofs_that_solve_adds_are_true():
    seen = set()
    for graph in map(training_graph, range(25)):
        for limit in range(1, 20, 3):
            pair = best_for_budget(graph, limit)
            for kind, best in ("peak", best_for_peak(graph, limit)), ("budget", pair and pair[0]):
                solution = solve(graph, solver="greedy", **{kind: f"{limit}B"})
                seen.add((kind, solution.status))
                if solution.status == "infeasible":
                    assert best is None
                if solution.status == "optimal":
                    assert solution.extra_cost == solution.lower_bound == best / graph.base_cost
    assert seen >= {(kind, s) for kind in ("budget", "peak") for s in ("optimal", "infeasible")}


def test_a_plan_over_the_limit_is_withheld_whatever_its_solver_says():
    graph = layers()
    boast = Says(Answer(Status.OPTIMAL, tuple(range(len(graph.ops))), SAVED_SETS))
    solution = solve(graph, budget=0.5, solver=boast)
    assert (solution.status, solution.schedule, solution.lowest_bytes) == ("unknown", None, 8700)


@pytest.mark.parametrize("schedule", [(0, 1), (0, 99), ("wide0",), 3])
def test_an_invalid_schedule_is_blamed_on_its_solver(schedule):
    with pytest.raises(ScheduleError, match="solver 'says' gave an invalid schedule"):
        solve(layers(), solver=Says(Answer(Status.FEASIBLE, schedule)))


@pytest.mark.parametrize(
    ("graph", "options", "cause"),
    [
        (plain_graph(0), {"budget": 0.5}, "no boundary"),
        (plain_graph(0), {"peak": 0.9, "solver": "mincut"}, "no boundary"),
        (layers(), {"budget": 0.5, "solver": "anneal"}, "plans for a peak"),
    ],
)
def test_unsupported_comes_with_its_reason(graph, options, cause):
    solution = solve(graph, **options)
    assert solution.status == "unsupported"
    with pytest.raises(InputError, match=cause):
        solution.require()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"graph": "llama.json"}, "takes a Graph, not a str"),
        ({"effort": 0}, "effort=0"),
        ({"effort": float("nan")}, "effort=nan"),
        ({"time_limit": -1}, "time_limit=-1"),
        ({"time_limit": "10"}, "time_limit='10'"),
        ({"solver": "best"}, "unknown solver 'best': choose from .*milp"),
        ({"solver": Says}, "a name or a solver object"),
        ({"solver": Says((0, 1))}, "must return an Answer"),
    ],
)
def test_bad_input_names_the_cause(options, cause):
    with pytest.raises(InputError, match=cause):
        solve(**{"graph": layers()} | options)


def test_looking_up_solvers_loads_no_back_end():
    script = (
        "import sys; from acsolve import solve, knapsack; from acsolve.solvers import get\n"
        "for name in 'greedy', 'dp', 'hirschberg', 'ilp', 'mincut', 'milp': get(name)\n"
        "print({'torch', 'ortools', 'pulp', 'numba', 'scipy', 'networkx'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_a_plugin_that_refuses_a_value_is_named(monkeypatch):
    def picky(stride):
        raise ValueError("stride must be positive")

    monkeypatch.setattr(registry, "_load", lambda name: picky)
    with pytest.raises(InputError, match=r"'picky' refuses .* stride must be positive"):
        registry.get("picky", stride=0)
