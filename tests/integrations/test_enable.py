import copy
import inspect
import pickle

import peft
import pytest
import torch
from torch import nn

import acsolve
from acsolve.pytorch import progress
from acsolve.pytorch.explain import report
from acsolve.pytorch.regions.deferred import Deferred
from tests.integrations.models import (
    LOGITS_BYTES,
    TOKENS,
    assert_same_gradients,
    enabled,
    experts,
    llama,
    peak,
    train,
)

pytestmark = pytest.mark.filterwarnings("error::acsolve.PlanWarning")

CAP = LOGITS_BYTES * 7 // 8
both_ways = pytest.mark.parametrize("blocks", ["auto", False])


def lora():
    model = llama()
    model.activation_checkpointing_enable()
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(model, config)


@both_ways
@pytest.mark.parametrize("make", [lora, experts])
def test_a_model_trains_as_it_is_in_less_than_its_logits(make, blocks):
    right, model = make(), enabled(make(), peak=CAP, blocks=blocks)
    torch.testing.assert_close(train(model), train(right))
    assert_same_gradients(model, right)
    train(model)
    assert peak(model, lambda: train(model)) <= CAP
    assert_same_gradients(model, right)
    assert ("block by block" in acsolve.explain(model)) == bool(blocks)


@both_ways
def test_logits_that_are_read_have_their_values_and_gradients(blocks):
    class Square(torch.autograd.Function):  # gets its input with no call from Python
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.square().mean()

        @staticmethod
        def backward(context, gradient):
            return gradient * 2 * context.saved_tensors[0] / context.saved_tensors[0].numel()

    def seen(model):
        optimizer, found = torch.optim.SGD(model.parameters(), lr=1), []
        for penalty in (lambda x: x.logsumexp(-1).square().mean(), Square.apply, lambda x: 0):
            outputs = model(input_ids=TOKENS, labels=TOKENS)
            assert outputs.logits.shape == (*TOKENS.shape, 2048) and outputs.logits.requires_grad
            (outputs.loss + penalty(outputs.logits)).backward()
            optimizer.step()
            optimizer.zero_grad()
            found.append(torch.tensor(outputs.logits.float()[:, :4].tolist()))  # after the update
        return found, model.state_dict()

    model = enabled(llama(), peak=CAP, blocks=blocks)
    torch.testing.assert_close(seen(model), seen(llama()), rtol=1e-3, atol=1e-5)

    wanted = acsolve.disable(copy.deepcopy(model))(input_ids=TOKENS).logits.detach()
    logits = model(input_ids=TOKENS, labels=TOKENS).logits
    with torch.no_grad():
        model.lm_head.weight += 1
    torch.testing.assert_close(logits.detach() + 0, wanted, rtol=1e-4, atol=1e-5)


def test_the_model_looks_the_same_from_outside(tmp_path):
    right, model = llama(), enabled(llama(), peak=CAP)
    model.activation_checkpointing_enable()
    assert acsolve.verify(model, input_ids=TOKENS, labels=TOKENS)
    assert model.is_activation_checkpointing and model.config.use_cache
    assert type(model) is type(right)
    assert inspect.signature(model.forward) == inspect.signature(right.forward)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(
        type(model).from_pretrained(tmp_path).state_dict(), right.state_dict()
    )
    with torch.compiler.set_stance("fail_on_recompile"):
        made = [m.eval().generate(TOKENS[:1, :8], max_new_tokens=4) for m in (model, right)]
    assert torch.equal(*made)

    with torch.no_grad():
        losses = [m(input_ids=TOKENS, labels=TOKENS).loss for m in (model, right)]
        assert peak(model, lambda: model(input_ids=TOKENS, labels=TOKENS)) <= CAP
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_keeps_the_cap_and_has_its_own_weights(clone):
    model = enabled(llama(), peak="1kB")
    other = clone(model)
    with pytest.raises(acsolve.BudgetError):
        train(other)
    assert report(other).lowest_bytes and "No plan yet" in acsolve.explain(model)
    train(acsolve.disable(other))
    assert vars(other).keys() == vars(llama()).keys() and model.lm_head.weight.grad is None


def test_logits_that_go_into_no_loss_are_plain_and_counted():
    model = enabled(llama(), peak="100MB")
    assert not isinstance(model(input_ids=TOKENS).logits, Deferred)
    assert report(model).peak_bytes > LOGITS_BYTES


@both_ways
def test_explain_writes_a_page_for_a_live_step(blocks, tmp_path):
    train(model := enabled(llama(1 + bool(blocks)), peak=CAP, blocks=blocks))
    assert acsolve.explain(model, html=tmp_path / "plan.html") == acsolve.explain(model)
    assert "Extra cost against peak" in (tmp_path / "plan.html").read_text()
    names = {op.module for plan in report(model).plans for op in plan.graph.ops}
    assert ("self_attn" if blocks else "model.layers.0.self_attn") in names
    with pytest.raises(acsolve.InputError, match="graph=9"):
        acsolve.explain(model, html=tmp_path / "plan.html", graph=9)


def test_a_slow_call_says_what_it_is_doing(monkeypatch, caplog):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    enabled(nn.Linear(4, 4), peak="1MB")(torch.ones(4))
    assert any(r.levelname == "WARNING" and "planning" in r.message for r in caplog.records)


def test_a_call_that_bypasses_the_model_is_planned_or_said_at_once():
    model = acsolve.enable(llama(), peak="1kB")
    for bypass in (model.forward, model.model):
        with pytest.raises(acsolve.BudgetError):
            bypass(TOKENS)

    blockless = acsolve.enable(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), peak=CAP)
    with pytest.warns(acsolve.PlanWarning, match="no plan and no limit"):
        blockless.forward(torch.ones(4))

    step = acsolve.compile(llama(), peak=CAP)
    step.forward = step.model.forward
    with pytest.warns(acsolve.PlanWarning, match="forward was replaced"):
        step(TOKENS)


def test_an_outer_torch_compile_keeps_the_cap():
    with pytest.raises(acsolve.BudgetError):
        train(torch.compile(enabled(llama(), peak="1kB"), backend="eager"))


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (print, {}, "expected a module"),
        (torch.compile(nn.Linear(1, 1)), {}, "not compiled"),
        (nn.Linear(1, 1), {"blocks": True}, "classes of modules"),
        (nn.Linear(1, 1), {"blocks": nn.LSTM, "budget": 0.5}, "not with budget"),
        (nn.Linear(1, 1), {"blocks": nn.LSTM}, "no such submodule"),
    ],
)
def test_bad_input_is_named(model, options, cause):
    with pytest.raises(acsolve.InputError, match=cause):
        acsolve.enable(model, **options)(torch.ones(1))


def test_a_call_is_not_let_over_the_cap_by_the_measurements_of_a_larger_one():
    def stack(cap):
        layers = (nn.Sequential(nn.Linear(8, 256), nn.GELU(), nn.Linear(256, 8)) for _ in range(3))
        return enabled(nn.Sequential(*layers), peak=cap, backend="eager")

    longer, shorter, lowest = torch.randn(512, 8), torch.randn(480, 8), stack("min")
    lowest(shorter).sum().backward()
    model = stack(int(0.95 * peak(lowest, lambda: lowest(shorter).sum().backward())))
    for x in (longer, shorter):
        with pytest.raises(acsolve.BudgetError):
            model(x)


@pytest.mark.parametrize("is_frozen", [True, False])
def test_a_custom_functions_backward_costs_what_the_plain_ops_does(is_frozen):
    class Product(torch.autograd.Function):  # as bitsandbytes' is, whose weight is frozen
        @staticmethod
        def forward(context, x, weight, bias):
            context.save_for_backward(x, weight)
            return nn.functional.linear(x, weight, bias)

    class Custom(nn.Linear):
        def forward(self, x):
            return Product.apply(x, self.weight, self.bias)

    def extra_cost(kind):
        blocks = (nn.Sequential(kind(8, 64), kind(64, 8), nn.GELU()) for _ in range(3))
        model = nn.Sequential(*blocks).requires_grad_(not is_frozen)
        acsolve.enable(model, peak="min", backend="eager", cost="flops")
        model(torch.randn(64, 8, requires_grad=True))
        return report(model).extra_cost

    assert extra_cost(Custom) == pytest.approx(extra_cost(nn.Linear), rel=0.05)
