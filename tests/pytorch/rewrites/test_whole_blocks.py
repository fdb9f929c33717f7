"""Whole blocks in tiles, against eager's gradients and the profiler's peak.

ACSOLVE_PROGRAMS=1000 runs that many more random models.
"""

import os

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import acsolve
from acsolve.planning import one_graph
from acsolve.pytorch.explain import report
from acsolve.pytorch.rewrites import blocks, causal, micro_batches, tiles
from tests.pytorch.helpers import peak_of, planned
from tests.pytorch.rewrites.test_random_steps import random_model
from tests.pytorch.rewrites.test_splitting import Loss, checked

PROGRAMS = int(os.environ.get("ACSOLVE_PROGRAMS", 0))


@pytest.fixture
def only_blocks(monkeypatch):
    """Small models take this form too, whether or not it pays."""
    monkeypatch.setattr(blocks, "_FEWEST_ROWS", 7)
    monkeypatch.setattr(one_graph, "_floor", lambda form: -form.form.whole_blocks)
    monkeypatch.setattr(one_graph, "_height", lambda plan: -plan.variant.whole_blocks / 2)
    for other in (micro_batches, tiles):
        monkeypatch.setattr(other, "accepts", lambda *_: False)


def llama(layers, width):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=1,
        initializer_range=0.2,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_long_decoder_layer_takes_a_few_hidden_states(backend, monkeypatch):
    monkeypatch.setattr(tiles, "accepts", lambda *_: False)  # they take more, and time to plan
    model, x = llama(1, 32).model, torch.randn(1, 4099, 32, requires_grad=True)
    layer, angles = model.layers[0], model.rotary_emb(x, torch.arange(4099)[None])

    def loss(x):
        return model.norm(layer(x, position_embeddings=angles)).sin().mean()

    step = planned(loss, peak="min", backend=backend, effort=0.1)
    found, wanted = (torch.autograd.grad(f(x), [x, *layer.parameters()]) for f in (step, loss))
    torch.testing.assert_close(found, wanted)
    assert "A whole block, over its 4099 rows" in acsolve.explain(step)
    assert peak_of(step, model, x) <= report(step).peak_bytes < 6 * x.nbytes
    assert peak_of(loss, model, x) > 25 * x.nbytes


def test_a_final_norm_alone_is_tiled():
    norm, x = llama(1, 64).model.norm.bfloat16(), torch.randn(1, 4099, 64).bfloat16()
    step, tangent = planned(norm, peak="min"), torch.randn_like(x.requires_grad_())
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x, tangent) for f in (step, norm)))
    assert (
        report(step).peak_bytes < 4.5 * x.nbytes
    )  # its result, and that and its input's gradients


@pytest.mark.parametrize("padded", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_layer_of_a_model_is_a_block_and_tiles_may_cross_examples(padded, only_blocks):
    real = torch.arange(13) < torch.tensor([[13], [9], [4]]) if padded else None
    model = Loss(llama(2, 8), lambda net, x: net(input_ids=x, attention_mask=real, labels=x).loss)
    _, plan = checked(model, torch.randint(32, (3, 13)), 1e-4, peak="min")
    assert plan.variant.whole_blocks and len(plan.variant.tiles) == 2


@pytest.mark.slow
def test_blocks_that_end_in_a_norm_are_tiled_around_attention_that_is_not_causal(only_blocks):
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True) for _ in range(2))
    model = Loss(nn.Sequential(*layers), lambda net, x: net(x).sin().mean()).double()
    _, plan = checked(model, torch.randn(2, 11, 4).double(), 1e-9, peak="min")
    assert plan.variant.whole_blocks


@pytest.mark.parametrize("rows", [1, 5, 13, 33])
def test_attention_by_tiles_from_the_last_to_the_first_is_causal_attention(rows):
    torch.manual_seed(0)
    q, k, v, g = (torch.randn(3, heads, 11, 8, dtype=torch.float64) for heads in (4, 2, 2, 4))
    inputs = [x.requires_grad_() for x in (q, k, v)]
    out = F.scaled_dot_product_attention(*inputs, is_causal=True, scale=0.7, enable_gqa=True)
    wanted = [out, *torch.autograd.grad(out, inputs, g)]

    def in_one_row(x):
        return x.transpose(0, 1).flatten(1, 2)[None]

    found, workspace = [], torch.full((1, 2, 11, 16), torch.nan, dtype=torch.float64)
    with torch.no_grad():
        for places in reversed(torch.arange(33).split(rows)):
            given = (in_one_row(q)[:, :, places], k, v, places[None, None], 0.7, False)
            saved = causal.FORWARD(*given)
            gradients = causal.BACKWARD(*given, in_one_row(g)[:, :, places], *saved, workspace)
            found.insert(0, (saved[0], *gradients))
    joined = [torch.cat(parts, 2) for parts in zip(*found, strict=True)]
    torch.testing.assert_close(joined, list(map(in_one_row, wanted)))


@pytest.mark.parametrize("seed", [*range(PROGRAMS), 35])  # that one reduces over some of its rows
def test_a_random_model_in_tiles_trains_like_eager(seed, only_blocks):
    step, plan = checked(*random_model(seed), 1e-9, peak="min", fullgraph=True)
    assert "the rewrite failed" not in acsolve.explain(step) and plan.variant.whole_blocks
