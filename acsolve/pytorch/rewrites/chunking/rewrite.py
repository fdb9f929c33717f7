"""The two entry points: `find` rewrites a copy of the graph, and `apply` gives it a chunk count."""

from dataclasses import dataclass, field

from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from acsolve.core.errors import InputError
from acsolve.pytorch import compat
from acsolve.pytorch.costs.pricing import Pricing
from acsolve.pytorch.fx.roles import LOOP_KEY
from acsolve.pytorch.fx.values import Layout
from acsolve.pytorch.rewrites.chunking import advice
from acsolve.pytorch.rewrites.chunking.compat import (
    UnsupportedOperatorException,
    inductor_decompositions,
)
from acsolve.pytorch.rewrites.chunking.editor import Editor, Unrecordable
from acsolve.pytorch.rewrites.chunking.expansions import Expansion, simplify
from acsolve.pytorch.rewrites.chunking.indexing import cross_rows
from acsolve.pytorch.rewrites.chunking.loop import chunk_loop
from acsolve.pytorch.rewrites.chunking.nodes import (
    ancestors,
    forward_results,
    hint,
    value,
    with_arguments,
)
from acsolve.pytorch.rewrites.chunking.passes import BACKWARD, hoist_gradients, number_passes
from acsolve.pytorch.rewrites.chunking.pricing import price_loops
from acsolve.pytorch.rewrites.chunking.region import grow
from acsolve.pytorch.rewrites.chunking.rows import Blocked, Mixes
from acsolve.pytorch.rewrites.chunking.seeds import Choice, Seed, find_seeds
from acsolve.pytorch.rewrites.chunking.splice import splice

# These say that a graph cannot be rewritten. Any other error is our own fault, and is raised.
CANNOT_CHUNK = (
    Unrecordable,
    GuardOnDataDependentSymNode,
    UnsupportedOperatorException,
    *compat.NEEDS_DATA,
)


@dataclass(frozen=True)
class ChunkedRegion:
    seed: str  # the op that makes the large values, for display
    rows: int
    bytes: int  # of the largest value that no longer exists whole
    forward_passes: int
    backward_passes: int  # 0 if forward computes the gradients

    @property
    def summary(self) -> str:
        form = (
            "recomputed in backward"
            if self.backward_passes
            else "with no recomputation in backward"
        )
        passes = f" in {self.forward_passes} passes" if self.forward_passes > 1 else ""
        return f"{self.seed} is chunked over its {self.rows} rows{passes}, {form}."


@dataclass(frozen=True)
class Chunkable:
    """What `find` found in a joint graph."""

    regions: tuple[ChunkedRegion, ...] = ()
    declined: tuple[str, ...] = ()  # for each region left whole: what blocks it, and what to change
    graph: Graph | None = field(default=None, repr=False)  # rewritten, with one chunk in each loop

    @property
    def rows(self) -> int:
        """The most chunks that make sense."""
        return max((region.rows for region in self.regions), default=1)


def find(joint: GraphModule, num_fwd_outputs: int) -> Chunkable:
    """What can be chunked in a joint graph, which stays as it is, and why the rest cannot."""
    original = joint.graph
    seeds = find_seeds(original, ancestors(forward_results(original, num_fwd_outputs)))
    if not seeds:
        return Chunkable(declined=advice.for_logits_as_input(original))
    graph, regions = original, []
    declined: dict[str, str] = {}
    remaining = {seed.name for seed in seeds}
    for seed in seeds:
        if seed.name not in remaining:
            continue
        try:
            graph, region = _chunk(graph, num_fwd_outputs, seed)
        except Blocked as blocked:
            # A layer that only leads into a chunked loss is nothing for the user to change.
            if blocked.node.target is not chunk_loop:
                declined[seed.name] = advice.for_blocked(seed.label, blocked, num_fwd_outputs)
        except CANNOT_CHUNK as error:
            declined[seed.name] = advice.for_failure(seed.label, error)
        else:
            regions.append(region)
            remaining &= {node.name for node in graph.nodes} - {seed.name}
    reasons = dict.fromkeys(reason for name, reason in declined.items() if name in remaining)
    return Chunkable(tuple(regions), tuple(reasons), graph if regions else None)


def apply(
    joint: GraphModule,
    num_fwd_outputs: int,
    chunkable: Chunkable,
    chunks: int,
    *,
    fused: bool = False,
) -> GraphModule:
    """A copy of `joint` whose regions run in `chunks` chunks, or one for each row if that is fewer.

    With `fused`, Inductor compiles the loops' bodies.
    """
    if chunks < 1:
        raise InputError(f"the number of chunks must be at least 1, not {chunks}")
    return as_module(joint, chunkable.graph or joint.graph, chunks, fused)


def as_module(joint: GraphModule, rewritten: Graph, chunks: int, fused: bool) -> GraphModule:
    """A copy of a graph that was rewritten from `joint`, ready to be lowered."""
    editor = Editor(rewritten)
    if fused:
        editor.decompose_additions(inductor_decompositions())
    graph = editor.graph
    for loop in graph.find_nodes(op="call_function", target=chunk_loop):
        loop.args, loop.kwargs = with_arguments(loop, chunks=chunks, fused=fused)
        loop.meta[LOOP_KEY] = True
    module: GraphModule = compat.make_graph_module(joint, graph)
    module.meta.update(joint.meta)
    return module


def set_count(loop: Node, chunks: int) -> None:
    """Give a copy of a loop its number of chunks."""
    loop.args, loop.kwargs = with_arguments(loop, chunks=chunks)


def _chunk(graph: Graph, forward_outputs: int, seed: Seed) -> tuple[Graph, ChunkedRegion]:
    """Try each dimension of the seed; then each again, allowing extra passes over the rows."""
    obstacles: list[Blocked] = []
    for ways in ((simplify,), (simplify, cross_rows)):
        for choice in seed.choices:
            try:
                return _chunk_along(Editor(graph), forward_outputs, seed, choice, ways)
            except Mixes as mixes:
                obstacles.append(mixes)
            except Blocked as blocked:
                if not obstacles:
                    raise
                obstacles.append(blocked)
    raise obstacles[len(seed.choices)]


def _chunk_along(
    editor: Editor, forward_outputs: int, seed: Seed, choice: Choice, ways: tuple[Expansion, ...]
) -> tuple[Graph, ChunkedRegion]:
    graph = editor.graph
    start = next(node for node in graph.nodes if node.name == seed.name)
    region = grow(editor, start, choice.rows, choice.narrow, *ways)
    results = forward_results(graph, forward_outputs)
    hoist_gradients(editor, region, ancestors(results))
    sizes = [
        Layout.of(value(node)).touched_bytes for node in region.placed if region.is_large(node)
    ]
    loops = splice(editor, region, number_passes(graph.nodes, region, ancestors(results)), results)
    graph.lint()
    price_loops(graph, 1, Pricing())  # raises now, if a body cannot run
    backward = sum(number >= BACKWARD for number in loops)
    rows = hint(choice.rows.count(start))
    return graph, ChunkedRegion(seed.label, rows, max(sizes), len(loops) - backward, backward)
