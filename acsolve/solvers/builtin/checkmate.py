"""Checkmate (Jain et al., 2020): which ops run again and which buffers are held, in each stage.

"milp" is optimal among schedules in stages, and "rounding" is a heuristic. `effort` scales the size
of the programs and the nodes of branch and bound. It differs from the paper in these ways:

- The whole program is very large, so it is solved in rounds, each of which also limits memory where
  the last solution was over. Each is a relaxation, so a solution that fits is optimal.
- Liveness is stated directly, in place of the FREE variables. The integer solutions are the same.
- HiGHS and CP-SAT replace Gurobi. Floating point gives wrong optima on exact bytes, so HiGHS gets
  rounded figures, and CP-SAT settles in integers what that leaves open.
- "rounding" tries five thresholds, and plans for up to 30% below the limit until a plan fits. A
  fixed margin wastes memory at loose limits, and misses tight ones.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

from acsolve.core.budget import Kind
from acsolve.core.solution import Status
from acsolve.solvers import flow
from acsolve.solvers.allowance import Allowance
from acsolve.solvers.attempt import Attempt
from acsolve.solvers.builtin.rotor import Rotor
from acsolve.solvers.protocol import Answer, Problem, check_choice
from acsolve.solvers.stages import STAGED, solve_in_stages
from acsolve.solvers.stages.rounds import Rounds

_METHODS = {"milp": Rounds.exactly, "rounding": Rounds.by_rounding}


@dataclass(frozen=True)
class Checkmate:
    """The MILP starts from `rotor`'s plan, so that it has one if its work runs out."""

    method: str = "milp"  # or "rounding", of its linear relaxation

    limits: ClassVar[tuple[Kind, ...]] = ("peak",)

    def __post_init__(self) -> None:
        check_choice("method", self.method, _METHODS)

    def solve(self, problem: Problem) -> Answer:
        return solve_in_stages(problem, self._search, [Rotor()] if self.method == "milp" else [])

    def _search(self, problem: Problem, start: Attempt, allowance: Allowance) -> Answer:
        floor = flow.peak_floor(problem.graph)[0]
        if problem.limit < floor:
            answer = Answer(Status.INFEASIBLE, start.schedule, STAGED)
        else:
            answer = _METHODS[self.method](Rounds(allowance), problem, start)
        if answer.status in (Status.OPTIMAL, Status.FEASIBLE):
            return answer
        nearest = self._lowest(problem, start, floor, Rounds(allowance))
        lowest = Attempt.of(problem, nearest.schedule)
        return replace(answer, schedule=lowest.schedule) if lowest.excess else lowest.answer(STAGED)

    def _lowest(self, problem: Problem, best: Attempt, floor: int, rounds: Rounds) -> Attempt:
        """The cheapest plan at the lowest peak that bisection finds, whatever the limit was."""
        while not rounds.spent:
            probe = replace(problem, limit=min((floor + best.peak) // 2, best.peak))
            answer = _METHODS[self.method](rounds, probe, Attempt.of(probe, best.schedule))
            found = Attempt.of(probe, answer.schedule or best.schedule)
            if floor >= best.peak:
                return found
            best = min(best, found, key=lambda attempt: attempt.peak)
            floor = probe.limit + 1 if found.excess else floor
        return best
