"""A step's far memory, and the link to it as the planner sees it."""

import time
from dataclasses import replace
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from acsolve.core.errors import InputError
from acsolve.core.graph import Graph
from acsolve.core.link import Link
from acsolve.planning.options import Offload
from acsolve.pytorch import compat
from acsolve.pytorch.costs.store import Store
from acsolve.pytorch.extraction.extract import Extraction, main_device
from acsolve.pytorch.offload.far import FarMemory, page_for
from acsolve.pytorch.offload.files import File
from acsolve.pytorch.offload.pinned import Pinned

_LATENCY = 50_000  # nanoseconds to start a copy, most of them in Python
_PCIE = 25.0  # GB/s, where there is no card to measure
_PROBE_BYTES, _PROBES = 2**22, 5


_in_use: WeakKeyDictionary[Offload, dict[torch.device, FarMemory]] = WeakKeyDictionary()


def far_memory(offload: Offload, device: torch.device) -> FarMemory:
    """All of a step's graphs share one, so that together they keep to its capacity."""
    opened = _in_use.setdefault(offload, {})
    if device not in opened:
        opened[device] = _opened(offload, offload.capacity, device)
    return opened[device]


def _link(offload: Offload, device: torch.device) -> Link:
    """In nanoseconds, as the cost models count."""
    if offload.folder is None and device.type != "cuda":
        raise InputError(f"a step on {device} has no host to offload to: give offload_to= a folder")
    bandwidth = offload.bandwidth / 1e9 if offload.bandwidth else _measured(offload, device)
    return Link(offload.capacity, bandwidth, _LATENCY, page_for(offload.capacity))


def with_link(found: Extraction, offload: Offload) -> Graph:
    """The graph with its link, and with the buffers marked that `ops` cannot move."""
    device = main_device(found.joint)
    movable = {
        name
        for name, node in nodes_by_buffer(found).items()
        if _is_movable(node.meta["val"], device)
    }
    buffers = (replace(b, stays=b.name not in movable) for b in found.graph.buffers)
    return replace(found.graph, buffers=tuple(buffers), link=_link(offload, device))


def nodes_by_buffer(found: Extraction) -> dict[str, torch.fx.Node]:
    """A buffer has the name of the node whose value it holds."""
    return {n.name: n for n in found.joint.graph.nodes if isinstance(n.meta.get("val"), Tensor)}


def _is_movable(value: Tensor, device: torch.device) -> bool:
    return value.device == device and compat.is_dense(value) and not value.is_conj()


def _opened(offload: Offload, capacity: int, device: torch.device) -> FarMemory:
    if offload.folder is None:
        return Pinned(capacity, device)
    return File(capacity, device, Path(offload.folder))


def _measured(offload: Offload, device: torch.device) -> float:
    """Bytes each nanosecond, one way. It is stored, so that plans repeat."""
    if device.type == "cuda" and not torch.cuda.is_available():
        return _PCIE
    store, key = (
        Store("nanoseconds", device),
        f"offload {_PROBE_BYTES} B to {offload.folder or 'host'}",
    )
    if key not in store.figures:
        with compat.unset_fake_temporarily():
            store.add({key: _round_trip(offload, device) // 2})
    return _PROBE_BYTES / max(store.figures[key], 1)


def _round_trip(offload: Offload, device: torch.device) -> int:
    far = _opened(offload, max(offload.capacity, _PROBE_BYTES), device)
    data, pages = (
        torch.zeros(_PROBE_BYTES, dtype=torch.uint8, device=device),
        far.take(_PROBE_BYTES),
    )
    times = []
    for _ in range(_PROBES):
        start = time.perf_counter_ns()
        far.send(data, pages)()
        far.fetch(pages, data)()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter_ns() - start)
    return min(times)
