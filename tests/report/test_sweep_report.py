import codecs
import csv
import gzip
import json
import math
from html.parser import HTMLParser

import pytest

import acsolve
from acsolve import InputError
from acsolve.report.sweep import figures, write_report
from acsolve.report.sweep.comparison import Comparison
from acsolve.report.sweep.tables import tabulate
from acsolve.trials.record import Hardware, Measured, Predicted, Record


def record(model="toy", solver="dp", limit="peak=0.5", peak=2000, match=True, **fields):
    usual = {
        "status": "feasible",
        "ops": 40,
        "solve_seconds": 0.5,
        "solve_cpu_seconds": 0.4,
        "predicted": Predicted(2100, 900, extra_cost=0.25, lower_bound=0.2, limit_bytes=2100),
        "measured": Measured(peak, None, 900, 10, -0.1, 0.2, 0.02, 0.2, 0.01, 0.0, match),
        "hardware": Hardware("Chip", 2),
    }
    return Record(model=model, solver=solver, limit=limit, **usual | fields)


def store(folder, *records):
    for number, item in enumerate(records):
        (folder / f"{number}.json").write_bytes(item.encode())


def compare(*records):
    return Comparison.of(dict(enumerate(records)))


@pytest.fixture
def one_chart(monkeypatch):
    monkeypatch.setattr(figures, "CHARTS", figures.CHARTS[:1])


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_a_report_has_every_file_and_goes_on_past_a_damaged_record(tmp_path, capsys):
    failed = Record(model="toy", solver="milp", status="timeout", reason="too slow")
    store(tmp_path, record(), record(solver="pytorch", match=False), failed)
    (tmp_path / "cut.json").write_bytes(record().encode()[:90])
    text = Page(write_report(tmp_path)).text
    shown = capsys.readouterr()
    for place in (text, shown.out, (tmp_path / "report.md").read_text()):
        assert all(word in place for word in ("cut.json", "too slow", "WRONG", "2.0 kB", "Chip"))
    for chart in figures.CHARTS:
        assert (tmp_path / f"figures/{chart.name}.png").read_bytes().startswith(b"\x89PNG")
        assert (tmp_path / f"figures/{chart.name}.pdf").read_bytes().startswith(b"%PDF")


def test_names_stay_text(tmp_path, capsys, one_chart):
    name = "=1+1 <script>x</script> | [red]$\\bad{$ 模型\x1b[2J"
    store(tmp_path, record(model=name, solver="@sum"))
    page = Page(write_report(tmp_path))
    assert "script" not in page.tags and name in page.text
    shown = capsys.readouterr().out
    assert "[red]" in shown and "\x1b" not in shown
    assert "<script>" not in (tmp_path / "report.md").read_text()
    (row,) = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert (row["model"], row["solver"]) == (f"'{name}", "'@sum")
    assert (row["measured.extra_flops"], row["measured.peak_bytes"]) == ("-0.1", "2000")


def test_machines_are_kept_apart_and_named():
    comparison = compare(record(), record(hardware=Hardware("Chip", 2, gpu="Card")))
    assert len({row.workload for row in comparison.rows}) == 2
    assert all(len(table.rows) == 1 for table in tabulate(comparison))
    assert "different hardware" in comparison.notes()[0] and "Card" in str(comparison.notes())
    for chart in figures.CHARTS:
        assert len(set(map(chart.panel, comparison.rows))) == 2


def test_a_busy_machine_is_named():
    assert not compare(record()).time_notes()
    waiting = record(measured=Measured(step_seconds=0.3, cpu_seconds=0.1))
    assert "busy: in 1 of the trials" in compare(record(), waiting).notes()[-1]


def test_labels_name_only_what_differs():
    def config(layers, cost):
        return {"model": {"name": "toy", "layers": layers, "width": 8}, "cost": {"name": cost}}

    rows = compare(record(config=config(16, "flops")), record(config=config(4, "h100"))).rows
    assert [(row.workload, row.entry) for row in rows] == [
        ("toy layers=4", "dp cost=h100"),
        ("toy layers=16", "dp cost=flops"),
    ]


def test_one_solver_has_one_name():
    on_model = {"solver": {"name": "chen", "method": "greedy"}, "cost": {"name": "roofline"}}
    on_graph = on_model | {"cost": {}, "graph": "g.json"}
    before_the_option = on_model | {"solver": {"name": "chen"}}
    configs = (on_model, on_graph, before_the_option)
    assert compare(*(record(solver="chen", config=c) for c in configs)).entries == ("chen",)
    missed = record(solver="my_own", status="unknown", reason="solver 'myown' found no plan")
    assert tabulate(compare(missed))[-1].rows[0][1::3] == ["my_own", "it found no plan"]
    timed = record(solver="chen", config=on_model | {"time_limit": 5})
    both = compare(record(solver="chen", config=on_model), timed)
    assert both.entries == ("chen", "chen time_limit=5")


def test_seeds_are_one_series_with_error_bars():
    def seeded(peak, seed, solver_seed):
        config = {"seed": seed, "solver": {"name": "anneal", "seed": solver_seed}}
        return record(solver="anneal", peak=peak, config=config)

    comparison = compare(seeded(1000, 0, 0), seeded(1200, 0, 1), seeded(2000, 1, 0))
    ((series,),) = figures.plot(figures.CHARTS[0], comparison.rows).panels.values()
    assert (series.name, series.points) == ("anneal", [((1400, 1000, 2000), (-0.1, -0.1, -0.1))])
    summary, trials = tabulate(comparison)
    assert len(summary.rows) == 1 and trials.rows[1][3] == "seed=0 solver.seed=1"


def test_limits_with_one_label_are_not_taken_for_seeds():
    near = (record(limit="peak=45.0 MB", config={"peak": 45_000_000 + n}) for n in range(2))
    ((series,),) = figures.plot(figures.CHARTS[0], compare(*near).rows).panels.values()
    assert len(series.points) == 2


def test_series_are_picked_ordered_and_renamed():
    records = [record(solver=name) for name in ("eager", "milp")]
    records += [record(config={"effort": effort}) for effort in (1, 2)]
    comparison = Comparison.of(dict(enumerate(records)), ["dp as Ours", "eager as None"])
    assert comparison.entries == ("Ours effort=1", "Ours effort=2", "None")
    assert tuple(row[0] for row in tabulate(comparison)[0].rows) == comparison.entries
    with pytest.raises(InputError, match="same name"):
        Comparison.of(dict(enumerate(records)), ["milp as eager", "eager"])


def test_a_sweep_is_profiled_on_the_cases_that_every_solver_tried():
    def plan(solver, limit, cost, **fields):
        predicted = Predicted(extra_cost=cost)
        return record("toy", solver, limit, predicted=predicted, config={"timeout": 9}, **fields)

    rows = compare(
        plan("dp", "peak=0.4", None, status="timeout", solve_cpu_seconds=None),
        plan("dp", "peak=0.5", 0.25),
        plan("dp", "peak=0.6", 0.0),
        plan("milp", "peak=0.4", 0.5),
        plan("milp", "peak=0.5", 0.125),
        plan("pytorch", "peak=0.5", None),
    ).rows
    (results,) = figures.contests(rows).values()
    expected = [("dp", math.inf), ("milp", 0), ("dp", 0.125), ("milp", 0)]
    assert [(result.series, result.distance) for result in results] == expected
    assert [result.seconds for result in results] == [9, 0.4, 0.4, 0.4]


def test_the_summary_counts_broken_promises():
    summary = tabulate(compare(record(), record(limit="peak=0.4", peak=3000, match=False)))[0]
    assert dict(zip(summary.header, summary.rows[0], strict=True)) == {
        "solver": "dp",
        "limit": "peak",
        "results": "2 of 2",
        "wrong gradients": "1",
        "over the cap": "1",
        "worst peak error": "-30.0%",
        "mean gap": "5.0%",
        "median solve": "500 ms",
    }


def test_read_gives_a_frame_however_the_files_were_saved(tmp_path):
    text = record(model="modèle").encode().decode()
    (tmp_path / "bom.json").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    (tmp_path / "WIDE.JSON").write_text(text, encoding="utf-16")
    (tmp_path / "packed.json.gz").write_bytes(gzip.compress(text.encode()))
    (tmp_path / "bom.json.gz").write_bytes(gzip.compress(record(model="older").encode()))
    (tmp_path / "newer.json").write_text(json.dumps(json.loads(text) | {"format": 2}))
    (tmp_path / "typed.json").write_text(json.dumps(json.loads(text) | {"ops": "many"}))
    with pytest.warns(UserWarning) as warnings:
        frame = acsolve.trials.read(tmp_path)
    newer, typed = (str(warning.message) for warning in warnings)
    assert "newer.json" in newer and "upgrade" in newer and "typed.json" in typed
    assert frame[["model", "measured.peak_bytes"]].values.tolist() == [["modèle", 2000]] * 3


def test_a_folder_with_no_records(tmp_path):
    assert acsolve.trials.read(tmp_path)["status"].empty
    for folder, cause in ((tmp_path, "no trial record"), (tmp_path / "gone", "not a folder")):
        with pytest.raises(InputError, match=cause):
            write_report(folder)


def test_a_solver_that_declines_a_case_has_lost_it():
    declined = {"status": "unsupported", "predicted": Predicted()}
    comparison = compare(
        *(record(model, "anneal") for model in ("large", "small", "untried")),
        record("large", "checkmate", **declined),
        record("small", "checkmate"),
        record("small", "rotor", **declined),  # takes none, so it is no contender
    )
    summary = tabulate(comparison)[0]
    assert [row[:3:2] for row in summary.rows] == [["anneal", "3 of 3"], ["checkmate", "1 of 2"]]
    ((title, results),) = figures.contests(comparison.rows).items()
    assert [r.solved for r in results if r.series == "checkmate"] == [False, True]
    assert "2 of 3 cases" in title


def test_the_graphs_that_one_path_has_held_are_kept_apart():
    def workloads(*graphs):
        found = (record(config={"graph": path}, graph_digest=digest) for path, digest in graphs)
        return [row.workload for row in compare(*found).rows]

    assert workloads(("g", "aa"), ("g", "bb")) == ["toy content=aa", "toy content=bb"]
    assert workloads(("g", "aa"), ("h", "bb")) == ["toy graph=g", "toy graph=h"]
    assert workloads(("g", "aa"), ("g", "")) == ["toy", "toy"]  # an older record has no digest
