"""The flow network whose cuts are the choices of what to hold at one moment of a step.

The moment is the first execution of some op: the boundary, for saved bytes. A node on the sink's
side means that its op runs after the moment, or that its buffer is read after it. Then

- an op that must have run before the moment pays its cost if it runs after it too;
- a buffer that is read after the moment pays its size unless its op runs after it;
- an op that may run on either side has a second node, for "only after". It pays its cost if it
  runs on both, and it can run before only if the ops that it needs do.

Every schedule gives a cut that holds no more bytes and has no more extra cost. At the boundary the
converse holds too, through `schedule_from_saved`.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import count
from math import gcd

import numpy as np

from acsolve.core.errors import InputError
from acsolve.core.graph import Graph
from acsolve.solvers.flow.maxflow import ENGINES, SINK, SOURCE, Integers, Mask


@dataclass(frozen=True)
class Cut:
    saved_bytes: int
    extra_cost: int  # in the graph's units
    side: Mask = field(compare=False, repr=False)  # for each node, whether it is with the sink


class Network:
    """With no `moment`, a cut's bytes are saved bytes. With one, they are all that is alive then.

    Each arc has a size, or a cost, or is hard and may not be cut. The forward ops in `keep` are
    not recomputed, as if they were pinned.
    """

    def __init__(
        self,
        graph: Graph,
        moment: int | None = None,
        engine: str = "ortools",
        keep: Collection[int] = (),
    ) -> None:
        pivot = graph.boundary if moment is None else moment
        if pivot is None:
            raise InputError("a graph with no boundary has no saved tensors")
        self.graph, self.engine = graph, ENGINES[engine]
        self._pivot, self._for_peak = pivot, moment is not None
        self._ids = count(2)
        self._arcs: list[tuple[int, int, int, int]] = []
        self.late: list[int] = []  # for each op, its node
        self._only_late: list[int] = []
        self._add_ops(keep)
        self._add_buffers()
        self.nodes = next(self._ids)
        table = np.array(self._arcs, dtype=object).reshape(-1, 4)
        self.tails, self.heads = table[:, 0].astype(np.int32), table[:, 1].astype(np.int32)
        self.sizes: Integers = table[:, 2]
        self.costs: Integers = table[:, 3]
        self.hard: Mask = (self.sizes == 0) & (self.costs == 0)
        self.size_unit, self.cost_unit = gcd(*self.sizes) or 1, gcd(*self.costs) or 1

    def cheapest(self, per_byte: int, per_cost: int) -> Cut:
        """The cut of least `per_byte * bytes + per_cost * cost` that moves the fewest ops late."""
        capacities = self.sizes * per_byte + self.costs * per_cost
        return self.cut_under(
            capacities // gcd(per_byte * self.size_unit, per_cost * self.cost_unit)
        )

    def cut_under(self, capacities: Integers) -> Cut:
        """The minimum cut, given a capacity for each arc that is not hard."""
        capacities = capacities.copy()
        capacities[self.hard] = int(capacities.sum()) + 1
        return self.cut(self.engine(self.nodes, self.tails, self.heads, capacities))

    def cut(self, side: Mask) -> Cut:
        crossing = self.crossing(side)
        return Cut(int(self.sizes[crossing].sum()), int(self.costs[crossing].sum()), side)

    def crossing(self, side: Mask) -> Mask:
        return ~side[self.tails] & side[self.heads]

    def recomputed(self, cut: Cut) -> list[int]:
        """The ops before the moment that run again after it."""
        return [op for op in range(self._pivot) if cut.side[self.late[op]]]

    def saved(self, cut: Cut) -> frozenset[int]:
        """The buffers to give `schedule_from_saved` for a cut at the boundary."""
        graph, late = self.graph, cut.side[self.late].tolist()
        late[self._pivot] = False
        saved: set[int] = set()
        for index, op in enumerate(graph.ops):
            if not late[index] and index != self._pivot:
                saved.update(b for b in op.writes if any(late[r] for r in graph.readers[b]))
                if index > self._pivot and not any(graph.readers[b] for b in op.writes):
                    saved.update(op.writes)  # nothing else would move this op into forward
        return frozenset(saved)

    def hoisted(self, cut: Cut) -> list[int]:
        """The backward ops with no result that a cut at the boundary runs in forward."""
        backward = range(self._pivot + 1, len(self.graph.ops))
        return [op for op in backward if not (self.graph.ops[op].writes or cut.side[self.late[op]])]

    def _add_ops(self, keep: Collection[int]) -> None:
        graph, before = self.graph, ancestors(self.graph, self._pivot)
        for index, op in enumerate(graph.ops):
            needs = () if index in before else graph.parents[index] + graph.after[index]
            waits = [self._only_late[other] for other in needs]
            if index in before:
                only, late = SOURCE, SOURCE if op.pinned or index in keep else next(self._ids)
            elif index == self._pivot or SINK in waits:
                only = late = SINK
            else:
                only = next(self._ids)
                late = only if op.pinned else next(self._ids)
                for tail, head in ((late, only), *((only, other) for other in waits)):
                    self._arc(tail, head)
            if op.cost:
                self._arc(only, late, cost=op.cost)
            self.late.append(late)
            self._only_late.append(only)

    def _add_buffers(self) -> None:
        graph, pivot = self.graph, self.graph.ops[self._pivot]
        at_hand = {*pivot.reads, *pivot.writes} if self._for_peak else set()
        if self._for_peak and pivot.scratch:
            self._arc(SOURCE, SINK, size=pivot.scratch)
        for index, (buffer, op) in enumerate(zip(graph.buffers, graph.producer, strict=True)):
            if op is None or not buffer.size:
                continue
            if index in at_hand:
                self._arc(SOURCE, SINK, size=buffer.size)
            elif self._for_peak and buffer.kept:
                self._arc(self._only_late[op], SINK, size=buffer.size)
            elif self.late[op] != SINK:
                readers = {self.late[r] for r in graph.readers[index] if r != self._pivot}
                self._arc(self.late[op], self._any_of(readers - {SOURCE}), size=buffer.size)

    def _any_of(self, nodes: set[int]) -> int:
        """A node that is with the sink if one of `nodes` is."""
        if SINK in nodes:
            return SINK
        if len(nodes) <= 1:
            return min(nodes, default=SOURCE)
        joint = next(self._ids)
        for node in sorted(nodes):
            self._arc(joint, node)
        return joint

    def _arc(self, tail: int, head: int, size: int = 0, cost: int = 0) -> None:
        if tail not in (head, SINK) and head != SOURCE:
            self._arcs.append((tail, head, int(size), int(cost)))


def ancestors(graph: Graph, target: int) -> set[int]:
    """The ops whose first execution must come before that of `target`."""
    found = {target}
    for index in range(target, -1, -1):
        if index in found:
            found.update(graph.parents[index], graph.after[index])
    return found - {target}
