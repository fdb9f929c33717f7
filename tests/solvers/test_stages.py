"""`checkmate` and `moccasin` against an enumeration of every schedule in stages."""

import random
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest

from acsolve import Buffer, Graph, InputError, Op, Status, simulate, solve
from acsolve.solvers.allowance import Allowance
from acsolve.solvers.builtin.checkmate import Checkmate
from acsolve.solvers.builtin.moccasin import Moccasin
from acsolve.solvers.conformance import check, graphs
from acsolve.solvers.protocol import Problem
from acsolve.solvers.stages.local import local_search
from experiments.papers.instances import checkmate_chain


def staged_schedules(graph):
    """Built from the end, with every choice of running again an op whose result is then read."""

    def before(stage, op, wanted, rest):
        if op < 0:
            yield from before(stage - 1, stage - 1, wanted, rest) if stage else [rest]
            return
        each = graph.ops[op]
        if op < stage:
            yield from before(stage, op - 1, wanted, rest)
        if op == stage or (not each.pinned and wanted & {*each.writes}):
            yield from before(stage, op - 1, wanted - {*each.writes} | {*each.reads}, (op, *rest))

    return before(len(graph.ops) - 1, len(graph.ops) - 1, frozenset(), ())


@cache
def outcomes(graph):
    runs = ((simulate(graph, schedule), schedule) for schedule in staged_schedules(graph))
    return {(run.peak_bytes, run.cost, max(Counter(steps).values())) for run, steps in runs}


def second_copy_graph():
    """Running op 0 again for `big` makes a second copy of `kept`, which op 4 then reads."""
    sizes = {"big": 6, "kept": 2, "a": 1, "wide": 7, "b": 1, "c": 5}
    buffers = tuple(Buffer(name, size, kept=name == "kept") for name, size in sizes.items())
    edges = [((), (0, 1)), ((0,), (2,)), ((2,), (3,)), ((0,), (4,)), ((4,), (5,)), ((1, 5), ())]
    return Graph(tuple(Op(f"op{i}", *edge, cost=1) for i, edge in enumerate(edges)), buffers)


SMALL = [
    second_copy_graph(),
    *(graphs.plain_graph(seed, ops=6, large=seed % 2 == 1) for seed in range(12)),
    *(graphs.training_graph(seed, 3, 3, large=seed % 2 == 1) for seed in range(6)),
    *(graphs.chain_graph(seed, 3, large=seed % 2 == 1) for seed in range(4)),
]


@pytest.mark.parametrize(
    ("solver", "executions"),
    [(Checkmate(), 99), (Moccasin(method="paper"), 2), (Moccasin(3), 3)],
    ids=str,
)
def test_proofs_agree_with_enumeration(solver, executions):
    recomputed = 0
    for graph in SMALL:
        plans = {(peak, cost) for peak, cost, most in outcomes(graph) if most <= executions}
        lowest, plain = min(plans)[0], min(plans, key=lambda plan: plan[::-1])[0]
        for limit in {peak - short for peak, _ in plans if peak <= plain for short in (0, 1)} - {0}:
            answer = solver.solve(Problem(graph, "peak", limit))
            run = simulate(graph, answer.schedule)
            if limit < lowest:
                assert (answer.status, run.peak_bytes) == (Status.INFEASIBLE, lowest), graph
            else:
                best = min(cost for peak, cost in plans if peak <= limit)
                assert (answer.status, run.cost) == (Status.OPTIMAL, best), (graph, limit)
                assert run.peak_bytes <= limit
                recomputed += best > graph.base_cost
        run = simulate(graph, solve(graph, peak="min", solver=solver).schedule)
        assert (run.peak_bytes, run.cost) == min(plans), graph
    assert recomputed >= 10


@pytest.mark.parametrize("executions", [2, 3])
def test_the_first_phase_reaches_the_lowest_peak_of_its_class(executions):
    for graph in SMALL[1:]:
        lowest = min(peak for peak, _, most in outcomes(graph) if most <= executions)
        schedule = local_search(graph, executions, lowest, Allowance())
        assert schedule in set(staged_schedules(graph))
        assert max(Counter(schedule).values()) <= executions
        assert simulate(graph, schedule).peak_bytes == lowest


def test_moccasin_has_a_plan_for_a_dense_graph_that_is_no_chain():
    draw, count = random.Random(0), 150
    reads = [draw.sample(range(max(0, op - 60), op), min(op, 3)) for op in range(count)]
    ops = (Op(f"op{op}", tuple(reads[op]), (op,), draw.randint(1, 99)) for op in range(count))
    graph = Graph(tuple(ops), tuple(Buffer(f"b{op}", draw.randint(1, 99)) for op in range(count)))
    assert solve(graph, peak=0.85, solver="rotor").status is Status.UNSUPPORTED
    assert solve(graph, peak=0.85, solver="moccasin", effort=0.05).require()


def test_rounding_conforms():
    assert check(Checkmate("rounding"))[Status.FEASIBLE]


def test_moccasin_needs_a_third_execution_where_checkmate_takes_one():
    graph = checkmate_chain()
    assert solve(graph, peak="4B", solver="moccasin").status is Status.INFEASIBLE
    assert len(solve(graph, peak="4B", solver=Moccasin(3), effort=0.1).schedule) == 26


@pytest.mark.parametrize("solver", ["checkmate", "moccasin"])
def test_a_large_graph_is_refused(solver):
    solution = solve(graphs.chain_graph(0, layers=600), peak=0.5, solver=solver)
    assert solution.status is Status.UNSUPPORTED
    assert "1,201 ops" in solution.reason


@pytest.mark.parametrize("solver", ["checkmate", "moccasin"])
def test_costs_beyond_64_bits_give_no_wrong_answer(solver):
    chain = checkmate_chain()
    ops = tuple(replace(op, cost=2**62 + index) for index, op in enumerate(chain.ops))
    solution = solve(replace(chain, ops=ops), peak="9B", solver=solver)
    assert solution.reason.endswith("62 bits") or len(solution.schedule) == 18


@pytest.mark.parametrize(
    "make", [lambda: Checkmate("lp"), lambda: Moccasin(1), lambda: Moccasin(2.5)]
)
def test_bad_options_are_refused(make):
    with pytest.raises(InputError):
        make()
