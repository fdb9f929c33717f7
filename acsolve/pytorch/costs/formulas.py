"""Scratch memory by formula, for the kernels that cannot be run or cannot be scaled up.

Each is meant as an upper bound. The CUDA tests compare them with PyTorch's own kernels.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from acsolve.core.errors import InputError
from acsolve.lowering.facts import rounded
from acsolve.pytorch import compat
from acsolve.pytorch.costs.kernel import Kernel
from acsolve.pytorch.fx.values import Layout

_FLOAT = 4  # bytes; sums of 16-bit floats are kept in float32 too
_ATTENTION_TILE = 128  # rows, to which a sequence is padded
_CHANNELS = 16  # to which a convolution's are padded
_LONG_COLUMN = 256  # elements; one block of threads sums a shorter one alone
_UNSORTED_INDICES = 3072  # up to this many, an embedding's backward works without sorting them
_BYTES_TO_SORT_AN_INDEX = 128
_THREADS = 132 * 2048  # that an H100 runs at once, for when there is no card to ask

# These run none of the user's kernels.
_FREE_NAMESPACES = ("prims", "inductor", "acsolve", "_dtensor", "symm_mem", "profiler", "streams")
_REDUCTIONS = {"sum", "mean", "amax", "amin", "prod", "any", "all", "linalg_vector_norm"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
# These write their results directly, whatever the strides of their inputs.
_DIRECT = {
    *("_to_copy", "copy", "cat", "stack", "constant_pad_nd", "slice_backward", "select_backward"),
    *("slice_scatter", "select_scatter", "gather", "embedding", "index", "index_select", "arange"),
    *("empty", "empty_like", "empty_strided", "full", "full_like", "ones", "ones_like", "zeros"),
    *("zeros_like", "new_ones", "new_zeros", "new_full", "new_empty", "new_empty_strided", "fill"),
    *("scalar_tensor", "lift_fresh_copy", "rand", "randn", "rand_like", "randn_like", "randint"),
    *("gelu_backward", "silu_backward", "threshold_backward", "tril", "triu", "repeat"),
}
_DIRECT_ON_CUDA = ("bitsandbytes::dequantize_4bit", "bitsandbytes::dequantize_blockwise")
# These do so once their inputs are contiguous.
_DIRECT_IF_CONTIGUOUS = {
    *("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"),
    *("native_layer_norm", "native_layer_norm_backward", "_fused_rms_norm", "native_group_norm"),
    *("_fused_rms_norm_backward", "native_group_norm_backward", "cudnn_batch_norm"),
    *("cudnn_batch_norm_backward", "_native_batch_norm_legit_functional", "native_dropout"),
    *("native_batch_norm_backward", "native_dropout_backward", "nll_loss_forward"),
    *("nll_loss2d_forward", "nll_loss2d_backward"),
    *("nll_loss_backward", "max_pool2d_with_indices", "max_pool2d_with_indices_backward"),
}
_PARTIAL_SUMS = 1 / 64  # of a tensor's bytes: enough for the statistics of its rows or channels

_declared: dict[Any, Callable[..., int]] = {}


def declare_scratch(op: Any, formula: Callable[..., int]) -> None:
    """Say how much scratch memory a custom op takes, since acsolve never runs one by itself.

    `formula` gets the op's arguments, with tensors on the meta device, and returns bytes:

        acsolve.declare_scratch(torch.ops.mine.attention, lambda q, k, v: 2 * q.nbytes)
    """
    packet = getattr(op, "overloadpacket", op)
    if not (hasattr(packet, "overloads") and callable(formula)):
        raise InputError(f"expected an op of torch.ops and a function, not {op!r} and {formula!r}")
    _declared[packet] = formula


def is_declared(kernel: Kernel) -> bool:
    return getattr(kernel.target, "overloadpacket", None) in _declared


def scratch(kernel: Kernel) -> int:
    """An op that is not known here is taken to copy each tensor that it reads or writes."""
    target, name = kernel.target, kernel.name.removesuffix("_")
    if not isinstance(target, compat.OpOverload) or not kernel.outputs:
        return 0
    if formula := _declared.get(target.overloadpacket):
        args, kwargs = kernel.arguments(lambda x: x._replace(device="meta").empty())
        return int(formula(*args, **kwargs))
    if target.namespace != "aten":
        free = target.namespace in _FREE_NAMESPACES or "c10d" in target.namespace
        free |= kernel.device.type == "cuda" and target.name() in _DIRECT_ON_CUDA
        return 0 if free else _bytes(kernel.inputs + kernel.outputs)
    if (known := uneven(kernel)) is not None:
        return known
    if torch.Tag.pointwise in target.tags or name in _DIRECT:
        return 0
    if name in _PRODUCTS:
        return _bytes([x for x in kernel.inputs if len(x.shape) > 1 and not _is_matrix(x)])
    if name in _DIRECT_IF_CONTIGUOUS:
        copied = [x for x in kernel.inputs if not _is_contiguous(x)]
        if name == "_softmax_backward_data":  # CUDA's first multiplies the gradient by the result
            copied.append(kernel.inputs[0])
        return _bytes(copied) + int(_PARTIAL_SUMS * _bytes(kernel.inputs))
    if "_scaled_dot_product_" in name:
        return _attention(kernel)
    return _convolution(kernel) if "convolution" in name else _bytes(kernel.inputs + kernel.outputs)


def uneven(kernel: Kernel) -> int | None:
    """For the CUDA kernels that change their algorithm with size, so that scaling misleads."""
    if kernel.device.type != "cuda":
        return None
    if kernel.name == "embedding_dense_backward":
        return _embedding_backward(kernel)
    if kernel.name not in _REDUCTIONS or not kernel.inputs[0].dtype.is_floating_point:
        return None
    given, dims = kernel.inputs[0], next((x for x in kernel.args if type(x) is tuple), ())
    reduced = {dim % len(given.shape) for dim in dims if given.shape}
    moving = [(step, dim) for dim, step in enumerate(given.stride) if given.shape[dim] > 1]
    partial = int(_PARTIAL_SUMS * _bytes([given]))
    if math.prod(given.shape[dim] for dim in reduced) < _LONG_COLUMN or min(moving)[1] in reduced:
        return partial
    return max(partial, _column_sums(given))


def _embedding_backward(kernel: Kernel) -> int:
    """It sorts the indices, and keeps a sum for each distinct one and for every ten more."""
    (gradient, indices), by_frequency = kernel.inputs, kernel.args[-1]
    count, rows = math.prod(indices.shape), kernel.outputs[0].shape[0]
    copied = _bytes([x for x in kernel.inputs if not _is_contiguous(x)])
    if count <= _UNSORTED_INDICES and not by_frequency:
        return copied
    sums = (min(count, rows) + count // 10 + 1) * gradient.shape[-1]
    return copied + sums * max(_FLOAT, gradient.dtype.itemsize) + _BYTES_TO_SORT_AN_INDEX * count


def _convolution(kernel: Kernel) -> int:
    """Each tensor may be copied to another layout, and backward sums the bias's gradient."""
    layouts = [x for x in kernel.inputs + kernel.outputs if len(x.shape) > 2]
    padded = [
        x._replace(shape=(x.shape[0], rounded(x.shape[1], _CHANNELS), *x.shape[2:]))
        for x in layouts
    ]
    sums = kernel.device.type == "cuda" and kernel.name.endswith("_backward")
    return _bytes(padded) + (_column_sums(kernel.inputs[0]) if sums else 0)


def _column_sums(given: Layout) -> int:
    """Blocks of threads share a long column, and each thread stores vectors of partial sums."""
    threads = _THREADS
    if given.device.type == "cuda" and torch.cuda.is_available():
        card = torch.cuda.get_device_properties(given.device)
        threads = card.multi_processor_count * card.max_threads_per_multi_processor
    elements, size = math.prod(given.shape), max(_FLOAT, given.dtype.itemsize)
    # Blocks are added until the card is full, and then only to keep each thread's work bounded.
    return int(1.1 * size * max(min(2 * elements, 128 * threads), elements / 8))


def _attention(kernel: Kernel) -> int:
    """Backward sums the query's gradient in float32, copies two more, and expands grouped heads."""
    backward = kernel.name.endswith("_backward")
    query, key = kernel.inputs[backward:][:2]
    *outer, length, width = query.shape
    longest = rounded(max(length, key.shape[-2]), _ATTENTION_TILE)
    elements = math.prod(outer) * longest * width
    copies = 2 if query.shape[:-2] == key.shape[:-2] else 4
    return int(elements * (_FLOAT + backward * copies * query.dtype.itemsize))


def _is_contiguous(layout: Layout) -> bool:
    return layout._replace(device="meta").empty().is_contiguous()


def _is_matrix(layout: Layout) -> bool:
    """Whether a library can read it as it is."""
    return 1 in layout.stride[-2:] and 0 not in layout.stride[-2:]


def _bytes(layouts: list[Layout]) -> int:
    return sum(math.prod(layout.shape) * layout.dtype.itemsize for layout in layouts)
