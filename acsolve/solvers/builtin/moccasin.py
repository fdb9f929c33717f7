"""Moccasin (Bartan et al., 2023): retention intervals under a cumulative constraint, on CP-SAT.

It is optimal among the schedules in stages that run no op more than `executions` times. `effort`
scales CP-SAT's deterministic time, and the local search.

The paper has no local search, but on a dense graph of 250 ops CP-SAT alone often finds no plan in
half a minute. On the largest graphs the plan is mostly the local search's. Precedence is stated
with Booleans, not a reservoir constraint, and CP-SAT runs on one core, so that plans repeat.
"""

from dataclasses import dataclass
from typing import ClassVar

from acsolve.core.budget import Kind
from acsolve.core.errors import InputError
from acsolve.core.solution import Status
from acsolve.solvers import flow
from acsolve.solvers.allowance import Allowance
from acsolve.solvers.attempt import Attempt
from acsolve.solvers.builtin.chen import Chen
from acsolve.solvers.builtin.rotor import Rotor
from acsolve.solvers.protocol import Answer, Problem, Solver, check_choice
from acsolve.solvers.stages import STAGED, solve_in_stages
from acsolve.solvers.stages.intervals import IntervalModel
from acsolve.solvers.stages.local import local_search

_MOST_EXECUTIONS = 16


@dataclass(frozen=True)
class Moccasin:
    """A constraint program in two phases: lower the peak to the limit, then lower the cost.

    executions: how many times any one op may run, from 2 to 16.
    method: "seeded" starts CP-SAT from the plan of a local search, `chen` or `rotor`. "paper" is
        CP-SAT alone, from the graph's own order.
    """

    executions: int = 2
    method: str = "seeded"

    limits: ClassVar[tuple[Kind, ...]] = ("peak",)

    def __post_init__(self) -> None:
        check_choice("method", self.method, ("seeded", "paper"))
        if type(self.executions) is not int or not 2 <= self.executions <= _MOST_EXECUTIONS:
            raise InputError(
                f"executions={self.executions!r} is not a whole number from 2 to {_MOST_EXECUTIONS}"
            )

    def solve(self, problem: Problem) -> Answer:
        seeds: list[Solver] = [Chen(), Rotor()] if self.method == "seeded" else []
        return solve_in_stages(problem, self._search, seeds, self.executions)

    def _search(self, problem: Problem, best: Attempt, allowance: Allowance) -> Answer:
        graph, scope = problem.graph, f"{STAGED}, that run an op at most {self.executions} times"
        if reason := IntervalModel.overflow(graph, self.executions):
            return Answer(Status.UNSUPPORTED, reason=reason)
        target = max(problem.limit, flow.peak_floor(graph)[0])
        if self.method == "seeded":
            start = local_search(graph, self.executions, target, allowance.first_half())
            best = min(best, Attempt.of(problem, start))
        if best.excess:
            model = IntervalModel(graph, self.executions, target, best.peak)
            # With no limit to stop at, the first phase would leave the second no time.
            share = allowance if problem.limit else allowance.first_half()
            schedule, proved = model.minimise(model.peak, best.schedule, share)
            best = min(best, Attempt.of(problem, schedule))
            if best.excess and problem.limit:
                return Answer(Status.INFEASIBLE if proved else Status.UNKNOWN, best.schedule, scope)
        limit = problem.limit or best.peak
        model = IntervalModel(graph, self.executions, limit, limit)
        schedule, proved = model.minimise(model.cost, best.schedule, allowance)
        best = min(best, Attempt.of(problem, schedule))
        return best.answer(scope, best.extra_cost if proved else 0)
