"""Trials on stored graphs: the plan that a trace recorded, and plans that offload."""

from dataclasses import replace

import pytest

import acsolve
from acsolve.core.graph import Recorded
from acsolve.report.explain import command
from acsolve.report.sweep import tables
from acsolve.report.sweep.comparison import Comparison
from acsolve.solvers.conformance.graphs import chain_graph
from acsolve.trials import planning, record, runner
from acsolve.trials.config import parse

CHAIN = chain_graph(1, layers=12)


def planned(graph, folder, solver, **keys):
    graph.save(path := folder / "graph.json")
    planning.stored_graph.cache_clear()
    *_, last = planning.plan_file(parse({"graph": str(path), "solver": {"name": solver}} | keys)[0])
    return last


def test_the_recorded_plan_is_scored_as_it_is(tmp_path):
    schedule = acsolve.schedule_from_saved(CHAIN, ())
    traced = replace(CHAIN, recorded=Recorded("PyTorch", schedule, budget=0.1))
    found, seen = planned(traced, tmp_path, "recorded").record, acsolve.simulate(CHAIN, schedule)
    assert found.succeeded and found.predicted.budget == 0.1
    assert found.predicted.peak_bytes == seen.peak_bytes
    assert found.predicted.extra_cost == seen.extra_cost > 0
    assert planned(CHAIN, tmp_path, "recorded").record.status == "unsupported"


def test_the_keys_give_a_graph_its_link_or_change_it(tmp_path):
    keys = {"peak": 0.7, "offload": "1MB"}
    (plan,) = planned(CHAIN, tmp_path, "mincut", **keys, offload_bandwidth="8GB").plans
    assert plan.graph.link == acsolve.Link(10**6, 8.0)
    (plan,) = planned(
        replace(CHAIN, link=acsolve.Link(5, 2.0, 3)), tmp_path, "mincut", **keys
    ).plans
    assert plan.graph.link == acsolve.Link(10**6, 2.0, 3)
    with pytest.raises(acsolve.InputError, match="needs offload_bandwidth"):
        planned(CHAIN, tmp_path, "mincut", **keys)


def test_the_record_the_table_and_the_page_carry_the_transfers(tmp_path, monkeypatch):
    linked = replace(CHAIN, link=acsolve.Link(10**6, 1000.0))
    state = planned(linked, tmp_path, "anneal", peak=0.6, effort=0.05)
    monkeypatch.setattr(runner._worker, "run", lambda *_: state)
    keys = {"graph": str(tmp_path / "graph.json"), "solver": {"name": "anneal"}}
    path = runner.run(*parse(keys | {"out": str(tmp_path / "out")}), "", print).path

    (plan,), predicted = (stored := record.load(path)).plans, stored.predicted
    assert predicted.offloaded_bytes == sum(CHAIN.buffers[t.buffer].size for t in plan.transfers)
    assert acsolve.simulate(CHAIN, plan.schedule).peak_bytes > predicted.peak_bytes
    (entry,) = command._trial(stored, path, [])
    assert (
        acsolve.analysis.score_recorded(entry.read("roofline")).peak_bytes == predicted.peak_bytes
    )
    split = record.Predicted(offloaded_bytes=2000, micro_batches=4, tiles=1, chunks=2)
    rows = Comparison.of(
        {"": record.Record(model="", solver="", status="feasible", predicted=split)}
    )
    cells = [dict(zip(t.header, t.rows[0], strict=True)) for t in tables.tabulate(rows)][-1]
    assert (cells["offloaded"], cells["split"]) == ("2.0 kB", "4 micro-batches, 2 loss chunks")
