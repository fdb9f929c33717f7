"""The benchmark's tables, as plain text that each kind of document escapes in its own way."""

import math
from collections.abc import Sequence

from acsolve.bench.scores import Score, Standing
from acsolve.core.solution import Status
from acsolve.report.cells import percent, points, seconds, size
from acsolve.report.documents import Table
from acsolve.report.profiles import NEAR
from acsolve.report.series import Span, grouped
from acsolve.trials.scoring import PARTITIONER

NO_PLAN = "no plan"
_CASES_NAMED = 4  # in a line about failures

_REPLAYED = "the cheapest stored plan of PyTorch's own partitioner that fits; not timed"

LEGEND = (
    "Costs are predictions of each graph's cost model, in points: 1 is 1% of the step. A run is "
    f"one case under one seed. Within {100 * NEAR:g} is the share of all runs that close to the "
    "best known plan, and distance is from that plan. Gap is to the case's lower bound. The mean "
    "and the worst are over the solved runs; in the median, a run with no plan is infinite. Behind "
    "is the most by which a plan is dearer than another solver's, and missed counts runs with no "
    "plan where another has one. Processor is the mean time of a run, where one that was stopped "
    "counts for the time that it was given."
)
CASES_LEGEND = (
    "The predicted extra cost of each plan, in points: 1 is 1% of the step. With several seeds, it "
    "is their mean and half of their range. A star marks a plan that beats the best known one."
)


def standings(title: str, board: Sequence[Standing]) -> Table:
    header = ["solver", "solved", f"within {100 * NEAR:g}", "mean distance"]
    header += ["mean gap", "median gap", "worst gap", "behind", "missed", "processor"]
    rows = [
        [
            line.solver,
            f"{line.solved} of {line.runs}",
            percent(line.near),
            points(line.mean_distance),
            points(line.mean_gap),
            _gap(line.median_gap),
            points(line.worst_gap),
            points(line.behind),
            str(line.missed),
            seconds(line.mean_cpu_seconds),
        ]
        for line in board
    ]
    return Table(title, header, rows, text_columns=1)


def level_gaps(board: Sequence[Standing]) -> Table:
    gaps = [[line.solver, *map(_gap, line.level_gaps.values())] for line in board]
    return Table("Median gap to the bound, by level", ["solver", *board[0].level_gaps], gaps, 1)


def settings(scores: Sequence[Score]) -> Table:
    """Every option of each solver, those at their defaults too."""
    rows = []
    for solver, runs in grouped(scores, lambda score: score.solver).items():
        config = runs[0].record.config
        options = {key: value for key, value in config["solver"].items() if key != "name"}
        if "seed" in options:
            options["seed"] = "/".join(dict.fromkeys(str(run.seed) for run in runs))
        options |= {key: config.get(key) for key in ("effort", "time_limit", "timeout")}
        listed = ", ".join(f"{key}={value}" for key, value in options.items() if value is not None)
        rows.append([solver, _REPLAYED if config["solver"].get("name") == PARTITIONER else listed])
    return Table("Settings", ["solver", "options"], rows, text_columns=2)


def better_plans(better: Sequence[Score]) -> list[Table]:
    header = ["graph", "level", "solver", "cost", "best known", "gain"]
    rows = [
        [*s.place, s.solver, points(s.cost), points(s.case.best), f"{-100 * s.distance:.4f}"]
        for s in better
    ]
    return [Table("Plans that beat the best known one", header, rows, 3)] * bool(rows)


def failures(scores: Sequence[Score]) -> list[Table]:
    """A line for each solver and way of failing, with the reason that the first such run gave."""
    rows = []
    failed = (score for score in scores if not score.solved)
    for (solver, status), same in grouped(failed, lambda s: (s.solver, s.record.status)).items():
        cases = list(dict.fromkeys(" ".join(score.place) for score in same))
        more = len(cases[_CASES_NAMED:])
        named = ", ".join(cases[:_CASES_NAMED]) + f" and {more} more" * bool(more)
        rows.append([solver, status, str(len(same)), named, same[0].record.reason])
    header = ["solver", "status", "runs", "cases", "first reason"]
    return [Table("Runs with no plan", header, rows, len(header))] * bool(rows)


def cases(scores: Sequence[Score], solvers: Sequence[str]) -> list[Table]:
    """For each level, a line for each graph and a column for each solver."""
    tables = []
    for level, at_level in grouped(scores, lambda score: score.case.level).items():
        rows = []
        for graph, same in grouped(at_level, lambda score: score.case.graph).items():
            case, runs = same[0].case, grouped(same, lambda score: score.solver)
            facts = [f"{same[0].record.ops or 0:,}", size(case.limit)]
            costs = [points(case.bound), _gap(case.best), *(_cost(runs[s]) for s in solvers)]
            rows.append([graph, *facts, *costs])
        header = ["graph", "ops", "limit", "bound", "best known", *solvers]
        tables.append(Table(f"Extra cost at the {level} limits, in points", header, rows, 1))
    return tables


def _gap(gap: float) -> str:
    return points(gap) if gap < math.inf else NO_PLAN


def _cost(seeds: Sequence[Score]) -> str:
    solved = [score for score in seeds if score.solved]
    if not solved:
        status = seeds[0].record.status
        return NO_PLAN if status in (Status.UNKNOWN, Status.INFEASIBLE) else status
    span = Span.of(*(score.cost for score in solved))
    text = points(span.middle) + f" ±{points((span.high - span.low) / 2)}" * (len(solved) > 1)
    text += "*" * any(score.beats_best for score in solved)
    return text + f" ({len(solved)} of {len(seeds)})" * (len(solved) < len(seeds))
