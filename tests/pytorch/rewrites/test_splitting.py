"""Micro-batches and tiles, against eager's gradients and the profiler's peak."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import acsolve
from acsolve.core.roofline import Roofline
from acsolve.planning import one_graph
from acsolve.planning.variants import Variant
from acsolve.pytorch.check import measure
from acsolve.pytorch.explain import report
from acsolve.pytorch.rehearsal import rehearse
from acsolve.pytorch.rewrites import tiles
from tests.pytorch.helpers import Tower, peak_of, planned, training_run

pytestmark = pytest.mark.filterwarnings("error::acsolve.core.errors.PlanWarning")


class Loss(nn.Module):
    def __init__(self, net, loss):
        super().__init__()
        self.net, self.loss = net, loss

    def forward(self, batch):
        return 3 * self.loss(self.net, batch)


def llama(batch, length):
    """The examples have different numbers of valid labels, and the second has none."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 128, "vocab_size": 128}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1, use_cache=False
    )
    tokens = torch.randint(128, (batch, length))
    labels = tokens.masked_fill(torch.rand(tokens.shape) < torch.rand(batch, 1) / 2, -100)
    labels[1:2] = -100
    model = transformers.LlamaForCausalLM(config)
    return Loss(model, lambda net, x: net(input_ids=x, labels=labels).loss), tokens


def mlp(*middle, loss=lambda y: y.square().mean(), rows=96):
    torch.manual_seed(0)
    layers = (nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), *middle, nn.Tanh(), nn.Linear(8, 4))
    model = Loss(nn.Sequential(*layers), lambda net, x: loss(net(x)))
    return model.double(), torch.randn(rows, 4, dtype=torch.float64)


def checked(model, batch, tolerance=1e-5, **options):
    """The step and its plan, once it has trained like eager within the peak that it predicts."""
    steps = []

    def wrap(twin):
        steps.append((planned(twin, **{"effort": 0.1} | options), twin))
        return steps[0][0]

    found, wanted = (training_run(model, how, [batch]) for how in (wrap, lambda same: same))
    torch.testing.assert_close(found, wanted, rtol=10 * tolerance, atol=tolerance)
    [(step, twin)] = steps
    assert peak_of(step, twin, batch) <= report(step).peak_bytes + 64
    return step, report(step).plans[0]


def test_micro_batches_give_the_whole_batchs_loss_with_no_product_repeated():
    model, tokens = llama(4, 256)
    step, plan = checked(model, tokens, peak=0.2, cost="flops")
    assert plan.variant.batches == 4
    assert "The batch of 4 runs as 4 micro-batches" in acsolve.explain(step)
    ours, eager = (measure.observe(lambda f=f: f(tokens).backward()) for f in (step, model))
    assert ours.flops == eager.flops


def test_a_micro_batch_recomputes_tiles_its_layers_and_chunks_its_loss():
    _, plan = checked(*llama(2, 256), peak="min")
    body = plan.body
    assert plan.variant.batches == 2 and body.chunks > 1 and body.variant.tiles
    assert len(body.solution.schedule) > len(body.graph.ops)


def test_no_rewrite_is_priced_below_the_ops_that_it_runs():
    """Were a loop priced as one op, its memory traffic would hide behind its products."""
    model, tokens = llama(1, 256)
    cost = Roofline(1e11, 1e10, launch_seconds=0)
    (joint,) = rehearse(model, tokens, cost=cost).joints
    whole = joint.graph(Variant(unmasked=True), probing=False)
    tiled = joint.graph(
        Variant(2, tiles=(2,) * len(joint.rewritten(Variant(tiles=(2,)))[1].splits)), probing=False
    )
    repeated = sum(op.flops for op in tiled.ops) - sum(op.flops for op in whole.ops)
    assert repeated > 0
    assert tiled.base_cost >= whole.base_cost + cost.nanoseconds(repeated, 0)


def test_on_inductor_a_planned_body_keeps_to_its_cap():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Embedding(9, 16, 0), Tower(depth=2)), torch.randint(9, (128, 16))
    with pytest.raises(acsolve.BudgetError):
        planned(model, peak=200_000, chunk=False)(x)
    step, plan = checked(model, x, peak=200_000, backend="inductor")
    assert plan.variant.batches > 1 and report(step).peak_bytes <= 200_000


def test_a_convolutional_network_with_norms_and_pooling_runs_as_micro_batches():
    torch.manual_seed(0)
    layers = (nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4).eval(), nn.ReLU(), nn.MaxPool2d(2))
    net = nn.Sequential(*layers, nn.Conv2d(4, 4, 3), nn.Flatten(), nn.LayerNorm(100))
    labels = torch.randint(100, (6,))
    model = Loss(net, lambda net, x: F.cross_entropy(net(x), labels)).double()
    _, plan = checked(model, torch.randn(6, 2, 16, 16).double(), 1e-10, peak="min")
    assert plan.variant.batches == 6


def test_global_pooling_of_channels_last_images_runs_as_micro_batches():
    torch.manual_seed(0)
    layers = (nn.Conv2d(2, 4, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 3, 1))
    model = Loss(nn.Sequential(*layers), lambda net, x: net(x).sin().mean()).double()
    images = torch.randn(6, 16, 16, 2).double().permute(0, 3, 1, 2)
    assert checked(model, images, 1e-10, peak="min")[1].variant.batches == 6


def assert_each_batch_is_split(model, batches, peak, **options):
    step, weights = planned(model, peak=peak, effort=0.1, **options), list(model.parameters())
    for batch in batches:
        found, wanted = (torch.autograd.grad(f(batch), weights) for f in (step, model))
        torch.testing.assert_close(found, wanted)
        assert report(step).plans[0].variant.batches > 1
        assert peak_of(step, model, batch) <= peak


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_batch_that_no_count_divides_is_split_and_so_is_any_other(backend):
    model, x = mlp(rows=4000)
    batches = [x[:rows] for rows in (2003, 1024, 1999, 3, 4000)]
    assert_each_batch_is_split(model, batches, 60_000, backend=backend)


def test_micro_batches_serve_changing_lengths_and_batch_sizes():
    torch.manual_seed(0)
    layers = (nn.Embedding(32, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 32))

    def loss(net, tokens):
        return F.cross_entropy(net(tokens)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

    batches = [torch.randint(32, sizes) for sizes in ((23, 50), (17, 41), (2, 50))]
    model = Loss(nn.Sequential(*layers), loss).double()
    assert_each_batch_is_split(model, batches, 100_000, dynamic=True, cost="flops")


def test_a_result_besides_the_loss_is_split_too_and_gets_its_gradient():
    """As the input of a head does, whose logits are deferred."""
    model, x = mlp(rows=64)
    weights = list(model.parameters())

    def forward(x):
        hidden = model.net[:3](x)
        return model.net[3:](hidden).square().sum() / (x > 0).sum(), hidden[:, :2] * 2

    def gradients(function, of_loss, of_hidden):
        loss, hidden = function(x)
        total = of_loss * loss + of_hidden * hidden.sin().sum() if of_hidden else of_loss * loss
        return hidden, torch.autograd.grad(total, weights)

    step = planned(forward, peak="min", effort=0.1)
    for factors in ((3, 0), (3, 2), (0, 1)):
        torch.testing.assert_close(gradients(step, *factors), gradients(forward, *factors))
    assert report(step).plans[0].variant.batches > 1
    ours, eager = (measure.observe(lambda f=f: gradients(f, 1, 0)) for f in (step, forward))
    assert ours.flops < 1.5 * eager.flops  # the batch runs once


def test_a_micro_batch_that_cannot_be_traced_is_declined(monkeypatch):
    monkeypatch.setattr("acsolve.pytorch.capture.joint.body_of", lambda *_: {}["a made-up fault"])
    step, plan = checked(*mlp(), 1e-10, peak="min")
    assert plan.variant.batches == 1 and "a made-up fault" in acsolve.explain(step)


def test_a_micro_batched_loss_can_be_divided_in_place():
    model, x = mlp()
    step = planned(lambda x: model.net(x).square().mean(), peak="min", effort=0.1)
    found, wanted = step(x), model.net(x).square().mean()
    found /= 2
    assert report(step).plans[0].variant.batches > 1
    weights = list(model.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(y, weights) for y in (found, wanted / 2)))


def test_dropout_draws_what_it_draws_in_eager():
    torch.manual_seed(0)
    narrow = [nn.Linear(8, 2), nn.Dropout(0.4), nn.Linear(2, 2), nn.Dropout(0.2)]
    net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), *narrow)
    model = Loss(net, lambda net, x: net(x).square().mean()).double()
    _, plan = checked(model, torch.randn(512, 8).double(), 1e-10, peak="min")
    assert plan.variant.batches > 1


class Clipped(nn.Module):
    def forward(self, x):
        x = x * 1
        x.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
        return x


COUPLED = {
    "batch norm": (lambda: mlp(nn.BatchNorm1d(8)), "batch_norm.* mixes the rows"),
    "contrastive": (lambda: mlp(loss=lambda y: (y @ y.T).logsumexp(1).mean()), "mixes the rows"),
    "balance": (lambda: mlp(loss=lambda y: y.softmax(1).mean(0).square().sum()), "mixes the rows"),
    "clipping": (lambda: mlp(Clipped()), "not known to be proportional"),
}


@pytest.mark.parametrize("name", COUPLED)
def test_a_batch_whose_rows_are_coupled_is_left_whole_with_the_reason(name):
    build, reason = COUPLED[name]
    step, plan = checked(*build(), 1e-10, peak="min")
    assert plan.variant.batches == 1
    assert re.search(f"The batch is not split: .*{reason}", acsolve.explain(step))


def test_float16_is_left_whole_and_bfloat16_is_summed_in_float32():
    model, x = mlp(rows=256)
    exact = torch.autograd.grad(model(x), list(model.parameters()))

    def error(dtype, wrap):
        short = copy.deepcopy(model).to(dtype)
        step = wrap(short)
        found = torch.autograd.grad(step(x.to(dtype)), list(short.parameters()))
        return measure.gradient_error(list(found), list(exact)), step

    ours, step = error(torch.bfloat16, lambda m: planned(m, peak="min"))
    assert report(step).plans[0].variant.batches > 16
    assert ours < 1.5 * error(torch.bfloat16, lambda m: m)[0]
    torch.compiler.reset()
    assert "float16" in acsolve.explain(error(torch.float16, lambda m: planned(m, peak="min"))[1])


@pytest.mark.parametrize("options", [{"peak": 0.9}, {"peak": "min", "chunk": False}])
def test_a_step_that_is_not_split_keeps_eagers_bits(options):
    torch.manual_seed(0)
    _, plan = checked(Tower(depth=6), torch.randn(512, 16), 0, **options)
    assert not plan.variant.is_split


def test_repeated_layers_share_one_count_and_one_body_for_their_tiles():
    model, tokens = llama(1, 509)  # a prime, so that the tiles are uneven
    step, plan = checked(model, tokens, peak="min")
    assert len(plan.variant.tiles) == 1
    assert "over its 509 rows in 2 places" in acsolve.explain(step)
    torch.compiler.reset()
    with pytest.raises(acsolve.BudgetError):
        planned(model, peak=report(step).peak_bytes, chunk=256, effort=0.1)(tokens)


@pytest.mark.slow
def test_on_inductor_uneven_tiles_match_eager_within_the_plans_peak():
    _, plan = checked(*llama(1, 509), peak="min", backend="inductor")
    assert plan.variant.tiles


class Attention(nn.Module):
    def __init__(self, attend, key_heads=4):
        super().__init__()
        self.attend, self.key_heads = attend, key_heads
        self.query, self.key = nn.Linear(8, 8), nn.Linear(8, 2 * key_heads)
        self.out = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))

    def forward(self, x):
        query, key = (f(x).unflatten(-1, (-1, 2)).transpose(1, 2) for f in (self.query, self.key))
        mixed = self.attend(query, key, key.sin()).transpose(1, 2).reshape(-1, 8)
        return self.out(mixed).sin().mean()


def windowed(query, key, value):
    places = torch.arange(query.shape[2])
    return F.scaled_dot_product_attention(query, key, value, (places[:, None] - places).abs() < 9)


def unfused(query, key, value):
    return (query @ key.mT).softmax(-1) @ value


@pytest.mark.parametrize("attend", [windowed, unfused])
@pytest.mark.parametrize("dynamic", [False, True])
def test_attention_runs_a_tile_of_queries_at_a_time(attend, dynamic):
    torch.manual_seed(0)
    x = torch.randn(1, 601, 8, dtype=torch.float64)
    step, plan = checked(Attention(attend).double(), x, 1e-10, peak="min", dynamic=dynamic)
    assert plan.variant.tiles and report(step).peak_bytes < 601 * 601 * 8 / 2


@pytest.mark.parametrize(("batch", "axis"), [(1, "2 groups of heads"), (3, "3 examples")])
def test_attentions_backward_runs_by_examples_or_by_heads_that_share_keys(batch, axis, monkeypatch):
    """As on CUDA, where that kernel's scratch is larger than its results."""
    monkeypatch.setattr(tiles, "has_large_scratch", lambda node: "backward" in str(node.target))
    monkeypatch.setattr(one_graph, "_height", lambda plan: 1 - bool(plan.variant.tiles))
    monkeypatch.setattr(one_graph, "_floor", lambda form: 0)

    def attend(*tensors):
        return F.scaled_dot_product_attention(*tensors, is_causal=True, enable_gqa=True)

    torch.manual_seed(0)
    x = torch.randn(batch, 64, 8, dtype=torch.float64)
    step, _ = checked(Attention(attend, key_heads=2).double(), x, 1e-10, peak="min")
    assert f"over its {axis}" in acsolve.explain(step)


def test_a_loss_on_the_rows_that_a_mask_picks_is_chunked_however_many_they_are():
    torch.manual_seed(0)
    head, x = nn.Linear(8, 1024), torch.randn(512, 8, requires_grad=True)

    def loss(labels):
        keep = labels != -100
        return F.cross_entropy(head(x[keep]), labels[keep], reduction="sum")

    step, wanted = planned(loss, peak="1MiB"), [x, *head.parameters()]
    for ignored in (100, 0, 511, 512):
        labels = torch.randint(1024, (512,))
        labels[torch.randperm(512)[:ignored]] = -100
        found, right = (torch.autograd.grad(f(labels), wanted) for f in (step, loss))
        torch.testing.assert_close(found, right)
        assert peak_of(step, head, labels) <= 2**20
