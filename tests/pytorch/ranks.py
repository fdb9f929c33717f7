"""One rank of a two-process job."""

import copy
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile

from acsolve.pytorch.explain import report
from tests.pytorch.helpers import peak_of, planned, tower
from tests.ranks import serve


def ddp(model):
    dist._DEFAULT_FIRST_BUCKET_BYTES = 5000  # so that Dynamo splits even this model at buckets
    return DistributedDataParallel(model, bucket_cap_mb=0.005)


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


class Talking(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        x = self.model.run(x, 0, 2)
        mean = collectives.all_reduce(x.detach().mean(0), "sum", dist.group.WORLD)
        largest = collectives.all_reduce(x.detach().amax(), "max", dist.group.WORLD)
        return self.model.run((x * mean / largest).sin(), 2, 4).square().mean()


def observe(step, model, x):
    for _ in range(3):
        model.zero_grad()
        torch.manual_seed(7)
        with profile() as session:
            step(x).backward()
    events = sorted(session.events(), key=lambda event: event.time_range.start)
    # What the back end ran: under a dispatch mode, the profiler lists each c10d op twice.
    calls = [(e.name, e.input_shapes) for e in events if e.name.startswith("gloo:")]
    return gradients_of(model), calls


def accumulated(step, parallel, model, x):
    """Two micro-batches with no reduction and one with, twice over, into a `.grad` that exists."""
    torch.manual_seed(7)
    for batch in range(6):
        reduces = batch % 3 == 2
        if isinstance(parallel, DistributedDataParallel):
            with nullcontext() if reduces else parallel.no_sync():
                step(x * (1 + batch)).backward()
        else:
            parallel.set_requires_gradient_sync(reduces)
            step(x * (1 + batch)).backward()
    return gradients_of(model)


def accumulation_errors(original, x):
    """Under `memory`, where every gradient is added to `.grad` inside backward."""
    errors = {}
    for name, wrap, inside in (
        ("ddp", ddp, False),
        ("around", ddp, True),
        ("fsdp", sharded, False),
    ):
        torch.compiler.reset()
        eager, model = copy.deepcopy(original), copy.deepcopy(original)
        wanted = accumulated(parallel := wrap(eager), parallel, eager, x)
        if inside:
            step = parallel = wrap(planned(model, memory="2MB"))
        else:
            step = planned(parallel := wrap(model), memory="2MB")
        found = accumulated(step, parallel, model, x)
        assert all(plan.variants.freed for plan in report(step).plans if plan.graph.parameter_bytes)
        errors[name] = float((found - wanted).norm() / wanted.norm())
    return errors


def gradients_of(model):
    whole = [getattr(p.grad, "full_tensor", p.grad.clone)() for p in model.parameters()]
    return torch.cat([gradient.flatten() for gradient in whole])


def main():
    original, x = tower(rows=1024, dropout=0.1)
    cap = peak_of(original, original, x) * 6 // 10
    x = x[: 1024 - 200 * dist.get_rank()].clone()
    cases = {
        "compiled ddp": (ddp, lambda model: planned(ddp(model), peak=cap)),
        "ddp of compiled": (ddp, lambda model: ddp(planned(model, budget=0.3))),
        "fsdp": (sharded, lambda model: planned(sharded(model), budget=0.3)),
        "fsdp peak": (sharded, lambda model: planned(sharded(model), peak=cap)),
        "collectives": (Talking, lambda model: planned(Talking(model), budget=0)),
    }
    seen = {}
    for name, (wrap, compiled) in cases.items():
        torch.compiler.reset()
        eager, model = copy.deepcopy(original), copy.deepcopy(original)
        wanted, their_calls = observe(wrap(eager), eager, x)
        step = compiled(model)
        found, calls = observe(step, model, x)
        seen[name] = {
            "error": float((found - wanted).norm() / wanted.norm()),
            "same_collectives": calls == their_calls != [],
            "extra_cost": report(step).extra_cost,
            "within_cap": "peak" not in str(report(step).limit) or peak_of(step, model, x) <= cap,
        }
    return seen, accumulation_errors(original, x)


if __name__ == "__main__":
    serve(main)
