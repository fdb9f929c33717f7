"""Replace a region by one loop for each of its passes."""

from collections.abc import Sequence

from torch.fx import Node

from acsolve.pytorch.fx.roles import reachable
from acsolve.pytorch.rewrites.chunking.body import BodyBuilder
from acsolve.pytorch.rewrites.chunking.boundary import LoopBoundary, restore
from acsolve.pytorch.rewrites.chunking.editor import Editor
from acsolve.pytorch.rewrites.chunking.loop import chunk_loop
from acsolve.pytorch.rewrites.chunking.nodes import Size, shape, value
from acsolve.pytorch.rewrites.chunking.program import write
from acsolve.pytorch.rewrites.chunking.region import Region


def splice(
    editor: Editor, region: Region, passes: dict[Node, int], results: Sequence[Node]
) -> dict[int, Node]:
    """The new loops by pass. `passes` is in the graph's order, and `results` are forward's."""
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
            loops[number] = _add_loop(editor, region, nodes, exits, results)
    editor.prune(passes)
    editor.sort()
    return loops


def _needed(region: Region, passes: dict[Node, int], exits: list[Node]) -> set[Node]:
    """A pass computes large values again, but reads the small ones that an earlier pass gave."""

    def recomputed(node: Node) -> list[Node]:
        by_row = (given for given in node.all_input_nodes if region.feeds_by_row(given, node))
        return [x for x in by_row if region.is_large(x) or passes[x] == passes[exits[0]]]

    return reachable(exits, recomputed)


def _add_loop(
    editor: Editor, region: Region, nodes: list[Node], exits: list[Node], results: Sequence[Node]
) -> Node:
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
    totals = editor.record(exits[0], chunk_loop, *inputs, shapes, program, 1, False, dynamic)
    for node, total in zip(exits, totals, strict=True):
        rows, returned = region.placed[node].result, node in results
        whole = editor.record(node, lambda t: restore(t, node, rows, returned), total)  # noqa: B023
        editor.replace(node, whole, [user for user in node.users if user not in region.placed])
    return totals[0].args[0]  # type: ignore[no-any-return]
