"""From the limit that the user named to the bytes that one call of a step may take."""

import time
from dataclasses import replace

import torch
from torch import nn

from acsolve.core.errors import InputError
from acsolve.core.step import Resident
from acsolve.planning.options import Options
from acsolve.planning.report import overfull
from acsolve.pytorch import compat
from acsolve.pytorch.offload.link import link_to
from acsolve.pytorch.runtime.account import Account
from acsolve.pytorch.runtime.available import free_bytes
from acsolve.pytorch.runtime.engines import Sharding, require_supported
from acsolve.pytorch.runtime.ladder import Rung
from acsolve.pytorch.runtime.planner import Refusal
from acsolve.pytorch.runtime.regions import Means, Regions
from acsolve.pytorch.runtime.resident import Holdings, is_trained
from acsolve.pytorch.runtime.room import CAUTION, Room

_HOST_READING_SECONDS = 1.0  # for which a reading of the host's free memory is good


class Limits:
    """Opens an account for each call."""

    def __init__(self, model: object, options: Options) -> None:
        self.options, self.room = options, Room(options.limit, options.offload)
        self.holdings = Holdings(model, options.optimizers)
        self._has_buckets = isinstance(model, nn.parallel.DistributedDataParallel)
        self._host = (-_HOST_READING_SECONDS, 0)  # when it was read, and the bytes
        self._resident = Resident()  # as it was last counted
        self.close = self.holdings.watch_optimizers() if options.limit.whole else lambda: None

    def open(
        self, rung: Rung, arguments: object, volume: int, regions: Regions | None = None
    ) -> Account:
        """Traced plans count on room for every gradient, so that one serves an accumulation."""
        limit, room = self.options.limit, self.room
        self._require_hooks()
        if regions and (regions.is_distributed or regions.keeps_order):
            require_supported(
                self.holdings.weights, rung.means is Means.WHOLE, bool(regions.placement)
            )
        if regions and (placement := regions.placement):
            if not room.accounts:
                placement.prepare()
            self.holdings.place(placement.device, placement.on_host(), placement.window)
            room.passing = placement.stream.copier.passing if placement.window else None
        account = Account(room, device := self.holdings.device(arguments), volume)
        if regions and limit.kind == "peak" and torch.distributed.is_initialized():
            room.sharding = Sharding(regions.model, regions.blocks_found)
            is_traced = rung.means is not Means.EAGER
            room.buffers = room.sharding.buffers(is_traced, room.reads_allocator(device))
        if not compat.detect_fake_mode():
            account.open()
        account.cap, account.size = limit.size, limit.size
        account.is_wary = rung.is_wary and room.is_auto
        if rung.uses_host and regions:
            account.uses_host, room.blocks = True, len(regions.blocks_found)
            account.spares_host = regions.is_distributed and self.options.offload is None
            link_to(self.options.offload, device) if self.options.offload else None
        if not limit.whole and limit.size and (window := self.holdings.window):
            account.cap, account.resident = limit.size - window, Resident(buffers=window)
        account.is_strict = limit.kind == "peak" and limit.size is not None
        if limit.whole:
            buckets = self._has_buckets or compat.inside_ddp()
            resident, gradients, state = self.holdings.count(
                arguments, self.options.consumed, buckets
            )
            self._resident, account.reserved = (
                resident,
                gradients + state + resident.during + self.holdings.window,
            )
            if room.reads_allocator(device):
                account.size = room.ceiling(device)
            elif limit.size is None:
                pending = sum(other.tally.bytes for other in account.others())
                account.size = (
                    self._host_bytes(device, fresh=True)
                    + pending
                    + resident.total
                    - account.reserved
                )
            in_pools = bool(room.sharding) and room.counts_pools(device)
            if rung.means is Means.EAGER or in_pools:
                account.reserved -= gradients
                after = max(resident.after, room.buffers.at_the_end) + gradients * (not in_pools)
                after = max(0, after - room.buffers.live * (not in_pools))  # those are gone by then
                resident = replace(resident, gradients=resident.gradients - gradients, after=after)
            account.resident, account.cap = resident, (account.size or 0) - resident.total
        return account

    def open_if_ample(
        self, wanted: int, need: int, arguments: object, volume: int
    ) -> Account | None:
        """An account for a call that takes `need` bytes for good, if `wanted` are free for each."""
        limit, room = self.options.limit, self.room
        account = Account(room, device := self.holdings.device(arguments), volume)
        account.open()
        if limit.whole and not room.reads_allocator(device):
            held = self._resident.total + self._resident.after
            account.cap = self._host_bytes(device) if limit.size is None else limit.size - held
        elif limit.size is None and not limit.whole:
            return None
        else:
            account.cap = limit.size
        free = account.free() - account.margin()
        outside = room.outside(device, len(account.others()), volume)
        free = int(CAUTION.at_first * free) if outside is None else free - outside
        account.tally.bytes = need
        return (
            account if wanted * max(1, room.most_pending - len(account.others())) <= free else None
        )

    def room_on(self, device: torch.device) -> int:
        """The bytes that the limit gives all of training there, as far as that is known."""
        if self.room.reads_allocator(device):
            return self.room.ceiling(device)
        return (self.options.limit.whole and self.options.limit.size) or free_bytes(device)

    def require_room(self, account: Account) -> None:
        """Refuse at once if the limit does not even hold the weights and their like."""
        if (
            self.options.limit.whole
            and account.resident.total > (account.size or 0)
            and not self.room.is_auto
        ):
            limit = replace(self.options.limit, size=account.size)
            raise Refusal(
                overfull(limit, account.resident),
                Means.EAGER,
                is_hopeless=True,
                is_whole_step=False,
            )

    def _host_bytes(self, device: torch.device, fresh: bool = False) -> int:
        if fresh or time.monotonic() - self._host[0] > _HOST_READING_SECONDS:
            self._host = time.monotonic(), free_bytes(device)
        return self._host[1]

    def _require_hooks(self) -> None:
        weights = list(filter(is_trained, self.holdings.weights)) if self.options.consumed else []
        if weights and not any(map(compat.accumulation_hooks, weights)):
            raise InputError(
                "gradients='consumed' needs hooks that update each weight and set its .grad to "
                "None: add them with register_post_accumulate_grad_hook, before the first call"
            )
