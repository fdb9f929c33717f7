"""Steps with graph breaks, in the places where training scripts put them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import acsolve
from acsolve.pytorch.explain import report
from tests.pytorch.helpers import peak_of, planned, tower

BOTH = pytest.mark.parametrize("backend", ["aot_eager", "inductor"])


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_runs_twice_inside_the_users_checkpoint_and_then_gets_its_lasting_plans(reentrant):
    model, x = tower(breaks=(2,))
    x.requires_grad_()
    wanted = torch.autograd.grad(model(x) + model(2 * x), list(model.parameters()))
    step = planned(model, peak="1GiB")
    for _ in range(2):
        model.zero_grad()
        sum(checkpoint(step, n * x, use_reentrant=reentrant) for n in (1, 2)).backward()
        torch.testing.assert_close(tuple(p.grad for p in model.parameters()), wanted)
    with torch.compiler.set_stance("fail_on_recompile"):
        step(x * 1).backward()
    assert report(step).extra_cost == 0


def test_rising_sizes_under_an_ample_cap_stop_compiling():
    model, _ = tower(depth=2, breaks=(1,))
    step = planned(model, peak="1GiB")
    counters.clear()
    for rows in range(100, 1000, 90):
        step(torch.randn(rows, 16)).backward()
    assert counters["stats"]["unique_graphs"] == 4  # two graphs, static and then dynamic


def test_rising_sizes_under_a_tight_cap_fit_at_once_and_the_warning_suggests_largest():
    model, x = tower(rows=1000, breaks=(2,))
    cap = peak_of(model, model, x) * 6 // 10
    step = planned(model, peak=cap)
    with pytest.warns(acsolve.PlanWarning, match="largest="):
        for rows in (900, 920, 960, 1000):
            assert peak_of(step, model, x[:rows].clone()) <= cap


@pytest.mark.filterwarnings("error::acsolve.PlanWarning")
def test_a_larger_input_to_a_later_graph_lowers_the_plan_of_an_earlier_one():
    (first, x), (second, _) = tower(rows=1024), tower()

    def loss(x, y):
        early = first(x)
        torch._dynamo.graph_break()
        return early + second(y)

    both = nn.ModuleList([first, second])
    cap = peak_of(first, first, x) * 12 // 10
    step = planned(loss, peak=cap)
    for rows in (8, 8, 1500, 1500):
        assert peak_of(step, both, x, torch.randn(rows, 16)) <= cap


def broken_loss(branches=False):
    head = nn.Linear(32, 512)

    def loss(x, labels):
        logits = head(x)
        if not branches:
            torch._dynamo.graph_break()
        elif logits[0, 0] > 1e9:
            return logits.sum()
        return F.cross_entropy(logits, labels)

    return head, loss, (torch.randn(512, 32), torch.randint(512, (512,)))


@pytest.mark.parametrize(
    ("backend", "cap", "branches"),
    [("aot_eager", "100kB", False), ("inductor", "100kB", False), ("aot_eager", "2.5MB", True)],
)
def test_a_refusal_says_what_to_change_and_a_retry_at_its_figure_fits(backend, cap, branches):
    head, loss, inputs = broken_loss(branches)
    step = planned(loss, peak=cap, backend=backend)
    with pytest.raises(acsolve.BudgetError) as refusal:
        step(*inputs)
    for text in (str(refusal.value), acsolve.explain(step)):
        assert "graph break at test_breaks.py:" in text
        assert "f32[512, 512] activations" in text and "is not chunked" in text
    lowest = refusal.value.lowest_bytes
    step = planned(loss, peak=lowest, backend=backend)
    for _ in range(2):
        step(*inputs).backward()
    assert 0.9 * lowest <= peak_of(step, head, *inputs) <= lowest


def test_a_retry_at_the_figure_of_inductors_code_fits():
    model, x = tower(depth=2)
    with pytest.raises(acsolve.BudgetError) as refusal:
        planned(model, peak="1kB", backend="inductor")(x)
    step = planned(model, peak=refusal.value.lowest_bytes, backend="inductor")
    step(x).backward()
    assert peak_of(step, model, x) <= refusal.value.lowest_bytes


def test_a_call_is_refused_before_it_takes_more_than_the_cap():
    head, loss, inputs = broken_loss()

    def refused(*inputs):
        with pytest.raises(acsolve.BudgetError):
            step(*inputs)
        return torch.zeros((), requires_grad=True)

    step = planned(loss, peak="1.5MB")
    refused(*inputs)
    assert peak_of(refused, head, *inputs) <= 1_500_000


@BOTH
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_cap_holds_without_gradients(backend, mode):
    head, x, labels = nn.Linear(16, 1024), torch.randn(512, 16), torch.randint(1024, (512,))

    def loss(x):
        return F.cross_entropy(head(x), labels)

    def evaluate(x):
        with mode():
            torch.testing.assert_close(step(x), wanted)
        return torch.zeros((), requires_grad=True)

    step, wanted = planned(loss, peak="600kB", backend=backend), loss(x)
    evaluate(x)
    assert peak_of(evaluate, head, x) <= 600_000 < peak_of(loss, head, x) / 4


def test_evaluation_that_cannot_fit_is_refused():
    _, loss, inputs = broken_loss()
    with torch.no_grad(), pytest.raises(acsolve.BudgetError, match="graph break"):
        planned(loss, peak="1.5MB")(*inputs)


def test_a_step_on_the_meta_device_is_refused():
    with torch.device("meta"):
        model, x = tower()
    with pytest.raises(acsolve.InputError, match="meta device"):
        planned(model, peak="1GiB")(x)


def test_a_fault_of_acsolves_own_is_no_note(monkeypatch):
    monkeypatch.setattr("acsolve.pytorch.capture.joint.extract", None)
    model, x = tower(depth=1)
    with pytest.raises(Exception, match="TypeError"):
        planned(model, peak="1GiB")(x)
