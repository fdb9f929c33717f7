"""The private names of autograd, the dispatcher and storages that regions need."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils._python_dispatch import _disable_current_modes as without_modes
from torch.utils._python_dispatch import _get_current_dispatch_mode as current_mode
from torch.utils._python_dispatch import _pop_mode as pop_mode
from torch.utils._python_dispatch import _push_mode as push_mode

__all__ = ["current_mode", "pop_mode", "push_mode", "without_modes"]

_C: Any = torch._C

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# A module's tables that no forward reads.
IDLE_TABLES = frozenset(
    (
        *("_state_dict_hooks", "_state_dict_pre_hooks", "_non_persistent_buffers_set"),
        *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
    )
)
WEIGHTS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"


@contextmanager
def pushed(mode: Any) -> Iterator[None]:
    """Like `with mode`, but for this thread alone: that also sets flags of the whole process."""
    push_mode(mode)
    try:
        yield
    finally:
        pop_mode()


def faking() -> bool:
    """Whether ops run on fake tensors."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def collectives_so_far() -> int | None:
    """In all of this process's groups, or None if it has none."""
    if not torch.distributed.is_initialized():
        return None
    count, groups = 0, list[Any](torch.distributed.distributed_c10d._world.pg_map)
    for group in groups:
        with suppress(RuntimeError):  # only gloo, NCCL, XCCL and UCC count them
            count += group._get_sequence_number_for_group()
    return count


def finished_work() -> Any:
    """What c10d's ops return, for a collective that there is no need to wait for."""
    return _C._distributed_c10d.FakeWork().boxed()


def address(storage: UntypedStorage) -> int:
    """Equal for the same storage, real or fake, for as long as it lives."""
    return int(storage._cdata)


def owners(storage: UntypedStorage) -> int:
    """The number of tensors that share it."""
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def set_version(tensor: Tensor, version: int) -> None:
    if not tensor.is_inference():
        _C._autograd._unsafe_set_version_counter((tensor,), (version,))


def copy_on_write(tensor: Tensor) -> Tensor:
    """A copy that takes no memory until one of the two is written, even through `.data`."""
    with without_modes():
        return torch._lazy_clone(tensor.detach())


def saving_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The innermost `saved_tensors_hooks`, if there are any."""
    return _C._autograd._top_saved_tensors_default_hooks(True) or None


def saved_by(node: Any) -> list[Any]:
    """A node's saved variables, each with its `data` and its `unpack_hook`, which is not run."""
    try:
        found = [getattr(node, name) for name in _saved_names(node.__class__)]
    except RuntimeError:  # this node's backward has run already
        return []
    return [x for one in found for x in (one if isinstance(one, tuple) else (one,))]


@cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def gradient_forms(node: Any) -> list[tuple[list[int], torch.dtype]]:
    """The shape and the type of each gradient that an autograd node takes."""
    return [
        ([], torch.float) if x.is_nested_tensor else (x.shape, x.dtype)
        for x in node._input_metadata
    ]


def function_of(node: Any) -> type | None:
    """The `autograd.Function` whose backward a node is, if it is not one of PyTorch's own."""
    return getattr(node, "_forward_cls", None)


def keeps_graph() -> bool:
    """Whether a backward is running that was asked to retain its graph."""
    running = _C._current_graph_task_id() != -1
    return running and bool(_C._autograd._get_current_graph_task_keep_graph())


def after_backward(callback: Callable[[], None]) -> None:
    """Call it when the backward that is running ends."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


def inside_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def without_storage(kind: type[Tensor], like: Tensor, device: torch.device) -> Any:
    """A tensor that raises if a kernel asks for its memory, until `give_storage`."""
    tensor = Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def give_storage(wrapper: Tensor, value: Tensor) -> None:
    with _C._DisableTorchDispatch(), _C.DisableTorchFunction():
        torch._functionalize_unsafe_set(wrapper, value)


def is_composite(op: Any) -> bool:
    """Whether it is written in other ops. Only in inference mode does a subclass see such a one."""
    return bool(op.has_kernel_for_dispatch_key(_C.DispatchKey.CompositeImplicitAutograd))


def under_transform() -> bool:
    """Inside `torch.func` or forward-mode AD, which allow neither slots nor compiled code."""
    forward_ad: Any = torch.autograd.forward_ad
    return bool(_C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def function_modes() -> list[Any]:
    """The stack of `TorchFunctionMode`s, such as `with torch.device(...)`."""
    return list(torch.overrides._get_current_function_mode_stack())


def written_operands(op: Any) -> tuple[tuple[int, str], ...]:
    """The place and the name of each argument that an op overwrites."""
    formals = enumerate(op._schema.arguments)
    # Batch norm's schemas do not say that it updates its statistics.
    silent = ("running_mean", "running_var") if "batch_norm" in op.__name__ else ()
    return tuple(
        (place, x.name)
        for place, x in formals
        if (x.alias_info and x.alias_info.is_write) or x.name in silent
    )


def named_argument(op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """An op's argument by its name in the schema, or None if it has no such argument."""
    for place, formal in enumerate(op._schema.arguments):
        if formal.name == name:
            return args[place] if place < len(args) else kwargs.get(name, formal.default_value)
    return None


def hooks_on(module: nn.Module) -> list[Any]:
    """Those that run around its forward or its backward."""
    tables = vars(module)
    return [hook for name in HOOK_TABLES if tables[name] for hook in tables[name].values()]


def hooks_on_all_modules() -> list[Any]:
    return [hook for table in tables_of_all_modules() for hook in table.values()]


def tables_of_all_modules() -> list[dict[int, Any]]:
    return [getattr(nn.modules.module, f"_global{name}") for name in HOOK_TABLES]


def is_batched(tensor: Tensor) -> bool:
    """By `vmap`, as a gradient is under `is_grads_batched`."""
    kinds = _C._functorch.is_legacy_batchedtensor, _C._functorch.is_batchedtensor
    return any(is_one(tensor) for is_one in kinds)


def refuses_slots(error: RuntimeError) -> bool:
    """Whether this is what `torch.func` raises under `saved_tensors_hooks`."""
    return "support saved tensor hooks" in str(error)


def calling_module(frame: Any) -> nn.Module | None:
    """The module whose call this frame is, if it is one."""
    code = frame.f_code
    return frame.f_locals["self"] if code is nn.Module._call_impl.__code__ else None


def inside_region(forward: Callable[..., Any]) -> Callable[..., Any] | None:
    """The function that `torch.compiler.nested_compile_region` wraps, if it made `forward`."""
    return getattr(forward, "__marked_compile_region_fn__", None)


plain_functions = _C.DisableTorchFunctionSubclass  # inside, no subclass's `__torch_function__` runs
plain_kernels = _C._DisableTorchDispatch
no_autocast = _C._DisableAutocast
