"""From the rows of one of an op's tensors, work out those of the others."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from operator import mul

from torch.fx import Node

from acsolve.pytorch.fx.nodes import (
    Size,
    arguments,
    count,
    formula,
    hint,
    is_fixed,
    is_random,
    op_name,
    same,
    shape,
    tensor_inputs,
)
from acsolve.pytorch.rewrites.loops.rows import (
    LEAVES,
    NO_RULE,
    RANDOM,
    Blocked,
    Cut,
    Mixes,
    Placement,
    Rows,
)
from acsolve.pytorch.rewrites.loops.rules import Axes, Labels, axes_of

RESHAPES = ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze")


def place(node: Node, known: Node, rows: Rows) -> Placement:
    """Place `node`, given the rows of `known`: one of its operands, or its own result."""
    if node.op == "output":
        raise Blocked(known, LEAVES)
    if is_fixed(node):
        raise Blocked(node, RANDOM if is_random(node) else "must run exactly once")
    if op_name(node) in RESHAPES:
        return _place_reshape(node, known, rows)
    if op_name(node) in ("slice", "slice_scatter") and (cut := _place_cut(node, known, rows)):
        return cut
    if (axes := axes_of(node)) is None:
        raise Blocked(node, NO_RULE)
    return _place_labelled(node, axes, known, rows)


def _place_labelled(node: Node, axes: Axes, known: Node, rows: Rows) -> Placement:
    labels = axes.result if known is node else dict(axes.operands).get(known)
    wanted = [None if labels is None else labels[dim] for dim in rows.dims]
    if None in wanted or (rows.cuts and (axes.parts or axes.combine == "terms")):
        raise Mixes(node)

    def locate(labels: Labels) -> Rows | None:
        dims = tuple(labels.index(label) for label in wanted if label in labels)
        if 0 < len(dims) < len(wanted):
            raise Mixes(node)
        return replace(rows, dims=dims) if dims else None

    operands: dict[Node, Rows | None] = {}
    for operand, labels in axes.operands:
        if operands.setdefault(operand, found := locate(labels)) != found:
            raise Mixes(node)
    split = {operand: found for operand, found in operands.items() if found}
    if result := locate(axes.result):
        return Placement(split, result)
    if axes.combine is None:
        raise Mixes(node)
    return Placement(split, None, axes.combine)


def _place_reshape(node: Node, known: Node, rows: Rows) -> Placement:
    source = tensor_inputs(node)[0]
    if source.meta["val"].dtype != node.meta["val"].dtype:
        raise Blocked(node, NO_RULE)
    other = _reshaped(rows, shape(known), shape(source if known is node else node))
    if other is None:
        raise Mixes(node)
    return Placement({source: other}, rows) if known is node else Placement({source: rows}, other)


def _reshaped(rows: Rows, old: Sequence[Size], new: Sequence[Size]) -> Rows | None:
    """The rows after a reshape, unless it interleaves them with the columns or reorders them."""
    moved: dict[int, list[int]] = {}
    repeat = rows.repeat
    for before, after in _groups(old, new):
        held = [dim for dim in before if dim in rows.dims]
        if not held:
            continue
        first = rows.dims.index(held[0])
        if held != before[: len(held)] or tuple(held) != rows.dims[first : first + len(held)]:
            return None
        entries = math.prod(old[dim] for dim in held)
        if held[-1] == rows.dims[-1]:
            # The fastest rows may share a dimension with columns: take the fewest that hold them.
            totals = list(accumulate((new[dim] for dim in after), mul))
            fastest = entries // rows.repeat
            if not same(fastest * rows.repeat, entries):
                return None
            last = next(i for i, total in enumerate(totals) if hint(total) % hint(fastest) == 0)
            repeat, after = totals[last] // fastest, after[: last + 1]
            repeat = hint(repeat) if same(repeat, hint(repeat)) else repeat
            if not same(repeat * fastest, totals[last]):
                return None
        elif not same(entries, math.prod(new[dim] for dim in after)):
            return None
        moved[held[0]] = after
    dims = tuple(dim for old_dim in rows.dims for dim in moved.get(old_dim, ()))
    return replace(rows, dims=dims, repeat=repeat)


def _groups(old: Sequence[Size], new: Sequence[Size]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of old and of new dimensions that hold the same elements."""
    olds, news = ([d for d, size in enumerate(sizes) if not same(size, 1)] for sizes in (old, new))
    while olds and news:
        before, after = [olds.pop(0)], [news.pop(0)]
        while excess := count(old[dim] for dim in before) - count(new[dim] for dim in after):
            group, rest = (after, news) if excess > 0 else (before, olds)
            group.append(rest.pop(0))
        yield before, after


def _place_cut(node: Node, known: Node, rows: Rows) -> Placement | None:
    """Place a slice across the rows, or its inverse. None if it runs along the columns."""
    named = arguments(node)
    dim = named["dim"] % len(shape(node))
    whole, part = named["self"], named.get("src", node)
    size, length = shape(whole)[dim], shape(part)[dim]
    outer = rows
    if known is part and rows.cuts:
        dims = list(rows.dims)
        if same(length, 1) and same(rows.cuts[-1].length, 1):
            dims.insert(rows.cuts[-1].position, dim)
        outer = replace(rows, dims=tuple(dims), cuts=rows.cuts[:-1])
    if dim not in outer.dims or same(size, length) or rows.repeats:
        return None

    position, sizes = outer.dims.index(dim), outer.sizes(whole)
    start, end, step = (
        bound.meta["val"] if isinstance(bound, Node) else bound
        for bound in (named["start"], named["end"], named["step"])
    )
    first = 0 if start is None else start + size if hint(start) < 0 else start
    before, after = math.prod(sizes[:position]), math.prod(sizes[position + 1 :])
    key = tuple(map(formula, (before, size, after, first, length, step)))
    cut = Cut(key, position, before, size, after, length, (start, end, step))
    kept = tuple(d for d in outer.dims if d != dim or not same(length, 1))
    inner = Rows(kept, (*outer.cuts, cut))
    if not kept or not hint(length) or (known is part and inner != rows):
        return None
    if part is node:
        return Placement({whole: outer}, inner)
    return Placement({whole: outer, part: inner}, outer)
