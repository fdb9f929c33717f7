"""A step of several graphs: calls to them, joined by the tensors that pass from one to another.

Forward runs the calls in order, and backward in reverse. `StepGraph.unroll` writes that out as one
graph with every execution as an op of its own, so that `simulate` judges it like any other.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from acsolve.core.graph import Buffer, Graph, Op
from acsolve.core.link import Transfers
from acsolve.core.schedule import Schedule, plain_schedule
from acsolve.core.simulate import Simulation, simulate

Indices = tuple[int | None, ...]  # None stands for a value that is no tensor

UNCOMPILED = "uncompiled code"  # the name of the buffers that no graph makes
_BEFORE = -1  # in place of the call that made a tensor which existed before the step


class Ports(NamedTuple):
    """The buffers through which a graph meets the rest of its step."""

    inputs: Indices = ()
    results: Indices = ()
    gradients: Indices = ()  # one for each input


class Run(NamedTuple):
    """A graph as it runs: in the order of a schedule."""

    graph: Graph
    schedule: Schedule
    ports: Ports = Ports()


def spelled_out(run: Run, transfers: Transfers) -> Run:
    """A run that offloads, as one that does not: each copy of a buffer is a buffer of its own."""
    if not transfers:
        return run
    graph, schedule, ports = run
    reads, writes = ([list[int]() for _ in schedule] for _ in range(2))
    lives = sorted(simulate(graph, schedule, transfers).lifetimes, key=lambda life: life.start)
    buffers = [buffer for buffer in graph.buffers if buffer.kind != "activation"]
    given = (index for index, buffer in enumerate(graph.buffers) if buffer.kind != "activation")
    first = {old: new for new, old in enumerate(given)}
    for step, op in enumerate(schedule):
        reads[step] += (first[buffer] for buffer in graph.ops[op].reads if buffer in first)
    for old, start, end in lives:
        kept = first.setdefault(old, len(buffers)) == len(buffers) and graph.buffers[old].kept
        writes[start].append(len(buffers))
        reads[end] += [len(buffers)] * (end > start and not kept)
        buffers.append(replace(graph.buffers[old], kept=kept))
    ops = (
        replace(graph.ops[op], reads=tuple(r), writes=tuple(w), after=(), updates=())
        for op, r, w in zip(schedule, reads, writes, strict=True)
    )
    spelled = Graph(tuple(ops), tuple(buffers), schedule.index(graph.boundary), graph.name)
    moved = (tuple(None if b is None else first[b] for b in listed) for listed in ports)
    return Run(spelled, plain_schedule(spelled), Ports(*moved))


@dataclass(frozen=True)
class Shared:
    """A tensor that some call takes or returns."""

    size: int = 0  # the bytes that uncompiled code allocated for it, if it did
    last_call: int | None = None  # the caller lets go of it after this call; None if it never does


@dataclass(frozen=True)
class Call:
    """One run of a graph. Its arguments and results index the step's shared tensors."""

    graph: int
    arguments: Indices = ()
    results: Indices = ()
    keeps_arguments: bool = False  # until its backward begins, in case it is to run again
    away: int = 0  # the bytes of what it holds that wait on the host, between its two halves


class Overhead(NamedTuple):
    """What an allocator takes beside a step's tensors: some bytes, and a share of theirs."""

    fixed: int = 0
    share: float = 0.0
    holes: int = 0  # the most that pages which are partly used take, beside an eighth of the bytes

    def on(self, tensors: int) -> int:
        return (
            self.fixed
            + tensors
            + math.ceil(tensors * self.share)
            + min(max(tensors, 0) // 8, self.holes)
        )

    def within(self, total: int) -> int:
        """The most bytes of tensors that `total` has room for."""
        left = total - self.fixed
        if left <= 0 or not (self.share or self.holes):
            return left
        guess = int(max(left / (1 + self.share + 1 / 8), (left - self.holes) / (1 + self.share)))
        return next(n for n in range(guess + 2, -1, -1) if self.on(n) <= total)


@dataclass(frozen=True)
class Resident:
    """The bytes that training holds beside the step's own. Only `memory=` counts them."""

    weights: int = 0
    gradients: int = 0
    state: int = 0  # the optimizer's
    buffers: int = 0
    inputs: int = 0
    other: int = 0  # all else on the device, and earlier calls that wait for their backward
    during: int = 0  # the optimizer's temporaries, if it runs inside backward
    after: int = 0  # and if it runs afterwards, in the room that the step has left

    @property
    def parts(self) -> dict[str, int]:
        """What is held throughout the step, by name."""
        return {
            "weights": self.weights,
            "gradients": self.gradients,
            "optimizer state": self.state,
            "optimizer temporaries": self.during,
            "buffers": self.buffers,
            "inputs": self.inputs,
            "other tensors": self.other,
        }

    @property
    def total(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True)
class StepGraph:
    """The calls of one step. The default is a step that is one graph and nothing else."""

    calls: tuple[Call, ...] = (Call(0),)
    shared: tuple[Shared, ...] = ()
    uncompiled: int = 0  # bytes that other code may hold at any time during the step
    resident: Resident = Resident()
    overhead: Overhead = Overhead()  # noqa: RUF009

    def unroll(self, runs: Sequence[Run]) -> "Unrolled":
        """The step as one graph, if each graph that the calls name runs as in `runs`."""
        return _Unroller(self, runs).unrolled


@dataclass(frozen=True)
class Unrolled:
    """A whole step, with the positions of each call's forward and backward among its ops."""

    graph: Graph
    forward: tuple[range, ...]
    backward: tuple[range, ...]
    away: tuple[int, ...] = ()  # for each call

    @cached_property
    def simulation(self) -> Simulation:
        return simulate(self.graph, plain_schedule(self.graph))

    @cached_property
    def memory(self) -> Sequence[int]:
        """The bytes on the device during each op."""
        change = [0] * (len(self.graph.ops) + 1)
        for size, forward, backward in zip(self.away, self.forward, self.backward, strict=False):
            change[forward.stop] -= size
            change[backward.start] += size
        return list(map(operator.add, self.simulation.memory, accumulate(change)))

    @cached_property
    def peak(self) -> int:
        return max(self.memory)

    @property
    def peak_step(self) -> int:
        return self.memory.index(self.peak)

    def peak_in(self, ops: range) -> int:
        return max(self.memory[ops.start : ops.stop], default=0)


class _Unroller:
    def __init__(self, step: StepGraph, runs: Sequence[Run]) -> None:
        self.step, self.runs = step, [runs[call.graph] for call in step.calls]
        self.ops: list[Op] = []
        self.buffers: list[Buffer] = []
        self.storage: dict[int, list[int]] = {}  # the buffers behind each shared tensor
        self.maker: dict[int, int] = {}  # the call that made a shared tensor, or first took it
        self.gradient: dict[int, int] = {}  # of a shared tensor, while it waits for its maker
        # For each call, from its graph's buffers to their first and their latest copies here.
        self.first: list[dict[int, int]] = [{} for _ in step.calls]
        self.latest: list[dict[int, list[int]]] = [{} for _ in step.calls]

        order = range(len(step.calls))
        self._add(UNCOMPILED, writes=[Buffer(UNCOMPILED, step.uncompiled, kept=True)])
        forward = [self._forward(index) for index in order]
        boundary = len(self.ops)
        self._add("boundary")
        backward = [self._backward(index) for index in reversed(order)]
        for buffer in self.gradient.values():
            self._keep(buffer)
        graph = Graph(tuple(self.ops), tuple(self.buffers), boundary)
        self.unrolled = Unrolled(
            graph,
            tuple(forward),
            tuple(reversed(backward)),
            tuple(call.away for call in step.calls),
        )

    def _forward(self, index: int) -> range:
        call, (graph, schedule, ports), start = (
            self.step.calls[index],
            self.runs[index],
            len(self.ops),
        )
        for tensor, buffer in _pairs(call.arguments, ports.inputs):
            if tensor not in self.storage:
                size = self.step.shared[tensor].size
                made = self._add(UNCOMPILED, writes=[Buffer(UNCOMPILED, size)]) if size else []
                self._share(tensor, made, index if size else _BEFORE)
            self.latest[index][buffer] = self.storage[tensor]
        turn = schedule.index(graph.boundary)
        self._execute(index, schedule[:turn])
        returned = self._reads(index, graph.ops[schedule[turn]])
        for tensor, buffer in _pairs(call.results, ports.results):
            if buffer in self.first[index] and self.maker.get(tensor, index) == index:
                self._share(tensor, [self.first[index][buffer]], index)
        held = (t for t in self.storage if self.step.shared[t].last_call == index)
        self._add("return", [*returned, *(b for tensor in held for b in self.storage[tensor])])
        return range(start, len(self.ops))

    def _backward(self, index: int) -> range:
        call, (graph, schedule, ports), start = (
            self.step.calls[index],
            self.runs[index],
            len(self.ops),
        )
        # The gradients that waited for this call become its tangents, which its boundary writes.
        self._receive(call.results, index)
        if call.keeps_arguments:
            self._add("let go", [b for x in call.arguments for b in self.storage.get(x, ())])  # type: ignore[arg-type]
        turn = schedule.index(graph.boundary)
        self._execute(index, schedule[turn:])
        first = self.first[index]
        gradients = [
            (t, first[b]) for t, b in _pairs(call.arguments, ports.gradients) if b in first
        ]
        for _, buffer in gradients:
            self._keep(buffer, False)
        self._add("return", [buffer for _, buffer in gradients])
        for tensor, buffer in gradients:
            if (earlier := self.gradient.setdefault(tensor, buffer)) != buffer:
                total = max(self.buffers[earlier], self.buffers[buffer], key=lambda b: b.size)
                [self.gradient[tensor]] = self._add("sum of gradients", [earlier, buffer], [total])
        # Uncompiled code takes the gradients of what it made, unless autograd keeps them.
        taken = (tensor for tensor, _ in gradients)
        self._receive((t for t in taken if self.step.shared[t].last_call is not None), index)
        return range(start, len(self.ops))

    def _execute(self, index: int, schedule: Schedule) -> None:
        graph, first = self.runs[index].graph, self.first[index]
        for position in schedule:
            op = graph.ops[position]
            reads = () if position == graph.boundary else self._reads(index, op)
            copies = range(len(self.buffers), len(self.buffers) + len(op.writes))
            for buffer, copy in zip(op.writes, copies, strict=True):
                self.buffers.append(graph.buffers[buffer])
                self.latest[index][buffer] = [copy]
                if first.setdefault(buffer, copy) != copy:
                    self._keep(copy, False)
            self.ops.append(Op(op.name, reads, tuple(copies), op.cost, op.scratch))

    def _share(self, tensor: int, buffers: list[int], maker: int) -> None:
        self.storage[tensor] = [*self.storage.get(tensor, ()), *buffers]
        self.maker[tensor] = maker
        for buffer in buffers:
            self._keep(buffer, self.step.shared[tensor].last_call is None)

    def _receive(self, tensors: Iterable[int | None], index: int) -> None:
        """Let go of the gradients of those `tensors` that entered the step at call `index`."""
        own = [t for t in self.gradient.keys() & set(tensors) if self.maker[t] == index]
        self._add("receive gradients", [self.gradient.pop(tensor) for tensor in sorted(own)])

    def _reads(self, index: int, op: Op) -> tuple[int, ...]:
        return tuple(copy for buffer in op.reads for copy in self.latest[index].get(buffer, ()))

    def _keep(self, buffer: int, kept: bool = True) -> None:
        if self.buffers[buffer].kept != kept:
            self.buffers[buffer] = replace(self.buffers[buffer], kept=kept)

    def _add(
        self, name: str, reads: Sequence[int] = (), writes: Sequence[Buffer] = ()
    ) -> list[int]:
        """An op of the caller's or of autograd's, which costs nothing. Gives what it writes."""
        written = range(len(self.buffers), len(self.buffers) + len(writes))
        self.buffers += writes
        self.ops.append(Op(name, tuple(reads), tuple(written), pinned="it is outside the graphs"))
        return list(written)


def _pairs(tensors: Indices, buffers: Indices) -> list[tuple[int, int]]:
    pairs = zip(tensors, buffers, strict=False)
    return [
        (tensor, buffer) for tensor, buffer in pairs if tensor is not None and buffer is not None
    ]
