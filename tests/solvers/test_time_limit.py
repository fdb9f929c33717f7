"""Time limits, on a clock that the tests drive."""

import time
from itertools import count

import pytest

from acsolve import Link, simulate, solve
from acsolve.solvers import attempt, registry
from acsolve.solvers.chains import persistent
from acsolve.solvers.conformance.graphs import chain_graph
from experiments.papers.instances import layer_chain

# The plan that a solver starts from, and a first try by each solver that it asks.
MOST_TRIES = 10


@pytest.fixture
def no_time(monkeypatch):
    """Each look at the clock finds that a minute has passed."""
    monkeypatch.setattr(time, "monotonic", count(step=60).__next__)


def spy(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
    return calls


@pytest.mark.parametrize("solver", registry.names())
def test_a_solver_whose_time_is_up_stops_after_its_first_plan(solver, no_time, monkeypatch):
    tries, graph = spy(monkeypatch, attempt, "simulate"), chain_graph(0, layers=150)
    link = Link(capacity=10**6, bandwidth=1) if solver == "offloader" else None
    found = solve(graph, peak=0.3, solver=solver, effort=1e9, time_limit=1, link=link)
    assert found.status in ("feasible", "unknown")
    assert len(tries) <= (MOST_TRIES if solver in ("auto", "checkmate", "moccasin") else 5)


def test_rotor_leaves_a_table_unfinished_at_the_deadline(monkeypatch):
    cells = spy(monkeypatch, persistent, "_best")
    monkeypatch.setattr(time, "monotonic", lambda: len(cells))  # a cell takes a second
    assert solve(chain_graph(0, layers=150), peak=0.5, solver="rotor", time_limit=500).require()
    assert len(cells) == 500


def test_auto_has_a_plan_for_a_long_chain_when_the_annealer_runs_out_of_time(no_time):
    graph = layer_chain(2500)
    assert solve(graph, peak=0.3, solver="anneal", time_limit=2).status == "unknown"
    found = solve(graph, peak=0.3, time_limit=2)
    assert simulate(graph, found.require()).peak_bytes <= found.limit_bytes
