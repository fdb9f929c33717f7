"""Offloading to a file, against eager's bits and the profiler's count."""

import errno
import gc
import os
import stat

import pytest
import torch

import acsolve
from acsolve.pytorch.explain import report
from acsolve.pytorch.offload.link import far_memory
from acsolve.pytorch.step import step_of
from tests.pytorch.helpers import peak_of, planned, tower, training_run


@pytest.fixture
def offloading(tmp_path):
    """A step under half of eager's peak, its model and its input."""

    def make(rows=32768, **options):
        model, x = tower(rows=rows, depth=4, dropout=0.1)
        far = {"offload": "256MiB", "offload_to": tmp_path, "offload_bandwidth": "50GB"}
        cap = peak_of(model, model, x) // 2
        model.zero_grad()
        return planned(model, **{"peak": cap, "chunk": False} | far | options), model, x

    return make


def far_of(step):
    return far_memory(step_of(step).request.options.offload, torch.device("cpu"))


def transfers_of(step):
    return report(step).plans[0].solution.transfers


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_the_cap_holds_with_less_recomputation(offloading, backend):
    step, model, x = offloading(backend=backend)
    result = acsolve.verify(step, x)
    assert result and result.peak_bytes == pytest.approx(report(step).peak_bytes, rel=0.01)
    assert transfers_of(step) and "offloads " in acsolve.explain(step)
    plan = report(step).plans[0]
    without = acsolve.solve(plan.graph, peak=result.cap_bytes, solver="mincut")
    assert plan.solution.extra_cost < without.extra_cost and not without.transfers
    assert peak_of(step, model, x) <= result.cap_bytes


def test_gradients_keep_their_bits_as_sizes_change(tmp_path):
    model, x = tower(rows=32768, depth=4, dropout=0.1)
    far = {"offload": "256MiB", "offload_to": tmp_path, "offload_bandwidth": "50GB"}
    cap, steps = peak_of(model, model, x) // 2, []

    def wrap(model):
        steps.append(planned(model, peak=cap, chunk=False, largest=x.shape, **far))
        return steps[0]

    batches = [x[:30000], x, x[:777]]
    found = training_run(model, wrap, batches)
    assert transfers_of(steps[0])
    torch.testing.assert_close(found, training_run(model, lambda m: m, batches), rtol=0, atol=0)


def test_pages_are_held_only_while_a_backward_may_run_and_are_used_again(offloading):
    step, model, x = offloading(peak=0.5)  # a fraction is for each call
    weights = list(model.parameters())
    loss = step(x)
    far = far_of(step)
    once = far.pages_in_use
    first = torch.autograd.grad(loss, weights, retain_graph=True)
    other = step(2 * x)
    assert far.pages_in_use == 2 * once > 0
    torch.testing.assert_close(torch.autograd.grad(loss, weights), first, rtol=0, atol=0)
    assert far.pages_in_use == once
    del other
    assert far.pages_in_use == 0
    step(x).backward()
    assert far.pages_made == 2 * once


def test_the_capacity_is_never_passed(offloading):
    step, _, x = offloading(peak=0.5, offload="9MB")
    held = step(x)
    assert 0 < far_of(step).pages_made * far_of(step).page <= 9_000_000
    with pytest.raises(acsolve.BudgetError, match=r"offload=9\.0 MB is used up"):
        step(x)
    held.backward()
    gc.collect()
    assert far_of(step).pages_in_use == 0


def test_nothing_is_offloaded_over_a_very_slow_link(offloading):
    step, _, x = offloading(offload_bandwidth="1MB")
    step(x).backward()
    assert not transfers_of(step) and report(step).extra_cost > 0


def test_the_file_is_private_and_has_no_name_and_the_bandwidth_is_measured(offloading, tmp_path):
    step, _, x = offloading(offload_bandwidth=None, peak="min")
    step(x).backward()
    status = os.fstat(far_of(step)._file.fileno())
    assert status.st_nlink == 0 and stat.S_IMODE(status.st_mode) == 0o600
    assert not list(tmp_path.iterdir()) and report(step).plans[0].graph.link.bandwidth > 0


def test_a_full_disk_is_named_and_the_next_step_runs(offloading, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    step, _, x = offloading()
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", full)
        with pytest.raises(acsolve.AcsolveError, match="No space left on device"):
            step(x)
    gc.collect()
    assert far_of(step).pages_in_use == 0
    assert acsolve.verify(step, x)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"offload_to": "/no/such/folder"}, "not a folder"),
        ({"offload": None}, "need offload="),
        ({"offload": 0.5}, "not a size"),
        ({"peak": None, "budget": 0.5}, "needs peak="),
        ({"offload_to": None}, "no host to offload to"),
    ],
)
def test_bad_options_are_named(offloading, options, cause):
    with pytest.raises(acsolve.InputError, match=cause):
        step, _, x = offloading(rows=8, **options)
        step(x)


def test_enable_offloads(tmp_path):
    model, x = tower(rows=32768, depth=4)
    far = {"offload": "256MiB", "offload_to": tmp_path, "offload_bandwidth": "50GB"}
    cap = peak_of(model, model, x) * 2 // 3
    acsolve.enable(model, peak=cap, chunk=False, backend="aot_eager", **far)
    model(x).sum().backward()
    assert "offloads " in acsolve.explain(model)


def test_micro_batches_keep_the_cap_with_offload(tmp_path):
    model, x = tower(rows=8192, depth=4)
    far = {"offload": "256MiB", "offload_to": tmp_path, "offload_bandwidth": "50GB"}
    step = planned(model, peak=peak_of(model, model, x) // 8, **far)
    assert acsolve.verify(step, x) and "micro-batches" in acsolve.explain(step)
