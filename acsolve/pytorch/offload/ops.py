"""The four ops of a transfer: `send` and `free` in forward, and `fetch` and `wait` in backward.

A ticket, which is an empty tensor, leads from each to the next. Forward saves the ticket in place
of the tensor, so its pages are held for exactly as long as autograd may run that backward.
"""

import contextlib
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from acsolve.core.errors import AcsolveError
from acsolve.pytorch.offload.far import FarMemory, Wait

_LIBRARY = torch.library.Library("acsolve", "FRAGMENT")
_LIBRARY.define("send(Tensor tensor) -> Tensor")
_LIBRARY.define("free(Tensor ticket, Tensor tensor) -> Tensor")
_LIBRARY.define("fetch(Tensor ticket, SymInt[] size, SymInt[] stride, ScalarType dtype) -> Tensor")
_LIBRARY.define("wait(Tensor ticket, SymInt[] size, SymInt[] stride, ScalarType dtype) -> Tensor")
send, free, fetch, wait = (
    getattr(torch.ops.acsolve, name).default for name in ("send", "free", "fetch", "wait")
)

_far: ContextVar[FarMemory] = ContextVar("far")


class _Copy:
    """A copy that is under way. It holds its tensor and pages until compute has waited for it."""

    def __init__(self, tensor: Tensor, wait: Wait, stored: "_Stored") -> None:
        self._held = [(tensor, wait, stored)]

    def finish(self) -> tuple[Tensor, "_Stored"]:
        tensor, wait, stored = self._held.pop()
        wait()
        return tensor, stored

    def __del__(self) -> None:
        if self._held:  # the step failed, and its own error is the one to report
            with contextlib.suppress(AcsolveError):
                self.finish()


class _Stored:
    """The pages of one tensor."""

    def __init__(self, far: FarMemory, size: int) -> None:
        self.far, self.pages = far, far.take(size)
        weakref.finalize(self, far.give_back, self.pages)


def through(far: FarMemory, code: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """A compiled forward whose transfers go to `far`."""

    def forward(arguments: list[Any]) -> Any:
        token = _far.set(far)
        try:
            return code(arguments)
        finally:
            _far.reset(token)

    vars(forward)["_boxed_call"] = True
    return forward


def _send(tensor: Tensor) -> Tensor:
    data = _bytes_of(tensor)
    stored = _Stored(_far.get(), len(data))
    return _ticket(tensor, _Copy(tensor, stored.far.send(data, stored.pages), stored))


def _free(ticket: Tensor, tensor: Tensor) -> Tensor:
    copy: _Copy = _held_by(ticket)
    return _ticket(ticket, copy.finish()[1])


def _fetch(ticket: Tensor, size: list[int], stride: list[int], dtype: torch.dtype) -> Tensor:
    stored: _Stored = _held_by(ticket)
    tensor = blank(ticket, size, stride, dtype)
    return _ticket(ticket, _Copy(tensor, stored.far.fetch(stored.pages, _bytes_of(tensor)), stored))


def _wait(ticket: Tensor, *_: Any) -> Tensor:
    copy: _Copy = _held_by(ticket)
    return copy.finish()[0]


def blank(like: Tensor, size: list[int], stride: list[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device=like.device)


def _blank_ticket(like: Tensor, *_: Any) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=like.device)


def _ticket(like: Tensor, held: object) -> Tensor:
    """Its storage carries what it stands for, since autograd may hand back another view of it."""
    ticket = _blank_ticket(like)
    vars(ticket.untyped_storage())["acsolve_held"] = held
    return ticket


def _held_by(ticket: Tensor) -> Any:
    if (held := vars(ticket.untyped_storage()).get("acsolve_held")) is None:
        raise AcsolveError("offloading does not work under hooks that copy the saved tensors")
    return held


def _bytes_of(tensor: Tensor) -> Tensor:
    """From its first element to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    extent = 1 + sum((length - 1) * step for length, step in steps) if tensor.numel() else 0
    return tensor.detach().as_strided((extent,), (1,)).view(torch.uint8)


for op, function in ((send, _send), (free, _free), (fetch, _fetch), (wait, _wait)):
    _LIBRARY.impl(op, function, "CompositeExplicitAutograd")
    torch.library.register_fake(op, blank if op is wait else _blank_ticket, lib=_LIBRARY)
