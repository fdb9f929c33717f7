"""Memory is counted by storage, since many tensors may be views of one."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from acsolve.pytorch.compat import FakeTensor, plain_tensors
from acsolve.pytorch.fx.values import allocated
from acsolve.pytorch.regions.compat import address

PLAIN = (Tensor, nn.Parameter, FakeTensor)
# Marks a weight that FSDP2 has gathered. Its value is the bytes that last of its gradient.
GATHERED = "acsolve_gathered"


class Storageless(Tensor):
    """A tensor that has no memory of its own."""


def parts(values: Iterable[Any]) -> Iterator[Tensor]:
    """The dense tensors among `values`, with a DTensor as its shard."""
    for value in values:
        if isinstance(value, Tensor) and not isinstance(value, Storageless):
            for part in (value,) if type(value) in PLAIN else plain_tensors(value):
                if part.layout is torch.strided and not part.is_nested:
                    yield part


def storages(values: Iterable[Any]) -> dict[int, UntypedStorage]:
    """By address, the storages of the tensors among `values`."""
    return {address(storage := part.untyped_storage()): storage for part in parts(values)}


def storages_on(device: torch.device, values: Iterable[Any]) -> dict[int, UntypedStorage]:
    """Those that take memory of this kind of device."""
    return storages(part for part in parts(values) if part.device.type == device.type)


class Tally:
    """The bytes of some storages on one kind of device, for as long as they live."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.bytes = device, 0
        self.sizes: dict[int, int] = {}  # by address
        self._references: dict[int, weakref.ref[UntypedStorage]] = {}

    def add(self, storage: UntypedStorage) -> int:
        """Count it, or count it anew if it has been resized. Gives its bytes."""
        key, size = address(storage), allocated(storage.nbytes(), self.device)
        if key not in self.sizes:
            self._references[key] = weakref.ref(storage, lambda _: self.remove(key))
        self.bytes += size - self.sizes.get(key, 0)
        self.sizes[key] = size
        return size

    def remove(self, key: int) -> None:
        self._references.pop(key, None)
        self.bytes -= self.sizes.pop(key, 0)

    def alive(self) -> list[UntypedStorage]:
        found = (reference() for reference in list(self._references.values()))
        return [storage for storage in found if storage is not None]
