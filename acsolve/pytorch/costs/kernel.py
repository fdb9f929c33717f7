"""One call of an op, reduced to what its cost depends on, so that repeated layers share it."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils.flop_counter import flop_registry

from acsolve.pytorch import compat
from acsolve.pytorch.fx.values import Layout, Sizing

aten = torch.ops.aten

CONVOLUTIONS = ("convolution", "convolution_backward")

# PyTorch has no formulas for its CPU attention, whose arithmetic is that of the CUDA kernels.
# Nor has it any for a product that adds in place.
_SAME_FLOPS = {
    aten.addmm_: aten.addmm,
    aten.baddbmm_: aten.baddbmm,
    aten._scaled_dot_product_flash_attention_for_cpu: aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        aten._scaled_dot_product_flash_attention_backward
    ),
}
# Their third argument is the shape of the weight that they unpack.
_PACKED_PRODUCTS = ("bitsandbytes.gemm_4bit", "bitsandbytes.gemv_4bit")
_GROUPED_PRODUCTS = ("aten._grouped_mm", "transformers.grouped_mm_fallback")


class Kernel(NamedTuple):
    target: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    result: Any

    @classmethod
    def of(
        cls,
        target: Any,
        args: Any,
        kwargs: dict[str, Any],
        result: Any,
        sizing: Sizing | None = None,
    ) -> "Kernel":
        """From nodes or from tensors."""
        return cls(target, *_frozen((args, kwargs, result), sizing or Sizing()))

    @property
    def inputs(self) -> list[Layout]:
        return list(_layouts((self.args, self.kwargs)))

    @property
    def outputs(self) -> list[Layout]:
        return list(_layouts(self.result))

    @property
    def name(self) -> str:
        """Such as "mm", with no namespace or overload."""
        return str(getattr(self.target, "overloadpacket", self.target)).rpartition(".")[2]

    @property
    def bytes(self) -> int:
        """Of its inputs and outputs."""
        return sum(layout.allocated_bytes for layout in self.inputs + self.outputs)

    @property
    def device(self) -> torch.device:
        devices = (layout.device for layout in self.outputs + self.inputs)
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    def arguments(self, make: Callable[[Layout], Any]) -> tuple[list[Any], dict[str, Any]]:
        return _thawed(self.args, make), {key: _thawed(value, make) for key, value in self.kwargs}

    def __str__(self) -> str:
        args, kwargs = self.arguments(lambda x: f"{x}{x.stride}{x.device.type}")
        return f"{self.target}{args}{kwargs}"


@lru_cache(maxsize=4096)
def flops(kernel: Kernel) -> int:
    """Of matrix products, convolutions and attention; 0 for other ops."""
    packet: Any = getattr(kernel.target, "overloadpacket", None)
    if str(packet) in _PACKED_PRODUCTS:
        return 2 * math.prod(kernel.inputs[0].shape[:-1]) * math.prod(kernel.args[2])
    if str(packet) in _GROUPED_PRODUCTS:  # a matrix is divided among the groups, and a stack is not
        left, right = (layout.shape for layout in kernel.inputs[:2])
        return 2 * math.prod(left if len(right) > 2 else left[-2:]) * right[-1]
    formula = flop_registry.get(_SAME_FLOPS.get(packet, packet))
    if formula is None:
        return 0
    with compat.unset_fake_temporarily():
        args, kwargs = kernel.arguments(_on_meta)
        if "_scaled_dot_product_" in str(packet):
            # Grouped keys and values do the work of as many heads as the query has.
            query = 1 if "backward" in str(packet) else 0
            for place in (query + 1, query + 2):
                args[place] = args[place].new_empty(
                    *args[query].shape[:-2], *args[place].shape[-2:]
                )
        if packet in (aten.addmm, aten.bmm, aten.baddbmm):
            # Before PyTorch 2.14, their formulas do not expect an `out_dtype`.
            args = [x for x in args if not isinstance(x, torch.dtype)]
        total = int(formula(*args, **kwargs, out_val=_thawed(kernel.result, _on_meta)))
    if packet is aten.convolution_backward and args[-1][1] and args[-2] > 1:
        # The formula counts the weight's gradient as if the convolution had one group.
        swept = args[1] if args[7] else args[0]
        forward = 2 * swept.numel() // swept.shape[1] * args[2].numel()
        total = forward * sum(args[-1][:2])
    return total


@lru_cache(maxsize=4096)
def algorithm(kernel: Kernel) -> object:
    """Which library PyTorch gives a convolution to, which depends on its sizes. None for others."""
    if kernel.name not in CONVOLUTIONS:
        return None
    with compat.quiet_fake_mode():
        args, _ = kernel.arguments(Layout.empty)
        data, weight, _, *geometry = args if kernel.name == "convolution" else args[1:-1]
        return compat.select_conv_backend(data, weight, None, *geometry)


def _on_meta(layout: Layout) -> Tensor:
    return torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device="meta")


def _frozen(value: Any, sizing: Sizing) -> Any:
    if isinstance(value, fx.Node):
        value = value.meta.get("val")
    if isinstance(value, Tensor):
        return sizing.layout(value)
    if isinstance(value, tuple | list):
        return tuple([_frozen(item, sizing) for item in value])
    if isinstance(value, dict):
        return _frozen(list(value.items()), sizing)
    return repr(value) if isinstance(value, slice) else sizing.number(value)


def _thawed(value: Any, make: Callable[[Layout], Any]) -> Any:
    if isinstance(value, Layout):
        return make(value)
    return [_thawed(item, make) for item in value] if isinstance(value, tuple) else value


def _layouts(value: Any) -> Iterator[Layout]:
    if isinstance(value, Layout):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _layouts(item)
