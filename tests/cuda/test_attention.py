"""Attention loses its causal mask and gets the kernel for none, and each kernel is recomputed."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

import acsolve
from acsolve.core.budget import MIB
from acsolve.pytorch.costs import probe
from acsolve.pytorch.explain import report
from acsolve.pytorch.fx.nodes import arguments, op_name
from acsolve.pytorch.rewrites import masks
from acsolve.pytorch.runtime.call import StepCall
from acsolve.trials import models
from experiments import card
from tests.cuda.test_cap import BACKENDS, assert_right_values, train


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_causal_mask_that_is_larger_than_the_cap_is_never_made(dtype):
    length, cap = 32768, 256 * MIB
    layer, x = nn.Linear(64, 64).to("cuda", dtype), torch.randn(length, 64).to("cuda", dtype)

    def loss(x):
        heads, places = layer(x)[None, None], torch.arange(length, device="cuda")
        mask = places[:, None] >= places
        return F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), mask).float().mean()

    step = acsolve.compile(loss, peak=cap, backend="aot_eager")
    with card.only_free(cap):
        train(step, layer, x)
    assert "no mask of length x length" in acsolve.explain(step)
    assert_right_values(step, x)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("peak", "dynamic"), [("4GiB", True), ("150MiB", False)])
def test_attention_with_no_more_mask_gets_the_flash_kernel(backend, peak, dynamic, quick_inductor):
    sizes = {"layers": 2, "width": 256, "mlp_width": 512, "heads": 4, "kv_heads": 2}
    work = models.build("llama", device="cuda", dtype="bfloat16", batch=8, length=2048, **sizes)
    step = acsolve.compile(work.model, peak=peak, backend=backend, dynamic=dynamic, effort=0.1)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        step(*work.inputs).backward()
        assert_right_values(step, *work.inputs)
    [plan] = report(step).plans
    kernels = {op.target for op in (plan.body or plan).graph.ops if "attention" in op.target}
    assert kernels and all("flash" in kernel for kernel in kernels)


def test_that_kernel_is_called_as_pytorch_would_call_it():
    """The null GPU shows no values, so the oracle is PyTorch's own trace of causal attention."""

    def traced(**how):
        def step(query, key, value, gradient):
            places = torch.arange(256, device="cuda")
            mask = {} if how else {"attn_mask": places[:, None] >= places}
            out = F.scaled_dot_product_attention(query, key, value, scale=0.3, **mask, **how)
            return out, *torch.autograd.grad(out, (query, key, value), gradient)

        return make_fx(step, tracing_mode="fake")(*tensors).graph

    def formula(x):
        if not isinstance(x, torch.fx.Node) or x.op == "placeholder":
            return str(x)
        if op_name(x) in ("detach", "alias", "permute", "clone"):  # they come in pairs
            return formula(x.args[0])
        if op_name(x) == "getitem":  # the offsets of packed sequences, of which there are none
            unused = x.args[1] in (2, 3) and "backward" not in op_name(x.args[0])
            return "None" if unused else (formula(x.args[0]), x.args[1])
        return op_name(x), {name: formula(given) for name, given in arguments(x).items()}

    tensors = [torch.randn(2, 4, 256, 64).cuda().bfloat16().requires_grad_() for _ in range(4)]
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        graphs = masks.apply(traced(), None).graph, traced(is_causal=True)
    found, wanted = (list(map(formula, graph.output_node().args[0])) for graph in graphs)
    assert found == wanted and "flash_attention_backward" in str(found)


def test_no_kernel_is_probed_once_the_step_has_begun(tmp_path, monkeypatch):
    """The graph with its mask is never run, but the report needs its cost."""
    monkeypatch.setenv("ACSOLVE_CACHE_DIR", str(tmp_path))
    events, x = [], torch.randn(2, 4, 2048, 64, device="cuda", requires_grad=True)
    for owner, name in ((probe, "_run_all"), (StepCall, "traced")):
        real = getattr(owner, name)

        def noting(*args, real=real, name=name):
            events.append(name)
            return real(*args)

        monkeypatch.setattr(owner, name, noting)

    def loss(x):
        places = torch.arange(2048, device="cuda")
        return F.scaled_dot_product_attention(x, x, x, places[:, None] >= places).sin().sum()

    acsolve.compile(loss, peak="1GiB", backend="aot_eager")(x).backward()
    assert events[0] == "_run_all" and events[events.index("traced") :] == ["traced"]


class Attention(nn.Linear):
    def __init__(self, dropout):
        super().__init__(64, 64)
        self.dropout = dropout

    def forward(self, x):
        query = super().forward(x)
        return x + F.scaled_dot_product_attention(query, x, x, None, self.dropout, is_causal=True)


class Attentions(nn.Sequential):
    def forward(self, x):
        return super().forward(x).float().square().mean()


@pytest.mark.parametrize(
    ("backend", "limit"),
    [("eager", {"peak": "min"}), ("aot_eager", {"peak": "min"}), ("aot_eager", {"budget": 0})],
    ids=str,
)
@pytest.mark.parametrize("kernel", ["CUDNN", "FLASH", "EFFICIENT", "MATH"])
def test_each_kernel_gives_eagers_gradients_when_it_is_recomputed(kernel, backend, limit):
    if kernel == "CUDNN" and card.IS_NULL:
        pytest.skip("nothing stands in for cuDNN's attention")
    layers = map(Attention, (0.0, 0.25, 0.0, 0.25))  # cuDNN takes only sixteenths
    model = Attentions(*layers).to("cuda", torch.bfloat16)
    x = torch.randn(4, 4, 1024, 64).to("cuda", torch.bfloat16)
    step = acsolve.compile(model, backend=backend, effort=0.1, **limit)
    with sdpa_kernel(getattr(SDPBackend, "MATH" if kernel == "MATH" else f"{kernel}_ATTENTION")):
        step(x).backward()
        assert_right_values(step, x)
    assert report(step).extra_cost > 0
