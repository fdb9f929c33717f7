"""Which of a model's weights live on the device, and which on the host."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from acsolve.core.budget import format_bytes
from acsolve.core.errors import BudgetError, InputError
from acsolve.pytorch import compat as torch_compat
from acsolve.pytorch.regions import compat
from acsolve.pytorch.runtime.available import host_free_bytes
from acsolve.pytorch.runtime.streaming import Stream

# For each byte of a trained weight: itself, its gradient, two moments and an update's temporary.
_TRAINED_BYTES = 5
_OTHERS_SHARE = 1 / 3  # of the device, up to which the weights outside the blocks stay there
WINDOW = 3  # blocks' weights on the device at once: in use, fetched ahead, and gradients leaving
_UPDATE_NANOSECONDS = 7 / 20  # for each byte, of an optimizer's passes over it on the host
_LINK_NANOSECONDS = 1 / 25  # for each byte, over PCIe 4


@dataclass(eq=False)
class Unit:
    """A module whose weights move together."""

    module: nn.Module
    is_block: bool
    is_streamed: bool = True

    @property
    def weights(self) -> list[Tensor]:
        return list(self.module.parameters())


class Demand(NamedTuple):
    """What a call's activations ask of the device."""

    spare: int  # the bytes that its lowest plans leave free
    spare_if_plain: int  # and that are left if nothing is recomputed
    block_cost: float  # of one block's forward
    price: float  # the recomputation that one more byte would save


def training_bytes(weights: Iterable[Tensor]) -> int:
    """What these take on the device on which they are trained, by an optimizer such as AdamW."""
    return sum(x.nbytes * (_TRAINED_BYTES if x.requires_grad else 1) for x in weights)


class Placement:
    """Blocks start on the host, and come in once a call has shown what its activations need."""

    def __init__(
        self, model: nn.Module, blocks: Sequence[nn.Module], device: torch.device, room: int
    ) -> None:
        """`room` is the bytes that the device has for all of training."""
        if any(x.is_meta or hasattr(x, "device_mesh") for x in model.parameters()):
            raise InputError(
                "device= places weights that are on the host, and not sharded or meta ones"
            )
        self.model, self.device, self.stream = model, device, Stream(device)
        self.is_settled = False  # whether as many blocks have come in as will
        self._is_moved = False  # by the user, since the last call
        self._demand: Demand | None = None  # the greatest so far
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        owners: dict[int, list[nn.Module]] = {}
        for owner in (*blocks, *_outside(model, blocks)):
            for weight in owner.parameters(recurse=owner in blocks):
                owners.setdefault(id(weight), []).append(owner)
        layers = [m for m in _outside(model, blocks) if isinstance(m, nn.Linear | nn.Embedding)]
        crowded = training_bytes({x for m in layers for x in m.parameters()}) > _OTHERS_SHARE * room
        streamed = {*blocks, *(layers if crowded else ())}
        # A weight that is tied must be in one place for all who use it.
        while (
            tied := {
                m
                for sharing in owners.values()
                if not streamed.issuperset(sharing)
                for m in sharing
            }
            & streamed
        ):
            streamed -= tied
        self.units = {m: Unit(m, m in blocks) for m in (*blocks, *layers) if m in streamed}
        self._shared = {m for sharing in owners.values() if len(set(sharing)) > 1 for m in sharing}
        self._require_host_memory()
        self.place()
        self.close = weakref.finalize(
            self, _before_each_update(weakref.WeakMethod(self._align)).remove
        )

    @property
    def streamed(self) -> list[Unit]:
        return [unit for unit in self.units.values() if unit.is_streamed]

    @property
    def window(self) -> int:
        """The bytes on the device of the blocks' weights that are passing through."""
        sizes = (sum(x.nbytes for x in unit.weights) for unit in self.streamed if unit.is_block)
        return WINDOW * max(sizes, default=0)

    def on_host(self) -> set[int]:
        """The identities of the weights that are streamed."""
        return {id(weight) for unit in self.streamed for weight in unit.weights}

    def place(self) -> None:
        """Put every tensor where it belongs. Buffers and quantization states are on the device."""
        on_host = self.on_host()
        for module in self.model.modules():
            buffers = vars(module)[compat.BUFFERS]
            buffers.update(
                {name: x.to(self.device) for name, x in buffers.items() if x is not None}
            )
        for weight in self.model.parameters():
            if getattr(weight, "quant_state", False) is None:  # bitsandbytes quantizes as it moves
                weight.data = weight.to(self.device).data
            if state := getattr(weight, "quant_state", None):
                state.to(self.device)
            device = torch.device("cpu") if id(weight) in on_host else self.device
            if weight.device != device:
                gradient, weight.grad, weight.data = weight.grad, None, weight.data.to(device)
                weight.grad = None if gradient is None else gradient.to(device)
        for optimizer in list(self._optimizers):
            self._align(optimizer)

    def fetched(
        self, module: nn.Module, unseen: Callable[[], Any]
    ) -> AbstractContextManager[list[Any]] | None:
        """For one call of a module, unless its weights are on the device already."""
        if (unit := self.units.get(module)) is None or not unit.is_streamed:
            return None
        blocks = [x.module for x in self.streamed if x.is_block]
        later = blocks[blocks.index(module) + 1 :] if unit.is_block else []
        return self.stream.fetched(
            module, next(iter(later), None), not unit.is_block or torch_compat.in_backward(), unseen
        )

    def note(self, demand: Demand) -> None:
        """A call has trained."""
        self._demand = min(self._demand or demand, demand)

    def prepare(self) -> None:
        """Before a call, while none waits for its backward: move whatever should be moved."""
        if self._demand and not self.is_settled:
            self._bring_in(self._demand)
        if self._is_moved or not self.is_settled:
            self.place()
        self.is_settled, self._is_moved = self._demand is not None, False

    def _bring_in(self, demand: Demand) -> None:
        """Keep as many blocks on the device as pay, the last first, whose backward comes first."""
        taken = 0
        for unit in reversed(
            [x for x in self.streamed if x.is_block and x.module not in self._shared]
        ):
            size, need = sum(x.nbytes for x in unit.weights), training_bytes(unit.weights)
            copy = size * _LINK_NANOSECONDS
            waits = max(0, copy - demand.block_cost) + max(0, copy - 2 * demand.block_cost)
            updates = sum(x.nbytes for x in unit.weights if x.requires_grad) * _UPDATE_NANOSECONDS
            pays = (waits + updates) / need >= demand.price
            if (taken := taken + need) > (demand.spare if pays else demand.spare_if_plain):
                break
            unit.is_streamed = False

    def send_out(self) -> bool:
        """A call does not fit beside the blocks that came in. Whether there were any."""
        inside = [unit for unit in self.units.values() if not unit.is_streamed]
        for unit in inside:
            unit.is_streamed, self.is_settled, self._demand = True, False, None
        self.place()
        return bool(inside)

    def moved(self, through: Any, args: Any, kwargs: dict[str, Any], _: bool) -> Any:
        """What `.to(...)`, which trainers call, does to a unit: streamed weights stay put."""
        convert, *others = args
        unit, self._is_moved = self.units.get(through.module), True
        weights = unit.weights if unit and unit.is_streamed else []
        staying = {id(x) for weight in weights for x in (weight, weight.grad)}

        def convert_on_host(tensor: Tensor) -> Tensor:
            if id(tensor) not in staying:
                return convert(tensor)  # type: ignore[no-any-return]
            dtype = convert(torch.empty(0, dtype=tensor.dtype)).dtype
            return tensor if dtype == tensor.dtype else tensor.to(dtype)

        return through.original(convert_on_host, *others, **kwargs)

    def _align(self, optimizer: Optimizer) -> None:
        """An optimizer's state goes where its weight is."""
        own = set(map(id, self.model.parameters()))
        for group in optimizer.param_groups:
            for weight in (x for x in group["params"] if id(x) in own):
                self._optimizers.add(optimizer)
                state = optimizer.state.get(weight, {})
                for name, value in state.items():
                    stays = name == "step" and not (group.get("fused") or group.get("capturable"))
                    if isinstance(value, Tensor) and value.device != weight.device and not stays:
                        state[name] = value.to(weight.device)

    def _require_host_memory(self) -> None:
        """Before anything moves. Gradients are sure to come, and an optimizer's state may not."""
        weights = {x for unit in self.streamed for x in unit.weights}
        needed = sum(
            x.nbytes * (x.requires_grad and x.grad is None) + x.nbytes * (not x.is_cpu)
            for x in weights
        )
        if needed > (free := host_free_bytes()):
            raise BudgetError(
                f"the weights that stay on the host need {format_bytes(needed)} more there, for "
                f"their gradients, and it has {format_bytes(free)} free: train fewer of them, as "
                "with LoRA"
            )


def _outside(model: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Module]:
    inside = {module for block in blocks for module in block.modules()}
    return [module for module in model.modules() if module not in inside]


def _before_each_update(align: Callable[[], Any]) -> Any:
    def hook(optimizer: Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling() and (alive := align()) is not None:
            alive(optimizer)

    return register_optimizer_step_pre_hook(hook)
