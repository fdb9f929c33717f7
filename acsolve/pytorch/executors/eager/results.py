"""What an op has returned, described without its tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from acsolve.pytorch.fx.values import Layout


class Made(NamedTuple):
    """A tensor that an op returns, on a storage of its own."""

    layout: Layout
    offset: int

    @property
    def reach(self) -> int:
        """The bytes of a storage that holds it."""
        steps = zip(self.layout.shape, self.layout.stride, strict=True)
        last = self.offset + sum(max(size - 1, 0) * step for size, step in steps)
        return int((last + 1) * self.layout.dtype.itemsize)


class Operand(NamedTuple):
    """A tensor that an op returns, which is one that it was given."""

    place: int


def described(result: Any, operands: list[Tensor]) -> Any:
    def describe(tensor: Tensor) -> Made | Operand:
        place = next((i for i, x in enumerate(operands) if x is tensor), None)
        return (
            Made(Layout.of(tensor), int(tensor.storage_offset()))
            if place is None
            else Operand(place)
        )

    return each_tensor(result, Tensor, describe)


def each_tensor(result: Any, kinds: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(result, kinds):
        return change(result)
    if isinstance(result, tuple | list):
        items = [each_tensor(item, kinds, change) for item in result]
        return items if isinstance(result, list) else tuple(items)
    return result
