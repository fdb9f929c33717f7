"""Run a kernel alone, on dummy tensors, to learn its scratch memory or its time.

No probe's tensors take more than `scaling.MOST_BYTES`, but for a timing that the cap has room for.
"""

import ctypes
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import lru_cache, partial
from itertools import accumulate, cycle, islice
from statistics import median
from typing import Literal

import torch
from torch import Tensor

from acsolve.core.budget import MIB
from acsolve.lowering.facts import CUDA_BLOCK, rounded
from acsolve.pytorch import compat
from acsolve.pytorch.costs import custom, formulas, scaling
from acsolve.pytorch.costs.kernel import Kernel, flops
from acsolve.pytorch.costs.store import Store
from acsolve.pytorch.fx.values import Layout, allocated

Quantity = Literal["scratch", "nanoseconds"]

_MARGIN = 1.02  # on a figure that was scaled up
_TIMING_SECONDS = 0.02
_LOGSUMEXP_PADDING = 32  # rows
_MOST_SETS = 16  # of tensors, for one timing
# Before a stored figure's name. Timings without it were of a warm cache, and too short.
_PREFIXES = {"scratch": "", "nanoseconds": "in turns: "}
_BOUNDED_BY_FORMULA = (
    "_scaled_dot_product_efficient_attention_backward",
    "_scaled_dot_product_flash_attention_backward",
)
# glibc keeps freed blocks of up to 32 MiB, and probes of many sizes would add up.
_return_free_memory = getattr(ctypes.pythonapi, "malloc_trim", lambda _: 0)

# Zeros are valid for these ops' integers. Another op may assert something of them on the card,
# which would end the process's use of it.
_ZEROS_ARE_VALID = {
    *("embedding", "embedding_dense_backward", "gather", "scatter", "scatter_add"),
    *("scatter_reduce", "index", "index_select", "index_add", "index_put", "index_copy"),
    *("_unsafe_index", "_unsafe_index_put", "nll_loss_forward", "nll_loss_backward"),
    *("nll_loss2d_forward", "nll_loss2d_backward", "max_pool2d_with_indices_backward"),
    *("max_pool3d_with_indices_backward", "adaptive_max_pool2d_backward", "_to_copy", "copy"),
    *("cat", "stack", "constant_pad_nd", "slice_scatter", "select_scatter", "cumsum", "sum"),
    *("sort", "topk", "min", "max", "amin", "amax", "argmin", "argmax", "tril", "triu"),
    *(
        "_scaled_dot_product_flash_attention_backward",
        "_scaled_dot_product_cudnn_attention_backward",
    ),
    "_scaled_dot_product_efficient_attention_backward",
}


def scratch(kernels: list[Kernel]) -> dict[Kernel, int]:
    """The bytes that each kernel holds beyond its inputs and outputs."""
    runnable = [kernel for kernel in kernels if _runnable(kernel)]
    small = [kernel for kernel in runnable if _fits(kernel)]
    large = (kernel for kernel in runnable if not scaling.is_small(kernel))
    grids = {kernel: _grid(kernel) for kernel in large if formulas.uneven(kernel) is None}
    shrunk = [kernel for grid in grids.values() if grid for kernel in grid.kernels]
    found = _probe("scratch", small + shrunk)
    for kernel, grid in grids.items():
        if grid and all(point in found for point in grid.kernels):
            figures = [found[point] for point in grid.kernels]
            found[kernel] = math.ceil(_MARGIN * grid.extrapolate(figures))
            # They pad short sequences, which scaling would magnify.
            if kernel.name in _BOUNDED_BY_FORMULA:
                found[kernel] = min(found[kernel], formulas.scratch(kernel))
    for kernel in kernels:
        if not formulas.is_declared(kernel) and (inside := custom.kernels_inside(kernel)):
            own = scratch([inner for inner, _ in inside])
            found[kernel] = max(0, *(held + own[inner] for inner, held in inside))
    return {
        kernel: allocated(
            found[kernel] if kernel in found else formulas.scratch(kernel), kernel.device
        )
        for kernel in kernels
    }


def nanoseconds(kernels: list[Kernel], cap: int | None = None) -> dict[Kernel, int]:
    """Timings of those kernels that can run alone.

    One whose tensors take over half of `cap` is timed at a small size, and scaled up by its work.
    """
    timed: dict[Kernel, Kernel] = {}
    for kernel in filter(_runnable, kernels):
        if cap is None or kernel.bytes <= cap // 2 or scaling.is_small(kernel):
            timed[kernel] = kernel
        elif grid := _grid(kernel):
            timed[kernel] = grid.kernels[-1]
    found = _probe("nanoseconds", timed.values())
    return {
        kernel: found[run] * (flops(kernel) or kernel.bytes or 1) // (flops(run) or run.bytes or 1)
        for kernel, run in timed.items()
        if run in found
    }


# Set while the CPU stands for a card. Its own kernels' scratch would then mislead.
standing_in = ContextVar("standing_in", default=False)


def is_available(device: torch.device) -> bool:
    is_there = device.type == "cpu" or (device.type == "cuda" and torch.cuda.is_available())
    return is_there and not standing_in.get()


_grid = lru_cache(maxsize=4096)(scaling.grid)


def _fits(kernel: Kernel) -> bool:
    """Whether it is small, and is not known to take much more than its tensors."""
    return scaling.is_small(kernel) and (formulas.uneven(kernel) or 0) <= scaling.MOST_BYTES


def _probe(quantity: Quantity, kernels: Iterable[Kernel]) -> dict[Kernel, int]:
    found: dict[Kernel, int] = {}
    distinct = dict.fromkeys(kernels)
    for device in {kernel.device for kernel in distinct}:
        store = Store(quantity, device)
        names = {k: f"{_PREFIXES[quantity]}{k}" for k in distinct if k.device == device}
        if missing := [kernel for kernel, name in names.items() if name not in store.figures]:
            run = _run_on_card if device.type == "cuda" else _run_on_host
            figures = run(quantity, missing, device)
            store.add({names[kernel]: figure for kernel, figure in figures.items()})
        found |= {k: store.figures[name] for k, name in names.items() if name in store.figures}
    return found


def _run_on_host(
    quantity: Quantity, kernels: list[Kernel], device: torch.device
) -> dict[Kernel, int]:
    """On the caller's thread, whose heap can be trimmed, unless a profiler is on there."""
    if not compat.is_profiling():
        with compat.plain_dispatch():
            return _run_all(quantity, kernels, device)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_run_all, quantity, kernels, device).result()


def _run_on_card(
    quantity: Quantity, kernels: list[Kernel], device: torch.device
) -> dict[Kernel, int]:
    """On the caller's thread, since a new one would need cuBLAS workspaces of its own."""
    reserved = torch.cuda.memory_reserved(device)
    with compat.plain_dispatch():
        figures = _run_all(quantity, kernels, device)
    if torch.cuda.memory_reserved(device) > reserved:
        torch.cuda.empty_cache()
    return figures


def _run_all(quantity: Quantity, kernels: list[Kernel], device: torch.device) -> dict[Kernel, int]:
    figures = {}
    measure = _scratch if quantity == "scratch" else _time
    with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        for kernel in kernels:
            try:
                figures[kernel] = measure(kernel)
            except (RuntimeError, IndexError, ValueError, TypeError):
                continue  # it refuses dummy values or lacks memory, so it gets an estimate
            finally:
                if device.type == "cpu" and kernel.bytes > MIB:
                    _return_free_memory(0)
    return figures


def _scratch(kernel: Kernel) -> int:
    call, device = _call(kernel), kernel.device
    in_place = compat.mutates(kernel.target)
    outputs = [] if in_place else [x for x in kernel.outputs if x.device == device]
    made = sum(layout.extent * layout.dtype.itemsize for layout in outputs)
    if device.type != "cuda":
        return max(0, max(accumulate(compat.host_allocations(call)), default=0) - made)
    call()  # cuDNN's search for an algorithm, and whatever else only a first call allocates
    # The sum of all requests bounds the hole that they need, wherever each is placed. It also
    # leaves the user's peak statistics alone.
    before = torch.cuda.memory_stats(device)
    call()
    after = torch.cuda.memory_stats(device)
    requests, requested = (
        after[key] - before[key]
        for key in ("allocation.all.allocated", "requested_bytes.all.allocated")
    )
    return max(0, int(requested - made + CUDA_BLOCK * (requests - len(outputs))))


def _time(kernel: Kernel) -> int:
    """In a step a kernel's tensors are seldom in the cache, so several sets of them take turns."""
    sets = max(1, min(_MOST_SETS, scaling.MOST_BYTES // max(kernel.bytes, 1)))
    calls, device = cycle([_call(kernel) for _ in range(sets)]), kernel.device
    results: deque[object] = deque(maxlen=sets - 1)  # held, so that the next goes elsewhere

    def run(repeats: int) -> float:
        start = time.perf_counter()
        for call in islice(calls, repeats):
            results.append(call())
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / repeats

    run(sets + 1)  # until no result takes new pages
    repeats = max(1, min(100, int(_TIMING_SECONDS / 3 / run(1))))
    return max(1, round(1e9 * median(run(repeats) for _ in range(3))))


def _call(kernel: Kernel) -> Callable[[], object]:
    args, kwargs = _as_assumed(kernel).arguments(_dummy)
    return partial(kernel.target, *args, **kwargs)


def _as_assumed(kernel: Kernel) -> Kernel:
    """Efficient attention's backward trusts that forward made its arguments, and checks none.

    It reads the seed and the offset on the host, though their fakes are on the card. It also reads
    a log-sum-exp for every query, though `scaling` may shrink that padded length on its own.
    """
    if kernel.name != "_scaled_dot_product_efficient_attention_backward":
        return kernel
    *before, sums, seed, offset = kernel.args[:9]
    batch, heads, queries, _ = kernel.args[1].shape
    padded = rounded(queries, _LOGSUMEXP_PADDING)
    sums = sums._replace(shape=(batch, heads, padded), stride=(heads * padded, padded, 1))
    state = (layout._replace(device=torch.device("cpu")) for layout in (seed, offset))
    return kernel._replace(args=(*before, sums, *state, *kernel.args[9:]))


def _dummy(layout: Layout) -> Tensor:
    # Zero is a valid index, and one a valid probability or divisor.
    fill = 1 if layout.dtype.is_floating_point else 0
    storage = torch.full((layout.extent,), fill, dtype=layout.dtype, device=layout.device)
    return storage.as_strided(layout.shape, layout.stride)


def _runnable(kernel: Kernel) -> bool:
    """Only PyTorch's own kernels: any other may have an effect."""
    target = kernel.target
    own = isinstance(target, compat.OpOverload) and target.namespace == "aten"
    if not (own and kernel.outputs and is_available(kernel.device)):
        return False
    name = kernel.name.removesuffix("_")
    if (
        kernel.device.type == "cpu"
        or torch.Tag.pointwise in target.tags
        or name in _ZEROS_ARE_VALID
    ):
        return True
    types = {layout.dtype for layout in kernel.inputs}
    return types.isdisjoint((torch.int32, torch.int64)) and "assert" not in name
