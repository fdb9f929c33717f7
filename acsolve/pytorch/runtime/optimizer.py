"""What an optimizer holds, learnt by running a copy of it on fake tensors."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from acsolve.core.errors import InputError
from acsolve.pytorch import compat as torch_compat
from acsolve.pytorch.fx.values import tensors
from acsolve.pytorch.regions.storages import Tally, storages_on
from acsolve.pytorch.runtime import compat

_STEPS = 2  # the first makes the state, and the second runs as all later ones do


class Needs(NamedTuple):
    """An optimizer's bytes on the device."""

    state: tuple[int, ...]  # of each tensor
    temporaries: int  # during its step, beyond that state


_known: WeakKeyDictionary[Optimizer, dict[object, Needs]] = WeakKeyDictionary()


def optimizers_in(given: object) -> tuple[Optimizer, ...]:
    """`optimizer=`: one, or a collection, as when each weight has its own."""
    if given is None or isinstance(given, Optimizer):
        # Trainers wrap the one that does the work.
        inner = getattr(given, "optimizer", None)
        return optimizers_in(inner) if inner else (given,) if given else ()
    if isinstance(given, Iterable) and not isinstance(given, str | Tensor):
        items = given.values() if isinstance(given, Mapping) else given
        return tuple(optimizer for item in items for optimizer in optimizers_in(item))
    raise InputError(f"optimizer must be a torch.optim.Optimizer, not a {type(given).__name__}")


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def needs_of(optimizer: Optimizer, device: torch.device) -> Needs:
    """Weights on the meta device stand for ones on `device`. The optimizer is left as it is."""
    known = _known.setdefault(optimizer, {})
    key = (device, *((x.shape, x.dtype, x.requires_grad) for x in weights_of(optimizer)))
    if key not in known:
        known[key] = _run_on_fakes(optimizer, device)
    return known[key]


def _run_on_fakes(optimizer: Optimizer, device: torch.device) -> Needs:
    meter = _OptimizerMeter(device)
    with (
        torch_compat.unset_fake_temporarily(),
        torch_compat.FakeTensorMode(allow_non_fake_inputs=True),
    ):
        fakes = {id(weight): _like(weight, device) for weight in weights_of(optimizer)}
        for weight in weights_of(optimizer):
            fake = fakes[id(weight)].requires_grad_(weight.requires_grad)
            fake.grad = torch.empty_like(fake) if weight.requires_grad else None
        with meter, compat.fakes_as_real():
            held = tensors([list(optimizer.state.values()), optimizer.param_groups])
            fakes |= {id(x): _like(x, device) for x in held if id(x) not in fakes}
            twin = object.__new__(type(optimizer))
            try:
                vars(twin).update(copy.deepcopy(compat.own_attributes(optimizer), fakes))
                for _ in range(_STEPS):
                    twin.step()
            except (RuntimeError, TypeError, AttributeError) as error:
                raise InputError(
                    f"{type(optimizer).__name__} does not run on fake tensors ({error!s:.200}), so "
                    "its memory is unknown: leave out optimizer=, and lower memory= by that much"
                ) from error
    state = tuple(meter.made.sizes.values())
    return Needs(state, meter.peak - sum(state))


class _OptimizerMeter(torch_compat.TorchDispatchMode):
    """Sizes do not depend on values, so any number will do, and no op need change a tensor."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.made, self.peak = Tally(device), 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is compat.READ_NUMBER:
            return 1.0 if args[0].is_floating_point() else 1
        if torch_compat.mutates(func) and str(func).startswith(("aten._foreach", "aten._fused")):
            return None
        result, device = func(*args, **(kwargs or {})), self.made.device
        if made := storages_on(device, tensors(result)):
            for key in made.keys() - storages_on(device, tensors((args, kwargs))).keys():
                self.made.add(made[key])
        self.peak = max(self.peak, self.made.bytes)
        return result


def _like(tensor: Tensor, meta_as: torch.device) -> Tensor:
    own = torch_compat.local_part(tensor)
    device = meta_as if own.is_meta else own.device
    return torch.empty(own.shape, dtype=own.dtype, device=device)
