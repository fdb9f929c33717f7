"""Write a benchmark's results: the leaderboard, the cases, the figures and any better plans."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import msgspec
import pandas

from acsolve import __version__, corpus
from acsolve.bench import tables
from acsolve.bench.cases import OWN
from acsolve.bench.scores import Score, Standing, by_track, improvements, leaderboard
from acsolve.report import documents, profiles
from acsolve.report.canvas import Canvas
from acsolve.report.series import choose

FORMAT_VERSION = 2  # of results.json, and of the files in better/
_BUSY = 1.2  # wall time over processor time, above which the machine had other work


def write_results(
    scores: Sequence[Score], out: Path, command: str = "", series: Sequence[str] = ()
) -> documents.Report:
    """`series` picks what tables and figures show. The CSV and JSON files hold every solver."""
    board, better = leaderboard(scores), improvements(scores)
    names = choose((line.solver for line in board), series)
    tracks = by_track(scores)

    def renamed(standings: Sequence[Standing]) -> list[Standing]:
        lines = {line.solver: line for line in standings}
        order = names if series else lines
        return [replace(lines[old], solver=names[old]) for old in order if old in lines]

    apart = tracks if len(tracks) > 1 else {}
    shown = [replace(s, solver=names[s.solver]) for s in scores if s.solver in names]
    summary = documents.Report(
        title="Leaderboard",
        notes=[*[f"Made by: {command}"] * bool(command), *_notes(scores)],
        legend=tables.LEGEND,
        tables=[
            tables.standings("Leaderboard", renamed(board)),
            *(tables.standings(f"Track: {track}", renamed(own)) for track, own in apart.items()),
            tables.level_gaps(renamed(board)),
            *tables.better_plans(
                [replace(s, solver=names.get(s.solver, s.solver)) for s in better]
            ),
            *tables.failures(shown),
            tables.settings(shown),
        ],
        figures=_figures(shown, list(names.values())),
        tables_first=True,
    )
    by_case = tables.cases(shown, list(names.values()))
    cases = documents.Report("Cases", [_scope(scores)], tables.CASES_LEGEND, by_case)
    standings, runs = [*map(asdict, board)], [*map(_run, scores)]
    tracked = {track: [*map(asdict, own)] for track, own in tracks.items()}
    lines = [{"track": "all"} | line for line in standings]
    lines += ({"track": track} | line for track in apart for line in tracked[track])
    files = {
        "leaderboard.md": documents.markdown(summary),
        "leaderboard.tex": documents.latex(summary.tables),
        "leaderboard.csv": _csv(lines),
        "cases.md": documents.markdown(cases),
        "cases.tex": documents.latex(by_case),
        "cases.csv": _csv(runs),
        "results.json": _json(
            "bench", command=command, leaderboard=standings, tracks=tracked, runs=runs
        ),
    }
    for score in better:
        found = score.record.plans[0]
        plan = _json("plan", **_run(score), schedule=found.schedule, transfers=found.transfers)
        files[f"better/{'-'.join(score.place)}-{100 * score.cost:.6f}.json"] = plan
    documents.write_files(out, {**files, **summary.figure_files()})
    return summary


def _figures(scores: Sequence[Score], solvers: Sequence[str]) -> list[documents.Picture]:
    results = [
        profiles.Result(s.solver, s.place, s.seed, s.distance, s.cpu_seconds) for s in scores
    ]
    canvas, footer = Canvas(solvers), [_scope(scores), *_machines(scores)]
    return [
        canvas.render(plot, footer) for plot in profiles.plots({"": results}, "the best known plan")
    ]


def _notes(scores: Sequence[Score]) -> list[str]:
    machines = _machines(scores)
    notes = [f"{_scope(scores)} Solved on {' and on '.join(machines)}."]
    if len(machines) > 1:
        notes.append("These runs are from different hardware or versions: do not compare times.")
    cpu, wall = sum(s.cpu_seconds or 0 for s in scores), sum(s.wall_seconds or 0 for s in scores)
    if wall > _BUSY * cpu > 0:
        slower = f"solves took {wall / cpu:.1f} times their CPU time"
        notes.append(f"The machine had other work: {slower}.")
    if better := improvements(scores):
        notes.append(f"The best known plan is beaten in {len(better)} of the cases: see better/.")
    return notes + [
        f"The corpus's bound for {' '.join(s.place)} is wrong: {s.solver}'s plan costs less."
        for s in better
        if s.breaks_bound
    ]


def _scope(scores: Sequence[Score]) -> str:
    cases, graphs = {score.place for score in scores}, {score.case.graph for score in scores}
    own = {score.case.graph for score in scores if score.case.track == OWN}
    shipped = f"{len(graphs - own)} of the {len(corpus.names())} graphs of corpus {corpus.VERSION}"
    sources = [shipped] * (graphs != own) + [f"{len(own)} of your own graphs"] * bool(own)
    return f"{len(cases)} cases on {' and '.join(sources)}."


def _machines(scores: Sequence[Score]) -> list[str]:
    records = (score.record for score in scores)
    return sorted({f"{r.hardware}; acsolve {r.versions.get('acsolve', '?')}" for r in records})


def _run(score: Score) -> dict[str, Any]:
    case, record = score.case, score.record
    return {
        "solver": score.solver,
        "seed": score.seed,
        "graph": case.graph,
        "track": case.track,
        "level": case.level,
        "ops": record.ops,
        "limit": case.limit,
        "status": record.status,
        "peak": record.predicted.peak_bytes,
        "cost": score.cost,
        "best": case.best,
        "bound": case.bound,
        "distance": score.distance,
        "gap": score.gap,
        "cpu_seconds": score.cpu_seconds,
        "wall_seconds": score.wall_seconds,
        "reason": record.reason,
    }


def _csv(rows: list[dict[str, Any]]) -> str:
    frame = pandas.json_normalize(rows).replace(math.inf, math.nan)
    return documents.csv(frame.assign(format=FORMAT_VERSION, corpus=corpus.VERSION))


def _json(kind: str, **content: object) -> str:
    """An infinite figure is written as null."""
    head = {"kind": f"acsolve.{kind}", "format": FORMAT_VERSION, "corpus": corpus.VERSION}
    return msgspec.json.encode(head | {"acsolve": __version__} | content).decode() + "\n"
