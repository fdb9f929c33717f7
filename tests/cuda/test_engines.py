"""One rank of eight, in a fake group, under limits that the allocator's own figures check."""

import gc
from copy import copy

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.fsdp import FSDPModule

import acsolve
from acsolve.core.budget import format_bytes
from acsolve.pytorch.explain import report
from acsolve.pytorch.regions.meter import Meter
from experiments import a100_runs, card, engines

GIB = 2**30
SMALL = {"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 8192}
SMALL |= {"num_hidden_layers": 8, "num_attention_heads": 16}


@pytest.fixture(autouse=True)
def group():
    engines.join_fake_group()
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("setup", engines.SETUPS)
def test_a_named_memory_holds_from_the_first_step_and_is_used(setup):
    card.empty()
    before = torch.cuda.memory_reserved()
    memory = (12 if setup == "DDP" else 8) * GIB
    found = engines.train(setup, SMALL, (4, 4096), memory=memory + before)
    assert max(found.reserved) - before <= memory
    assert max(found.reserved[1:]) - before >= 0.85 * memory and found.extra_cost > 0


def test_what_fsdp2_itself_needs_is_refused_and_not_exceeded():
    with pytest.raises(acsolve.BudgetError):
        engines.train("FSDP2", SMALL, (1, 512), memory=torch.cuda.memory_reserved() + GIB)


@pytest.mark.parametrize(("setup", "ranks"), [("FSDP2", 8), ("DDP", 1)])
def test_a_refusal_says_what_adamw_would_add_on_this_rank(setup, ranks):
    state = 2 * sum(x.nbytes for x in engines.outline(SMALL).parameters()) // ranks
    with pytest.raises(acsolve.BudgetError, match=f"AdamW's would add {format_bytes(state)}"):
        engines.train(setup, SMALL, (1, 512), memory=torch.cuda.memory_reserved() + GIB)


@pytest.mark.skipif(not hasattr(FSDPModule, "reset_iter_state"), reason="FSDP2 cannot go on")
def test_a_call_that_is_stopped_in_its_loss_frees_its_tensors_and_a_smaller_one_trains():
    model = engines.sharded("FSDP2", engines.outline(engines.LLAMA_3_8B))
    card.empty()
    before = torch.cuda.memory_allocated()
    acsolve.enable(model, memory=before + 14 * GIB, offload="1MB")  # no host to the rescue
    optimizer = torch.optim.SGD(model.parameters())
    gc.disable()
    try:
        with pytest.raises(acsolve.BudgetError, match=r"at aten(.|\n)*stopped before"):
            engines.steps(model, optimizer, (1, 8192))
        model.reset_iter_state()  # FSDP2's own, which lets go of the weights that it has gathered
        assert torch.cuda.memory_allocated() - before < GIB // 8
    finally:
        gc.enable()
    assert max(engines.steps(model, optimizer, (1, 16))) <= before + 14 * GIB


def test_a_rank_sends_its_blocks_inputs_to_the_host_when_nothing_else_fits():
    sizes, length = SMALL | {"num_hidden_layers": 24}, 65536
    flags = f"--memory 14GiB --batch 1 --length {length} --gpus 8 --optimizer adamw-fused"
    found, _ = engines.asked(sizes, flags)
    assert found["fits_with_host"] and not found["fits"]
    card.empty()
    with card.only_free(14 * GIB):
        model = acsolve.enable(engines.sharded("FSDP2", engines.outline(sizes)))
        engines.steps(model, torch.optim.AdamW(model.parameters(), fused=True), (1, length))
    assert report(model).offloaded_bytes


def test_a_model_that_is_enabled_first_does_not_keep_its_whole_weights():
    card.empty()
    before = torch.cuda.memory_allocated()
    model = acsolve.enable(engines.outline(SMALL).to_empty(device="cuda"))
    whole = torch.cuda.memory_allocated() - before
    engines.sharded("FSDP2", model)
    card.empty()
    assert torch.cuda.memory_allocated() - before < whole / 4


@pytest.mark.parametrize("flags", ["--gpus 8", "--lora 16 --quantize nf4 --dtype float32"])
def test_the_length_that_fit_finds_trains_on_a_card_of_that_size(flags):
    pytest.importorskip("bitsandbytes")
    flags = f"--memory 8GiB --batch 1 {flags}"
    found, _ = engines.asked(SMALL, flags)
    card.empty()
    assert max(engines.train_as_found(SMALL, flags, found).reserved) >= 0.85 * 8 * GIB


def test_fit_predicts_the_peak_of_the_librarys_own_checkpointing():
    run = a100_runs.Run("gpt_bigcode-santacoder", a100_runs.STOCK, 1, 8, 2048, "", "", None, None)
    card.empty()
    before = torch.cuda.memory_allocated()
    config, settings = a100_runs.CONFIGS[run.model], {"attn_implementation": "causal"}
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(copy(config), dtype=torch.bfloat16, **settings)
    model.to_empty(device="cuda").train().activation_checkpointing_enable()
    model.tie_weights()
    engines.steps(model, torch.optim.AdamW(model.parameters()), (run.batch, run.length))
    measured, (predicted, _) = torch.cuda.max_memory_allocated() - before, a100_runs.predicted(run)
    assert predicted == pytest.approx(measured, rel=0.05)


def test_a_4_bit_product_costs_what_a_plain_one_does():
    bnb = pytest.importorskip("bitsandbytes")
    x = torch.zeros(3, 5, 256, device="cuda", dtype=torch.bfloat16)
    layer = bnb.nn.Linear4bit(256, 512, False, torch.bfloat16, False, "nf4").cuda()
    with Meter(x.device, "flops") as meter:
        layer(x)
    assert meter.flops == 2 * 15 * 256 * 512
