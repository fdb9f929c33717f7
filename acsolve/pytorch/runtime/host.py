"""When saved tensors wait on the host, in place of being recomputed or of not fitting at all."""

import math
import os
from functools import cached_property

import torch

from acsolve.core.link import Link
from acsolve.planning.options import Offload
from acsolve.pytorch.offload import link
from acsolve.pytorch.offload.far import FarMemory
from acsolve.pytorch.regions.calls import RegionCall
from acsolve.pytorch.runtime.available import host_free_bytes

_UNASKED_SHARE = 0.8  # of the host's free memory, if the user has named no size
_LAST_RESORT = 1e30  # a price above any recomputation's


class Host:
    """The host's memory, or a file, for one limit and one device."""

    def __init__(self, offload: Offload | None, device: torch.device) -> None:
        """With no `offload`, it is used only for what cannot be recomputed."""
        self.device, self.is_asked_for = device, offload is not None
        self._offload = offload or Offload(int(_UNASKED_SHARE * host_free_bytes() / _ranks_here()))
        self.blocks = 0  # whose inputs may have to be here at once

    @cached_property
    def memory(self) -> FarMemory:
        return link.far_memory(self._offload, self.device)

    @cached_property
    def _link(self) -> Link:
        return link.link_to(self._offload, self.device)

    def price(self, call: RegionCall, parked: int) -> float | None:
        """For each byte, of sending all that a call holds. `parked` calls are here already."""
        if call.is_busy or call.shipment.is_away:
            return None
        if call.shipment.is_sent:
            return 0.0
        inputs = call.shipment.movable_inputs
        size = inputs + (call.held if self.is_asked_for else 0)
        if not size or (call.price() is not None and not self.is_asked_for):
            return None
        # Inputs cannot be recomputed, so room is kept for those of the blocks that are to come.
        reserved = max(0, self.blocks - parked - 1) * inputs * (call.price() is not None)
        parts = len(call.forms) + len(call.inputs)
        if self.memory.room_for(size, parts=parts) + reserved > self.memory.left:
            return None
        if not self.is_asked_for:
            return _LAST_RESORT
        found = self._link
        if self.device.type == "cpu":  # the processor that computes also copies
            return link.processor_cost(self._offload, found)
        # A copy is hidden for as long as the next block computes.
        hidden = size / found.bandwidth <= call.cost
        starts = 2 * found.latency * math.ceil(size / found.page) / size
        return starts + (0 if hidden else 1 / found.bandwidth)


def _ranks_here() -> int:
    """They share the host's memory. A launcher may not say how many they are."""
    cards = torch.cuda.device_count() if torch.distributed.is_initialized() else 1
    return max(1, int(os.environ.get("LOCAL_WORLD_SIZE", cards)))
