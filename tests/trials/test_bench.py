"""`acsolve bench` as a user runs it, on the corpus's smallest graph."""

import json
import os
import signal
import time

import pytest

import acsolve
from acsolve import corpus
from tests.formats.samples import log

SMALLEST = corpus.names()[0]


@pytest.fixture
def bench(desk):
    """With a `torch` that leaves a trace, and fails, in any process that imports it."""
    trap = f"open({str(desk.path / 'torch')!r}, 'w')\nraise ImportError"
    (desk.path.parent / "site/torch.py").write_text(trap)
    desk.program = ("acsolve.cli", "bench", "--graphs", SMALLEST)
    return desk


def runs(bench, out="out"):
    return json.loads((bench.path / out / "results.json").read_text())["runs"]


def test_it_writes_everything_without_torch_whatever_the_solvers_do(bench):
    bad = ["moody:mood=stuck", "moody:mood=raises", "liar", "liar:lie=short", "liar:lie=none"]
    bad.append("liar:lie=words")
    shown = bench.run("--levels", "loose", "--out", "out", "--timeout", "3", *bad, "dtr").stdout
    assert bench.listing() == ["calls", "chain.json", "out"]
    *failed, good = runs(bench)
    assert [run["status"] for run in failed] == ["timeout", "crashed", *["invalid"] * 3, "unknown"]
    assert all(cause in shown for cause in ("no luck", "over the limit", "never runs", "Answer"))

    case = corpus.cases(SMALLEST)[0]
    expected = acsolve.solve(corpus.graph(SMALLEST), peak=case.limit, solver="dtr")
    assert (good["cost"], good["peak"]) == (expected.extra_cost, expected.peak_bytes)
    assert good["distance"] == expected.extra_cost - case.best and good["cpu_seconds"] > 0
    for name in (f"{a}.{b}" for a in ("leaderboard", "cases") for b in ("md", "csv", "tex")):
        assert "dtr" in (bench.path / "out" / name).read_text("utf-8")
    assert len(list((bench.path / "out/figures").glob("*.p[nd][gf]"))) == 6
    assert {r["versions"]["corpus"] for r in bench.records("out/records")} == {str(corpus.VERSION)}


MINE = """
from dataclasses import dataclass
from acsolve.solvers import get

@dataclass(frozen=True)
class Mine:
    inner: str = "chen"
    limits = ("peak",)

    def solve(self, problem):
        return get(self.inner).solve(problem)
"""


def test_a_solver_in_one_file_is_scored_on_a_users_own_graphs(bench):
    (bench.path / "mine.py").write_text(MINE)
    (bench.path / "trace.log").write_text(log())
    chain = acsolve.load(bench.path / "chain.json")
    command = ("chain.json", "trace.log", "--levels", "loose", "--out", "out")
    bench.run(*command, "--", "mine:Mine", "./mine.py:Mine:inner=dtr", "pytorch")
    found = {(run["solver"], run["graph"]): run for run in runs(bench)}
    assert len(found) == 9 and "torch" not in bench.listing()
    for name, inner in (("mine:Mine", "chen"), ("./mine.py:Mine inner=dtr", "dtr")):
        run = found[name, "chain"]
        expected = acsolve.solve(chain, peak=f"{run['limit']}B", solver=inner)
        assert (run["cost"], run["bound"]) == (expected.extra_cost, expected.lower_bound)
    statuses = [found["pytorch", graph]["status"] for graph in (SMALLEST, "chain", "trace")]
    assert statuses == ["feasible", "unsupported", "unknown"]

    (bench.path / "mine.py").write_text(MINE.replace("chen", "nothing"))
    bench.run(*command, "--", "mine:Mine")
    assert {run["status"] for run in runs(bench)} == {"invalid"}, "an edit was missed"


@pytest.mark.slow
def test_it_goes_on_after_a_kill_and_uses_one_process(bench):
    command = ("--out", "out", "moody:pause=0.02")
    killed, deadline = bench.start(*command), time.monotonic() + 120
    while not bench.records("out/records"):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    os.killpg(killed.pid, signal.SIGKILL)
    killed.communicate()
    before = bench.records("out/records")
    assert f"{len(before)} of the 4 runs were read" in bench.run(*command).stdout
    after = bench.records("out/records")
    assert len(before) < len(after) == 4 and all(record in after for record in before)
    assert len({process for process, _ in bench.calls()}) == 2
    bench.run(*command, "--force")
    assert not any(record in after for record in bench.records("out/records"))


@pytest.mark.slow
def test_every_launcher_gives_the_same_scores_from_few_processes(bench):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    costs = []
    for launcher in ("basic", "joblib", "submitit_local"):
        jobs = ["--jobs", "2"] * (launcher != "basic")
        bench.run("--out", f"é ({launcher})", "--launcher", launcher, *jobs, "dtr", "moody")
        costs.append([run["cost"] for run in runs(bench, f"é ({launcher})")])
    assert costs[0] == costs[1] == costs[2] and len(costs[0]) == 8 and costs[0][0] is not None
    assert len({process for process, _ in bench.calls()}) <= 5 and "torch" not in bench.listing()
