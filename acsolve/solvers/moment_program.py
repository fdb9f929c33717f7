"""An integer program that relaxes all schedules in which some ops first run in a given order.

Those first executions are the *moments*, and each ends a window. The variables say which ops have
run by the end of each window, which run again in it, and which buffers are then alive. Every such
schedule that fits gives a solution that costs no more.
"""

from collections import Counter
from collections.abc import Sequence

from acsolve.core.graph import Graph
from acsolve.solvers.backends import IntegerProgram
from acsolve.solvers.flow.bounds import working_bytes

_NEGLIGIBLE = 10**-4  # of the limit: a smaller buffer counts as always at hand
_BULKY = 0.5  # of the limit: an op that holds this much is checked in every window

Sum = dict[int, int]  # a coefficient for each variable


def ancestor_bits(graph: Graph) -> list[int]:
    """For each op, as a set of bits, itself and the ops that must first run before it."""
    found: list[int] = []
    for index in range(len(graph.ops)):
        found.append(1 << index)
        for earlier in (*graph.parents[index], *graph.after[index]):
            found[index] |= found[earlier]
    return found


class MomentProgram:
    """A repeat of backward is followed back until it has cost `horizon`, and then gets its inputs
    for nothing. Otherwise every window would have variables for all the layers that are done.
    """

    def __init__(self, graph: Graph, limit: int, moments: Sequence[int], horizon: int) -> None:
        self.graph, self.limit, self.program = graph, limit, IntegerProgram()
        self.cost: Sum = {}
        self._horizon = horizon
        self._no, self._yes = self.program.variable(0, 0), self.program.variable(1, 1)
        self._ancestors, self._working = ancestor_bits(graph), working_bytes(graph)
        self._sizes = {
            index: buffer.size
            for index, buffer in enumerate(graph.buffers)
            if buffer.kind == "activation" and buffer.size > _NEGLIGIBLE * limit
        }
        self._ran = [self._no] * len(graph.ops)  # by the end of the latest window
        self._alive: dict[int, int] = {}  # likewise
        for done in range(len(moments) + 1):
            self._add_window(moments[done:])

    def _add_window(self, ahead: Sequence[int]) -> None:
        """The steps up to the first of the moments `ahead`, or else to the end."""
        graph, before, held = self.graph, self._ran, self._alive
        self._ran = self._first_runs(ahead)
        runs, wanted = self._runs(before)
        self._alive = self._alive_at(ahead[0], wanted) if ahead else {}

        def supply(buffer: int, demand: Sum) -> None:
            made = runs.get(graph.producer[buffer] or 0, {})
            self._at_most(demand, {held.get(buffer, self._no): 1}, made)

        for op, run in runs.items():
            for buffer in wanted.intersection(graph.ops[op].reads):
                supply(buffer, run)
        for buffer, alive in self._alive.items():
            if buffer in wanted:
                supply(buffer, {alive: 1})
        self._check_bulky_ops(runs, held)

    def _first_runs(self, ahead: Sequence[int]) -> list[int]:
        ran, waiting = list[int](), sum(1 << moment for moment in ahead)
        for op, before in enumerate(self._ran):
            if not ahead or before == self._yes or self._ancestors[ahead[0]] >> op & 1:
                ran.append(self._yes)
            elif self._ancestors[op] & waiting:
                ran.append(self._no)
            else:
                ran.append(self.program.variable())
                self._at_most({before: 1}, {ran[op]: 1})
                for earlier in (*self.graph.parents[op], *self.graph.after[op]):
                    self._at_most({ran[op]: 1}, {ran[earlier]: 1})
        return ran

    def _runs(self, before: list[int]) -> tuple[dict[int, Sum], set[int]]:
        """Whether each op runs in the window, and the buffers that ops from here on may need."""
        graph, runs = self.graph, dict[int, Sum]()
        wanted: dict[int, int] = {}  # with the least that backward repeats before it is needed
        for index, op in reversed(list(enumerate(graph.ops))):
            ran = self._ran[index]
            run = {} if ran == before[index] else {ran: 1, before[index]: -1}
            depths = [wanted[b] for b in op.writes if b in wanted]
            if depths and not op.pinned and before[index] != self._no:
                again = self.program.variable()
                self._at_most({again: 1}, {before[index]: 1})
                self.cost[again], run[again] = op.cost, 1
            if run:
                runs[index] = run
            if before[index] != self._yes:
                depth = 0
            elif run:
                depth = min(depths) + op.cost * (index in graph.backward_only)
            else:
                continue
            for buffer in self._sizes.keys() & op.reads if depth <= self._horizon else ():
                wanted[buffer] = min(depth, wanted.get(buffer, depth))
        return runs, set(wanted)

    def _alive_at(self, moment: int, wanted: set[int]) -> dict[int, int]:
        graph, alive = self.graph, {}
        op = graph.ops[moment]
        memory = Counter({self._yes: op.scratch})
        for buffer, size in self._sizes.items():
            written = self._ran[graph.producer[buffer] or 0]
            if buffer in op.reads or buffer in op.writes:
                alive[buffer] = self._yes
            elif graph.buffers[buffer].kept:
                alive[buffer] = written
            elif written != self._no and buffer in wanted:
                alive[buffer] = self.program.variable()
            memory[alive.get(buffer, self._no)] += size
        self.program.at_most(memory, self.limit)
        return alive

    def _check_bulky_ops(self, runs: dict[int, Sum], held: dict[int, int]) -> None:
        """Whenever an op runs, it must fit beside what is held through the whole window."""
        graph, through = self.graph, {}
        bulky = [op for op in runs if self._working[op] >= _BULKY * self.limit]
        for buffer in self._alive.keys() & held.keys() if bulky else ():
            through[buffer] = self.program.variable()
            made = runs.get(graph.producer[buffer] or 0, {})
            self._at_most({self._alive[buffer]: 1}, {through[buffer]: 1}, made)
        for index in bulky if through else ():
            own = {*graph.ops[index].reads, *graph.ops[index].writes}
            memory = {v: self._sizes[b] for b, v in through.items() if b not in own}
            memory |= {v: sign * self._working[index] for v, sign in runs[index].items()}
            self.program.at_most(memory, self.limit)

    def _at_most(self, left: Sum, *right: Sum) -> None:
        row = Counter(left)
        for terms in right:
            row.subtract(terms)
        if self.program.span(row)[1] > 0:
            self.program.at_most(row, 0)
