import csv
import json
import math
from dataclasses import dataclass

import pytest

from acsolve import corpus
from acsolve.bench import results
from acsolve.bench.cases import quick_graphs, select
from acsolve.bench.entries import Entry
from acsolve.bench.scores import Score, by_track, leaderboard, with_best, within_time
from acsolve.corpus import Case
from acsolve.solvers import registry
from acsolve.solvers.builtin.xla import Xla
from acsolve.trials.record import Predicted, Record, StoredPlan

LOOSE = Case("g", "loose", 900, (0,), best=0.02, bound=0.01)
TIGHT = Case("g", "tight", 500, (0,), best=0.30, bound=0.20)


def score(solver, case, cost, seed=None, status="feasible", seconds=1.0):
    record = Record(
        model="g",
        solver=solver,
        status=status,
        predicted=Predicted(extra_cost=cost),
        solve_cpu_seconds=seconds,
        solve_seconds=seconds and 2 * seconds,
        plans=(StoredPlan("g.json", (0, 1, 0, seed or 0)),),
        config={"solver": {"seed": seed}, "timeout": 9.0},
    )
    return Score(solver, case, record)


SCORES = [
    score("plain", LOOSE, 0.02),
    score("plain", TIGHT, None, status="timeout", seconds=None),
    score("lucky", LOOSE, 0.025, seed=0),
    score("lucky", LOOSE, 0.05, seed=1),
    score("lucky", TIGHT, 0.30, seed=0),
    score("lucky", TIGHT, 0.28, seed=1, seconds=5.0),
]


def test_the_leaderboard_against_figures_worked_out_by_hand():
    lucky, plain = leaderboard(SCORES)
    assert (lucky.solver, lucky.seeds, lucky.solved, lucky.runs) == ("lucky", 2, 4, 4)
    assert (lucky.near, lucky.beats_best, lucky.missed) == (0.75, 1, 0)
    assert (lucky.mean_distance, lucky.worst_distance) == pytest.approx((0.015 / 4, 0.03))
    assert (lucky.median_gap, lucky.behind) == pytest.approx((0.06, 0.03))
    assert (lucky.mean_gap, lucky.worst_gap) == pytest.approx((0.235 / 4, 0.10))
    assert lucky.level_gaps == pytest.approx({"loose": 0.0275, "tight": 0.09})
    assert (lucky.mean_cpu_seconds, lucky.mean_wall_seconds) == (2, 4)

    assert (plain.solved, plain.near, plain.behind, plain.missed) == (1, 0.5, 0, 1)
    assert (plain.median_gap, plain.beats_best, plain.mean_cpu_seconds) == (math.inf, 0, 5)
    assert leaderboard(SCORES[2:])[0].behind is None


def test_a_track_leaves_out_the_solvers_that_do_not_support_it():
    own = Case("mine", "loose", 900, bound=0.01, track="own")
    runs = [score("plain", own, 0.05), score("lucky", own, None, status="unsupported")]
    boards = by_track(with_best([*runs, *SCORES]))
    assert list(boards) == ["recompute", "own"] and boards["recompute"] == leaderboard(SCORES)
    assert [(line.solver, line.mean_distance) for line in boards["own"]] == [("plain", 0)]


def test_a_better_plan_is_named_and_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "_figures", lambda *_: [])
    results.write_results(SCORES, tmp_path, series=["lucky as Ours"])
    page = (tmp_path / "leaderboard.md").read_text()
    assert "beaten in 1 of the cases" in page and "is wrong" not in page and "| plain" not in page
    assert "| g | tight | Ours | 28.00 | 30.00 | 2.0000 |" in page
    assert "| 29.00 ±1.00\\* |" in (tmp_path / "cases.md").read_text()
    (plan,) = (json.loads(file.read_text()) for file in (tmp_path / "better").iterdir())
    assert (plan["schedule"], plan["limit"], plan["corpus"]) == ([0, 1, 0, 1], 500, corpus.VERSION)
    runs = list(csv.DictReader((tmp_path / "cases.csv").read_text().splitlines()))
    assert [run["cost"] for run in runs[:2]] == ["0.02", ""]

    report = results.write_results([score("odd", TIGHT, 0.19)], tmp_path)
    assert "bound for g tight is wrong" in report.notes[-1]


def test_an_entry_is_named_by_what_is_not_at_its_default():
    assert Entry.parse("chen:method=greedy,effort=1") == Entry.parse("chen", seeds=3)
    entry = Entry.parse("anneal:time_limit=2,effort=4", seeds=2)
    assert entry.name == "anneal effort=4 time_limit=2"
    assert [(run.solver["seed"], run.effort) for run in entry.runs] == [(0, 4), (1, 4)]
    (named,) = Entry.parse("anneal:seed=7", seeds=2).runs
    assert named.solver == {"name": "anneal", "seed": 7}
    assert Entry.parse("anneal:seed=0", seeds=2).name != Entry.parse("anneal", seeds=2).name


def test_a_plugins_own_time_limit_reaches_it(monkeypatch):
    @dataclass(frozen=True)
    class Timed(Xla):
        time_limit: float = 60.0

    monkeypatch.setattr(registry, "_load", lambda name: Timed)
    (run,) = Entry.parse("timed:time_limit=3,effort=2").runs
    assert (run.make_solver(), run.effort) == (Timed(3), 2)


def test_a_run_from_earlier_is_held_to_this_commands_time_out():
    quick, stopped, *_, slow = (s.record for s in SCORES)
    assert within_time(quick, 3.0) == quick
    for record in (stopped, slow):
        late = Score("late", TIGHT, within_time(record, 3.0))
        assert (late.record.status, late.cost, late.wall_seconds) == ("timeout", math.inf, 3.0)


def test_the_cases_are_the_open_ones_or_all_of_the_graphs_that_are_named():
    every = [case for name in corpus.names() for case in corpus.cases(name)]
    assert select(["*"]).cases == every
    assert select().cases == [case for case in every if not case.closed] != every
    assert {(x.level, x.track) for x in select([], ["tight"], ["lora"]).cases} == {
        ("tight", "lora")
    }
    quick = select(quick_graphs()).cases
    assert quick[0] == every[0] and len(quick) <= 24 and every[-1] not in quick
