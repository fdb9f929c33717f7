"""Trace a step with CUDA's kernels, and ask PyTorch's own partitioner what it would save."""

from dataclasses import replace
from functools import cache
from unittest.mock import patch

import torch
from torch import fx
from torch._functorch import partitioners

from acsolve import Graph
from acsolve.pytorch import compat
from acsolve.pytorch.rehearsal import rehearse
from experiments.corpus import models

# Denser at the low end, where the lowest peaks lie.
BUDGETS = [(step / 20) ** 1.5 for step in range(21)]


def capture(name: str) -> tuple[Graph, set[frozenset[int]]]:
    """The step's graph, and the buffers that PyTorch saves under each of `BUDGETS`."""
    torch.compiler.reset()
    torch.backends.cuda.enable_cudnn_sdp(False)  # the null GPU has only the other kernels
    model, inputs = models.build(name)
    (traced,) = rehearse(model, *inputs, cost="h100", device="cuda").joints
    found = traced.extraction()
    copied, copies = fx.Graph(), {}
    copied.output(copied.graph_copy(found.joint.graph, copies))
    joint, saved = compat.make_graph_module(found.joint, copied), set()
    for nodes in partitions(joint, found.forward_outputs):
        facts = (found.facts[node] for node, copy in copies.items() if copy in nodes)
        saved.add(frozenset(found.lowering.buffers_behind(facts)))
    # A source line names a file on the machine that captured it.
    ops = tuple(replace(op, source="") for op in found.graph.ops)
    return replace(found.graph, name=name, ops=ops), saved


def partitions(joint: fx.GraphModule, forward_outputs: int) -> list[set[fx.Node]]:
    compat.default_saved_nodes(joint, forward_outputs)  # marks the nodes as the partitioner does
    sides = partitioners.classify_nodes(joint, [], forward_outputs)
    cuts, min_cut = {}, partitioners.solve_min_cut

    def remembered(graph, info, options, dont_ban=()):
        """Every budget begins with the same three cuts."""
        if (key := (repr(options), frozenset(dont_ban))) not in cuts:
            cuts[key] = min_cut(graph, info, options, dont_ban or None)
        return cuts[key]

    with (
        patch.object(partitioners, "solve_min_cut", remembered),
        patch.object(partitioners, "estimate_runtime", cache(partitioners.estimate_runtime)),
    ):
        return [set(partitioners.choose_saved_values_set(joint.graph, sides, b)) for b in BUDGETS]
