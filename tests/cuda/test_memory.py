"""`memory=` and `fit` on a card: whole iterations, from the first, with only that much to take."""

from functools import partial

import pytest
import torch
from torch import nn, optim

import acsolve
from acsolve.core.budget import MIB
from acsolve.pytorch.explain import report
from experiments import card

WIDTH = 1024
OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.01, momentum=0.9),
    "adamw": partial(optim.AdamW, foreach=False),
    "adamw_foreach": optim.AdamW,
    "adamw_fused": partial(optim.AdamW, fused=True),
}


class Net(nn.Module):
    """A plan keeps a tensor or not, so each must be small beside the share that may go unused."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, n), nn.GELU(), nn.Linear(n, WIDTH))
            for n in (2048, 1536, 2048, 1280, 2048, 1792) * 2
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x.square().mean()


@pytest.fixture
def others():
    """The bytes that earlier tests have left on the card, which `memory` counts too."""
    torch.ones(8, 8, device="cuda", requires_grad=True).matmul(
        torch.ones(8, 8).cuda()
    ).sum().backward()
    return torch.cuda.memory_allocated()


def batch(rows):
    return torch.zeros(rows, WIDTH, device="cuda")


def iterate(step, model, optimizer, x, memory):
    """The share of `memory` that tensors take in the last of three iterations."""
    held = x.nbytes + sum(weight.nbytes for weight in model.parameters())
    before = torch.cuda.memory_allocated() - held
    with card.only_free(memory - held), card.without_triton():
        for _ in range(3):
            torch.cuda.reset_peak_memory_stats()
            for _ in range(2):
                step(x).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return (torch.cuda.max_memory_allocated() - before) / memory


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "aot_eager") for name in OPTIMIZERS), ("adamw_fused", "inductor")],
)
def test_whole_iterations_run_in_exactly_their_memory_and_use_it(name, backend, others):
    model, x, memory = Net().cuda(), batch(16384), 2600 * MIB
    optimizer = OPTIMIZERS[name](model.parameters())
    options = {"optimizer": optimizer, "backend": backend, "chunk": False}
    step = acsolve.compile(model, memory=memory + others, **options)
    assert 0.88 <= iterate(step, model, optimizer, x, memory) <= 1
    assert report(step).extra_cost > 0


@pytest.mark.parametrize("name", ["sgd", "adamw_foreach"])
def test_whole_iterations_of_micro_batches_run_in_their_memory_and_reserve_it(name, others):
    """Nothing is moved inside a loop, so the gaps between its tensors are a part of its use."""
    model, x, memory = Net().cuda(), batch(16384), 2600 * MIB
    optimizer = OPTIMIZERS[name](model.parameters())
    step = acsolve.compile(model, memory=memory + others, optimizer=optimizer, backend="aot_eager")
    card.empty()
    before = torch.cuda.memory_reserved() - x.nbytes - sum(w.nbytes for w in model.parameters())
    assert iterate(step, model, optimizer, x, memory) <= 1
    assert 0.88 <= (torch.cuda.max_memory_reserved() - before) / memory <= 1
    assert report(step).plans[0].variant.batches > 1


def test_the_size_that_fit_gives_runs_and_a_tenth_more_is_refused(others):
    model, memory = Net().cuda(), 2000 * MIB
    optimizer = optim.AdamW(model.parameters())
    # `compile` could fit a larger batch as micro-batches, which `fit` does not try.
    options = {"memory": memory, "optimizer": optimizer, "backend": "aot_eager", "chunk": False}
    size = acsolve.fit(model, batch, start=8192, **options).size
    options["memory"] += others
    assert iterate(acsolve.compile(model, **options), model, optimizer, batch(size), memory) <= 1
    with pytest.raises(acsolve.BudgetError):
        acsolve.compile(model, **options)(batch(size * 11 // 10))


def test_auto_is_what_the_card_has_free():
    model, x = Net().cuda(), batch(16384)
    step = acsolve.compile(model, memory="auto", backend="aot_eager")
    with card.only_free(2200 * MIB):
        if not card.IS_NULL:
            pytest.skip("a real card reports its own free memory, and not the allocator's limit")
        for _ in range(2):
            step(x).backward()
    assert report(step).extra_cost > 0


def test_an_optimizer_in_backward_needs_no_room_for_the_gradients(others):
    def update(weight):
        optimizers[weight].step()
        weight.grad = None

    model, x = Net().cuda(), batch(256)
    optimizers = {weight: optim.AdamW([weight]) for weight in model.parameters()}
    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(update)
    size = sum(weight.nbytes for weight in optimizers)
    options = {"optimizer": optimizers, "gradients": "consumed", "backend": "aot_eager"}
    step = acsolve.compile(model, memory=4 * size + others, **options)
    with card.only_free(3 * size):
        for _ in range(3):
            step(x).backward()
    assert all(optimizer.state for optimizer in optimizers.values())
