"""What CUDA's kernels assume of the slices and dummies that they get. `make test-cuda` also runs
these as an A100, where a mask always leads to the efficient kernel.
"""

import gc
import subprocess
import sys
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.models.llama import modeling_llama

import acsolve
from acsolve.planning import one_graph
from experiments import card

EFFICIENT, FLASH = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION


@contextmanager
def backward_calls(kernel):
    """The queries, results and log-sum-exps that a backward kernel gets. It does not run."""
    calls, efficient = [], kernel is EFFICIENT

    def backward(gradient, query, key, value, *others, **_):
        calls.append((query, *others[efficient:][:2]))
        made = (torch.empty_like(x.transpose(1, 2)).contiguous() for x in (query, key, value))
        return *(x.transpose(1, 2) for x in made), *[None] * efficient

    name = f"_scaled_dot_product_{'efficient' if efficient else 'flash'}_attention_backward"
    with (
        warnings.catch_warnings(action="ignore"),
        torch.library._scoped_library("aten", "IMPL") as library,
    ):
        library.impl(name, backward, "CUDA")
        yield calls


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("kernel", [EFFICIENT, FLASH], ids=["efficient", "flash"])
def test_a_tile_of_heads_is_laid_out_as_forward_would(kernel, backend, monkeypatch, quick_inductor):
    monkeypatch.setattr(one_graph, "_height", lambda plan: 1 - bool(plan.variant.tiles))
    monkeypatch.setattr(one_graph, "_floor", lambda form: 0)
    x = torch.ones(1, 500, 8, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def loss(x):
        heads = x.transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads.sin(), heads.cos()).sin().sum()

    step = acsolve.compile(loss, peak="min", backend=backend, effort=0.1)
    with sdpa_kernel(kernel):
        step(x).backward()
        with backward_calls(kernel) as calls:
            step(x).backward()
    assert len(calls) > 1
    for query, result, sums in calls:
        assert query.shape[1] < 8 and sums.is_contiguous()
        assert kernel is FLASH or result.transpose(1, 2).is_contiguous()


def test_a_probe_of_a_long_sequence_has_a_log_sum_exp_for_each_query(tmp_path, monkeypatch):
    """Its padded length, 3008, is another size than 3000, and so is shrunk on its own."""
    monkeypatch.setenv("ACSOLVE_CACHE_DIR", str(tmp_path))
    x = torch.ones(2, 16, 3000, 64, device="cuda", requires_grad=True)
    with sdpa_kernel(EFFICIENT), backward_calls(EFFICIENT) as calls:
        acsolve.capture(lambda x: F.scaled_dot_product_attention(x, x, x).sum(), x)
    assert calls and all(sums.shape[2] >= query.shape[2] for query, _, sums in calls)


def test_a_probe_of_attention_with_dropout_keeps_the_seed_on_the_host(tmp_path):
    """In a process of its own, since the kernel would read the card's memory and crash."""
    program = f"""if True:
        import os, torch, acsolve
        from torch.nn.attention import SDPBackend, sdpa_kernel
        os.environ["ACSOLVE_CACHE_DIR"] = {str(tmp_path)!r}
        attend = lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1)
        x = torch.ones(2, 2, 128, 64, device="cuda", requires_grad=True)
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            acsolve.capture(lambda x: attend(x).sum(), x, cost="measured")
    """
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("kernel", [EFFICIENT, FLASH], ids=["efficient", "flash"])
def test_a_tile_of_tokens_is_laid_out_as_forward_would(kernel, monkeypatch):
    monkeypatch.setattr(one_graph, "_height", lambda plan: -plan.variant.whole_blocks)
    monkeypatch.setattr(one_graph, "_floor", lambda form: -form.form.whole_blocks)
    layers = nn.Sequential(nn.RMSNorm(128), nn.Linear(128, 384)).to("cuda", torch.bfloat16)
    x = torch.randn(1, 8001, 128).to("cuda", torch.bfloat16).requires_grad_()

    def loss(x):
        heads = layers(x).view(1, -1, 3, 2, 64).permute(2, 0, 3, 1, 4)
        query, key, value = heads[0], heads[1], heads[2]
        return F.scaled_dot_product_attention(query, key, value, is_causal=True).float().sin().sum()

    step = acsolve.compile(loss, peak="min", backend="aot_eager", effort=0.1)
    with sdpa_kernel(kernel):
        found, wanted = (torch.autograd.grad(f(x), x)[0] for f in (step, loss))
        assert card.IS_NULL or (found - wanted).norm() < 0.02 * wanted.norm()
        with backward_calls(kernel) as calls:
            step(x).backward()
    assert "A whole block" in acsolve.explain(step) and len(calls) > 1
    for query, result, sums in calls:
        assert sums.is_contiguous() and result.transpose(1, 2).is_contiguous()
        assert sums.shape[2] == query.shape[2] + (kernel is EFFICIENT) * (-query.shape[2] % 32)


def test_a_llama_3_layer_takes_five_hidden_states_for_a_million_tokens():
    """They are its input, that and its result's gradients, and its keys and values with theirs."""
    if not card.IS_NULL:
        pytest.skip("it would take minutes")
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=32, attn_implementation="sdpa")
    with torch.device("cuda"):
        layer = modeling_llama.LlamaDecoderLayer(config, 0).bfloat16()

    def train():
        made = (
            torch.empty(1, 2**20, n, device="cuda", dtype=torch.bfloat16) for n in (4096, 128, 128)
        )
        x, *angles = made
        edge = get_gradient_edge(step(x.requires_grad_(), position_embeddings=angles))
        gc.collect()  # the next layer would not keep this one's result
        torch.autograd.backward(edge, torch.empty_like(x))

    step = acsolve.compile(layer, peak="min", backend="aot_eager")
    assert card.peaks(train).allocated <= 40 * 2**30
