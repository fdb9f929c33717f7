"""Low-rank adapters and 4-bit layers, which take the memory of PEFT's and bitsandbytes'."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from acsolve.core.errors import InputError
from acsolve.trials.models.workload import Wrapper

_WEIGHTS_TO_A_SCALE = 64


class Adapted(Wrapper):
    """A frozen linear layer, and a trained product of rank `rank` in float32 beside it."""

    def __init__(self, layer: nn.Linear | Conv1D, rank: int) -> None:
        super().__init__(layer)
        outputs, inputs = _shape(layer)
        like = {"bias": False, "device": layer.weight.device, "dtype": torch.float32}
        self.scaling = 2.0
        self.down, self.up = nn.Linear(inputs, rank, **like), nn.Linear(rank, outputs, **like)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.block(x)
        return (result + self.up(self.down(x.float())) * self.scaling).to(result.dtype)  # type: ignore[no-any-return]


class FourBit(nn.Module):
    """A frozen linear layer of the size of a 4-bit one, for the meta device. It has no values."""

    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        super().__init__()
        self.shape, self.bias, count = _shape(layer), layer.bias, layer.weight.numel()
        packed = torch.empty(-(-count // 2), dtype=torch.uint8, device="meta")
        scales = torch.empty(-(-count // _WEIGHTS_TO_A_SCALE), dtype=torch.float32, device="meta")
        self.weight, self.scales = nn.Parameter(packed, False), nn.Parameter(scales, False)

    def forward(self, x: Tensor) -> Tensor:
        kind = x.device.type
        narrow = x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x
        return _Dequantizing.apply(narrow, self.shape).to(x.dtype)  # type: ignore[no-any-return,no-untyped-call]


class _Dequantizing(torch.autograd.Function):
    """Forward and backward each make the whole weight, and neither keeps it."""

    @staticmethod
    def forward(context: Any, x: Tensor, shape: torch.Size) -> Tensor:
        context.shape = shape
        return x @ x.new_zeros(shape).T

    @staticmethod
    def backward(context: Any, *given: Tensor) -> tuple[Tensor, None]:
        return given[0] @ given[0].new_zeros(context.shape), None


def add_adapters(net: nn.Module, rank: int, targets: Sequence[str] = ()) -> None:
    """Freeze a Hugging Face model, and adapt its linear layers whose names end in `targets`.

    With no targets it adapts them all, but for the output head.
    """
    layers = dict(_linear_layers(net.requires_grad_(False)))
    chosen = [x for x in layers if not targets or any(f".{x}".endswith(f".{y}") for y in targets)]
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in chosen):
            names = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise InputError(f"no linear layer to adapt is named {target!r}: choose from {names}")
    for name in chosen:
        net.set_submodule(name, Adapted(layers[name], rank))


def quantize(net: nn.Module) -> None:
    """Put a `FourBit` in place of each frozen linear layer but the output head."""
    for name, layer in list(_linear_layers(net)):
        if not layer.weight.requires_grad:
            net.set_submodule(name, FourBit(layer))


def _linear_layers(net: Any) -> Iterator[tuple[str, nn.Linear | Conv1D]]:
    head = net.get_output_embeddings()
    for name, module in net.named_modules():
        if isinstance(module, nn.Linear | Conv1D) and module is not head:
            yield name, module


def _shape(layer: nn.Linear | Conv1D) -> torch.Size:
    return (layer.weight if isinstance(layer, nn.Linear) else layer.weight.t()).shape
