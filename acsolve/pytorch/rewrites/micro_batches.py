"""Rewrite a whole step into one loop over micro-batches.

The rows are those of one of the step's inputs. They are followed through forward and backward, and
the gradients move into forward, so that nothing has to be recomputed. What does not depend on the
weights, such as a count of valid labels or a dropout mask, is computed first for the whole batch.
"""

from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice

import torch
from torch.fx import Graph, Node

from acsolve.pytorch.fx import roles
from acsolve.pytorch.fx.nodes import (
    ancestors,
    count,
    descendants,
    forward_results,
    has_weights,
    is_layer,
    is_tensor,
    shape,
    source_through,
    value,
    with_arguments,
)
from acsolve.pytorch.rewrites.advice import describe
from acsolve.pytorch.rewrites.contract import Rewritten, Setting, Split
from acsolve.pytorch.rewrites.editor import Editor, Unrecordable
from acsolve.pytorch.rewrites.loops.draws import separate_draws
from acsolve.pytorch.rewrites.loops.linearity import is_linear
from acsolve.pytorch.rewrites.loops.passes import BACKWARD, hoist_gradients, number_passes
from acsolve.pytorch.rewrites.loops.placement import place
from acsolve.pytorch.rewrites.loops.region import Region, follow
from acsolve.pytorch.rewrites.loops.rows import MIXES, Blocked, Rows
from acsolve.pytorch.rewrites.loops.splice import splice

_DECLINED = "The batch is not split"
_MOST_SEEDS = 3  # dimensions of inputs that are tried as the batch


def accepts(graph: Graph, setting: Setting) -> bool:
    return any(_seeds(graph, setting.parameters))


def apply(graph: Graph, setting: Setting) -> Rewritten:
    if obstacle := _obstacle(graph, setting):
        return Rewritten(declined=(f"{_DECLINED}: {obstacle}",))
    reasons = []
    for seed, rows in islice(_seeds(graph, setting.parameters), _MOST_SEEDS):
        try:
            return _split(Editor(graph), setting.forward_outputs, seed.name, rows)
        except Blocked as blocked:
            reasons.append(f"{describe(blocked.node)} {blocked.reason}")
        except Unrecordable as cause:
            reasons.append(str(cause))
    return Rewritten(declined=(f"{_DECLINED}: {reasons[0]}.",))


def _obstacle(graph: Graph, setting: Setting) -> str:
    """What rules out every choice of batch."""
    if any(map(roles.size_depends_on_data, graph.nodes)):
        return "one of its sizes depends on data."
    sizes = [count(shape(tangent)) for tangent in _tangents(graph)]
    # After a graph break, the other results are sure to get gradients.
    if sizes.count(1) != 1 or (len(sizes) > 1 and not setting.is_full_graph):
        return (
            "the graph does not return a single loss. Compile a function that returns one, with "
            "no graph break and no blocks."
        )
    return ""


def _tangents(graph: Graph) -> list[Node]:
    """The loss's comes first."""
    tangents = (node for node in graph.nodes if roles.is_tangent(node) and node.users)
    return sorted(tangents, key=lambda node: count(shape(node)))


def _seeds(graph: Graph, parameters: Collection[str]) -> Iterator[tuple[Node, Rows]]:
    """For the first two dimensions of each input, largest first, the first layer they reach."""
    given = (node for node in graph.find_nodes(op="placeholder") if is_tensor(node))
    inputs = [n for n in given if n.name not in parameters and not roles.is_backward_input(n)]
    inputs.sort(key=lambda node: -count(shape(node)))
    for node in inputs:
        for dim, size in enumerate(shape(node)[:2]):
            if count([size]) > 1 and (seed := _first_layer(node, Rows((dim,)))):
                yield seed


def _first_layer(start: Node, rows: Rows) -> tuple[Node, Rows] | None:
    pending, seen = deque([(start, rows)]), set()
    while pending:
        known, rows = pending.popleft()
        for user in known.users:
            if user in seen or roles.side(user).endswith("backward"):
                continue
            seen.add(user)
            try:
                result = place(user, known, rows).result
            except Blocked:
                continue
            if result and has_weights(user):
                return user, result
            pending += [(user, result)] if result else []
    return None


def _split(editor: Editor, forward_outputs: int, name: str, rows: Rows) -> Rewritten:
    graph = editor.graph
    seed = next(node for node in graph.nodes if node.name == name)
    separate_draws(editor)
    inputs = graph.find_nodes(op="placeholder")
    region, stuck = follow(editor, [seed], rows)
    forward = ancestors(forward_results(graph, forward_outputs))
    trunk = ancestors(filter(is_layer, forward))
    for blocked in (blocked for blocked in stuck if blocked.node in trunk):
        raise blocked
    hoist_gradients(editor, region, forward, _tangents(graph)[1:])
    forward = ancestors(forward_results(graph, forward_outputs))
    if any(number_passes(graph.nodes, region, forward).values()) or not region.constants:
        raise _coupling(
            region, number_passes(graph.nodes, region, forward, _tangents(graph)), stuck
        )
    if pinned := next((node for node in region.placed if roles.pin(node)), None):
        raise Blocked(pinned, f"must run exactly once, since {roles.pin(pinned)}")
    size = count([rows.count(seed)])
    region.remade = frozenset(graph.nodes)
    region.symbols = tuple(n for n in inputs if isinstance(n.meta.get("val"), torch.SymInt))
    (loop,) = splice(editor, region, forward_outputs).values()
    if len(region.constants) > 1:
        _add_other_gradients(editor, region, loop)
    return Rewritten(graph, (Split(f"The batch of {size}", size),))


def _add_other_gradients(editor: Editor, region: Region, loop: Node) -> None:
    """Have backward run the loop again for the results besides the loss, if they get gradients.

    Such a result, like the input of a head whose logits are deferred, seldom does.
    """
    graph, (one, *zeros) = editor.graph, region.constants
    # A gradient is the sum of what it is for the loss's tangent alone, and for the others alone.
    before = {product: _multiplied(product) for product in region.multiplied}
    twins = {zero: region.constants[zero] for zero in zeros}
    twins[one] = editor.record(one, torch.zeros_like, one)
    needed = descendants(region.constants) & ancestors(before.values())
    with graph.inserting_before(graph.output_node()):
        for node in sorted(needed - twins.keys()):
            twins[node] = editor.repeat(node, twins)
    again = twins[loop]
    again.args, again.kwargs = with_arguments(again, only_if=[twins[zero] for zero in zeros])
    for product, node in before.items():
        readers = list(product.users)
        editor.replace(
            product, editor.record(twins[node], torch.add, product, twins[node]), readers
        )
    editor.sort()


def _multiplied(product: Node) -> Node:
    return source_through(product, ("_to_copy",)).all_input_nodes[0]


def _coupling(region: Region, passes: dict[Node, int], stuck: list[Blocked]) -> Blocked:
    """Why one pass over the rows is not enough, even if the tangent is known from the start."""
    needed = ancestors(region.placed)
    for blocked in stuck:
        if blocked.node in needed:
            return blocked
    for node, number in passes.items():
        if number % BACKWARD > 0:
            sums = (n for n in ancestors([node]) if n in passes and not region.placed[n].result)
            return Blocked(max(sums, default=node), MIXES)
    scaled = descendants(filter(roles.is_tangent, needed)) & needed
    for node in sorted(node for node in scaled if node.op == "call_function"):
        if is_tensor(node) and value(node).dtype == torch.float16:
            return Blocked(node, "is in float16, which underflows without the loss scale")
        if not is_linear(node, scaled):
            return Blocked(node, "is not known to be proportional to the loss's gradient")
    return Blocked(region.seed, "has a gradient that cannot be computed in forward")
