"""What ordinary training scripts do around a compiled step."""

import copy
import pickle

import pytest
import torch

import acsolve
from acsolve.pytorch.explain import report
from tests.pytorch.helpers import peak_of, planned, tower, training_run


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def like_eager(script, tolerance=1e-5, **options):
    """Run `script(step, x)` on a planned model and on an eager copy of it."""
    model, x = tower(dropout=0.2)
    twin = copy.deepcopy(model)
    seen = []
    for step, owner in ((planned(model, **options), model), (twin, twin)):
        torch.manual_seed(3)
        seen.append((script(step, x), gradients(owner)))
    torch.testing.assert_close(*seen, rtol=tolerance, atol=tolerance)


def test_autocast():
    def script(step, x):
        with torch.autocast("cpu", torch.bfloat16):
            loss = step(x)
        loss.backward()
        return loss

    like_eager(script, 1e-2, peak=0.6)


def test_bfloat16_weights():
    like_eager(lambda step, x: step.bfloat16()(x.bfloat16()).backward(), 1e-2, budget=0)


def test_gradients_accumulate_and_evaluation_in_between_changes_nothing():
    def script(step, x):
        step(x).backward()
        with torch.no_grad():
            score = step.eval()(x)
        (step.train()(x * 2) + step(x / 2)).backward()
        return score

    like_eager(script, peak=0.5)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_retain_graph_after_steps_without_it(backend):
    model, x = tower(depth=2, dropout=0.2)
    step = planned(model, peak=0.9, backend=backend)
    step(x).backward()
    loss = step(x)
    first = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, list(model.parameters())), first)


@pytest.mark.parametrize("breaks", [(), (2,)])
@pytest.mark.filterwarnings("error::acsolve.PlanWarning")
def test_the_cap_holds_as_the_batch_changes(breaks):
    model, x = tower(rows=1024, breaks=breaks)
    cap = peak_of(model, model, x) * 6 // 10
    step = planned(model, peak=cap)
    for rows in (200, 300, 1024, 700, 250):
        step(x[:rows]).backward()
        assert peak_of(step, model, x[:rows]) <= cap
    assert "dynamic shapes: the figures hold for" in acsolve.explain(step)
    with pytest.raises(acsolve.BudgetError):
        planned(model, peak=cap, chunk=False)(torch.randn(20_000, 16))


def test_changing_sizes_give_eager_results():
    model, x = tower(dropout=0.2)
    batches = [x[:rows] for rows in (100, 333, 17, 512)]
    found = training_run(model, lambda m: planned(m, budget=0.2), batches)
    torch.testing.assert_close(found, training_run(model, lambda m: m, batches))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_naming_the_largest_input_gives_one_plan_for_all_sizes(backend):
    model, x = tower(rows=1024, depth=3)
    cap = peak_of(model, model, x) * 7 // 10
    step = planned(model, peak=cap, largest=x.shape, backend=backend)
    step(x[:600].clone()).backward()
    assert "<= 1024" in acsolve.explain(step)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert peak_of(step, model, x) <= cap


def test_the_maximum_of_mark_dynamic_is_the_largest_size():
    model, x = tower(rows=100)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=2048)
    step = planned(model, peak="2MB")
    step(x).backward()
    assert list(report(step).plans[0].sizes.values()) == [2048]


def test_state_dict_and_pickling_are_those_of_torch_compile():
    model, x = tower()
    step = planned(model, peak=0.6)
    loss = step(x)
    assert step.state_dict().keys() == torch.compile(model).state_dict().keys()
    for restored in (pickle.loads(pickle.dumps(step)), copy.deepcopy(step)):
        assert restored.blocks[0].up.weight is not model.blocks[0].up.weight
        assert restored(x) == loss
        assert report(restored).limit_bytes == report(step).limit_bytes


def test_it_decorates_functions_and_methods():
    model, x = tower()

    class Trainer:
        @acsolve.compile(budget=0, backend="aot_eager")
        def loss(self, x, *, scale):
            return model(x) * scale

    assert Trainer().loss(x, scale=2) == model(x) * 2
    assert report(Trainer().loss).saved_bytes == 0


def test_the_named_backend_takes_options():
    model, x = tower()
    cap = peak_of(model, model, x) // 2
    step = torch.compile(model, backend="acsolve", options={"peak": cap, "backend": "aot_eager"})
    step(x).backward()
    assert peak_of(step, model, x) <= cap


def test_the_named_backend_warns_that_it_cannot_cap_a_broken_step():
    model, x = tower(breaks=(2,))
    step = torch.compile(model, backend="acsolve", options={"peak": "1GB", "backend": "aot_eager"})
    with pytest.warns(acsolve.PlanWarning, match="use acsolve.compile"):
        step(x).backward()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"budget": 0.5, "peak": 0.5}, "not both"),
        ({"peak": 12}, "ambiguous"),
        ({"solver": "best"}, "unknown solver"),
        ({"cost": "dollars"}, "unknown cost"),
        ({"chunk": 0}, "chunk must be"),
        ({"chunk": True}, "chunk must be"),
        ({"effort": -1}, "effort"),
        ({"backend": "tvm"}, "unknown backend"),
        ({"largest": "big"}, "largest must"),
        ({"mode": "max-autotune"}, "are Inductor's"),
    ],
)
def test_bad_options_are_refused_at_once(options, cause):
    with pytest.raises(acsolve.InputError, match=cause):
        planned(torch.nn.Linear(2, 2), **options)
