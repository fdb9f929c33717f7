"""The shipped graphs, and what is claimed of them."""

import gzip
import subprocess
import sys
from itertools import pairwise

import pytest

import acsolve
from acsolve import corpus
from acsolve.corpus.case import cases_of


@pytest.mark.parametrize("name", corpus.names())
def test_each_best_plan_is_valid_fits_and_costs_what_is_said(name):
    graph, cases = corpus.graph(name), corpus.cases(name)
    assert graph.name == name and tuple(case.level for case in cases) == corpus.LEVELS
    for case, quick in zip(cases, cases_of(graph, cases[0].track), strict=True):
        assert case.limit == quick.limit and quick.bound <= case.bound <= case.best
        if case.schedule:
            run = acsolve.simulate(graph, case.schedule, case.transfers)
            assert run.peak_bytes <= case.limit and case.best == run.extra_cost
        assert not case.pytorch or acsolve.simulate(graph, case.pytorch).peak_bytes <= case.limit
    assert all(looser.limit > tighter.limit for looser, tighter in pairwise(cases))
    assert b"site-packages" not in gzip.decompress(corpus.graph_path(name).read_bytes())


def test_every_track_has_open_cases_and_it_is_small_and_needs_no_torch():
    cases = [case for name in corpus.names() for case in corpus.cases(name)]
    assert {case.track for case in cases if not case.closed} == set(corpus.TRACKS)
    assert sum(path.stat().st_size for path in corpus.FOLDER.rglob("*.gz")) < 10e6
    code = (
        "import sys, acsolve.corpus as c; c.graph(c.names()[0]); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_unknown_name_lists_the_graphs():
    with pytest.raises(acsolve.InputError, match=r"no graph 'llama'.*llama3_8b"):
        corpus.cases("llama")


@pytest.mark.parametrize(("name", "level"), [("resnet18", 0), ("distilbert", 1), ("vgg16", 3)])
def test_the_default_solver_loses_to_neither_checkmate_nor_the_best_known_plan(name, level):
    graph, case = corpus.graph(name), corpus.cases(name)[level]
    ours = acsolve.solve(graph, peak=case.limit)
    theirs = acsolve.solve(graph, peak=case.limit, solver="checkmate", effort=0.2)
    assert case.bound <= ours.extra_cost <= min(case.best, theirs.extra_cost) + 0.0001
    assert ours.lower_bound <= case.best
