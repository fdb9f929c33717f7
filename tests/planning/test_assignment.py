import random
from itertools import product

import pytest

from acsolve.core.budget import Limit
from acsolve.core.graph import Buffer, Graph, Op
from acsolve.core.step import Call, Ports, StepGraph
from acsolve.planning.assignment import Candidates, assign
from acsolve.planning.plan import Plan
from acsolve.planning.step_plan import StepPlan
from acsolve.planning.variants import Variant, Variants


def plans_of(rng):
    """Two activations, each of which backward either finds saved or makes again."""
    buffers = tuple(Buffer(name, rng.randint(10, 99)) for name in "ab")
    forward = (Op(name, (), (i,), cost=rng.randint(10, 99)) for i, name in enumerate("ab"))
    ops = (*forward, Op("boundary", pinned="caller"), Op("da", (0,)), Op("db", (1,)))
    graph = Graph(ops, buffers, boundary=2)
    plain = Plan.plain(Variants(lambda _: (graph, Ports())), Variant())
    schedules = [(0, 1, 2, 0, 3, 1, 4), (0, 1, 2, 3, 1, 4), (0, 1, 2, 0, 3, 4)]
    return [*map(plain.changed, schedules), plain]


@pytest.mark.parametrize("seed", range(10))
def test_the_choice_is_the_best_of_all_by_brute_force(seed):
    rng = random.Random(seed)
    regions, step = [plans_of(rng), plans_of(rng)], StepGraph(tuple(Call(i % 2) for i in range(4)))
    limit = Limit("peak", cap := rng.randint(100, 350))
    every = (StepPlan.of(step, plans, limit, cap) for plans in product(*regions * 2))
    best = min(planned.cost for planned in every if planned.used() <= cap)
    graphs = [Candidates(own[0].variants, tuple(own), own[0], is_open=False) for own in regions]
    chosen = assign(step, graphs, limit, cap, solve=None)
    assert chosen.used() <= cap and chosen.cost == pytest.approx(best)


def test_a_region_is_run_again_whole_where_what_is_pinned_in_it_does_not_fit():
    ops = (Op("custom", (), (0,), 10, pinned="custom"), Op("boundary", pinned="caller"))
    graph = Graph((*ops, Op("backward", (0,), cost=20)), (Buffer("saved", 100),), boundary=1)
    plan = Plan.plain(Variants(lambda _: (graph, Ports())), Variant())
    step, limit = StepGraph((Call(0),) * 5), Limit("peak", 300)
    for repeatable, used, cost in ((False, 500, 150), (True, 300, 170)):
        region = Candidates(plan.variants, (plan,), plan, False, repeatable)
        planned = assign(step, [region], limit, 300, solve=None)
        assert (planned.used(), planned.cost) == (used, pytest.approx(cost))
