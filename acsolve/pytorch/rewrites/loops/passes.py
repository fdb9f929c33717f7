"""Decide in which pass over the rows each op of a region runs.

An op that needs a result of all the rows, or the tangent, waits for a later pass, which computes
the large values again. A scalar loss avoids that: its gradients are proportional to one number, so
forward computes them as if that number were 1, and backward multiplies.
"""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor
from torch.fx import Node

from acsolve.pytorch.fx.nodes import ancestors, descendants, is_fixed, is_tensor, same, shape, value
from acsolve.pytorch.fx.roles import is_backward_input, is_tangent
from acsolve.pytorch.rewrites.editor import Editor
from acsolve.pytorch.rewrites.loops.linearity import is_linear
from acsolve.pytorch.rewrites.loops.region import Region

BACKWARD = 1_000_000  # the number of backward's first pass


def number_passes(
    nodes: Iterable[Node], region: Region, forward: set[Node], constants: Collection[Node] = ()
) -> dict[Node, int]:
    """The first pass in which each op of the region can run, were `constants` known at once."""
    passes: dict[Node, int] = {}
    ready: dict[Node, int] = {}  # the first pass that can read a node's whole value
    for node in nodes:
        if node in region.placed:
            waits = (
                passes[operand] if region.feeds_by_row(operand, node) else ready[operand]
                for operand in node.all_input_nodes
            )
            passes[node] = max(waits, default=0)
            ready[node] = passes[node] + 1
        elif node in constants or node.op == "placeholder":
            ready[node] = BACKWARD * (is_backward_input(node) and node not in constants)
        else:
            late = node not in forward and is_fixed(node)
            ready[node] = max([BACKWARD * late, *map(ready.__getitem__, node.all_input_nodes)])
    return passes


def hoist_gradients(
    editor: Editor, region: Region, forward: set[Node], others: Collection[Node] = ()
) -> None:
    """Make the region's gradients independent of the tangent, if they then fit into forward.

    They are then those that it has if the `others` among the tangents are zero.
    """
    needed = ancestors(region.placed)
    nodes = [node for node in editor.graph.nodes if node in needed]
    others = [node for node in others if node in needed]
    tangents = descendants(node for node in nodes if is_tangent(node) and node not in others)
    # The tangent itself comes first. A later factor, such as tangent / count, may be infinite.
    for factor in (node for node in nodes if node in tangents and _is_number(node)):
        if factor in region.placed:
            continue
        passes = number_passes(nodes, region, forward, sources := [factor, *others])
        last = max((number for node, number in passes.items() if node in forward), default=0)
        if max(passes.values()) > last:
            continue
        scaled = descendants(sources) & needed
        between = [node for node in nodes if node in scaled and node not in sources]
        # float16 gradients underflow without the loss scale, which arrives in the tangent.
        if all(is_linear(node, scaled) and value(node).dtype != torch.float16 for node in between):
            if between:
                _factor_out(editor, region, sources, between)
            return


def _is_number(node: Node) -> bool:
    if not is_tensor(node):
        return False
    return value(node).is_floating_point() and all(same(size, 1) for size in shape(node))


def _factor_out(editor: Editor, region: Region, sources: list[Node], between: list[Node]) -> None:
    region.scaled = frozenset(between)
    for node in between:
        if readers := [user for user in node.users if user not in region.scaled]:
            region.multiplied.append(editor.record(node, _scale, node, sources[0]))
            editor.replace(node, region.multiplied[-1], readers)
    for source in sources:
        like, fill = value(source), torch.ones if source is sources[0] else torch.zeros
        constant = editor.record(between[0], fill, like.shape, dtype=like.dtype, device=like.device)
        editor.replace(source, constant, [user for user in source.users if user in region.scaled])
        region.constants[constant] = source
        region.rename({source: constant})


def _scale(gradient: Tensor, factor: Tensor) -> Tensor:
    return (gradient * (factor.reshape(()) if factor.dim() else factor)).to(gradient.dtype)
