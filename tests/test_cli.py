import json
import re
import subprocess
import sys

import pytest

import acsolve
from acsolve.cli import main
from acsolve.solvers.conformance.graphs import plain_graph
from acsolve.trials.record import Measured, Predicted, Record, StoredPlan
from experiments.traces import transformer
from tests.formats.samples import information, joint, knapsack, log


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run a command line in a folder of sample files, for its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)
    files = {
        "one.log": log(),
        "two.log": log() + log(16, frame=1),
        "cut.log": joint() + knapsack()[:-99],
        "bare.json": json.dumps(information()),
        "cut.json": json.dumps(information())[:99],
        "other.json": "[1, 2]",
    }
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
    graph = transformer(2)
    graph.save("runs/graphs/g.json")
    plan = StoredPlan("graphs/g.json", acsolve.schedule_from_saved(graph, ()))
    figures = {"predicted": Predicted(7_000_000, 0, 0.3), "measured": Measured(7_100_000)}
    trial = Record(model="tiny", solver="milp", status="optimal", plans=(plan,), **figures)
    (tmp_path / "runs/trial.json").write_bytes(trial.encode())
    return lambda line: (main(line.split()), *capsys.readouterr())


def row(output, label):
    return next(line for line in output.splitlines() if line.strip().startswith(label)).split()


def test_a_trace_is_planned_beside_the_plan_that_it_recorded(cli):
    code, output, errors = cli("explain one.log --solver mincut --cost flops")
    assert (code, errors) == (0, "")
    assert row(output, "no recomputation")[2:] == ["2.0", "kB", "3.8", "kB", "0.0%"]
    assert row(output, "PyTorch, recorded at budget 0.5")[5:7] == ["1.0", "kB"]
    assert row(output, "acsolve mincut, budget=1.0 kB")[-1] == "0.0%"
    assert row(output, "mm ")[1:] == ["1.0", "kB", "saved", "modèle.py:7"]


def test_the_suggested_budget_can_be_given_back(cli):
    output = cli("explain runs/graphs/g.json --solver mincut")[1]
    words = row(output, "Suggested budget")
    output = cli(f"explain runs/graphs/g.json --solver mincut --budget {words[6]}")[1]
    assert row(output, "acsolve mincut")[-1] == words[words.index("extra") - 1]


def test_graphs_are_listed_and_picked(cli):
    assert row(cli("explain two.log --list")[1], "-      1")[2:5] == ["frame", "1/0", "9"]
    assert cli("explain two.log --index 1 --solver mincut")[1].startswith("two.log: frame 1/0")


def test_a_bare_knapsack_gets_its_solvers_and_no_peak(cli):
    code, output, _ = cli("explain bare.json --budget 0.1 --html")
    assert code == 0
    assert row(output, "acsolve dp")[-4:] == ["128", "B", "-", "80.0%"]
    assert "aot_joint_graph" in output


def test_a_graph_with_no_boundary_is_planned_for_its_peak(cli):
    plain_graph(0).save("plain.json")
    code, output, _ = cli("explain plain.json --solver chen --html")
    assert (code, row(output, "acsolve chen")[2:4]) == (0, ["peak=min", "-"])


def test_damage_is_a_warning_in_the_terminal_and_on_the_page(cli, tmp_path):
    code, _, errors = cli("explain cut.log --solver mincut --html page.html")
    assert code == 0
    assert errors.startswith("warning: cut.log:") and errors.count("\n") == 1
    assert errors.removeprefix("warning: ").strip() in (tmp_path / "page.html").read_text("utf-8")


def test_a_trial_is_shown_with_its_own_plan(cli, tmp_path):
    assert row(cli("explain runs/trial.json")[1], "this plan ")[3:5] == ["7.1", "MB"]
    code, output, _ = cli("explain runs/trial.json --html")
    assert (code, row(output, "acsolve milp, recorded")[3:5]) == (0, ["0", "B"])
    assert "tiny milp: optimal" in (tmp_path / "explain.html").read_text("utf-8")


def test_a_trial_of_a_recorded_plan_leaves_it_to_pytorch(cli, tmp_path):
    graph = acsolve.load(tmp_path / "one.log")
    graph.save(tmp_path / "kept.json")
    plans = (StoredPlan("kept.json", graph.recorded.schedule),)
    trial = Record(model="m", solver="recorded", status="feasible", plans=plans)
    (tmp_path / "rival.json").write_bytes(trial.encode())
    assert row(cli("explain rival.json --index 0")[1], "PyTorch, recorded at budget 0.5")


def test_a_trials_plan_has_one_cost_although_its_graph_was_rewritten(cli, tmp_path):
    graph = transformer(2)
    own = acsolve.simulate(graph, acsolve.schedule_from_saved(graph, ())).extra_cost
    output = cli("explain runs/trial.json --html")[1]
    assert abs(own - 0.3) > 0.01 and f"{own:.1%}" not in output
    assert row(output, "Extra cost ")[2] == row(output, "acsolve milp, recorded")[-1] == "30.0%"
    assert row(output, "no recomputation")[-1] == f"{1.3 / (1 + own) - 1:.1%}"
    page = (tmp_path / "explain.html").read_text("utf-8")
    assert "recorded: 0 B, 30.0%" in page


@pytest.mark.parametrize("command", ["explain", "fit", "report", "bench"])
def test_help_explains_every_argument(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    arguments = capsys.readouterr().out.partition("positional arguments:")[2]
    entries = re.findall(r"^  \S.*(?:\n   .*)*", arguments.partition("\nsolvers")[0], re.M)
    assert entries and all(re.search(r"\S\s{2,}\S", entry) for entry in entries)


def test_the_plan_is_written_in_pytorchs_format(cli):
    assert cli("explain one.log --budget 0 --solver mincut --min-cut-information out.json")[0] == 0
    assert acsolve.load("out.json") == acsolve.load("one.log")
    assert "acsolve mincut, recorded at budget 0 " in cli("explain out.json")[1]


def test_report_writes_its_page(cli, tmp_path):
    assert cli("report runs --out tables")[0] == 0
    assert (tmp_path / "tables/report.html").exists()


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ("", 2, "required"),
        ("explain absent", 2, "absent: cannot be read"),
        ("explain cut.json", 2, "cut.json:1: JSON is cut short"),
        ("explain other.json", 2, "not a graph file"),
        ("explain two.log", 2, "holds 2 graphs"),
        ("explain two.log --index x", 2, "invalid int"),
        ("explain one.log --rank 3", 2, "no graph with rank=3"),
        ("explain one.log --budget 50", 2, "ambiguous"),
        ("explain one.log --budget 0.5 --peak 0.5", 2, "not both"),
        ("explain one.log --solver best", 2, "unknown solver"),
        ("explain one.log --effort nan", 2, "effort"),
        ("explain one.log --cost tpu", 2, "unknown cost"),
        ("explain one.log --html one.log", 2, "one.log: is a folder or the input"),
        ("explain one.log --solver mincut --html runs", 2, "runs: is a folder"),
        ("explain bare.json --peak 0.5", 2, "only a knapsack"),
        ("explain one.log --peak 10B --solver mincut", 1, "the lowest is"),
        ("report absent", 2, "absent"),
        ("report runs --series dp", 2, "unknown series 'dp': choose from 'milp'"),
        ("bench best --out b", 2, "unknown solver 'best'"),
        ("bench eager --out b", 2, "eager is a rival"),
        ("bench chen:seed=1 --out b", 2, "unknown option of chen 'seed'"),
        ("bench chen:method=best --out b", 2, "unknown method"),
        ("bench chen:sqrt --out b", 2, "write key=value"),
        ("bench chen:effort=0 --out b", 2, "effort=0"),
        ("bench chen --out b --graphs none*", 2, "is no file, and matches no graph"),
        ("bench chen --out b --graphs bare.json", 2, "is only a knapsack"),
        ("bench chen --out b --graphs vgg16 --tracks lora", 2, "no case is left"),
        ("bench nowhere:Mine --out b", 2, "No module named 'nowhere'"),
        ("bench nowhere.py:Mine --out b", 2, "there is no file"),
        ("bench json:Mine --out b", 2, "has no 'Mine'"),
        ("bench json:JSONDecoder --out b", 2, "needs a method `solve(problem)`"),
        ("bench chen --out b --levels lax", 2, "unknown level"),
        ("bench chen --out b --seeds 0", 2, "--seeds must be above 0"),
        ("bench chen --out b --series dp", 2, "unknown series"),
        ("bench chen --out b --jobs 2", 2, "need a --launcher"),
        ("bench chen --out b --launcher ray", 2, "unknown launcher 'ray'"),
        ("bench chen --out one.log", 2, "cannot be written"),
    ],
)
def test_a_failure_is_one_line(line, code, cause, cli):
    found, _, errors = cli(line)
    assert (found, errors.count("\n")) == (code, 1)
    assert errors.startswith("error: ") and cause in errors


def test_the_process_needs_no_torch_and_sends_no_escape_codes(cli, tmp_path):
    (tmp_path / "odd.json").write_text(json.dumps(information()).replace("mm", "\\u001b[2J\\u4e2d"))
    (tmp_path / "odd.json").rename(odd := tmp_path / "\x1b[31m[bold]\u4e2d.json")
    code = "import sys; sys.modules['torch'] = None; from acsolve.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "explain", odd, "--solver", "greedy", "--html"]
    output = subprocess.check_output(command, env={"PYTHONIOENCODING": "ascii", "PYTHONUTF8": "1"})
    assert b"\x1b" not in output and b"[bold]\\u4e2d" in output


def test_the_page_is_written_even_if_nobody_reads_the_summary(cli, tmp_path):
    command = [sys.executable, "-m", "acsolve.cli", "explain", "bare.json", "--html"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, "--solver", "greedy"], **pipes) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert (tmp_path / "explain.html").exists()


def test_the_tally_counts_a_saved_op_that_also_runs_again(cli):
    buffers = (acsolve.Buffer("a", 8), acsolve.Buffer("tangent", 0))
    ops = (
        acsolve.Op("f", (), (0,), cost=1),
        acsolve.Op("boundary", (), (1,), pinned="the caller"),
        acsolve.Op("first", (0, 1), cost=1),
        acsolve.Op("large", scratch=8, after=(2,)),
        acsolve.Op("second", (0, 1), cost=1, after=(3,)),
    )
    acsolve.Graph(ops, buffers, 1).save("twice.json")
    printed = cli("explain twice.json --peak 8B")[1]
    assert "1 also run more than once" in " ".join(printed.split())
