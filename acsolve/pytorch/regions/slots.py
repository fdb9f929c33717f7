"""What one call of a region holds for its backward: its saved tensors, and its inputs."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from acsolve.pytorch import compat as torch_compat

if TYPE_CHECKING:
    from acsolve.pytorch.regions.calls import RegionCall


class Level(NamedTuple):
    """One step down from holding everything. Each level includes those before it."""

    emptied: frozenset[int]  # the numbers of the slots
    cost: int  # of filling them again
    is_cheap: bool = False  # whether that takes no matrix product


class Form(NamedTuple):
    """What is known of a slot's tensor, even when it is gone."""

    shape: torch.Size
    dtype: torch.dtype
    group: int | None  # the first slot with the same storage; None if emptying it frees nothing
    size: int  # of that storage
    is_differentiable: bool


class Saved(NamedTuple):
    """All that a call has saved, and which of that its caller holds too."""

    forms: Sequence[Form]
    returned: dict[int, int]  # groups, by their places among the results

    def without(self, places: Collection[int]) -> "Saved":
        """Once the caller has let go of these results."""
        return Saved(self.forms, {k: x for k, x in self.returned.items() if k not in places})

    def own(self) -> list[Form]:
        """With no group for what the caller holds, since emptying that would free nothing."""
        groups = set(self.returned.values())
        return [x._replace(group=None) if x.group in groups else x for x in self.forms]


class Slot:
    """What autograd holds in place of a saved tensor. It lives until its node has run."""

    __slots__ = ("__weakref__", "call", "number", "packed", "tensor", "version")

    def __init__(self, call: "RegionCall", number: int, tensor: Tensor | None) -> None:
        self.call, self.number = call, number
        self.packed: Any = None  # what the caller's own hooks made of it, if there are any
        self.fill(tensor)

    def fill(self, tensor: Tensor | None) -> None:
        # Detached, since a node may save its own result, which would then keep it alive.
        self.tensor = None if tensor is None else tensor.detach()
        self.version = 0 if tensor is None else torch_compat.version_of(tensor)

    @property
    def is_overwritten(self) -> bool:
        return self.tensor is not None and torch_compat.version_of(self.tensor) != self.version


class Input:
    """A tensor argument, as the call found it."""

    attributes: dict[str, Any]

    def __init__(self, tensor: Tensor) -> None:
        self.requires_grad, self.is_own = tensor.requires_grad, True  # whether it is the very one
        self.tensor: Any = tensor  # None while it is on the host
        self.version = torch_compat.version_of(tensor)

    def fill(self, tensor: Tensor) -> None:
        """Put another view of the same values in its place."""
        vars(tensor).update(self.attributes if self.tensor is None else vars(self.tensor))
        self.tensor, self.attributes, self.is_own = tensor, vars(tensor), False
        self.version = torch_compat.version_of(tensor)

    @property
    def is_overwritten(self) -> bool:
        return self.tensor is not None and torch_compat.version_of(self.tensor) != self.version

    def again(self, is_overwritten: bool) -> Tensor:
        """For a second run, which must add no hook or history to the tensor itself."""
        if self.is_own and self.tensor.is_leaf and not is_overwritten:
            return self.tensor  # type: ignore[no-any-return]
        tensor: Tensor = self.tensor.detach().requires_grad_(self.requires_grad)
        tensor = tensor.clone() if is_overwritten else tensor
        vars(tensor).update(vars(self.tensor))
        return tensor
