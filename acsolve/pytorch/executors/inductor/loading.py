"""Load Inductor's generated code so that it runs on fake tensors, with its kernels left out."""

import ast
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from acsolve.pytorch.fx import roles
from acsolve.pytorch.fx.values import Sizes, Sizing

_FILE = "<inductor>"


@dataclass(frozen=True)
class Half:
    """A compiled forward or backward graph."""

    inputs: list[Any]
    tangents: int  # how many of the inputs, at the end, were not saved by forward
    code: Any  # Inductor's `CompiledFxGraph`

    @classmethod
    def of(cls, placeholders: list[fx.Node], code: Any) -> "Half":
        tangents = sum(map(roles.is_backward_input, placeholders))
        return cls([node.meta.get("val") for node in placeholders], tangents, code)


class _NoKernel:
    """Stands for the compiler of kernels, for each kernel, and for each check of a tensor."""

    def __call__(self, *args: Any, **kwargs: Any) -> "_NoKernel":
        return self

    def __getattr__(self, name: str) -> "_NoKernel":
        return self


def loaded(half: Half) -> Callable[[list[Any]], Any]:
    """The module's entry point, with its kernels left out and its allocations made visible."""

    def allocator(device: str) -> Callable[..., Tensor]:
        return lambda shape, stride, dtype: torch.empty_strided(
            shape, stride, dtype=dtype, device=device
        )

    def reinterpret(tensor: Tensor, shape: Any, stride: Any, offset: int = 0) -> Tensor:
        return tensor.as_strided(shape, stride, tensor.storage_offset() + offset)

    skipped = (
        "async_compile",
        "assert_size_stride",
        "assert_alignment",
        "assert_size_stride_grouped",
    )
    replaced: dict[str, Any] = dict.fromkeys(skipped, _NoKernel()) | dict(half.code.constants or {})
    replaced |= {f"empty_strided_{device}": allocator(device) for device in ("cpu", "cuda")}
    replaced |= {"reinterpret_tensor": reinterpret, "copy_if_misaligned": lambda tensor: tensor}
    names: dict[str, Any] = {"__name__": "dry_run"}
    for statement in ast.parse(half.code.source_code).body:
        exec(compile(ast.Module([statement], []), _FILE, "exec"), names)
        names.update(replaced)
    entry: Callable[[list[Any]], Any] = names["call"]
    return entry


def stand_in(value: Any, sizes: Sizes) -> Any:
    if not isinstance(value, Tensor):
        return Sizing(sizes).number(value)
    return Sizing(sizes).layout(value).empty()


def current_line() -> int:
    """The line of loaded code that is running, or 0 if none is."""
    frames = traceback.walk_stack(sys._getframe())
    return next((line for frame, line in frames if frame.f_code.co_filename == _FILE), 0)
