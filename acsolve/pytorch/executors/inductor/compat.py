"""Inductor's private names."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch._inductor import memory
from torch._inductor.choices import InductorChoices
from torch._inductor.codegen.cpp import CppKernel
from torch._inductor.compile_fx import compile_fx as _compile_fx
from torch._inductor.compile_fx import compile_fx_inner as _compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass, CustomPartitionerFn
from torch._inductor.lowering import make_fallback
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

__all__ = [
    "CustomGraphPass",
    "CustomPartitionerFn",
    "InductorChoices",
    "V",
    "compile_fx",
    "compile_fx_inner",
    "detect_fake_mode",
]

compile_fx: Callable[..., Callable[..., Any]] = _compile_fx  # type: ignore[assignment]

_WRAPPED = {"model", "original_callable"}  # what Inductor's wrappers call the function inside

Function = TypeVar("Function", bound=Callable[..., Any])


def compile_fx_inner(graph: fx.GraphModule, examples: Any, **keywords: Any) -> Any:
    """Generate code for one graph. On a CPU, a sum of dynamic length takes the precise form.

    Inductor would choose by the traced length, and compile the step again once that passes 4,096.
    """
    chosen: Callable[..., bool] = CppKernel.need_use_acc_helper

    def is_precise(kernel: Any, reduction: str, dtype: torch.dtype, *others: Any) -> bool:
        if reduction == "sum" and dtype is torch.float32:
            lengths = kernel.call_ranges[kernel.reduction_depth :]
            if any(getattr(length, "free_symbols", None) for length in lengths):
                return True
        return chosen(kernel, reduction, dtype, *others)

    # Where the variable CI is set, Inductor refuses to call an op whole if it could be decomposed.
    # A plan holds such ops on purpose: `addmm_` adds to a total with no buffer for the product.
    with (
        mock.patch.object(CppKernel, "need_use_acc_helper", is_precise),
        mock.patch("torch._inductor.graph.make_fallback", partial(make_fallback, warn=False)),
    ):
        return _compile_fx_inner(graph, examples, **keywords)


def passing_through(function: Function) -> Function:
    """As a node's target, the function gets one of Inductor's own values, and must return it."""
    vars(function)["_inductor_lowering_function"] = True
    vars(function)["_inductor_lowering_output_metadata_is_input"] = 0  # needed from PyTorch 2.14
    return function


def names_in(code: Any) -> dict[str, Any]:
    """The globals of the Python module that a compiled graph runs."""
    function = inspect.unwrap(code.current_callable)
    # Inductor wraps the module's entry point, as to align its inputs.
    while inner := _WRAPPED & (closure := inspect.getclosurevars(function).nonlocals).keys():
        function = closure[inner.pop()]
    names: dict[str, Any] = function.__globals__
    return names


def without_patterns() -> Any:
    """A context in which Inductor rewrites no pattern of ops into another."""
    return torch._inductor.config.patch(pattern_matcher=False)


def configured(changes: dict[str, Any]) -> Any:
    """A context in which Inductor has these settings."""
    return torch._inductor.config.patch(changes)


def setting(name: str) -> Any:
    return getattr(torch._inductor.config, name)


class Lifetime(NamedTuple):
    """A buffer's, in steps of the scheduler. An input starts at -1."""

    size: int
    start: int
    end: int


def lifetimes(scheduler: Any) -> list[Lifetime]:
    """Of the buffers that a graph makes or frees, with its kernels in their present order."""
    nodes, outputs = scheduler.nodes, OrderedSet(V.graph.get_output_names())
    inputs = memory.get_freeable_input_buf(nodes, OrderedSet(V.graph.graph_inputs))
    memory.assign_memory_planning_info_for_scheduler_buffers(nodes, scheduler.name_to_buf)
    return [
        Lifetime(
            info.size_free,
            -1 if isinstance(info.buffer, memory.FreeableInputBuffer) else info.start_step,
            len(nodes) if info.end_step == -1 else info.end_step,
        )
        for info in memory.compute_memory_timeline(nodes, inputs, outputs)[0]
    ]
