"""Replace a region by one loop for each of its passes."""

from functools import partial

from torch.fx import Node

from acsolve.pytorch.fx.nodes import Size, ancestors, forward_results, shape, value
from acsolve.pytorch.fx.roles import reachable
from acsolve.pytorch.rewrites.editor import Editor
from acsolve.pytorch.rewrites.loops.body import BodyBuilder
from acsolve.pytorch.rewrites.loops.boundary import LoopBoundary, restore
from acsolve.pytorch.rewrites.loops.loop import chunk_loop
from acsolve.pytorch.rewrites.loops.passes import number_passes
from acsolve.pytorch.rewrites.loops.program import write
from acsolve.pytorch.rewrites.loops.region import Region


def splice(editor: Editor, region: Region, forward_outputs: int) -> dict[int, Node]:
    """The new loops, by the number of their pass."""
    forward = ancestors(forward_results(editor.graph, forward_outputs))
    passes = number_passes(editor.graph.nodes, region, forward)
    loops = {}
    # The last pass goes first. What its loop then reads of the region, an earlier pass must give.
    for number in sorted(set(passes.values()), reverse=True):
        exits = [
            node
            for node in passes
            if passes[node] == number and any(user not in passes for user in node.users)
        ]
        if exits:
            needed = _needed(region, passes, exits)
            nodes = [node for node in passes if node in needed]
            loops[number] = _add_loop(editor, region, nodes, exits)
    editor.prune(passes)
    editor.sort()
    return loops


def _needed(region: Region, passes: dict[Node, int], exits: list[Node]) -> set[Node]:
    """A pass computes large values again, but reads the small ones that an earlier pass gave."""

    def recomputed(node: Node) -> list[Node]:
        by_row = (given for given in node.all_input_nodes if region.feeds_by_row(given, node))
        return [x for x in by_row if region.is_large(x) or passes[x] == passes[exits[0]]]

    return reachable(exits, recomputed)


def _add_loop(editor: Editor, region: Region, nodes: list[Node], exits: list[Node]) -> Node:
    body = BodyBuilder(region, LoopBoundary(editor, exits[0], value(region.seed).device), nodes)
    program = write(body.finish(exits))
    length = region.rows.count(region.seed)
    shapes: list[Size] = []
    for node in exits:
        rows = region.placed[node].result
        shapes += [length, *rows.row_shape(node)] if rows else shape(node)
    inputs = [list(body.split), list(body.whole), list(body.sizes)]
    sizes = (size for node in (*body.split, *body.whole) for size in shape(node))
    dynamic = bool(body.sizes) or not all(isinstance(size, int) for size in sizes)
    totals = editor.record(exits[0], chunk_loop, *inputs, shapes, program, 1, False, dynamic, [])
    for node, total in zip(exits, totals, strict=True):
        rows = region.placed[node].result
        whole = editor.record(node, partial(restore, node=node, rows=rows), total)
        editor.replace(node, whole, [user for user in node.users if user not in region.placed])
    return totals[0].args[0]  # type: ignore[no-any-return]
