"""Ordinary programs under `enable`'s defaults. Each test asserts eager's value, or the cap."""

import gc
import random
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import acsolve
from acsolve.pytorch.explain import report

WIDTH, WORDS = 16, 64
both_limits = pytest.mark.parametrize("limit", [{}, {"peak": "min"}], ids=["ample", "lowest"])
each_executor = pytest.mark.parametrize("backend", ["auto", "aot_eager"])


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def dense(self, x):
        return self.down(F.gelu(self.up(x)))

    def routed(self, x):
        """Its sizes depend on the data, as in a mixture of experts."""
        chosen, y = x[..., 0] > 0, torch.zeros_like(x)
        y[chosen] = self.dense(x[chosen])
        return y

    def forward(self, x):
        return x + self.dense(x)


class Language(nn.Module):
    def __init__(self, block=Block, depth=3, width=WIDTH, words=WORDS):
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.layers = nn.ModuleList(block(width) for _ in range(depth))

    def body(self, tokens, *others):
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden, *others)
        return hidden

    def forward(self, tokens, labels):
        logits = self.head(self.body(tokens))
        return cross_entropy(logits, labels), logits


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def llama(**changes):
    sizes = {
        "vocab_size": WORDS,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 3,
    }
    config = hf.LlamaConfig(**sizes | changes, num_attention_heads=2, initializer_range=0.2)
    return hf.LlamaForCausalLM(config).train()


def data(batch=4, length=12, words=WORDS):
    return tuple(
        torch.randint(words, (2, batch, length), generator=torch.Generator().manual_seed(0))
    )


def gradients(model):
    return [w.grad.clone() if w.grad is not None else None for w in model.parameters()]


def step(model, between=lambda loss, logits: None):
    model.zero_grad()
    tokens, labels = data()
    loss, logits = model(tokens, labels=labels)
    more = between(loss, logits)
    loss = loss + more if isinstance(more, torch.Tensor) else loss
    loss.backward()
    return loss.detach(), gradients(model), [buffer.clone() for buffer in model.buffers()]


def steps(model):
    return [step(model) for _ in range(3)]


def same_as_eager(make, run=steps, **keywords):
    results = []
    for prepare in (lambda model: model, lambda model: acsolve.enable(model, **keywords)):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        results.append(run(prepare(make())))
    torch.testing.assert_close(results[1], results[0], rtol=1e-3, atol=1e-5)


def peak_of(run):
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


# Hooks


@both_limits
def test_a_hook_inside_one_layer_runs_there_and_nowhere_else(limit):
    def make():
        model = Language()
        model.layers[1].up.register_forward_hook(lambda _, inputs, result: result * 0.5)
        return model

    same_as_eager(make, **limit)


@each_executor
def test_hooks_added_after_the_first_call_run(backend):
    def run(model):
        first = step(model)
        for layer in model.layers:
            layer.up.register_forward_hook(lambda _, inputs, result: result * 0.5)
        return first, step(model)

    same_as_eager(Language, run, backend=backend)


@each_executor
def test_returned_attention_maps_get_their_gradients(backend):
    def run(model):
        tokens, _ = data()
        result = model(input_ids=tokens, labels=tokens, output_attentions=True)
        result.attentions[1].retain_grad()
        result.loss.backward()
        return result.attentions[1].grad

    same_as_eager(lambda: llama(attn_implementation="eager"), run, backend=backend)


# Blocks that are run again


@both_limits
def test_a_loss_that_a_block_appends_to_a_list_counts_once(limit):
    class Experts(Block):
        def forward(self, x, losses):
            losses.append((y := self.routed(x)).square().mean())
            return x + y

    class Model(Language):
        def forward(self, tokens, labels):
            logits = self.head(self.body(tokens, losses := []))
            return cross_entropy(logits, labels) + sum(losses), logits

    same_as_eager(lambda: Model(Experts), **limit)


class DrawsFromNumpy(Block):
    def forward(self, x):
        share, y = float(np.random.beta(2, 2)), self.dense(x)
        return x + torch.tanh(share * y + (1 - share) * y.flip(0))


class ReadsWhatItUpdates(Block):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("load", torch.ones(()))

    def forward(self, x):
        self.load += (x[..., 0] > 0).sum()
        return x + self.routed(x) * (10 * self.load.rsqrt())


class RebindsItsBuffer(Block):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, x):
        self.mean = 0.5 * self.mean + 0.5 * x.detach().mean((0, 1))
        return x + self.routed(x)


class ChangesItsInput(Block):
    def forward(self, x):
        return x.mul_(0.5) + self.routed(x)


@both_limits
@pytest.mark.parametrize(
    "block", [DrawsFromNumpy, ReadsWhatItUpdates, RebindsItsBuffer, ChangesItsInput]
)
def test_a_block_with_state_trains_as_in_eager(block, limit):
    same_as_eager(lambda: Language(block), **limit)


@pytest.mark.parametrize(
    "options",
    [{"peak": "min"}, *({"backend": "aot_eager"} | x for x in ({"peak": "min"}, {"budget": 0}))],
)
def test_a_change_through_data_between_the_two_runs_never_passes_silently(options):
    model = acsolve.enable(Language(), chunk=False, **options)
    loss, _ = model(*data())
    model.layers[1].up.weight.data.mul_(2)
    with pytest.raises(acsolve.AcsolveError, match="has changed unseen"):
        loss.backward()


def test_an_input_that_is_overwritten_before_backward_raises_as_in_eager():
    model, x = acsolve.enable(nn.Sequential(Block(), Block()), peak="min"), torch.ones(64, WIDTH)
    loss = model(x).sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


# Logits


@both_limits
def test_a_hook_on_the_logits_runs(limit):
    def scale(_, logits):
        logits.register_hook(lambda gradient: gradient * 0.1)

    same_as_eager(Language, lambda model: step(model, scale), **limit)


@both_limits
def test_logits_first_read_in_inference_mode_still_have_a_gradient(limit):
    def z_loss(_, logits):
        with torch.inference_mode():
            logits.argmax(-1)
        return logits.logsumexp(-1).square().mean()

    same_as_eager(Language, lambda model: step(model, z_loss), **limit)


@both_limits
def test_a_function_after_the_head_keeps_its_backward(limit):
    class Halve(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 1.0)
        backward = staticmethod(lambda context, gradient: gradient * 0.5)

    class Model(Language):
        def forward(self, tokens, labels):
            logits = Halve.apply(self.head(hidden := self.body(tokens)))
            return cross_entropy(logits, labels) + 0.01 * hidden.square().mean(), logits

    same_as_eager(Model, step, **limit)


def test_a_first_layer_that_widens_is_no_head():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.blocks = nn.Linear(4, WIDTH), nn.Sequential(Block(), Block())

        def forward(self, x):
            return (
                self.blocks(checkpoint(torch.tanh, self.stem(x), use_reentrant=True))
                .square()
                .mean()
            )

    def run(model):
        model(torch.ones(6, 5, 4).cumsum(1)).backward()
        return gradients(model)

    same_as_eager(Model, run)


def test_logits_are_those_of_the_weights_at_the_call():
    def run(model):
        with torch.no_grad():
            _, logits = model(data()[0], labels=data()[1])
        for weight in model.parameters():
            weight.data.mul_(2)  # as when averaged weights are swapped out after an evaluation
        return logits.clone()

    same_as_eager(Language, run)


# Other ways to use a model


@both_limits
def test_a_gradient_penalty(limit):
    def run(model):
        x = torch.ones(8, WIDTH).cumsum(1).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
        return gradients(model)[:-1]

    same_as_eager(lambda: nn.Sequential(Block(), Block(), nn.Linear(WIDTH, 1)), run, **limit)


@both_limits
def test_torch_func_and_forward_mode(limit):
    def run(model):
        x, weights = torch.ones(8, WIDTH).cumsum(1), dict(model.named_parameters())
        loss = torch.func.grad(lambda own: torch.func.functional_call(model, own, x).sum())
        return loss(weights), torch.func.jvp(model, (x,), (x,)), torch.func.vmap(model)(x)

    same_as_eager(lambda: nn.Sequential(Block(), Block()), run, **limit)


@pytest.mark.parametrize("config", [{}, {"attention_dropout": 0.1, "use_cache": False}])
def test_with_memory_to_spare_gradients_are_bitwise_eagers(config):
    def run(prepare):
        torch.manual_seed(0)
        model = prepare(llama(**config))
        for _ in range(3):
            model(input_ids=data()[0], labels=data()[1]).loss.backward()
        return gradients(model)

    torch.testing.assert_close(run(acsolve.enable), run(lambda model: model), rtol=0, atol=0)


def test_the_default_traces_nothing_as_lengths_change():
    model, before = llama(num_hidden_layers=6), counters["stats"]["unique_graphs"]
    acsolve.enable(model, peak=0.6)
    for length in (64, 90, 37, 128):
        tokens, labels = data(length=length)
        model(input_ids=tokens, labels=labels).loss.backward()
    assert report(model).extra_cost > 0 and counters["stats"]["unique_graphs"] == before


def test_an_evaluation_thread_runs_beside_training():
    def run(model):
        stop, seen = threading.Event(), []

        @torch.no_grad()
        def evaluate():
            while not (stop.is_set() and seen):
                seen.append(model(data()[0], labels=data()[1])[0])

        with ThreadPoolExecutor() as pool:
            evaluation = pool.submit(evaluate)
            try:
                trained = steps(model)
            finally:
                stop.set()
            evaluation.result()
        return trained, max(seen), min(seen)

    same_as_eager(Language, run, peak="min")


def test_compiling_an_enabled_model_in_place():
    def run(model):
        model.compile(backend="aot_eager")
        return steps(model)

    same_as_eager(Language, run)


def test_a_data_parallel_replica_uses_its_own_weights(monkeypatch):
    module = sys.modules["torch.nn.parallel.replicate"]

    def copies(tensors, devices, detach=False):
        return [[x * 2 for x in tensors] for _ in devices]

    monkeypatch.setattr(module, "_broadcast_coalesced_reshape", copies)
    same_as_eager(Language, lambda model: module.replicate(model, [0, 1])[1](*data())[0].detach())


def test_a_call_from_a_second_thread_is_planned_too():
    inside, finished, peaks = threading.Event(), threading.Event(), []

    class Model(Language):
        def forward(self, tokens, labels, wait=False):
            if wait:
                inside.set(), finished.wait(120)
            return super().forward(tokens, labels)[0]

    model, batch = Model(depth=8), data(8, 256)
    cap = peak_of(lambda: model(*batch).backward()) // 2
    acsolve.enable(model, peak=cap)(*batch).backward()
    other = threading.Thread(target=lambda: model(*batch, wait=True))
    other.start(), inside.wait(120)
    try:
        peaks.append(peak_of(lambda: model(*batch).backward()))
    finally:
        finished.set(), other.join()
    assert peaks[0] <= cap


@each_executor
def test_a_model_that_is_deleted_is_freed_and_leaves_no_hook_on_optimizers(backend):
    hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
    gc.collect()
    before, model = set(hooks), acsolve.enable(Language(), backend=backend)
    step(model)
    weight = weakref.ref(model.head.weight)
    del model
    gc.collect()
    assert weight() is None and set(hooks) <= before


# A cap that was accepted holds, and a job that started is not refused later


def test_a_call_that_needs_more_with_the_same_shapes():
    model, (tokens, _), cap = llama(vocab_size=4096), data(4, 128, 4096), 1_470_000

    def call(rows):
        model(input_ids=tokens, logits_to_keep=rows).logits.sum().backward()

    acsolve.enable(model, peak=cap)
    for _ in range(3):
        call(4), model.zero_grad()
    with pytest.raises(acsolve.BudgetError):  # its logits alone take 8 MB
        call(128)


def test_a_block_that_is_called_four_times_keeps_to_memory():
    model, batch = Language(depth=1, width=256), data(2, 16)
    model.layers.extend([model.layers[0]] * 3)
    run, weights = lambda: model(*batch)[0].backward(), sum(w.nbytes for w in model.parameters())
    with pytest.raises(acsolve.BudgetError) as refusal:
        acsolve.enable(model, memory=2 * weights + 1000)
        run()
    acsolve.enable(model, memory=(cap := refusal.value.lowest_bytes * 21 // 20))
    for _ in range(3):
        run(), model.zero_grad()
    assert weights + peak_of(run) <= cap


def test_a_block_that_takes_any_object_is_still_recomputed():
    class Messages(Block):
        def forward(self, x, graph):
            nodes = int(graph.targets.max()) + 1
            return x + x.new_zeros(nodes, WIDTH).index_add(
                0, graph.targets, self.dense(x[graph.sources])
            )

    class Model(Language):
        def forward(self, tokens, graph):
            return self.body(tokens, graph).square().mean()

    edges = torch.arange(2000)
    model, graph = Model(Messages, depth=8), SimpleNamespace(sources=edges % 47, targets=edges % 50)

    def run():
        model(torch.arange(50), graph).backward()

    cap = peak_of(run) // 2
    acsolve.enable(model, peak=cap)
    run(), run()
    assert peak_of(run) <= cap


def test_each_epoch_ends_with_a_short_batch():
    class Dropping(Block):
        def forward(self, x):
            return x + F.dropout(self.down(F.silu(F.dropout(self.up(x), 0.1))), 0.1)

    model = nn.Sequential(nn.Linear(32, 32), *(Dropping(32) for _ in range(4)))

    def checkpointed(x):
        x = model[0](x)
        for block in model[1:]:
            x = checkpoint(block, x, use_reentrant=False)
        x.square().mean().backward()

    full, short = torch.randn(6, 64, 32), torch.randn(4, 64, 32)
    acsolve.enable(model, peak=peak_of(lambda: checkpointed(full)))
    for batch in [full, full, short] * 3:
        model.zero_grad()
        model(batch).square().mean().backward()
