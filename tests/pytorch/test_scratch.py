"""Scratch memory: learned without running large kernels, and counted for every kind of op."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import map as mapped
from torch._higher_order_ops import scan

import acsolve
from acsolve.pytorch import compat
from acsolve.pytorch.costs import formulas, probe, scaling
from acsolve.pytorch.costs.kernel import Kernel
from acsolve.pytorch.costs.store import Store
from acsolve.pytorch.explain import report
from tests.pytorch.helpers import peak_of, planned, settled_peak

aten = torch.ops.aten
SAME = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1)
LARGE = {
    "a reduction": lambda: (aten.logsumexp.default, torch.empty(3000, 4001), [1]),
    "a transposed softmax": lambda: (aten._softmax.default, torch.empty(2500, 2500).T, 1, False),
    "a convolution": lambda: (
        *(aten.convolution.default, torch.empty(24, 24, 96, 96), torch.empty(24, 24, 3, 3), None),
        *SAME,
    ),
    "a convolution whose library depends on the batch": lambda: (
        *(aten.convolution.default, torch.empty(16, 16, 200, 200), torch.empty(4, 16, 1, 1), None),
        *([1, 1], [0, 0], *SAME[2:]),
    ),
}


@pytest.fixture
def launched(monkeypatch, tmp_path):
    """The kernels that probes run."""
    monkeypatch.setenv("ACSOLVE_CACHE_DIR", str(tmp_path))
    kernels, call = [], probe._call
    monkeypatch.setattr(probe, "_call", lambda kernel: kernels.append(kernel) or call(kernel))
    return kernels


def kernel_of(target, *args):
    with compat.FakeTensorMode(allow_non_fake_inputs=True):
        return Kernel.of(target, args, {}, target(*args))


@pytest.mark.parametrize("name", LARGE)
def test_a_large_kernels_scratch_is_scaled_up_from_small_ones(name, launched):
    kernel = kernel_of(*LARGE[name]())
    estimate = probe.scratch([kernel])[kernel]
    assert 0 < max(small.bytes for small in launched) <= scaling.MOST_BYTES < kernel.bytes
    real = probe._scratch(kernel)
    assert 0 < real <= estimate <= 1.1 * real


def test_a_convolution_with_as_many_filters_as_images_shrinks_only_its_batch():
    shapes = ((128, 128, 56, 56), (128, 256, 56, 56), (128, 256, 1, 1))
    with compat.FakeTensorMode():
        gradient, images, filters = (torch.empty(shape) for shape in shapes)
        images = images.contiguous(memory_format=torch.channels_last)
        given = (gradient, images, filters, [0], [1, 1], [0, 0], *SAME[2:], [True, True, False])
        results = aten.convolution_backward.default(*given)
    small = scaling._resized(
        Kernel.of(aten.convolution_backward.default, given, {}, results),
        {scaling.Axis(128, batch=True): 2},
    )
    assert [x.shape[0] for x in small.inputs + small.outputs] == [2, 2, 128, 2, 128]


def test_a_timing_keeps_to_the_bytes_that_it_is_allowed(launched):
    kernel = kernel_of(aten.sin.default, torch.empty(2**13, 2**13))
    assert probe.nanoseconds([kernel], cap=2**26)[kernel] > 0
    assert max(small.bytes for small in launched) <= scaling.MOST_BYTES


def test_a_model_on_the_meta_device_has_the_scratch_of_a_real_one():
    def scratch(device):
        x = torch.empty(64, 2048, device=device, requires_grad=True)
        return [op.scratch for op in acsolve.capture(lambda x: x.logsumexp(1).sum(), x).ops]

    assert scratch("meta") == scratch("cpu") and max(scratch("cpu")) >= 64 * 2048 * 4


def test_an_opaque_op_is_taken_to_copy_its_tensors_unless_its_scratch_is_declared(monkeypatch):
    @torch.library.custom_op("scratch_test::spread", mutates_args=())
    def spread(x: torch.Tensor) -> torch.Tensor:
        raise AssertionError(f"it ran, on {x.data_ptr()}")

    spread.register_fake(torch.empty_like)
    x, w = torch.ones(256, 64), torch.ones(64, requires_grad=True)

    def scratch():
        graph = acsolve.capture(lambda x, w: (spread(x) * w).sum(), x, w)
        return next(op.scratch for op in graph.ops if "spread" in op.target)

    assert 2 * x.nbytes <= scratch() < 3 * x.nbytes
    monkeypatch.setattr(formulas, "_declared", {})
    acsolve.declare_scratch(torch.ops.scratch_test.spread, lambda x: 8 * x.nbytes)
    assert 8 * x.nbytes <= scratch() < 9 * x.nbytes


def test_a_smaller_image_that_takes_another_kernel_stays_under_the_cap():
    net = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 8, 3, padding=1))
    step = planned(lambda x: net(x).square().mean(), peak="min", largest=[(1, 8, 56, 56)])
    sizes = [(56, 56), (50, 50), (56, 45), (44, 44)]
    peaks = [settled_peak(step, net, torch.randn(1, 8, *size)) for size in sizes]
    assert peaks[0] < max(peaks) <= report(step).peak_bytes


LOOPS = {
    "map": lambda x: mapped(lambda row: row.sin().exp(), x),
    "scan": lambda x: scan(
        lambda c, row: ((c * row).sin(), (c + row).exp()), torch.ones(64, 64), x
    )[1],
    "cond": lambda x: torch.cond(
        x.sum() < 0, torch.sin, lambda x: x.repeat(3, 1, 1).cumsum(0)[:32].sin(), (x,)
    ),
}


# Inductor does not compile this scan's backward, with or without acsolve.
ON_INDUCTOR = [pytest.param(name, "inductor", marks=pytest.mark.slow) for name in ("map", "cond")]


@pytest.mark.parametrize(("name", "backend"), [*product(LOOPS, ["aot_eager"]), *ON_INDUCTOR])
def test_the_cap_holds_with_control_flow(name, backend):
    model, x = nn.Linear(64, 64), torch.randn(32, 64, 64)
    step = planned(
        lambda x: LOOPS[name](model(x).exp()).tanh().mean(),
        peak="min",
        backend=backend,
        fullgraph=True,
    )
    seen = settled_peak(step, model, x)
    assert seen <= report(step).peak_bytes <= 1.3 * seen


def test_a_fused_loop_is_counted_as_it_is_generated():
    """The gradient of a plain mean does not read the scores, so it cannot be written over them."""
    head, x = nn.Linear(16, 2048), torch.randn(1024, 16)
    for loss in (torch.mean, lambda scores: F.log_softmax(scores, 1)[:, 0].mean()):
        step = planned(lambda x, loss=loss: loss(head(x)), peak="2MiB", backend="inductor")
        step(x).backward()
        assert 0.97 * report(step).peak_bytes <= peak_of(step, head, x) <= report(step).peak_bytes


def test_code_that_cannot_be_checked_against_a_cap_is_refused_with_a_way_out():
    w, x = torch.ones(8, requires_grad=True), torch.randn(8)
    step = acsolve.compile(lambda x: (x * w).sum(), peak="1MiB", options={"cpp_wrapper": True})
    with pytest.raises(acsolve.BudgetError, match=r"cpp_wrapper.*budget="):
        step(x)
    step = acsolve.compile(lambda x: (x * w)[x > 0].sum(), peak="1MiB", fullgraph=True)
    with pytest.raises(acsolve.BudgetError, match=r"depends on data.*aot_eager"):
        step(x)


def test_a_sharded_tensor_between_graphs_counts_as_its_shard():
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def loss(x):
        x = DTensor.from_local(x, mesh, [Shard(0)], run_check=False)
        torch._dynamo.graph_break()
        x = torch.compiler.disable(torch.sin)(x)
        return x.cos().to_local().sum()

    torch.distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    try:
        mesh, x = DeviceMesh("cpu", list(range(8))), torch.ones(128, 1024, requires_grad=True)
        step = planned(loss, peak="min")
        step(x).backward()
    finally:
        torch.distributed.destroy_process_group()
    assert report(step).peak_bytes < 8 * x.nbytes  # the size of one whole tensor


def test_a_function_is_planned_however_often_it_is_compiled():
    w = torch.ones(8, requires_grad=True)
    for _ in range(10):
        step = planned(lambda x: (x * w).sin().sum(), peak="1MiB")
        step(w.detach()).backward()
        assert report(step).plans


def test_a_timing_from_a_warm_cache_is_measured_again_and_then_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("ACSOLVE_CACHE_DIR", str(tmp_path))
    x = torch.ones(64, 64)
    kernel = Kernel.of(torch.ops.aten.mm.default, (x, x), {}, x)
    Store("nanoseconds", x.device).add({str(kernel): 1})
    found = probe.nanoseconds([kernel])
    assert found[kernel] > 1 and probe.nanoseconds([kernel]) == found


def unpacked_with_variables(packed, scale):
    low, high = packed & 15, packed >> 4
    both = torch.cat([low, high], 1)
    return both * scale


DEQUANTIZING = {
    "in_place": lambda packed, scale: packed.repeat(1, 2).float().mul_(scale),
    "in_steps": lambda packed, scale: (packed.repeat(1, 2).float() - 8) * scale,
    "with_variables": unpacked_with_variables,
}


@pytest.mark.parametrize("name", DEQUANTIZING)
def test_a_custom_op_that_dequantizes_is_planned_at_eagers_own_peak(name):
    schema = "(Tensor packed, Tensor scale) -> Tensor"
    op = torch.library.custom_op(f"scratch_test::{name}", mutates_args=(), schema=schema)
    op = op(DEQUANTIZING[name])
    op.register_fake(lambda packed, scale: scale.new_empty(len(packed), 2 * packed.shape[1]))
    packed, scale = torch.ones(512, 256, dtype=torch.uint8), torch.ones(512, 1)
    model, x = nn.Linear(2, 512), torch.ones(1, 2)

    def loss(x):
        return (model(x) @ op(packed, scale)).sum()

    cap = int(1.02 * peak_of(loss, model, x))
    step = planned(loss, peak=cap, chunk=False)
    assert settled_peak(step, model, x) <= report(step).peak_bytes <= cap
