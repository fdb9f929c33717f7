"""XLA's HLO rematerialization: one greedy walk along the schedule.

At each op that is over the limit, it frees the live results of the earlier op that saves the most
bytes, and runs that op again just before they are next read. The op's inputs must live until then,
which counts against the saving. What an op costs plays no part.

It repeats one op at a time, as XLA does for a GPU, so it cannot reach low peaks. Unlike XLA, it
neither compresses nor offloads, and puts a repeat just before its reader. Keeping an input alive
adds memory at ops that are already passed, so it goes through the schedule again, up to four times.
"""

import heapq
import math
from bisect import insort
from dataclasses import dataclass
from itertools import count
from typing import ClassVar, NamedTuple

import numpy as np

from acsolve.core.budget import Kind
from acsolve.core.graph import Graph
from acsolve.core.schedule import Schedule, without_unread
from acsolve.solvers.allowance import Allowance
from acsolve.solvers.attempt import Attempt
from acsolve.solvers.passes import most_steps, solve_by_passes
from acsolve.solvers.protocol import Answer, Problem

_WALKS = 4  # over one schedule, at most
_MOVES = 2  # of an op whose results are still unread, or two ops could leapfrog for ever

# A place in the schedule. Each ends in infinity, so that there is always room just before it.
Place = tuple[float, ...]


@dataclass(frozen=True)
class Xla:
    """XLA's greedy rematerializer: where memory is over the limit, repeat what frees the most."""

    limits: ClassVar[tuple[Kind, ...]] = ("peak",)

    def solve(self, problem: Problem) -> Answer:
        allowance = Allowance.start(problem.effort, problem.time_limit)
        longest = most_steps(problem)

        def walk(limit: int) -> Schedule:
            # Keeping an input alive adds memory at ops already passed, so one walk can end over.
            best = Attempt.plain(aim := Problem(problem.graph, "peak", limit))
            for _ in range(_WALKS):
                found = _Walk(problem.graph, best.schedule).run(limit, longest, allowance)
                if not found or (attempt := Attempt.of(aim, found)) >= best:
                    break
                if not (best := attempt).excess:
                    break
            return best.schedule

        return solve_by_passes(problem, walk, allowance)


class _Use(NamedTuple):
    place: Place
    reads: bool  # or else it writes


class _Walk:
    def __init__(self, graph: Graph, schedule: Schedule) -> None:
        self._graph, self._sizes = graph, [buffer.size for buffer in graph.buffers]
        self._reads = [{b for b in op.reads if graph.producer[b] is not None} for op in graph.ops]
        self._ordered = {op for earlier in graph.after for op in earlier}
        self._ahead: list[tuple[Place, int]] = []
        self._uses: list[list[_Use]] = [[] for _ in graph.buffers]  # those still ahead, in order
        for step, op in enumerate(schedule):
            self._insert(op, (step, math.inf))
        self._serial = count()
        self._steps: list[int | None] = []
        self._unread: dict[int, int] = {}  # the step of each op whose results nothing has read yet
        self._moves = [0] * len(graph.ops)
        self._live: set[int] = set()
        self._bytes = 0
        self._busy: set[int] = set()  # the buffers of the op in progress
        self._merits = np.zeros(len(graph.ops))
        self._changed: set[int] = set()  # buffers, since the merits were last worked out

    def run(self, limit: int, longest: float, allowance: Allowance) -> Schedule | None:
        """The new schedule, or None if it takes too many steps or too long."""
        while self._ahead:
            op = heapq.heappop(self._ahead)[1]
            self._begin(op)
            while self._bytes + self._graph.ops[op].scratch > limit:
                if len(self._steps) > longest or allowance.expired:
                    return None
                if (best := self._best()) is None:
                    break
                self._repeat(best)
            self._end()
        return without_unread(self._graph, tuple(op for op in self._steps if op is not None))

    def _insert(self, op: int, place: Place) -> None:
        heapq.heappush(self._ahead, (place, op))
        for buffer in (*self._reads[op], *self._graph.ops[op].writes):
            insort(self._uses[buffer], _Use(place, buffer in self._reads[op]))

    def _begin(self, op: int) -> None:
        self._busy = self._reads[op].union(self._graph.ops[op].writes)
        for buffer in self._busy:
            del self._uses[buffer][0]
            self._mark(buffer, live=True)
        for parent in self._graph.parents[op]:
            self._unread.pop(parent, None)
            self._moves[parent] = 0
        if op not in self._ordered:
            self._unread[op] = len(self._steps)
        self._steps.append(op)

    def _end(self) -> None:
        for buffer in self._busy:
            self._mark(buffer, self._graph.buffers[buffer].kept or self._awaited(buffer))

    def _awaited(self, buffer: int) -> bool:
        return bool(self._uses[buffer]) and self._uses[buffer][0].reads

    def _mark(self, buffer: int, live: bool) -> None:
        self._bytes += self._sizes[buffer] * (live - (buffer in self._live))
        (self._live.add if live else self._live.discard)(buffer)
        self._changed.add(buffer)

    def _best(self) -> int | None:
        graph = self._graph
        for op in {o for b in self._changed for o in (graph.producer[b], *graph.readers[b])}:
            if op is not None:
                self._merits[op] = self._merit(op)
        self._changed.clear()
        best = int(self._merits.argmax())
        return best if self._merits[best] > 0 else None

    def _merit(self, index: int) -> float:
        """The bytes that a repeat saves now. One that only moves an op is free, and beats all."""
        op = self._graph.ops[index]
        if op.pinned or self._live.isdisjoint(op.writes) or self._moves[index] >= _MOVES:
            return 0
        if any(b in self._busy or self._graph.buffers[b].kept for b in op.writes):
            return 0
        saved = sum(self._sizes[buffer] for buffer in self._live.intersection(op.writes))
        for buffer in self._reads[index] - self._live:
            remade = self._uses[buffer] and self._uses[buffer][0].place < self._next_read(index)
            saved -= 0 if remade else self._sizes[buffer]
        return math.inf if saved > 0 and index in self._unread else saved

    def _next_read(self, op: int) -> Place:
        return min(self._uses[b][0].place for b in self._graph.ops[op].writes if b in self._live)

    def _repeat(self, op: int) -> None:
        self._insert(op, (*self._next_read(op)[:-1], next(self._serial), math.inf))
        if op in self._unread:
            self._steps[self._unread.pop(op)] = None
            self._moves[op] += 1
        for buffer in self._graph.ops[op].writes:
            self._mark(buffer, live=False)
        for buffer in self._reads[op]:
            self._mark(buffer, buffer in self._live or self._awaited(buffer))
