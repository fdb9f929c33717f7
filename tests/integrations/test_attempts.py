"""Calls that are undone, refused, or made by different means must end as plain eager's do."""

import functools
import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import acsolve
from tests.integrations.models import SIZES, TOKENS, peak

W, FEW, MANY = 16, 16, 512
TIGHT = {"peak": "1MB", "effort": 0.1}  # few rows run eagerly, and many only when traced
EAGER = {"peak": "1MB", "backend": "eager"}  # and here many are refused
TRACED = {"peak": "min", "backend": "aot_eager", "effort": 0.1}


class Block(nn.Module):
    """Eager saves nothing of its input, so that may be overwritten."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(W, 32 * W), nn.Linear(32 * W, W)

    def forward(self, x):
        return self.down(F.gelu(self.up(x + 1)))


class Net(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.first, self.layers = nn.Linear(W, W), nn.ModuleList(block() for _ in range(2))

    def stem(self, x):
        return self.first(x)

    def forward(self, x):
        hidden = self.stem(x)
        for layer in self.layers:
            hidden = hidden + layer(hidden)
        return hidden.square().sum(-1).mean()


def data(rows):
    return torch.randn(rows, W, generator=torch.Generator().manual_seed(0))


def step(model, rows=MANY):
    (loss := model(data(rows))).backward()
    return loss.detach()


def same_as_eager(make, run=step, refused=None, **keywords):
    """The enabled model is first given the `refused` batch, as by a search for a batch size."""
    results = []
    for is_subject in (False, True):
        torch.manual_seed(0), random.seed(0)
        model = make()
        if is_subject:
            acsolve.enable(model, **keywords)
        if is_subject and refused is not None:
            with pytest.raises(acsolve.BudgetError):
                model(refused)
        results.append((run(model), [x.grad for x in model.parameters()], model.state_dict()))
    torch.testing.assert_close(results[1], results[0], rtol=1e-3, atol=1e-5)


# An attempt that is undone


def test_a_weight_that_is_averaged_through_data_is_updated_once():
    class Momentum(Net):
        def __init__(self):
            super().__init__()
            self.teacher = nn.Linear(W, W).requires_grad_(False)

        def stem(self, x):
            self.teacher.weight.data.mul_(0.9).add_(self.first.weight.data, alpha=0.1)
            return self.first(x) - self.teacher(x)

    same_as_eager(Momentum, **TIGHT)


def test_a_hook_that_forward_puts_on_its_input_runs_once():
    class Reversing(Net):
        def stem(self, x):
            x.register_hook(torch.neg)
            return self.first(x)

    def run(model):
        model((x := data(MANY).requires_grad_()) * 1).backward()
        return x.grad

    same_as_eager(Reversing, run, **TIGHT)


def test_a_hook_that_the_first_forward_puts_on_a_weight_runs_once():
    class Damped(Net):
        is_hooked = False

        def stem(self, x):
            if not self.is_hooked:
                self.first.weight.register_hook(lambda gradient: gradient * 0.1)
                self.is_hooked = True
            return self.first(x)

    same_as_eager(Damped, **TIGHT)


def test_a_small_write_to_an_input_does_not_end_the_ladder():
    """As `labels[labels == pad] = -100` is."""

    class Clipping(Net):
        def stem(self, x):
            x[x < -1] = 0
            return self.first(x)

    same_as_eager(Clipping, **TIGHT)


# Two calls by different means


def test_batch_norm_runs_eagerly_and_then_traced_before_one_backward():
    class Normed(Block):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(W)

        def forward(self, x):
            return super().forward(self.norm(x))

    def run(model):
        (model(data(FEW)) + model(data(MANY))).backward()

    same_as_eager(lambda: Net(Normed), run, **TIGHT)


# Training goes on after a refusal


@pytest.mark.parametrize("cache", ["dict", "lru_cache"])
def test_a_refusal_leaves_no_fake_tensor_in_a_cache(cache):
    def table(length):
        return torch.arange(length * W).view(length, W).float().sin()

    class Positional(Net):
        def __init__(self):
            super().__init__()
            self.tables, self.cached = {}, functools.lru_cache(table)

        def forward(self, x):
            hidden, length = self.first(x), x.shape[1]
            for layer in self.layers:
                hidden = hidden + layer(hidden)
            if cache == "dict" and length not in self.tables:
                self.tables[length] = table(length)
            found = self.tables[length] if cache == "dict" else self.cached(length)
            return (hidden + found).square().mean()

    def run(model):
        (loss := model(data(FEW)[None])).backward()
        return loss.detach()

    same_as_eager(Positional, run, data(64 * FEW).view(64, FEW, W), **EAGER)


def test_a_refusal_draws_no_random_number():
    class Jittered(Net):
        def stem(self, x):
            return self.first(x) * random.random()

    same_as_eager(Jittered, functools.partial(step, rows=FEW), data(8 * MANY), **EAGER)


# The input of a traced block is overwritten


def test_overwriting_a_result_that_a_block_has_read_raises_as_under_checkpointing():

    class Backbone(Net):
        def forward(self, x):
            return (low := self.layers[0](self.first(x))), self.layers[1](low)

    def run(model):
        low, high = model(data(FEW))
        low += high
        low.square().mean().backward()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run(acsolve.enable(Backbone(), **TRACED))


def test_a_second_call_overwrites_what_a_traced_block_of_the_first_has_read():
    class Recurrent(Net):
        def forward(self, x, state):
            state += self.first(x)
            return sum(layer(state) for layer in self.layers).square().mean()

    def run(model):
        state = torch.zeros(FEW, W)
        (model(data(FEW), state) + model(data(FEW), state)).backward()

    same_as_eager(Recurrent, run, **TRACED)


def test_the_step_overwrites_the_input_of_a_traced_block_through_data():
    class Clamping(Net):
        def forward(self, x):
            hidden = self.first(x)
            for layer in self.layers:
                branch = layer(hidden)
                hidden.data.clamp_(-0.5, 0.5)
                hidden = hidden + branch
            return hidden.square().mean()

    same_as_eager(Clamping, functools.partial(step, rows=FEW), **TRACED)


def test_calls_that_wait_together_under_min_take_no_more_than_with_checkpointing():
    class Checkpointed(Block):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    def peak_of(model):
        def run():
            sum(model(data(MANY)) for _ in range(4)).backward()

        run()
        return peak(model, run)

    assert peak_of(acsolve.enable(Net(), peak="min", backend="eager")) <= peak_of(Net(Checkpointed))


class Attending(Block):
    """It returns what it has saved, as many layers do with their attention's weights."""

    def forward(self, x):
        weights = self.up(x).softmax(-1)
        return self.down(weights), weights


class Gating(Block):
    def forward(self, x):
        return (self.up(x).sigmoid(),)


class Telling(Attending):
    """Only every other layer returns them, as when a few are looked at."""

    made = 0

    def __init__(self):
        super().__init__()
        self.returned, Telling.made = 2 - Telling.made % 2, Telling.made + 1

    def forward(self, x):
        return super().forward(x)[: self.returned]


class Dropping(nn.Module):
    def __init__(self, block, kept_for=1, call=lambda layer, x: layer(x)):
        super().__init__()
        self.layers = nn.ModuleList(block() for _ in range(8 * kept_for))
        self.kept_for, self.call = kept_for, call

    def forward(self, x):
        kept = []
        for layer in self.layers:
            kept = [self.call(layer, x), *kept][: self.kept_for]
            x = x + kept[0][0].view(len(x), -1, W).mean(1)
        return x.square().mean()


def within_checkpointings_peak(make, run=step):
    rival = make(call=functools.partial(checkpoint, use_reentrant=False))
    cap = int(1.1 * peak(rival, lambda: run(rival)))
    for limit in (cap, "min"):
        same_as_eager(make, run, peak=limit, backend="eager")
        model = acsolve.enable(make(), peak=limit, backend="eager")
        assert peak(model, functools.partial(run, model)) <= cap + data(MANY).nbytes, limit


@pytest.mark.parametrize(
    ("block", "kept_for"), [(Attending, 1), (Attending, 5), (Gating, 1), (Telling, 1)]
)
def test_a_saved_result_that_the_caller_drops_is_freed_as_under_checkpointing(block, kept_for):
    within_checkpointings_peak(functools.partial(Dropping, block, kept_for))


def test_a_graph_that_is_retained_takes_no_more_than_under_checkpointing():
    def twice(model):
        loss = model(data(MANY))
        found = torch.autograd.grad(loss, model.layers[0].up.weight, retain_graph=True)
        loss.backward()
        return found

    within_checkpointings_peak(functools.partial(Dropping, Attending), twice)


def test_a_call_with_capped_logits_and_no_backward_is_freed():
    sizes = {"intermediate_size": 32, "num_hidden_layers": 2, "num_key_value_heads": 1}
    model = acsolve.enable(hf.Gemma2ForCausalLM(hf.Gemma2Config(**SIZES, **sizes)), chunk=4)
    model(input_ids=TOKENS, labels=TOKENS)
    weight = weakref.ref(model.lm_head.weight)
    del model
    gc.collect()
    assert weight() is None
