"""`auto`'s exact last step."""

import pytest

import acsolve
from acsolve import Buffer, Graph, Op
from acsolve.core.budget import Limit
from acsolve.solvers.allowance import Allowance
from acsolve.solvers.attempt import Attempt
from acsolve.solvers.builtin import auto
from acsolve.solvers.polish import polished
from acsolve.solvers.protocol import Problem
from acsolve.solvers.solve import solve_within

SIZES, COSTS = (6, 5, 5), (9, 7, 7)
# A knapsack of 10 at the boundary. The graph's order has the reads wait for the boundary's scratch.
KNAPSACK = Graph(
    (
        *(Op("make", (), (i,), cost) for i, cost in enumerate(COSTS)),
        Op("boundary", (), (3,), scratch=6, pinned="caller"),
        *(Op("read", (i, 3)) for i in range(3)),
    ),
    (*(Buffer("item", size) for size in SIZES), Buffer("g", 0)),
    boundary=3,
)


def test_it_packs_the_knapsack_that_greed_gets_wrong_in_the_order_of_the_plan():
    problem = Problem(KNAPSACK, "peak", 16)
    greedy = Attempt.of(problem, (2, 1, 0, 3, 4, 2, 6, 1, 5))
    best = polished(problem, greedy, 0, Allowance())
    assert (greedy.excess, greedy.extra_cost, best.excess, best.extra_cost) == (0, 14, 0, 9)
    assert tuple(dict.fromkeys(best.schedule)) == (2, 1, 0, 3, 4, 6, 5)


@pytest.mark.parametrize(
    ("work", "expected"), [({}, False), ({"effort": 2}, True), ({"time_limit": 60}, True)]
)
def test_a_training_job_waits_for_it_only_if_it_asks_for_more_work(work, expected, monkeypatch):
    calls = []
    monkeypatch.setattr(auto, "_improved", lambda _, best, __: calls.append(best) or best)
    solve_within(KNAPSACK, Limit("peak", 16), **work)
    assert bool(calls) == expected
    acsolve.solve(KNAPSACK, peak="16B")
    assert len(calls) == 1 + expected
