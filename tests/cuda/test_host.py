"""Weights and saved tensors on the host, under `enable`."""

import subprocess
import sys

import pytest
import torch
import transformers as hf
from torch import nn

import acsolve
from acsolve.core.budget import MIB
from acsolve.pytorch.explain import report
from acsolve.pytorch.runtime import placement
from experiments import card, jobs


def llama(width=256, layers=8):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4}
    config = hf.LlamaConfig(vocab_size=512, num_hidden_layers=layers, use_cache=False, **sizes)
    return hf.AutoModelForCausalLM.from_config(config, attn_implementation=jobs.CAUSAL)


def trainer(model, folder, steps):
    tokens = torch.zeros(256, dtype=torch.long)
    arguments = hf.TrainingArguments(
        folder, max_steps=steps, save_steps=2, per_device_train_batch_size=1, report_to=[]
    )
    arguments._n_gpu = 1  # as with one card visible
    return hf.Trainer(model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 8)


def test_four_times_the_card_trains_under_the_trainer_and_saves_and_resumes(tmp_path):
    model = llama(512, 24)
    state = 4 * sum(weight.nbytes for weight in model.parameters())  # with gradients and moments
    with card.only_free(state // 4):
        trainer(acsolve.enable(model, device="cuda"), tmp_path, 2).train()
        assert report(model).streamed_bytes > 0
        del model
        card.empty()
        resumed = trainer(acsolve.enable(llama(512, 24), device="cuda"), tmp_path, 3)
        resumed.train(resume_from_checkpoint=True)
    states = resumed.optimizer.state.items()
    assert all(own["exp_avg"].device == x.device for x, own in states)
    assert all(own["step"] == 3 for x, own in states if x.is_cpu)  # the null GPU cannot count
    assert {x.device.type for x, _ in states} == {"cpu", "cuda"}


class Witness(torch.autograd.Function):
    """Notes the bytes that it is given in each pass. Kernels do nothing here, but copies do."""

    @staticmethod
    def forward(context, x, weight, seen):
        context.save_for_backward(x, weight)
        context.seen = seen
        seen.setdefault("forward", (x.cpu(), weight.cpu()))
        return torch.empty_like(x).copy_(seen["result"])

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        context.seen["backward"] = x.cpu(), weight.cpu()
        return gradient, torch.empty_like(weight).copy_(context.seen["gradient"]), None


class Witnessed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(1024, 1024))
        seen = {"result": torch.randn(4096, 1024), "gradient": torch.randn(1024, 1024)}
        self.seen = lambda: seen

    def forward(self, x):
        return Witness.apply(x, self.weight, self.seen())


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Witnessed() for _ in range(12))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.sum()


def test_every_tensor_returns_with_its_bytes(real_copies):
    model, x = Stack(), torch.randn(4096, 1024)
    acsolve.enable(model, device="cuda", peak="200MiB", backend="eager")
    model(x).backward()
    assert report(model).offloaded_bytes >= 4 * x.nbytes and report(model).streamed_bytes
    for block in model.blocks:
        for given, weight in (block.seen()["forward"], block.seen()["backward"]):
            assert torch.equal(given, x) and torch.equal(weight, block.weight)
        assert torch.equal(block.weight.grad, block.seen()["gradient"])
        x = block.seen()["result"]


SANITIZED = """
import sys, torch, acsolve
from torch.cuda import _sanitizer
from acsolve.pytorch.explain import report
from acsolve.pytorch.regions.parcels import Parcel
from acsolve.pytorch.runtime.streaming import Copier
from tests.cuda.test_host import card, llama

def races():
    model, tokens = llama(layers=12), torch.zeros(8, 1024, dtype=torch.long)
    acsolve.enable(model, device="cuda", peak="540MiB", offload="64GiB", offload_bandwidth="9TB")
    try:
        for step in range(2):
            model(input_ids=tokens, labels=tokens).loss.backward()
            assert step or (report(model).offloaded_bytes and report(model).streamed_bytes)
    except _sanitizer.CUDASanitizerErrors:
        return True
    return False

card.prepare()
_sanitizer.enable_cuda_sanitizer()
found = [races()]
for owner, wait in ((Copier, "wait"), (Parcel, "_finish")):
    real = getattr(owner, wait)
    setattr(owner, wait, lambda *_: None)
    found.append(races())
    setattr(owner, wait, real)
print(found)
"""


def test_the_sanitizer_finds_no_race_until_a_wait_is_removed():
    done = subprocess.run([sys.executable, "-c", SANITIZED], capture_output=True, text=True)
    assert done.stdout.strip() == "[False, True, True]", done.stderr[-3000:]


def test_evaluation_and_generation_stream_too():
    model, tokens = acsolve.enable(llama(), device="cuda"), torch.zeros(1, 8, dtype=torch.long)
    with torch.no_grad():
        assert model.to("cuda")(input_ids=tokens).logits.is_cuda
    assert model.model.layers[0].mlp.up_proj.weight.is_cpu


def test_a_host_with_too_little_memory_is_named_before_anything_moves(monkeypatch):
    monkeypatch.setattr(placement, "host_free_bytes", lambda: MIB)
    with pytest.raises(acsolve.BudgetError, match=r"on the host need .* for their gradients"):
        acsolve.enable(model := llama(), device="cuda")
    assert all(x.is_cpu for x in model.state_dict().values())


def test_blocks_inputs_go_to_the_host_unasked_once_tracing_has_not_helped():
    class Untraceable(nn.Linear):
        @torch.compiler.disable
        def forward(self, x):
            return x + super().forward(x).tanh()

    model = acsolve.enable(nn.Sequential(*(Untraceable(256, 256) for _ in range(32))).cuda())
    x = torch.zeros(2**15, 256, device="cuda")  # 32 MiB, and 1 GiB for all the blocks
    with card.only_free(768 * MIB):
        for _ in range(2):
            model(x).sum().backward()
    assert report(model).offloaded_bytes >= 256 * MIB
