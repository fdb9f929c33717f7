"""PyTorch's CUDA allocator: what it holds, and how it is set up."""

import os
import sys
from functools import cache
from typing import Any, NamedTuple

import torch

from acsolve.pytorch.runtime import compat

_SETTINGS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


class Reading(NamedTuple):
    """Bytes, but for the count of `failures`."""

    allocated: int
    reserved: int
    peak: int  # the most that were allocated, since the user last reset that figure
    ever_allocated: int
    ever_released: int  # to the driver
    failures: int  # requests that the driver refused, even if freeing the cache then made room


def read(device: torch.device) -> Reading:
    """The user's peak statistics are left as they are."""
    figures: dict[str, Any] = torch.cuda.memory_stats_as_nested_dict(device)
    allocated, reserved = figures["allocated_bytes"]["all"], figures["reserved_bytes"]["all"]
    return Reading(
        allocated["current"], reserved["current"], allocated["peak"],
        allocated["allocated"], reserved["freed"], figures["num_alloc_retries"],
    )  # fmt: skip


def own_pool(device: torch.device) -> tuple[int, int]:
    """The bytes that are reserved for the current stream, and its largest free block."""
    own = device.index, torch.cuda.current_stream(device).cuda_stream
    segments = [x for x in torch.cuda.memory_snapshot() if (x["device"], x["stream"]) == own]
    free = (
        x["size"] for segment in segments for x in segment["blocks"] if x["state"] == "inactive"
    )
    return sum(x["total_size"] for x in segments), max(free, default=0)


def ceiling(device: torch.device) -> int:
    """The most that the allocator could hold now, within the process's share of the card."""
    free, total = torch.cuda.mem_get_info(device)
    share = int(torch.cuda.get_per_process_memory_fraction(device) * total)
    return min(free + read(device).reserved, share)


@cache
def use_expandable_segments() -> bool:
    """Turn them on, unless the user has set the allocator up. Whether they are on.

    Free pages can then be put together for a large tensor, wherever they lie.
    """
    if torch.cuda.get_allocator_backend() != "native":
        return False
    # vLLM's sleep mode keeps a pool of its own, which cannot be expandable.
    unsuited = sys.platform != "linux" or "vllm" in sys.modules
    if not (unsuited or any(map(os.environ.get, _SETTINGS)) or compat.allocator_is_configured()):
        compat.configure_allocator("expandable_segments:True")
    return compat.segments_are_expandable()
