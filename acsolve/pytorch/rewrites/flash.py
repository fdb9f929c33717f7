"""Give attention that has lost its mask to the flash kernel, as PyTorch would have done.

On most cards a mask makes PyTorch choose its memory-efficient kernel, which is much slower.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from acsolve.pytorch.rewrites.chunking.editor import Editor, Unrecordable
from acsolve.pytorch.rewrites.chunking.nodes import arguments, hint, op_name, same, value

aten = torch.ops.aten

_EFFICIENT = "_scaled_dot_product_efficient_attention"
_OPERANDS = ("query", "key", "value")
# The kernel takes these widths with no padding, and has a backward for them on every card.
_WIDTHS = range(8, 129, 8)


def with_flash_attention(graph: Graph) -> Graph:
    """A copy of the graph with flash attention wherever that can run, or else the graph."""
    if not any(map(_suits_flash, graph.nodes)):
        return graph
    editor = Editor(graph)
    try:
        for node in list(filter(_suits_flash, editor.graph.nodes)):
            _exchange(editor, node)
    except Unrecordable:
        return graph
    return editor.graph


def _suits_flash(node: Node) -> bool:
    if op_name(node) != _EFFICIENT or not torch.cuda.is_available():
        return False
    named = arguments(node)
    query, key, values = (value(named[name]) for name in _OPERANDS)
    if named["attn_bias"] or named["dropout_p"] or not named["is_causal"]:
        return False
    # With more keys than queries, the two kernels put the diagonal in different places.
    if not same(query.shape[-2], key.shape[-2]) or hint(query.shape[-1]) not in _WIDTHS:
        return False
    call = torch.backends.cuda.SDPAParams(query, key, values, None, 0.0, True, False)
    return torch.backends.cuda.can_use_flash_attention(call)


def _exchange(editor: Editor, attention: Node) -> None:
    named, parts = arguments(attention), _parts(attention)
    operands, scale = [named[name] for name in _OPERANDS], named["scale"]

    def forward(*operands: Tensor) -> list[Any]:
        out, sums, _, _, _, _, seed, offset, _ = aten._scaled_dot_product_flash_attention(
            *operands, 0.0, True, scale=scale
        )
        return [_heads_inside(out), out, sums, seed, offset]

    def backward(gradient: Tensor, *saved: Tensor) -> list[Tensor]:
        *tensors, seed, offset = saved
        length = gradient.shape[-2]
        found = aten._scaled_dot_product_flash_attention_backward(
            gradient, *tensors, None, None, length, length, 0.0, True, seed, offset, scale=scale
        )
        return list(map(_heads_inside, found))

    result, *saved = editor.record(attention, forward, *operands)
    readers = {reader for place in parts.keys() - {0} for reader in parts[place].users}
    for reader in readers:
        if op_name(reader) != f"{_EFFICIENT}_backward":
            raise Unrecordable(f"{reader.name} reads what the efficient kernel saves")
        gradients = editor.record(reader, backward, reader.args[0], *operands, *saved)
        for place, part in _parts(reader).items():
            editor.replace(part, gradients[place])
            editor.prune([part])
    for part in _parts(attention).values():
        editor.replace(part, result)
        editor.prune([part])


def _parts(node: Node) -> dict[Any, Node]:
    return {part.args[1]: part for part in node.users}


def _heads_inside(tensor: Tensor) -> Tensor:
    """In the efficient kernel's order in memory, on which the views that follow rely."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)
