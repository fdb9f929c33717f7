"""The cheapest choice of saved tensors, exactly, as an integer program over the joint graph.

At effort 1, each search gets 30 of CP-SAT's deterministic seconds, or 50,000 of CBC's nodes. Both
back ends are exact in bytes, and CP-SAT is the faster on large graphs.
"""

from dataclasses import dataclass
from typing import ClassVar

from acsolve.core.budget import Kind
from acsolve.core.solution import Status
from acsolve.solvers import flow
from acsolve.solvers.allowance import Allowance
from acsolve.solvers.backends import BACKENDS
from acsolve.solvers.flow.cut_program import cheapest, smallest
from acsolve.solvers.protocol import SAVED_SETS, Answer, Problem, check_choice


@dataclass(frozen=True)
class Milp:
    """Improves on `mincut`'s plan: first the least cost, and then the fewest bytes at that cost."""

    backend: str = "ortools"  # CP-SAT, or "pulp" for CBC

    limits: ClassVar[tuple[Kind, ...]] = ("budget",)

    def __post_init__(self) -> None:
        check_choice("backend", self.backend, BACKENDS)

    def solve(self, problem: Problem) -> Answer:
        allowance = Allowance.start(problem.effort, problem.time_limit)
        cuts, limit = flow.frontier(problem.graph), problem.limit
        best, bound = cuts.within(limit), cuts.bound(limit)
        if best.saved_bytes > limit:
            return Answer(Status.INFEASIBLE, cuts.schedule(best), SAVED_SETS)
        # The frontier is the program's linear relaxation, and often a proof by itself.
        status = Status.OPTIMAL
        if best.extra_cost > bound:
            best, status = cheapest(cuts.network, best, limit, self.backend, allowance)
        if best != cuts.fewest and cuts.bound(best.saved_bytes - 1) <= best.extra_cost:
            best = smallest(cuts.network, best, self.backend, allowance)
        return Answer(status, cuts.schedule(best), SAVED_SETS, bound)
