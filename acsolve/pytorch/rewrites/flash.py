"""Give attention that has lost its mask to the flash kernel, as PyTorch would have done.

On most cards a mask makes PyTorch choose its memory-efficient kernel, which is much slower.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from acsolve.pytorch.fx.nodes import arguments, hint, op_name, same, value
from acsolve.pytorch.rewrites.editor import Editor, Unrecordable
from acsolve.pytorch.rewrites.loops.boundary import ordered_like

aten = torch.ops.aten

_EFFICIENT = "_scaled_dot_product_efficient_attention"
_OPERANDS = ("query", "key", "value")
# The kernel takes these widths with no padding, and has a backward for them on every card.
WIDTHS = range(8, 129, 8)


def use_flash_attention(editor: Editor) -> None:
    for node in list(filter(_suits_flash, editor.graph.nodes)):
        scale = arguments(node)["scale"]
        exchange(editor, node, partial(_forward, scale), partial(_backward, scale))


def _suits_flash(node: Node) -> bool:
    if op_name(node) != _EFFICIENT or not torch.cuda.is_available():
        return False
    named = arguments(node)
    query, key, values = (value(named[name]) for name in _OPERANDS)
    if named["attn_bias"] or named["dropout_p"] or not named["is_causal"]:
        return False
    # With more keys than queries, the two kernels put the diagonal in different places.
    if not same(query.shape[-2], key.shape[-2]) or hint(query.shape[-1]) not in WIDTHS:
        return False
    call = torch.backends.cuda.SDPAParams(query, key, values, None, 0.0, True, False)
    return torch.backends.cuda.can_use_flash_attention(call)


def _forward(scale: float | None, *operands: Tensor) -> list[Tensor]:
    out, sums, _, _, _, _, seed, offset, _ = aten._scaled_dot_product_flash_attention(
        *operands, 0.0, True, scale=scale
    )
    return [*operands, out, sums, seed, offset]


def _backward(scale: float | None, gradient: Tensor, *saved: Tensor) -> Any:
    *tensors, seed, offset = saved
    length = gradient.shape[-2]
    return aten._scaled_dot_product_flash_attention_backward(
        gradient, *tensors, None, None, length, length, 0.0, True, seed, offset, scale=scale
    )


def exchange(
    editor: Editor, attention: Node, forward: Callable[..., Any], backward: Callable[..., Any]
) -> None:
    """Replace a fused attention kernel and its backward.

    `forward` takes the queries, keys and values. It gives them, its result, and whatever else
    `backward` takes after the result's gradient.
    """

    def replace_parts(old: Node, new: Sequence[Node]) -> None:
        for part in list(old.users):
            # The views that follow rely on the old kernel's order in memory.
            ordered = partial(ordered_like, like=value(part))
            editor.replace(part, editor.record(old, ordered, new[part.args[1]]))  # type: ignore[index]
            editor.prune([part])

    saved = editor.record(attention, forward, *(arguments(attention)[name] for name in _OPERANDS))
    for reader in {reader for part in attention.users if part.args[1] for reader in part.users}:
        if op_name(reader) != f"{op_name(attention)}_backward":
            raise Unrecordable(f"{reader.name} reads what an attention kernel saves")
        replace_parts(reader, editor.record(reader, backward, reader.args[0], *saved))
    replace_parts(attention, saved[3:4])
