"""The README's line under real libraries, on a card. The null GPU shows sizes, and no values."""

import os
import subprocess
import sys

import pytest
import torch
import transformers as hf

import acsolve
from acsolve.pytorch.explain import report
from experiments import card, jobs


def assert_trains_in_checkpointings_memory(make, cards=(0,)):
    """`make` gives a model. Each card then has 1.5 times what its checkpointing reserved there."""

    def train(prepare):
        prepare(model := make())
        jobs.train(model, lambda _: jobs.next_token(model), steps=3)
        return model

    for index in cards:
        torch.cuda.reset_peak_memory_stats(index)
    train(lambda model: model.activation_checkpointing_enable())
    card.empty()
    try:
        for index in cards:
            share = 1.5 * torch.cuda.max_memory_reserved(index) / torch.cuda.mem_get_info(index)[1]
            torch.cuda.set_per_process_memory_fraction(share, index)
        found = report(train(acsolve.enable))
    finally:
        for index in cards:
            torch.cuda.set_per_process_memory_fraction(1.0, index)
    assert 0 < found.extra_cost < found.checkpointing_cost


def test_a_model_that_liger_has_patched(caplog):
    caplog.set_level("ERROR", "liger_kernel")  # a captured warning's traceback would hold the model
    liger = pytest.importorskip("liger_kernel.transformers")

    def make():
        model = jobs.llama(torch.bfloat16)
        liger.apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=False)
        return model

    module = sys.modules[hf.LlamaModel.__module__]
    before = dict(vars(module))
    try:
        assert_trains_in_checkpointings_memory(make)
    finally:
        vars(module).update(before)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_a_model_that_is_spread_over_two_cards():
    accelerate = pytest.importorskip("accelerate")
    places = {f"model.layers.{number}": number // 6 for number in range(12)}
    places |= {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 1, "lm_head": 1}
    assert_trains_in_checkpointings_memory(
        lambda: accelerate.dispatch_model(jobs.llama(torch.bfloat16), places), cards=(0, 1)
    )


def test_a_4_bit_model_streams_from_the_host():
    pytest.importorskip("bitsandbytes")
    places = []

    def prepare(model):
        layer = model.get_submodule("base_model.model.model.layers.0.mlp.up_proj.base_layer")
        layer.register_forward_pre_hook(lambda *_: places.append(layer.weight.device.type))
        acsolve.enable(model, device="cuda")
        places.append(layer.weight.device.type)

    jobs.qlora(prepare)
    assert places[0] == "cpu" and set(places[1:]) == {"cuda"}


@pytest.mark.parametrize("job", ["llama3_trainer", "dpo"])
def test_the_readmes_line_trains_a_large_job_under_its_trainer(job):
    pytest.importorskip("trl")
    if not card.IS_NULL:
        pytest.skip("it fills a whole card")
    command = [sys.executable, "-m", "experiments.trainers", job]
    done = subprocess.run(command, env=os.environ | {"NULLGPU_COUNT": "1"}, capture_output=True)
    assert b"5 steps" in done.stdout, done.stderr.decode()[-3000:]
