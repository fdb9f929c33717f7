"""Which figures a report has. Each is a grid of panels, and no panel mixes machines."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from acsolve.report import profiles
from acsolve.report.canvas import WRONG, Axis, Canvas, Plot, Series
from acsolve.report.documents import Picture
from acsolve.report.series import Span, grouped
from acsolve.report.sweep.comparison import Comparison, Row, contenders

_LINES = (
    "A line joins one solver's plans: dashed along budgets, and solid along peak limits. Rivals "
    "are black or grey, and a red cross marks wrong gradients. With several seeds, a point is "
    "their mean and a bar their range. Lower left is better."
)


@dataclass(frozen=True)
class Quantity:
    axis: Axis
    value: Callable[[Row], float | None]
    spread: Callable[[Row], float | None] = lambda row: None

    def has(self, row: Row) -> bool:
        value = self.value(row)
        return value is not None and (value > 0 or self.axis.scale != "log")

    def over(self, seeds: Sequence[Row]) -> Span:
        """The mean of one trial's seeds, with a bar that covers each of them and its spread."""
        values = [self.value(row) or 0.0 for row in seeds]
        halves = [(self.spread(row) or 0.0) / 2 for row in seeds]
        ends = [v + sign * half for v, half in zip(values, halves, strict=True) for sign in (-1, 1)]
        return Span(Span.of(*values).middle, min(ends), max(ends))


PEAK = Quantity(Axis("measured peak", "bytes"), lambda row: row.record.measured.peak_bytes)
FLOPS = Quantity(Axis("measured extra FLOPs", "share"), lambda row: row.record.measured.extra_flops)
WALL = Quantity(
    Axis("step time", "seconds"),
    lambda row: row.record.measured.step_seconds,
    spread=lambda row: row.record.measured.step_spread,
)
PROCESSOR = Quantity(
    Axis("processor time of a step", "seconds"),
    lambda row: None if row.record.hardware.gpu else row.record.measured.cpu_seconds,
    spread=lambda row: row.record.measured.cpu_spread,
)
PREDICTED_PEAK = Quantity(
    Axis("predicted peak", "bytes"), lambda row: row.record.predicted.peak_bytes
)
PREDICTED_COST = Quantity(
    Axis("predicted extra cost", "share"), lambda row: row.record.predicted.extra_cost
)
PEAK_ERROR = Quantity(Axis("error of the predicted peak", "share"), lambda row: row.peak_error)
OPS = Quantity(Axis("ops in the graph", "count", "log"), lambda row: row.record.ops)
SOLVE = Quantity(
    Axis("processor time of the solve", "seconds", "log"), lambda row: row.record.solve_cpu_seconds
)
GAP = Quantity(Axis("gap to the lower bound", "share"), lambda row: row.gap)


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    x: Quantity
    y: Quantity
    panel: Callable[[Row], str] = lambda row: row.workload
    lines: bool = True


def _by_kind(row: Row) -> str:
    return f"{row.kind} limits" + (row.machine and f" on {row.machine}")


CHARTS = (
    Chart("peak_flops", "Peak against extra FLOPs", _LINES, PEAK, FLOPS),
    Chart(
        "peak_time",
        "Peak against step time",
        "The median by the wall clock, or between CUDA events. Bars span the interquartile range.",
        PEAK,
        WALL,
    ),
    Chart(
        "peak_processor_time",
        "Peak against processor time",
        "The same steps in processor time, which other programs on the machine disturb less.",
        PEAK,
        PROCESSOR,
    ),
    Chart(
        "peak_cost",
        "Predicted peak against predicted cost",
        "Predictions only: what the simulator and the cost model say of each plan.",
        PREDICTED_PEAK,
        PREDICTED_COST,
    ),
    Chart(
        "predicted_peak",
        "Predicted against measured peak",
        "Above zero, the step took less memory than its plan said.",
        PEAK,
        PEAK_ERROR,
        lines=False,
    ),
    Chart(
        "solve_time",
        "Solve time against graph size",
        "All of the planning of a step, after its capture. The tables give wall time.",
        OPS,
        SOLVE,
        panel=_by_kind,
        lines=False,
    ),
    Chart(
        "gap",
        "Gap to the lower bound",
        "No plan is cheaper by more than this share of the step. A wide gap may be the bound's.",
        PREDICTED_PEAK,
        GAP,
    ),
)


def draw(comparison: Comparison) -> list[Picture]:
    """Every chart that the records have figures for."""
    rivals = [row for row in comparison.rows if row.is_rival]
    canvas = Canvas(
        comparison.entries,
        rivals={row.entry for row in rivals},
        landmarks={row.entry for row in rivals if not row.kind},
    )
    # A figure travels without its page, so it carries its own caveats.
    machines = [
        f"{label}: {text}" if label else text for label, text in comparison.machines.items()
    ]
    pictures = []
    for chart in CHARTS:
        if (drawn := plot(chart, comparison.rows)).panels:
            busy = comparison.time_notes() * (chart.y in (WALL, PROCESSOR))
            pictures.append(canvas.render(drawn, machines + busy))
    compared = profiles.plots(contests(comparison.rows), "the best plan")
    return pictures + [canvas.render(drawn, machines) for drawn in compared]


def plot(chart: Chart, rows: Sequence[Row]) -> Plot:
    def points(rows: list[Row]) -> list[tuple[Span, Span]]:
        trials = grouped(rows, lambda row: (row.workload, row.entry, row.limit)).values()
        return [(chart.x.over(seeds), chart.y.over(seeds)) for seeds in trials]

    def panel(rows: list[Row]) -> list[Series]:
        series = [
            Series(
                entry,
                points(own),
                line="" if not (chart.lines and kind) else "--" if kind == "budget" else "-",
                hollow=kind == "budget",
            )
            for (entry, kind), own in grouped(rows, lambda row: (row.entry, row.kind)).items()
        ]
        wrong = [row for row in rows if row.record.measured.gradients_match is False]
        return series + [Series(WRONG, points(wrong))] * bool(wrong)

    shown = (row for row in rows if row.record.succeeded and chart.x.has(row) and chart.y.has(row))
    panels = {title: panel(same) for title, same in grouped(shown, chart.panel).items()}
    return Plot(chart.name, chart.title, chart.caption, chart.x.axis, chart.y.axis, panels)


def contests(rows: Sequence[Row]) -> dict[str, list[profiles.Result]]:
    """For each kind of limit, the cases that all solvers tried, scored against the best plan.

    The scores are predicted costs, which rivals lack, and which compare only under one cost model.
    """

    def cost(row: Row) -> float:
        predicted = row.record.predicted.extra_cost
        return predicted if row.record.succeeded and predicted is not None else math.inf

    def time(row: Row) -> float | None:
        seconds = row.record.solve_cpu_seconds
        return row.record.stopped_after if seconds is None else seconds

    tried = (row for row in contenders(rows) if not row.is_rival)
    panels = {}
    for title, panel in grouped(tried, _by_kind).items():
        entries, results = {row.entry for row in panel}, []
        cases = grouped(panel, lambda r: (r.workload, r.limit, str(r.record.config.get("cost"))))
        shared = {case: same for case, same in cases.items() if {r.entry for r in same} == entries}
        if len(shared) < len(cases):
            title += f": the {len(shared)} of {len(cases)} cases that every solver tried"
        for case, same in shared.items():
            best = min(map(cost, same))
            if len(entries) > 1 and best < math.inf:
                results += [
                    profiles.Result(r.entry, case, r.seed, cost(r) - best, time(r)) for r in same
                ]
        panels[title] = results
    return panels
