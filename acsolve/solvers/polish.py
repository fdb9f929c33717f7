"""Improve a plan exactly: keep the order in which ops first run, and choose the repeats anew.

Annealing finds good orders, but which tensors to hold is a knapsack, whose last few bytes it packs
by luck. Checkmate's program packs them exactly, and with a plan to beat it has little to search.
"""

from dataclasses import replace

from acsolve.core.graph import Graph
from acsolve.core.schedule import Schedule, plain_schedule
from acsolve.solvers.allowance import Allowance
from acsolve.solvers.attempt import Attempt
from acsolve.solvers.protocol import Problem
from acsolve.solvers.stages.rounds import Rounds

LEAST_GAIN = 5e-5  # of the step's cost: a smaller one is not looked for

_MOST_OPS = 4000
_NEAR = 0.025  # of the step's cost, above the bound. Further off, the program seldom finishes
_NEAR_EFFORT, _FAR_EFFORT = 0.4, 0.08  # shares of `checkmate`'s usual work


def polished(problem: Problem, best: Attempt, bound: int, allowance: Allowance) -> Attempt:
    """`best`, which must fit, or a cheaper plan in its order or in the graph's."""
    graph = problem.graph
    for order in dict.fromkeys([tuple(dict.fromkeys(best.schedule)), plain_schedule(graph)]):
        wanted = best.extra_cost - 1 - int(LEAST_GAIN * graph.base_cost)
        if wanted < bound or len(order) > _MOST_OPS or allowance.expired:
            break
        near = best.extra_cost - bound <= _NEAR * graph.base_cost
        effort = allowance.effort * (_NEAR_EFFORT if near else _FAR_EFFORT)
        asked = replace(problem, graph=reordered(graph, order))
        rounds = Rounds(replace(allowance, effort=effort), most_cost=wanted)
        if found := rounds.exactly(asked, Attempt.plain(asked)).schedule:
            best = min(best, Attempt.of(problem, tuple(order[op] for op in found)))
    return best


def reordered(graph: Graph, order: Schedule) -> Graph:
    """The same graph with no link, whose op i is op `order[i]`."""
    place = {old: new for new, old in enumerate(order)}
    ops = (replace(graph.ops[op], after=tuple(place[x] for x in graph.after[op])) for op in order)
    boundary = None if graph.boundary is None else place[graph.boundary]
    return Graph(tuple(ops), graph.buffers, boundary, graph.name)
