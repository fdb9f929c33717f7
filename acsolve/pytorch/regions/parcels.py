"""A storage that waits on the host between forward and backward."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from acsolve.pytorch.offload.far import FarMemory, Wait
from acsolve.pytorch.regions.compat import owners
from acsolve.pytorch.regions.meter import unmetered
from acsolve.pytorch.regions.slots import Input, Slot
from acsolve.pytorch.regions.state import SMALL_BYTES
from acsolve.pytorch.regions.storages import Tally, storages_on

Held = tuple[UntypedStorage, list[Input | Slot]]  # a storage, and all that holds it


def held_only_by(holders: Sequence[Input | Slot], made: Tally) -> dict[int, Held]:
    """By address, the large storages that the step has `made`, and that nothing else holds."""
    sharing: dict[int, list[Any]] = {}
    for holder in holders:
        tensor = holder.tensor
        if type(tensor) is not Tensor or tensor.is_conj() or tensor.is_neg():
            continue
        for key in storages_on(made.device, [tensor]).keys() & made.sizes.keys():
            if not holder.is_overwritten:
                sharing.setdefault(key, []).append(holder)
                if isinstance(holder, Input) and holder.is_own:
                    holder.fill(tensor.detach())  # so that its other holders can be counted
    tensor = None
    found = ((key, x[0].tensor.untyped_storage(), x) for key, x in sharing.items())
    return {k: (s, x) for k, s, x in found if owners(s) == len(x) and s.nbytes() > SMALL_BYTES}


class Parcel:
    """It is sent, then let go of, then fetched and then handed back. Copies run beside compute.

    Its `holders` are the slots and inputs whose tensors are views of it, and nothing else has any.
    """

    def __init__(self, storage: UntypedStorage, holders: Sequence[Any], host: FarMemory) -> None:
        self.size, self._host, self._device = storage.nbytes(), host, storage.device
        tensors = [holder.tensor for holder in holders]
        self._views = [
            (weakref.ref(holder), x.dtype, (x.storage_offset(), x.shape, x.stride()))
            for holder, x in zip(holders, tensors, strict=True)
        ]
        self._pages = host.take(self.size)
        self._give_back = weakref.finalize(self, host.give_back, self._pages)
        with unmetered():
            self._data: Tensor | None = self._viewed(storage, torch.uint8, (0, (self.size,), (1,)))
            self._wait: Wait | None = host.send(self._data, self._pages)
        self.is_away = False

    def let_go(self) -> None:
        """Free its memory on the device, once the copy has been made."""
        self._finish()
        for reference, _, _ in self._views:
            if (holder := reference()) is not None:
                holder.tensor = None
        self._data, self.is_away = None, True

    def fetch(self) -> UntypedStorage:
        """Start bringing it back."""
        if self._data is None:
            with unmetered():
                self._data = torch.empty(self.size, dtype=torch.uint8, device=self._device)
                self._wait = self._host.fetch(self._pages, self._data)
        return self._data.untyped_storage()

    def hand_back(self) -> None:
        storage = self.fetch()
        self._finish()
        with unmetered():
            for reference, dtype, view in self._views if self.is_away else ():
                if (holder := reference()) is not None:
                    holder.fill(self._viewed(storage, dtype, view))
        self._data = None
        self._give_back()

    def _finish(self) -> None:
        wait, self._wait = self._wait, None
        if wait:
            wait()

    def _viewed(self, storage: UntypedStorage, dtype: torch.dtype, view: Any) -> Tensor:
        return torch.empty(0, dtype=dtype, device=self._device).set_(storage, *view)

    def __del__(self) -> None:
        """A copy that is under way must end before its memory is used again."""
        try:
            self._finish()
        except Exception:  # the step has failed, and its own error is the one to report
            return
