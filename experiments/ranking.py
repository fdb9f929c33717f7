"""Does predicted cost rank plans as measured time does? Writes results/ranking.md and .csv.

python -m experiments.ranking [MODEL ...]
"""

import argparse
import csv
import ctypes
import gc
import os
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, combinations, product

import torch
from scipy.stats import spearmanr

import acsolve
from acsolve.core.roofline import PRESETS, Roofline
from acsolve.pytorch.explain import report
from acsolve.trials import models
from experiments import tables

MODELS = {
    "llama": {"layers": 3, "width": 256, "mlp_width": 704, "batch": 8, "length": 192},
    "gpt2": {"layers": 3, "width": 256, "batch": 8, "length": 176},
    "vit": {"layers": 3, "width": 256, "batch": 12},
    "resnet": {"depths": [1, 1, 1, 1], "width": 32, "batch": 36},
}
PLANS, ROUNDS = 30, 5
SOLVERS = ("anneal", "dtr", "chen", "rotor", "xla")
SPLIT_PEAKS = (0.4, 0.25, 0.15)  # where the batch or the loss may be split
SMALL_VIT, SMALL_PEAKS = {"layers": 4, "batch": 4}, (0.45, 0.35)

METHOD = f"""\
Each model has one step with no plan, up to {len(SPLIT_PEAKS)} plans that may split the batch, and \
plans of {", ".join(f"`{name}`" for name in SOLVERS)} under random limits. They run on `aot_eager` \
in float32 on one thread, with `malloc` keeping what is freed, and are priced by the default \
roofline, whose figures were rounded from kernels of similar models on this machine. After a \
warm-up they take turns \
for {ROUNDS} rounds, each in a new order, and a plan's time is the median of its processor times. \
The correlation is Spearman's. Noise is the median, over plans, of the standard deviation of its \
repeats. *Between rounds* is the mean correlation of one round's times with another's. Errors are \
in points of the step with no plan. [ranking.csv](ranking.csv) has every plan. **No GPU was \
measured.**"""


@dataclass
class Plan:
    label: str
    step: object
    predicted: float
    seconds: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def run(step, work) -> float:
    work.model.zero_grad()
    start = time.process_time()
    step(*work.inputs).backward()
    return time.process_time() - start


def planned(work, **options) -> Plan:
    step = acsolve.compile(work.model, backend="aot_eager", **options)
    run(step, work)
    gc.collect()
    gc.freeze()  # or some step would pay for a collection that walks all the compiled graphs
    label = " ".join(f"{key}={value}" for key, value in options.items())
    return Plan(label, step, report(step).extra_cost)


def recomputing(work) -> Iterator[dict]:
    """Solvers and limits that give distinct plans, in an order that ignores their cost."""
    graph, seen = acsolve.capture(work.model, *work.inputs), set()
    choices = list(product(SOLVERS, range(25, 100, 2)))
    for solver, percent in random.Random(0).sample(choices, len(choices)):
        found = acsolve.solve(graph, peak=percent / 100, solver=solver, effort=0.2)
        if found.extra_cost and found.extra_cost not in seen:
            seen.add(found.extra_cost)
            yield {"solver": solver, "peak": percent / 100, "effort": 0.2, "chunk": False}


def plans_of(work) -> list[Plan]:
    plans = {0.0: planned(work, peak=1.0)}
    for options in chain(({"peak": peak} for peak in SPLIT_PEAKS), recomputing(work)):
        with suppress(acsolve.BudgetError):
            plan = planned(work, **options)
            plans.setdefault(plan.predicted, plan)
        if len(plans) == PLANS:
            break
    return list(plans.values())


def take_turns(plans: list[Plan], work, rounds: int) -> None:
    order = random.Random(0)
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(rounds):
            for plan in order.sample(plans, len(plans)):
                plan.seconds.append(run(plan.step, work))


def summary(name: str, plans: list[Plan]) -> list[object]:
    predicted = [plan.predicted for plan in plans]
    measured = [plan.median / plans[0].median - 1 for plan in plans]
    noise = statistics.median(statistics.stdev(plan.seconds) / plan.median for plan in plans)
    rounds = zip(*(plan.seconds for plan in plans), strict=True)
    between = statistics.fmean(spearmanr(*pair)[0] for pair in combinations(rounds, 2))
    errors = [abs(ours - real) for ours, real in zip(predicted, measured, strict=True)]
    worst = errors.index(max(errors))
    return [
        *(f"`{name}`", len(plans), f"{plans[0].median:.2f} s", f"0 to {max(predicted):.0%}"),
        *(f"**{spearmanr(predicted, measured)[0]:.3f}**", f"{noise:.1%}", f"{between:.3f}"),
        f"{100 * statistics.fmean(errors):.1f}",
        f"{predicted[worst]:+.0%} predicted, {measured[worst]:+.0%} measured",
    ]


def small_kernels() -> str:
    """Splitting a small batch multiplies the ops, so what it costs is mostly their overhead."""
    torch.compiler.reset()  # or the sizes of the other ViT would make these dynamic
    work = models.build("vit", **SMALL_VIT)
    bare = Roofline(50e9, 10e9, launch_seconds=5e-6)
    choices = list(product((bare, PRESETS["cpu"]), SMALL_PEAKS))
    plans = [planned(work, peak=peak, cost=cost) for cost, peak in [(bare, 1.0), *choices]]
    take_turns(plans, work, 2 * ROUNDS)
    rows = []
    for (cost, peak), plan in zip(choices, plans[1:], strict=True):
        rates = f"{cost.flops_per_second / 1e9:g} GFLOP/s, {1e6 * cost.launch_seconds:g} µs an op"
        batches = max(found.variant.batches for found in report(plan.step).plans)
        measured = plan.median / plans[0].median - 1
        rows.append([rates, peak, batches, f"{plan.predicted:+.1%}", f"{measured:+.1%}"])
    title = (
        f"## Small kernels\n\nA ViT whose step takes {1000 * plans[0].median:.0f} ms, planned "
        "with only a kernel's launch as an op's overhead, and then with the `cpu` preset."
    )
    header = ["Roofline", "Peak", "Micro-batches", "Predicted", "Measured"]
    return f"{title}\n\n{tables.table(header, rows)}"


def keep_freed_memory() -> None:
    """As CUDA's allocator does. Otherwise a higher peak pays for more page faults in every step."""
    trim_threshold, mmap_max = -1, -4  # of glibc's `mallopt`
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL")
    torch.set_num_threads(1)
    keep_freed_memory()
    rows, lines = [], []
    for name in parser.parse_args().names or MODELS:
        torch.compiler.reset()
        work = models.build(name, **MODELS[name])
        if name == "gpt2":
            work.model.net.loss_type = "ForCausalLM"  # or a logged warning breaks the graph
        take_turns(plans := plans_of(work), work, ROUNDS)
        rows.append(summary(name, plans))
        lines += ([name, x.label, *(f"{v:.4f}" for v in (x.predicted, *x.seconds))] for x in plans)
        print(*rows[-1], sep="  ", flush=True)
    with (tables.RESULTS / "ranking.csv").open("w") as file:
        rounds = (f"seconds_{number}" for number in range(ROUNDS))
        csv.writer(file, lineterminator="\n").writerows(
            [["model", "plan", "predicted", *rounds], *lines]
        )
    header = ["Model", "Plans", "Step", "Predicted", "Rank correlation", "Noise", "Between rounds"]
    table = tables.table([*header, "Mean error", "Worst error"], rows)
    load = f"Other jobs may share the machine: its load at the end was {os.getloadavg()[2]:.1f}."
    command = "python -m experiments.ranking"
    sections = table, f"{METHOD} {load}", small_kernels()
    tables.write("ranking", "Predicted cost against measured time", command, *sections)


if __name__ == "__main__":
    main()
