"""Rewrite a whole step into one loop over micro-batches.

The rows are those of one of the step's inputs. They are followed through forward and backward, and
the gradients move into forward, so that nothing has to be recomputed. What does not depend on the
weights, such as a count of valid labels or a dropout mask, is computed first for the whole batch.
"""

import sys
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
    is_layer,
    is_tensor,
    is_tuple,
    op_name,
    shape,
    value,
)
from acsolve.pytorch.fx.values import SYMBOLIC
from acsolve.pytorch.rewrites.advice import describe
from acsolve.pytorch.rewrites.contract import Rewritten, Setting, Split
from acsolve.pytorch.rewrites.editor import Editor, Unrecordable
from acsolve.pytorch.rewrites.loops.draws import separate_draws
from acsolve.pytorch.rewrites.loops.expansions import expand, simplify
from acsolve.pytorch.rewrites.loops.linearity import is_linear
from acsolve.pytorch.rewrites.loops.passes import BACKWARD, hoist_gradients, number_passes
from acsolve.pytorch.rewrites.loops.placement import place
from acsolve.pytorch.rewrites.loops.region import Region
from acsolve.pytorch.rewrites.loops.rows import MIXES, Blocked, Rows
from acsolve.pytorch.rewrites.loops.splice import splice

_DECLINED = "The batch is not split"
_MOST_SEEDS = 3  # dimensions of inputs that are tried as the batch
_MOST_SWEEPS = 20


def accepts(graph: Graph, setting: Setting) -> bool:
    return any(_seeds(graph, setting.parameters))


def apply(graph: Graph, setting: Setting) -> Rewritten:
    if obstacle := _obstacle(graph):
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


def _obstacle(graph: Graph) -> str:
    """What rules out every choice of batch."""
    tangents = [node for node in graph.nodes if roles.is_tangent(node) and node.users]
    if any(isinstance(node.meta.get("val"), SYMBOLIC) for node in graph.nodes):
        return "its sizes are dynamic. Pad the inputs to a few sizes, and pass dynamic=False."
    if len(tangents) != 1 or count(shape(tangents[0])) != 1:
        return (
            "the graph returns more than one number that has a gradient. Compile a function that "
            "returns only the loss, with no graph break and no blocks."
        )
    return ""


def _seeds(graph: Graph, parameters: Collection[str]) -> Iterator[tuple[Node, Rows]]:
    """For the first two dimensions of each input, largest first, the first layer they reach."""
    given = (node for node in graph.find_nodes(op="placeholder") if is_tensor(node))
    inputs = [n for n in given if n.name not in parameters and not roles.is_backward_input(n)]
    inputs.sort(key=lambda node: (value(node).requires_grad, -count(shape(node))))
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
            if result and _has_weights(user):
                return user, result
            pending += [(user, result)] if result else []
    return None


def _has_weights(node: Node) -> bool:
    return is_layer(node) or op_name(node) == "embedding"


def _split(editor: Editor, forward_outputs: int, name: str, rows: Rows) -> Rewritten:
    graph = editor.graph
    seed = next(node for node in graph.nodes if node.name == name)
    separate_draws(editor)
    for _ in range(_MOST_SWEEPS):
        region = Region(seed, rows, narrow=sys.maxsize, remade=frozenset(graph.nodes))
        if (stuck := _spread(editor, region, forward_outputs)) is not None:
            break
    else:
        raise Blocked(seed, "leads to more ops than the search follows")
    results = forward_results(graph, forward_outputs)
    hoist_gradients(editor, region, ancestors(results))
    passes = number_passes(graph.nodes, region, ancestors(results))
    if any(passes.values()) or region.tangent is None:
        tangent = next(node for node in graph.nodes if roles.is_tangent(node) and node.users)
        passes = number_passes(graph.nodes, region, ancestors(results), tangent)
        raise _coupling(region, passes, stuck)
    if pinned := next((node for node in region.placed if roles.pin(node)), None):
        raise Blocked(pinned, f"must run exactly once, since {roles.pin(pinned)}")
    size = count([rows.count(seed)])
    splice(editor, region, forward_outputs)
    return Rewritten(graph, (Split(f"The batch of {size}", size),))


def _spread(editor: Editor, region: Region, forward_outputs: int) -> list[Blocked] | None:
    """Place each op that follows from a weight and has the rows. Gives those that cannot be.

    None means that some ops were expanded on the way, so that the placements are out of date.
    """
    nodes = editor.graph.nodes
    learned = (
        n for n in nodes if n.op == "placeholder" and is_tensor(n) and value(n).requires_grad
    )
    starts = (*learned, *filter(roles.is_tangent, nodes), *filter(_has_weights, nodes))
    given = set(nodes) - descendants(starts)
    forward = ancestors(forward_results(editor.graph, forward_outputs))
    trunk = ancestors(filter(is_layer, forward))
    pending, stuck, changed = deque([(region.seed, region.seed, region.rows)]), [], False
    while pending:
        node, known, rows = pending.popleft()
        if node.op != "call_function" or node in given or node in region.placed:
            continue
        if node._erased or known._erased:
            continue
        try:
            placement = region.placed[node] = place(node, known, rows)
        except Blocked as blocked:
            if expand(editor, node, known, rows, simplify):
                changed = True
                pending += [(user, known, rows) for user in known.users]
            elif known is not node:
                if node in trunk:
                    raise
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
