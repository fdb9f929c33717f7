"""Scratch memory and costs on CUDA, against what PyTorch's own kernels allocate at full size."""

import hashlib
import json

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

import acsolve
from acsolve.core.budget import MIB
from acsolve.core.roofline import PRESETS
from acsolve.pytorch.costs import formulas, models, probe
from acsolve.pytorch.costs.kernel import Kernel
from acsolve.pytorch.fx import custom_ops
from acsolve.trials import models as workloads
from experiments import card

aten = torch.ops.aten
LLAMA = {"width": 2048, "mlp_width": 8192, "heads": 32, "kv_heads": 8, "vocabulary": 32000}
MODELS = {
    "llama": {"layers": 1, "batch": 2, "length": 4096, "dtype": "bfloat16", **LLAMA},
    "gpt2": {"layers": 1, "width": 768, "heads": 12, "batch": 16, "length": 1024, "dropout": 0.1},
    "resnet": {"depths": [1, 1], "width": 64, "batch": 64, "side": 224},
}


@pytest.fixture
def priced(monkeypatch):
    """Collects the kernels whose scratch is asked for, with the answers."""
    found, scratch = {}, probe.scratch
    monkeypatch.setattr(probe, "scratch", lambda kernels: found.update(scratch(kernels)) or found)
    return found


def real_scratch(kernel):
    args, kwargs = probe._as_assumed(kernel).arguments(probe._dummy)
    kernel.target(*args, **kwargs)
    torch.cuda.reset_peak_memory_stats()
    result = kernel.target(*args, **kwargs)
    requested = torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"]
    del result
    return requested["peak"] - requested["current"]


def assert_upper_bounds(priced):
    large = {k: size for k, size in priced.items() if k.bytes > 32 * MIB and "mm" not in k.name}
    real = {kernel: real_scratch(kernel) for kernel in large if "convolution" not in kernel.name}
    assert len(real) > 1
    assert not [str(k) for k, size in real.items() if size > min(large[k], formulas.scratch(k))]
    assert sum(large[k] for k in real) <= 1.2 * sum(real.values()) + sum(k.bytes for k in real) / 50


@pytest.mark.parametrize("model", MODELS)
def test_scaled_probes_and_formulas_bound_the_scratch_of_large_kernels(model, priced):
    work = workloads.build(model, device="cuda", **MODELS[model])
    assert card.peaks(lambda: acsolve.capture_all(work.model, *work.inputs)).allocated < 140 * MIB
    assert_upper_bounds(priced)


def test_so_they_do_for_flash_attention_with_grouped_heads(priced):
    query, key = (torch.ones(2, heads, 3000, 128).cuda().bfloat16() for heads in (32, 8))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        acsolve.capture(
            lambda q, k: F.scaled_dot_product_attention(q, k, k, enable_gqa=True).sum(),
            query.requires_grad_(),
            key.requires_grad_(),
        )
    assert_upper_bounds(priced)


def test_probes_give_back_what_they_took(tmp_path, monkeypatch):
    monkeypatch.setenv("ACSOLVE_CACHE_DIR", str(tmp_path))
    x = torch.ones(8192, 8192, device="cuda", requires_grad=True)
    before = torch.cuda.memory_reserved()
    graph = acsolve.capture(lambda x: x.logsumexp(1).sum(), x)
    assert max(op.scratch for op in graph.ops) >= x.nbytes
    assert torch.cuda.memory_reserved() == before


def test_an_op_whose_integers_carry_constraints_is_never_launched():
    counts = torch.full((8,), 4, device="cuda")
    target = aten.repeat_interleave.Tensor
    kernel = Kernel.of(target, (counts,), {"output_size": 32}, counts.new_empty(32))
    assert card.peaks(lambda: probe.scratch([kernel])).allocated == 0
    assert probe.scratch([kernel])[kernel] > 0


def test_figures_that_release_0_1_0_stored_are_measured_again(tmp_path, monkeypatch):
    monkeypatch.setenv("ACSOLVE_CACHE_DIR", str(tmp_path))
    x = torch.ones(64, 64, device="cuda")
    kernel = Kernel.of(aten.mm.default, (x, x), {}, x)
    setting = f"{torch.cuda.get_device_name()}, cuDNN benchmark False, torch {torch.__version__}"
    old = tmp_path / f"scratch-v1-{hashlib.sha256(setting.encode()).hexdigest()[:16]}.json"
    old.write_text(json.dumps({"format": 1, "setting": setting, "figures": {str(kernel): 2**25}}))
    assert probe.scratch([kernel])[kernel] < MIB


def test_the_roofline_is_the_cards_own_and_knows_tf32():
    name, plain = models.resolve("roofline", torch.device("cuda"))
    assert name == f"roofline:{torch.cuda.get_device_name()}"
    if card.IS_NULL:  # which has an H100's properties
        for rate in ("flops_per_second", "half_flops_per_second", "bytes_per_second"):
            assert getattr(plain, rate) == pytest.approx(getattr(PRESETS["h100"], rate), rel=0.1)
    torch.set_float32_matmul_precision("high")
    try:
        _, fast = models.resolve("roofline", torch.device("cuda"))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert fast.flops_per_second > plain.flops_per_second


def test_flex_attention_costs_what_attention_does_and_keeps_its_cap_uncompiled():
    q = torch.ones(2, 8, 1024, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def flops(attention):
        graph = acsolve.capture(lambda q: attention(q, q, q).float().sum(), q, backend="inductor")
        return sum(op.flops for op in graph.ops)

    assert flops(flex_attention) == flops(F.scaled_dot_product_attention) > 0
    step = acsolve.compile(lambda q: flex_attention(q, q, q).sum(), peak="min", backend="aot_eager")
    seen = card.peaks(lambda: step(q).backward())
    assert seen.reserved <= acsolve.pytorch.explain.report(step).peak_bytes


@pytest.mark.parametrize("listed", [False, True])
def test_a_triton_kernel_is_recomputed_only_if_its_module_is_listed(listed, monkeypatch):
    monkeypatch.setattr(custom_ops, "PURE_TRITON_MODULES", {__name__} if listed else set())
    import triton
    import triton.language as tl

    @triton.jit
    def double(source, target):
        tl.store(target + tl.program_id(0), 2 * tl.load(source + tl.program_id(0)))

    def loss(x, w):
        double[(64,)](x, doubled := torch.empty_like(x))
        return (doubled * w).sum()

    graph = acsolve.capture(loss, torch.ones(64).cuda(), torch.ones(64).cuda().requires_grad_())
    [kernel] = [op for op in graph.ops if "triton" in op.target]
    assert bool(kernel.pinned) != listed


def test_what_only_a_first_call_allocates_is_no_scratch(monkeypatch, tmp_path):
    """With `cudnn.benchmark`, a first call tries every algorithm, each with its workspace."""
    monkeypatch.setenv("ACSOLVE_CACHE_DIR", str(tmp_path))
    x = torch.ones(1024, device="cuda")
    workspaces = iter([64 * MIB])

    def tuning():
        torch.empty(next(workspaces, MIB), dtype=torch.uint8, device="cuda")
        return x.sin()

    monkeypatch.setattr(probe, "_call", lambda kernel: tuning)
    kernel = Kernel.of(aten.sin.default, (x,), {}, x.sin())
    assert MIB <= probe.scratch([kernel])[kernel] < 2 * MIB
