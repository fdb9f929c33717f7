"""A model of PyTorch's CUDA caching allocator, and of compacting the memory that it holds.

The allocator takes segments from the driver, and cuts each request from the start of the smallest
hole that fits it. A step's large buffers share one segment, its arena. When no hole fits the next
op, live buffers are moved to open one, so a step needs little more than the sum of its buffers.
"""

from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, count
from typing import NamedTuple

from acsolve.core.graph import Graph
from acsolve.core.simulate import simulate

MIB = 2**20
ALIGNMENT = 512  # every request is rounded up to this
SMALL = MIB  # requests up to this have a pool of their own; a large block keeps so small a rest
PAGE = 2 * MIB  # the size of the small pool's segments, and the unit of the large pool's
SMALLEST_ARENA = 10 * MIB  # a smaller request would be given a segment of 20 MiB
_SHARED_SEGMENT = 20 * MIB

SLACK = 0.02  # of an arena, for the rests that blocks keep. It also makes moves rarer
_LAUNCH_BYTES = 8 * MIB  # what a card copies in the time that a launch takes


class Block(NamedTuple):
    size: int  # with the rest that it kept
    requested: int
    movable: bool


class Move(NamedTuple):
    """Its target is the start of a hole: one that is large enough, or the one just below it."""

    source: int
    target: int


class Pool:
    """Segments, each divided into blocks and holes, all by address."""

    def __init__(self, kept_rest: int = SMALL) -> None:
        self.kept_rest = kept_rest
        self.segments: dict[int, int] = {}
        self.blocks: dict[int, Block] = {}
        self.holes: dict[int, int] = {}
        self._starts: list[int] = []  # of the holes, in order

    def add_segment(self, address: int, size: int) -> None:
        self.segments[address] = size
        self._add_hole(address, size)

    def largest_hole(self) -> int:
        return max(self.holes.values(), default=0)

    def allocate(self, size: int) -> int | None:
        """The address that the allocator gives, or None if it would need another segment."""
        address = _best_fit(self.holes, size)
        if address is not None:
            self.occupy(address, size)
        return address

    def occupy(self, address: int, size: int, movable: bool = True) -> bool:
        """Note a block that the allocator placed. False if the model has no hole there."""
        index = bisect_right(self._starts, address) - 1
        if index < 0:
            return False
        start = self._starts[index]
        rest = start + self.holes[start] - address - size
        if rest < 0:
            return False
        self._take_hole(start)
        if address > start:
            self._add_hole(start, address - start)
        if rest > self.kept_rest:
            self._add_hole(address + size, rest)
            rest = 0
        self.blocks[address] = Block(size + rest, size, movable)
        return True

    def release(self, address: int) -> None:
        size = self.blocks.pop(address).size
        if address + size in self.holes and address + size not in self.segments:
            size += self._take_hole(address + size)
        index = bisect_right(self._starts, address) - 1
        if index >= 0 and address not in self.segments:
            below = self._starts[index]
            if below + self.holes[below] == address:
                address, size = below, size + self._take_hole(below)
        self._add_hole(address, size)

    def move(self, move: Move) -> None:
        size = self.blocks[move.source].requested
        self.release(move.source)
        self.occupy(move.target, size)

    def stretches(self) -> Iterator[list[int]]:
        """The addresses of holes and movable blocks, in runs that nothing else interrupts."""
        run: list[int] = []
        for address in sorted([*self.holes, *self.blocks]):
            fixed = address in self.blocks and not self.blocks[address].movable
            if run and (fixed or address in self.segments):
                yield run
                run = []
            if not fixed:
                run.append(address)
        if run:
            yield run

    def room(self) -> int:
        """The largest hole that sliding blocks together would open."""
        return max((sum(self.holes.get(a, 0) for a in run) for run in self.stretches()), default=0)

    def compaction(self, size: int) -> list[Move] | None:
        """Cheap moves after which a hole has `size` bytes, or None if none were found."""
        runs = list(self.stretches())
        slides = (
            self._slide(run[first:], size)
            for run in runs
            for first, address in enumerate(run)
            if address in self.holes
        )
        slide = min(filter(None, slides), default=None)
        windows = sorted(window for run in runs for window in self._windows(run, size))
        for cost, window in windows:
            if slide and cost >= slide[0]:
                break
            if moves := self._clear(window):
                return moves
        return slide[1] if slide else self._recover_rests(runs, size)

    def _slide(self, run: Sequence[int], size: int) -> tuple[int, list[Move]] | None:
        """Move the blocks after a hole down, until the holes that they pass add up to `size`."""
        target, cost, moves = run[0], 0, []
        for address in run:
            if block := self.blocks.get(address):
                # A block that overlaps its target is copied in pieces as long as the gap.
                cost += block.requested + _LAUNCH_BYTES * -(-block.requested // (address - target))
                moves.append(Move(address, target))
                target += block.requested
            if address + self._size(address) - target >= size:
                return cost, moves
        return None

    def _windows(self, run: list[int], size: int) -> Iterator[tuple[int, list[int]]]:
        """Each shortest range that spans `size` bytes, after the cost of moving its blocks out."""
        ends = [address + self._size(address) for address in run]
        costs = (self.blocks[a].requested + _LAUNCH_BYTES if a in self.blocks else 0 for a in run)
        before = [0, *accumulate(costs)]
        for first, address in enumerate(run):
            if (stop := bisect_right(ends, address + size - 1) + 1) <= len(run):
                yield before[stop] - before[first], run[first:stop]

    def _clear(self, window: list[int]) -> list[Move] | None:
        """Move a window's blocks, largest first, into holes that neither lie in it nor touch it."""
        start, end = window[0], window[-1] + self._size(window[-1])
        holes = {a: size for a, size in self.holes.items() if a + size < start or a > end}
        moves = []
        for address in sorted(self.blocks.keys() & window, key=self._size, reverse=True):
            size = self.blocks[address].requested
            if (target := _best_fit(holes, size)) is None:
                return None
            if (rest := holes.pop(target) - size) > self.kept_rest:
                holes[target + size] = rest
            moves.append(Move(address, target))
        return moves

    def _recover_rests(self, runs: list[list[int]], size: int) -> list[Move] | None:
        """Only a block that slides gives up its rest, so open a hole below the blocks with one."""
        for run in runs:
            spare = sum(self._size(a) for a in run)
            spare -= sum(self.blocks[a].requested for a in run if a in self.blocks)
            for address in run if spare >= size else ():
                if address in self.holes:
                    break
                if moves := self._clear([address]):
                    return moves + later if (later := self._after(moves[0], size)) else None
        return None

    def _after(self, move: Move, size: int) -> list[Move] | None:
        trial = Pool(self.kept_rest)
        trial.segments, trial.blocks = self.segments, dict(self.blocks)
        trial.holes, trial._starts = dict(self.holes), list(self._starts)
        trial.move(move)
        return trial.compaction(size)

    def _size(self, address: int) -> int:
        return self.holes.get(address) or self.blocks[address].size

    def _add_hole(self, address: int, size: int) -> None:
        self.holes[address] = size
        insort(self._starts, address)

    def _take_hole(self, address: int) -> int:
        self._starts.remove(address)
        return self.holes.pop(address)


def _best_fit(holes: dict[int, int], size: int) -> int | None:
    fitting = ((room, address) for address, room in holes.items() if room >= size)
    return min(fitting, default=(0, None))[1]


class Allocation(NamedTuple):
    """Bytes that are alive from step `start` to step `end`, both included."""

    size: int
    start: int
    end: int


@dataclass(frozen=True)
class Reservation:
    """The segments that a step needs from the driver."""

    arena: int
    small_pool: int

    @property
    def total(self) -> int:
        return self.arena + self.small_pool


class Traffic(NamedTuple):
    """The compaction that one step does."""

    compactions: int
    bytes_moved: int


def rounded(size: int, unit: int = ALIGNMENT) -> int:
    return -(-size // unit) * unit


def allocations(graph: Graph, schedule: Sequence[int]) -> list[Allocation]:
    """Each op's scratch and each copy of a buffer. Scratch comes first, as the worse order."""
    scratch = [Allocation(graph.ops[op].scratch, step, step) for step, op in enumerate(schedule)]
    lives = simulate(graph, schedule).lifetimes
    copies = [Allocation(graph.buffers[life.buffer].size, life.start, life.end) for life in lives]
    return [allocation for allocation in scratch + copies if allocation.size]


def reservation(wanted: Sequence[Allocation], inside_ops: int = 0) -> Reservation:
    """What to take from the driver so that all the allocations find a place.

    `inside_ops` is the `small_pool` of a loop's body, whose small tensors cannot lie in the arena.
    """
    large = [x for x in wanted if x.size > SMALL]
    arena = 0
    if peak := _peak(large):
        sizes = (max(SMALLEST_ARENA, rounded(int(peak * (1 + SLACK * n)), PAGE)) for n in count(1))
        arena = next(size for size in sizes if traffic(large, size) is not None)
    # The small pool is shared with the caller's tensors, so its layout is known only roughly.
    return Reservation(arena, small_pool(wanted) + inside_ops + PAGE)


def lasting(sizes: Iterable[int]) -> int:
    """The segments that the allocator reserves for tensors that stay, such as optimizer state.

    They are placed as they are made, or largest first when they are moved out of an arena.
    """
    made = list(map(rounded, sizes))
    return max(_segments(made), _segments(sorted(made, reverse=True)))


def _segments(sizes: Sequence[int]) -> int:
    pool, small = Pool(), []
    for size in sizes:
        if size <= SMALL:
            small.append(Allocation(size, 0, 0))
        elif pool.allocate(size) is None:
            own = rounded(size, PAGE) if size >= SMALLEST_ARENA else _SHARED_SEGMENT
            pool.add_segment(sum(pool.segments.values()), own)
            pool.allocate(size)
    return sum(pool.segments.values()) + small_pool(small)


def traffic(wanted: Sequence[Allocation], arena: int) -> Traffic | None:
    """Replay the large allocations in an arena of that size. None if they do not fit."""
    pool = Pool()
    pool.add_segment(0, arena)
    address_of: dict[int, int] = {}
    compactions = moved = 0
    for made, freed in _steps(x for x in wanted if x.size > SMALL):
        if (need := sum(made.values())) > pool.largest_hole():
            if (compaction := pool.compaction(need)) is None:
                return None
            owner = {address: key for key, address in address_of.items()}
            compactions += 1
            for move in compaction:
                moved += pool.blocks[move.source].requested
                pool.move(move)
                owner[move.target] = owner.pop(move.source)
            address_of = {key: address for address, key in owner.items()}
        for key, size in made.items():
            address = pool.allocate(size)
            assert address is not None
            address_of[key] = address
        for key in freed:
            pool.release(address_of.pop(key))
    return Traffic(compactions, moved)


def extent(wanted: Sequence[Allocation]) -> int:
    """How far into one large hole the allocations reach, when nothing is moved."""
    pool = Pool()
    pool.add_segment(0, sum(rounded(x.size) for x in wanted) + PAGE)
    address_of: dict[int, int] = {}
    reach = 0
    for made, freed in _steps(x for x in wanted if x.size > SMALL):
        for key, size in made.items():
            address_of[key] = pool.allocate(size) or 0
            reach = max(reach, address_of[key] + size)
        for key in freed:
            pool.release(address_of.pop(key))
    return reach + _peak([x for x in wanted if x.size <= SMALL])


def small_pool(wanted: Sequence[Allocation]) -> int:
    """The bytes of the pages that the small ones among these take."""
    pool = Pool(kept_rest=0)
    address_of: dict[int, int] = {}
    for made, freed in _steps(x for x in wanted if 0 < x.size <= SMALL):
        for key, size in made.items():
            while (address := pool.allocate(size)) is None:
                pool.add_segment(len(pool.segments) * PAGE, PAGE)
            address_of[key] = address
        for key in freed:
            pool.release(address_of.pop(key))
    return len(pool.segments) * PAGE


def _peak(wanted: Sequence[Allocation]) -> int:
    change: dict[int, int] = defaultdict(int)
    for size, start, end in wanted:
        change[start] += rounded(size)
        change[end + 1] -= rounded(size)
    return max(accumulate(change[step] for step in sorted(change)), default=0)


def _steps(wanted: Iterable[Allocation]) -> Iterator[tuple[dict[int, int], list[int]]]:
    """For each step, the sizes that it allocates and then what it frees, each under a key."""
    made: dict[int, dict[int, int]] = defaultdict(dict)
    freed: dict[int, list[int]] = defaultdict(list)
    for key, (size, start, end) in enumerate(wanted):
        made[start][key] = rounded(size)
        freed[end].append(key)
    return ((made[step], freed[step]) for step in sorted(made.keys() | freed.keys()))
