"""A step's far memory, and the link to it as the planner sees it."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from acsolve.core.budget import Limit
from acsolve.core.errors import InputError
from acsolve.core.graph import Graph
from acsolve.core.link import Link
from acsolve.core.solution import Solution
from acsolve.planning.options import Offload
from acsolve.planning.solving import Solve
from acsolve.pytorch import compat
from acsolve.pytorch.costs.store import Store
from acsolve.pytorch.extraction.extract import Extraction, main_device
from acsolve.pytorch.offload.far import FarMemory, page_for
from acsolve.pytorch.offload.files import File
from acsolve.pytorch.offload.pinned import Pinned

_LATENCY = 50_000  # nanoseconds to start a copy, most of them in Python
_PCIE = 25.0  # GB/s, where there is no card to measure
_PIECE_BYTES, _PIECES, _PROBES = 2**22, 16, 3  # one small tensor is sent to many places
_DOUBT = 1.5  # times its own time, since a copy also empties the processor's caches


_in_use: WeakKeyDictionary[Offload, dict[torch.device, FarMemory]] = WeakKeyDictionary()


def far_memory(offload: Offload, device: torch.device) -> FarMemory:
    """All of a step's graphs share one, so that together they keep to its capacity."""
    opened = _in_use.setdefault(offload, {})
    if device not in opened:
        opened[device] = _opened(offload, offload.capacity, device)
    return opened[device]


def link_to(offload: Offload, device: torch.device) -> Link:
    """In nanoseconds, as the cost models count."""
    if offload.folder is None and device.type != "cuda":
        raise InputError(f"a step on {device} has no host to offload to: give offload_to= a folder")
    bandwidth = offload.bandwidth / 1e9 if offload.bandwidth else _measured(offload, device)
    return Link(offload.capacity, bandwidth, _LATENCY, page_for(offload.capacity))


def processor_cost(offload: Offload, link: Link) -> float:
    """For each byte, of copies that the computing processor makes itself, there and back.

    A bandwidth that the user names is taken at their word, as that of a link beside the processor.
    """
    return 0.0 if offload.bandwidth else 2 * _DOUBT / link.bandwidth


def counting_the_processor(solve: Solve, offload: Offload, graph: Graph, limit: Limit) -> Solution:
    """`solve`, with transfers only if they pay for the processor time of copies to a file."""
    solution = solve(graph, limit)
    if not (graph.link and offload.folder and solution.transfers) or torch.cuda.is_initialized():
        return solution
    sent = sum(graph.buffers[transfer.buffer].size for transfer in solution.transfers)
    copying = sent * processor_cost(offload, graph.link) / graph.base_cost
    without = solve(replace(graph, link=None), limit) if copying else solution
    pays = without.extra_cost is None or (solution.extra_cost or 0) + copying <= without.extra_cost
    return solution if pays else without


def with_link(found: Extraction, offload: Offload) -> Graph:
    """The graph with its link, and with the buffers marked that `ops` cannot move."""
    device = main_device(found.joint)
    movable = {
        name
        for name, node in nodes_by_buffer(found).items()
        if _is_movable(node.meta["val"], device)
    }
    buffers = (replace(b, stays=b.name not in movable) for b in found.graph.buffers)
    return replace(found.graph, buffers=tuple(buffers), link=link_to(offload, device))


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
    store, size = Store("nanoseconds", device), _PIECES * _PIECE_BYTES
    if (key := f"offload {size} B to {offload.folder or 'host'}") not in store.figures:
        with compat.plain_dispatch():
            store.add({key: min(_round_trips(offload, device)) // 2})
    return size / max(store.figures[key], 1)


def _round_trips(offload: Offload, device: torch.device) -> Iterator[int]:
    """Copies are queued together, so that the time to start one is hidden, as it is in a step."""
    far = _opened(offload, max(offload.capacity, _PIECES * _PIECE_BYTES), device)
    data = torch.zeros(_PIECE_BYTES, dtype=torch.uint8, device=device)
    places = [far.take(_PIECE_BYTES) for _ in range(_PIECES)]
    for _ in range(_PROBES):
        start = time.perf_counter_ns()
        for wait in [far.send(data, pages) for pages in places]:
            wait()
        for wait in [far.fetch(pages, data) for pages in places]:
            wait()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        yield time.perf_counter_ns() - start
