"""Lower bounds that hold for every schedule, however it reorders and recomputes."""

import heapq

from acsolve.core.budget import Kind
from acsolve.core.graph import Graph
from acsolve.core.link import Link
from acsolve.core.schedule import plain_schedule
from acsolve.core.simulate import simulate
from acsolve.solvers.flow.frontier import frontier
from acsolve.solvers.flow.network import ancestors

_HALVINGS = 24  # of the range of bytes that may be offloaded


def lower_bound(graph: Graph, kind: Kind, limit: int) -> int:
    """No schedule whose saved bytes or peak is within `limit` has less extra cost.

    What is alive at any one moment must fit a peak, but for what the link has had time to take.
    """
    if kind == "budget":
        return frontier(graph).bound(limit)
    moments = [op for op, alive in _moments(graph).items() if alive > limit]
    if graph.link and graph.boundary is not None:
        return max((_with_link(graph, graph.link, op, limit) for op in moments), default=0)
    return max((frontier(graph, op).bound(limit) for op in moments), default=0)


def _with_link(graph: Graph, link: Link, moment: int, limit: int) -> int:
    """The least, over the bytes that are away at `moment`, of the extra time before and after it.

    Those bytes were sent in forward, before the moment, and are fetched after it. Any time that
    the copies take beyond the ops that can run beside them is extra. Fetches can hide behind
    recomputation, so after the moment only the longer of the two counts.
    """
    cuts, earlier, later = frontier(graph, moment), ancestors(graph, moment), {moment}
    for index in range(moment + 1, len(graph.ops)):
        if not later.isdisjoint(graph.parents[index] + graph.after[index]):
            later.add(index)
    later |= graph.backward_only
    sending = graph.base_cost - sum(graph.ops[op].cost for op in later)
    fetching = graph.base_cost - sum(graph.ops[op].cost for op in earlier)

    def between(low: int, high: int) -> tuple[int, int, int]:
        copying = int(low / link.bandwidth)
        after = max(cuts.bound(limit + high), copying - fetching)
        return max(0, copying - sending) + after, low, high

    fewest = min(max(0, cuts.fewest.saved_bytes - limit), link.capacity)
    hidden = min(max(fewest, int(link.bandwidth * min(sending, fetching))), link.capacity)
    ranges = sorted([between(fewest, hidden), between(hidden, link.capacity)])
    for _ in range(_HALVINGS):
        _, low, high = ranges[0]
        if high <= hidden or high - low <= 1:
            break
        heapq.heapreplace(ranges, between(low, (low + high) // 2))
        heapq.heappush(ranges, between((low + high) // 2, high))
    return ranges[0][0]


def peak_floor(graph: Graph) -> tuple[int, str]:
    """Bytes that no schedule's peak is below, and the name of the op that needs them."""
    if not graph.ops:
        return 0, ""
    floors = [(frontier(graph, m).fewest.saved_bytes, graph.ops[m].name) for m in _moments(graph)]
    if graph.link:
        working = working_bytes(graph)
        busiest = max(working), graph.ops[working.index(max(working))].name
        floors = [busiest, *((size - graph.link.capacity, op) for size, op in floors)]
    kept = sum(x.size for x in graph.buffers if x.kept and x.kind == "activation")
    return max(*floors, (kept, graph.ops[-1].name))


def _moments(graph: Graph) -> dict[int, int]:
    """The ops at which memory is likely to be tightest, and what is alive then with no plan.

    They are the boundary, the peak of the graph's own order, and the op that holds most itself.
    """
    if not graph.ops:
        return {}
    plain, working = simulate(graph, plain_schedule(graph)), working_bytes(graph)
    ops = {graph.boundary or 0, plain.peak_step, working.index(max(working))}
    return {op: plain.memory[op] for op in ops}


def working_bytes(graph: Graph) -> list[int]:
    sizes = [buffer.size if buffer.kind == "activation" else 0 for buffer in graph.buffers]
    return [op.scratch + sum(sizes[b] for b in {*op.reads, *op.writes}) for op in graph.ops]
