"""Random chains of views, slices and reductions on a wide product, against eager in float64."""

import math
import random
from types import SimpleNamespace

import pytest
import torch

import acsolve
from tests.pytorch.rewrites.steps import assert_like_eager, chunks_of

CLASSES = 24


def random_step(rng, shape, constant):
    """A function that accepts a tensor of `shape`."""
    rank = len(shape)
    dim, other = rng.randrange(rank), rng.randrange(rank)
    size = shape[dim]
    start = rng.randrange(size)
    stop, step = rng.randint(start + 1, size), rng.choice((1, 1, 2))
    spread = constant([rng.choice((1, n)) for n in shape])
    index = torch.randint(size, [1 if d == dim else n for d, n in enumerate(shape)])
    order = rng.sample(range(rank), rank)
    total = math.prod(shape)
    divisor = rng.choice([n for n in range(1, total + 1) if total % n == 0])
    lead = (slice(None),) * dim
    steps = [
        lambda x: x.tanh(),
        lambda x: x * spread,
        lambda x: x + spread.sin(),
        lambda x: x.log_softmax(dim),
        lambda x: x.softmax(-1) + x,
        lambda x: x - x.mean(dim, keepdim=True),
        lambda x: x * x.logsumexp(dim, keepdim=True),
        lambda x: x - x.amax((dim, other) if dim != other else dim, keepdim=True),
        lambda x: x / (1 + x.square().mean()),
        lambda x: x[(*lead, slice(start, stop, step))],
        lambda x: x[(*lead, slice(start - size, None))].contiguous(),
        lambda x: x.select(dim, start).unsqueeze(0),
        lambda x: torch.cat([x.narrow(dim, 0, stop).cos(), x.narrow(dim, stop, size - stop)], dim),
        lambda x: x + x.gather(dim, index),
        lambda x: x.permute(order),
        lambda x: x.flatten(min(dim, other), max(dim, other)),
        lambda x: x.reshape(divisor, -1),
        lambda x: x.unsqueeze(dim),
        lambda x: x.cumsum(dim),
    ]
    return rng.choice(steps)


def random_program(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    tensors = {}

    def learned(shape):
        tensors[f"t{len(tensors)}"] = made = torch.randn(shape, dtype=torch.float64)
        return made.requires_grad_(rng.random() < 0.5)

    x = learned((rng.randint(1, 4), rng.randint(2, 6), 3)).requires_grad_()
    weight, bias = learned((CLASSES, 3)), learned(CLASSES)
    with torch.no_grad():
        value, steps = x @ weight.T, []
        for _ in range(rng.randint(1, 5)):
            steps.append(random_step(rng, value.shape, learned))
            value = steps[-1](value)
    dim = rng.randrange(value.dim())
    endings = [
        lambda y: y.sin().mean(),
        lambda y: y.sin().mean(),
        lambda y: y.sum().sin(),
        lambda y: y.cos().sum(dim),
        lambda y: (y.sin().mean(), y.amax(-1)),
    ]
    steps.append(rng.choice(endings))

    def loss(_):
        value = torch.nn.functional.linear(x, weight, bias)
        for step in steps:
            value = step(value)
        return value

    return loss, SimpleNamespace(**tensors), rng.choice((2, 3, 5, 100))


def is_chunked(seed):
    loss, tensors, chunks = random_program(seed)
    torch.compiler.reset()
    step = acsolve.compile(loss, budget=1.0, chunk=chunks, backend="aot_eager", fullgraph=True)
    assert_like_eager(step, loss, tensors, tolerance=1e-9, floor=1e-3)
    assert "the rewrite failed" not in acsolve.explain(step)
    return chunks_of(step) != [1]


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 300), marks=pytest.mark.slow)])
def test_a_random_program_is_chunked_exactly_or_declined(seeds):
    assert sum(map(is_chunked, seeds)) > len(seeds) / 2
