import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import acsolve
from acsolve.pytorch import compat
from acsolve.pytorch.check import measure
from acsolve.pytorch.costs.pricing import Pricing
from acsolve.pytorch.explain import report
from acsolve.pytorch.fx import roles
from acsolve.pytorch.rewrites import REWRITES
from acsolve.pytorch.rewrites.contract import Setting, attempt
from acsolve.pytorch.rewrites.loops.loop import loops_in
from acsolve.pytorch.rewrites.loops.pricing import loop_call, loop_work
from tests.pytorch.rewrites.losses import CASES
from tests.pytorch.rewrites.steps import assert_like_eager, chunks_of, train, usage


def joint_of(name):
    """The joint graph of a case, and its setting."""
    found = []

    def partition(joint, inputs, *, num_fwd_outputs, **_):
        found.extend((joint, Setting(num_fwd_outputs, frozenset(), True, False)))
        return compat.default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs)

    backend = compat.aot_autograd(fw_compiler=compat.boxed_nop, partition_fn=partition)
    torch.compile(CASES[name].loss, backend=backend)(CASES[name].tensors())
    return found


def test_the_rewrite_is_a_copy_with_true_values():
    joint, setting = joint_of("everything_at_once")
    before = str(joint.graph)
    few, found = attempt(REWRITES[0], joint, setting)

    assert str(joint.graph) == before
    assert [split.most for split in found.splits] == [256] and not found.declined
    for ours, theirs in zip(roles.outputs(few), roles.outputs(joint), strict=True):
        if theirs is not None:
            assert ours.meta["tensor_meta"][:2] == theirs.meta["tensor_meta"][:2]
            assert ours.meta["val"].stride() == theirs.meta["val"].stride()
    for node in filter(roles.is_view, few.graph.nodes):
        base = roles.source(node).meta["val"]
        assert compat.storage_id(node.meta["val"]) == compat.storage_id(base)
    (loop,), pricing = loops_in(few.graph), Pricing()
    first, second = (loop_work(loop_call(loop, n, pricing), pricing) for n in (4, 64))
    assert first.flops == second.flops == 3 * 2 * 256 * 8 * 320
    assert first.scratch > 10 * second.scratch


@pytest.mark.parametrize(("rows", "chunks"), [(9, 4), (3, 8)])
def test_there_are_as_many_chunks_as_asked_for_or_one_for_each_row(rows, chunks):
    case = CASES["frozen_head"]
    tensors = case.tensors(1, rows)
    step = acsolve.compile(case.loss, budget=1.0, chunk=chunks, backend="aot_eager")
    assert_like_eager(step, case.loss, tensors)
    with torch.profiler.profile() as profile:
        step(tensors)
    softmaxes = [event for event in profile.events() if event.name == "aten::_log_softmax"]
    assert len(softmaxes) == min(rows, chunks)


def test_many_chunks_of_bfloat16_are_summed_in_float32():
    case = CASES["bfloat16"]
    tensors, exact = case.tensors(), case.tensors()
    for name in ("x", "w", "bias"):
        setattr(exact, name, getattr(exact, name).detach().double().requires_grad_())

    def error(loss):
        train(loss, tensors)
        ours, wanted = ([t.w.grad, t.bias.grad] for t in (tensors, exact))
        return measure.gradient_error(ours, wanted)

    train(case.loss, exact)
    step = acsolve.compile(case.loss, budget=1.0, chunk=256, backend="aot_eager")
    assert error(step) < 1.2 * error(case.loss)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_backward_can_run_twice_with_different_tangents(backend):
    case = CASES["two_dimensions"]
    tensors = case.tensors()
    inputs = (tensors.x, tensors.w)
    wanted = torch.autograd.grad(case.loss(tensors), inputs)
    loss = acsolve.compile(case.loss, budget=1.0, chunk=4, backend=backend)(tensors)
    for scale in (3.0, -0.5):
        found = torch.autograd.grad(loss, inputs, torch.tensor(scale), retain_graph=True)
        torch.testing.assert_close(found, tuple(scale * gradient for gradient in wanted))


def test_a_returned_loss_can_be_changed_in_place():
    case = CASES["reduction_none"]
    step = acsolve.compile(case.loss, budget=1.0, chunk=4, backend="aot_eager")
    assert_like_eager(lambda t: step(t).mul_(2), lambda t: case.loss(t) * 2, case.tensors())


def test_pytorchs_flop_counter_sees_into_a_loop():
    joint, setting = joint_of("bias")
    module = attempt(REWRITES[0], joint, setting)[0]
    given = (node.meta["val"] for node in module.graph.find_nodes(op="placeholder"))
    inputs = [torch.zeros(value.shape, dtype=value.dtype) for value in given]
    with FlopCounterMode(display=False) as counter:
        torch.fx.Interpreter(module).run(*inputs, enable_io_processing=False)
    assert counter.get_total_flops() == 3 * 2 * 256 * 8 * 320


def test_a_peak_gets_no_more_chunks_than_it_needs():
    case = CASES["three_dimensions"]
    tensors = case.tensors()
    logits, counts = tensors.given.nbytes, []
    for peak in (4 * logits, logits, logits // 4):
        torch.compiler.reset()
        step = acsolve.compile(case.loss, peak=peak, backend="aot_eager")
        assert_like_eager(step, case.loss, tensors)
        assert usage(step, tensors).peak_bytes <= peak
        counts += chunks_of(step)
    # Three tensors of a chunk's logits are alive at once, beside gradients of 6% of the whole.
    assert counts == [1, 4, 16]
    with pytest.raises(acsolve.BudgetError):
        acsolve.compile(case.loss, peak=logits, chunk=False, backend="aot_eager")(tensors)


def test_a_hugging_face_model_is_chunked_once_it_returns_only_its_loss():
    config = transformers.LlamaConfig(
        vocab_size=2048,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        use_cache=False,
    )
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(2048, (2, 64))

    whole = acsolve.compile(model, budget=1.0, chunk=8, backend="aot_eager")
    whole(input_ids=tokens, labels=tokens).loss.backward()
    assert chunks_of(whole) == [1]
    assert "Return only the loss" in acsolve.explain(whole)

    def loss(tokens):
        return model(input_ids=tokens, labels=tokens).loss

    step = acsolve.compile(loss, peak=2**20, backend="aot_eager")
    ours, eager = (measure.TrainingStep(f, model, (tokens,)) for f in (step, loss))
    assert measure.gradient_error(ours.gradients(), eager.gradients()) < 1e-5
    assert measure.peak_bytes(ours) <= report(step).peak_bytes <= 2**20
    assert measure.peak_bytes(eager) > 3 * 2**20
