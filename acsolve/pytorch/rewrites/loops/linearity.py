"""Prove that an op's result scales with some of its operands.

Autograd's own formulas are linear in the tangent. A hook or a custom function, such as one that
clips a gradient, need not be.
"""

from collections.abc import Set
from typing import Any

from torch.fx import Node

from acsolve.pytorch.fx.nodes import arguments, is_tensor, is_tuple, is_zero, op_name, value
from acsolve.pytorch.rewrites.loops.placement import RESHAPES

_COPIES = (
    *RESHAPES, "expand", "permute", "transpose", "t", "slice", "select", "clone", "detach", "alias",
    "_to_copy", "convert_element_type", "neg", "sum", "mean", "cumsum", "flip", "gather", "index",
    "index_select", "diagonal", "split", "split_with_sizes", "unbind", "repeat", "roll",
    "tril", "triu", "rev",
)  # fmt: skip
# The positions of the arguments that an op adds or chooses from. Each must scale, or be zero.
_TERMS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys((*_COPIES, "div", "cat", "stack"), (0,)),
    **dict.fromkeys(("add", "sub", "slice_scatter", "select_scatter", "diagonal_scatter"), (0, 1)),
    **dict.fromkeys(("masked_fill", "constant_pad_nd", "index_put", "_unsafe_index_put"), (0, 2)),
    **dict.fromkeys(("scatter", "scatter_add", "index_add"), (0, 3)),
    "_unsafe_masked_index_put_accumulate": (0, 3),
    "where": (1, 2),
    "copy": (1,),
    "fma": (2,),
    "addcmul": (0,),
}
# The positions of the two factors in an op that multiplies, and perhaps adds. One must scale.
_FACTORS = {"mul": (0, 1), "mm": (0, 1), "bmm": (0, 1), "fma": (0, 1), "addcmul": (1, 2)}


def is_linear(node: Node, scaled: Set[Node]) -> bool:
    """Whether multiplying every operand in `scaled` by a number multiplies the result by it."""
    name = op_name(node)
    if name.startswith("<") or not (is_tensor(node) or is_tuple(node)):
        return False
    if name == "getitem":
        return True
    named = arguments(node)
    if not value(node).is_floating_point() or named.get("rounding_mode") or named.get("reduce"):
        return False
    operands = [_items(argument) for argument in named.values()]
    carrying = {index for index, items in enumerate(operands) if any(i in scaled for i in items)}
    factors = set(_FACTORS.get(name, ()))
    if factors and len(carrying & factors) != 1:
        return False
    is_gradient = "_backward" in name and next(iter(named)).startswith("grad")
    terms = (0,) if is_gradient else _TERMS.get(name, ())
    items = (item for index in terms for item in operands[index])
    return carrying <= {*terms, *factors} and all(item in scaled or is_zero(item) for item in items)


def _items(argument: Any) -> list[Any]:
    return list(argument) if isinstance(argument, list | tuple) else [argument]
