"""Run a step on fake tensors, which takes no memory and changes nothing."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from acsolve.core.errors import InputError
from acsolve.pytorch import compat
from acsolve.pytorch.capture.reach import holders
from acsolve.pytorch.regions.state import State

# How PyTorch refuses to give a fake tensor's memory to numpy or to C.
_READS_DATA = re.compile(r"numpy\(\) is not supported|data pointer")


@contextmanager
def on_fakes(
    model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], device: str = "cpu"
) -> Iterator[tuple[Sequence[Any], dict[str, Any]]]:
    """Inside, the model has fake weights, and these are its fake arguments.

    Meta tensors stand for ones on `device`.
    """
    given = tensors_of_step(model, (args, kwargs))
    mode = compat.detect_fake_mode(given) or compat.FakeTensorMode(allow_non_fake_inputs=True)
    fakes = {id(x): _fake(x, mode, device) for x in given}
    try:
        with _leaving_no_trace([model, args, kwargs]), _standing_in(model, fakes), mode:
            yield compat.tree_map_only(Tensor, lambda x: fakes[id(x)], (args, kwargs))
    except RuntimeError as error:
        if not (isinstance(error, compat.NEEDS_DATA) or _READS_DATA.search(str(error))):
            raise
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"the step reads a tensor's data ({cause}), so it can be compiled but not captured"
        ) from None


def tensors_of_step(model: object, arguments: object) -> list[Tensor]:
    """The step's tensor arguments, and the parameters and buffers of its model."""
    given = [x for x in compat.tree_leaves(arguments) if isinstance(x, Tensor)]
    return given + ([*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else [])


def _fake(tensor: Tensor, mode: compat.FakeTensorMode, meta_as: str) -> Tensor:
    if isinstance(tensor, compat.FakeTensor):
        return tensor
    device = meta_as if tensor.is_meta else tensor.device
    with mode:
        fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
        if isinstance(tensor, nn.Parameter):
            fake = nn.Parameter(fake, tensor.requires_grad)
        fake.requires_grad_(tensor.requires_grad)
        if not tensor.is_leaf:
            return fake.clone()
        # These decide what becomes of its gradient. A fake tensor's hooks never run.
        fake.grad = None if tensor.grad is None else torch.empty_like(fake)
        for hook in compat.accumulation_hooks(tensor).values():
            fake.register_post_accumulate_grad_hook(hook)
        return fake


@contextmanager
def _leaving_no_trace(roots: list[Any]) -> Iterator[None]:
    """A fake tensor that stayed in a cache would make every later result a fake."""
    state = State(roots)
    misses = [cache.cache_info().misses for cache in state.caches]
    try:
        yield
    finally:
        state.restore()
        for cache, before in zip(state.caches, misses, strict=True):
            if cache.cache_info().misses != before:
                cache.cache_clear()


@contextmanager
def _standing_in(model: object, fakes: dict[int, Tensor]) -> Iterator[None]:
    """Give the modules fake state, then undo that and whatever the step stored on them."""
    _, tables = holders(model)
    originals = [dict(table) for table in tables]
    try:
        for table in tables:
            table.update({key: fakes[id(x)] for key, x in table.items() if id(x) in fakes})
        yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            table.clear()
            table.update(original)
