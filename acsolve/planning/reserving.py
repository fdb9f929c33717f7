"""What a step takes from a CUDA card: more than its tensors, since an allocator must place them."""

from dataclasses import dataclass
from functools import cached_property

from acsolve.core import allocator
from acsolve.core.allocator import PAGE, Allocation, Reservation, Traffic
from acsolve.core.schedule import plain_schedule
from acsolve.core.step import Unrolled

_ROOMIEST = 1.5  # times the least arena; beyond this, more room rarely spares a move
_GROWTH = 1.03


@dataclass(frozen=True)
class Reserved:
    """The card's memory for one step."""

    tensors: int  # the peak of the tensors and scratch themselves
    least: Reservation
    workspaces: int  # cuBLAS's, if the step's first call had to make them
    allocations: tuple[Allocation, ...]

    @classmethod
    def of(cls, step: Unrolled, workspaces: int, inside_ops: int) -> "Reserved":
        """`inside_ops` are the bytes of the pages for the small tensors in its loops."""
        allocations = tuple(allocator.allocations(step.graph, plain_schedule(step.graph)))
        least = allocator.reservation(allocations, inside_ops)
        return cls(step.peak, least, workspaces, allocations)

    @property
    def total(self) -> int:
        """The least with which the step runs."""
        return self.least.total + self.workspaces

    def within(self, cap: int | None, binds: bool) -> "Layout":
        """Give the arena spare room, which makes compaction rarer.

        Under a cap that `binds`, it gets all there is. Otherwise it gets what spares every move.
        """
        spare = 0 if cap is None else max(0, cap - self.total)
        most = min(self.least.arena + spare, int(_ROOMIEST * self.least.arena)) // PAGE * PAGE
        arena = most if binds else self.least.arena
        while arena < most and allocator.traffic(self.allocations, arena) != Traffic(0, 0):
            arena = min(most, allocator.rounded(int(_GROWTH * arena), PAGE))
        return Layout(self, arena)


@dataclass(frozen=True)
class Layout:
    """A step's memory, with the size that its arena is given."""

    reserved: Reserved
    arena: int

    @property
    def total(self) -> int:
        return self.reserved.total - self.reserved.least.arena + self.arena

    @cached_property
    def traffic(self) -> Traffic:
        """A prediction: other code's tensors change where the allocator puts the step's."""
        sizes = (self.arena, self.reserved.least.arena)
        found = (allocator.traffic(self.reserved.allocations, size) for size in sizes)
        return next(traffic for traffic in found if traffic is not None)
