import copy

import pytest
import torch

import acsolve
from acsolve.core.schedule import plain_schedule
from acsolve.pytorch.executors import build
from acsolve.pytorch.fx import roles
from tests.pytorch.helpers import planned, tower
from tests.pytorch.programs import Program


def stateful():
    torch.manual_seed(0)
    return Program(["batch_norm", "dropout", "read_then_update"], True), torch.randn(192, 8)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_it_passes_a_right_step_and_leaves_everything_as_it_was(backend):
    model, x = stateful()
    model(x.clone()).backward()

    def state():
        gradients = [parameter.grad for parameter in model.parameters()]
        return copy.deepcopy((model.state_dict(), gradients, x, torch.get_rng_state()))

    before = state()
    result = acsolve.verify(planned(model, peak="1MB", backend=backend), x)
    assert result and 0 < result.peak_bytes <= result.cap_bytes == 10**6
    assert str(result).startswith(f"ok (against {result.reference}")
    assert result.reference == {"aot_eager": "eager", "inductor": "stock Inductor"}[backend]
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


def test_it_catches_dropout_that_is_drawn_again(monkeypatch):
    monkeypatch.setattr(roles, "draws", lambda node: False)
    model, x = stateful()
    result = acsolve.verify(planned(model, budget=0), x)
    assert not result and result.loss_error < 1e-6
    assert "gradients off by" in str(result)


def test_a_fault_of_every_plan_on_inductor_does_not_become_the_reference(monkeypatch):
    emit = build.emit

    def doubling(*arguments):
        forward, backward = emit(*arguments)
        graph, output = backward.graph, backward.graph.output_node()
        gradient = next(filter(None, output.args[0]))
        with graph.inserting_before(output):
            doubled = graph.call_function(torch.ops.aten.mul.Tensor, (gradient, 2))
        doubled.meta = dict(gradient.meta)
        output.replace_input_with(gradient, doubled)
        backward.recompile()
        return forward, backward

    monkeypatch.setattr(build, "emit", doubling)
    step = planned(torch.nn.Linear(4, 4, bias=False), budget=1, backend="inductor")
    result = acsolve.verify(step, torch.ones(3, 4))
    assert (result.reference, result.gradient_error) == ("stock Inductor", pytest.approx(1))


def test_it_catches_a_cap_that_does_not_hold(monkeypatch):
    model, x = tower()
    emit = build.emit
    monkeypatch.setattr(
        build, "emit", lambda found, _, *rest: emit(found, plain_schedule(found.graph), *rest)
    )
    [problem] = acsolve.verify(planned(model, peak=0.5), x).problems
    assert "over the cap" in problem


def test_it_refuses_what_acsolve_did_not_compile():
    model, x = tower()
    with pytest.raises(acsolve.InputError, match=r"result of acsolve\.compile"):
        acsolve.verify(model, x)
