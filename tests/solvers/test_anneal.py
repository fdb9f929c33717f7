"""`anneal` and `auto`, as users call them."""

import _thread
import os
import subprocess
import sys
import threading
import time
from dataclasses import replace
from functools import partial

import pytest

from acsolve import BudgetError, Buffer, Graph, InputError, Op, Status, simulate, solve
from acsolve.core.budget import Limit
from acsolve.core.schedule import without_unread
from acsolve.solvers import get
from acsolve.solvers.conformance.graphs import chain_graph, plain_graph, training_graph
from acsolve.solvers.conformance.oracles import best_for_peak
from acsolve.solvers.solve import solve_within

anneal = partial(solve, solver="anneal")


def residual_network(layers, cheap=1):
    """Each layer widens fourfold, applies a cheap function, narrows, and adds its input."""
    ops, buffers = [], []

    def add(reads, size, cost, kept=False, pinned=""):
        ops.append(Op(f"op{len(ops)}", reads, (len(ops),), cost, pinned=pinned))
        buffers.append(Buffer(ops[-1].name, 100 * size, kept=kept))
        return len(ops) - 1

    x, tapes = add((), 10, cheap), []
    for _ in range(layers):
        wide = add((x,), 40, 20)
        active = add((wide,), 40, cheap)
        tapes.append((x, wide, active))
        x = add((x, add((active,), 10, 20)), 10, cheap)
    grad = boundary = add((x,), 10, 0, pinned="the boundary")
    for x, wide, active in reversed(tapes):
        add((grad, active), 1, 20, kept=True)
        inner = add((add((grad,), 40, 20), wide), 40, cheap)
        add((inner, x), 1, 20, kept=True)
        grad = add((grad, add((inner,), 10, 20)), 10, cheap)
    return Graph(tuple(ops), tuple(buffers), boundary)


@pytest.mark.parametrize("seed", range(10))
def test_it_finds_the_optimum_of_small_graphs(seed):
    for graph in (training_graph(seed), plain_graph(seed), chain_graph(seed, large=True)):
        for peak in (0.95, 0.8):
            solution = anneal(graph, peak=peak)
            found = solution.schedule and simulate(graph, solution.schedule).cost - graph.base_cost
            assert found == pytest.approx(best_for_peak(graph, solution.limit_bytes))


@pytest.mark.parametrize(("slots", "steps"), [(3, 45), (4, 26), (5, 22), (7, 20), (9, 18)])
def test_it_reaches_the_published_optima_of_checkmates_chain(slots, steps):
    reads = [(), *((i - 1,) for i in range(1, 9)), *((i - 1, 16 - i) for i in range(9, 17))]
    ops = tuple(Op(f"op{i}", reads[i], (i,), 1) for i in range(17))
    graph = Graph(ops, tuple(Buffer(op.name, 1) for op in ops))
    assert len(anneal(graph, peak=f"{slots}B").require()) == steps


def test_falling_caps_are_met_near_the_lower_bound_and_cost_more_and_more():
    graph = residual_network(12)
    plans = [anneal(graph, peak=peak) for peak in (0.9, 0.7, 0.5, 0.4, 0.3, 0.25)]
    assert all(plan.peak_bytes <= plan.limit_bytes for plan in plans)
    assert [plan.extra_cost for plan in plans] == sorted(plan.extra_cost for plan in plans)
    assert all(plan.extra_cost < plan.lower_bound + 0.03 for plan in plans)


def test_a_plan_depends_only_on_its_input_and_seed():
    graph = residual_network(10)
    plans = [solve(graph, peak=0.17, solver=get("anneal", seed=s)) for s in (0, 0, -1, 10**30)]
    assert plans[0] == plans[1]
    assert len({plan.require() for plan in plans}) > 1


@pytest.mark.slow
def test_kernels_give_the_same_plan_freshly_compiled_and_from_the_cache(tmp_path):
    residual_network(10).save(path := tmp_path / "graph.json")
    script = "import sys, acsolve as a; print(a.solve(a.load(sys.argv[1]), peak=0.17).require())"
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    plan = partial(subprocess.check_output, [sys.executable, "-c", script, path], env=env)
    fresh = plan()
    assert list(tmp_path.rglob("*.nbc"))
    assert plan() == fresh


@pytest.mark.parametrize("solver", ["anneal", "auto"])
def test_the_lowest_peak_that_an_error_names_can_be_had(solver):
    graph = residual_network(8)
    with pytest.raises(BudgetError) as error:
        solve(graph, peak=0.1, solver=solver).require()
    lowest = solve(graph, peak="min", solver=solver)
    assert lowest.peak_bytes == error.value.lowest_bytes
    assert lowest.schedule == without_unread(graph, lowest.schedule)
    assert solve_within(graph, Limit("peak", lowest.peak_bytes), solver).require()  # as a job does


def test_free_ops_are_not_repeated_or_moved_for_nothing():
    graph = residual_network(12, cheap=0)
    plain = simulate(graph, range(len(graph.ops))).peak_bytes
    solution = anneal(graph, peak=f"{plain - 2 * 4000}B")
    assert solution.status is Status.OPTIMAL
    assert len(solution.schedule) == len(graph.ops) + 2
    assert list(dict.fromkeys(solution.schedule)) == list(range(len(graph.ops)))


@pytest.mark.parametrize(("cost", "size"), [(10**15, 10**9), (10**30, 10**20), (0, 1)])
def test_units_do_not_matter(cost, size):
    graph = residual_network(6)
    scaled = replace(
        graph,
        ops=tuple(replace(op, cost=op.cost * cost) for op in graph.ops),
        buffers=tuple(replace(buffer, size=buffer.size * size) for buffer in graph.buffers),
    )
    expected = anneal(graph, peak=0.45).extra_cost if cost else 0
    assert anneal(scaled, peak=0.45).extra_cost == pytest.approx(expected)


@pytest.mark.parametrize("ops", [0, 1])
def test_a_graph_with_nothing_to_choose(ops):
    graph = Graph((Op("only", (), (0,), 1),)[:ops], (Buffer("result", 8),)[:ops])
    assert solve(graph, peak="min").peak_bytes == 8 * ops


def test_a_tiny_effort_still_meets_the_cap():
    assert anneal(residual_network(12), peak=0.25, effort=1e-6).require()


def test_a_time_limit_ends_any_effort():
    assert anneal(residual_network(4), peak=0.5, effort=1e9, time_limit=1).require()


def test_ctrl_c_stops_it():
    graph = residual_network(12)
    anneal(graph, peak=0.5, effort=0.01)
    timer = threading.Timer(0.2, _thread.interrupt_main)
    deadline = time.monotonic() + 60
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        anneal(graph, peak=0.2, effort=1e9, time_limit=60)
    assert time.monotonic() < deadline - 30


def test_a_seed_must_be_a_whole_number():
    with pytest.raises(InputError, match="seed='a' is not a whole number"):
        get("anneal", seed="a")


@pytest.mark.parametrize(
    "graph", [residual_network(6), chain_graph(2, 40), training_graph(1, 20, 20)], ids=repr
)
def test_auto_is_no_worse_than_any_fast_solver(graph):
    limits = [{"peak": peak} for peak in (0.8, 0.5, 0.35, 0.2)] + [{"budget": 0.3}, {"budget": 0.6}]
    for limit in limits:
        auto = solve(graph, **limit)
        for name in ("anneal", "mincut", "greedy", "dp", "chen", "revolve", "rotor"):
            rival = solve(graph, solver=name, **limit)
            if rival.schedule:
                assert auto.schedule and auto.extra_cost <= rival.extra_cost, (name, limit)
