"""A live graph and its printed text go through one lowering, and each variant is a pure value."""

import pytest
import torch
import torch.nn.functional as F

import acsolve
from acsolve.core.schedule import plain_schedule
from acsolve.planning.variants import Variant
from acsolve.pytorch import compat
from acsolve.pytorch.capture.joint import Joint, Origin
from acsolve.pytorch.costs.pricing import Pricing
from acsolve.pytorch.executors.emit import emit
from acsolve.pytorch.extraction.extract import plain_graph, work_of
from acsolve.pytorch.rewrites.loops.loop import chunk_loop


def traced(function, *inputs, fused=False):
    """The joint graph as PyTorch prints it, and as a `Joint`."""
    found = []

    def partition(module, given, *, num_fwd_outputs, **_):
        text = module.print_readable(False, include_stride=True, include_device=True)
        found.extend((text, Joint.of(module, num_fwd_outputs, Origin(), "cpu", fused)))
        return emit(
            found[1].extraction(probing=False), plain_schedule(found[1].graph(probing=False))
        )

    backend = compat.aot_autograd(
        fw_compiler=compat.boxed_nop, partition_fn=partition, keep_inference_input_mutations=True
    )
    torch.compile(function, backend=backend)(*inputs)
    return found


def learned(*shape):
    return torch.ones(shape, requires_grad=True)


def op(graph, name):
    return next(op for op in graph.ops if op.name == name)


class EarlyGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(gradient := x.cos())
        return (x * gradient).sum()

    @staticmethod
    def backward(context, _):
        return context.saved_tensors[0]


def early_gradient(x, w, state):
    return EarlyGradient.apply(x) + w.sin().sum()


def mutation(x, w, state):
    y = (x @ w + state).sin()
    state.add_(y.detach())
    return y.sum()


def draws(x, w, state):
    return (torch.rand_like(state) * (x @ w) * torch.rand_like(state)).sum()


def shared_gradient(x, w, state):
    return (x + w).t().sin().max(0).values.sum()


@pytest.mark.parametrize("function", [early_gradient, mutation, draws, shared_gradient])
def test_a_printed_graph_is_lowered_as_the_live_one_is(function, tmp_path):
    text, joint = traced(function, learned(8, 8), learned(8, 8), torch.ones(8, 8))
    (tmp_path / "joint.txt").write_text(text)
    printed, live = acsolve.load(tmp_path / "joint.txt"), joint.graph(probing=False)

    def content(graph):
        ops = [(o.name, o.reads, o.writes, o.after, o.pinned, o.cost, o.flops) for o in graph.ops]
        return ops, [(b.name, b.size, b.kept, b.type) for b in graph.buffers]

    assert content(printed) == content(live)
    if function is mutation:
        assert printed.ops.index(op(printed, "old_primals_3")) in op(printed, "copy_").after
    if function is early_gradient:
        assert op(printed, "accumulate_grad").reads == op(printed, "cos").writes


@pytest.mark.parametrize("in_place", [False, True])
def test_an_extraction_knows_its_inputs_results_and_gradients(in_place):
    def function(x, state, w):
        y = (x @ w).sin().exp() * 2
        state.add_(1)
        return y.sum(0), y.sum()

    _, joint = traced(function, torch.ones(2, 3), torch.ones(7), learned(3, 5))
    found = joint.extraction(Variant(in_place=in_place))

    def types(buffers):
        return [None if b is None else found.graph.buffers[b].type for b in buffers]

    assert bool(found.overwrites) == in_place
    assert types(found.inputs) == ["f32[2, 3]", "f32[3, 5]", "f32[7]"]  # in the order of first use
    assert types(found.gradients) == [None, "f32[3, 5]", None]
    assert types(found.results) == ["f32[5]", "f32[]"]
    assert (found.places, found.result_places) == ((0, 1, 2), (0, 1))


def test_asking_for_one_count_of_chunks_changes_no_other():
    def loss(x, w, labels):
        return F.cross_entropy(x @ w, labels)

    _, joint = traced(loss, learned(256, 8), learned(8, 320), torch.zeros(256, dtype=torch.long))
    few, many = joint.extraction(Variant(4)), joint.extraction(Variant(64))
    for found, chunks in ((few, 4), (many, 64)):
        forward, _ = emit(found, plain_schedule(found.graph))
        [loop] = forward.graph.find_nodes(op="call_function", target=chunk_loop)
        assert loop.args[5] == chunks
    assert joint.graph(Variant(4)) is few.graph and few.graph.buffers == many.graph.buffers
    scratch = [op(found.graph, loop.name).scratch for found in (few, many)]
    assert scratch[0] > 10 * scratch[1]


def test_a_fused_graph_has_the_same_ops_at_every_size():
    tokens = torch.zeros(8, dtype=torch.long)
    torch._dynamo.mark_dynamic(tokens, 0)
    _, joint = traced(lambda t, w: F.embedding(t, w).sum(), tokens, learned(64, 4), fused=True)
    [symbol] = joint.shapes.traced
    small, large = joint.graph(probing=False), joint.graph(sizes={symbol: 800})
    assert [op.name for op in small.ops] == [op.name for op in large.ops]
    assert [graph.buffers[0].size for graph in (small, large, joint.graph(probing=False))] == [
        64,
        6400,
        64,
    ]


def test_a_graph_with_no_backward_keeps_what_it_returns():
    def function(x):
        return torch.cat([x.sin(), torch.rand_like(x)]).exp()[:1]

    module = torch.fx.experimental.proxy_tensor.make_fx(function, tracing_mode="fake")
    module = module(torch.ones(10))
    graph = plain_graph(module, probing=False)
    assert graph.boundary is None
    assert [(b.name, b.size) for b in graph.buffers if b.kept] == [("exp", 80)]
    work, returned = work_of(module, Pricing())
    assert (work.scratch, work.kernels, returned) == (80, 4, 80)
