"""A trial of the benchmark: one solver on one case.

The case has its bound, so none is worked out here, and the time is the solver's alone.
"""

import gc
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from acsolve import corpus
from acsolve.core.budget import format_bytes
from acsolve.core.errors import InputError, ScheduleError
from acsolve.core.link import Transfer
from acsolve.core.solution import Status
from acsolve.formats.trace.knapsack import PLANNER
from acsolve.solvers import registry
from acsolve.solvers.judge import replay
from acsolve.solvers.protocol import Answer, Problem
from acsolve.solvers.solve import ask
from acsolve.trials import machine, planning
from acsolve.trials.config import Trial
from acsolve.trials.progress import GraphPlan, Progress
from acsolve.trials.record import Outcome, Predicted

PARTITIONER = "pytorch"  # its plans are stored, since it needs PyTorch and the model


def plan_case(trial: Trial) -> Iterator[Progress]:
    if trial.graph:
        graph = planning.stored_graph(Path(trial.graph), None, None)
    else:
        graph = corpus.graph(trial.corpus)
    assert trial.limit is not None and trial.limit.size is not None
    problem = Problem(graph, "peak", trial.limit.size, trial.effort, trial.time_limit)
    versions = machine.versions() | {"corpus": str(corpus.VERSION)}
    state = Progress.first(trial).then("solving", versions=versions, **planning.sizes([graph]))
    if trial.solver_name == PARTITIONER:
        yield _scored(state, problem, _partitioned(trial, problem))
        return
    solver = registry.get(trial.make_solver())
    gc.collect()
    times: dict[str, float] = {}
    try:
        with planning.solver_clock(trial) as times:
            gc.freeze()  # or some solve would pay for a collection that walks all the libraries
            yield state  # starts the time-out, which must not count the compiling of kernels
            answer = ask(solver, problem)
        yield _scored(state, problem, answer).done(**times)
    except (InputError, ScheduleError) as error:
        yield state.done(status=Outcome.INVALID, reason=str(error), **times)


def _partitioned(trial: Trial, problem: Problem) -> Answer:
    """The corpus has PyTorch's best plan for each limit, and a trace has the one that it ran."""
    recorded = problem.graph.recorded
    if not trial.graph:
        (plan,) = (x.pytorch for x in corpus.cases(trial.corpus) if x.limit == problem.limit)
    elif recorded and recorded.planner == PLANNER:
        plan = recorded.schedule
    else:
        return Answer(Status.UNSUPPORTED, reason="the file holds no plan of PyTorch's")
    return Answer(Status.UNKNOWN, plan or None, reason="no stored plan fits")


def _scored(state: Progress, problem: Problem, answer: Answer) -> Progress:
    schedule, run = replay(problem, answer, state.record.solver)
    if run is not None and run.peak_bytes <= problem.limit:
        transfers = tuple(map(Transfer._make, answer.transfers))
        plan = GraphPlan(problem.graph, schedule, transfers=transfers)
        figures = run.peak_bytes, run.saved_bytes, run.extra_cost
        predicted = Predicted(*figures, limit_bytes=problem.limit, **planning.offloaded([plan]))
        return replace(state, plans=(plan,)).done(status=Status.FEASIBLE, predicted=predicted)
    if answer.status in (Status.FEASIBLE, Status.OPTIMAL):
        gave = f"a plan of {format_bytes(run.peak_bytes)}, over the limit" if run else "no schedule"
        reason = f"it said {answer.status}, and gave {gave}"
        return state.done(status=Outcome.INVALID, reason=reason)
    return state.done(status=answer.status, scope=answer.scope, reason=answer.reason)
