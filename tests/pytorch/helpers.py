"""Small models, and an observer that knows nothing of plans."""

import copy
from itertools import accumulate

import torch
from torch import nn
from torch.profiler import profile

import acsolve


class Tower(nn.Module):
    """Residual blocks whose activations dwarf their weights, ending in a scalar loss."""

    def __init__(self, depth=4, width=16, breaks=(), dropout=0.0):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))
        self.breaks = breaks

    def forward(self, x):
        if not self.breaks:
            return self.run(x, 0, len(self.blocks)).square().mean()
        x = self.run(x, 0, self.breaks[0])
        torch._dynamo.graph_break()
        return self.run(x, self.breaks[0], len(self.blocks)).square().mean()

    def run(self, x, start, stop):
        for block in self.blocks[start:stop]:
            x = block(x)
        return x


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.down(self.dropout(nn.functional.gelu(self.up(x))))


def tower(rows=512, **options):
    torch.manual_seed(0)
    model = Tower(**options)
    return model, torch.randn(rows, model.blocks[0].up.in_features)


def planned(model, **options):
    return acsolve.compile(model, **{"backend": "aot_eager"} | options)


def peak_of(step, model, *inputs):
    """The running sum of the profiler's allocations over one step."""
    model.zero_grad(set_to_none=True)
    with profile(profile_memory=True) as session:
        step(*inputs).backward()
    events = sorted(session.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def settled_peak(step, model, *inputs):
    for _ in range(2):
        step(*inputs).backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        return peak_of(step, model, *inputs)


def training_run(model, wrap, batches):
    """Losses, gradients, buffers, inputs and the generator's state after each batch."""
    model = copy.deepcopy(model)
    step, seen = wrap(model), []
    torch.manual_seed(1)
    for batch in batches:
        model.zero_grad()
        batch = batch.clone()
        loss = step(batch)
        loss.backward()
        gradients = {name: p.grad for name, p in model.named_parameters()}
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        seen.append((loss.detach(), gradients, buffers, batch, torch.rand(3, device=batch.device)))
    return seen


def assert_trains_like_eager(model, batches, tolerance=1e-5, **options):
    found = training_run(model, lambda m: planned(m, **options), batches)
    wanted = training_run(model, lambda m: m, batches)
    torch.testing.assert_close(found, wanted, rtol=10 * tolerance, atol=tolerance)
