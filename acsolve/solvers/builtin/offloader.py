"""A greedy offloader, after the `cpu_offload` pass of torchtitan's graph trainer.

It sends saved buffers of 4 KiB or more, but none of the last layer. A layer is a numbered module.
torchtitan takes a budget for the host, so to meet a peak this tries up to 64 of those, with no
recomputation and with torchtitan's selective checkpointing.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from acsolve.core.budget import Kind
from acsolve.core.errors import InputError
from acsolve.core.graph import Graph
from acsolve.core.link import Link, Transfer
from acsolve.core.schedule import Schedule
from acsolve.core.simulate import idle_buffers
from acsolve.core.solution import Status
from acsolve.solvers import flow
from acsolve.solvers.allowance import Allowance
from acsolve.solvers.attempt import Attempt
from acsolve.solvers.protocol import Answer, Problem

_SMALLEST = 4096  # bytes of a buffer that is worth a copy
_BUDGETS = 64  # for the host, at effort 1
_LAYER = re.compile(r"(.*\.)?\d+(?=\.|$)")  # a module's path, up to its last index


@dataclass(frozen=True)
class Offloader:
    """Sends the largest saved buffers to the host, up to the budget that gives the best plan.

    lookahead: the layers by which a buffer is freed after its last use, and fetched before its
        next. If no plan fits so, it tries fewer.
    """

    lookahead: int = 1

    limits: ClassVar[tuple[Kind, ...]] = ("peak",)
    offloads: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if type(self.lookahead) is not int or self.lookahead < 0:
            raise InputError(f"lookahead={self.lookahead!r} is not a whole number of 0 or more")

    def solve(self, problem: Problem) -> Answer:
        graph, best = problem.graph, Attempt.plain(problem)
        if not best.excess:
            return best.answer()
        if graph.link is None:
            return Answer(Status.UNSUPPORTED, reason="the graph has no link to the host")
        allowance = Allowance.start(problem.effort, problem.time_limit)
        bases = best.schedule, _selective(graph)
        for lookahead in dict.fromkeys((self.lookahead, min(self.lookahead, 1), 0)):
            for schedule in bases if best.excess else ():
                trips = list(_largest_first(graph, graph.link, schedule, lookahead))
                stride = len(trips) // max(1, round(_BUDGETS * problem.effort)) + 1
                for count in range(len(trips), -1, -stride):
                    best = min(best, Attempt.of(problem, schedule, tuple(trips[:count])))
                    if allowance.expired:
                        return best.answer()
        return best.answer()


def _selective(graph: Graph) -> Schedule:
    """torchtitan's selective checkpointing: keep attention, and every second matrix product."""
    costly = [index for index, op in enumerate(graph.ops[: graph.boundary]) if op.flops]
    products = [index for index in costly if "mm" in graph.ops[index].target]
    cuts = flow.Frontier(flow.Network(graph, keep=set(costly) - set(products[1::2])))
    return cuts.schedule(cuts.fewest)


def _largest_first(
    graph: Graph, link: Link, schedule: Schedule, lookahead: int
) -> Iterator[Transfer]:
    """The last layer's buffers stay, since backward needs them at once."""
    turn, room = schedule.index(graph.boundary), link.capacity
    layer = _layers(graph, schedule)
    idle = idle_buffers(graph, schedule).values()
    for x in sorted(idle, key=lambda x: (-graph.buffers[x.buffer].size, x.written)):
        size = graph.buffers[x.buffer].size
        if size < _SMALLEST or link.room_for(size) > room or layer[x.written] == layer[turn] > 0:
            continue
        room -= link.room_for(size)
        freed, fetched = x.last_read, x.awaited
        while lookahead and freed + 1 < turn and layer[freed + 1] <= layer[x.last_read] + lookahead:
            freed += 1
        while (
            lookahead and fetched > turn + 1 and layer[fetched - 1] >= layer[x.awaited] - lookahead
        ):
            fetched -= 1
        yield Transfer(x.buffer, freed, fetched)


def _layers(graph: Graph, schedule: Schedule) -> list[int]:
    """For each step, how many times the schedule has moved on to another numbered module."""
    layers, count, current = [], -1, ""
    for op in schedule:
        if (found := _LAYER.match(graph.ops[op].module)) and found[0] != current:
            count, current = count + 1, found[0]
        layers.append(max(count, 0))
    return layers
