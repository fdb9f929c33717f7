"""Grow a region from its seed: every large value that it touches, and the ops on them."""

import sys
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch.fx import Node

from acsolve.pytorch.fx.nodes import (
    PRODUCTS,
    TRANSPOSES,
    descendants,
    has_weights,
    hint,
    is_layer,
    is_random,
    is_tuple,
    op_name,
    same,
    shape,
    source_through,
    value,
)
from acsolve.pytorch.fx.roles import is_tangent, reachable, side
from acsolve.pytorch.rewrites.editor import Editor
from acsolve.pytorch.rewrites.loops.expansions import Expansion, expand, simplify
from acsolve.pytorch.rewrites.loops.placement import place
from acsolve.pytorch.rewrites.loops.rows import Blocked, Mixes, Placement, Rows
from acsolve.pytorch.rewrites.loops.rules import is_pointwise

_MOST_EXPANSIONS = 500
_MOST_SWEEPS = 20


@dataclass
class Region:
    """The ops that run a chunk of rows at a time, with how each one does."""

    seed: Node
    rows: Rows  # of the seed's result
    narrow: int  # a value with no more elements than this in a row may exist whole
    placed: dict[Node, Placement] = field(default_factory=dict)
    remade: frozenset[Node] = frozenset()  # inputs such as masks, of which a chunk makes its part
    # If forward computes the gradients: the constants that stand for tangents, of which the first
    # is 1 and any other is 0; the results that backward multiplies; and all that follows.
    constants: dict[Node, Node] = field(default_factory=dict)
    multiplied: list[Node] = field(default_factory=list)
    scaled: frozenset[Node] = frozenset()
    symbols: tuple[Node, ...] = ()  # dynamic sizes that the body is given even if it reads none

    def rename(self, new: Mapping[Node, Node]) -> None:
        """Follow a replacement of operands that lie outside the region."""
        for node, placement in self.placed.items():
            operands = {new.get(old, old): rows for old, rows in placement.operands.items()}
            self.placed[node] = replace(placement, operands=operands)

    def is_wide(self, node: Node, rows: Rows | None) -> bool:
        return rows is not None and rows.width(node) > self.narrow

    def is_large(self, node: Node) -> bool:
        """Whether the node's value only ever exists a chunk at a time."""
        return node in self.placed and self.is_wide(node, self.placed[node].result)

    def feeds_by_row(self, operand: Node, node: Node) -> bool:
        """Whether a chunk of `node` needs only the same chunk of `operand`, also in the region."""
        wanted = self.placed[node].operands.get(operand)
        return operand in self.placed and bool(wanted) and self.placed[operand].result == wanted


def grow(
    editor: Editor, seed: Node, rows: Rows, narrow: int, *ways: Expansion, connect: bool = True
) -> Region:
    """The region around `seed`, or `Blocked`. Ops with no placement are expanded by `ways`.

    With `connect`, it also has the small values that lead from its forward to its backward.
    """
    whole: set[Node] = set()
    for _ in range(_MOST_EXPANSIONS):
        region = Region(seed, rows, narrow)
        if _flood(editor, region, whole, ways):
            _connect(editor, region, connect)
            return region
    raise Blocked(seed, "leads to more ops than the search follows")


def follow(
    editor: Editor, seeds: Sequence[Node], rows: Rows, inputs: Collection[Node] = ()
) -> tuple[Region, list[Blocked]]:
    """The region of every op that has the seeds' rows and follows a layer or one of `inputs`, and
    what blocks it. The other ops, such as those that make masks, are `remade` for each chunk.
    """
    for _ in range(_MOST_SWEEPS):
        nodes = editor.graph.nodes
        starts = (*inputs, *(node for node in nodes if has_weights(node) or is_tangent(node)))
        region = Region(seeds[0], rows, sys.maxsize, remade=frozenset(nodes) - descendants(starts))
        if (stuck := _spread(editor, region, seeds)) is not None:
            return region, stuck
    raise Blocked(seeds[0], "leads to more ops than the search follows")


def _spread(editor: Editor, region: Region, seeds: Sequence[Node]) -> list[Blocked] | None:
    """None means that some ops were expanded on the way, so that the placements are out of date."""
    pending, stuck, changed = deque((seed, seed, region.rows) for seed in seeds), [], 0
    while pending:
        node, known, rows = pending.popleft()
        if node.op != "call_function" or node in region.remade or node in region.placed:
            continue
        if node._erased or known._erased:
            continue
        try:
            placement = region.placed[node] = place(node, known, rows)
        except Blocked as blocked:
            if changed > _MOST_EXPANSIONS + len(region.placed):  # they may go round in a circle
                raise
            if expand(editor, node, known, rows, simplify):
                changed += 1
                pending += [(user, known, rows) for user in known.users]
            elif known is not node:
                stuck.append(blocked)
            continue
        if placement.result:
            users = [(user, node, placement.result) for user in node.users]
            if is_tuple(node):  # its parts follow from it, whatever else reaches them first
                pending.extendleft(users)
            else:
                pending += users
        pending += [(operand, operand, wanted) for operand, wanted in placement.operands.items()]
    return None if changed else stuck


def _flood(editor: Editor, region: Region, whole: set[Node], ways: tuple[Expansion, ...]) -> bool:
    """Spread over large values, downstream and upstream. False means: changed, so start again."""
    pending = deque([(region.seed, region.seed, region.rows)])
    gradients = [node for node in _gradients_of(region.seed) if node not in whole]
    while pending or (pending := _restart(region, gradients)):
        node, known, rows = pending.popleft()
        try:
            placement = place(node, known, rows)
            if region.placed.get(node, placement) != placement:
                raise Mixes(node)
        except Blocked:
            if node is not region.seed and expand(editor, node, known, rows, *ways):
                return False
            from_seed = descendants([region.seed])
            if node in region.placed and _unshare(editor, region, from_seed):
                return False
            # A large value that does not come from the seed, such as a mask, can be an input.
            if known in from_seed:
                raise
            whole.add(known)
            return False
        if node in region.placed:
            continue
        region.placed[node] = placement
        if placement.result and (region.is_large(node) or is_tuple(node)):
            pending += [(user, node, placement.result) for user in node.users]
        for operand, wanted in placement.operands.items():
            if operand.op != "call_function" or operand in whole:
                continue
            if any(map(is_random, operand.all_input_nodes)):  # a mask, which was drawn whole
                continue
            if region.is_wide(operand, wanted):
                if len(operand.users) > 1 and _is_free(operand):
                    _give_own_copy(editor, operand, node)
                    return False
                pending.append((operand, operand, wanted))
    return True


def _gradients_of(seed: Node) -> list[Node]:
    """What looks like a product's gradient: it has that shape, and meets one of the factors."""
    factors = seed.args[-2:] if op_name(seed) in PRODUCTS else ()
    pending = [source_through(factor, TRANSPOSES) for factor in factors if isinstance(factor, Node)]
    found: list[Node] = []
    while pending:
        for user in pending.pop().users:
            if op_name(user) in TRANSPOSES:
                pending.append(user)
            elif op_name(user) in PRODUCTS and side(user) == "is_backward":
                found += (source_through(given, TRANSPOSES) for given in user.all_input_nodes)
    sizes = shape(seed)
    return [n for n in found if len(shape(n)) == len(sizes) and all(map(same, shape(n), sizes))]


def _restart(region: Region, gradients: list[Node]) -> deque[tuple[Node, Node, Rows]]:
    """No large value leads from forward to backward if the loss only picks or adds scores."""
    missed = [
        node for node in gradients if node not in region.placed and side(node) == "is_backward"
    ]
    gradients.clear()
    return deque((node, node, region.rows) for node in missed[:1])


def _is_free(node: Node) -> bool:
    """A constant or a broadcast: its other readers need not join the region."""
    if op_name(node) in ("full", "zeros", "ones", "empty"):
        return True
    return op_name(node) == "expand" and any(hint(stride) == 0 for stride in value(node).stride())


def _unshare(editor: Editor, region: Region, from_seed: set[Node]) -> bool:
    """Two readers may want one mask cut in different ways, as in a two-way contrastive loss."""
    masks = (node for node in region.placed if node not in from_seed and is_pointwise(node))
    shared = [node for node in masks if region.is_large(node) and len(node.users) > 1]
    if shared:
        _give_own_copy(editor, last := max(shared), next(iter(last.users)))
    return bool(shared)


def _give_own_copy(editor: Editor, node: Node, user: Node) -> None:
    with editor.graph.inserting_after(node):
        user.replace_input_with(node, editor.graph.node_copy(node))


def _connect(editor: Editor, region: Region, across: bool) -> None:
    """Add the row-wise ops on small values that lead from the region back into it."""

    def onward(node: Node, others: Iterable[Node]) -> Iterable[Node]:
        return (x for x in others if across or (side(x) == side(node) and not is_layer(x)))

    before = reachable(region.placed, lambda node: onward(node, node.all_input_nodes))
    after = reachable(region.placed, lambda node: onward(node, node.users))
    between = (before & after) - region.placed.keys()
    for node in editor.graph.nodes:
        if node not in between:
            continue
        # A result that is a sum over the rows, such as a norm's weight gradient, is not row-wise.
        if is_tuple(node) and any(len(shape(item)) != len(shape(node)) for item in node.users):
            continue
        if placement := _placement_between(region, node):
            region.placed[node] = placement
            for item in node.users if is_tuple(node) else ():
                region.placed[item] = Placement({node: placement.result}, placement.result)  # type: ignore[dict-item]


def _placement_between(region: Region, node: Node) -> Placement | None:
    for operand in node.all_input_nodes:
        if operand in region.placed and (rows := region.placed[operand].result):
            try:
                placement = place(node, operand, rows)
            except Blocked:
                continue
            if placement.result and not region.is_wide(node, placement.result):
                return placement
    return None
