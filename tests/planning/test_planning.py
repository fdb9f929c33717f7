"""Planning on made-up graphs, with no torch."""

import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import pytest

from acsolve import Buffer, Graph, Link, Op, simulate, solve
from acsolve.core.budget import Limit
from acsolve.core.step import Call, Ports, Shared, StepGraph
from acsolve.lowering.facts import LOOP
from acsolve.planning.assignment import Candidates, assign, cap_of
from acsolve.planning.options import Options
from acsolve.planning.report import assess
from acsolve.planning.solving import CachedSolver
from acsolve.planning.variants import Offer, Region, Splits, Variant, Variants

SOLVE = CachedSolver(Options(Limit("peak"), effort=0.3)).solve


def tower(depth, chunks=1, loss=0):
    """Layers of 100 bytes, and then a loss whose scratch falls with its number of chunks."""
    buffers = [Buffer("x", 0, "input"), *(Buffer(f"a{i}", 100) for i in range(depth))]
    buffers += [Buffer(f"g{i}", 100, kept=i == depth) for i in range(depth + 1)]
    ops = [Op(f"f{i}", (i,), (i + 1,), cost=1000) for i in range(depth)]
    ops[-1] = replace(ops[-1], scratch=loss // chunks, cost=1000 + 20 * chunks)
    ops.append(Op("boundary", (depth,), (depth + 1,), pinned="caller"))
    for i in range(depth):
        reads = (depth + 1 + i, depth - 1 - i)
        ops.append(Op(f"b{i}", reads, (depth + 2 + i,), cost=2000, pinned="backward"))
    return Graph(tuple(ops), tuple(buffers), depth), Ports((0,), (depth,), (2 * depth + 1,))


def variants(depth, loss=0, **fields):
    counts = (1, 2, 4, 8) if loss else (1,)
    return Variants(lambda variant: tower(depth, variant.chunks, loss), counts, **fields)


def in_a_row(*graphs):
    calls = tuple(Call(graph, (i,), (i + 1,)) for i, graph in enumerate(graphs))
    ends = (Shared(last_call=min(i, len(graphs) - 1)) for i in range(len(graphs) + 1))
    return StepGraph(calls, tuple(ends))


def planned(step, graphs, peak):
    graphs, limit = [Candidates(graph) for graph in graphs], Limit.parse(peak=peak)
    return assign(step, graphs, limit, cap_of(step, graphs, limit), SOLVE)


def test_planning_loads_no_torch():
    code = "import sys, acsolve.planning.report; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("calls", [(0, 1), (0, 0, 0, 1), (1, 0, 1)], ids=str)
def test_falling_caps_hold_for_the_whole_step_and_the_lowest_is_met(calls):
    step, graphs = in_a_row(*calls), [variants(8), variants(5)]
    plain = planned(step, graphs, 1.0)
    lowest = assess(planned(step, graphs, 101)).lowest_bytes
    caps = [plain.used(), (plain.used() + lowest) // 2, lowest]
    reports = [assess(planned(step, graphs, cap)) for cap in caps]
    assert all(report.peak_bytes <= cap for report, cap in zip(reports, caps, strict=True))
    assert reports[0].extra_cost == 0
    assert all(a.extra_cost < b.extra_cost for a, b in pairwise(reports))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("cap", [900, 1300, 2000])
def test_the_bound_holds_for_the_users_cap_at_every_count_of_chunks(cap, fused):
    graph = variants(8, loss=2400, fused=fused)
    report = assess(planned(StepGraph(), [graph], cap))
    base = graph.graph(Variant()).base_cost
    for chunks in graph.counts:
        best = solve(graph.graph(Variant(chunks)), peak=cap, solver="anneal")
        if best.schedule:
            cost = graph.graph(Variant(chunks)).base_cost * (1 + best.extra_cost)
            assert report.lower_bound <= cost / base - 1 + 1e-12
    assert report.lower_bound > 0


def test_a_compilers_margin_is_no_part_of_the_bound():
    """At this cap one recomputation is enough, and half a percent below it two are needed."""
    graph = variants(8, fused=True)
    cap = planned(StepGraph(), [graph], 1.0).used() - 100
    best = solve(graph.graph(Variant()), peak=cap)
    report = assess(planned(StepGraph(), [graph], cap))
    assert report.lower_bound <= best.extra_cost + 1e-12 < report.extra_cost


def test_a_step_is_judged_by_what_its_code_takes():
    step = planned(StepGraph(), [variants(8)], 700)
    [plan] = step.plans
    greedy = replace(plan.graph, ops=tuple(replace(op, scratch=90) for op in plan.graph.ops))
    step = step.with_plans([replace(plan, compiled=plan.predicted._replace(graph=greedy))])
    assert step.excess() == 90


def test_a_refusal_says_what_fills_the_peak_and_what_was_declined():
    graphs = [variants(4, declined=("the loss is not chunked",)), variants(2)]
    message = str(assess(planned(in_a_row(0, 1), graphs, 101)).error())
    assert "the lowest is" in message and "B of activations" in message
    assert "the loss is not chunked" in message


def test_a_micro_batch_is_planned_again_when_its_loop_takes_a_little_more_than_it_does():
    """Five bytes less leave the same plan fitting, so the body must be asked for less than that."""

    def lower(variant):
        if variant.batches == 1:
            graph, ports = tower(8)
            large = tuple(replace(buffer, size=64 * buffer.size) for buffer in graph.buffers)
            return replace(graph, buffers=large), ports
        run = simulate(tower(8)[0], variant.body_schedule) if variant.body else None
        cost, scratch = (run.cost, run.peak_bytes + 55) if run else (0, 0)
        loop = Op("loop", cost=cost, scratch=scratch, target=LOOP)
        return Graph((loop, Op("boundary", pinned="caller")), (), 1), Ports((), (), ())

    offer = Offer((Region("The batch", (64,)),))
    splits = Splits(Offer, lambda: offer, lambda _: variants(8))
    plan = planned(StepGraph(), [Variants(lower, splits=splits)], 750).plans[0]
    assert plan.found and plan.variant.batches == 64 and plan.solution.peak_bytes == 655


@pytest.mark.parametrize("cap", [2700, 2900])
def test_a_link_that_is_too_slow_to_use_does_not_hide_the_gain_of_chunks(cap):
    def linked(variant):
        graph, ports = tower(8, variant.chunks, loss=2400)
        return replace(graph, link=Link(capacity=10**6, bandwidth=1e-6)), ports

    alone = variants(8, loss=2400)
    plans = (planned(StepGraph(), [v], cap).plans[0] for v in (alone, replace(alone, lower=linked)))
    assert [plan.chunks for plan in plans] == [2, 2]
