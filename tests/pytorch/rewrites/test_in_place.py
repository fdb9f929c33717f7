"""Under a peak on `aot_eager`, pointwise ops write over tensors that nothing else reads."""

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile

import acsolve
from acsolve.pytorch.explain import report
from acsolve.pytorch.rewrites import in_place
from tests.pytorch.helpers import planned, settled_peak, tower

aten = torch.ops.aten
ARGUMENTS = {"pow": (3,), "threshold_backward": (0,), "leaky_relu_backward": (0.1, False)}
ARGUMENTS |= {"softplus_backward": (1, 20)}


def allocations(function):
    with profile(profile_memory=True) as session:
        result = function()
    events = session.profiler.kineto_results.events()
    return result, sum(e.nbytes() for e in events if e.name() == "[memory]" and e.nbytes() > 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("op", [*in_place._IN_PLACE, *in_place._WITH_OUTPUT], ids=str)
def test_each_op_gives_the_same_bits_in_place_and_allocates_no_result(op, dtype):
    torch.manual_seed(0)
    name = op.overloadpacket.__name__
    count = sum(str(argument.type) == "Tensor" for argument in op._schema.arguments)
    tensors = [torch.randn(67, 131).to(dtype) for _ in range(count)]
    graph = torch.fx.Graph()
    inputs = [graph.placeholder(f"x{i}") for i in range(count)]
    arguments = (*inputs, *ARGUMENTS.get(name, ()))
    if name == "elu_backward":
        arguments = (inputs[0], 1, 1, 1, False, inputs[1])
    graph.output(node := graph.call_function(op, arguments))
    functional = torch.fx.GraphModule({}, graph)
    wanted, before = allocations(lambda: functional(*tensors))

    in_place.overwrite(node, 0)
    overwriting = torch.fx.GraphModule({}, graph)
    found, after = allocations(lambda: overwriting(*tensors))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)
    assert found.data_ptr() == tensors[0].data_ptr()
    assert after <= before - found.nbytes


def test_the_lowest_peak_is_below_that_of_the_functional_graph():
    up, down = torch.nn.Linear(8, 256), torch.nn.Linear(256, 8)
    model, x = torch.nn.Sequential(up, torch.nn.GELU(), down), torch.randn(512, 8)

    def loss(x):
        return model(x).square().mean()

    step = planned(loss, peak="min", chunk=False)
    functional = acsolve.solve(acsolve.capture(loss, x), peak="min").peak_bytes
    assert settled_peak(step, model, x) <= report(step).peak_bytes < 0.75 * functional


@pytest.mark.parametrize("dynamic", [False, True])
def test_backward_gives_eagers_bits_every_time(dynamic):
    model, x = tower(depth=3)
    scale = torch.rand(16, requires_grad=True)

    def loss(x):
        return (2 - F.silu(model.run(x.sin() * 3, 0, 3).t().tanh().t() + x) * scale).square().sum()

    weights, before = [scale, *model.parameters()], x.clone()
    wanted = torch.autograd.grad(loss(x), weights)
    value = planned(loss, peak=0.6, chunk=False, dynamic=dynamic)(x)
    for _ in range(2):
        found = torch.autograd.grad(value, weights, retain_graph=True)
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert torch.equal(x, before)
