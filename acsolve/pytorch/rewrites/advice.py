"""Sentences that say why something is not chunked, and what the user can change."""

import re

from torch.fx import Graph, Node

from acsolve.pytorch import compat
from acsolve.pytorch.fx.nodes import is_layer, op_name, value
from acsolve.pytorch.fx.roles import source_line
from acsolve.pytorch.fx.values import Layout
from acsolve.pytorch.rewrites.loops.rows import LEAVES, MIXES, NO_RULE, RANDOM, Blocked

_LOSSES = re.compile(r"log_softmax|nll_loss|logsumexp|binary_cross_entropy|mse_loss")
_FIND_THE_BREAK = "TORCH_LOGS=graph_breaks shows where"
_CHANGES = {
    MIXES: "Reduce over the classes before that op, so that it gets one value for each row.",
    NO_RULE: "Write it with pointwise ops, reductions, softmax, gather or matrix products.",
    RANDOM: "Apply it before the widening op, or draw its mask first and multiply by that.",
}


def describe(node: Node) -> str:
    """Such as `aten.mm (f32[2048, 16384], model.py:12)`."""
    original = node.meta.get("original_aten", node.target)
    details = [str(Layout.of(value(node)))] if hasattr(node.meta.get("val"), "shape") else []
    details += filter(None, [source_line(node)])
    name = getattr(original, "overloadpacket", original)
    return f"{name} ({', '.join(details)})" if details else str(name)


def for_blocked(seed: str, blocked: Blocked, forward_outputs: int) -> str:
    node, reason = blocked.node, blocked.reason
    if reason != LEAVES:
        change = _CHANGES.get(reason, "Keep that op away from the large values.")
        return f"{seed} is not chunked: {describe(node)} {reason}. {change}"
    if node not in compat.tree_leaves(node.graph.output_node().args)[:forward_outputs]:
        return (
            f"{seed} is not chunked: {describe(node)} is the gradient of an input just as large. "
            "Detach that input, or compute it inside the compiled function."
        )
    return (
        f"{seed} is not chunked: the graph returns {describe(node)} whole. Return only the loss, "
        "not the logits: for a Hugging Face model, compile a module that returns "
        "`model(**batch).loss`. If you already do, a graph break comes before the loss, and "
        f"{_FIND_THE_BREAK}."
    )


def for_logits_as_input(graph: Graph) -> tuple[str, ...]:
    """For a graph that is a loss and nothing else."""
    if any(map(is_layer, graph.nodes)):
        return ()
    names = ((node, f"{op_name(node)} {node.meta.get('original_aten')}") for node in graph.nodes)
    losses = [node for node, name in names if _LOSSES.search(name)]
    return tuple(
        f"{describe(loss)} is not chunked: its scores are an input of the graph, so they already "
        "exist whole. Compile the last layer and the loss together; if you do, a graph break "
        f"comes between them, and {_FIND_THE_BREAK}."
        for loss in losses[:1]
    )
