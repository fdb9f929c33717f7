"""Tell attention that it is causal, in place of a mask of length x length that says so.

While it is traced, transformers cannot see that its mask is causal, and so always builds one.
"""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from acsolve.pytorch.fx.nodes import (
    CPU_ATTENTION,
    Size,
    arguments,
    is_attention,
    is_fixed,
    op_name,
    same,
    shape,
    value,
    with_arguments,
)
from acsolve.pytorch.rewrites.affine import Affine, affine, inequality
from acsolve.pytorch.rewrites.contract import Rewritten, Setting
from acsolve.pytorch.rewrites.editor import Editor
from acsolve.pytorch.rewrites.flash import use_flash_attention
from acsolve.pytorch.rewrites.loops.placement import RESHAPES
from acsolve.pytorch.rewrites.loops.rules import mask_of

_ALIGNMENT = 16  # in elements, of the rows of a mask on CUDA


def accepts(graph: Graph, setting: Setting) -> bool:
    return any(_key_terms(node) is not None for node in graph.nodes)


def apply(graph: Graph, setting: Setting) -> Rewritten:
    """Of a mask that also hides some keys from all queries, such as padding, that one row stays."""
    editor = Editor(graph)
    rows: dict[Node, Node | None] = {}
    for node in list(editor.graph.nodes):
        if (terms := _key_terms(node)) is not None and (mask := mask_of(node)):
            if mask not in rows:
                rows[mask] = _key_mask(editor, node, mask, terms) if terms else None
            name = "attn_mask" if "attn_mask" in arguments(node) else "attn_bias"
            _set_arguments(node, {name: rows[mask], "is_causal": True})
    editor.prune(rows)
    use_flash_attention(editor)
    return Rewritten(editor.graph)


def _set_arguments(node: Node, changes: dict[str, Any]) -> None:
    """Inductor passes by position whatever the schema does not make a keyword."""
    named = arguments(node)
    place = list(named).index("is_causal") + 1
    if len(node.args) < place:
        given = list(named)[:place]
        node.args = tuple(named[name] for name in given)
        node.kwargs = {name: item for name, item in node.kwargs.items() if name not in given}
    node.args, node.kwargs = with_arguments(node, **changes)


def _key_terms(node: Node) -> list[Node] | None:
    """If attention's mask is causal but for conditions on the keys alone, those conditions."""
    if not is_attention(node) or is_fixed(node) or (mask := mask_of(node)) is None:
        return None
    named = arguments(node)
    length = shape(named["query"])[-2]
    if named["is_causal"] or not same(length, shape(named["key"])[-2]):
        return None
    mask = _unwrapped(mask)
    if op_name(mask) == "triu" and _is_square(mask, length):
        return [] if _fill(mask.args[0]) == -math.inf and mask.args[1:] == (1,) else None
    if op_name(mask) != "where":
        return None
    condition, *fills = arguments(mask).values()
    if list(map(_fill, fills)) == [-math.inf, 0]:
        return [] if _is_causal(_unwrapped(condition), length, hides=True) else None
    if list(map(_fill, fills)) != [0, -math.inf]:
        return None
    terms = [term for term in _terms(condition) if not _is_true(term)]
    others = [term for term in terms if not _is_causal(term, length)]
    if len(others) == len(terms) or (others and "cudnn" in op_name(node)):
        return None
    return others if all(same((1, 1, *shape(term))[-2], 1) for term in others) else None


def _unwrapped(node: Node) -> Node:
    """The node before any broadcast, copy, or padding that is cut off again."""
    name = op_name(node)
    if name not in ("expand", "clone", "alias", "detach", "slice", *RESHAPES):
        return node
    source = node.all_input_nodes[0]
    if name == "slice":
        named = arguments(node)
        if named["start"] or named["step"] != 1:
            return node
        if op_name(source) == "constant_pad_nd" and not any(arguments(source)["pad"][::2]):
            source = source.all_input_nodes[0]
    extra = len(shape(node)) - len(shape(source))
    alike = extra >= 0 and all(map(same, shape(node), (*[1] * extra, *shape(source))))
    same_type = value(node).dtype == value(source).dtype
    return _unwrapped(source) if same_type and (alike or name == "expand") else node


def _terms(node: Node) -> Iterator[Node]:
    """The conditions that all hold wherever `node` does. Each broadcasts to its shape."""
    node = _unwrapped(node)
    joins = op_name(node) in ("bitwise_and", "logical_and") and len(node.all_input_nodes) == 2
    if joins and all(value(operand).dtype == torch.bool for operand in node.all_input_nodes):
        for operand in node.all_input_nodes:
            yield from _terms(operand)
    else:
        yield node


def _fill(node: Any) -> Any:
    """The number that a constant tensor holds, or None."""
    if not isinstance(node, Node):
        return node
    node = _unwrapped(node)
    return node.args[-1] if op_name(node) in ("full", "scalar_tensor") else None


def _is_true(node: Any) -> bool:
    return (form := affine(node)) is not None and form.equals(1)


def _is_square(node: Node, length: Size) -> bool:
    return len(shape(node)) >= 2 and all(same(size, length) for size in shape(node)[-2:])


def _is_causal(node: Node, length: Size, hides: bool = False) -> bool:
    """Whether it holds just where a key is not after its query; with `hides`, just where it is."""
    if not _is_square(node, length):
        return False
    if op_name(node) == "tril":
        return not hides and _is_true(node.args[0]) and arguments(node)["diagonal"] == 0
    wanted = Affine(1, (1, -1)) if hides else Affine(0, (-1, 1))
    return (form := inequality(node)) is not None and form.plus(wanted, -1).equals(0)


def _key_mask(editor: Editor, attention: Node, old: Node, terms: list[Node]) -> Node:
    like, on_cpu = value(old), op_name(attention).startswith(CPU_ATTENTION)

    def additive(*conditions: Tensor) -> Tensor:
        length = shape(arguments(attention)["key"])[-2]
        seen = reduce(torch.logical_and, conditions)
        seen = seen.reshape(*[1] * (4 - seen.dim()), *seen.shape).expand(-1, -1, -1, length)
        mask = torch.zeros(seen.shape, dtype=like.dtype, device=like.device)
        mask = mask.masked_fill(seen.logical_not(), -math.inf)
        if on_cpu:
            return mask
        padded = (length + _ALIGNMENT) // _ALIGNMENT * _ALIGNMENT
        return (
            torch.constant_pad_nd(mask, (0, padded - length))
            .narrow(-1, 0, length)
            .expand(like.shape)
        )

    return editor.record(attention, additive, *terms)  # type: ignore[no-any-return]
