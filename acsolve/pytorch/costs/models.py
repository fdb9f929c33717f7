"""Cost models: from an op's work to an integer cost."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch

from acsolve.core.errors import InputError
from acsolve.core.roofline import PRESETS, Roofline, of_card

NAMES = ("flops", "roofline", "measured", *PRESETS)


@runtime_checkable
class CostModel(Protocol):
    """What `cost=` takes besides a name. `acsolve.core.roofline.Roofline` is one."""

    def nanoseconds(self, flops: int, bytes_moved: int, half: bool, kernels: int) -> int: ...


Cost = str | CostModel


@dataclass(frozen=True)
class _Formula:
    """A user's model, which is not told an op's target; or with none, FLOPs in place of time."""

    model: CostModel | None = None

    def nanoseconds(
        self, flops: int, bytes_moved: int, half: bool, kernels: int, target: str = ""
    ) -> int:
        return self.model.nanoseconds(flops, bytes_moved, half, kernels) if self.model else flops


def check(cost: object) -> None:
    if not (cost in NAMES if isinstance(cost, str) else isinstance(cost, CostModel)):
        raise InputError(f"unknown cost {cost!r}: choose from {', '.join(NAMES)}, or a Roofline")


def resolve(cost: Cost, device: torch.device) -> tuple[str, Roofline | _Formula]:
    """The name that a graph stores, and the formula. Timings fall back on the roofline."""
    check(cost)
    if not isinstance(cost, str):
        name = str(getattr(cost, "name", type(cost).__name__))
        return name, cost if type(cost) is Roofline else _Formula(cost)
    if cost == "flops":
        return cost, _Formula()
    roofline = PRESETS.get(cost) or _roofline_of(device)
    return (cost if cost == "measured" else f"roofline:{roofline.name}"), roofline


def _roofline_of(device: torch.device) -> Roofline:
    if device.type != "cuda" or not torch.cuda.is_available():
        return PRESETS["cpu" if device.type == "cpu" else "h100"]
    card = torch.cuda.get_device_properties(device)
    return of_card(
        card.name,
        (card.major, card.minor),
        card.multi_processor_count,
        clock_hertz=1e3 * card.clock_rate,
        bytes_per_second=2 * 1e3 * card.memory_clock_rate * card.memory_bus_width / 8,  # DDR
        tf32=torch.backends.cuda.matmul.fp32_precision == "tf32",
    )
