"""The private names of modules, optimizers and the allocator that the runtime needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.optim.optimizer import _foreach_supported_types

from acsolve.pytorch.compat import FakeTensor

READ_NUMBER = torch.ops.aten._local_scalar_dense.default


@contextmanager
def fakes_as_real() -> Iterator[None]:
    """An optimizer picks its `foreach` kernels only for the kinds of tensor on this list."""
    kinds: list[Any] = _foreach_supported_types
    kinds.append(FakeTensor)
    try:
        yield
    finally:
        kinds.remove(FakeTensor)


def own_attributes(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Without the user's hooks, and the `step` that a scheduler wraps around the real one."""
    own = {key: value for key, value in vars(optimizer).items() if key != "step"}
    return own | {key: {} for key in own if key.startswith("_optimizer_") and "hooks" in key}


# An attribute of this name takes the place of the class's own in every call of a module. Unlike
# `forward`, no trainer replaces it, and unlike the one that `Module.compile` sets, it is copied.
CALL = "_call_impl"
APPLY = "_apply"  # by which `.to(...)` converts the tensors of a module and of those inside it
REPLICATE = "_replicate_for_data_parallel"
HOOKED_FORWARD = "_old_forward"  # where accelerate keeps `forward`, once it has wrapped it


def allocator_is_configured() -> bool:
    return bool(torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"])


def segments_are_expandable() -> bool:
    return bool(torch.cuda.memory._snapshot()["allocator_settings"]["expandable_segments"])


def configure_allocator(settings: str) -> None:
    torch._C._accelerator_setAllocatorSettings(settings)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def compiling_for_inductor() -> bool:
    """Whether the `torch.compile` that is tracing the caller has its default back end."""
    backend: Any = InstructionTranslator.current_tx().output.compiler_fn
    return getattr(backend, "_compiler_name", None) == "inductor"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """PyTorch 2.11's Dynamo takes the public function to be true whenever it traces."""
    return bool(torch.compiler._is_exporting_flag)


def is_sharded(module: torch.nn.Module) -> bool:
    """Whether FSDP gathers weights around this module's own forward."""
    names = {kind.__name__ for kind in type(module).__mro__}
    return not names.isdisjoint(("FSDPModule", "FullyShardedDataParallel"))
