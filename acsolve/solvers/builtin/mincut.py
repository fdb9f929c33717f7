"""Minimum cuts of the joint graph, with a search on the price of a byte that meets the budget.

Given a price for a byte, one maximum flow finds the choice of saved tensors with the lowest sum of
recomputed cost and priced bytes. That is a corner of the convex frontier. The line between the two
corners around the budget is the lower bound. The plan starts from the corner that fits, and spends
the rest of the budget on tensors that the other one saves.
"""

from dataclasses import dataclass
from typing import ClassVar

from acsolve.core.budget import Kind
from acsolve.core.solution import Status
from acsolve.solvers.flow import Frontier, Network, frontier
from acsolve.solvers.flow.maxflow import ENGINES
from acsolve.solvers.protocol import SAVED_SETS, Answer, Problem, check_choice


@dataclass(frozen=True)
class Mincut:
    """Optimal where the budget falls on the convex frontier, and close to it elsewhere."""

    backend: str = "ortools"  # the maximum-flow engine, or "networkx"

    limits: ClassVar[tuple[Kind, ...]] = ("budget",)

    def __post_init__(self) -> None:
        check_choice("backend", self.backend, ENGINES)

    def solve(self, problem: Problem) -> Answer:
        if self.backend == "ortools":
            cuts = frontier(problem.graph)
        else:
            cuts = Frontier(Network(problem.graph, engine=self.backend))
        cut, bound = cuts.within(problem.limit), cuts.bound(problem.limit)
        if cut.saved_bytes > problem.limit:
            return Answer(Status.INFEASIBLE, cuts.schedule(cut), SAVED_SETS)
        status = Status.OPTIMAL if cut.extra_cost == bound else Status.FEASIBLE
        return Answer(status, cuts.schedule(cut), SAVED_SETS, bound)
