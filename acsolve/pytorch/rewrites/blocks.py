"""Run whole blocks a tile of tokens at a time: norms, projections, attention and feed-forward.

Of a block's values, only its input, its result, their gradients, and attention's keys and values
ever exist whole. Backward computes the others again, tile by tile. The last block takes in the
final norm, the head and the loss.
"""

import math
from dataclasses import replace
from itertools import accumulate, pairwise

from torch.fx import Graph, Node

from acsolve.pytorch.fx import roles
from acsolve.pytorch.fx.nodes import (
    ancestors,
    count,
    descendants,
    forward_results,
    hint,
    is_tensor,
    is_tuple,
    op_name,
    same,
    shape,
    tensor_inputs,
    value,
)
from acsolve.pytorch.fx.values import Layout
from acsolve.pytorch.rewrites import causal
from acsolve.pytorch.rewrites.contract import Rewritten, Setting, Split
from acsolve.pytorch.rewrites.editor import Editor
from acsolve.pytorch.rewrites.loops.draws import separate_draws
from acsolve.pytorch.rewrites.loops.region import Region, follow
from acsolve.pytorch.rewrites.loops.rows import Rows
from acsolve.pytorch.rewrites.loops.splice import splice
from acsolve.pytorch.rewrites.tiles import by_kind

_FEWEST_ROWS = 256  # in a tile; fewer would starve the kernels


def accepts(graph: Graph, setting: Setting) -> bool:
    """With few tokens beside the width, the sums of the weights' gradients outweigh the saving."""
    if (seed := next(iter(_seeds(graph, setting)), None)) is None:
        return False
    width = min(count(shape(node)[-1:]) for node in (seed, *tensor_inputs(seed)))
    return count(shape(seed)[:-1]) >= 2 * max(_FEWEST_ROWS, width)


def apply(graph: Graph, setting: Setting) -> Rewritten:
    editor = Editor(graph)
    separate_draws(editor)
    causal.make_row_wise(editor)
    seed, *_ = seeds = _seeds(editor.graph, setting)
    given = filter(is_tensor, editor.graph.find_nodes(op="placeholder"))
    inputs = [node for node in given if value(node).is_floating_point()]
    whole, _ = follow(editor, seeds, _tokens(seed, range(len(shape(seed)) - 1)), inputs)
    for node in sorted(whole.placed):
        if not _may_run_in_tiles(whole, node):
            del whole.placed[node]
    rows, found = count(shape(seed)[:-1]), []
    operands = {node: node.all_input_nodes for node in whole.placed}
    for nodes in _blocks(editor.graph, whole, setting):
        # The blocks that were spliced before this one have replaced or taken over some of its ops.
        if not (nodes := [node for node in nodes if not node._erased]):
            continue
        block = replace(whole, narrow=0, placed={node: whole.placed[node] for node in nodes})
        pairs = (zip(operands[node], node.all_input_nodes, strict=True) for node in nodes)
        block.rename({old: new for pair in pairs for old, new in pair})
        size = max(Layout.of(value(node)).touched_bytes for node in nodes)
        split = Split(f"A whole block, over its {rows} rows", rows // _FEWEST_ROWS, size)
        found.append((split, list(splice(editor, block, setting.forward_outputs).values())))
    return by_kind(editor, found)


def _seeds(graph: Graph, setting: Setting) -> list[Node]:
    """The products with the most rows; or else such norms, as in the graph of a model's last."""
    forward = sorted(ancestors(forward_results(graph, setting.forward_outputs)))
    for names in (("mm", "addmm"), ("rsqrt", "native_layer_norm", "_fused_rms_norm")):
        if found := [node for node in forward if op_name(node) in names and shape(node)]:
            rows = max((math.prod(shape(node)[:-1]) for node in found), key=hint)
            most = [node for node in found if same(math.prod(shape(node)[:-1]), rows)]
            return most if names[0] == "mm" else most[:1]  # norms may differ in their ranks
    return []


def _tokens(node: Node, dims: range) -> Rows:
    return Rows(tuple(dim for dim in dims if not same(shape(node)[dim], 1)))


def _may_run_in_tiles(region: Region, node: Node) -> bool:
    if node.target in (causal.FORWARD, causal.BACKWARD):  # they need the tokens in their order
        return region.placed[node].result == _tokens(node, range(0, 3, 2))
    parts_of = filter(is_tuple, node.all_input_nodes)
    return not roles.pin(node) and all(source in region.placed for source in parts_of)


def _blocks(graph: Graph, region: Region, setting: Setting) -> list[list[Node]]:
    """The region's nodes, block by block. Each attention is in a block of its own.

    A block ends where the fewest elements pass on to the next, in forward and in backward.
    """
    nodes = sorted(region.placed)
    forward = ancestors(forward_results(graph, setting.forward_outputs))
    backward = descendants(filter(roles.is_tangent, graph.nodes))
    steps = dict.fromkeys(nodes, 0)
    for half, step in ((forward, 1), (backward, -1)):
        order = sorted(half)
        place, change = {node: n for n, node in enumerate(order)}, [0] * (len(order) + 1)
        for node in (n for n in nodes if n in half and region.placed[n].result):
            last = max((place[user] for user in node.users if user in half), default=place[node])
            change[place[node]] += count(shape(node))
            change[last] -= count(shape(node))
        passing = list(accumulate(change))
        marks = (n for n, node in enumerate(order) if "attention" in op_name(node))
        for first, second in pairwise(marks):
            # Forward takes the last such place, and backward the first, which is its mirror image.
            cut = order[min(range(first, second)[::-step], key=passing.__getitem__)]
            if following := next((node for node in nodes if node > cut), None):
                steps[following] += step
    numbers = dict(zip(nodes, accumulate(steps.values()), strict=True))
    blocks: dict[int, list[Node]] = {}
    for node in nodes:  # the results of an op stay with it
        owner = next(filter(is_tuple, node.all_input_nodes), node)
        blocks.setdefault(numbers[owner], []).append(node)
    return list(blocks.values())
