"""Run a large loss a chunk of rows at a time, so that its logits never exist whole."""

from torch.fx import Graph

from acsolve.pytorch.fx.nodes import ancestors, forward_results, hint, value
from acsolve.pytorch.fx.values import Layout
from acsolve.pytorch.rewrites import advice
from acsolve.pytorch.rewrites.contract import Rewritten, Setting, Split
from acsolve.pytorch.rewrites.editor import Editor, Unrecordable
from acsolve.pytorch.rewrites.loops.expansions import Expansion, simplify
from acsolve.pytorch.rewrites.loops.indexing import cross_rows
from acsolve.pytorch.rewrites.loops.loop import chunk_loop
from acsolve.pytorch.rewrites.loops.passes import BACKWARD, hoist_gradients
from acsolve.pytorch.rewrites.loops.pricing import check_loops
from acsolve.pytorch.rewrites.loops.region import grow
from acsolve.pytorch.rewrites.loops.rows import Blocked, Mixes
from acsolve.pytorch.rewrites.loops.seeds import Choice, Seed, find_seeds
from acsolve.pytorch.rewrites.loops.splice import splice


def accepts(graph: Graph, setting: Setting) -> bool:
    return bool(find_seeds(graph, setting.forward_outputs) or advice.for_logits_as_input(graph))


def apply(original: Graph, setting: Setting) -> Rewritten:
    if not (seeds := find_seeds(original, setting.forward_outputs)):
        return Rewritten(declined=advice.for_logits_as_input(original))
    graph, splits = original, []
    declined: dict[str, str] = {}
    remaining = {seed.name for seed in seeds}
    for seed in seeds:
        if seed.name not in remaining:
            continue
        label = advice.describe(next(node for node in original.nodes if node.name == seed.name))
        try:
            graph, split = _chunk(graph, setting.forward_outputs, seed)
        except Blocked as blocked:
            # A layer that only leads into a chunked loss is nothing for the user to change.
            if blocked.node.target is not chunk_loop:
                declined[seed.name] = advice.for_blocked(label, blocked, setting.forward_outputs)
        except Unrecordable as cause:
            declined[seed.name] = f"{label} is not chunked: {cause}."
        else:
            splits.append(split._replace(label=f"{label} {split.label}"))
            remaining &= {node.name for node in graph.nodes} - {seed.name}
    check_loops(graph)
    reasons = dict.fromkeys(reason for name, reason in declined.items() if name in remaining)
    return Rewritten(graph if splits else None, tuple(splits), tuple(reasons))


def _chunk(graph: Graph, forward_outputs: int, seed: Seed) -> tuple[Graph, Split]:
    """Try each dimension of the seed; then each again, allowing extra passes over the rows."""
    obstacles: list[Blocked] = []
    for ways in ((simplify,), (simplify, cross_rows)):
        for choice in seed.choices:
            try:
                return _chunk_along(Editor(graph), forward_outputs, seed, choice, ways)
            except Blocked as blocked:
                if not (obstacles or isinstance(blocked, Mixes)):
                    raise
                obstacles.append(blocked)
    raise obstacles[len(seed.choices)]


def _chunk_along(
    editor: Editor, forward_outputs: int, seed: Seed, choice: Choice, ways: tuple[Expansion, ...]
) -> tuple[Graph, Split]:
    start = next(node for node in editor.graph.nodes if node.name == seed.name)
    region = grow(editor, start, choice.rows, choice.narrow, *ways)
    hoist_gradients(editor, region, ancestors(forward_results(editor.graph, forward_outputs)))
    size = max(Layout.of(value(n)).touched_bytes for n in region.placed if region.is_large(n))
    loops, rows = splice(editor, region, forward_outputs), hint(choice.rows.count(start))
    forward = sum(number < BACKWARD for number in loops)
    passes = f" in {forward} passes" if forward > 1 else ""
    backward = "recomputed" if forward < len(loops) else "with no recomputation"
    label = f"is chunked over its {rows} rows{passes}, {backward} in backward."
    return editor.graph, Split(label, rows, size)
