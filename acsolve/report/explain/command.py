"""From the command line's arguments to a summary, a page and a `min_cut_information` file."""

import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from acsolve.analysis import score_recorded
from acsolve.core.budget import Limit, format_bytes
from acsolve.core.errors import InputError
from acsolve.core.graph import Graph, Recorded
from acsolve.core.schedule import plain_schedule
from acsolve.core.simulate import simulate
from acsolve.core.solution import Status
from acsolve.formats import graph_file, load
from acsolve.formats.text import located
from acsolve.formats.trace.records import TraceWarning
from acsolve.formats.trace.write import write_min_cut_information
from acsolve.report import trial
from acsolve.report.cells import MISSING
from acsolve.report.console import print_table, say
from acsolve.report.explain import terminal
from acsolve.report.explain.explanation import Explanation, WholeStep, explain
from acsolve.trials import record
from acsolve.trials.rivals import RECORDED


def run(options: Namespace) -> None:
    path: Path = options.file
    asked = options.budget is not None or options.peak is not None
    limit = Limit.parse(options.budget, options.peak) if asked else None
    outputs = [output for output in (options.html, options.min_cut_information) if output]
    for output in outputs:
        if output.is_dir() or output.resolve() == path.resolve():
            raise InputError(f"{output}: is a folder or the input: name another output")

    notes: list[str] = []
    trial_record = None
    with _noting_warnings(notes):
        try:
            found = load.entries(path)
        except load.NoGraph as other:
            if not _is_trial(other.document):
                raise
            trial_record = record.load(path)
            found = _trial(trial_record, path, notes)
            if not (outputs or asked or options.solver or options.list) and options.index is None:
                return
        if options.list:
            _list(found, options.cost)
            return
        entry = load.pick(found, path, options.index, options.rank)
        graph = entry.read(options.cost)
    if not graph.ops:
        raise InputError(f"{path}: the graph has no ops")

    rank = "" if entry.rank is None else f", rank {entry.rank}"
    title = path.name if graph.name == path.stem else f"{path.name or path}: {graph.name}{rank}"
    step = _whole_step(trial_record, found, entry.index) if trial_record else None
    work = options.effort, options.time_limit
    explanation = explain(graph, title, limit, options.solver, *work, step)
    _deliver(explanation, options.html, options.min_cut_information, notes)


def _deliver(
    explanation: Explanation, page: Path | None, plan: Path | None, notes: list[str]
) -> None:
    solution = explanation.solution
    if solution and solution.status is Status.UNSUPPORTED:
        solution.require()
    if plan and solution is None:
        raise InputError("--min-cut-information writes a new plan: give --budget or --peak")
    # Files come first, since a reader such as `head` may close the output at any line.
    written = []
    if page:
        from acsolve.report.explain.page import write_page  # loads matplotlib

        write_page(page, explanation, notes)
        written.append(page)
    if plan and solution and solution.schedule is not None:
        write_min_cut_information(plan, explanation.graph, solution)
        written.append(plan)
    terminal.show(explanation)
    say(*(f"Wrote {path}" for path in written))
    if solution:
        solution.require()


@contextmanager
def _noting_warnings(notes: list[str]) -> Iterator[None]:
    """A page is read apart from the terminal, so it repeats what was wrong with the trace."""
    show = warnings.showwarning

    def note(message: Warning | str, *rest: Any, **more: Any) -> None:
        notes.append(f"Warning: {message}.")
        show(message, *rest, **more)

    with warnings.catch_warnings(action="always", category=TraceWarning):
        warnings.showwarning = note
        yield


def _is_trial(document: object) -> bool:
    return isinstance(document, dict) and document.get("kind") == record.FORMAT_NAME


def _trial(found: record.Record, path: Path, notes: list[str]) -> list[load.Entry]:
    """Print a trial's record, and give its graphs, each with the trial's plan."""
    trial.show(found)
    notes.append(f"The trial: {trial.headline(found)}.")

    def entry(index: int, plan: record.StoredPlan) -> load.Entry:
        def read(_: object) -> Graph:
            graph = load.load(path.parent / plan.graph)
            if plan.schedule is None or found.solver == RECORDED:  # the graph has that plan
                return graph
            with located(str(path)):
                planned = Recorded(
                    f"acsolve {found.solver}", plan.schedule, transfers=plan.transfers
                )
                return graph_file.checked(replace(graph, recorded=planned))

        return load.Entry(f"graph {index}", plan.graph, read, index=index)

    return [entry(index, plan) for index, plan in enumerate(found.plans)]


def _whole_step(found: record.Record, graphs: list[load.Entry], index: int) -> WholeStep | None:
    """A trial's cost is against its step before any rewrite, and its graphs are those after."""
    if found.predicted.extra_cost is None or any(plan.schedule is None for plan in found.plans):
        return None
    costs = [score_recorded(entry.read()).cost for entry in graphs]
    return WholeStep.of(costs[index], sum(costs), found.predicted.extra_cost)


def _list(found: list[load.Entry], cost: str) -> None:
    rows = []
    for entry in found:
        ops, peak = "damaged", MISSING
        try:
            graph = entry.read(cost)
            ops = f"{len(graph.ops):,}"
            if not graph.partial:
                peak = format_bytes(simulate(graph, plain_schedule(graph)).peak_bytes)
        except InputError as error:
            if entry.intact:
                warnings.warn(str(error), TraceWarning, stacklevel=1)
        rank = MISSING if entry.rank is None else str(entry.rank)
        rows.append((rank, str(entry.index), entry.name, ops, peak, entry.where))
    header = ("rank", "index", "graph", "ops", "peak with no recomputation", "record")
    print_table(header, rows, numbers=(0, 1, 3, 4))
