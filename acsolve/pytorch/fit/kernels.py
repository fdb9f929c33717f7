"""A card's choice of kernels, for fake tensors on the CPU that stands for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from acsolve.pytorch.costs import probe

aten = torch.ops.aten

_FUSES_GROUPED_HEADS = torch.__version__ >= "2.14"  # before, only flash attention took them


@contextmanager
def standing_in() -> Iterator[None]:
    """The dispatcher is changed for every thread, so the others are passed on to PyTorch's own."""

    def choose(op: Any, on_card: Any, *args: Any, **kwargs: Any) -> Any:
        return (on_card if probe.standing_in.get() else op.decompose)(*args, **kwargs)

    library, token = torch.library.Library("aten", "IMPL"), probe.standing_in.set(True)
    try:
        for op, on_card in _ON_CARD.items():
            library.impl(op, partial(choose, op, on_card), "AutogradCPU")
        yield
    finally:
        probe.standing_in.reset(token)
        del library  # which takes its kernels back


def _dropout(x: Tensor, p: float, train: bool) -> Any:
    """It saves a byte for each element, where the CPU saves a float."""
    return aten.native_dropout(x, p, True)[0] if train and p else x


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    **kwargs: Any,
) -> Any:
    """A card also fuses dropout, a trained mask and values of another width than the keys'."""
    given, is_grouped = (query, key, value), kwargs.get("enable_gqa")
    is_flash = mask is None and query.itemsize == 2 and query.shape[-1] == value.shape[-1]
    if is_flash or query.dim() != 4 or query.itemsize > 4:
        usual = aten.scaled_dot_product_attention.default
        return usual.decompose(*given, mask, 0.0, is_causal, **kwargs)
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -torch.inf)
    if is_grouped and query.shape[1] != key.shape[1] and not _FUSES_GROUPED_HEADS:
        unfused = aten._scaled_dot_product_attention_math
        return unfused(*given, mask, dropout, is_causal, **kwargs)[0]
    mask = None if mask is None else mask.expand(*query.shape[:-1], key.shape[-2])
    return aten._scaled_dot_product_efficient_attention(*given, mask, True, 0.0, is_causal)[0]


_ON_CARD = {aten.dropout.default: _dropout, aten.scaled_dot_product_attention.default: _attention}
