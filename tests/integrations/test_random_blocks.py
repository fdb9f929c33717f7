"""Under `enable`, random models of repeated blocks give all that eager does, whatever happens.

ACSOLVE_PROGRAMS=1000 runs the long version.
"""

import os
import random
from functools import partial

import pytest
import torch

import acsolve
from acsolve.pytorch.regions.calls import RegionCall
from acsolve.pytorch.runtime.account import Account
from acsolve.pytorch.runtime.ladder import History
from acsolve.pytorch.runtime.ledger import ledger_of
from tests.integrations.stacks_of_blocks import trained
from tests.pytorch.helpers import tower

PROGRAMS = int(os.environ.get("ACSOLVE_PROGRAMS", 24))


def assert_like_eager(seed, prepare):
    wanted = trained(seed, lambda model: None)
    found = trained(seed, prepare)
    # A few programs in a thousand overflow in eager too.
    options = {"equal_nan": True, "msg": f"{seed=}: {{}}".format}
    torch.testing.assert_close(found, wanted, rtol=1e-8, atol=1e-9, **options)


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_random_model_trains_like_eager(seed):
    limit = [{"peak": "min"}, {"peak": "min", "chunk": 3}, {}][seed % 3]
    assert_like_eager(seed, partial(acsolve.enable, **limit))


@pytest.mark.parametrize("seed", range(2))
def test_so_it_does_with_traced_blocks(seed):
    assert_like_eager(seed, partial(acsolve.enable, peak="min", backend="aot_eager", effort=0.1))


def disturbed(monkeypatch, seed):
    """Slots are emptied at random moments, and regions run out of memory once they have run."""
    choice, counts = random.Random(seed), {"freed": 0, "failures": 0}

    def emptying(real):
        def method(*args, **kwargs):
            for call in ledger_of(torch.device("cpu")).calls():
                if choice.random() < 0.4 and call.price() is not None:
                    counts["freed"] += call.lower()
            return real(*args, **kwargs)

        return method

    def failing(call, args, kwargs, run=RegionCall.run):
        result = run(call, args, kwargs)
        held = any(other.price() is not None for other in call.keeper.lowerable())
        can_undo = not (call.obstacle or any(x.is_overwritten for x in call.inputs))
        if held and can_undo and choice.random() < 0.5:
            counts["failures"] += 1
            raise torch.OutOfMemoryError
        return result

    for name in ("add", "before_backward", "prepare_backward"):
        monkeypatch.setattr(Account, name, emptying(getattr(Account, name)))
    monkeypatch.setattr(RegionCall, "run", failing)
    monkeypatch.setattr(History, "as_it_is", lambda *_: None)  # or there would be no slots
    return counts


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_slots_may_be_emptied_at_any_moment_and_regions_may_run_out_of_memory(backend, monkeypatch):
    counts = disturbed(monkeypatch, 0)
    for seed in range(PROGRAMS if backend == "eager" else max(3, PROGRAMS // 20)):
        assert_like_eager(seed, partial(acsolve.enable, peak="1GB", backend=backend, effort=0.1))
    assert counts["freed"] and counts["failures"]


def test_so_they_may_on_inductor(monkeypatch):
    def run(prepare):
        model, x = tower(depth=4, dropout=0.2)
        prepare(model)
        for _ in range(3):
            model(x.requires_grad_()).backward()
        return [weight.grad for weight in model.parameters()], torch.rand(3)

    counts = disturbed(monkeypatch, 0)
    with torch._inductor.config.patch(fallback_random=True):  # draws eager's numbers
        found = run(partial(acsolve.enable, peak="1GB", backend="inductor"))
    torch.testing.assert_close(found, run(lambda model: None), rtol=1e-4, atol=1e-6)
    assert counts["freed"] and counts["failures"]
