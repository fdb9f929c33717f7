"""Weights and saved tensors on the host, with the CPU playing both memories."""

import errno
import os

import pytest
import torch
import transformers as hf

import acsolve
from acsolve.pytorch.explain import report
from tests.integrations.models import peak

TOKENS = torch.randint(256, (20, 2, 2, 48), generator=torch.Generator().manual_seed(0))


def llama(tied=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=256, num_hidden_layers=4, tie_word_embeddings=tied, **sizes)
    return hf.LlamaForCausalLM(config)


def trained(model, steps=20):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    for batches in TOKENS[:steps]:
        for tokens in batches:
            (loss := model(input_ids=tokens, labels=tokens).loss).backward()
            losses.append(loss.detach())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return losses, model.state_dict(), model.eval().generate(TOKENS[0, 0], max_new_tokens=3)


@pytest.mark.parametrize("tied", [False, True])
def test_streamed_weights_train_to_eagers_bits(tied):
    model = acsolve.enable(llama(tied), device="cpu", memory="3.5MB", chunk=False)
    torch.testing.assert_close(trained(model), trained(llama(tied)), rtol=0, atol=0)
    assert report(model).streamed_bytes > 0


def test_blocks_come_in_if_there_is_room():
    model = acsolve.enable(llama(), device="cpu", memory="100MB")
    torch.testing.assert_close(trained(model, 2), trained(llama(), 2), rtol=0, atol=0)
    assert report(model).streamed_bytes == 0


class Deep(torch.nn.Module):
    """Its blocks' inputs set its lowest peak."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = (torch.nn.TransformerEncoderLayer(32, 2, 32, dropout=0.0) for _ in range(24))
        self.layers, self.x = torch.nn.Sequential(*layers), torch.randn(32, 32, 32)

    def forward(self):
        return self.layers(self.x)[..., 0].mean()


def below_its_lowest_peak(model, folder, **options):
    options |= {"blocks": "auto", "chunk": False, "effort": 0.1}
    acsolve.enable(model, peak="min", **options)()
    cap = report(model).peak_bytes - 8 * model.x.nbytes
    acsolve.enable(model, peak=cap, offload="64MiB", offload_to=folder, **options)
    return cap


@pytest.mark.parametrize("backend", ["auto", "aot_eager"])
def test_blocks_inputs_wait_in_a_file_below_the_lowest_peak_without_one(backend, tmp_path):
    wanted = torch.autograd.grad((model := Deep())(), list(model.parameters()))
    cap = below_its_lowest_peak(model, tmp_path, backend=backend)
    model().backward()
    assert peak(model, lambda: model().backward()) <= cap
    assert report(model).offloaded_bytes >= 8 * model.x.nbytes
    torch.testing.assert_close(tuple(weight.grad for weight in model.parameters()), wanted)


def test_a_file_that_is_slower_than_recomputing_is_not_used(tmp_path):
    far = {"offload": "64MiB", "offload_to": tmp_path, "offload_bandwidth": "1MB"}
    trained(model := acsolve.enable(llama(), peak=0.8, **far), 1)
    assert report(model).extra_cost > 0 == report(model).offloaded_bytes


def test_a_full_disk_is_named_and_no_gradient_is_lost(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    below_its_lowest_peak(model := Deep(), tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", full)
        with pytest.raises(acsolve.AcsolveError, match="No space left on device"):
            model()
    assert all(weight.grad is None for weight in model.parameters())
    torch.testing.assert_close(model(), Deep()())


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"device": "nowhere"}, "cannot be used"), ({"device": "cpu", "budget": 0.5}, "memory= or")],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(acsolve.InputError, match=cause):
        acsolve.enable(llama(), **options)
