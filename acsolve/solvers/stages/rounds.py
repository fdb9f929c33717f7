"""Solve Checkmate's program in rounds, each adding the checks that the last solution failed."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from math import gcd

from acsolve.core.schedule import Schedule, plain_schedule
from acsolve.core.simulate import simulate
from acsolve.core.solution import Status
from acsolve.solvers.allowance import Allowance
from acsolve.solvers.attempt import Attempt
from acsolve.solvers.backends import cpsat
from acsolve.solvers.protocol import Answer, Problem
from acsolve.solvers.stages import relaxed
from acsolve.solvers.stages.program import Check, StageProgram
from acsolve.solvers.stages.start import STAGED, stage_of_each_step

# At effort 1: the variables of all programs together, and the share of CP-SAT's usual work.
_VARIABLES, _EXACT_EFFORT = 50_000, 0.01
_OVERHEAD = 200  # what a round takes however small it is, in variables
_UNFINISHED = 3  # times its variables that a round takes on top, if it ends with no proof
_NEW_CHECKS, _NEW_VARIABLES = 8, 4000  # in one round, where a check takes about one for each op
_MARGINS = (0, 2, 5, 10, 15, 20, 30)  # percent of the limit that rounding may leave unplanned
_THRESHOLDS = (0.5, 0.1, 0.3, 0.7, 0.9)


@dataclass
class Rounds:
    """The checks and the work so far, which calls for different limits share."""

    allowance: Allowance
    checks: set[Check] = field(default_factory=set)
    variables: int = 0
    most_cost: int | None = None  # dearer schedules count as infeasible

    def exactly(self, problem: Problem, best: Attempt) -> Answer:
        """HiGHS is the faster. CP-SAT, in integers, settles what rounded numbers leave open."""
        bound, rounded = 0, True
        for stages in self._programs(problem):
            if rounded:
                found = relaxed.minimise(stages.program, stages.cost, self.allowance, integral=True)
            else:
                found = self._better(stages, best)
            if found.status is Status.INFEASIBLE:
                if best.excess:
                    return Answer(Status.INFEASIBLE, best.schedule, STAGED)
                return best.answer(STAGED, best.extra_cost)
            if found.values is None:
                break
            if found.status is not Status.OPTIMAL:
                self.variables += _UNFINISHED * len(stages.program.domains)
            bound, latest = max(bound, int(found.bound)), stages.schedule(found.values)
            best = min(best, Attempt.of(problem, latest))
            if not best.excess and best.extra_cost <= bound:
                break
            if not self._check(problem, latest):
                if found.status is not Status.OPTIMAL:
                    break
                rounded = False
        return best.answer(STAGED, bound)

    def by_rounding(self, problem: Problem, best: Attempt) -> Answer:
        """The paper's two-phase rounding of the LP, with a margin that grows until a plan fits."""
        for margin in _MARGINS:
            tighter = replace(problem, limit=problem.limit * (100 - margin) // 100)
            for stages in self._programs(tighter):
                found = relaxed.minimise(
                    stages.program, stages.cost, self.allowance, integral=False
                )
                if found.values is None:
                    return best.answer(STAGED)
                schedules = [stages.schedule(found.values, level) for level in _THRESHOLDS]
                best = min(best, *(Attempt.of(problem, schedule) for schedule in schedules))
                if not best.excess:
                    return best.answer(STAGED)
                if not self._check(problem, schedules[0]):
                    break
        return best.answer(STAGED)

    @property
    def spent(self) -> bool:
        if self.allowance.deadline is None:
            return self.variables >= _VARIABLES * self.allowance.effort
        return self.allowance.expired

    def _programs(self, problem: Problem) -> Iterator[StageProgram]:
        if not self.checks:
            self._check(problem, plain_schedule(problem.graph))
        while not self.spent:
            stages = StageProgram(problem.graph, problem.limit, self.checks)
            if self.most_cost is not None:
                stages.program.at_most(stages.cost, self.most_cost)
            self.variables += len(stages.program.domains) + _OVERHEAD
            yield stages

    def _check(self, problem: Problem, schedule: Schedule) -> bool:
        """Add the highest local maxima of memory above the limit, and say whether any is new."""
        memory = simulate(problem.graph, schedule).memory
        failed = [
            (memory[step], check)
            for step, check in enumerate(zip(stage_of_each_step(schedule), schedule, strict=True))
            if problem.limit < memory[step] == max(memory[max(step - 1, 0) : step + 2])
            and check not in self.checks
        ]
        most = min(_NEW_CHECKS, _NEW_VARIABLES // len(problem.graph.ops))
        self.checks.update(check for _, check in sorted(failed)[-most:])
        return bool(failed)

    def _better(self, stages: StageProgram, best: Attempt) -> relaxed.Relaxed:
        """A solution that is cheaper than `best`. That there is none is the proof."""
        unit = gcd(*stages.cost.values()) or 1
        cost = {variable: each // unit for variable, each in stages.cost.items()}
        if not best.excess:
            stages.program.at_most(stages.cost, best.extra_cost - 1)
        allowance = replace(self.allowance, effort=self.allowance.effort * _EXACT_EFFORT)
        found = cpsat.minimise(stages.program.in_digits(cpsat.BASE), cost, (), allowance)
        return relaxed.Relaxed(found.status, found.values or None, 0)
