"""Rewrite regions inside a model's layers into loops over tiles.

A widening product starts one, such as a feed-forward block over its tokens, or unfused attention
over its queries. Forward's loop keeps none of the wide values, and backward's computes again those
that it needs. A fused attention kernel is a region of its own, together with its mask.
"""

from collections import defaultdict
from collections.abc import Iterator

from torch.fx import Graph, Node

from acsolve.pytorch.costs.pricing import Pricing
from acsolve.pytorch.fx import roles
from acsolve.pytorch.fx.nodes import (
    PRODUCTS,
    ancestors,
    arguments,
    count,
    forward_results,
    hint,
    is_attention,
    is_fixed,
    is_layer,
    is_tensor,
    op_name,
    shape,
    tensor_inputs,
    value,
)
from acsolve.pytorch.fx.values import Layout
from acsolve.pytorch.rewrites import advice
from acsolve.pytorch.rewrites.contract import Rewritten, Setting, Split
from acsolve.pytorch.rewrites.editor import Editor
from acsolve.pytorch.rewrites.loops.draws import separate_draws
from acsolve.pytorch.rewrites.loops.expansions import simplify
from acsolve.pytorch.rewrites.loops.loop import chunk_loop
from acsolve.pytorch.rewrites.loops.placement import place
from acsolve.pytorch.rewrites.loops.pricing import check_loops, loop_call
from acsolve.pytorch.rewrites.loops.region import Region, grow
from acsolve.pytorch.rewrites.loops.rows import Blocked, Placement, Rows
from acsolve.pytorch.rewrites.loops.rules import axes_of, mask_of
from acsolve.pytorch.rewrites.loops.seeds import Choice, choices
from acsolve.pytorch.rewrites.loops.splice import splice

KIND = "acsolve_kind"  # in a loop's meta, its place among the splits
Tiled = tuple[Split, list[Node]]  # one region, and its loops

_BATCH, _HEADS, _QUERIES = range(3)  # the dimensions of attention's tensors
_AXES = {_BATCH: "examples", _HEADS: "groups of heads", _QUERIES: "queries"}
_MINOR = 16  # a region this many times smaller than the largest does not set the peak


def accepts(graph: Graph, setting: Setting) -> bool:
    return any(_seeds(graph, setting.forward_outputs))


def apply(graph: Graph, setting: Setting) -> Rewritten:
    editor, found = Editor(graph), []
    declined: dict[str, None] = {}
    separate_draws(editor)
    for seed in list(_seeds(editor.graph, setting.forward_outputs)):
        try:
            if seed.users and not seed._erased:
                found += _tile(editor, seed, setting.forward_outputs)
        except Blocked as blocked:
            if blocked.node.target is not chunk_loop:  # it would lead into the loss
                cause = f"{advice.describe(blocked.node)} {blocked.reason}"
                declined[f"{advice.describe(seed)} is not tiled: {cause}."] = None
    return by_kind(editor, found)._replace(declined=tuple(declined))


def by_kind(editor: Editor, found: list[Tiled]) -> Rewritten:
    """Regions whose loops are equal, as those of repeated layers are, count as one split."""
    alike: dict[tuple[object, ...], list[Tiled]] = defaultdict(list)
    for split, loops in found:
        alike[tuple(loop_call(loop, 1, Pricing()) for loop in loops)].append((split, loops))
    splits = []
    for number, regions in enumerate(alike.values()):
        for loop in (loop for _, loops in regions for loop in loops):
            loop.meta[KIND] = number
        split, places = regions[0][0], f" in {len(regions)} places" * (len(regions) > 1)
        splits.append(split._replace(label=f"{split.label}{places},"))
    editor.sort()
    check_loops(editor.graph)
    return Rewritten(editor.graph if splits else None, tuple(splits))


def _seeds(graph: Graph, forward_outputs: int) -> Iterator[Node]:
    forward = ancestors(forward_results(graph, forward_outputs))
    products = [n for n in graph.nodes if n in forward and op_name(n) in PRODUCTS and _ways(n)]
    largest = max((count(shape(node)) for node in products), default=0)
    yield from (node for node in products if count(shape(node)) * _MINOR > largest)
    yield from (node for node in graph.nodes if _attention_axis(node) is not None)


def _ways(product: Node) -> list[Choice]:
    """Along its rows or its batch. Along its columns, a product's results would be partial sums."""
    return [way for way in choices(product) if way.rows.dims != (len(shape(product)) - 1,)]


def _tile(editor: Editor, seed: Node, forward_outputs: int) -> list[Tiled]:
    """Replace the region around `seed` by loops, unless that would save no memory."""
    forward = ancestors(forward_results(editor.graph, forward_outputs))
    if is_attention(seed):
        region = _around_attention(seed)
        hidden, axis = [seed, *region.remade], _AXES[region.rows.dims[0]]
    else:
        region, axis = _around_product(editor, seed, forward), "rows"
        hidden = [node for node in region.placed if region.is_large(node)]
        leaving = (
            n for n in region.placed if n in forward and not region.placed.keys() >= n.users.keys()
        )
        if sum(count(shape(node)) for node in leaving) >= count(shape(seed)):
            return []
    if pinned := next((node for node in region.placed if roles.pin(node)), None):
        raise Blocked(pinned, f"must run exactly once, since {roles.pin(pinned)}")
    rows = hint(region.rows.count(seed))
    size = max(Layout.of(value(node)).touched_bytes for node in hidden)
    split = Split(f"{advice.describe(seed)}, over its {rows} {axis}", rows, size)
    return [(split, list(splice(editor, region, forward_outputs).values()))]


def _around_product(editor: Editor, seed: Node, forward: set[Node]) -> Region:
    obstacles = []
    for choice in _ways(seed):
        try:
            region = grow(editor, seed, choice.rows, choice.narrow, simplify, connect=False)
        except Blocked as blocked:
            obstacles.append(blocked)
        else:
            _close(region, forward)
            return region
    raise obstacles[0]


def _close(region: Region, forward: set[Node]) -> None:
    """Take in each cheap op that reads only the region, such as the sum of two gradients."""
    pending = [user for node in region.placed for user in node.users]
    while pending:
        node = pending.pop()
        if node in region.placed or not is_tensor(node) or is_layer(node):
            continue
        operands = tensor_inputs(node)
        rows = [x in region.placed and region.placed[x].result for x in operands]
        if not (rows and rows[0] and all(rows)) or any(
            (x in forward) != (node in forward) for x in operands
        ):
            continue
        # Ops such as the next norm's would only add to what the loop must give.
        if not all(len(x.users) == 1 for x in operands):
            continue
        try:
            placement = place(node, operands[0], rows[0])
        except Blocked:
            continue
        if placement.result and list(placement.operands.values()) == rows:
            region.placed[node] = placement
            pending += node.users


def _attention_axis(node: Node) -> int | None:
    """The dimension along which to tile a fused kernel, if its mask or its scratch is large."""
    if not is_attention(node) or is_fixed(node) or (axes := axes_of(node)) is None:
        return None
    named, mask = arguments(node), mask_of(node)
    made = mask and roles.base(mask).op == "call_function"
    sizes = (1, 1, 1, *shape(roles.base(mask))) if mask and made else (1, 1, 1, 1)
    square = count(sizes) > count(shape(named["query"]))
    if square and axes.result[_QUERIES] and hint(shape(named["query"])[_QUERIES]) > 1:
        return _QUERIES
    if not (square or has_large_scratch(node)):
        return None
    if axes.result[_BATCH] and hint(shape(named["key"])[_BATCH]) > 1:
        return _BATCH
    heads = [shape(named[name])[_HEADS] for name in ("query", "key", "value")]
    static = all(isinstance(size, int) for size in heads)
    return _HEADS if static and heads[1] == heads[2] > 1 and has_large_scratch(node) else None


def has_large_scratch(attention: Node) -> bool:
    """On CUDA, backward sums the queries' gradient in float32, and has a key's for each head."""
    return "logsumexp" in arguments(attention) and value(attention).is_cuda


def _around_attention(seed: Node) -> Region:
    axis, mask = _attention_axis(seed), mask_of(seed)
    assert axis is not None
    if axis == _HEADS:
        groups = shape(arguments(seed)["key"])[_HEADS]

        def rows_of(node: Node) -> Rows:
            return Rows((_HEADS,), repeat=shape(node)[_HEADS] // groups)

        rows = rows_of(seed)
        operands = (x for x in tensor_inputs(seed) if len(shape(x)) > 2 and shape(x)[_HEADS] > 1)
        placed = {seed: Placement({operand: rows_of(operand) for operand in operands}, rows)}
        placed |= {part: Placement({seed: rows}, rows_of(part)) for part in seed.users}
    else:
        rows = Rows((axis,))
        placed = {seed: place(seed, seed, rows)}
        placed |= {part: place(part, seed, rows) for part in seed.users}
    large = count(shape(arguments(seed)["query"]))

    def large_operands(node: Node) -> list[Node]:
        return [x for x in tensor_inputs(node) if count(shape(x)) > large and not is_layer(node)]

    remade = roles.reachable([mask] if mask and count(shape(mask)) > large else [], large_operands)
    made = frozenset(node for node in remade if node.op == "call_function")
    return Region(
        seed,
        rows,
        narrow=count(shape(seed)) + count(shape(mask or seed)),
        placed=placed,
        remade=made,
    )
