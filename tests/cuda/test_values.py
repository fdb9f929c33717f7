"""What only a real card shows: values, races, and the memory that cuDNN and NCCL take."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import acsolve
from acsolve.core.budget import MIB
from acsolve.pytorch.check import measure
from acsolve.pytorch.explain import report
from acsolve.trials import models
from experiments import card
from tests.cuda.test_cap import Net, batch
from tests.pytorch.helpers import assert_trains_like_eager, planned
from tests.pytorch.programs import INGREDIENTS, Program, batches
from tests.pytorch.rewrites.test_random_steps import random_model

pytestmark = pytest.mark.skipif(card.IS_NULL, reason="needs a real card")

NAMES = sorted(INGREDIENTS)
TEXT = {"layers": 2, "width": 512, "heads": 8, "vocabulary": 8192, "batch": 16, "length": 1024}
SIZES = {
    "llama": TEXT | {"mlp_width": 1408, "kv_heads": 2},
    "gpt2": TEXT | {"dropout": 0.1},
    "bert": TEXT | {"dropout": 0.1},
    "vit": {"layers": 3, "width": 384, "heads": 6, "patch": 16, "batch": 128, "side": 224},
    "resnet": {"depths": [2, 2], "width": 64, "batch": 64, "side": 224},
    "unet": {"levels": 2, "width": 32, "batch": 16, "side": 256},
}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("names", [NAMES[start::6] for start in range(6)], ids="-".join)
def test_every_ingredient_survives_recomputing_all_that_can_be(names, backend):
    torch.manual_seed(0)
    program, inputs = Program(names, mutates_input=True).double(), batches()
    with torch._inductor.config.patch(fallback_random=True):  # draws eager's numbers
        assert_trains_like_eager(
            program.cuda(), [x.cuda() for x in inputs], 1e-8, budget=0, backend=backend
        )


@pytest.mark.parametrize("seed", range(16))
def test_a_random_model_at_its_lowest_peak_trains_like_eager(seed):
    model, tokens = random_model(seed)
    tokens = tokens.repeat(16, 16)  # so that splitting saves more than the allocator's pages
    assert_trains_like_eager(model.cuda(), [tokens.cuda()], 1e-8, peak="min", effort=0.05)


def assert_trains_in_a_share_of_eagers_peak(name, share, autocast, planner=acsolve.compile, **how):
    work = models.build(name, device="cuda", **SIZES[name])
    work = work.with_autocast("cuda") if autocast else work
    eager = measure.TrainingStep(work.model, work.model, work.inputs)
    eager()
    cap = int(share * measure.peak_bytes(eager))
    eager.clear()
    step = planner(work.model, peak=cap, effort=0.2, **how)
    with card.only_free(cap):
        for _ in range(3):
            step(*work.inputs).backward()
            eager.clear()
    result = acsolve.verify(step, *work.inputs)
    print(result, acsolve.explain(step))
    assert result, result.problems
    return report(step)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", SIZES)
def test_a_model_trains_like_eager_with_only_its_cap_free(name, autocast):
    assert_trains_in_a_share_of_eagers_peak(name, 0.7, autocast, backend="aot_eager")


@pytest.mark.parametrize("name", ["llama", "gpt2", "resnet"])
def test_so_it_does_on_inductor(name):
    assert_trains_in_a_share_of_eagers_peak(name, 0.55, autocast=True)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_so_it_does_block_by_block(name, backend):
    assert_trains_in_a_share_of_eagers_peak(name, 0.5, True, acsolve.enable, backend=backend)


def test_so_it_does_with_cudnns_search_for_algorithms():
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        assert_trains_in_a_share_of_eagers_peak("resnet", 0.7, True, backend="aot_eager")


def test_so_it_does_by_measured_costs():
    assert_trains_in_a_share_of_eagers_peak(
        "llama", 0.4, True, backend="aot_eager", cost="measured"
    )


@pytest.mark.parametrize("bandwidth", [None, "2TB"])
def test_so_it_does_when_it_offloads_even_if_the_link_is_slower_than_declared(bandwidth):
    far = {"offload": "4GiB", "offload_bandwidth": bandwidth, "chunk": False}
    found = assert_trains_in_a_share_of_eagers_peak("vit", 0.5, False, backend="aot_eager", **far)
    assert found.plans[0].solution.transfers


EXPANDABLE = """
from tests.cuda.test_values import assert_trains_in_a_share_of_eagers_peak as check
check("llama", 0.4, True, backend="aot_eager")
"""


def test_so_it_does_with_expandable_segments():
    settings = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    done = subprocess.run([sys.executable, "-c", EXPANDABLE], env=settings, capture_output=True)
    assert not done.returncode, done.stderr.decode()


@pytest.fixture
def nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def sharded(model):
    for module in (*model.blocks, model):
        fully_shard(module)
    return model


@pytest.mark.parametrize("wrap", [DistributedDataParallel, sharded])
def test_one_rank_of_nccl_trains_like_eager(wrap, nccl):
    def gradients(compile_):
        torch.manual_seed(0)
        model = Net(dropout=0.1).cuda()
        step = compile_(wrap(model))
        for _ in range(3):
            model.zero_grad()
            step(x).backward()
        return [getattr(p.grad, "full_tensor", p.grad.clone)() for p in model.parameters()]

    x = batch()
    found = gradients(lambda model: planned(model, peak=640 * MIB))
    assert measure.gradient_error(found, gradients(lambda model: model)) < 1e-5
