"""Prove that a tensor of integers is an affine function of its index, such as `arange(n) + 3`.

Nothing is computed, so a proof costs the same at any length, and holds for dynamic sizes too.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true as known

from acsolve.pytorch.fx.nodes import Size, arguments, is_tensor, op_name, same, shape, value
from acsolve.pytorch.rewrites.loops.placement import RESHAPES

_EXACT = (torch.int64, torch.int32, torch.bool)
_FILLS = {"ones": 1, "new_ones": 1, "ones_like": 1, "zeros": 0, "new_zeros": 0, "zeros_like": 0}
# Each comparison of a with b, as `sign * (a - b) + shift <= 0`.
_ORDERS = {"le": (1, 0), "lt": (1, 1), "ge": (-1, 0), "gt": (-1, 1)}


class Affine(NamedTuple):
    """The element at an index is `offset + sum(slope * i for slope, i in zip(slopes, index))`."""

    offset: Size
    slopes: tuple[int, ...]

    def plus(self, other: "Affine", factor: int = 1) -> "Affine":
        """With `factor` times `other` added, and the two broadcast."""
        rank = max(len(self.slopes), len(other.slopes))
        pairs = zip(self.ranked(rank).slopes, other.ranked(rank).slopes, strict=True)
        return Affine(self.offset + factor * other.offset, tuple(a + factor * b for a, b in pairs))

    def ranked(self, rank: int) -> "Affine":
        return Affine(self.offset, (0,) * (rank - len(self.slopes)) + self.slopes)

    def extreme(self, sizes: Sequence[Size], sign: int) -> Size:
        """The largest element if `sign` is 1, and the smallest if it is -1."""
        steps = zip(self.ranked(len(sizes)).slopes, sizes, strict=True)
        return self.offset + sum(slope * (size - 1) for slope, size in steps if sign * slope > 0)

    def equals(self, number: int) -> bool:
        return not any(self.slopes) and same(self.offset, number)


def affine(item: Any) -> Affine | None:
    """The form of a node's value or of a number, or None if it is not known to have one."""
    if not is_tensor(item):
        number = _number(item)
        return Affine(number, ()) if isinstance(number, int | torch.SymInt) else None  # type: ignore[arg-type]
    rule = _RULES.get(op_name(item))
    found = rule(item) if rule and value(item).dtype in _EXACT else None
    if found is None or (
        value(item).dtype == torch.bool and not (found.equals(0) or found.equals(1))
    ):
        return None
    steps = zip(found.ranked(len(shape(item))).slopes, shape(item), strict=True)
    return Affine(found.offset, tuple(0 if same(size, 1) else slope for slope, size in steps))


def inequality(node: Node) -> Affine | None:
    """For a comparison such as `a < b`, a form that is at most 0 exactly where it holds."""
    if op_name(node) not in _ORDERS or (difference := _difference(node)) is None:
        return None
    sign, shift = _ORDERS[op_name(node)]
    return Affine(shift, ()).plus(difference, sign)


Rule = Callable[[Node], Affine | None]
_RULES: dict[str, Rule] = {}


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _number(item: Any) -> Any:
    return item.meta.get("val") if isinstance(item, Node) else item


def _difference(node: Node) -> Affine | None:
    left, right = map(affine, node.args[:2])
    return left and right and left.plus(right, -1)


@_rule("arange", "iota")
def _range(node: Node) -> Affine | None:
    start, step = affine(arguments(node).get("start", 0)), arguments(node).get("step", 1)
    return Affine(start.offset, (step,)) if start and isinstance(step, int) else None


@_rule(*_FILLS, "full", "scalar_tensor")
def _constant(node: Node) -> Affine | None:
    return affine(_FILLS.get(op_name(node), node.args[-1]))


@_rule("expand", "clone", "alias", "detach", "_to_copy", "convert_element_type")
def _copy(node: Node) -> Affine | None:
    return affine(node.args[0])


@_rule("add", "sub")
def _sum(node: Node) -> Affine | None:
    left, right = map(affine, node.args[:2])
    if arguments(node).get("alpha", 1) != 1:
        return None
    return left and right and left.plus(right, 1 if op_name(node) == "add" else -1)


@_rule(*RESHAPES)
def _reshape(node: Node) -> Affine | None:
    """Only dimensions of size 1 may come and go."""
    source = node.all_input_nodes[0]
    if (found := affine(source)) is None or value(source).dtype != value(node).dtype:
        return None
    old = [pair for pair in zip(shape(source), found.slopes, strict=True) if not same(pair[0], 1)]
    new = [dim for dim, size in enumerate(shape(node)) if not same(size, 1)]
    if len(old) != len(new) or not all(
        same(o[0], shape(node)[d]) for o, d in zip(old, new, strict=True)
    ):
        return None
    slopes = dict(zip(new, (slope for _, slope in old), strict=True))
    return Affine(found.offset, tuple(slopes.get(dim, 0) for dim in range(len(shape(node)))))


@_rule("slice")
def _slice(node: Node) -> Affine | None:
    source, dim, start, _, step = arguments(node).values()
    start = 0 if start is None else _number(start)
    if (found := affine(source)) is None or step != 1 or not known(start >= 0):
        return None
    return Affine(found.offset + start * found.slopes[dim], found.slopes)


@_rule("cat")
def _join(node: Node) -> Affine | None:
    """The parts must lie on one line, as a sequence and the number before it do."""
    parts, dim = arguments(node).values()
    forms = [form for part in parts if (form := affine(part))]
    if len(forms) < len(parts) or any(len(form.slopes) != len(shape(node)) for form in forms):
        return None
    slopes, start = max((form.slopes for form in forms), key=lambda s: abs(s[dim])), 0
    for part, form in zip(parts, forms, strict=True):
        steps = zip(form.slopes, slopes, shape(part), strict=True)
        if not all(own == slope or same(size, 1) for own, slope, size in steps):
            return None
        if not same(form.offset, forms[0].offset + start * slopes[dim]):
            return None
        start += shape(part)[dim]
    return Affine(forms[0].offset, slopes)


@_rule("index", "_unsafe_index")
def _look_up(node: Node) -> Affine | None:
    source, indices = arguments(node).values()
    if (table := affine(source)) is None or len(indices) != len(table.slopes) or not all(indices):
        return None
    found = Affine(table.offset, ())
    for slope, index in zip(table.slopes, indices, strict=True):
        form = affine(index) if value(index).dtype != torch.bool else None
        if form is None or not known(form.extreme(shape(index), -1) >= 0):
            return None
        found = found.plus(form, slope)
    return found


@_rule("cumsum")
def _running_sum(node: Node) -> Affine | None:
    found = affine(node.args[0])
    return found if found and found.equals(0) else None


@_rule("eq", "ne")
def _equality(node: Node) -> Affine | None:
    found = _difference(node)
    return Affine(int(op_name(node) == "eq"), ()) if found and found.equals(0) else None


@_rule(*_ORDERS)
def _order(node: Node) -> Affine | None:
    """Such as the edge of a sliding window that is longer than the sequence."""
    found = inequality(node)
    return Affine(1, ()) if found and known(found.extreme(shape(node), 1) <= 0) else None
