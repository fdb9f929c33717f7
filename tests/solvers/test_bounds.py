"""The bounds for many moments and for a link, against exhaustive search."""

import random
from dataclasses import replace

import pytest

import acsolve
from acsolve import Buffer, Graph, Link, Op, simulate
from acsolve.solvers import flow
from acsolve.solvers.allowance import Allowance
from acsolve.solvers.conformance import graphs, oracles
from acsolve.solvers.moments import bound_at, stronger_bound


def limits(graph):
    floor, plain = flow.peak_floor(graph)[0], simulate(graph, range(len(graph.ops))).peak_bytes
    return sorted({floor, floor + 1, (floor + plain) // 2, plain - 1} & set(range(1, plain)))


def test_no_schedule_beats_the_bound_at_any_moments():
    checked = stronger = 0
    for seed in range(20):
        choice = random.Random(seed)
        for graph in (graphs.training_graph(seed), graphs.chain_graph(seed, 5)):
            moments = choice.sample(range(2, len(graph.ops)), 4)
            for limit in limits(graph):
                if (best := oracles.best_for_peak(graph, limit)) is not None:
                    horizon = choice.choice((0, 5, graph.base_cost))
                    bound = bound_at(graph, limit, moments, horizon, Allowance())
                    assert bound <= best, (graph.name, limit)
                    checked += 1
                    stronger += bound > flow.lower_bound(graph, "peak", limit)
    assert checked >= 50 and stronger >= 10


def test_it_counts_the_many_repeats_of_a_chain_with_one_checkpoint():
    """With room for three tensors, backward step i runs i layers of forward again."""
    chain = graphs.chain_graph(0, layers=6)
    graph = replace(
        chain,
        ops=tuple(replace(op, cost=1) for op in chain.ops),
        buffers=tuple(replace(buffer, size=1) for buffer in chain.buffers),
    )
    best = oracles.best_for_peak(graph, 3)
    plan = acsolve.solve(graph, peak="3B").schedule
    assert flow.lower_bound(graph, "peak", 3) < stronger_bound(graph, 3, plan, 60) == best


def test_a_slow_link_is_not_free():
    """`a` cannot be recomputed. Its copy takes 100 each way, beside 20 of forward and 20 after."""
    buffers = (Buffer("a", 100), Buffer("g", 0))
    ops = (
        Op("make", (), (0,), 20, pinned="random"),
        Op("boundary", (), (1,), pinned="caller"),
        Op("wide", (1,), (), 10, scratch=100),
        Op("last", (0, 1), (), 10, after=(2,)),
    )
    graph = Graph(ops, buffers, 1, link=Link(capacity=100, bandwidth=1))
    assert flow.lower_bound(graph, "peak", 100) == pytest.approx(80 + 80, abs=2)
    assert oracles.best_with_offloading(graph, 100, 0) == 200
