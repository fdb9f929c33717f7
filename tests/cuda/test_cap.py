"""A step that is accepted runs, on every call, when its cap and 3% more are free."""

import subprocess
import sys
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import acsolve
from acsolve.core.budget import MIB
from acsolve.pytorch.backend import named_backend
from acsolve.pytorch.executors.loops import add_product
from acsolve.pytorch.explain import report
from experiments import card

BACKENDS = ["aot_eager", "inductor"]
ROWS, WIDTH = 16384, 256


class Net(nn.Module):
    """Its tensors are of many sizes, so that they leave holes which others do not fit."""

    def __init__(self, breaks=False, dropout=0.0):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, n), nn.GELU(), nn.Dropout(dropout), nn.Linear(n, WIDTH))
            for n in (1280, 384, 2048, 640, 1536)
        )
        self.breaks = breaks

    def forward(self, x):
        x = self.run(x, self.blocks[:2])
        if self.breaks:
            torch._dynamo.graph_break()
        return self.run(x, self.blocks[2:]).square().mean()

    def run(self, x, blocks):
        for block in blocks:
            x = x + block(x)
        return x


def batch(rows=ROWS, device="cuda"):
    return torch.randn(rows, WIDTH, device=device)


def train(step, model, x, steps=3):
    for _ in range(steps):
        step(x).backward()
        model.zero_grad()


def assert_right_values(step, *inputs):
    if not card.IS_NULL:
        result = acsolve.verify(step, *inputs)
        assert result, result.problems


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("breaks", [False, True])
def test_a_step_runs_in_its_cap_and_uses_it(backend, breaks, quick_inductor):
    model, x, cap = Net(breaks, dropout=0.1).cuda(), batch(), 640 * MIB
    step = acsolve.compile(model, peak=cap, backend=backend)
    with card.only_free(int(1.03 * cap)):
        seen = card.peaks(lambda: train(step, model, x))
        failures = torch.cuda.memory_stats()["num_ooms"]
        train(step, model, x)
        assert torch.cuda.memory_stats()["num_ooms"] == failures
    assert report(step).extra_cost > 0 and 0.7 * cap <= seen.allocated <= cap
    assert "fragmentation" in acsolve.explain(step)
    assert_right_values(step, x)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_lowest_peak_that_a_refusal_names_runs(backend, quick_inductor):
    model, x = Net().cuda(), batch()
    with pytest.raises(acsolve.BudgetError, match="fragmentation") as refusal:
        acsolve.compile(model, peak="100MiB", backend=backend, chunk=False)(x)
    cap = refusal.value.lowest_bytes
    step = acsolve.compile(model, peak=cap, backend=backend, chunk=False)
    with card.only_free(int(1.03 * cap)):
        assert 0.7 * cap < card.peaks(lambda: train(step, model, x)).allocated <= cap
    assert_right_values(step, x)


def test_an_optimizers_state_gradients_and_batches_do_not_crowd_out_the_step():
    model, cap = Net().cuda(), 500 * MIB
    optimizer = torch.optim.AdamW(model.parameters())
    step = acsolve.compile(model, peak=cap, backend="aot_eager")
    weights = sum(weight.nbytes for weight in model.parameters())
    # Two moments and the gradients, a batch and the next, and a segment that is partly filled.
    with card.only_free(cap + 3 * weights + 2 * batch().nbytes + 20 * MIB):
        for _ in range(3):
            for _ in range(2):
                x = batch()
                step(x).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert len(optimizer.state) == len(list(model.parameters()))


@pytest.mark.parametrize("backend", BACKENDS)
def test_smaller_inputs_and_evaluation_run_in_the_same_cap(backend, quick_inductor):
    model, cap = Net().cuda(), 520 * MIB
    batches = [batch(rows) for rows in (9000, ROWS, 16001, 12345, 300)]
    step = acsolve.compile(model, peak=cap, largest=[(ROWS, WIDTH)], backend=backend)
    with card.only_free(int(1.03 * cap)):
        for x in batches:
            train(step, model, x, steps=1)
        with torch.no_grad():
            assert step(batches[1]).shape == ()


def test_a_named_back_end_keeps_to_its_cap_too():
    model, x, cap = Net().cuda(), batch(), 500 * MIB
    step = torch.compile(
        model, backend=named_backend, options={"peak": cap, "backend": "aot_eager"}
    )
    with card.only_free(int(1.03 * cap)):
        assert 0.7 * cap < card.peaks(lambda: train(step, model, x)).allocated <= cap


@pytest.mark.parametrize("backend", BACKENDS)
def test_planning_and_tuning_a_chunked_loss_stay_under_its_cap(backend, tmp_path, monkeypatch):
    """With Triton's real compiler and autotuner, and no stored measurement."""
    monkeypatch.setenv("ACSOLVE_CACHE_DIR", str(tmp_path))
    head, cap = nn.Linear(WIDTH, 50257, bias=False, device="cuda"), 200 * MIB
    x, y = batch(8192), torch.zeros(8192, dtype=torch.long, device="cuda")  # 1.5 GiB of logits
    step = acsolve.compile(lambda x, y: F.cross_entropy(head(x), y), peak=cap, backend=backend)
    with torch.compiler.config.patch(force_disable_caches=True):
        assert card.peaks(lambda: step(x, y).backward()).reserved <= cap
    head.zero_grad()
    taken = card.peaks(lambda: step(x, y).backward()).allocated
    assert 0.9 * max(report(step).plans[0].footprint) <= taken <= cap
    assert_right_values(step, x, y)


def test_triton_is_not_tuned_beyond_the_cap():
    w, x = torch.ones(1024, device="cuda", requires_grad=True), torch.ones(4096, 1024).cuda()
    step = acsolve.compile(lambda x: (x * w).sin().softmax(1).cos().sum(), peak="min")
    with torch.compiler.config.patch(force_disable_caches=True):
        seen = card.peaks(lambda: step(x).backward())
    assert seen.reserved <= report(step).peak_bytes


def test_a_recomputed_attention_mask_is_not_written_out_for_every_head(quick_inductor):
    q = torch.ones(2, 32, 2048, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    document = torch.zeros(2, 1, 2048, 1, dtype=torch.long, device="cuda")

    def loss(q):
        mask = document == document.mT
        return F.scaled_dot_product_attention(q, q, q, mask).sin().sum()

    step = acsolve.compile(loss, peak="min")
    step(q).backward()
    assert report(step).peak_bytes < 2 * 32 * 2048 * 2048 * q.itemsize


COLD = """
import torch, acsolve
from experiments import card
from tests.cuda.test_cap import Net, batch, train
model, x, cap = Net().cuda(), batch(), 560 << 20
step = acsolve.compile(model, peak=cap, backend="aot_eager")
with card.only_free(int(1.03 * cap)):
    train(step, model, x)
print(acsolve.explain(step))
graph = acsolve.capture(torch.nn.Linear(64, 64).cuda(), torch.ones(8, 64).cuda())
assert max(op.scratch for op in graph.ops) < 1 << 20
"""


def test_a_new_process_counts_cublas_workspaces_once_and_not_as_scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("ACSOLVE_CACHE_DIR", str(tmp_path))
    done = subprocess.run([sys.executable, "-c", COLD], capture_output=True, text=True)
    assert "of fragmentation and workspaces" in done.stdout and not done.returncode, done.stderr


def test_cuda_graphs_are_refused_under_a_cap():
    step = acsolve.compile(Net().cuda(), peak="1GiB", mode="reduce-overhead")
    with pytest.raises(acsolve.BudgetError, match=r"CUDA graph.*budget="):
        step(batch())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
@pytest.mark.parametrize("backend", BACKENDS)
def test_dropout_is_replayed_from_its_own_cards_generator(backend, monkeypatch, quick_inductor):
    model, x, restored = Net(dropout=0.5).to("cuda:1"), batch(64, "cuda:1"), set()
    options = {"options": {"fallback_random": True}} if backend == "inductor" else {}
    step = acsolve.compile(model, budget=0.0, backend=backend, **options)
    for index, seed in enumerate((111, 222)):
        torch.cuda.default_generators[index].manual_seed(seed)
    loss, restore = step(x), torch.cuda.set_rng_state

    def noting(state):
        restored.add((state.view(torch.int64)[0].item(), torch.cuda.current_device()))
        restore(state)

    monkeypatch.setattr(torch.cuda, "set_rng_state", noting)
    loss.backward()
    assert restored == {(222, 1)}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_dropout_in_a_graph_on_two_cards_is_not_replayed():
    x = batch(8).requires_grad_()
    graph = acsolve.capture(lambda x: F.dropout(x.to("cuda:1")).sum(), x)
    [dropout] = [op for op in graph.ops if op.target == "aten.native_dropout.default"]
    assert "random" in dropout.pinned


def test_a_chunked_loss_sums_its_16_bit_products_with_no_temporary():
    left, right = (torch.randn(n, 512, device="cuda").bfloat16() for n in (8192, 1024))
    total = torch.full((8192, 1024), torch.nan, device="cuda")
    add_product(total, True, left, right.T)
    assert card.peaks(lambda: add_product(total, False, left, right.T)).allocated == 0
    if not card.IS_NULL:
        wanted = 2 * left.double() @ right.double().T
        torch.testing.assert_close(total.double(), wanted, rtol=1e-4, atol=1e-3)


def test_the_small_tensors_of_a_micro_batch_are_part_of_the_cap():
    """The allocator keeps them in a pool of their own."""
    layers = (layer for _ in range(40) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh()))
    model, x, cap = nn.Sequential(*layers).cuda(), batch(2 * 768), 64 * MIB
    train(lambda x: model(x).sum(), model, x, steps=1)  # makes cuBLAS's workspaces
    step = acsolve.compile(
        lambda x: model(x).square().mean(), peak=cap, backend="aot_eager", cost="flops"
    )
    card.empty()
    assert card.peaks(lambda: train(step, model, x)).reserved <= cap
    assert report(step).plans[0].variant.batches > 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_so_are_those_of_a_chunked_loss(backend, quick_inductor):
    heads = nn.ModuleList(nn.Linear(WIDTH, 8000, bias=False) for _ in range(4)).cuda()
    x = batch(8192)  # a chunk of each head's scores then takes just under 1 MiB

    def loss(x):
        scores = [head(x - x.mean(0)).log_softmax(1) for head in heads]
        return sum((a.exp() * b).sum() for a, b in pairwise(scores))

    train(loss, heads, x[:8], steps=1)  # makes cuBLAS's workspaces
    step = acsolve.compile(loss, peak="min", chunk=256, backend=backend, effort=0.1)
    train(step, heads, x, steps=1)  # the probes may take more than so small a cap, if it is free
    card.empty()
    assert card.peaks(lambda: train(step, heads, x)).reserved <= report(step).peak_bytes
    assert report(step).plans[0].chunks == 256
