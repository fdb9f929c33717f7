import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from acsolve.pytorch.check import measure

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=cuda)]


def step_of(model, *inputs):
    return measure.TrainingStep(lambda *x: model(*x).sum(), model, inputs)


@pytest.mark.parametrize("device", DEVICES)
def test_peak_counts_only_what_is_alive_at_once(device):
    old = torch.empty(1 << 20, dtype=torch.uint8, device=device)

    def allocate():
        first = torch.empty(4096, dtype=torch.uint8, device=old.device)
        for _ in range(3):
            torch.empty(1024, dtype=torch.uint8, device=first.device)

    assert measure.peak_bytes(allocate, device) == 4096 + 1024
    assert measure.peak_bytes(lambda: None, device) == 0


@pytest.mark.parametrize("device", DEVICES)
def test_saved_bytes_are_what_forward_leaves(device):
    model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Tanh()).to(device)
    step = step_of(model, torch.randn(128, 64, device=device))
    step()
    usage = measure.observe(step)
    assert usage.saved_bytes == pytest.approx(2 * 128 * 256 * 4, abs=512)  # and the loss
    assert (usage.reserved_bytes is None) == (device == "cpu")
    assert measure.timing(step, repeats=3).seconds > 0


def test_flops_agree_with_pytorchs_counter():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2),
        nn.Conv2d(8, 8, 3, padding=2, dilation=2),
        nn.ConvTranspose2d(8, 4, 2, stride=2),
        nn.Linear(14, 5),
    )
    step = step_of(model, torch.randn(2, 3, 15, 15))
    with FlopCounterMode(display=False) as counter:
        step()
    assert measure.observe(step).flops == counter.get_total_flops()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("cached", [None, "addmm", "convolution"])
@pytest.mark.parametrize("last", [nn.Linear(8, 8), nn.Conv1d(4, 4, 1)], ids=["linear", "conv"])
def test_products_that_checkpointing_aborts_or_caches_are_not_counted(last, cached, autocast):
    block = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Conv1d(4, 4, 1), nn.Tanh(), last)
    options = {"use_reentrant": False}
    if cached:
        kept = [getattr(torch.ops.aten, cached).default]
        options["context_fn"] = partial(create_selective_checkpoint_contexts, kept)

    def step():
        with torch.autocast("cpu", enabled=autocast, cache_enabled=False):
            loss = checkpoint(block, torch.ones(2, 4, 8), **options).sum()
        loss.backward()

    with FlopCounterMode(display=False) as counter:
        step()
    assert measure.observe(step).flops == counter.get_total_flops()


@pytest.mark.parametrize("device", DEVICES)
def test_products_into_an_existing_tensor_are_counted(device):
    a, out = (torch.ones(2, 8, 8, device=device) for _ in range(2))
    with FlopCounterMode(display=False) as counter:
        a @ a, a[0] @ a[0]

    def with_out():
        torch.bmm(a, a, out=out), torch.mm(a[0], a[0], out=out[0])

    def in_place():
        out.baddbmm_(a, a), out[0].addmm_(a[0], a[0])

    for products in (with_out, in_place):
        assert measure.observe(products, device).flops == counter.get_total_flops()


def test_attention_counts_two_products_forward_and_five_backward():
    query = torch.randn(2, 3, 16, 8, requires_grad=True)
    attend = nn.functional.scaled_dot_product_attention
    usage = measure.observe(lambda: attend(query, query, query).sum().backward())
    assert usage.flops == 7 * (2 * 2 * 3 * 16 * 16 * 8)


def test_warm_up_outlasts_a_second_compilation():
    class Late(nn.Linear):
        ready = False

        def forward(self, x):
            scale, self.ready = (2 if self.ready else 1), True
            return super().forward(x).sum() * scale

    model, compiled = Late(2, 2), []
    forward = torch.compile(model, backend=lambda graph, _: compiled.append(graph) or graph)
    measure.warm_up(measure.TrainingStep(forward, model, [torch.ones(2)]))
    assert len(compiled) == 2


def test_gradient_error_is_relative_and_sees_a_missing_gradient():
    wanted = [torch.tensor([3.0]), torch.tensor([4.0]), None]
    assert measure.gradient_error(wanted, wanted) == 0
    assert measure.gradient_error([None, *wanted[1:]], wanted) == 1


def test_a_reference_with_a_nan_and_a_zero_gives_nan():
    wanted = [torch.tensor([math.nan]), torch.zeros(1)]
    assert math.isnan(measure.gradient_error(wanted, wanted))


def test_one_wrong_small_tensor_is_not_hidden_by_a_large_one():
    large, small = torch.ones(10_000), torch.ones(4)
    assert measure.gradient_error([large, 1.01 * small], [large, small]) == pytest.approx(
        0.01, 1e-3
    )
