"""Random models with coupled rows, dropout and uneven sizes, at their lowest peak, against eager.

ACSOLVE_PROGRAMS=1000 runs the long version.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import acsolve
from acsolve.pytorch.explain import report
from tests.pytorch.helpers import planned, training_run

PROGRAMS = int(os.environ.get("ACSOLVE_PROGRAMS", 8))
WIDTH, WIDE = 4, 24


def attention(x, **options):
    heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), **options)
    return x + mixed.transpose(1, 2).flatten(2)


def distances(x):
    places = torch.arange(x.shape[1], device=x.device)
    return places[:, None] - places


def gated(m, x):
    value, gate = m.up(x).chunk(2, -1)
    return x + m.down(torch.cat([value * gate.sigmoid(), gate.tanh()], -1))


# Each takes its layer and [batch, length, width], and keeps the examples apart.
APART = {
    "feed_forward": lambda m, x: x + m.down(F.gelu(m.up(x))),
    "gated": gated,
    "wide_dropout": lambda m, x: x + m.down(F.dropout(m.up(x).tanh(), 0.3)),
    "wide_norm": lambda m, x: m.down(F.layer_norm(m.up(x), (WIDE,), m.up.bias)),
    "dropout": lambda m, x: F.dropout(m.linear(x), 0.2),
    "noise": lambda m, x: m.linear(x) * torch.rand(x.shape, dtype=x.dtype, device=x.device),
    "layer_norm": lambda m, x: F.layer_norm(x, (WIDTH,), m.linear.bias, m.down.bias),
    "attention": lambda m, x: attention(m.linear(x)),
    "causal": lambda m, x: attention(m.linear(x), attn_mask=distances(x) >= 0),
    "window": lambda m, x: attention(m.linear(x), attn_mask=distances(x).abs() < 3),
    "attention_dropout": lambda m, x: attention(m.linear(x), dropout_p=0.2),
    "convolution": lambda m, x: m.convolution(x.mT).mT.tanh(),
    "over_time": lambda m, x: m.linear(x).cumsum(1).sin(),
    "wide_over_time": lambda m, x: m.down(m.up(x).softmax(1)) + x,
    "first_token": lambda m, x: m.linear(x) * x[:, :1].cos() + x[:, 0, None],
    "time_major": lambda m, x: m.linear(x.transpose(0, 1)).transpose(0, 1).sin(),
    "twice": lambda m, x: m.linear(m.linear(x).tanh()),
}
COUPLED = {
    "batch_norm": lambda m, x: m.norm(m.linear(x).flatten(0, 1)).view_as(x),
    "centred": lambda m, x: m.linear(x - x.mean(0)).sin(),
    "wide_centred": lambda m, x: m.down((m.up(x) - m.up(x).mean((0, 1))).tanh()),
    "rolled": lambda m, x: m.linear(x) * x.roll(1, 0).cos(),
    "flipped": lambda m, x: m.linear(x).flip(0) + x,
    "shuffled": lambda m, x: m.linear(x)[torch.randperm(len(x))] + x,
    "first_example": lambda m, x: m.linear(x) * x[:1].cos(),
    "scaled": lambda m, x: m.linear(x) / (1 + x.square().mean()),
}
LOSSES = {
    "mean": lambda y, labels: y.sin().mean(),
    "ignored_labels": lambda y, labels: F.cross_entropy(y.flatten(0, 1), labels.flatten()),
    "weighted": lambda y, labels: (y.cos().sum(-1) * (labels > 3)).sum() / (labels > 3).sum(),
    "per_example": lambda y, labels: F.logsigmoid(y.mean((1, 2))).mean(),
    "of_the_total": lambda y, labels: y.square().mean().sqrt(),
    "all_but_one": lambda y, labels: y[len(y) // 2 :].sin().sum(),
    "contrastive": lambda y, labels: (y.mean(1) @ y[:, 0].T).log_softmax(0).diagonal().mean(),
    "balance": lambda y, labels: y.sin().mean() + y.softmax(-1).mean((0, 1)).square().sum(),
}


class Layer(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.function = (APART | COUPLED)[name]
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, WIDE), nn.Linear(WIDE, WIDTH)
        self.convolution = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)

    def forward(self, x):
        return self.function(self, x)


class Model(nn.Module):
    def __init__(self, names, loss):
        super().__init__()
        self.names, self.loss = (*names, loss), LOSSES[loss]
        self.embedding, self.head = nn.Embedding(WIDE, WIDTH), nn.Linear(WIDTH, WIDE)
        self.layers = nn.Sequential(*map(Layer, names))

    def forward(self, tokens):
        labels = tokens.masked_fill(tokens % 3 == 0, -100)
        return 3 * self.loss(self.head(self.layers(self.embedding(tokens))), labels)


def random_model(seed):
    choice = random.Random(seed)
    torch.manual_seed(seed)
    names = choice.choices(sorted(APART), k=choice.randint(1, 2))
    names += choice.choices(sorted(COUPLED), k=choice.random() < 0.4)
    choice.shuffle(names)
    model = Model(names, choice.choice(sorted(LOSSES))).double()
    return model, torch.randint(WIDE, (choice.randint(1, 7), choice.randint(20, 70)))


def split_variant(seed):
    (model, tokens), steps = random_model(seed), []
    dynamic = seed > 8 and seed % 4 == 3  # they are slow to trace
    batches = [tokens, *([tokens[1:, 3:]] if dynamic and len(tokens) > 2 else [])]
    print(seed, model.names, tokens.shape)  # shown if it fails

    def wrap(twin):
        steps.append(planned(twin, peak="min", effort=0.05, fullgraph=True, dynamic=dynamic))
        return steps[0]

    torch.compiler.reset()
    found, wanted = (training_run(model, how, batches) for how in (wrap, lambda same: same))
    torch.testing.assert_close(found, wanted, rtol=1e-8, atol=1e-9)
    assert "the rewrite failed" not in acsolve.explain(steps[0])
    return report(steps[0]).plans[0].variant


@pytest.mark.parametrize("first", range(0, PROGRAMS, 8))
def test_a_random_model_is_split_exactly_or_left_whole(first):
    assert any([split_variant(seed).is_split for seed in range(first, first + 8)])  # noqa: C419
