"""The report's tables, as plain text that each kind of document escapes in its own way."""

import re
import statistics
from collections.abc import Callable, Iterable

from acsolve.report.cells import MISSING, error_cell, percent, seconds, size
from acsolve.report.documents import Table
from acsolve.report.series import grouped
from acsolve.report.sweep.comparison import Comparison, Row, contenders
from acsolve.trials.record import Measured, Record

LEGEND = (
    "Saved bytes, peak, extra FLOPs (over eager's), times and gradient error are "
    "measured. Step is the median wall time, with half of its interquartile range, and processor "
    "the median processor time. Over eager is the step's time over eager's, when they were timed "
    "in turns. Predicted cost is the plan's extra cost under its cost model, and "
    "gap its distance from the lower bound, both as a share of the step. Peak error is the "
    "predicted peak against the measured one."
)


def tabulate(comparison: Comparison) -> list[Table]:
    """The summary, then each workload's trials, then those that have no result."""
    done = [row for row in comparison.rows if row.record.succeeded]
    tables = [
        *(_summary(rows) for rows in grouped(comparison.rows, lambda row: row.machine).values()),
        *(_trials(*group) for group in grouped(done, lambda row: row.workload).items()),
        _failures(row for row in comparison.rows if not row.record.succeeded),
    ]
    return [_without_empty_columns(table) for table in tables if table.rows]


def _spread(middle: float | None, spread: float | None) -> str:
    if not middle or spread is None:
        return MISSING
    return f"{seconds(middle)} ±{spread / middle / 2:.0%}"


def _time_ratio(seen: Measured) -> str:
    if not seen.time_ratio or seen.ratio_spread is None:
        return MISSING
    return f"{seen.time_ratio:.2f} ±{seen.ratio_spread / 2:.2f}"


def _gradients(record: Record) -> str:
    return error_cell(record.measured.gradient_error, record.measured.gradients_match)


_COLUMNS: dict[str, Callable[[Row], str]] = {
    "solver": lambda row: row.entry,
    "limit": lambda row: row.record.limit,
    "status": lambda row: row.record.status,
    "seed": lambda row: row.seed or MISSING,
    "saved": lambda row: size(row.record.measured.saved_bytes),
    "peak": lambda row: size(row.record.measured.peak_bytes) + row.over_cap * " OVER",
    "extra FLOPs": lambda row: percent(row.record.measured.extra_flops),
    "step": lambda row: _spread(row.record.measured.step_seconds, row.record.measured.step_spread),
    "over eager": lambda row: _time_ratio(row.record.measured),
    "processor": lambda row: seconds(row.record.measured.cpu_seconds),
    "gradient error": lambda row: _gradients(row.record),
    "predicted peak": lambda row: size(row.record.predicted.peak_bytes),
    "predicted cost": lambda row: percent(row.record.predicted.extra_cost),
    "split": lambda row: row.record.predicted.split or MISSING,
    "offloaded": lambda row: size(row.record.predicted.offloaded_bytes),
    "gap": lambda row: percent(row.gap),
    "solve": lambda row: seconds(row.record.solve_seconds),
}


def _trials(workload: str, rows: list[Row]) -> Table:
    cells = [[cell(row) for cell in _COLUMNS.values()] for row in rows]
    return Table(workload, list(_COLUMNS), cells, text_columns=3)


def _summary(rows: list[Row]) -> Table:
    header = ["solver", "limit", "results", "wrong gradients", "over the cap"]
    header += ["worst peak error", "mean gap", "median solve"]
    entries = grouped(contenders(rows), lambda row: (row.entry, row.kind))
    cells = [[*names, *_totals(same)] for names, same in entries.items()]
    machine = rows[0].machine
    return Table("Summary" + (machine and f" on {machine}"), header, cells, text_columns=2)


def _totals(rows: list[Row]) -> list[str]:
    def known(figure: Callable[[Row], float | None]) -> list[float]:
        return [x for row in rows if row.record.succeeded and (x := figure(row)) is not None]

    matches = known(lambda row: row.record.measured.gradients_match)
    capped = known(lambda row: row.record.measured.peak_bytes if row.kind == "peak" else None)
    gaps, times = known(lambda row: row.gap), known(lambda row: row.record.solve_seconds)
    return [
        f"{sum(row.record.succeeded for row in rows)} of {len(rows)}",
        str(matches.count(False)) if matches else MISSING,
        str(sum(row.over_cap for row in rows)) if capped else MISSING,
        percent(max(known(lambda row: row.peak_error), key=abs, default=None)),
        percent(statistics.fmean(gaps) if gaps else None),
        seconds(statistics.median(times) if times else None),
    ]


def _failures(rows: Iterable[Row]) -> Table:
    """Trials that failed alike share a line, if they are every pair of its models and limits."""
    alike = grouped(rows, lambda r: (r.workload, r.entry, r.record.status, _reason(r)))
    lines = [
        (workload, entry, ", ".join(dict.fromkeys(r.record.limit for r in same)), status, reason)
        for (workload, entry, status, reason), same in alike.items()
    ]
    cells = [
        [", ".join(line[0] for line in same), *rest]
        for rest, same in grouped(lines, lambda line: line[1:]).items()
    ]
    header = ["model", "solver", "limit", "status", "reason"]
    return Table("Trials with no result", header, cells, text_columns=len(header))


def _reason(row: Row) -> str:
    """Without the solver's own name, which may not be the one that the report gives it."""
    return re.sub(r"^solver '[^']*' ", "it ", row.record.reason)


def _without_empty_columns(table: Table) -> Table:
    kept = [
        index
        for index in range(len(table.header))
        if index < table.text_columns or any(row[index] != MISSING for row in table.rows)
    ]
    header, *rows = ([line[index] for index in kept] for line in (table.header, *table.rows))
    return Table(table.title, header, rows, table.text_columns)
