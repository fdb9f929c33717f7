"""From each trial's result to each solver's standing. Costs are shares of the step."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from acsolve.core.solution import Status
from acsolve.corpus import LEVELS, TRACKS, Case
from acsolve.report.profiles import NEAR
from acsolve.report.series import grouped
from acsolve.trials.record import Outcome, Predicted, Record

_ROUNDING = 1e-12  # costs are quotients of integers, so equal ones differ by no more than this


@dataclass(frozen=True)
class Score:
    """One solver on one case, under one seed. With no plan, its cost is infinite."""

    solver: str
    case: Case
    record: Record

    @property
    def place(self) -> tuple[str, str]:
        return self.case.graph, self.case.level

    @property
    def seed(self) -> int | None:
        seed: int | None = self.record.config.get("solver", {}).get("seed")
        return seed

    @property
    def solved(self) -> bool:
        return self.record.succeeded

    @property
    def cost(self) -> float:
        cost = self.record.predicted.extra_cost
        return cost if self.solved and cost is not None else math.inf

    @property
    def distance(self) -> float:
        return self.cost - self.case.best if self.solved else math.inf

    @property
    def gap(self) -> float:
        return self.cost - self.case.bound

    @property
    def beats_best(self) -> bool:
        return self.distance < -_ROUNDING

    @property
    def breaks_bound(self) -> bool:
        return self.gap < -_ROUNDING

    @property
    def cpu_seconds(self) -> float | None:
        """A solve that was stopped counts for the time that it was given."""
        return self.record.stopped_after or self.record.solve_cpu_seconds

    @property
    def wall_seconds(self) -> float | None:
        return self.record.stopped_after or self.record.solve_seconds


@dataclass(frozen=True)
class Standing:
    """A line of the leaderboard, over all of a solver's runs: one for each case and seed."""

    solver: str
    seeds: int
    runs: int
    solved: int
    near: float  # the share of its runs within `NEAR` of the best known plan
    mean_distance: float | None  # from that plan, over the runs that have one
    worst_distance: float | None
    beats_best: int  # cases
    mean_gap: float | None  # to the bound, over the runs that have a plan
    worst_gap: float | None
    median_gap: float  # over all runs: infinite if half of its runs have no plan
    level_gaps: dict[str, float]  # the same, by level
    behind: float | None  # the most by which a plan of its is dearer than another solver's
    missed: int  # runs with no plan, where another solver has one
    mean_cpu_seconds: float | None
    mean_wall_seconds: float | None
    longest_cpu_seconds: float | None


def within_time(record: Record, timeout: float) -> Record:
    """The record as it would be under `timeout`. An earlier command may have allowed more."""
    if record.status != Outcome.TIMEOUT and (record.solve_seconds or 0) <= timeout:
        return record
    return replace(
        record,
        status=Outcome.TIMEOUT,
        reason=f"it needs more than {timeout:g} s",
        predicted=Predicted(),
        config=record.config | {"timeout": timeout},
    )


def with_best(scores: Sequence[Score]) -> list[Score]:
    """A case that had no known plan takes the cheapest of these runs' as its best."""
    runs = grouped(scores, lambda score: score.place)

    def known(score: Score) -> Score:
        case = dataclasses.replace(score.case, best=min(run.cost for run in runs[score.place]))
        return dataclasses.replace(score, case=case)

    return [score if score.case.best < math.inf else known(score) for score in scores]


def by_track(scores: Sequence[Score]) -> dict[str, list[Standing]]:
    """A leaderboard for each track, without the solvers that support none of its cases."""
    boards, tracks = {}, grouped(scores, lambda score: score.case.track)
    for track in [*(t for t in TRACKS if t in tracks), *(t for t in tracks if t not in TRACKS)]:
        able = {s.solver for s in tracks[track] if s.record.status != Status.UNSUPPORTED}
        boards[track] = leaderboard([s for s in tracks[track] if s.solver in able])
    return boards


def leaderboard(scores: Sequence[Score]) -> list[Standing]:
    """The best first: by the share near the best known plan, then by runs solved and distance."""
    cases = grouped(scores, lambda score: score.place)
    standings = [_standing(own, cases) for own in grouped(scores, lambda s: s.solver).values()]
    return sorted(standings, key=lambda s: (-s.near, -s.solved / s.runs, s.mean_distance or 0))


def improvements(scores: Sequence[Score]) -> list[Score]:
    """For each case whose best known plan was beaten, the cheapest plan."""
    better = grouped((score for score in scores if score.beats_best), lambda score: score.place)
    return [min(same, key=lambda score: score.cost) for same in better.values()]


def _standing(own: list[Score], cases: dict[tuple[str, str], list[Score]]) -> Standing:
    def best_other(score: Score) -> float:
        others = (other.cost for other in cases[score.place] if other.solver != score.solver)
        return min(others, default=math.inf)

    contested = [score for score in own if best_other(score) < math.inf]
    behind = [max(0.0, score.cost - best_other(score)) for score in contested if score.solved]
    distances = [score.distance for score in own if score.solved]
    gaps = [score.gap for score in own if score.solved]
    cpu = [score.cpu_seconds for score in own if score.cpu_seconds is not None]
    wall = [score.wall_seconds for score in own if score.wall_seconds is not None]
    levels = grouped(own, lambda score: score.case.level)
    return Standing(
        solver=own[0].solver,
        seeds=len({score.seed for score in own}),
        runs=len(own),
        solved=len(distances),
        near=sum(distance <= NEAR + _ROUNDING for distance in distances) / len(own),
        mean_distance=_mean(distances),
        worst_distance=max(distances, default=None),
        beats_best=len(improvements(own)),
        mean_gap=_mean(gaps),
        worst_gap=max(gaps, default=None),
        median_gap=_median_gap(own),
        level_gaps={level: _median_gap(levels[level]) for level in LEVELS if level in levels},
        behind=max(behind, default=None),
        missed=sum(not score.solved for score in contested),
        mean_cpu_seconds=_mean(cpu),
        mean_wall_seconds=_mean(wall),
        longest_cpu_seconds=max(cpu, default=None),
    )


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None


def _median_gap(scores: Sequence[Score]) -> float:
    return statistics.median(score.gap for score in scores)
