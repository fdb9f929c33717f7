"""Choose what to offload, and when to free and fetch it, together with what to recompute.

A solver that knows only recomputation proposes schedules: for the limit as it is, for a limit that
is higher by what could be offloaded, and for a graph in which the chosen buffers can be made again
at the price of a fetch. Each is then given transfers, and `simulate` picks the best.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, combinations
from typing import Any

import numpy as np

from acsolve.core.graph import Buffer, Graph, Op
from acsolve.core.link import Link, Transfer, Transfers
from acsolve.core.schedule import Schedule, plain_schedule, without_unread
from acsolve.core.simulate import Idle, idle_buffers, simulate
from acsolve.solvers.allowance import Allowance
from acsolve.solvers.attempt import Attempt
from acsolve.solvers.protocol import Problem

Memory = np.ndarray[Any, np.dtype[np.int64]]  # the bytes alive at each step
Recompute = Callable[[Problem], Attempt]

_SMALL_OPS = 64  # up to here, solving takes so little that every amount is tried in eighths
_FEW_BUFFERS = 6  # up to here, every set of buffers is tried
_HIDDEN = 0.8  # the part of forward's time in which copies can run without holding it up
_SMALL_PART = 0.25  # of the mean size of the saved buffers
_LEAST_SECONDS = 1e-3


def with_offloading(problem: Problem, recompute: Recompute) -> Attempt:
    """The best plan found for a graph with a link, given a way to plan one without."""
    graph, link = problem.graph, problem.graph.link
    assert link is not None
    allowance = Allowance.start(problem.effort, problem.time_limit)

    def solved(graph: Graph, limit: int) -> Schedule:
        seconds = allowance.seconds
        share = None if seconds is None else seconds / 3 + _LEAST_SECONDS
        return recompute(
            Problem(replace(graph, link=None), "peak", limit, problem.effort, share)
        ).schedule

    best = placed(problem, solved(graph, problem.limit))
    if not (best.excess or best.extra_cost):
        return best
    best = min(best, placed(problem, plain_schedule(graph)))
    for amount in _amounts(graph, link, problem.limit):
        if allowance.expired:
            break
        relaxed = placed(problem, solved(graph, (problem.limit or best.peak) + amount))
        best = min(best, relaxed)
        # The rest of that schedule may be too large for the limit, so plan it around these.
        if relaxed.transfers and (relaxed.excess or len(graph.ops) <= _SMALL_OPS):
            fetching, original = _fetching(graph, link, [t.buffer for t in relaxed.transfers])
            schedule = tuple(
                original[op] for op in solved(fetching, problem.limit) if op in original
            )
            best = min(best, placed(problem, without_unread(graph, schedule)))
    return best


def placed(problem: Problem, schedule: Schedule) -> Attempt:
    """`schedule` with the transfers that bring it within the limit, or as near as they can."""
    graph, link = problem.graph, problem.graph.link
    best = Attempt.of(problem, schedule)
    if not best.excess or link is None:
        return best
    memory = np.array(simulate(graph, schedule).memory, dtype=np.int64)
    idle = [x for x in idle_buffers(graph, schedule).values() if graph.buffers[x.buffer].size]
    # The second set passes over the buffers that are too large to be sent while forward runs.
    rooms = dict.fromkeys((link.capacity, min(link.capacity, _sent_in_forward(graph, link))))
    sets = [_greedily(graph, replace(link, capacity=n), memory, idle, problem.limit) for n in rooms]
    if len(idle) <= _FEW_BUFFERS:
        sets += (list(c) for n in range(1, len(idle) + 1) for c in combinations(idle, n))
    for chosen in sets:
        if sum(link.room_for(graph.buffers[x.buffer].size) for x in chosen) <= link.capacity:
            transfers = _timed(graph, link, schedule, memory, chosen, problem.limit)
            best = min(best, Attempt.of(problem, schedule, transfers))
    return best


def _amounts(graph: Graph, link: Link, limit: int) -> Iterator[int]:
    """Bytes to offload: what can be copied while forward runs, and then all that may be."""
    most = min(link.capacity, simulate(graph, plain_schedule(graph)).peak_bytes - limit)
    if len(graph.ops) <= _SMALL_OPS:
        yield from sorted({most * eighths // 8 for eighths in range(1, 9)} - {0})
        return
    hidden = int(_HIDDEN * _sent_in_forward(graph, link))
    yield from sorted({min(hidden, most), most} - {0})


def _sent_in_forward(graph: Graph, link: Link) -> int:
    return int(link.bandwidth * sum(op.cost for op in graph.ops[: graph.boundary]))


def _greedily(graph: Graph, link: Link, memory: Memory, idle: list[Idle], limit: int) -> list[Idle]:
    """Lower the peak again and again, by the buffer that is idle longest around it."""
    memory, room, chosen = memory.copy(), link.capacity, []
    # Each copy has a latency, so one that is far below the usual size is a last resort.
    small = _SMALL_PART * float(np.mean([graph.buffers[x.buffer].size for x in idle] or [0]))
    waiting = sorted(
        idle, key=lambda x: (graph.buffers[x.buffer].size < small, x.last_read - x.awaited)
    )
    while memory[peak := int(memory.argmax())] > limit:
        fitting = (x for x in waiting if link.room_for(graph.buffers[x.buffer].size) <= room)
        if (found := next((x for x in fitting if x.last_read < peak < x.awaited), None)) is None:
            break
        size = graph.buffers[found.buffer].size
        memory[found.last_read + 1 : found.awaited] -= size
        room -= link.room_for(size)
        waiting.remove(found)
        chosen.append(found)
    return chosen


def _timed(
    graph: Graph, link: Link, schedule: Schedule, memory: Memory, chosen: list[Idle], limit: int
) -> Transfers:
    """Free each buffer late and fetch it early, as far as there is room, so that no copy stalls.

    Each first gets the time that its copy is predicted to need, and then whatever is left.
    """
    memory, turn = memory.copy(), schedule.index(graph.boundary)
    size = {x.buffer: graph.buffers[x.buffer].size for x in chosen}
    for x in chosen:
        memory[x.last_read + 1 : x.awaited] -= size[x.buffer]
    limit = max(limit, int(memory.max()))
    end = list(accumulate(graph.ops[op].cost for op in schedule))  # of each step
    freed = {x.buffer: x.last_read for x in chosen}
    fetched = {x.buffer: x.awaited for x in chosen}

    def hold(buffer: int, step: int) -> bool:
        if fits := memory[step] + size[buffer] <= limit:
            memory[step] += size[buffer]
        return bool(fits)

    sending = sorted(chosen, key=lambda x: (x.written, x.buffer))
    awaiting = sorted(chosen, key=lambda x: (x.awaited, x.buffer))
    done, clock = {}, 0
    for x in sending:
        clock = done[x.buffer] = max(clock, end[x.written]) + link.duration(size[x.buffer])
    start, clock = {}, end[-1]
    for x in reversed(awaiting):
        clock = start[x.buffer] = min(clock, end[x.awaited - 1]) - link.duration(size[x.buffer])
    for generous in (False, True):
        for buffer, *_ in sending:
            while freed[buffer] + 1 < turn and (generous or end[freed[buffer]] < done[buffer]):
                if not hold(buffer, freed[buffer] + 1):
                    break
                freed[buffer] += 1
        earliest = turn + 1  # a fetch may not get ahead of one that is awaited sooner
        for buffer, *_ in awaiting:
            while fetched[buffer] > earliest and (
                generous or end[fetched[buffer] - 1] > start[buffer]
            ):
                if not hold(buffer, fetched[buffer] - 1):
                    break
                fetched[buffer] -= 1
            earliest = fetched[buffer]
    return tuple(Transfer(x.buffer, freed[x.buffer], fetched[x.buffer]) for x in sending)


def _fetching(graph: Graph, link: Link, buffers: list[int]) -> tuple[Graph, dict[int, int]]:
    """The graph in which an op of its own makes each of `buffers`, from a ticket of no size.

    Also gives, for its other ops, their indices in `graph`.
    """
    ops: list[Op] = []
    all_buffers, moved, away = list(graph.buffers), dict[int, int](), set(buffers)
    for index, op in enumerate(graph.ops):
        tickets = {b: len(all_buffers) + n for n, b in enumerate(b for b in op.writes if b in away)}
        all_buffers += (Buffer("ticket", 0) for _ in tickets)
        op = replace(op, after=tuple(moved[earlier] for earlier in op.after))
        if tickets:
            made = sum(graph.buffers[buffer].size for buffer in tickets)
            writes = tuple(tickets.get(buffer, buffer) for buffer in op.writes)
            op = replace(op, writes=writes, scratch=op.scratch + made, pinned="it is offloaded")
        moved[index] = len(ops)
        ops.append(op)
        for buffer, ticket in tickets.items():
            ops.append(Op("fetch", (ticket,), (buffer,), link.duration(graph.buffers[buffer].size)))
    fetching = Graph(tuple(ops), tuple(all_buffers), moved[graph.boundary or 0])
    return fetching, {new: old for old, new in moved.items()}
