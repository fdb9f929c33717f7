"""All that training holds on the device beside its step, which only `memory=` covers."""

import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from acsolve.core.errors import InputError
from acsolve.core.step import Resident
from acsolve.pytorch import compat
from acsolve.pytorch.capture.reach import holders
from acsolve.pytorch.fx.values import allocated, tensors
from acsolve.pytorch.regions.signature import tensors_among
from acsolve.pytorch.regions.storages import parts, storages
from acsolve.pytorch.regions.trace import gradient_bytes
from acsolve.pytorch.runtime import zero
from acsolve.pytorch.runtime.optimizer import Needs, needs_of, weights_of

_SCALARS = 16  # the bytes of Python's numbers, which an optimizer's kernels wrap in tensors


class Counted(NamedTuple):
    resident: Resident  # with every gradient, and all of the optimizers' state
    missing_gradients: int  # the bytes of those that do not exist yet
    missing_state: int


class Holdings:
    """A model's tensors, and its optimizers'. Only those on the weights' device count."""

    def __init__(
        self,
        model: object,
        optimizers: Sequence[Optimizer] = (),
        meta_as: str | torch.device | None = None,
    ) -> None:
        """The meta device stands for `meta_as`."""
        self._model, self._given, self._meta_as = model, optimizers, meta_as
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # that have taken a step
        self.window, self._on_host = 0, set[int]()
        self._device: torch.device | None = None
        self.refresh()

    def place(self, device: torch.device, on_host: set[int], window: int) -> None:
        """The weights with these identities are streamed to `device`, `window` bytes at a time."""
        self._device, self._on_host, self.window = device, on_host, window

    def refresh(self) -> None:
        """Look again for the model's tensors, which may have been replaced."""
        if isinstance(self._model, nn.Module):
            roots: list[object] = [self._model]
        else:
            roots = holders(self._model)[0]
        self.modules = [m for x in roots if isinstance(x, nn.Module) for m in x.modules()]
        tables = (table for m in self.modules for table in compat.attribute_tables(m))
        held = (x for table in tables for x in table.values())
        optimized = (weight for optimizer in self._given for weight in weights_of(optimizer))
        found = [x for x in (*roots, *held, *optimized) if isinstance(x, Tensor)]
        trained = (x for x in found if isinstance(x, nn.Parameter) or is_trained(x))
        self.weights = list({id(x): x for x in trained}.values())
        self._buffers = [
            x for x in found if not x.requires_grad and not isinstance(x, nn.Parameter)
        ]

    def release(self) -> None:
        """Until they are next asked for, hold no weights, which an engine may replace by shards."""
        vars(self).pop("weights", None)

    @cached_property
    def weights(self) -> list[Tensor]:
        self.refresh()
        return self.weights

    def device(self, arguments: object = ()) -> torch.device:
        if self._device is not None:
            return self._device
        places = (x.device for x in (*self.weights, *tensors_among(arguments)))
        device = next((d for d in places if d.type != "cpu"), torch.device("cpu"))
        if device.type == "meta" and self._meta_as:
            return torch.device("cuda:0" if str(self._meta_as) == "cuda" else self._meta_as)
        return device

    def watch_optimizers(self) -> weakref.finalize:  # type: ignore[type-arg]
        """From now on, count the state of any optimizer that steps, until the result is called."""
        seen = self._seen

        def note(optimizer: Optimizer, *_: object) -> None:
            if not torch.compiler.is_compiling():
                seen.add(optimizer)

        return weakref.finalize(self, register_optimizer_step_post_hook(note).remove)

    def without_optimizer(self, device: torch.device) -> int:
        """The bytes of the trained weights there, unless some optimizer of theirs is known."""
        if self._optimizers() or zero.optimizer_of(self.weights):
            return 0
        return sum(map(gradient_bytes, self._trained_on(device)))

    def count(self, arguments: object, consumed: bool, buckets: bool = False) -> Counted:
        """With `consumed` gradients, those with hooks take no room. DDP's `buckets` copy them."""
        device, seen = self.device(arguments), set[int]()
        here = [x for x in self.weights if id(x) not in self._on_host]

        def size(group: Iterable[Tensor]) -> int:
            found = storages(x for x in parts(group) if x.is_meta or x.device == device)
            new = [storage.nbytes() for key, storage in found.items() if key not in seen]
            seen.update(found)
            return sum(allocated(n, device) for n in new)

        weights, inputs, buffers = map(size, (here, tensors_among(arguments), self._buffers))
        trained = self._trained_on(device)
        kept = [x for x in trained if not (consumed and compat.accumulation_hooks(x))]
        gradients = sum(map(gradient_bytes, kept))
        states = (item for x in self._optimizers() for item in x.state.items())
        state = size(tensors([own for key, own in states if id(key) not in self._on_host]))
        if sharded := zero.optimizer_of(here):
            state += size(zero.held_by(sharded))
        needs = [need for x in self._given if not self._on_host and (need := _predicted(x, device))]
        temporaries = max((need.temporaries + _SCALARS for need in needs), default=0)
        missing = max(0, sum(sum(need.state) for need in needs) - state)
        resident = Resident(
            weights=weights,
            gradients=gradients * (1 + buckets),
            state=state + missing,
            buffers=buffers + self.window,
            inputs=inputs,
            during=temporaries if consumed else 0,
            after=0 if consumed else temporaries,
        )
        return Counted(resident, sum(gradient_bytes(x) for x in kept if x.grad is None), missing)

    def size_of(self, arguments: object) -> int:
        """The bytes that a call's arguments take on the device."""
        device = self.device(arguments)
        given = (x for x in parts(tensors_among(arguments)) if x.is_meta or x.device == device)
        return sum(allocated(storage.nbytes(), device) for storage in storages(given).values())

    def _trained_on(self, device: torch.device) -> list[Tensor]:
        here = (x for x in self.weights if id(x) not in self._on_host)
        return [x for x in here if is_trained(x) and (x.is_meta or x.device == device)]

    def _optimizers(self) -> list[Optimizer]:
        own = set(map(id, self.weights))
        ours = (x for x in list(self._seen) if not own.isdisjoint(map(id, weights_of(x))))
        return list(dict.fromkeys((*self._given, *ours)))


def is_trained(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf


def _predicted(optimizer: Optimizer, device: torch.device) -> Needs | None:
    """One that cannot step on fake tensors is counted once it has stepped on real ones."""
    with suppress(InputError):
        return needs_of(optimizer, device)
    return None
