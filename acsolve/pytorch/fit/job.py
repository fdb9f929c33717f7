"""A model, its inputs at any size and its limit, on a device that need not be there."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from acsolve.core.budget import format_bytes
from acsolve.core.errors import BudgetError, InputError
from acsolve.core.step import Overhead, Resident
from acsolve.planning.report import describe_parts
from acsolve.pytorch import compat
from acsolve.pytorch.fit import kernels
from acsolve.pytorch.runtime.available import free_bytes
from acsolve.pytorch.runtime.resident import Holdings
from acsolve.pytorch.runtime.room import CAUTION
from acsolve.pytorch.step import Request, uncompiled

UNCOUNTED_CODE = 1.03  # times its plan's peak, for Inductor's code where it is not generated


class Job:
    def __init__(
        self,
        model: Callable[..., Any],
        make_inputs: Callable[[int], Any],
        request: Request,
        device: str | torch.device | None,
        say: Callable[[str], None],
        gpus: int = 1,
        around_forward: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        """With several `gpus`, FSDP2 shards each block and the root, and the job is one rank's."""
        options, limit = request.options, request.options.limit
        if limit.kind != "peak" or not (limit.whole or limit.size):
            raise InputError("fit needs memory=, or a peak in bytes")
        self.model, self._make_inputs, self.say = uncompiled(model), make_inputs, say
        self.request, self.gpus, self.around_forward = request, gpus, around_forward
        self._holdings = Holdings(self.model, options.optimizers, meta_as=device or "cpu")
        self.device = self._holdings.device()
        self.on_meta = any(x.is_meta for x in self._holdings.weights)
        # The step of a card that has no weights is traced with the CPU's kernels.
        self._stands_in = self.device.type == "cuda" and self.on_meta
        self.traced_on = "cpu" if self._stands_in else str(self.device)
        self.overhead = CAUTION.foreseen if self.device.type == "cuda" else Overhead()
        resident, gradients, state = self._holdings.count((), options.consumed)
        self._unsharded = resident if limit.whole else Resident()
        if limit.size is None:
            present = 0 if self.on_meta else resident.total - gradients - state
            limit = replace(limit, size=free_bytes(self.device) + present)
        cost = "h100" if self._stands_in and options.cost == "roofline" else options.cost
        # As micro-batches, almost any batch would fit, or not, by what divides its size.
        self.options = replace(options, limit=limit, cost=cost, micro_batches=False)
        self.limit = limit.size or 0

    def inputs(self, size: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        place = torch.device("meta") if self.on_meta else self.device
        with compat.FakeTensorMode(allow_non_fake_inputs=True), place:
            made = self._make_inputs(size)
        if self.on_meta:
            made = compat.tree_map_only(Tensor, _on_meta, made)
        if isinstance(made, Mapping):
            return (), dict(made)
        return tuple(made) if isinstance(made, tuple | list) else (made,), {}

    def resident(self, size: int | None = None) -> Resident:
        """What the limit counts beside the step, on one card."""
        whole = self._unsharded
        shards = {
            name: -(-getattr(whole, name) // self.gpus)
            for name in ("weights", "gradients", "state", "during", "after")
        }
        if size is not None and self.options.limit.whole:
            shards["inputs"] = self._holdings.size_of(self.inputs(size))
        return replace(whole, **shards)

    def require_room(self) -> None:
        resident = self.resident()
        if (needed := resident.total + resident.after) > self.limit:
            parts = resident.parts | {"optimizer temporaries": resident.after or resident.during}
            listed = describe_parts(tuple(part for part in parts.items() if part[1]))
            raise BudgetError(
                f"nothing fits {self.options.limit}: before any activation, training holds "
                f"{format_bytes(needed)}: {listed}",
                needed,
            )

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        with kernels.standing_in() if self._stands_in else nullcontext(), torch.enable_grad():
            yield


def _on_meta(tensor: Tensor) -> Tensor:
    like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return like.requires_grad_(tensor.requires_grad)
