"""A lower bound for all schedules that looks at many moments of a step together.

A minimum cut sees one moment, and so at most one repeat of each op. Here the first executions of
several ops cut a schedule into windows, and `moment_program` bounds what it costs to pass them
all. If those ops can first run in several orders, the least bound of any order holds.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

from acsolve.core.graph import Graph
from acsolve.core.schedule import Schedule
from acsolve.core.simulate import simulate
from acsolve.core.solution import Status
from acsolve.solvers.allowance import Allowance
from acsolve.solvers.flow.bounds import lower_bound, working_bytes
from acsolve.solvers.moment_program import MomentProgram, ancestor_bits
from acsolve.solvers.stages import relaxed

_TIGHT = 0.9  # of the limit: a plan's moments below this count for less
_SLACK_WEIGHT = 0.1
_SETTLED = 10**-4  # of the step's cost: a plan this near to the bound ends the search
_MOST_ORDERS, _MOST_MOMENTS = 4, 32


def stronger_bound(graph: Graph, limit: int, plan: Schedule, seconds: float) -> int:
    """No schedule without transfers has less extra cost within `limit`.

    `plan` must fit, and shows where memory is tight. The number of moments doubles for as long as
    there is time.
    """
    allowance, bound = Allowance.start(time_limit=seconds), lower_bound(graph, "peak", limit)
    cost, moments = simulate(graph, plan).cost - graph.base_cost, _moments(graph, limit, plan)
    for power in range(1, len(moments).bit_length() + 1):
        if cost - bound <= _SETTLED * graph.base_cost or allowance.expired:
            break
        bound = max(bound, bound_at(graph, limit, moments[: 2**power], cost - bound, allowance))
    return bound


def bound_at(
    graph: Graph, limit: int, moments: Sequence[int], horizon: int, allowance: Allowance
) -> int:
    """The bound for these moments, or 0 if no order of them seems to fit."""
    bounds, orders = [], list(_orders(ancestor_bits(graph), frozenset(moments)))
    for done, order in enumerate(orders):
        model, seconds = MomentProgram(graph, limit, order, horizon), allowance.seconds
        share = None if seconds is None else seconds / (len(orders) - done) + 1e-3
        own = Allowance.start(allowance.effort, share)
        found = relaxed.minimise(model.program, model.cost, own, integral=True)
        if found.status is not Status.INFEASIBLE:
            bounds.append(int(found.bound))
    return min(bounds, default=0)


def _orders(ancestors: list[int], ops: frozenset[int]) -> Iterator[tuple[int, ...]]:
    """Every order in which `ops` can first run."""
    if not ops:
        yield ()
    for op in sorted(ops):
        if not any(ancestors[op] >> other & 1 for other in ops - {op}):
            yield from ((op, *rest) for rest in _orders(ancestors, ops - {op}))


def _moments(graph: Graph, limit: int, plan: Schedule) -> list[int]:
    """The ops that hold the most themselves, heaviest first, as long as they have few orders."""
    memory, working = simulate(graph, plan).memory, working_bytes(graph)
    tight = {op: memory[step] >= _TIGHT * limit for step, op in reversed(list(enumerate(plan)))}
    weight = [size**2 * (1 if tight[op] else _SLACK_WEIGHT) for op, size in enumerate(working)]
    heaviest, ancestors = sorted(tight, key=lambda op: (-weight[op], op)), ancestor_bits(graph)
    path = _heaviest_path(graph, weight)
    chosen = frozenset([op for op in heaviest if op in path][:_MOST_MOMENTS])
    for op in heaviest[:_MOST_MOMENTS]:
        if not any(islice(_orders(ancestors, chosen | {op}), _MOST_ORDERS, None)):
            chosen |= {op}
    return [op for op in heaviest if op in chosen]


def _heaviest_path(graph: Graph, weight: Sequence[float]) -> set[int]:
    paths: list[tuple[float, int]] = []  # for each op, the weight up to it, and the op before
    for op, parents in enumerate(graph.parents):
        total, earlier = max(((paths[p][0], p) for p in parents + graph.after[op]), default=(0, -1))
        paths.append((total + weight[op], earlier))
    path, op = set(), paths.index(max(paths))
    while op >= 0:
        path.add(op)
        op = paths[op][1]
    return path
