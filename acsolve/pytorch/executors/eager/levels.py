"""From the record of a block to its levels: which slots to empty first, and what to run again."""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

from acsolve.core.budget import Limit
from acsolve.core.graph import Buffer, Graph, Op
from acsolve.planning.solving import Solve
from acsolve.pytorch.executors.eager.record import Record
from acsolve.pytorch.regions.measurement import Part
from acsolve.pytorch.regions.slots import Form, Level
from acsolve.solvers import flow

_MOST_LEVELS = 12
_MOST_OPS = 3000  # a longer record is a loop, which is recomputed whole or not at all
_BUDGETS = (0.85, 0.7, 0.55, 0.4, 0.25, 0.1)  # of the saved bytes, for a solver that the user names


class Needed(NamedTuple):
    """How to make some storages again."""

    ops: frozenset[int]  # that must do their work
    answers: frozenset[int]  # the held storages that stand in for the others' results


class Levels:
    """The ways to run one recorded call again."""

    def __init__(self, record: Record, forms: Sequence[Form], solve: Solve | None) -> None:
        """With no `solve`, the levels are the corners of the minimum cut's frontier."""
        self.record, self.solve = record, solve
        self._slots = {n: record.saves[n] for n, form in enumerate(forms) if form.group is not None}
        self._sizes = {form.group: form.size for form in forms if form.group is not None}
        self._groups = [form.group for form in forms]
        seen = all(storage is not None for storage, _ in self._slots.values())
        self.has_shortcuts = seen and len(record.ops) <= _MOST_OPS
        self._needed: dict[tuple[frozenset[int], frozenset[int]], Needed] = {}

    @cached_property
    def lowest(self) -> Level:
        """Ordinary checkpointing, which stops at the last tensor that is saved."""
        everything = frozenset(self._slots)
        return Level(everything, sum(op.cost for op in self.record.ops[: self.stop(everything)]))

    @property
    def most_alive(self) -> int:
        """The bytes of the call's storages, at the peak of a second run."""
        return max((op.alive for op in self.record.ops[: self.stop(self._slots)]), default=0)

    @property
    def all(self) -> Sequence[Level]:
        return (*self._partial, self.lowest) if self.has_shortcuts else (self.lowest,)

    def stop(self, emptied: Collection[int]) -> int:
        """The number of ops after which these slots have been filled."""
        return max((self.record.saves[slot][1] for slot in emptied), default=0)

    def needed(self, emptied: frozenset[int], held: frozenset[int]) -> Needed:
        """For the `emptied` slots, if the `held` ones still have their tensors."""
        if (emptied, held) not in self._needed:
            wanted, at_hand = (self._storages(slots) for slots in (emptied, held))
            at_hand = at_hand - wanted - self.record.hidden_writes - self._read_too_early
            while True:
                needed = self._leading_to(wanted, at_hand, self.stop(emptied))
                # An op that runs after all would overwrite the held tensor, or stand in for it.
                clashes = {
                    number
                    for op in map(self.record.ops.__getitem__, needed.ops)
                    for number in needed.answers & self._overwritten & {*op.makes, *op.overwrites}
                }
                if not clashes:
                    break
                at_hand -= clashes
            self._needed[emptied, held] = needed
        return self._needed[emptied, held]

    def distrust(self, overwritten: Collection[int]) -> None:
        """A shortcut has failed, because a hidden kernel wrote these storages, if any."""
        self.record.hidden_writes.update(overwritten)
        self.has_shortcuts &= bool(overwritten)
        self._needed.clear()
        vars(self).pop("_partial", None)

    def parts(self, level: Level | None, kept: int) -> tuple[Part, ...]:
        """Forward by submodule, for a call at `level` that also holds `kept` bytes."""
        emptied, ops = level.emptied if level else frozenset[int](), self.record.ops
        again: Collection[int] = range(self.stop(emptied))
        if level and level != self.lowest:
            again = self.needed(emptied, frozenset(self._slots) - emptied).ops
        cost, flops, saved = (Counter[tuple[str, bool]]() for _ in range(3))
        for index, op in enumerate(ops):
            cost[op.module, index in again] += op.cost
            flops[op.module, index in again] += op.flops
        for group, size in self._sizes.items():
            maker = self._makers.get(self.record.saves[group][0])
            saved["" if maker is None else ops[maker].module, group in emptied] += size
        saved["", False] += kept
        keys = dict.fromkeys((*cost, *saved))
        return tuple(Part(key[0], cost[key], flops[key], saved[key], key[1]) for key in keys)

    def largest_excess(self) -> int:
        """The most by which a second run is above the saved bytes, if later tensors are held."""
        saved, made, most = self._storages(self._slots), 0, 0
        for op in self.record.ops[: self.stop(self._slots)]:
            own = sum(self.record.sizes[number] for number in saved.intersection(op.makes))
            # An op that must run for one of its results makes the others again too.
            most, made = max(most, op.alive - made - own * (len(op.makes) == 1)), made + own
        return most + max(self.record.sizes, default=0)  # for the results that are skipped

    def _storages(self, slots: Collection[int]) -> frozenset[int]:
        found = (self.record.saves[slot][0] for slot in slots)
        return frozenset(number for number in found if number is not None)

    def _leading_to(self, wanted: frozenset[int], at_hand: frozenset[int], stop: int) -> Needed:
        read = set(wanted) | {number for number, when in self.record.hidden_reads if when <= stop}
        ops, draws = set(), False
        for index in reversed(range(stop)):
            op, result = self.record.ops[index], self.record.results[index]
            writes = (read - at_hand).intersection((*op.makes, *op.overwrites))
            # A hidden kernel runs in any case, and must not be given noise for an index.
            indices = self.record.is_opaque and _has_integers(result)
            if writes or op.always_runs or indices or (op.draws and draws):
                ops.add(index)
                read |= op.reads
                draws |= op.draws
        # One that nothing reads stands in too, or a blank would take as much memory again.
        written = {number for index in ops for number in self.record.ops[index].overwrites}
        idle = frozenset[int]() if self.record.is_opaque else at_hand - written
        return Needed(frozenset(ops), at_hand & read | idle)

    @cached_property
    def _makers(self) -> dict[int | None, int]:
        return {n: i for i, op in enumerate(self.record.ops) for n in op.makes if n is not None}

    @cached_property
    def _overwritten(self) -> frozenset[int]:
        return frozenset(number for op in self.record.ops for number in op.overwrites)

    @cached_property
    def _read_too_early(self) -> frozenset[int]:
        """The storages that are read and then overwritten, of which a slot has the later value."""
        read, found = set[int](), set[int]()
        for op in self.record.ops:
            found |= op.overwrites & read
            read |= op.reads - op.overwrites
        return frozenset(found)

    @cached_property
    def _partial(self) -> list[Level]:
        """A slot that is empty at one level is empty at the next, whatever the solver says."""
        graph, buffers = self._graph()
        levels, gone = list[Level](), frozenset[int]()
        for again in self._recomputed(graph):
            gone |= {
                number for number, buffer in buffers.items() if graph.producer[buffer] in again
            }
            emptied = frozenset(n for n, (number, _) in self._slots.items() if number in gone)
            if (
                emptied
                and emptied != self.lowest.emptied
                and not any(emptied == x.emptied for x in levels)
            ):
                needed = self.needed(emptied, frozenset(self._slots) - emptied)
                ops = [self.record.ops[op] for op in needed.ops]
                is_cheap = not any(op.flops for op in ops)
                levels.append(Level(emptied, sum(op.cost for op in ops), is_cheap))
        return levels

    def _recomputed(self, graph: Graph) -> list[set[int]]:
        """The ops that run again, under budgets from the largest to the smallest."""
        if self.solve is None:
            cuts = flow.frontier(graph)
            return [set(cuts.network.recomputed(cut)) for cut in cuts.corners(_MOST_LEVELS)[::-1]]
        budgets = (Limit("budget", int(part * sum(self._sizes.values()))) for part in _BUDGETS)
        schedules = (self.solve(graph, budget).schedule or () for budget in budgets)
        return [{op for op, runs in Counter(found).items() if runs > 1} for found in schedules]

    def _graph(self) -> tuple[Graph, dict[int, int]]:
        """The record as a graph, and the buffer of each storage that is in a slot.

        Only what autograd saves can be held, so every other buffer is too large for any budget.
        """
        record, too_large = self.record, sum(self._sizes.values()) + 1
        saved, passed_on = self._storages(self._slots), self._storages(range(len(record.saves)))
        last = {n: i for i, op in enumerate(record.ops) for n in (*op.makes, *op.overwrites)}
        unanswerable = record.hidden_writes | self._read_too_early
        ops, buffers = list[Op](), list[Buffer]()
        latest: dict[int | None, int] = {}  # by storage; None is the generators' state
        in_slots: dict[int, int] = {}

        def new(size: int) -> int:
            buffers.append(Buffer("", size))
            return len(buffers) - 1

        for index, op in enumerate(record.ops[: self.stop(self._slots)]):
            reads = [latest[n] for n in (*op.reads, *[None] * op.draws) if n in latest]
            first = len(buffers)
            for number in {*op.makes, *op.overwrites} - {None}:
                assert number is not None
                is_final = last[number] == index and number in passed_on
                if is_final and number in saved:
                    in_slots[number] = new(record.sizes[number])
                if is_final and number not in unanswerable:
                    latest[number] = in_slots[number] if number in saved else new(0)
                else:
                    latest[number] = new(too_large)
            if op.draws:
                latest[None] = new(too_large)
            writes = tuple(range(first, len(buffers)))
            ops.append(
                Op(str(op.op), tuple(reads), writes, op.cost + 1, flops=op.flops, target=str(op.op))
            )
        ops += (
            Op("boundary", pinned="the caller runs here"),
            Op("backward", tuple(in_slots.values()), pinned="it is autograd's"),
        )
        return Graph(tuple(ops), tuple(buffers), len(ops) - 2), in_slots


def _has_integers(result: object) -> bool:
    if layout := getattr(result, "layout", None):
        return not layout.dtype.is_floating_point
    return type(result) in (tuple, list) and any(map(_has_integers, result))  # type: ignore[call-overload]
