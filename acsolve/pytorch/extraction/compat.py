"""The private torch names that extraction needs."""

from typing import Any


def has_lowering(target: Any) -> bool:
    """Whether Inductor does anything with the op but call it."""
    from torch._inductor import lowering

    return target in lowering.lowerings and target not in lowering.fallbacks
