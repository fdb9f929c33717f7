import copy

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import acsolve
from acsolve.pytorch.explain import report
from tests.pytorch.helpers import (
    Block,
    Tower,
    assert_trains_like_eager,
    peak_of,
    planned,
    settled_peak,
    tower,
)

pytestmark = pytest.mark.filterwarnings("error::acsolve.PlanWarning")

QUICK = {"blocks": "auto", "effort": 0.1}


class Breaking(Block):
    def __init__(self):
        super().__init__(16, 0.1)
        self.norm = nn.BatchNorm1d(16)

    def forward(self, x):
        x = super().forward(x)
        torch._dynamo.graph_break()
        return super().forward(self.norm(x))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(16, 16)

    def forward(self, x):
        return x + self.lstm(x.view(32, -1, 16))[0].flatten(0, 1)


class Checkpointed(Tower):
    def run(self, x, start, stop):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x


def stack(block, kind=Tower):
    torch.manual_seed(0)
    model = kind()
    model.blocks = nn.ModuleList(block() for _ in range(6))
    return model


def test_one_trace_of_a_block_serves_every_call_each_with_its_own_plan():
    model, x = tower(depth=12)
    x.requires_grad_()  # or the first block would be traced apart
    cap = peak_of(model, model, x) // 2
    step, before = planned(model, peak=cap, **QUICK), counters["stats"]["unique_graphs"]
    assert 0.85 * cap < settled_peak(step, model, x) <= report(step).peak_bytes <= cap
    assert counters["stats"]["unique_graphs"] - before == 1
    assert len({plan.solution.saved_bytes for plan in report(step).plans}) > 1


def test_changing_lengths_keep_the_cap_with_two_traces():
    model, x = tower(depth=6)
    x.requires_grad_()
    cap = peak_of(model, model, x) * 2 // 3
    step, before = planned(model, peak=cap, **QUICK), counters["stats"]["unique_graphs"]
    step(x[:300].clone()).backward()
    for rows in (200, 512, 300, 400, 100):
        step(x[:rows].clone()).backward()
        assert peak_of(step, model, x[:rows].detach().clone().requires_grad_()) <= cap
    assert counters["stats"]["unique_graphs"] - before == 2
    assert report(step).extra_cost == 0  # a short batch is not held to a long one's plans
    with pytest.raises(acsolve.BudgetError):
        step(torch.randn(4096, 16))


@pytest.mark.parametrize("block", [lambda: Block(16, 0.2), Breaking, Recurrent])
def test_blocks_train_like_eager(block):
    assert_trains_like_eager(stack(block), [torch.randn(512, 16)] * 3, peak=0.7, **QUICK)


@pytest.mark.parametrize("kind", [Tower, Checkpointed])
@pytest.mark.parametrize("block", [Breaking, Recurrent])
def test_a_block_that_cannot_be_compiled_meets_the_cap_of_checkpointing(block, kind):
    own, model, x = stack(block, Checkpointed), stack(block, kind), torch.randn(2048, 16)
    cap = int(1.02 * peak_of(own, own, x))
    step = planned(model, peak=cap, **QUICK)
    assert settled_peak(step, model, x) <= cap < peak_of(eager := stack(block), eager, x)
    assert f"{block.__name__} runs eagerly" in acsolve.explain(step)


def test_with_room_to_spare_nothing_is_recomputed():
    for block in (lambda: Block(16, 0.0), Recurrent):
        step = planned(stack(block), memory="auto", **QUICK)
        step(torch.randn(512, 16)).backward()
        assert report(step).extra_cost == 0


def test_gradients_are_added_early_where_they_would_not_fit():
    torch.manual_seed(0)
    right, x = Tower(depth=8, width=256), torch.randn(8, 256)
    model = copy.deepcopy(right)
    for each in (model, right):
        each(x).backward()
    step = planned(model, peak=sum(p.nbytes for p in model.parameters()) // 3, **QUICK)
    for each in (step, step, right, right):
        each(x).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, right)))
    model.zero_grad()
    with pytest.raises(acsolve.BudgetError):
        step(x)


def test_a_nested_compile_region_is_a_block():
    class Region(Block):
        @torch.compiler.nested_compile_region
        def forward(self, x):
            return super().forward(x)

    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Region(16, 0.0), Region(16, 0.0)

        def forward(self, x):
            return self.second(self.first(x)).sum()

    step = planned(Pair(), peak="min", **QUICK)
    step(torch.randn(512, 16)).backward()
    assert "2 x Region" in acsolve.explain(step) and report(step).extra_cost > 0


def test_enable_plans_the_whole_graph_where_the_blocks_inputs_do_not_fit():
    class Noisy(Tower):
        def forward(self, x):
            return self.run(x + torch.rand(()), 0, 8).square().mean()

    model, x = Noisy(depth=8), torch.randn(512, 16)
    step = planned(model, peak="min", **QUICK)
    step(x)
    right, cap = copy.deepcopy(model), report(step).peak_bytes - x.nbytes // 4
    acsolve.enable(model, peak=cap, backend="aot_eager")
    losses = [(torch.manual_seed(0), each(x))[1] for each in (model, right)]
    torch.testing.assert_close(*losses)
    assert settled_peak(model, model, x) <= cap and "block by block" not in acsolve.explain(model)


def test_on_inductor_later_plans_hold_at_other_lengths():
    model, x = tower(depth=4, rows=2048)
    right, cap = copy.deepcopy(model), peak_of(model, model, x) // 2
    step = acsolve.compile(model, peak=cap, dynamic=True, chunk=False, **QUICK)
    model.zero_grad()
    for rows in (2048, 1000, 1900):
        batch = x[:rows].clone().requires_grad_()
        step(batch).backward()
        assert peak_of(step, model, batch.detach().requires_grad_()) <= cap
        peak_of(right, right, batch)
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, right)))


def test_explain_names_no_line_of_acsolves_own_for_a_block_of_pytorchs():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    step = planned(nn.TransformerEncoder(layer, 2), peak="1GB", **QUICK)
    step(torch.randn(4, 8, 16)).sum().backward()
    assert "driver.py" not in (text := acsolve.explain(step)) and "solver ," not in text
