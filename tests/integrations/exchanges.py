"""One rank of a two-process job whose blocks talk to the other rank by hand.

Rank 0 has the longer batches, so it must run blocks again where rank 1 need not.
"""

import gc
import weakref

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn

import acsolve
from acsolve.pytorch.check.measure import peak_bytes
from acsolve.pytorch.explain import report
from tests.ranks import serve

WIDTH, BLOCKS, STEPS = 16, 6, 3


class Symmetric(torch.autograd.Function):
    """An exchange that is its own transpose."""

    @staticmethod
    def forward(context, x, exchange):
        context.exchange = exchange
        return exchange(x.clone())

    @staticmethod
    def backward(context, gradient):
        return context.exchange(gradient.clone()), None


def summed(x):
    dist.all_reduce(x)
    return x


def summed_functionally(x):
    return collectives.wait_tensor(collectives.all_reduce(x, "sum", dist.group.WORLD))


def summed_as_inductor_does(x):
    torch.ops._c10d_functional.all_reduce_(x, "sum", dist.group.WORLD.group_name)
    collectives.wait_tensor(x)
    return x


def swapped(x):
    """As in ring attention: each rank is ready to receive before it sends."""
    other, peer = torch.empty_like(x), 1 - dist.get_rank()
    for work in (dist.irecv(other, peer), dist.isend(x, peer)):
        work.wait()
    return other


def swapped_in_a_batch(x):
    other, peer = torch.empty_like(x), 1 - dist.get_rank()
    both = [dist.P2POp(dist.isend, x, peer), dist.P2POp(dist.irecv, other, peer)]
    for work in dist.batch_isend_irecv(both):
        work.wait()
    return other


class Block(nn.Module):
    def __init__(self, exchange, talks):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 8 * WIDTH), nn.Linear(8 * WIDTH, WIDTH)
        self.exchange, self.talks = exchange, talks

    def forward(self, x):
        hidden = self.up(x).sin()
        shift = hidden.mean(0)
        if self.talks():
            shift = Symmetric.apply(shift, self.exchange).add_(1)
        return x + self.down((hidden + shift).sin())


def always(step, place):
    return True


CASES = {
    "in place": (summed, always),
    "functional": (summed_functionally, always),
    "functional in place": (summed_as_inductor_does, always),
    "ring": (swapped, always),
    "ring in a batch": (swapped_in_a_batch, always),
    "in one block": (summed, lambda step, place: place == 2),
    "ring in one block": (swapped, lambda step, place: place == 2),
    "from the second step": (summed, lambda step, place: step > 0),
}


def train(prepare, exchange, talks):
    """Each step's gradients, and the highest peak."""
    torch.manual_seed(0)
    blocks = (Block(exchange, lambda n=n: talks(len(seen), n)) for n in range(BLOCKS))
    model, seen, peaks = prepare(nn.Sequential(*blocks)), [], []
    torch.manual_seed(rank := dist.get_rank())
    for x in torch.randn(STEPS, 32 if rank else 512, WIDTH):
        peaks.append(peak_bytes(lambda x=x: model(x).square().mean().backward()))
        seen.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
        model.zero_grad()
    return model, torch.stack(seen), max(peaks)


def compared(*case):
    _, right, peak = train(lambda model: model, *case)
    dist.all_reduce(highest := torch.tensor(peak), dist.ReduceOp.MAX)
    cap = int(0.6 * highest)
    model, found, peak = train(lambda model: acsolve.enable(model, peak=cap), *case)
    error = float((found - right).norm() / right.norm())
    seen = {"error": error, "used": peak / cap, "extra_cost": report(model).extra_cost}
    weight = weakref.ref(model[0].up.weight)
    del model
    gc.collect()
    return seen | {"is_freed": weight() is None}


if __name__ == "__main__":
    serve(lambda *names: {name: compared(*CASES[name]) for name in names})
