"""What one limit leaves on each device, and how much of that it is wise to fill."""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch

from acsolve.core.budget import MIB, Limit
from acsolve.core.step import Overhead
from acsolve.planning.options import Offload
from acsolve.pytorch.costs import workspaces
from acsolve.pytorch.regions.storages import Tally
from acsolve.pytorch.runtime import allocator
from acsolve.pytorch.runtime.engines import Buffers, Sharding
from acsolve.pytorch.runtime.host import Host

if TYPE_CHECKING:
    from acsolve.pytorch.runtime.account import Account


@dataclass(frozen=True)
class Caution:
    """How far below its limit the runtime stays. A share is of the memory that there is."""

    large: float = 0.005  # from this share on, a tensor may fit no hole that smaller ones have left
    # On a card, what fragmentation takes beside a step's tensors.
    pages: int = 48 * MIB
    holes: int = 64 * MIB  # a tensor may leave most of a page of 20 MiB unused, at either end
    fragmentation: float = 0.02
    unexpandable: float = 0.08  # the same, if the user has set the allocator up in another way
    # Under `memory="auto"`, on a card: for NCCL's buffers and kernels' code, and for being wrong.
    driver: int = 256 * MIB
    margin: float = 0.03
    margin_step: float = 0.02  # added each time that the allocator has failed all the same
    most_margin: float = 0.2
    most_holes: int = 384 * MIB  # with less to spare, whether backward fits is down to luck
    # Nanoseconds. In a longer step, emptying the allocator's cache costs less than a wider margin.
    long_step: float = 20e9
    # Under `memory`, the share that is held while the code outside the model has never been seen.
    at_first: float = 0.02
    # A host that runs out of memory kills the process, so `memory="auto"` fills only this share.
    host: float = 0.5

    @property
    def foreseen(self) -> Overhead:
        """For a card that is not there to ask, and so may have none of cuBLAS's workspaces yet."""
        return Overhead(self.pages + workspaces.MOST_BYTES, self.fragmentation, self.holes)


CAUTION = Caution()


class Gap(NamedTuple):
    """The code outside the model that runs while calls wait for their backward."""

    need: int  # at least its peak, above what it found
    allocations: int  # the bytes of all that it allocated, by which a change in it is noticed
    volume: int  # of the call before it


class Room:
    """One limit, over all the calls that are made under it."""

    def __init__(self, limit: Limit, offload: Offload | None = None) -> None:
        self.limit, self._offload, self._hosts = limit, offload, dict[torch.device, Host]()
        self.blocks = 0  # in the model
        self.step_cost = 0.0  # of the latest call, by the cost model
        self.in_transit = 0  # the bytes of one call's tensors, on their way to or from the host
        self.passing: Tally | None = None  # streamed weights, in the window that is kept for them
        self.accounts: weakref.WeakSet[Account] = weakref.WeakSet()  # that wait for a backward
        self.most_pending = 1  # that have ever waited together
        self.sharding, self.buffers = Sharding(), Buffers()  # of FSDP2
        self.gaps: dict[tuple[torch.device, int], Gap] = {}  # by the number of calls that wait
        self._ceilings: dict[torch.device, int] = {}
        self._failures: dict[torch.device, int] = {}
        self._raised, self._emptied = Counter[torch.device](), Counter[torch.device]()
        self._workspaces: dict[torch.device, int] = {}

    @property
    def is_auto(self) -> bool:
        return self.limit.whole and self.asked is None

    @property
    def asked(self) -> int | None:
        return self.limit.size

    def host(self, device: torch.device) -> Host:
        if device not in self._hosts:
            self._hosts[device] = Host(self._offload, device)
        self._hosts[device].blocks = self.blocks
        return self._hosts[device]

    def reads_allocator(self, device: torch.device) -> bool:
        """Whether the limit is on all that the device holds, and it can say what that is."""
        return self.limit.whole and device.type == "cuda" and torch.cuda.is_available()

    def counts_pools(self, device: torch.device) -> bool:
        """Under "auto" the allocator takes them back when it must, so they are only a margin."""
        return device.type == "cuda" and self.asked is not None

    def before_block(self, block: torch.nn.Module, tally: Tally) -> None:
        self.sharding.before_block(block, tally, self.counts_pools(tally.device))

    def excess_reserved(self, size: int, device: torch.device) -> int:
        """By how much the allocator would pass a named limit, if it had to reserve `size` bytes.

        It maps new pages for a tensor that fits no hole, so the holes are given back first.
        """
        if self.asked is None or size < CAUTION.large * self.asked:
            return 0
        bound = self.asked - size - self.buffers.pools - self.buffers.prefetched - CAUTION.pages
        if not self.reads_allocator(device) or allocator.read(device).reserved <= bound:
            return 0
        reserved, largest_hole = allocator.own_pool(device)
        if reserved <= bound or largest_hole >= size:
            return 0
        torch.cuda.empty_cache()
        self._emptied[device] += 1
        return allocator.own_pool(device)[0] - bound

    def refresh(self, device: torch.device) -> None:
        """Look at the card again, since anything may have taken or freed some of it."""
        if device.type != "cuda" or self.limit.kind != "peak":
            return
        if device not in self._workspaces:
            allocator.use_expandable_segments()
            self._workspaces[device] = workspaces.allocate(device)
            torch.cuda.empty_cache()
        if not self.limit.whole:
            return
        reading = allocator.read(device)
        over = self.asked is not None and reading.reserved > self.asked
        if over:
            torch.cuda.empty_cache()
        # Emptying the cache waits for the card, so a wider margin is cheaper than doing it often.
        is_tight = self._emptied.pop(device, 0) > 1
        has_failed = reading.failures > self._failures.get(device, reading.failures)
        is_long = self.step_cost > CAUTION.long_step and allocator.use_expandable_segments()
        if over or ((is_tight or has_failed) and not is_long):
            self._raised[device] += 1
        self._failures[device] = reading.failures
        self._ceilings[device] = min(allocator.ceiling(device), self.asked or 2**62)

    @contextmanager
    def forgiving(self, failure: type[BaseException]) -> Iterator[None]:
        """A call that is refused was too large, so its failed allocations widen no margin."""
        raised = self._raised.copy()
        try:
            yield
        except failure:
            for device in self._failures:
                self._failures[device] = allocator.read(device).failures
            self._raised, self._emptied = raised, Counter()
            raise

    def ceiling(self, device: torch.device) -> int:
        if device not in self._ceilings:
            self.refresh(device)
        return self._ceilings[device]

    def overhead(self, device: torch.device) -> Overhead:
        """What a limit must cover, beside a step's tensors."""
        own = self._of_allocator(device)
        engine = self.buffers.live + self.buffers.pools * self.counts_pools(device)
        return own._replace(fixed=own.fixed + engine)

    def _of_allocator(self, device: torch.device) -> Overhead:
        if device.type != "cuda" or self.limit.kind != "peak" or self.is_auto:
            return Overhead()
        if not torch.cuda.is_available():
            return CAUTION.foreseen
        share = (
            CAUTION.fragmentation if allocator.use_expandable_segments() else CAUTION.unexpandable
        )
        return Overhead(
            CAUTION.pages + self._workspaces.get(device, 0) * (not self.limit.whole),
            share,
            CAUTION.holes,
        )

    def margin(self, device: torch.device, cap: int) -> int:
        """The bytes that are left unused if they can be. Nothing is refused for want of them."""
        if not self.reads_allocator(device):
            return self.in_transit + (int((1 - CAUTION.host) * cap) if self.is_auto else 0)
        share = min(
            CAUTION.margin * self.is_auto + self._raised[device] * CAUTION.margin_step,
            CAUTION.most_margin,
        )
        share += 0 if allocator.use_expandable_segments() else CAUTION.unexpandable
        return (
            self.in_transit
            + int(share * self.ceiling(device))
            + (CAUTION.driver + self.buffers.pools) * self.is_auto
        )

    def outside(self, device: torch.device, pending: int, volume: int) -> int | None:
        """What the code outside the model will need, if it has been seen."""
        if not self.reads_allocator(device):
            return 0
        if (gap := self.gaps.get((device, pending))) is None:
            return None
        return int(gap.need * max(1, volume / gap.volume) ** 2)  # as attention grows, at worst

    def note_gap(
        self, device: torch.device, pending: int, volume: int, before: allocator.Reading
    ) -> None:
        """The code outside has run since that reading. Each figure here is a bound on its peak."""
        after = allocator.read(device)
        allocations = after.ever_allocated - before.ever_allocated
        bounds = [allocations]
        if after.peak >= before.peak:
            bounds.append(after.peak - before.allocated)
        if after.ever_released == before.ever_released:
            bounds.append(after.reserved - before.allocated)
        known = self.gaps.get((device, pending))
        if known is None or allocations > 1.1 * known.allocations:
            self.gaps[device, pending] = Gap(max(0, min(bounds)), allocations, volume)
        elif after.peak > before.peak and after.peak - before.allocated > known.need:
            self.gaps[device, pending] = known._replace(need=after.peak - before.allocated)
        elif volume > known.volume:  # it does not grow with the call
            self.gaps[device, pending] = known._replace(volume=volume)
