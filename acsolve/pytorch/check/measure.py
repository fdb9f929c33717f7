"""Measure what really runs: memory, FLOPs and time. Nothing here reads a plan."""

import gc
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from acsolve.pytorch.check.kernel_log import KernelLog

Device = torch.device | str

_BACKWARD = "acsolve::backward"
_MOST_WARM_UPS = 10
_NEGLIGIBLE = 0.01  # of the largest tensor's norm
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 5e-2  # for floats of 32 bits or more, and of 16


@dataclass(frozen=True)
class Usage:
    """Sizes are above what was allocated before the call, except `reserved_bytes`."""

    peak_bytes: int
    saved_bytes: int | None  # alive between forward and backward; None unless a `TrainingStep` ran
    flops: int  # of the matrix products, convolutions and attention that ran
    reserved_bytes: int | None = None  # the most that the CUDA allocator held in all


@dataclass(frozen=True)
class Timing:
    """Medians, each with its interquartile range."""

    seconds: float  # by the wall clock, or between CUDA events
    spread: float
    cpu_seconds: float  # processor time of all threads, which other processes disturb far less
    cpu_spread: float


class TrainingStep:
    """`forward(*inputs).backward()` as a callable that leaves fresh gradients on `model`."""

    def __init__(
        self, forward: Callable[..., Tensor], model: nn.Module, inputs: Sequence[Any]
    ) -> None:
        self.forward, self.model, self.inputs = forward, model, inputs
        self.device = next((p.device for p in model.parameters()), torch.device("cpu"))
        self.allocated_after_forward = 0

    def __call__(self) -> Tensor:
        self.clear()
        loss = self.forward(*self.inputs)
        if self.device.type == "cuda":
            self.allocated_after_forward = torch.cuda.memory_allocated(self.device)
        with record_function(_BACKWARD):
            loss.backward()
        return loss.detach()

    def clear(self) -> None:
        self.model.zero_grad(set_to_none=True)

    def gradients(self, seed: int = 0) -> list[Tensor | None]:
        """Run one step from `seed`, so that dropout repeats, and give its gradients on the CPU."""
        torch.manual_seed(seed)
        self()
        return [None if p.grad is None else p.grad.cpu() for p in self.model.parameters()]


def peak_bytes(function: Callable[[], object], device: Device | None = None) -> int:
    """The most bytes alive at once during one call, above what existed before it."""
    return observe(function, device).peak_bytes


def observe(function: Callable[[], object], device: Device | None = None) -> Usage:
    """Call `function` once under the profiler. Warm it up first: tracing would count as work."""
    device = _device_of(function, device)
    step = function if isinstance(function, TrainingStep) else None
    if step:
        step.clear()
    gc.collect()
    if device.type != "cuda":
        log = KernelLog.of(function, on_cpu=True)
        return Usage(log.most_alive(), log.alive_at(_BACKWARD), log.flops())
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    log = KernelLog.of(function, on_cpu=False)
    torch.cuda.synchronize(device)
    return Usage(
        peak_bytes=torch.cuda.max_memory_allocated(device) - before,
        saved_bytes=step.allocated_after_forward - before if step else None,
        flops=log.flops(),
        reserved_bytes=torch.cuda.max_memory_reserved(device),
    )


def timing(
    function: Callable[[], object], repeats: int = 5, device: Device | None = None
) -> Timing:
    """Time `repeats` calls of a function that is already warm."""
    device = _device_of(function, device)
    elapsed, processor = [], []
    for _ in range(repeats):
        start = time.process_time()
        elapsed.append(_elapsed(function, device))
        processor.append(time.process_time() - start)
    return Timing(*_median_and_spread(elapsed), *_median_and_spread(processor))


def warm_up(function: Callable[[], object]) -> int:
    """Call `function` until a call compiles nothing, and give the number of calls before that."""
    for calls in range(1, _MOST_WARM_UPS + 1):
        function()
        try:
            with torch.compiler.set_stance("fail_on_recompile"):
                function()
        except RuntimeError as error:
            if "fail_on_recompile" not in str(error):
                raise
        else:
            return calls
    raise RuntimeError(f"the step still recompiles after {_MOST_WARM_UPS} calls")


def gradient_error(found: Sequence[Tensor | None], wanted: Sequence[Tensor | None]) -> float:
    """The relative L2 error of the worst tensor. A missing tensor counts as zero."""
    sizes = [float(_real(theirs).norm()) for theirs in wanted]
    # A tensor that should be zero holds only rounding noise, so it is judged beside the others.
    floor = max(sizes, default=0) * _NEGLIGIBLE or sys.float_info.min
    errors = [
        float((_real(ours) - _real(theirs)).norm()) / max(floor, size)  # a NaN floor wins
        for ours, theirs, size in zip(found, wanted, sizes, strict=True)
    ]
    return math.nan if any(map(math.isnan, errors)) else max(errors, default=0.0)


def usual_tolerance(tensors: Iterable[Tensor | None], autocast: bool) -> float:
    """The largest `gradient_error` that rounding explains, in a step that holds `tensors`."""
    half = any(x is not None and x.is_floating_point() and x.itemsize <= 2 for x in tensors)
    return _HALF_TOLERANCE if half or autocast else _TOLERANCE


def _real(tensor: Tensor | None) -> Tensor:
    dense = torch.zeros(()) if tensor is None else tensor.to_dense()
    real = torch.view_as_real(dense) if dense.is_complex() else dense
    return real.double().nan_to_num(math.nan, 0, 0)  # a mask may hold infinities


def _device_of(function: object, device: Device | None) -> torch.device:
    if device is None and isinstance(function, TrainingStep):
        return function.device
    return torch.device(device or "cpu")


def _elapsed(function: Callable[[], object], device: torch.device) -> float:
    if device.type != "cuda":
        start = time.perf_counter()
        function()
        return time.perf_counter() - start
    with torch.cuda.device(device):
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        begin.record()
        function()
        end.record()
        torch.cuda.synchronize()
    return float(begin.elapsed_time(end)) / 1000


def _median_and_spread(samples: list[float]) -> tuple[float, float]:
    if len(samples) == 1:
        return samples[0], 0.0
    low, middle, high = statistics.quantiles(samples, n=4, method="inclusive")
    return middle, high - low
