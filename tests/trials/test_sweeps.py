"""Nothing is lost in a sweep. Stored graphs keep these runs free of torch, and so quick."""

import os
import random
import signal
import subprocess
import time

import pytest

import acsolve
from acsolve.solvers.conformance.graphs import chain_graph
from acsolve.trials import runner
from acsolve.trials.config import parse
from acsolve.trials.progress import Progress
from acsolve.trials.sweep import tidy
from tests.formats.samples import log

GRAPH = "graph=chain.json"


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z")


def test_a_stored_graph_is_planned_and_nothing_else_is_written(desk):
    shown = desk.run(GRAPH, "solver=mincut", "budget=0.3", "out=é (1)", "timeout=1e9").stdout
    (record,) = desk.records("é (1)")
    assert desk.listing() == ["chain.json", "é (1)"]
    assert record["status"] in shown and record["measured"]["peak_bytes"] is None

    graph = acsolve.load(desk.path / "é (1)" / record["plans"][0]["graph"])
    assert graph == acsolve.load(desk.path / "chain.json")
    assert record["plans"][0]["graph"] == f"graphs/{record['graph_digest']}.json"
    schedule = tuple(record["plans"][0]["schedule"])
    assert schedule == acsolve.solve(graph, budget=0.3, solver="mincut").schedule
    assert record["predicted"]["peak_bytes"] == acsolve.simulate(graph, schedule).peak_bytes


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["solver=mlip"], "unknown solver 'mlip'"),
        (["solver=broken"], "failed to load"),
        (["budget=50"], "ambiguous"),
        (["bugdet=0.5"], "unknown key 'bugdet'"),
        (["budget=0.2,0.3"], "add -m"),
        (["-m", "solver=dp,chen", "solver.seed=0,1"], "none of dp, chen has the option 'seed'"),
        (["model=huggingface"], "model.path"),
        (["graph=cut.json"], "cut short"),
        ([GRAPH, "-m", "budget=0.2,nan"], "not a finite number"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(desk, arguments, cause):
    (desk.path / "cut.json").write_bytes((desk.path / "chain.json").read_bytes()[:200])
    result = desk.run(*arguments, code=2)
    (line,) = (result.stdout + result.stderr).splitlines()
    assert cause in line
    assert desk.listing() == ["chain.json", "cut.json"]


def test_a_sweep_over_a_folder_drops_the_options_that_a_solver_lacks(desk):
    for layers in (3, 4):
        chain_graph(1, layers=layers).save(desk.path / f"é graphs/{layers}.json")
    desk.run("graph=é graphs", "solver=glob([gr*,chen])", "solver.method=greedy,sqrt", "peak=0.9")
    ran = sorted((r["model"], *r["config"]["solver"].values()) for r in desk.records())
    entries = [("chen", "greedy"), ("chen", "sqrt"), ("greedy",)]
    assert ran == [(model, *entry) for model in ("3.json", "4.json") for entry in entries]


def test_a_glob_or_a_folder_stands_for_its_graphs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("set/a.json", "set/b[1].json", "one/a.json"):
        chain_graph(1, layers=2).save(name)
    (tmp_path / "trace").mkdir()
    (tmp_path / "trace/two.log").write_bytes((log() + log(16, frame=1)).encode())
    both = ["-m", "graph='set/a.json','set/b[1].json'"]
    assert tidy(["graph=set"]) == tidy(["graph=set/*.json"]) == tidy(["graph=s?t", "-m"]) == both
    assert tidy(["graph=trace"]) == ["-m", "graph=trace", "index=range(2)"]
    assert tidy(["graph=set/b[1].json"]) == ["graph='set/b[1].json'"]
    for same in (["graph=one"], ["graph=trace", "index=1"], ["graph=set", "index=0"], ["peak=1"]):
        assert tidy(same) == same
    chain_graph(1, layers=2).save("set/runs/graphs/copy.json")
    assert tidy(["graph=set", "out=set/runs"]) == ["-m", "out=set/runs", both[1]]
    with pytest.raises(acsolve.InputError, match="matches no file"):
        tidy(["graph=*.gz"])


def test_every_failure_is_an_outcome_and_the_sweep_goes_on(desk):
    moods = "solver.mood=raises,segfault,greedy,killed,stuck,calm"
    desk.run("-m", GRAPH, "solver=moody", moods, "timeout=4")
    records = {record["config"]["solver"]["mood"]: record for record in desk.records()}
    assert {mood: record["status"] for mood, record in records.items()} == {
        "raises": "crashed",
        "segfault": "crashed",
        "greedy": "out_of_memory",
        "killed": "out_of_memory",
        "stuck": "timeout",
        "calm": "feasible",
    }
    assert "no luck" in records["raises"]["reason"]
    assert "moody.py" in records["raises"]["traceback"]
    assert records["segfault"]["ops"] == 25  # what was known before the crash


def test_a_rerun_does_only_what_is_missing_unless_forced(desk):
    sweep = ("-m", GRAPH, "solver=moody", "budget=0.2,0.4,40%,0.6")
    desk.run(*sweep)
    assert len(desk.calls()) == len(desk.records()) == 3
    damaged = next((desk.path / "results/runs").glob("*.json"))
    damaged.write_text("{")
    desk.run(*sweep)
    assert len(desk.calls()) == 4
    desk.run(*sweep, "force=true")
    assert (len(desk.calls()), len(desk.records())) == (7, 3)


def test_a_time_out_is_tried_again_only_with_more_time(desk):
    trial = (GRAPH, "solver=moody", "solver.pause=0.5")
    desk.run(*trial, "timeout=0.2", code=1)
    assert "(skipped)" in desk.run("-m", *trial, "timeout=0.1").stdout
    desk.run("-m", *trial)
    assert [record["status"] for record in desk.records()] == ["feasible"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_stopping_the_runner_stops_a_stuck_solver_and_its_helpers(desk, stop):
    runner = desk.start("-m", GRAPH, "solver=moody", "solver.mood=stuck,calm")
    wait_until(desk.calls)
    runner.send_signal(stop)
    _, errors = runner.communicate(timeout=60)
    wait_until(lambda: not any(map(is_running, desk.calls()[0])))
    assert runner.returncode != 0 and "Traceback" not in errors
    assert desk.records() == []


def test_two_sweeps_in_one_folder_run_each_trial_once(desk):
    sweep = ("-m", GRAPH, "solver=moody", "solver.pause=0.4")
    runners = [desk.start(*sweep, f"budget={b}") for b in ("0.1,0.2,0.3", "0.1,0.3,0.2,0.4")]
    for process in runners:
        process.communicate(timeout=300)
    assert [runner.returncode for runner in runners] == [0, 0]
    assert len(desk.calls()) == len(desk.records()) == 4


@pytest.mark.parametrize("kills", [2, pytest.param(10, marks=pytest.mark.slow)])
def test_a_killed_sweep_ends_with_every_trial_recorded_once(desk, kills):
    trials, chance, seen = 3 * kills, random.Random(kills), []
    sweep = ("-m", GRAPH, "solver=moody", f"budget=range(200,{200 + trials})")
    for _ in range(kills):
        runner, before = desk.start(*sweep), len(desk.calls())
        wait_until(lambda before=before: len(desk.calls()) > before)
        time.sleep(chance.choice([0.003, 0.2]) * chance.random())  # often while it is being saved
        os.killpg(runner.pid, signal.SIGKILL)
        runner.communicate()
        seen += desk.records()
    desk.run(*sweep)
    records = desk.records()
    assert sorted(r["config"]["budget"] for r in records) == list(range(200, 200 + trials))
    assert {record["status"] for record in records} == {"feasible"}
    assert all(record in records for record in seen)


def test_every_launcher_gives_the_same_plans(desk):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    plans = []
    for launcher in ("basic", "joblib", "submitit_local"):
        jobs = ["hydra.launcher.n_jobs=2"] * (launcher == "joblib")
        sweep = ("solver=mincut,anneal", "peak=0.8", f"launcher={launcher}", f"out={launcher}")
        desk.run("-m", GRAPH, *sweep, *jobs)
        plans.append([record["plans"] for record in desk.records(launcher)])
    assert plans[0] == plans[1] == plans[2]
    assert [bool(plan["schedule"]) for (plan,) in plans[0]] == [True, True]


def test_a_record_whose_flops_were_overcounted_is_measured_again(tmp_path, monkeypatch):
    measured = []

    def measure(trial, *_):
        measured.append(trial.solver_name)
        return Progress.first(trial).done(status="measured")

    monkeypatch.setattr(runner._worker, "run", measure)

    def sweep():
        for solver in ("eager", "per_layer", "per_layer_eager"):
            keys = {"solver": {"name": solver}, "model": {"name": "own"}, "out": str(tmp_path)}
            runner.run(*parse(keys), runner.now(), print)

    sweep()
    for file in tmp_path.glob("*.json"):  # as release 0.1.0 wrote them
        file.write_text(file.read_text().replace('"method": 2,', ""))
    assert len(acsolve.trials.read(tmp_path)) == 3
    sweep()
    sweep()
    assert measured[3:] == ["per_layer", "per_layer_eager"]
