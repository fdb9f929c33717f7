import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import acsolve
from acsolve.core.roofline import Roofline
from acsolve.core.schedule import plain_schedule
from acsolve.pytorch.costs.kernel import Kernel, flops
from acsolve.pytorch.costs.store import Store
from tests.pytorch.helpers import planned, settled_peak, tower
from tests.pytorch.programs import Program


def plain_peak(graph):
    return acsolve.simulate(graph, plain_schedule(graph)).peak_bytes


def test_the_graph_has_eagers_flops_and_the_measured_peak():
    model, x = tower()
    graph = acsolve.capture(model, x, cost="flops")
    with FlopCounterMode(display=False) as counter:
        model(x).backward()
    assert graph.base_cost == counter.get_total_flops()
    assert plain_peak(graph) == settled_peak(planned(model, peak=1.0), model, x)
    assert graph.parameter_bytes == 4 * sum(p.numel() for p in model.parameters())
    assert {"blocks.0.up", "blocks.3.down"} <= {op.module for op in graph.ops}


def test_a_grouped_convolution_costs_its_groups_only():
    layer, x = nn.Conv2d(8, 8, 3, padding=1, groups=4, bias=False), torch.randn(2, 8, 5, 5)
    forward = 2 * (2 * 5 * 5) * (8 * 2 * 3 * 3)
    assert acsolve.capture(layer, x.requires_grad_(), cost="flops").base_cost == 3 * forward


def test_capture_changes_nothing():
    model, x = Program(["batch_norm", "dropout", "update_after_a_break"], True), torch.randn(192, 8)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    assert len(acsolve.capture_all(model, x)) > 1
    torch.testing.assert_close(
        (model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0
    )


def test_a_model_on_the_meta_device_may_be_of_any_size():
    with torch.device("meta"):
        model, x = tower(rows=2**22, depth=2, width=2**14)
    graph = acsolve.capture(model, kwargs={"x": x}, cost="h100")
    assert graph.cost_model == "roofline:h100" and plain_peak(graph) > 10**12


def test_several_graphs_must_be_picked_from():
    model, x = tower(breaks=(1,))
    with pytest.raises(acsolve.InputError, match=r"index=.*0: forward.*1: "):
        acsolve.capture(model, x)
    assert acsolve.capture(model, x, index=1) == acsolve.capture_all(model, x)[1]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.detach().sin(), "no training graph"),
        (lambda x: x.sin() if x.sum() > 0 else x.cos(), "reads a tensor's data"),
        (3, "a module or a function"),
    ],
)
def test_what_cannot_be_captured_says_why(function, cause):
    with pytest.raises(acsolve.InputError, match=cause):
        acsolve.capture(function, torch.randn(4, requires_grad=True))


def test_a_roofline_of_ones_own_prices_arithmetic_or_traffic():
    card = Roofline(flops_per_second=1e9, bytes_per_second=1e9, launch_seconds=0)
    x, w = torch.randn(64, 64), torch.randn(64, 64, requires_grad=True)
    costs = {op.name: op.cost for op in acsolve.capture(lambda: (x @ w).sin(), cost=card).ops}
    assert (costs["mm"], costs["sin"]) == (2 * 64**3, 2 * 64 * 64 * 4)


def test_a_slowdown_applies_to_the_ops_that_it_names():
    card = Roofline(1e9, 1e9, launch_seconds=0, slowdowns=(("sin", 3),))
    x = torch.randn(64, 64, requires_grad=True)
    costs = {op.name: op.cost for op in acsolve.capture(lambda: x.sin().exp(), cost=card).ops}
    assert (costs["sin"], costs["exp"]) == (3 * 2 * x.nbytes, 2 * x.nbytes)


def test_timings_are_measured_once_and_survive_a_damaged_store(monkeypatch, tmp_path):
    monkeypatch.setenv("ACSOLVE_CACHE_DIR", str(tmp_path))
    model, x = tower(depth=1)
    first = acsolve.capture(model, x, cost="measured")
    assert first.cost_model == "measured" and first == acsolve.capture(model, x, cost="measured")
    store = Store("nanoseconds", torch.device("cpu"))
    assert {op.cost for op in first.ops if op.target} == set(store.figures.values())
    store.path.write_text("{")
    assert all(op.cost > 0 for op in acsolve.capture(model, x, cost="measured").ops if op.target)


def test_a_store_of_format_1_still_opens(monkeypatch, tmp_path):
    monkeypatch.setenv("ACSOLVE_CACHE_DIR", str(tmp_path))
    path = Store("scratch", torch.device("cpu")).path
    assert "-v1-" in path.name
    path.write_bytes(b'\xef\xbb\xbf{"format": 1, "setting": "a CPU",\r\n"figures": {"aten.mm": 7}}')
    assert Store("scratch", torch.device("cpu")).figures == {"aten.mm": 7}


def test_a_product_into_a_wider_type_costs_what_any_does():
    total, left, right = torch.empty(4, 8), *(torch.empty(x).bfloat16() for x in ((4, 2), (2, 8)))
    arguments = total, left, right, torch.float32
    assert flops(Kernel.of(torch.ops.aten.addmm.dtype, arguments, {}, total)) == 2 * 4 * 2 * 8
