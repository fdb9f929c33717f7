"""The only judge of a schedule: its validity, cost, saved bytes and peak, all in integers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from acsolve.core.errors import ScheduleError
from acsolve.core.graph import Graph
from acsolve.core.link import Transfer


class Lifetime(NamedTuple):
    """One copy of a buffer, alive from step `start` to step `end`, both included."""

    buffer: int
    start: int
    end: int


@dataclass(frozen=True)
class Simulation:
    """The figures of one schedule. A step is a place in it."""

    cost: int  # the sum over all executions
    extra_cost: float  # as a fraction of the cost with no recomputation
    saved: frozenset[int]  # buffers written before the boundary and read after it
    saved_bytes: int
    peak_bytes: int
    peak_step: int  # the step at which `memory` is largest
    memory: tuple[int, ...]  # bytes alive at each step: the op's inputs, outputs and scratch too
    lifetimes: tuple[Lifetime, ...]  # one for each copy of a buffer


class Idle(NamedTuple):
    """The steps at which a saved buffer is written, last used in forward, and next read."""

    buffer: int
    written: int
    last_read: int
    awaited: int


def simulate(
    graph: Graph, schedule: Sequence[int], transfers: Sequence[Transfer] = ()
) -> Simulation:
    """Replay `schedule`, or raise `ScheduleError` with the first rule that it breaks.

    With `transfers`, the cost includes the time for which compute waits on the graph's link.
    """
    _check_order(graph, schedule)
    copies: list[list[int]] = []
    latest: dict[int, list[int]] = {}
    held: list[list[int]] = []
    for step, index in enumerate(schedule):
        op = graph.ops[index]
        for buffer in op.reads:
            if buffer in latest:
                latest[buffer][2] = step
            elif graph.producer[buffer] is not None:
                name = graph.buffers[buffer].name
                raise ScheduleError(f"op {op.name!r} reads {name!r} before it is written")
        for buffer in op.writes:
            copies.append([buffer, step, step])
            if graph.buffers[buffer].kept and buffer not in latest:
                held.append(copies[-1])
            latest[buffer] = copies[-1]

    turn = -1 if graph.boundary is None else schedule.index(graph.boundary)
    saved = frozenset(buffer for buffer, start, end in copies if start < turn < end)
    for copy in held:
        copy[2] = len(schedule) - 1
    cost = sum(graph.ops[index].cost for index in schedule)
    if transfers:
        idle = _check_transfers(graph, schedule, transfers)
        cost = _overlapped_cost(graph, schedule, transfers, idle)
        trips = {(t.buffer, idle[t.buffer].written): t for t in transfers}
        for copy in list(copies):
            if trip := trips.get((copy[0], copy[1])):
                copies.append([trip.buffer, trip.fetched, copy[2]])
                copy[2] = trip.freed

    change = [0] * (len(schedule) + 1)
    for buffer, start, end in copies:
        change[start] += graph.buffers[buffer].size
        change[end + 1] -= graph.buffers[buffer].size
    alive = zip(accumulate(change), schedule, strict=False)
    memory = tuple(size + graph.ops[index].scratch for size, index in alive)
    peak = max(memory, default=0)
    return Simulation(
        cost=cost,
        extra_cost=(cost - graph.base_cost) / (graph.base_cost or 1),
        saved=saved,
        saved_bytes=sum(graph.buffers[buffer].size for buffer in saved),
        peak_bytes=peak,
        peak_step=memory.index(peak) if memory else 0,
        memory=memory,
        lifetimes=tuple(map(Lifetime._make, copies)),
    )


def idle_buffers(graph: Graph, schedule: Sequence[int]) -> dict[int, Idle]:
    """The saved buffers of a valid schedule that could be offloaded."""
    turn = len(schedule) if graph.boundary is None else schedule.index(graph.boundary)
    waiting: dict[int, tuple[int, int]] = {}
    idle = {}
    for step, index in enumerate(schedule):
        op = graph.ops[index]
        for buffer in op.reads:
            if buffer in waiting and step < turn:
                waiting[buffer] = waiting[buffer][0], step
            elif (forward := waiting.pop(buffer, None)) and step > turn:
                idle[buffer] = Idle(buffer, *forward, step)
        for buffer in op.writes:
            waiting.pop(buffer, None)
            if step < turn and not (graph.buffers[buffer].kept or graph.buffers[buffer].stays):
                waiting[buffer] = step, step
    return idle


def _check_transfers(
    graph: Graph, schedule: Sequence[int], transfers: Sequence[Transfer]
) -> dict[int, Idle]:
    if graph.link is None:
        raise ScheduleError("the plan has transfers, but the graph has no link")
    idle, turn = idle_buffers(graph, schedule), schedule.index(graph.boundary or 0)
    unsent = set(idle)
    for buffer, freed, fetched in transfers:
        if buffer not in unsent:
            raise ScheduleError(f"buffer {buffer} is not saved, cannot move, or is sent twice")
        unsent.remove(buffer)
        if not idle[buffer].last_read <= freed < turn < fetched <= idle[buffer].awaited:
            name = graph.buffers[buffer].name
            raise ScheduleError(
                f"{name!r} must be freed in forward after its last use, and fetched in backward "
                "before its next"
            )
    far = sum(graph.link.room_for(graph.buffers[t.buffer].size) for t in transfers)
    if far > graph.link.capacity:
        raise ScheduleError(
            f"{far} B are offloaded, and the link has room for {graph.link.capacity}"
        )
    return idle


def _overlapped_cost(
    graph: Graph, schedule: Sequence[int], transfers: Sequence[Transfer], idle: dict[int, Idle]
) -> int:
    """The time at which the last op ends, with a clock for compute and one for each direction."""
    link = graph.link
    assert link is not None
    clock, busy_until, done = 0, {"send": 0, "fetch": 0}, {}
    events = transfer_events(transfers, idle)
    for step, index in enumerate(schedule):
        for kind, buffer in (
            *events.get((step, False), ()),
            ("run", 0),
            *events.get((step, True), ()),
        ):
            if kind == "run":
                clock += graph.ops[index].cost
            elif kind in busy_until:
                start = max(clock, busy_until[kind])
                done[buffer] = busy_until[kind] = start + link.duration(graph.buffers[buffer].size)
                clock += link.latency
            else:
                clock = max(clock, done[buffer])
    return clock


def transfer_events(
    transfers: Sequence[Transfer], idle: dict[int, Idle]
) -> dict[tuple[int, bool], list[tuple[str, int]]]:
    """By step, and by whether they follow its op, what happens to which buffers, in order."""
    events: dict[tuple[int, bool], list[tuple[str, int]]] = {}
    by_need = sorted(transfers, key=lambda t: (idle[t.buffer].awaited, t.buffer))
    for kind, after, steps in (
        ("send", True, [(idle[t.buffer].written, t.buffer) for t in sorted(transfers)]),
        ("free", True, [(t.freed, t.buffer) for t in transfers]),
        ("fetch", False, [(t.fetched, t.buffer) for t in by_need]),
        ("wait", False, [(idle[t.buffer].awaited, t.buffer) for t in by_need]),
    ):
        for step, buffer in steps:
            events.setdefault((step, after), []).append((kind, buffer))
    return events


def _check_order(graph: Graph, schedule: Sequence[int]) -> None:
    ran = [False] * len(graph.ops)
    updated: set[int] = set()
    for index in schedule:
        if not 0 <= index < len(ran):
            raise ScheduleError(f"the schedule names op {index}, which does not exist")
        op = graph.ops[index]
        if ran[index] and op.pinned:
            raise ScheduleError(f"op {op.name!r} runs twice, but is pinned: {op.pinned}")
        for earlier in graph.after[index]:
            if not ran[earlier]:
                raise ScheduleError(f"op {op.name!r} must run after {graph.ops[earlier].name!r}")
        if updated and (stale := updated.intersection(op.reads)):
            name = graph.buffers[min(stale)].name
            raise ScheduleError(f"op {op.name!r} reads {name!r} after it is updated")
        updated.update(op.updates)
        ran[index] = True
    if not all(ran):
        raise ScheduleError(f"op {graph.ops[ran.index(False)].name!r} never runs")
