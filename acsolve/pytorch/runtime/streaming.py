"""Weights that live on the host, and are copied to the device for each call that needs them.

A streamed `Parameter` is the host's tensor itself, and its gradient arrives in its `.grad` there.
So the user's own optimizer steps it, and no weight is ever stale.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from acsolve.core.budget import MIB, format_bytes
from acsolve.core.errors import BudgetError
from acsolve.pytorch import compat as torch_compat
from acsolve.pytorch.regions import backward, compat
from acsolve.pytorch.regions.meter import unmetered
from acsolve.pytorch.regions.signature import tensors_among
from acsolve.pytorch.regions.storages import Tally, storages
from acsolve.pytorch.regions.trace import STREAMED

_SMALLEST_PINNED = MIB  # a smaller tensor shares its pages with others, and is copied as quickly


class Copier:
    """Copies between the host and one device, beside what that computes."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.on_card = device, device.type == "cuda"
        self._inward, self._outward = (
            torch.cuda.Stream(device) if self.on_card else None for _ in "io"
        )
        self._leaving: list[tuple[Tensor, Any]] = []  # gradients, each until its copy has ended
        self._pinned: dict[int, weakref.finalize[Any, Any]] = {}
        self.passing = Tally(device)  # the copies that are on the device for one block's turn

    def fetch(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> Any:
        """Start copying each host tensor into its place. Gives the event that ends that."""
        if self._inward:
            # Compute may still be using those places' memory, for tensors that have been freed.
            self._inward.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._inward) if self._inward else nullcontext():
            for source, target in pairs:
                self._pin(source)
                target.copy_(source, non_blocking=True)
        return self._inward and self._inward.record_event()

    def wait(self, event: Any) -> None:
        if event:
            torch.cuda.current_stream(self.device).wait_event(event)

    def send(self, gradient: Tensor) -> tuple[Tensor, Any]:
        """Start copying a gradient to the host, where it may be read once the event has passed."""
        if self._outward is None:
            return gradient, None
        try:
            copy = torch.empty_like(gradient, device="cpu", pin_memory=True)
        except RuntimeError as error:
            raise BudgetError(
                f"the host has no pinned memory left for gradients: {error}"
            ) from None
        self._outward.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._outward):
            copy.copy_(gradient, non_blocking=True)
        self._leaving.append((gradient, event := self._outward.record_event()))
        return copy, event

    def release_sent(self, keep: int = 0) -> None:
        """Let go of the gradients that have been sent, but for the latest `keep` bytes of them."""
        while self._leaving and sum(x.nbytes for x, _ in self._leaving) > keep:
            self.wait(self._leaving[0][1])
            del self._leaving[0]

    def settle(self) -> None:
        """Wait until nothing reads the host's weights, so that the caller may change them."""
        if self._inward:
            self._inward.synchronize()

    def _pin(self, tensor: Tensor) -> None:
        """Its own memory is pinned, since PyTorch's pinned allocator rounds up and never frees."""
        storage = tensor.untyped_storage()
        address, size = storage.data_ptr(), storage.nbytes()
        known = self._pinned.get(address)
        if not self.on_card or size < _SMALLEST_PINNED or (known and known.alive):
            return
        runtime: Any = torch.cuda.cudart()
        if int(status := runtime.cudaHostRegister(address, size, 0)) and not tensor.is_pinned():
            raise BudgetError(
                f"the host cannot pin a weight of {format_bytes(size)}, to stream it from there "
                f"({runtime.cudaGetErrorString(status)}): free some memory, or raise `ulimit -l`"
            )
        self._pinned[address] = weakref.finalize(storage, runtime.cudaHostUnregister, address)
        self._pinned[address].atexit = False


class Lease:
    """One call's copy of a module's weights. Its memory is freed and filled again, as FSDP's is."""

    def __init__(self, weights: Sequence[Tensor], copier: Copier) -> None:
        self.weights, self._copier = list(weights), copier
        self._versions = [torch_compat.version_of(x) for x in weights]
        with unmetered(), torch.inference_mode(False):
            self._sources = [x.data for x in weights]
            self._copies = [torch.empty_like(x, device=copier.device) for x in self._sources]
        self._sizes = [x.untyped_storage().nbytes() for x in self._copies]
        for copy in self._copies:
            vars(copy.untyped_storage())[STREAMED] = []
        self._event, self.is_filled = None, False
        self.stays = False  # whether it is kept for as long as anything holds it
        self.earlier: Any = lambda: None  # the lease before it, whose backward comes after its own
        self.start()

    @property
    def is_fresh(self) -> bool:
        return self._versions == [torch_compat.version_of(x) for x in self.weights]

    def start(self) -> None:
        """Start filling it, unless it is filled."""
        if not self.is_filled:
            with unmetered(), torch.no_grad():
                for copy, size in zip(self._copies, self._sizes, strict=True):
                    if not copy.untyped_storage().nbytes():
                        copy.untyped_storage().resize_(size)
                    self._copier.passing.add(copy.untyped_storage())
                self._event = self._copier.fetch(
                    list(zip(self._sources, self._copies, strict=True))
                )
            self.is_filled = True

    def wait(self) -> None:
        self.start()
        self._copier.wait(self._event)

    def free(self) -> None:
        for key in storages(self._copies):
            self._copier.passing.remove(key)
        if self.is_filled and not self.stays:
            self._copier.wait(self._event)
            for copy in self._copies:
                copy.untyped_storage().resize_(0)
            self.is_filled = False

    def tensors(self) -> list[Tensor]:
        """To compute with. A trained weight's gradient flows back to the host."""
        self.wait()
        with unmetered():
            return [
                self._stand_in(x, copy.data)
                for x, copy in zip(self.weights, self._copies, strict=True)
            ]

    def write_back(self, stand_ins: Sequence[Tensor], versions: Sequence[int]) -> bool:
        """Give the host's weights whatever forward has written to these. Whether it wrote any."""
        written = [
            (source, x)
            for source, copy, x, version in zip(
                self._sources, self._copies, stand_ins, versions, strict=True
            )
            if torch_compat.version_of(x) != version
            or storages([x]).keys() != storages([copy]).keys()
            or vars(copy.untyped_storage())[STREAMED]
        ]
        with unmetered():
            for source, stand_in in written:
                source.copy_(stand_in.detach())
        return bool(written)

    def is_among(self, values: Sequence[Any]) -> bool:
        return not storages(self._copies).keys().isdisjoint(storages(values))

    def _stand_in(self, weight: Tensor, copy: Tensor) -> Tensor:
        if weight.requires_grad and torch.is_grad_enabled():
            arrival: list[Any] = []
            return _Fetch.apply(_Arrive.apply(weight, arrival), [copy], self._copier, arrival)  # type: ignore[no-any-return,no-untyped-call]
        stand_in = torch_compat.as_subclass(type(weight), copy)  # a 4-bit weight has attributes
        vars(stand_in).update(vars(weight))
        return stand_in


class Stream:
    """The leases of one model. Two are filled at a time: the one in use, and the next."""

    def __init__(self, device: torch.device) -> None:
        self.copier = Copier(device)
        self._ahead: Lease | None = None
        self._last: Any = lambda: None
        self._in_backward: list[Lease] = []

    @contextmanager
    def fetched(
        self, module: nn.Module, following: nn.Module | None, stays: bool, unseen: Any
    ) -> Iterator[list[Any]]:
        """Inside, the module's weights are on the device. Add its result and arguments to the list.

        If the copy `stays`, it lives for as long as autograd holds it. Copying is done `unseen`.
        """
        places = weight_places(module)
        weights = _distinct(places)
        with unseen():
            lease, self._ahead = self._ahead, None
            if not (lease and lease.is_fresh and [*map(id, lease.weights)] == [*map(id, weights)]):
                if lease:
                    lease.free()
                lease = Lease(weights, self.copier)
            if following is not None:
                self._ahead = Lease(_distinct(weight_places(following)), self.copier)
            stand_ins = dict(zip(map(id, weights), lease.tensors(), strict=True))
        results: list[Any] = [lambda *_: self._resume(lease)]
        versions, lease.stays = list(map(torch_compat.version_of, stand_ins.values())), stays
        try:
            for table, name, weight in places:
                table[name] = stand_ins[id(weight)]
            yield results
        finally:
            for table, name, weight in places:
                if table.get(name) is stand_ins[id(weight)]:
                    table[name] = weight
            is_written = lease.write_back(list(stand_ins.values()), versions)
            self._ahead = None if is_written else self._ahead  # it may share a weight
            attributes = (x for inner in module.modules() for x in vars(inner).values())
            lease.stays |= is_written or lease.is_among([*tensors_among(results[1:]), *attributes])
            lease.free()
        if not lease.stays:
            for node, _ in backward.edges_of(tensors_among(results[1:2])):
                node.register_prehook(results[0])
            lease.earlier, self._last = self._last, weakref.ref(lease)

    def end_call(self) -> None:
        if self._ahead:
            self._ahead.free()
        self._ahead, self._last = None, lambda: None
        self.copier.settle()

    def _resume(self, lease: Lease) -> None:
        """Its backward is about to begin."""
        lease.stays |= torch.is_grad_enabled()  # the graph of this backward saves the weights
        if self._in_backward[-1:] == [lease]:
            return
        if not lease.is_fresh:
            raise RuntimeError(
                "a streamed weight has been modified by an inplace operation since forward"
            )
        if not self._in_backward:
            compat.after_backward(self._end_backward)
        for done in self._in_backward:
            if done is not lease:
                done.free()
        self.copier.release_sent(keep=sum(x.nbytes for x in lease.weights))
        lease.wait()
        earlier = lease.earlier()
        self._in_backward = [earlier, lease] if earlier else [lease]
        if earlier:
            earlier.start()

    def _end_backward(self) -> None:
        for lease in self._in_backward:
            lease.free()
        self._in_backward = []
        self.copier.release_sent()
        self.copier.settle()


def weight_places(module: nn.Module) -> list[tuple[dict[str, Any], str, Tensor]]:
    """Each weight of a module and of those inside it, with the table that holds it."""
    tables = (vars(inner)[compat.WEIGHTS] for inner in module.modules())
    return [(table, name, x) for table in tables for name, x in table.items() if x is not None]


def _distinct(places: Sequence[tuple[Any, str, Tensor]]) -> list[Tensor]:
    return list({id(weight): weight for _, _, weight in places}.values())


class _Fetch(torch.autograd.Function):
    """From a weight on the host to its copy. Backward runs on the device's thread."""

    @staticmethod
    def forward(
        context: Any, _: Tensor, copy: list[Tensor], copier: Copier, arrival: list[Any]
    ) -> Tensor:
        context.copier, context.arrival = copier, arrival
        context.set_materialize_grads(False)
        return copy[0]

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if (gradient := gradients[0]) is None or torch.is_grad_enabled() or gradient.is_sparse:
            return gradient if gradient is None else gradient.cpu(), None, None, None
        copy, event = context.copier.send(gradient)
        context.arrival[:] = [event]
        compat.after_backward(context.copier.release_sent)
        return copy, None, None, None


class _Arrive(torch.autograd.Function):
    """Its backward runs on the host's thread, which can wait while the device goes on."""

    @staticmethod
    def forward(context: Any, weight: Tensor, arrival: list[Any]) -> Tensor:
        context.arrival = arrival
        context.set_materialize_grads(False)
        return weight.view_as(weight)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        for event in filter(None, context.arrival):
            event.synchronize()
        return gradients[0], None
