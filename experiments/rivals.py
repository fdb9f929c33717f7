"""acsolve against the runner's rivals, at each rival's measured peak memory.

python -m experiments.rivals [CASE ...]

The cases that are not named keep their rows, from results/rivals.json.
"""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean, mean
from typing import Any

import msgspec
from msgspec import Struct

from acsolve.core.budget import Limit
from acsolve.core.files import write_atomically
from acsolve.planning.assignment import Candidates, assign, cap_of
from acsolve.planning.report import assess
from acsolve.planning.solving import CachedSolver
from acsolve.pytorch.capture.variants import variants_of
from acsolve.report.cells import error_cell, percent
from acsolve.trials import config, models, planning, training
from acsolve.trials.lineup import Lineup, in_turns, median_and_spread
from acsolve.trials.record import Record
from acsolve.trials.subject import Subject, captured
from experiments import tables

FORMAT_VERSION = 1
ROUNDS = 9
TIE = 0.0005  # of eager's FLOPs: half of the table's last digit


@dataclass(frozen=True)
class Case:
    about: str
    model: dict[str, Any]
    rivals: Sequence[str]  # each a `solver=` of the runner, with its options or budget
    backend: str = "aot_eager"


BY_HAND = (
    *("per_layer_eager", "every_kth_eager", "selective_eager", "tiled_eager"),
    *("micro_batches_eager", "micro_batches_eager inside=per_layer"),
)
BUDGETS = ("pytorch budget=0.5", "pytorch budget=0.1", "pytorch_dynamic budget=0.5")
COMPILED = ("per_layer", "selective", "micro_batches")
CASES = {
    "llama": Case("The default Llama", models.config("llama"), (*BY_HAND, *COMPILED, *BUDGETS)),
    "long": Case(
        "A Llama of 3 layers on one sequence of 2,048 tokens",
        models.config("llama", layers=3, batch=1, length=2048),
        ("per_layer_eager", "selective_eager", "tiled_eager", "tiled", "pytorch budget=0.1"),
    ),
    "gpt2": Case("GPT-2 with 4 layers", models.config("gpt2", layers=4), (*BY_HAND, BUDGETS[0])),
    "vit": Case("A ViT with 4 layers", models.config("vit", layers=4), (*BY_HAND, BUDGETS[0])),
    "resnet": Case(
        "A ResNet of 6 blocks",
        models.config("resnet", depths=[2, 2, 2], batch=8),
        (*BY_HAND[:-1], *BUDGETS[:2]),
    ),
    "inductor": Case(
        "A Llama of 4 layers on Inductor",
        models.config("llama", layers=4),
        ("selective", "micro_batches", BUDGETS[0]),
        backend="inductor",
    ),
}
LEVERS = ("Recomputation alone", "With the chunked loss", "With splitting")
HEADER = (
    *("Rival", "Its peak, the cap (MB)", "Its extra FLOPs", "Ours", "Time ratio", "Our peak / cap"),
    *("We split into", "Gradient error", *(f"{lever}, planned" for lever in LEVERS)),
)
METHOD = f"""\
## Method

Each row is two trials of the runner, on one thread: [a rival](../docs/sweeps.md#rivals), and
acsolve with default options and the rival's measured peak as `peak`. Rivals whose names end in
`_eager` are not compiled. The others and acsolve are on `aot_eager`, except in the case `inductor`.
That case has few rows, because each compile on Inductor takes up to a minute of this machine.

Every rival has a row. One marked * is beaten by another of its case on both peak and FLOPs, so
it is an easy mark. Our figure is bold where we lose.

Peaks and FLOPs are read from the profiler, and extra FLOPs are over eager's. All the steps of a
case take turns for {ROUNDS} rounds, each round in a new order. The time ratio is the median of
our processor time over the rival's in the same round, ± half its interquartile range. We count
as slower or faster where that range leaves out 1. A mean of time ratios is geometric. The
gradient error is that of the worst tensor, the rival's and then ours.

The columns marked "planned" are predictions: the plan's extra FLOPs, and in brackets its extra
cost by the roofline model, which is what the planner lowers. Each has the levers of those before
it. The first is `chunk=False`. The last, which may also drop causal masks, is the plan that was
measured."""


class Planned(Struct):
    extra_flops: float
    extra_cost: float


class Point(Struct):
    """A rival, and acsolve at its peak unless the rival was declined."""

    name: str
    theirs: Record
    ours: Record | None = None
    levers: tuple[Planned | None, ...] = ()
    time_ratio: float = 1.0
    time_spread: float = 0.0

    @property
    def figures(self) -> tuple[int, float]:
        return self.theirs.measured.peak_bytes or 0, self.theirs.measured.extra_flops or 0.0

    @property
    def is_met(self) -> bool:
        return self.ours is not None and self.ours.succeeded

    @property
    def our_flops(self) -> float:
        return (self.ours and self.ours.measured.extra_flops) or 0.0

    @property
    def cap_ratio(self) -> float:
        return ((self.ours and self.ours.measured.peak_bytes) or 0) / self.figures[0]

    @property
    def recomputes_more(self) -> bool:
        return self.our_flops > self.figures[1] + TIE

    @property
    def is_slower(self) -> bool:
        return self.time_ratio - self.time_spread / 2 > 1

    def is_beaten(self, others: Sequence["Point"]) -> bool:
        peak, flops = self.figures
        rest = {other.figures for other in others if other.theirs.succeeded} - {self.figures}
        return any(p <= peak and f <= flops for p, f in rest)


class Result(Struct):
    hardware: str
    processor_seconds: float
    points: list[Point]


class Stored(Struct):
    format: int = FORMAT_VERSION
    cases: dict[str, Result] = {}


# Measuring


def trial_of(case: Case, entry: str) -> config.Trial:
    name, *words = entry.split()
    options = dict(word.split("=") for word in words)
    limit = {kind: options.pop(kind) for kind in ("budget", "peak") if kind in options}
    keys = {"model": case.model, "backend": case.backend, "device": "cpu", "threads": 1}
    return config.parse(keys | limit | {"solver": {"name": name} | options, "repeats": 1})[0]


def measure(case: Case) -> list[Point]:
    lineup, points, names = Lineup(), [], []

    def run(trial: config.Trial) -> Record:
        *_, last = training.run(trial, lineup)
        print(trial.name(), last.record.status, file=sys.stderr, flush=True)
        return last.record

    for entry in case.rivals:
        point = Point(entry, run(rival := trial_of(case, entry)))
        points.append(point)
        if point.theirs.succeeded:
            point.ours = run(ours := trial_of(case, f"auto peak={point.figures[0]}B"))
            seen = point.ours.predicted
            last = Planned(seen.extra_flops or 0, seen.extra_cost or 0) if point.is_met else None
            point.levers = (*lesser_levers(ours), last)
            names += [(point, ours.name(), rival.name())] * point.is_met
    times = dict(zip(lineup.steps, in_turns(list(lineup.steps.values()), ROUNDS), strict=True))
    for point, our_name, their_name in names:
        pairs = zip(times[our_name], times[their_name], strict=True)
        ratios = (a.cpu_seconds / b.cpu_seconds for a, b in pairs)
        point.time_ratio, point.time_spread = median_and_spread(ratios)
    return points


def lesser_levers(trial: config.Trial) -> Iterator[Planned | None]:
    """The plans with recomputation alone, and with the chunked loss too. Neither is run."""
    capture = captured(Subject.of(trial), trial.make_cost(), trial.backend, real=True)
    rehearsal, limit = capture.rehearsal, Limit.parse(peak=trial.peak)
    for chunk in (False, "auto"):
        options = replace(rehearsal.options, limit=limit, chunk=chunk)
        step, graphs, visits = replace(rehearsal.outcome, limit=limit).candidates()
        for index, visit in enumerate(visits):
            if joint := getattr(getattr(visit, "region", None), "joint", None):
                graphs[index] = Candidates(
                    variants_of(joint, options, joint.shapes.traced).unsplit()
                )
        solve = CachedSolver(options).solve
        found = assess(assign(step, graphs, limit, cap_of(step, graphs, limit), solve))
        if found.extra_cost is None:
            yield None
        else:
            plans = [(plan.graph, plan.solution.require()) for plan in found.plans]
            yield Planned(planning.extra_flops(capture.graphs, plans) or 0, found.extra_cost)


# The page


def cells(point: Point, others: Sequence[Point]) -> list[str]:
    if point.ours is None:
        return [f"`{point.name}`", f"declined: {point.theirs.reason}"]
    cap, flops = point.figures
    row = [f"`{point.name}`" + " *" * point.is_beaten(others), f"{cap / 1e6:.1f}", percent(flops)]
    if not point.is_met:
        return [*row, "**no plan**"]
    errors = (record.measured for record in (point.theirs, point.ours))
    return [
        *row,
        _bold(percent(point.our_flops), point.recomputes_more),
        _bold(f"{point.time_ratio:.2f} ±{point.time_spread / 2:.2f}", point.is_slower),
        _bold(percent(point.cap_ratio), point.cap_ratio > 1),
        point.ours.predicted.split or "-",
        ", ".join(error_cell(seen.gradient_error, seen.gradients_match) for seen in errors),
        *(
            f"{percent(plan.extra_flops)} ({percent(plan.extra_cost)})" if plan else "no plan"
            for plan in point.levers
        ),
    ]


def headline(ran: list[Point], best: list[Point]) -> str:
    def count(holds: Callable[[Point], bool]) -> int:
        return sum(holds(point) for point in ran if point.is_met)

    _, _, theirs, ours, time_ratio = _means(best)
    return (
        f"At the same measured peak, acsolve recomputes **{ours}** of a step's FLOPs where the "
        f"strongest rivals recompute **{theirs}**, and its step takes **{time_ratio}** of their "
        f"time. These are means over the {sum(p.is_met for p in best)} rivals that no other beats "
        f"and whose peak it meets. Of all {len(ran)} rivals, it recomputes less than "
        f"{count(lambda p: p.our_flops < p.figures[1] - TIE)} and more than "
        f"{count(lambda p: p.recomputes_more)}. It is faster than "
        f"{count(lambda p: p.time_ratio + p.time_spread / 2 < 1)} and slower than "
        f"{count(lambda p: p.is_slower)}. It finds no plan at {sum(not p.is_met for p in ran)} "
        f"of their peaks, and goes over {count(lambda p: p.cap_ratio > 1)}."
    )


def means(ran: list[Point], best: list[Point]) -> str:
    groups = {"All": ran, "Those that no other beats": best}
    for point in ran:
        groups.setdefault(f"`{point.theirs.solver.removesuffix('_eager')}`", []).append(point)
    header = ("Rivals", "Points", "With a plan", "Their extra FLOPs", "Ours", "Time ratio")
    return tables.table(header, ([name, *_means(group)] for name, group in groups.items()))


def levers(ran: list[Point]) -> str:
    """What each lever adds: the peaks that it brings within reach, and the FLOPs that it saves."""
    common = [point for point in ran if all(point.levers)]
    before = mean(point.figures[1] for point in common) if common else None
    rows = [["The rivals", len(ran), percent(before), "-", "-"]]
    for index, lever in enumerate(LEVERS):
        rows.append([lever, sum(point.levers[index] is not None for point in ran)])
        if plans := [plan for point in common if (plan := point.levers[index])]:
            flops, cost = mean(p.extra_flops for p in plans), mean(p.extra_cost for p in plans)
            rows[-1] += [percent(flops), f"{100 * ((before or 0) - flops):z.1f}", percent(cost)]
            before = flops
    header = ("Lever", "Peaks met", "Extra FLOPs", "Its share (points saved)", "Extra cost")
    return (
        f"## Each lever's share\n\n{tables.table(header, rows)}\n\n"
        "Each row has the levers of those above it. Its figures are planned, and are means over "
        f"the {len(common)} peaks that all three meet."
    )


def sections(results: dict[str, Result]) -> Iterator[str]:
    ran = [p for result in results.values() for p in result.points if p.ours]
    best = [p for r in results.values() for p in r.points if p.ours and not p.is_beaten(r.points)]
    yield from (headline(ran, best), means(ran, best), levers(ran))
    for name, case in CASES.items():
        yield f"## {case.about}"
        if (result := results.get(name)) is None:
            yield f"Not run yet: `python -m experiments.rivals {name}`."
            continue
        where = "" if result.hardware == tables.hardware() else f" on {result.hardware}"
        seconds = f"{result.processor_seconds:.0f} processor seconds"
        yield f"`python -m experiments.rivals {name}` took {seconds}{where}."
        points = sorted(result.points, key=lambda point: (point.ours is None, point.figures))
        yield tables.table(HEADER, (cells(point, points) for point in points))
    yield METHOD


def _means(points: list[Point]) -> list[str]:
    if not (met := [point for point in points if point.is_met]):
        return [str(len(points)), "0", "-", "-", "-"]
    return [
        *(str(len(points)), str(len(met))),
        *(percent(mean(p.figures[1] for p in met)), percent(mean(p.our_flops for p in met))),
        f"{geometric_mean(p.time_ratio for p in met):.2f}",
    ]


def _bold(text: str, wanted: bool) -> str:
    return f"**{text}**" if wanted else text


def keep(name: str, result: Result) -> None:
    """Put a case's result beside those of the others, and write the page from all of them."""
    path = tables.RESULTS / "rivals.json"
    stored = msgspec.json.decode(path.read_bytes(), type=Stored) if path.exists() else Stored()
    if stored.format != FORMAT_VERSION:
        sys.exit(f"{path} has format {stored.format}, not {FORMAT_VERSION}: delete it")
    found = stored.cases | {name: result}
    stored.cases = {case: found[case] for case in CASES if case in found}
    write_atomically(path, msgspec.json.encode(stored) + b"\n")
    title = "Against the rivals, at equal peak memory"
    tables.write("rivals", title, "python -m experiments.rivals", *sections(stored.cases))


def main(names: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in CASES]:
        sys.exit(f"unknown case {unknown[0]!r}: choose from {', '.join(CASES)}")
    for name in names or CASES:
        start = sum(os.times()[:4])  # with the C++ compiler's
        points = measure(CASES[name])
        keep(name, Result(tables.hardware(), sum(os.times()[:4]) - start, points))


if __name__ == "__main__":
    main(sys.argv[1:])
