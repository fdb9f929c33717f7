"""PyTorch's private names, and its differences from version to version."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, lru_cache
from types import CodeType
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config
from torch import fx
from torch._decomp import meta_table
from torch._dispatch.python import no_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._dynamo.decorators import maybe_mark_dynamic
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.exc import BackendCompilerFailed, FailOnRecompileLimitHit, TorchDynamoException
from torch._dynamo.external_utils import wrap_inline
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import graph_break_reasons
from torch._functorch import partitioners
from torch._functorch._aot_autograd import descriptors
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext, detect_fake_mode
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._logging._internal import trace_structured
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch._subclasses import fake_impls, fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx._lazy_graph_module import _make_graph_module as make_graph_module
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental._backward_state import BackwardState
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    is_traceable_wrapper_subclass,
)
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

__all__ = [
    "BackendCompilerFailed",
    "BackwardState",
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OptimizedModule",
    "TorchDispatchMode",
    "TorchDynamoException",
    "aot_autograd",
    "boxed_nop",
    "cache_dir",
    "default_partition",
    "detect_fake_mode",
    "make_graph_module",
    "maybe_mark_dynamic",
    "run_and_save_rng_state",
    "run_with_rng_state",
    "trace_structured",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "unset_fake_temporarily",
]

_autograd: Any = torch.autograd

select_conv_backend: Callable[..., object] = torch._C._select_conv_backend

# Until autograd could hand them over in a list, it held a graph's tangents through its backward.
HOLDS_TANGENTS = not hasattr(torch.autograd.Function, "boxed_grads_call")

DYNAMO_ERRORS = (TorchDynamoException, FailOnRecompileLimitHit)

NEEDS_DATA = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)

# Dynamo enters PyTorch's own modules, such as nn.Sequential, through this function.
WRAPPER_CODE: CodeType = wrap_inline(print).__code__


def _cpu_attention(mode: FakeTensorMode, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    with mode:
        out, sums = meta_table[op](*args, **kwargs)
        return out, sums.to(torch.promote_types(out.dtype, sums.dtype))


# PyTorch 2.11's fake log-sum-exp is float32 even where the real one is float64. A loop would round
# it, and the probe of backward's scratch would fail.
if torch.__version__ < "2.12":
    _CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    fake_impls.register_op_impl(_CPU_ATTENTION)(_cpu_attention)


def mutates(target: object) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


def argument(node: fx.Node, name: str) -> Any:
    """An op's argument by its name in the schema, or None if it has no such argument."""
    if not isinstance(node.target, OpOverload):
        return None
    for place, formal in enumerate(node.target._schema.arguments):
        if formal.name == name:
            given = place < len(node.args) and not formal.kwarg_only
            return node.args[place] if given else node.kwargs.get(name, formal.default_value)
    return None


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that alias each other, fake or real."""
    owner = tensor.untyped_storage() if tensor.layout is torch.strided else tensor
    return int(owner._cdata)


def hint(size: Any) -> int | None:
    """The value that a symbolic size had when it was traced; None if it depends on data."""
    value = size.node.hint
    return None if value is None else int(value)


def regional_budget(node: fx.Node) -> float | None:
    read = getattr(torch.fx.traceback, "_get_memory_budget_annotation", None)
    budget = read(node) if read else None
    return node.meta.get("memory_budget") if budget is None else float(budget)


def saved_description(index: int, checked: bool) -> object:
    kind = descriptors.SavedForBackwardsAOTOutput
    if not checked:
        kind = getattr(descriptors, "SavedForBackwardsNoVcCheckAOTOutput", kind)
    return kind(index)


def mutated_input(output_description: Any) -> object | None:
    """The input, by its description, that PyTorch overwrites with this output after forward."""
    while isinstance(output_description, descriptors.SubclassGetAttrAOTOutput):
        output_description = output_description.base
    return getattr(output_description, "mutated_input", None)


def is_user_result(output_description: object) -> bool:
    kinds = (descriptors.PlainAOTOutput, descriptors.IntermediateBaseAOTOutput)
    return isinstance(output_description, kinds)


def is_dense(tensor: Any) -> bool:
    """Whether a clone has the same strides."""
    return tensor.layout is torch.strided and bool(is_non_overlapping_and_dense_or_false(tensor))


def outer_input(description: Any) -> Any:
    """The description of the tensor that a subclass's inner tensor belongs to."""
    while isinstance(description, descriptors.SubclassGetAttrAOTInput):
        description = description.base
    return description


def place_of(description: Any) -> int:
    """Where a described tensor is among the inputs or the outputs of Dynamo's graph, or -1."""
    if isinstance(description, descriptors.IntermediateBaseAOTOutput):
        return place_of(description.base_of)
    inner = (descriptors.SubclassGetAttrAOTInput, descriptors.SubclassGetAttrAOTOutput)
    if isinstance(description, inner):
        return place_of(description.base)
    plain = (descriptors.PlainAOTInput, descriptors.PlainAOTOutput)
    return description.idx if isinstance(description, plain) else -1


def is_plain_input(description: object) -> bool:
    """Whether an input of a joint graph is one of Dynamo's, as it is."""
    return isinstance(description, descriptors.PlainAOTInput)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a distributed tensor, or any other tensor itself."""
    part: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


def is_token(input_description: object) -> bool:
    return isinstance(input_description, descriptors.ForwardTokenAOTInput)


def symbol_bindings(graph: fx.Graph) -> dict[Any, fx.Node]:
    return dict(symbolic_shapes.find_symbol_binding_fx_nodes(graph))


def default_saved_nodes(joint: fx.GraphModule, forward_outputs: int) -> list[fx.Node]:
    """What PyTorch's min-cut saves at budget 1. It may change the graph's tags."""
    partitioners.cleanup_recompute_tags(joint, is_default_partition=False)
    partitioners.force_save_collectives(joint)
    sides = partitioners.classify_nodes(joint, [], forward_outputs)
    if not sides.required_bw_nodes:
        return []
    node: Any
    for node in reversed(joint.graph.nodes):
        onward = (user.dist_from_bw + 1 for user in node.users)
        forward = node.op == "output" or sides.is_required_fw(node)
        node.dist_from_bw = min(onward, default=10**9) if forward else 0
    return partitioners.choose_saved_values_set(joint.graph, sides, 1)


def always_partitioning(compile_backward_now: bool) -> AbstractContextManager[None]:
    """A hit in AOTAutograd's cache would skip the partitioner. Plans and kernels have their own."""
    patch: AbstractContextManager[None] = torch._functorch.config.patch(
        enable_autograd_cache=False,
        enable_remote_autograd_cache=False,
        force_non_lazy_backward_lowering=compile_backward_now,
    )
    return patch


def keeping_unused_draws() -> AbstractContextManager[None]:
    """Dead code elimination would drop them, and every later draw would differ from eager's."""
    patch: AbstractContextManager[None] = torch._inductor.config.patch(fallback_random=True)
    return patch


def keep_saved_tensors_intact() -> None:
    """Stop backward from overwriting saved tensors, which would rule out `retain_graph`."""
    context = TracingContext.try_get()
    donated = getattr(context and context.fw_metadata, "bw_donated_idxs", None)
    if donated:
        donated.clear()


@contextmanager
def quiet_fake_mode(**options: Any) -> Iterator[None]:
    """A fake mode of its own, which does not log the ops that it rejects."""
    disabled, fake_tensor.log.disabled = fake_tensor.log.disabled, True
    try:
        with unset_fake_temporarily(), FakeTensorMode(allow_fallback_kernels=False, **options):
            yield
    finally:
        fake_tensor.log.disabled = disabled


@contextmanager
def plain_dispatch() -> Iterator[None]:
    """Run real kernels on this thread, whatever is being traced, counted or cast on it."""
    with (
        unset_fake_temporarily(),
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch._C._DisableFuncTorch(),
        no_python_dispatcher(),
    ):
        yield


def is_profiling() -> bool:
    return bool(_autograd._profiler_enabled())


def is_tracing() -> bool:
    return TracingContext.try_get() is not None


def traced_frame(module: fx.GraphModule) -> tuple[CodeType, bool]:
    """The code that Dynamo is compiling, and whether `module` reaches its end."""
    reason = getattr(module, "compile_subgraph_reason", None)
    return InstructionTranslator.current_tx().f_code, bool(reason and not reason.graph_break)


def breaks_at_mask(module: fx.GraphModule) -> bool:
    """Whether Dynamo ended this graph because a mask decides the next result's size."""
    reason = getattr(getattr(module, "compile_subgraph_reason", None), "reason", "")
    return "Dynamic shape operator" in reason and "aten.nonzero" in reason


def tracing_masks() -> AbstractContextManager[None]:
    """Have Dynamo go on through such ops, with a symbol for the size."""
    config: Any = torch._dynamo.config
    patched: AbstractContextManager[None] = config.patch(capture_dynamic_output_shape_ops=True)
    return patched


def has_pre_hooks(model: object) -> bool:
    return bool(getattr(model, "_forward_pre_hooks", None))


def tracing_steps(**others: Any) -> AbstractContextManager[None]:
    """Dynamo's settings while a step runs."""
    config: Any = torch._dynamo.config
    # Dynamo would otherwise turn numpy's draws into PyTorch's, which are other numbers.
    settings = {"use_numpy_random_stream": True, **others}
    if "isolate_recompiles" not in separate_recompiles():
        # Before PyTorch 2.13, all compilations of a function count towards one limit, of eight.
        settings["recompile_limit"] = max(
            config.recompile_limit, config.accumulated_recompile_limit
        )
    return config.patch(**settings)  # type: ignore[no-any-return]


def tracing_blocks() -> AbstractContextManager[None]:
    """Under DDP, Dynamo would cut graphs to overlap communication, as blocks do anyway."""
    return tracing_steps(optimize_ddp=False)


def depends_on_data(module: fx.GraphModule) -> bool:
    """Whether one of Dynamo's graphs reads a number or a size from a tensor's values."""
    return any(node.meta.get("unbacked_bindings") for node in module.graph.nodes)


@cache
def separate_recompiles() -> dict[str, Any]:
    """Keywords of `torch.compile` under which other steps do not use up this one's recompiles."""
    wanted = {"isolate_recompiles": True, "recompile_limit": 64}
    known = inspect.signature(torch.compile).parameters
    return {name: value for name, value in wanted.items() if name in known}


def declared_maxima(tensor: torch.Tensor) -> dict[int, int]:
    """By dimension, the `max` that the user gave to `mark_dynamic`."""
    ranges = getattr(tensor, "_dynamo_dynamic_range", ())
    return {limits.dim: limits.max for limits in ranges if limits.max is not None}


def inductor_settings(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    """`torch.compile`'s `mode` and `options`, checked, as changes to Inductor's config."""
    wrapper: Callable[..., Any] = torch._TorchCompileInductorWrapper
    return dict(wrapper(mode, options, None).config) if mode or options else {}


def caches_disabled() -> bool:
    return bool(torch.compiler.config.force_disable_caches)


def inside_ddp() -> bool:
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


def host_allocations(function: Callable[[], object]) -> list[int]:
    """The bytes that one call allocates and frees, in order. This profiler sees one thread only."""
    profiler: Any = torch._C._profiler
    shapes = stack = flops = modules = False
    state, extras = profiler.ProfilerState.CPU, profiler._ExperimentalConfig()
    config = profiler.ProfilerConfig(state, shapes, True, stack, flops, modules, extras)
    _autograd._enable_profiler_legacy(config)
    try:
        function()
    finally:
        threads = _autograd._disable_profiler_legacy()
    return [
        e.cpu_memory_usage() for events in threads for e in events if e.kind() == "memory_alloc"
    ]


@lru_cache(maxsize=4096)
def readable_name(source: str) -> str:
    """Dynamo's `L['self']._modules['head']._parameters['weight']` as `head.weight`."""
    source = re.sub(r"\[slice\(None, \w+, None\)\]", "", source)  # as in `self.layers[:n]`
    path = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", source)
    return re.sub(r"^[LG]\['(\w+)'\]", r"\1", path).removeprefix("self.").removeprefix("fn.")


def module_name(source: str) -> str:
    """A module's readable name, without the decorator or the import that Dynamo reached it by."""
    return re.sub(r"^(args\[0\]|__import_\w+)\.", "", readable_name(source))


def autograd_clock() -> int:
    return int(_autograd._get_sequence_nr())


def made_at(autograd_node: Any) -> int:
    """On `autograd_clock`."""
    return int(autograd_node._sequence_nr())


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that a view was taken of, or the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def plain_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that hold a subclass's data, such as a DTensor's shard, or else the tensor."""
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for x in inner if isinstance(x, torch.Tensor) for part in plain_tensors(x)]


def is_parameter(tensor: torch.Tensor) -> bool:
    """True for a parameter, or a view of one."""
    return isinstance(base_of(tensor), torch.nn.Parameter)


def graph_breaks() -> list[Any]:
    """Every graph break that Dynamo has met in this process, with its `reason` and `user_stack`."""
    return graph_break_reasons


def enclosing_checkpoint() -> object | None:
    """Inside `torch.utils.checkpoint`, an object that lives while its region may run again."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[1] if hooks and "checkpoint" in getattr(hooks[1], "__module__", "") else None


def input_source(node: fx.Node) -> str:
    """Where in the user's frame Dynamo found a graph's input."""
    name = getattr(getattr(node, "_dynamo_source", None), "name", node.name)
    return readable_name(name() if callable(name) else name)


def attribute_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    return [module._parameters, module._buffers, vars(module)]


def size_source(size: Any) -> tuple[str, int | None]:
    """Where in the user's frame a symbolic size comes from, such as `x.size()[0]`, and its axis."""
    source = (size.node.shape_env.var_to_sources.get(size.node.expr) or [size])[0]
    name = getattr(source, "name", str(size))
    return readable_name(name() if callable(name) else name), getattr(source, "idx", None)


def symbols_in(size: Any) -> set[Any]:
    return set(size.node.expr.free_symbols)


def as_subclass(kind: type[torch.Tensor], data: torch.Tensor) -> torch.Tensor:
    """A tensor of that class on the same storage, whatever its constructor takes."""
    return torch.Tensor._make_subclass(kind, data, False)


def version_of(tensor: torch.Tensor) -> int:
    """Rises with each change in place."""
    return 0 if tensor.is_inference() else int(tensor._version)


def tensor_hooks(tensor: torch.Tensor) -> dict[Any, Any]:
    """The table that `register_hook` fills, which autograd reads at each call."""
    return {} if (hooks := tensor._backward_hooks) is None else hooks


def accumulation_hooks(weight: torch.Tensor) -> dict[Any, Any]:
    """The same for `register_post_accumulate_grad_hook`."""
    return {} if (hooks := weight._post_accumulate_grad_hooks) is None else hooks


def running_backward() -> int:
    """A number for this call of `backward` or `autograd.grad`; -1 outside any."""
    return int(torch._C._current_graph_task_id())


def changes_mode(node: fx.Node) -> bool:
    """Whether a node of Dynamo's graph turns autocast or gradients on or off."""
    autocast = torch.amp.autocast_mode
    switches = (autocast._enter_autocast, autocast._exit_autocast, torch._C._set_grad_enabled)
    return node.target in switches


def in_backward() -> bool:
    return running_backward() != -1


def forced_eager() -> bool:
    """Whether `torch.compiler.set_stance` has turned compilation off."""
    stance = torch._dynamo.eval_frame._stance
    return stance.stance == "force_eager" or stance.backend == "eager"
