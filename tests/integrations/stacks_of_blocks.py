"""Random models of repeated blocks, with hooks, state and side effects, and ways to train them."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.pytorch.programs import INGREDIENTS, ROWS, WIDTH, Layer

WORDS = 96
LOG = []  # a global list that blocks write to


def appends_a_loss(m, x, losses):
    losses.append((y := m.linear(x).tanh()).square().mean())
    return x + y


def logs(m, x, losses):
    LOG.append(float(x.detach().sum()))
    return (x * (1 + 0.1 * len(LOG))).sin()


def counts_its_calls(m, x, losses):
    m.calls += 1
    return (m.linear(x) / m.calls).sin()


def rebinds(m, x, losses):
    y = (x * m.state.cos()).tanh()
    m.state = 0.5 * m.state + x.detach().mean(0)
    return y


def routes(m, x, losses):
    chosen, y = x[:, 0] > 0, torch.zeros_like(x)
    m.state.add_(chosen.sum() / ROWS)
    y[chosen] = F.gelu(m.linear(x[chosen])) * m.state.cos()
    return x + y


def keeps_an_activation(m, x, losses):
    m.kept = m.linear(x).sigmoid()
    return m.kept * x


def hooks_a_tensor(m, x, losses):
    y = m.linear(x).sin()
    if y.requires_grad:
        y.register_hook(lambda gradient: gradient * 0.5)
    return y * x


def skips(m, x, losses):
    return x + m.linear(x).tanh() if m.training and random.random() < 0.7 else x.sin()


EFFECTS = {
    **{f.__name__: f for f in (appends_a_loss, logs, counts_its_calls, rebinds, routes)},
    **{f.__name__: f for f in (keeps_an_activation, hooks_a_tensor, skips)},
    "python_random": lambda m, x, _: (x * random.uniform(0.5, 1.5)).sin(),
    "numpy_random": lambda m, x, _: (x * np.random.beta(2, 2)).tanh() + x,
    "own_generator": lambda m, x, _: (x * torch.rand(x.shape, generator=m.generator)).sin(),
    "own_numpy": lambda m, x, _: (x + m.numpy.normal()).cos(),
    "overwrites_its_input": lambda m, x, _: x.mul_(0.5) + m.linear(x).sin(),
    "reads_a_value": lambda m, x, _: (x / (1 + x.detach().abs().max().item())).exp(),
}


class Effect(Layer):
    def __init__(self, name, shared):
        super().__init__("linear", shared)
        self.effect, self.calls = EFFECTS[name], 0
        self.generator, self.numpy = torch.Generator().manual_seed(1), np.random.default_rng(1)

    def forward(self, x, losses):
        return self.effect(self, x, losses)


class Block(nn.Module):
    def __init__(self, names, shared):
        super().__init__()
        self.parts = nn.ModuleList((Effect if x in EFFECTS else Layer)(x, shared) for x in names)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x, losses):
        for place, part in enumerate(self.parts):
            x = x * 1 if place else x  # so that only a block's input is overwritten
            x = part(x, losses) if isinstance(part, Effect) else part(x)
        return x + self.down(F.gelu(self.up(x))).tanh()


class Model(nn.Module):
    def __init__(self, names, depth):
        super().__init__()
        self.first, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WORDS)
        self.layers = nn.ModuleList(Block(names, self.first) for _ in range(depth))

    def forward(self, x, labels):
        x, losses = self.first(x) + 1, []
        for layer in self.layers:
            x = layer(x, losses)
        logits = self.head(x.tanh())
        return F.cross_entropy(logits, labels) + sum(losses), logits


def _seen(name):
    def hook(_, *given):
        LOG.append(float(torch.utils._pytree.tree_leaves(given)[-1].detach().sum()))

    return lambda module: getattr(module, name)(hook)


HOOKS = [
    lambda module: module.register_forward_hook(lambda _, inputs, result: result * 0.5),
    lambda module: module.register_forward_pre_hook(lambda _, inputs: inputs[0].cos()),
    lambda module: module.register_full_backward_hook(lambda _, found, given: (found[0] * 2,)),
    lambda module: module.weight.register_hook(lambda gradient: gradient * 3),
    _seen("register_forward_hook"),
    _seen("register_full_backward_pre_hook"),
]


def plain(model, call):
    call()[0].backward()


def two_calls(model, call):
    (call()[0] * call()[0]).backward()


def reads_logits(model, call):
    loss, logits = call()
    logits.register_hook(lambda gradient: gradient * 0.1)
    (loss + logits.logsumexp(-1).mean()).backward()


def evaluates_before_backward(model, call):
    loss = call()[0]
    model.eval()
    loss.backward()
    model.train()


def retains(model, call):
    loss = call()[0]
    loss.backward(retain_graph=True)
    (2 * loss).backward()


def hooks_for_one_forward(model, call):
    handle = HOOKS[0](model.layers[-1].up)
    loss = call()[0]
    handle.remove()
    loss.backward()


def keeps_activations(model, call):
    loss = call()[0]
    (loss + sum(x.kept.mean() for x in model.modules() if hasattr(x, "kept"))).backward()


WAYS = (
    *(plain, two_calls, reads_logits, evaluates_before_backward, retains),
    *(hooks_for_one_forward, keeps_activations),
)


def trained(seed, prepare, steps=3):
    """All that can be seen of training the program of this seed, once `prepare` has had it."""
    choice = random.Random(seed)
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed), LOG.clear()
    names = choice.choices(sorted(INGREDIENTS), k=2) + choice.choices(sorted(EFFECTS), k=2)
    choice.shuffle(names)
    model, seen = Model(names, choice.randint(2, 4)).double(), []
    # PyTorch's selective checkpoint allows only one backward.
    ways = [x for x in WAYS if x is not retains or not {"must_save", "must_recompute"} & {*names}]
    prepare(model)

    def call():
        result = model(torch.randn(ROWS, WIDTH).double(), labels=torch.randint(WORDS, (ROWS,)))
        seen.append(result[0].detach())
        return result

    for _ in range(steps):
        if choice.random() < 0.5:
            choice.choice(HOOKS)(choice.choice(model.layers).up)
        model.zero_grad()
        choice.choice(ways)(model, call)
        seen.append([x.grad for x in model.parameters()])
        seen.append([x.clone() for x in model.buffers()])
    effects = [x for x in model.modules() if isinstance(x, Effect)]
    generators = [(x.calls, x.generator.get_state(), x.numpy.random()) for x in effects]
    return seen, generators, list(LOG), torch.rand(3), random.random(), np.random.rand()
