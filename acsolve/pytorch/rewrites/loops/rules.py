"""The table of per-op rules: which dimensions of an op's operands and result correspond.

A rule labels dimensions as einsum does. Dimensions with the same label can be cut into chunks
together; one labelled None cannot be cut. To support another op, add a rule or add its name to one.

Ops with PyTorch's `pointwise` tag need none. This rule lets an op be cut along all but its `dim`:

    @rule("cumprod")
    def _cumulative(node: Node) -> Axes:
        labels = _all_but(node, arguments(node)["dim"])
        return Axes([(operand, labels) for operand in tensor_inputs(node)], labels)

If the kernel ignores an argument's strides, as many backward kernels do, list that in
`assumed_orders`. Then add a loss that uses the op to `tests/pytorch/rewrites/losses.py`: the tests
compare it with eager, and its measured peak with the plan's.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from acsolve.pytorch.fx.nodes import (
    ATTENTIONS,
    CPU_ATTENTION,
    PRODUCTS,
    TRANSPOSES,
    arguments,
    is_attention,
    is_tensor,
    is_tuple,
    is_zero,
    memory_order,
    op_name,
    same,
    shape,
    tensor_inputs,
    value,
)
from acsolve.pytorch.rewrites.loops.rows import Combine

Labels = Sequence[Hashable]


@dataclass(frozen=True)
class Axes:
    operands: Sequence[tuple[Node, Labels]]
    result: Labels
    combine: Combine | None = None  # merges the chunks of a label that the result lacks
    # For an op whose results differ, the labels of each. One that lacks a label adds up over it.
    parts: Sequence[Labels] = ()


Rule = Callable[[Node], Axes | None]
RULES: dict[str, Rule] = {}

# These take the shape of their result, which a chunk changes, as the argument `size`.
SIZED = ("expand", "full", "zeros", "ones", "empty")
# These take `reduction`, and have a rule only when it is "none".
POINTWISE_LOSSES = (
    "mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
)  # fmt: skip
_POOLS = (
    "max_pool2d_with_indices", "max_pool3d_with_indices", "avg_pool2d", "avg_pool3d",
    "_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "reflection_pad2d", "replication_pad2d",
)  # fmt: skip
_COMBINES: dict[str, Combine] = {
    "sum": "sum", "amax": "max", "max": "max", "any": "max", "amin": "min", "min": "min",
    "all": "min",
}  # fmt: skip


def axes_of(node: Node) -> Axes | None:
    """The op's labels, or None if it has no rule."""
    found = pointwise if is_pointwise(node) else RULES.get(op_name(node))
    return found(node) if found else None


def is_pointwise(node: Node) -> bool:
    tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return tagged or RULES.get(op_name(node)) is pointwise


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def reduced_dims(node: Node) -> list[int]:
    rank, dims = len(shape(tensor_inputs(node)[0])), arguments(node).get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(dim % rank for dim in dims)


def _broadcast(operand: Node, node: Node, labels: Labels) -> tuple[Node, Labels]:
    sizes = shape(operand)
    aligned = zip(sizes, labels[len(shape(node)) - len(sizes) :], strict=True)
    return operand, [None if same(size, 1) else label for size, label in aligned]


def _all_but(node: Node, *dims: int) -> Labels:
    rank = len(shape(node))
    return [None if dim in dims or dim - rank in dims else dim for dim in range(rank)]


@rule(*SIZED, "_to_copy", "convert_element_type", "clone", "copy", "detach", "alias", "fma")
@rule("masked_fill", "where", "fill", "floor_divide", "rsub", "log_sigmoid_forward")
@rule("log_sigmoid_backward", "softplus_backward", "leaky_relu_backward", "elu_backward")
@rule("hardtanh_backward", "hardswish", "hardswish_backward", "mish_backward")
def pointwise(node: Node) -> Axes:
    labels = _all_but(node)
    return Axes([_broadcast(operand, node, labels) for operand in tensor_inputs(node)], labels)


@rule(*POINTWISE_LOSSES, *(f"{name}_backward" for name in POINTWISE_LOSSES))
def _pointwise_loss(node: Node) -> Axes | None:
    return None if arguments(node)["reduction"] else pointwise(node)


@rule("getitem")
def _item(node: Node) -> Axes | None:
    (source,) = node.all_input_nodes
    if is_tensor(node) and (whole := axes_of(source)) and whole.parts:
        index = node.args[1]
        assert isinstance(index, int)
        known = index < len(whole.parts)
        return Axes([(source, whole.result)], whole.parts[index], "terms") if known else None
    alike = is_tensor(node) and len(shape(node)) == len(shape(source))
    return Axes([(source, _all_but(node))], _all_but(node)) if alike else None


@rule(*TRANSPOSES)
def _permutation(node: Node) -> Axes:
    source, *dims = arguments(node).values()
    rank = len(shape(node))
    if op_name(node) == "permute":
        return Axes([(source, range(rank))], [dim % rank for dim in dims[0]])
    order, (first, second) = list(range(rank)), dims or (0, -1)
    order[first], order[second] = order[second], order[first]
    return Axes([(source, range(rank))], order)


@rule(*PRODUCTS)
def _product(node: Node) -> Axes:
    *bias, left, right = (operand for operand in node.args if isinstance(operand, Node))
    batch = "b" * (len(shape(node)) - 2)
    operands = [(left, batch + "mk"), (right, batch + "kn")]
    added = [_broadcast(operand, node, batch + "mn") for operand in bias]
    return Axes([*operands, *added], batch + "mn", None if bias else "product")


@rule(*_COMBINES, "mean", "prod", "logsumexp", "argmax", "argmin", "linalg_vector_norm")
@rule("var", "std", "var_mean", "count_nonzero")
def _reduction(node: Node) -> Axes:
    source, dims = tensor_inputs(node)[0], reduced_dims(node)
    labels = range(len(shape(source)))
    kept = len(shape(node)) == len(labels)
    result = [None if dim in dims else dim for dim in labels if kept or dim not in dims]
    return Axes(
        [(source, labels)], result, _COMBINES.get(op_name(node)) if is_tensor(node) else None
    )


@rule("_softmax", "_safe_softmax", "_log_softmax", "cumsum", "logcumsumexp", "topk", "sort")
@rule("_softmax_backward_data", "_log_softmax_backward_data", "glu", "glu_backward")
@rule("slice", "slice_backward", "slice_scatter", "cat")
def _along_one_dim(node: Node) -> Axes:
    labels = _all_but(node, arguments(node)["dim"])
    # `cat` also takes empty vectors, whatever the rank of the others.
    alike = (operand for operand in tensor_inputs(node) if len(shape(operand)) == len(labels))
    return Axes([(operand, labels) for operand in alike], labels)


@rule("native_layer_norm", "_fused_rms_norm")
def _layer_norm(node: Node) -> Axes:
    source, normalized, *_ = arguments(node).values()
    labels = _all_but(node, *range(-len(normalized), 0))
    return Axes([(source, labels)], labels)


@rule("native_layer_norm_backward", "_fused_rms_norm_backward")
def _layer_norm_backward(node: Node) -> Axes | None:
    named = arguments(node)
    if not named["output_mask"][0]:
        return None
    gradient, source, normalized, *_ = named.values()
    labels, summed = _all_but(node, *range(-len(normalized), 0)), [None] * len(normalized)
    statistics = (named[name] for name in ("mean", "rstd") if name in named)
    operands = [(operand, labels) for operand in (gradient, source, *statistics)]
    return Axes(operands, labels, parts=(labels, summed, summed))


@rule("_native_batch_norm_legit", "_native_batch_norm_legit_functional", "native_batch_norm")
@rule("_batch_norm_with_update_functional", "cudnn_batch_norm")
def _batch_norm(node: Node) -> Axes | None:
    """In training it couples all its rows."""
    training = arguments(node).get("training", True)
    return Axes([], [None] * len(shape(node))) if training else None


@rule("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(node: Node) -> Axes:
    return Axes(
        [(arguments(node)["input"], _examples(node))], _examples(node), parts=[_examples(node)]
    )


@rule("native_batch_norm_backward")
def _batch_norm_backward(node: Node) -> Axes:
    named, labels = arguments(node), _examples(node)
    operands = [] if named["train"] else [(named[name], labels) for name in ("grad_out", "input")]
    return Axes(
        operands, labels if operands else [None] * len(labels), parts=(labels, [None], [None])
    )


def _examples(node: Node) -> Labels:
    return _all_but(node, *range(1, len(shape(node))))


@rule("convolution")
def _convolution(node: Node) -> Axes:
    return Axes([(arguments(node)["input"], _examples(node))], _examples(node))


@rule("convolution_backward")
def _convolution_backward(node: Node) -> Axes:
    gradient, source, *_ = arguments(node).values()
    labels = _examples(node)
    parts = (labels, [None] * len(labels), [None])
    return Axes([(gradient, labels), (source, labels)], labels, parts=parts)


@rule(*_POOLS, *(f"{name}_backward" for name in _POOLS))
def _pool(node: Node) -> Axes:
    return Axes([(operand, _examples(node)) for operand in tensor_inputs(node)], _examples(node))


@rule("tril", "triu")
def _triangle(node: Node) -> Axes:
    return Axes([(tensor_inputs(node)[0], _all_but(node, -2, -1))], _all_but(node, -2, -1))


@rule("embedding")
def _embedding(node: Node) -> Axes:
    labels = _all_but(node, -1)
    return Axes([(arguments(node)["indices"], labels[:-1])], labels)


@rule("embedding_dense_backward")
def _embedding_backward(node: Node) -> Axes | None:
    gradient, indices, _, _, by_frequency = arguments(node).values()
    labels = _all_but(gradient, -1)
    axes = Axes([(gradient, labels), (indices, labels[:-1])], [None, None], "terms")
    return None if by_frequency else axes


@rule(*ATTENTIONS, *(f"{name}_backward" for name in ATTENTIONS))
def _attention(node: Node) -> Axes | None:
    """By batch, by heads unless they share keys, and by queries unless the kernel counts those."""
    named = arguments(node)
    query, key, values, mask = named["query"], named["key"], named["value"], mask_of(node)
    if len(shape(query)) != 4 or named.get("return_debug_mask"):
        return None
    batch, head = (
        label if all(same(shape(query)[dim], shape(x)[dim]) for x in (key, values)) else None
        for dim, label in enumerate(("batch", "head"))
    )
    # The CUDA kernels pad the log-sum-exp of the queries.
    movable = op_name(node).startswith(CPU_ATTENTION) and not named["is_causal"]
    queries, keys = (batch, head, "query" if movable else None, None), (batch, head, None, None)
    operands: list[tuple[Node, Labels]] = [(query, queries), (key, keys), (values, keys)]
    operands += [_broadcast(mask, node, queries)] if mask else []
    if "logsumexp" not in named:
        return Axes(operands, queries, parts=(queries, queries))
    gradient = next(iter(named.values()))
    operands += [(operand, queries) for operand in (gradient, named["out"], named["logsumexp"])]
    return Axes(operands, queries, parts=(queries, keys, keys))


def assumed_orders(node: Node) -> dict[str, Sequence[int]]:
    """The arguments that a kernel takes to be dense, with their dimensions from slowest to fastest.

    A backward kernel trusts that forward made them, and ignores their strides. A slice of one must
    be copied first.
    """
    name = op_name(node)
    if name in ("native_layer_norm_backward", "_fused_rms_norm_backward"):
        named = arguments(node)
        return {key: range(len(shape(named[key]))) for key in ("mean", "rstd") if key in named}
    if not (is_attention(node) and name.endswith("_backward") and value(node).is_cuda):
        return {}
    orders: dict[str, Sequence[int]] = {
        "logsumexp": range(len(shape(arguments(node)["logsumexp"])))
    }
    if "efficient" in name:
        orders["out"] = (0, 2, 1, 3)
    elif "cudnn" in name:  # its plans are cached by the strides of the query, but not of the result
        orders["out"] = memory_order(value(arguments(node)["query"]))
    return orders


def mask_of(attention: Node) -> Node | None:
    """What an attention kernel adds to its scores."""
    named = arguments(attention)
    mask: Node | None = named.get("attn_mask", named.get("attn_bias"))
    return mask


@rule("flip")
def _flip(node: Node) -> Axes:
    labels = _all_but(node, *arguments(node)["dims"])
    return Axes([(tensor_inputs(node)[0], labels)], labels)


@rule("constant_pad_nd")
def _pad(node: Node) -> Axes:
    padded = [-1 - index // 2 for index, amount in enumerate(arguments(node)["pad"]) if amount]
    return Axes([(tensor_inputs(node)[0], _all_but(node, *padded))], _all_but(node, *padded))


def _matching(node: Node, dim: int) -> Labels:
    """Labels for the dimensions but `dim` in which all of an op's tensors agree."""
    sizes = zip(*map(shape, tensor_inputs(node)), strict=True)
    differing = [
        d for d, (first, *rest) in enumerate(sizes) if not all(same(first, s) for s in rest)
    ]
    return _all_but(node, dim, *differing)


@rule("gather")
def _gather(node: Node) -> Axes:
    source, dim, index, *_ = arguments(node).values()
    labels = _matching(node, dim)
    picked = list(labels)
    picked[dim] = "index"
    return Axes([(source, labels), (index, picked)], picked)


@rule("scatter", "scatter_add", "scatter_reduce")
def _scatter(node: Node) -> Axes:
    labels = _matching(node, arguments(node)["dim"])
    return Axes([(operand, labels) for operand in tensor_inputs(node)], labels)


@rule("index_select", "index_add")
def _pick(node: Node) -> Axes:
    named = arguments(node)
    labels = _all_but(node, named["dim"])
    return Axes([(named[name], labels) for name in ("self", "source") if name in named], labels)


@rule("index", "index_put", "_unsafe_index_put")
def _index(node: Node) -> Axes | None:
    source, indices, *rest = arguments(node).values()
    *skipped, index = indices
    if any(given and given.meta["val"].dtype == torch.bool for given in indices):
        return None
    if any(skipped) or len(shape(index)) != 1:
        return _by_index(node, source, indices, *rest) if all(indices) else None
    labels = _all_but(node, len(skipped))
    return Axes([(source, labels), *(_broadcast(v, node, labels) for v in rest[:1])], labels)


@rule("_unsafe_masked_index_put_accumulate")
def _masked_table_gradient(node: Node) -> Axes | None:
    """Inductor's form of an embedding's gradient."""
    table, mask, indices, values = arguments(node).values()
    axes = _by_index(node, table, indices, values, True) if all(indices) else None
    if axes is None or len(shape(mask)) != len(shape(values)):
        return None
    masked = _broadcast(mask, values, dict(axes.operands)[values])
    return Axes([*axes.operands, masked], axes.result, axes.combine)


def _by_index(node: Node, table: Node, indices: Sequence[Node], *rest: Any) -> Axes | None:
    """A look-up in a table, or the table's gradient. The rows are those of the indices."""
    rank = max(len(shape(index)) for index in indices)
    entry = [None] * (len(shape(table)) - len(indices))

    def aligned(operand: Node, labels: Labels) -> tuple[Node, Labels]:
        pairs = zip(shape(operand), labels[len(labels) - len(shape(operand)) :], strict=True)
        return operand, [None if same(size, 1) else label for size, label in pairs]

    operands = [aligned(index, range(rank)) for index in indices]
    if not rest:
        return Axes(operands, [*range(rank), *entry])
    values, accumulates = rest
    if (
        not (accumulates and is_zero(table))
        or len(indices) > 1
        or len(shape(values)) != rank + len(entry)
    ):
        return None
    if not all(map(same, shape(values), shape(indices[0]))):
        return None
    operands.append((values, [*range(rank), *entry]))
    return Axes(operands, [None] * len(shape(node)), "terms")


@rule("nll_loss_forward", "nll_loss2d_forward", "nll_loss_backward", "nll_loss2d_backward")
def _negative_log_likelihood(node: Node) -> Axes | None:
    named = arguments(node)
    if named["reduction"] or (is_tuple(node) and len(node.users) > 1):  # the second is a total
        return None
    scores = _all_but(named["self"], 1)
    rows = [label for label in scores if label is not None]
    operands = [(named["self"], scores), (named["target"], rows)]
    if "grad_output" in named:
        return Axes([*operands, (named["grad_output"], rows)], scores)
    return Axes(operands, rows)
