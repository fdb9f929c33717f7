"""One trial in the terminal: its progress, a line for a sweep's log, and a short table."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from acsolve.report.cells import error_cell, percent, printable, seconds, size
from acsolve.report.console import print_table, say
from acsolve.trials.record import Measured, Record


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A function to call with each stage: a spinner in a terminal, and else a line for each."""
    console = Console()
    if not console.is_terminal:
        yield lambda stage: print(f"{stage} ...", flush=True)
        return
    with console.status("starting") as spinner:
        yield lambda stage: spinner.update(Text(stage))


def headline(record: Record) -> str:
    words = [f"{record.model} {record.solver} {record.limit}".strip() + f": {record.status}"]
    predicted, measured = record.predicted, record.measured
    if not record.succeeded:
        words.append(record.reason)
    elif measured.peak_bytes is not None:
        words += [f"peak {size(measured.peak_bytes)}", f"step {seconds(measured.step_seconds)}"]
        words += ["WRONG GRADIENTS"] * (measured.gradients_match is False)
    else:
        words += [f"predicted peak {size(predicted.peak_bytes)}"] * bool(predicted.peak_bytes)
        words.append(f"extra cost {percent(predicted.extra_cost)}")
    return printable(", ".join(filter(None, words)))


def show(record: Record) -> None:
    say(*_summary(record))
    rows = []
    for rival in record.references:
        label = "no recomputation" if rival.solver == "eager" else f"PyTorch {rival.limit}"
        ran = rival.measured.peak_bytes is not None
        rows.append([label, *(_cells(rival.measured) if ran else [rival.status])])
    if record.measured.peak_bytes is not None:
        rows.append(["this plan", *_cells(record.measured)])
    if (predicted := record.predicted).saved_bytes is not None:
        sizes = size(predicted.saved_bytes), size(predicted.peak_bytes)
        rows.append(["this plan, predicted", *sizes, percent(predicted.extra_flops)])
    if rows:
        header = ("", "saved", "peak", "extra FLOPs", "step time", "gradient error")
        print_table(header, rows, numbers=range(1, len(header)))


def _summary(record: Record) -> Iterator[str]:
    scope = f" over {record.scope}" if record.status in ("optimal", "infeasible") else ""
    subject = f"{record.model}, {record.solver} {record.limit}".strip()
    yield f"{subject}: {record.status}{scope if record.scope else ''}"
    if record.reason:
        yield record.reason
    if (predicted := record.predicted).extra_cost is not None:
        bound = f", lower bound {percent(predicted.lower_bound)}"
        solved = f", solved in {seconds(record.solve_seconds)}"
        yield (
            f"Extra cost {percent(predicted.extra_cost)} ({record.cost_model or 'as stored'})"
            f"{bound * (predicted.lower_bound is not None)}; "
            f"{record.ops} ops{solved * (record.solve_seconds is not None)}"
        )
    if predicted.split:
        yield f"It runs in {predicted.split}"
    if predicted.transfers:
        yield f"It offloads {size(predicted.offloaded_bytes)} in {predicted.transfers} tensors"
    yield from dict.fromkeys(note for plan in record.plans for note in plan.notes)
    if record.measured.peak_bytes is not None:
        yield f"Measured on {record.hardware}, with {record.config.get('backend')}"


def _cells(seen: Measured) -> list[str]:
    return [
        size(seen.saved_bytes),
        size(seen.peak_bytes),
        percent(seen.extra_flops),
        seconds(seen.step_seconds),
        error_cell(seen.gradient_error, seen.gradients_match),
    ]
