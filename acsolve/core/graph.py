"""A training step as ops that read and write buffers."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import msgspec

from acsolve.core.errors import InputError
from acsolve.core.files import write_atomically
from acsolve.core.link import Link, Transfers

FORMAT_NAME = "acsolve.graph"
FORMAT_VERSION = 2


@dataclass(frozen=True, slots=True)
class Buffer:
    """One storage. Views of it are not buffers."""

    name: str
    size: int  # in bytes
    # Inputs and parameters exist before the step: no op writes them and no budget counts them.
    kind: Literal["activation", "input", "parameter"] = "activation"
    # The caller holds it (a gradient, a returned value), so its first copy lives to the end.
    kept: bool = False
    type: str = ""  # for display, such as "f32[8, 256]"
    stays: bool = False  # it cannot be offloaded


@dataclass(frozen=True, slots=True)
class Op:
    """One kernel. `reads` and `writes` index the graph's buffers, and `after` its ops."""

    name: str  # it need not be unique
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()  # each execution writes a fresh copy of all of them
    cost: int = 0  # in the units of the graph's cost model: nanoseconds for a roofline
    scratch: int = 0  # bytes held only while it runs
    pinned: str = ""  # why it must run exactly once; empty if it may run again
    after: tuple[int, ...] = ()  # ops whose first execution must precede this op's first
    flops: int = 0  # for reports, and to tell the costly ops from the cheap ones
    target: str = ""  # for display, like `module` and `source`
    module: str = ""
    source: str = ""
    updates: tuple[int, ...] = ()  # weights that it overwrites: no op may read them afterwards


@dataclass(frozen=True, slots=True)
class Candidate:
    """An item of a recorded knapsack: an op whose results are costly to recompute."""

    op: int
    size: int
    runtime: float  # in the planner's own units
    saved: bool  # the knapsack's choice, which a min-cut then turns into the plan


@dataclass(frozen=True, slots=True)
class Recorded:
    """What a trace says that its planner did."""

    planner: str
    schedule: tuple[int, ...]
    candidates: tuple[Candidate, ...] = ()
    budget: float | None = None  # the fraction that it was given
    note: str = ""  # anything wrong with the plan
    transfers: Transfers = ()


@dataclass(frozen=True)
class Graph:
    """Ops in an order in which they can run, each buffer written by at most one of them.

    `boundary` indexes the pinned op that stands for the caller between forward and backward: it
    reads forward's results and writes the tangents. Ops before it are forward, and ops after it
    are backward. A plain graph has none.

    A `partial` graph comes from a trace that gives only a knapsack and a topology. Only its
    candidates have a size and a cost, and its last op reads them all, so `simulate` scores a
    choice exactly as the knapsack does. Its peak means nothing.

    It raises `InputError` for an index that does not exist, a negative size or cost, an activation
    that is not written exactly once, or an op that comes before one that it needs.
    """

    ops: tuple[Op, ...]
    buffers: tuple[Buffer, ...]
    boundary: int | None = None  # a graph with none takes only a peak
    name: str = "graph"
    cost_model: str = ""  # for display, like `name`
    budget_range: tuple[int, int] | None = None  # the saved bytes that budgets 0 and 1 stand for
    partial: str = ""  # what is missing, when only the knapsack solvers can work
    recorded: Recorded | None = field(default=None, compare=False)  # the plan of its trace
    link: Link | None = None  # over which saved buffers may be offloaded

    def __post_init__(self) -> None:
        self._check_buffers()
        self._check_ops()
        if self.boundary is not None and not (
            0 <= self.boundary < len(self.ops) and self.ops[self.boundary].pinned
        ):
            raise InputError(f"the boundary, {self.boundary}, is not the index of a pinned op")
        if self.budget_range and not 0 <= self.budget_range[0] <= self.budget_range[1]:
            raise InputError(f"the budget range {self.budget_range} is not two rising sizes")
        if self.recorded:
            for index in (*self.recorded.schedule, *(item.op for item in self.recorded.candidates)):
                if not 0 <= index < len(self.ops):
                    raise InputError(f"the recorded plan names op {index}, which does not exist")

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {len(self.ops)} ops, {len(self.buffers)} buffers>"

    @cached_property
    def producer(self) -> tuple[int | None, ...]:
        """For each buffer, the op that writes it; None for inputs and parameters."""
        producer: list[int | None] = [None] * len(self.buffers)
        for index, op in enumerate(self.ops):
            for buffer in op.writes:
                if producer[buffer] is not None:
                    raise InputError(f"buffer {self.buffers[buffer].name!r} is written twice")
                producer[buffer] = index
        return tuple(producer)

    @cached_property
    def readers(self) -> tuple[tuple[int, ...], ...]:
        """For each buffer, the ops that read it, in the graph's order."""
        readers: list[list[int]] = [[] for _ in self.buffers]
        for index, op in enumerate(self.ops):
            for buffer in dict.fromkeys(op.reads):
                readers[buffer].append(index)
        return tuple(map(tuple, readers))

    @cached_property
    def parents(self) -> tuple[tuple[int, ...], ...]:
        """For each op, the ops that write what it reads."""
        writers = ([self.producer[buffer] for buffer in op.reads] for op in self.ops)
        return tuple(tuple(sorted({op for op in ops if op is not None})) for ops in writers)

    @cached_property
    def after(self) -> tuple[tuple[int, ...], ...]:
        """For each op, all of its ordering edges: `Op.after` and those that the boundary implies.

        Every forward op runs before the boundary, and a pinned backward op after it. With these
        edges a solver may treat the boundary as an ordinary pinned op.
        """
        after = [op.after for op in self.ops]
        if (boundary := self.boundary) is not None:
            ordered = {p for i in range(boundary + 1) for p in (*self.parents[i], *after[i])}
            after[boundary] += tuple(i for i in range(boundary) if i not in ordered)
            for index in range(boundary + 1, len(self.ops)):
                if self.ops[index].pinned and boundary not in after[index]:
                    after[index] += (boundary,)
        return tuple(after)

    @cached_property
    def backward_only(self) -> frozenset[int]:
        """The boundary and the ops that must follow it. Other backward ops may run in forward."""
        if self.boundary is None:
            return frozenset()
        late = {self.boundary}
        for index in range(self.boundary + 1, len(self.ops)):
            if not late.isdisjoint(self.parents[index] + self.after[index]):
                late.add(index)
        return frozenset(late)

    @cached_property
    def base_cost(self) -> int:
        """The cost with no recomputation."""
        return sum(op.cost for op in self.ops)

    @cached_property
    def has_updates(self) -> bool:
        return any(op.updates for op in self.ops)

    @property
    def parameter_bytes(self) -> int:
        return sum(buffer.size for buffer in self.buffers if buffer.kind == "parameter")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph as JSON, for `acsolve.load`."""
        write_atomically(path, msgspec.json.encode(self.document()) + b"\n")

    def document(self) -> dict[str, object]:
        """What a graph file holds. Format 2 adds updates and links, which 1 would ignore."""
        version = 2 if self.has_updates or self.link else 1
        return {"kind": FORMAT_NAME, "format": version, "graph": self}

    def _check_buffers(self) -> None:
        for op in self.ops:
            for index in (*op.reads, *op.writes, *op.updates):
                if not 0 <= index < len(self.buffers):
                    raise InputError(f"op {op.name!r} names buffer {index}, which does not exist")
        for buffer, producer in zip(self.buffers, self.producer, strict=True):
            if buffer.size < 0:
                raise InputError(f"buffer {buffer.name!r} has a negative size")
            if buffer.kind == "activation" and producer is None:
                raise InputError(f"no op writes buffer {buffer.name!r}")
            if buffer.kind != "activation" and producer is not None:
                raise InputError(f"an op writes the {buffer.kind} {buffer.name!r}")

    def _check_update(self, index: int, weight: int) -> None:
        op, name = self.ops[index], self.buffers[weight].name
        if not op.pinned or op.writes or self.producer[weight] is not None:
            raise InputError(
                f"op {op.name!r} updates {name!r}, so it must be pinned and write nothing, "
                "and that buffer must be a parameter or an input"
            )
        if max(self.readers[weight], default=0) > index:
            raise InputError(f"the graph is out of order: {name!r} is read after {op.name!r}")

    def _check_ops(self) -> None:
        for index, op in enumerate(self.ops):
            if min(op.cost, op.scratch, op.flops) < 0:
                raise InputError(f"op {op.name!r} has a negative cost or scratch")
            for weight in op.updates:
                self._check_update(index, weight)
            for earlier in (*self.parents[index], *op.after):
                if not 0 <= earlier < len(self.ops):
                    raise InputError(f"op {op.name!r} follows op {earlier}, which does not exist")
                if earlier >= index:
                    raise InputError(
                        f"the graph is cyclic or out of order: op {op.name!r} needs "
                        f"{self.ops[earlier].name!r}, which does not come before it"
                    )
