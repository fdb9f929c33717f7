"""The roofline cost model: an op takes as long as its arithmetic or its memory traffic."""

import math
from dataclasses import dataclass

from acsolve.core.errors import InputError


@dataclass(frozen=True)
class Roofline:
    flops_per_second: float  # for float32 matrix products
    bytes_per_second: float
    launch_seconds: float = 5e-6  # paid by every kernel, so that no op is free
    half_flops_per_second: float | None = None  # for 16-bit products, if that differs
    name: str = "custom"
    # For ops whose target has one of these words, how many times slower they move their bytes.
    slowdowns: tuple[tuple[str, float], ...] = ()
    overlaps: bool = True  # whether a kernel moves bytes while it computes, or does each in turn

    def __post_init__(self) -> None:
        rates = (self.flops_per_second, self.bytes_per_second, self.half_flops_per_second or 1)
        if not all(isinstance(rate, int | float) and 0 < rate < math.inf for rate in rates):
            raise InputError(f"a roofline's rates must be positive and finite: {self}")
        if not 0 <= self.launch_seconds < math.inf:
            raise InputError(f"a roofline's launch time must be finite and not negative: {self}")

    def nanoseconds(
        self, flops: int, bytes_moved: int, half: bool = False, kernels: int = 1, target: str = ""
    ) -> int:
        rate = (half and self.half_flops_per_second) or self.flops_per_second
        slowdown = next((factor for word, factor in self.slowdowns if word in target), 1)
        parts = flops / rate, slowdown * bytes_moved / self.bytes_per_second
        seconds = max(parts) if self.overlaps else sum(parts)
        return max(1, round(1e9 * (seconds + kernels * self.launch_seconds)))


# For each multiprocessor and clock: multiply-adds in float32, and on tensor cores in 16 bits with
# float32 sums. A compute capability that is not here takes the nearest one below it.
_MULTIPLY_ADDS = {
    (0, 0): (64, 128),
    (7, 0): (64, 512),
    (8, 0): (64, 1024),
    (8, 6): (128, 512),
    (9, 0): (128, 2048),
    (10, 0): (128, 4096),
    (12, 0): (128, 512),
}
_FIRST_WITH_TF32 = (8, 0)


def of_card(
    name: str,
    capability: tuple[int, int],
    multiprocessors: int,
    clock_hertz: float,
    bytes_per_second: float,
    tf32: bool,
) -> Roofline:
    """An NVIDIA card's peak rates. With `tf32`, float32 products run at half the 16-bit rate."""
    single, half = _MULTIPLY_ADDS[max(known for known in _MULTIPLY_ADDS if known <= capability)]
    if tf32 and capability >= _FIRST_WITH_TF32:
        single, name = half // 2, f"{name} with TF32"
    flops = 2 * multiprocessors * clock_hertz
    return Roofline(flops * single, bytes_per_second, half_flops_per_second=flops * half, name=name)


# One core does not keep up with memory in PyTorch's kernels that reduce, gather or call `exp`.
# These are round figures from `cost="measured"`.
_CPU_SLOWDOWNS = (
    ("pool", 10),
    ("batch_norm_backward", 4),
    ("batch_norm", 8),
    ("softmax", 6),
    ("layer_norm", 2),
    ("gelu", 3),
    ("silu", 3),
)

# The GPUs' figures are NVIDIA's for the 80 GB SXM cards, without sparsity or TF32. The CPU's are
# round figures for one server core, which packs a product's operands before it multiplies them,
# and where nothing hides the time that Python takes for an op. Only the ratios matter to a plan.
PRESETS = {
    "cpu": Roofline(90e9, 25e9, 10e-6, name="cpu", slowdowns=_CPU_SLOWDOWNS, overlaps=False),
    "a100": Roofline(19.5e12, 2.039e12, half_flops_per_second=312e12, name="a100"),
    "h100": Roofline(67e12, 3.35e12, half_flops_per_second=989e12, name="h100"),
}
