"""The ops by which a backward graph hands over a gradient.

Each returns an empty tensor, which takes the gradient's place among the graph's results. So no
compiler drops the op, and none needs to know what it does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from acsolve.pytorch.executors.gradients.delivery import running

_LIBRARY = torch.library.Library("acsolve", "FRAGMENT")
_LIBRARY.define("deliver(Tensor gradient, int slot) -> Tensor")
_LIBRARY.define(
    "deliver_product(Tensor left, Tensor right, bool transposed, int slot) -> Tensor",
    tags=(torch.Tag.flexible_layout,),
)
deliver = torch.ops.acsolve.deliver.default
deliver_product = torch.ops.acsolve.deliver_product.default


def _deliver(gradient: Tensor, slot: int) -> Tensor:
    running.get().deliver(slot, gradient)
    return receipt(gradient)


def _deliver_product(left: Tensor, right: Tensor, transposed: bool, slot: int) -> Tensor:
    running.get().deliver_product(slot, left, right, transposed)
    return receipt(left)


def receipt(like: Tensor, *_: Any) -> Tensor:
    return like.new_empty(0)


# Without a compiler these are called as they are, which is quicker and lets `vmap` through.
FUNCTIONS: dict[Any, Callable[..., Tensor]] = {deliver: _deliver, deliver_product: _deliver_product}

for op, function in FUNCTIONS.items():
    _LIBRARY.impl(op, function, "CompositeExplicitAutograd")
    torch.library.register_fake(op, receipt, lib=_LIBRARY)
