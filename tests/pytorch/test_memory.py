"""`memory=`: a cap on whole iterations, against the profiler's count from before the model."""

from functools import partial

import pytest
import torch
from torch import optim

import acsolve
from acsolve.pytorch.check import measure
from acsolve.pytorch.explain import report
from acsolve.pytorch.runtime.available import host_free_bytes
from acsolve.pytorch.runtime.optimizer import needs_of
from tests.pytorch.helpers import planned, tower


class Sloppy(optim.Optimizer):
    """No table of names could know this one."""

    def __init__(self, weights):
        super().__init__(weights, {})
        self.copies = 3

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight].setdefault("past", weight.new_zeros(self.copies, *weight.shape))
            weight -= 0.01 * torch.stack([weight.grad] * 5).mean(0)


OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.01),
    "sgd_fused": partial(optim.SGD, lr=0.01, momentum=0.9, fused=True),
    "sgd_foreach": partial(optim.SGD, lr=0.01, momentum=0.9, weight_decay=0.1, foreach=True),
    "adamw": optim.AdamW,
    "adamw_foreach": partial(optim.AdamW, foreach=True),
    "adamw_fused": partial(optim.AdamW, fused=True),
    "adagrad": optim.Adagrad,
    "adafactor": optim.Adafactor,
    "sloppy": Sloppy,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizers_needs_are_what_it_really_takes(name):
    weights = [torch.ones(n, 256, requires_grad=True) for n in (64, 128, 256)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer = OPTIMIZERS[name](weights)
    optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1) if name == "adamw" else None
    before = optimizer.state_dict()
    needs = needs_of(optimizer, torch.device("cpu"))
    assert str(optimizer.state_dict()) == str(before) and all((w == 1).all() for w in weights)

    def two_steps():
        fresh = OPTIMIZERS[name](weights)
        fresh.step()
        fresh.step()

    total = sum(needs.state) + needs.temporaries
    assert total == pytest.approx(measure.peak_bytes(two_steps), abs=2048)


def iterations(make_step, make_optimizer, rows, breaks=()):
    """The bytes that three iterations take, from the first, with clipping and accumulation."""
    model, x = tower(rows=rows, depth=10, width=64, breaks=breaks)
    optimizer = make_optimizer(model.parameters())
    step = make_step(model, optimizer)
    present = x.nbytes + sum(weight.nbytes for weight in model.parameters())

    def train():
        for _ in range(3):
            for _ in range(2):
                step(x).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return present + measure.peak_bytes(train), step, list(model.parameters())


@pytest.mark.parametrize(
    ("name", "breaks"), [*((name, ()) for name in list(OPTIMIZERS)[:6]), ("adamw", (3,))]
)
def test_whole_iterations_stay_under_the_cap_and_use_it(name, breaks):
    plain, _, wanted = iterations(lambda model, _: model, OPTIMIZERS[name], 512, breaks)
    cap = plain * 6 // 10
    used, step, found = iterations(
        lambda model, optimizer: planned(model, memory=cap, optimizer=optimizer),
        OPTIMIZERS[name],
        512,
        breaks,
    )
    assert 0.95 * cap <= used <= cap
    assert report(step).peak_bytes == pytest.approx(used, rel=0.01)
    assert "of weights" in acsolve.explain(step)
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "rows", "part"),
    [("adamw_foreach", 4, "optimizer temporaries"), ("adamw", 512, "optimizer state")],
)
def test_a_refusal_names_the_parts_and_its_figure_is_met(name, rows, part):
    def under(cap):
        # Unsplit: the profiler needs gigabytes to record a thousand rounds of each iteration.
        return lambda model, optimizer: planned(model, memory=cap, optimizer=optimizer, chunk=False)

    with pytest.raises(acsolve.BudgetError, match=part) as refusal:
        iterations(under("1MB"), OPTIMIZERS[name], rows)
    lowest = refusal.value.lowest_bytes
    assert 0.95 * lowest <= iterations(under(lowest), OPTIMIZERS[name], rows)[0] <= lowest


def test_auto_takes_what_the_device_can_give(monkeypatch):
    monkeypatch.setattr("acsolve.pytorch.runtime.limits.free_bytes", lambda device: 1_000_000)
    model, x = tower(rows=2048)
    step = planned(model, memory="auto")
    step(x).backward()
    model.zero_grad()
    assert report(step).extra_cost > 0
    assert measure.peak_bytes(lambda: step(x).backward()) <= 1_000_000
    assert acsolve.verify(step, x)


@pytest.mark.parametrize(
    ("cgroup", "files", "free"),
    [
        ("0::/", {}, 8192_000),
        ("0::/", {"memory.max": "max"}, 8192_000),
        (
            "0::/a/b",
            {"a/memory.max": 5000, "a/memory.current": 3000, "a/memory.stat": "inactive_file 500"},
            2500,
        ),
        (
            "4:memory:/docker/x",
            {
                "memory/memory.limit_in_bytes": 900,
                "memory/memory.usage_in_bytes": 100,
                "memory/memory.stat": "",
            },
            800,
        ),
    ],
)
def test_a_containers_limit_counts(tmp_path, cgroup, files, free):
    given = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    given |= {"proc/meminfo": "MemFree: 1 kB\nMemAvailable:   8000 kB", "proc/self/cgroup": cgroup}
    for name, text in given.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_free_bytes(tmp_path) == free


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"memory": "1GB", "peak": "1GB"}, "without budget or peak"),
        ({"memory": 0.5}, "not a size"),
        ({"memory": "lots"}, "memory='lots'"),
        ({"memory": "1GB", "optimizer": "adam"}, "must be a torch.optim.Optimizer"),
        ({"peak": "1GB", "optimizer": optim.SGD([torch.ones(1)])}, "goes with memory="),
        ({"peak": "1GB", "gradients": "eaten"}, "unknown gradients"),
    ],
)
def test_bad_options_are_refused_at_once(options, cause):
    with pytest.raises(acsolve.InputError, match=cause):
        planned(torch.nn.Linear(2, 2), **options)


def test_an_optimizer_that_cannot_run_on_fakes_is_counted_once_it_has_stepped():
    model, x = tower(depth=1)
    optimizer = optim.LBFGS(model.parameters(), max_iter=2)
    step = planned(model, memory="1GB", optimizer=optimizer)

    def closure():
        optimizer.zero_grad()
        (loss := step(x)).backward()
        return loss

    optimizer.step(closure)
    closure()
    assert report(step).resident.state > sum(weight.nbytes for weight in model.parameters())
