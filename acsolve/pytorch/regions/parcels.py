"""The tensors of a region's call that wait on the host between forward and backward."""

import weakref
from collections.abc import Collection, Sequence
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


class Shipment:
    """What one call sends to the host: a parcel for each storage that nothing else holds."""

    def __init__(
        self,
        inputs: Sequence[Input],
        slots: Sequence[weakref.ref[Slot]],
        reads: Collection[int],
        made: Tally,
    ) -> None:
        """`reads` are the addresses that the call was given, and `made` is the step's memory."""
        self._inputs, self._slots, self._reads, self._made = inputs, slots, reads, made
        self._parcels: list[Parcel] = []
        self._inputs_sent = 0
        self.sizes: list[int] = []  # of each storage that has waited there
        self.assumed_away = 0  # the bytes of the inputs that the call's plan counts on being there

    @property
    def is_sent(self) -> bool:
        return bool(self._parcels)

    @property
    def is_away(self) -> bool:
        return any(parcel.is_away for parcel in self._parcels)

    @property
    def inputs_away(self) -> int:
        return self._inputs_sent * self.is_away

    @property
    def overdue(self) -> int:
        """The bytes of the inputs that are still here, though the plan counts on their going."""
        return self.assumed_away - self.inputs_away

    @property
    def movable_inputs(self) -> int:
        """The bytes of those that could still go."""
        if self.is_sent:
            return self._inputs_sent - self.inputs_away
        return sum(storage.nbytes() for storage, _ in self._own_storages(of_inputs=True))

    def send(self, host: FarMemory, with_slots: bool) -> None:
        """Start copying the call's inputs to the host, and `with_slots` all else that it holds."""
        if not self.is_sent:
            self._parcels = [Parcel(*found, host) for found in self._own_storages(of_inputs=True)]
            self._inputs_sent = sum(parcel.size for parcel in self._parcels)
            in_slots = self._own_storages(of_inputs=False) if with_slots else ()
            self._parcels += (Parcel(*found, host) for found in in_slots)

    def let_go(self) -> int:
        """Free what has been sent, and give its bytes."""
        for parcel in self._parcels:
            parcel.let_go()
        self.sizes[:] = (parcel.size for parcel in self._parcels)
        return sum(self.sizes)

    def fetch(self) -> None:
        """Start bringing back what is on the host."""
        for parcel in self._parcels:
            self._made.add(parcel.fetch())

    def hand_back(self) -> None:
        self.fetch()
        while self._parcels:
            self._parcels.pop().hand_back()

    def _own_storages(self, of_inputs: bool) -> list[Held]:
        slots = (slot for reference in self._slots if (slot := reference()) is not None)
        found = _held_only_by([*self._inputs, *slots], self._made)
        return [held for key, held in found.items() if (key in self._reads) == of_inputs]


def _held_only_by(holders: Sequence[Input | Slot], made: Tally) -> dict[int, Held]:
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
