"""`acsolve report DIR`: a folder of trial records as tables, figures and one page."""

import sys
from collections.abc import Sequence
from pathlib import Path

from acsolve.core.errors import InputError
from acsolve.report import documents
from acsolve.report.cells import printable
from acsolve.report.sweep import figures, tables
from acsolve.report.sweep.comparison import Comparison
from acsolve.trials.folder import Folder
from acsolve.trials.frame import to_frame


def write_report(folder: Path, out: Path | None = None, series: Sequence[str] = ()) -> Path:
    """Print the tables, write the files into `out` or else `folder`, and give the page's path.

    `series` picks, orders and renames the solvers, as in `["auto as acsolve", "eager"]`.
    """
    records, problems = Folder(Path(folder)).read()
    for problem in problems:
        print(f"left out {printable(problem)}", file=sys.stderr)
    if not records:
        raise InputError(f"{folder}: holds no trial record")
    comparison = Comparison.of(records, series)
    report = documents.Report(
        title="Sweep report",
        notes=[*comparison.notes(), *(f"Left out {p}" for p in problems)],
        legend=tables.LEGEND,
        tables=tables.tabulate(comparison),
        figures=figures.draw(comparison),
    )
    texts = {
        "report.csv": documents.csv(to_frame(records)),
        "report.md": documents.markdown(report),
        "report.tex": documents.latex(report.tables),
        "report.html": documents.html(report),
    }
    out = Path(out or folder)
    documents.write_files(out, {**report.figure_files(), **texts})
    documents.print_tables(report)  # last, since a pipe to `head` ends the program here
    print(f"Wrote {out / 'report.html'}, report.md, report.tex, report.csv and figures/")
    return out / "report.html"


__all__ = ["write_report"]
