"""Rotor (Beaumont et al.): the best memory-persistent plan for a chain of uneven layers.

A layer's tape is what its backward reads from forward. The plan is optimal by a count of memory
that can be a little high, since side inputs count for as long as any plan might read them.

The paper's table has 500 rounded amounts of memory, and this one has lists of exact peaks and
costs. `effort`, up to 4, scales their length and the number of layers, which is 160 at effort 1.
Further layers are joined to their neighbours. If a list was shortened, the status is `feasible`.
"""

from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import ClassVar

from acsolve.core.budget import Kind
from acsolve.core.schedule import Schedule
from acsolve.core.solution import Status
from acsolve.solvers.allowance import Allowance
from acsolve.solvers.attempt import Attempt, bisect
from acsolve.solvers.chains import Chain, solve_on_chain
from acsolve.solvers.chains.footprint import footprints
from acsolve.solvers.chains.persistent import Plan, Table
from acsolve.solvers.protocol import Answer, Problem

# The work grows with the cube of the layers, and with the points on a front. Both are set here
# for an effort of 1. Layers beyond that number are joined to their neighbours.
_LAYERS, _POINTS = 160, 256
_MOST_POINTS, _MOST_EFFORT = 4096, 4
_EFFORTS = (1e-4, 0.004, 0.06, 0.25, 1, _MOST_EFFORT)  # tried in turn under a time limit


@dataclass(frozen=True)
class Rotor:
    """Each layer holds its tape, its input or nothing. What it holds stays until its backward."""

    limits: ClassVar[tuple[Kind, ...]] = ("peak",)

    def solve(self, problem: Problem) -> Answer:
        if problem.time_limit is None:
            return _solve(problem, problem.effort)
        allowance = Allowance.start(time_limit=problem.time_limit)
        # The coarsest table is always finished, so that there is a plan.
        answers = [_solve(problem, _EFFORTS[0])]
        with suppress(TimeoutError):
            for effort in _EFFORTS[1:]:
                if seconds := allowance.seconds:
                    answers.append(_solve(replace(problem, time_limit=seconds), effort, allowance))
        plans = [answer for answer in reversed(answers) if answer.schedule]
        return min(
            plans,
            key=lambda plan: Attempt.of(problem, plan.schedule or ())[:2],
            default=answers[-1],
        )


def _solve(problem: Problem, effort: float, for_table: Allowance | None = None) -> Answer:
    layers, cells = size_at(effort)
    return solve_on_chain(problem, partial(_plan, cells=cells, for_table=for_table), layers)


def _plan(
    problem: Problem, chain: Chain, allowance: Allowance, cells: float, for_table: Allowance | None
) -> Answer:
    if reason := overflow(chain):
        return Answer(Status.UNSUPPORTED, reason=reason)
    table = table_of(chain, points_for(chain, cells), for_table)
    best = best_plan(problem, table, lambda plan: chain.schedule(plan.restarts), allowance)
    scope = f"memory-persistent plans of {len(chain.layers)} layers, with their side inputs held"
    if not table.exact or allowance.expired:
        return best.answer(scope)
    if best.excess:
        return Answer(Status.INFEASIBLE, best.schedule, scope)
    fitting = (cost for peak, cost in table.plans if peak <= problem.limit)
    return best.answer(scope, bound=min(fitting, default=0))


def size_at(effort: float) -> tuple[int, float]:
    """The most layers that a table may have, and the points on all of its fronts together."""
    scale = min(effort, _MOST_EFFORT) ** 0.25
    layers = max(2, round(_LAYERS * scale))
    return layers, _POINTS * scale * layers**2


def points_for(chain: Chain, cells: float) -> int:
    return max(2, min(round(cells / len(chain.layers) ** 2), _MOST_POINTS))


def overflow(chain: Chain) -> str:
    """Why a table's integers cannot hold the chain, if they cannot."""
    cost, size = chain.graph.base_cost, chain.size(range(len(chain.graph.buffers)))
    too_large = max(cost * len(chain.layers), 2 * size) >= 2**62
    return "its costs or sizes add up to more than 62 bits" * too_large


def best_plan(
    problem: Problem, table: Table, schedule_of: Callable[[Plan], Schedule], allowance: Allowance
) -> Attempt:
    """The table's cheapest plan that `simulate` finds to fit, or else its lowest."""
    plans = table.plans

    def schedule(index: int) -> Schedule:
        return schedule_of(table.plan(plans[index][0]))

    # The table's peaks can be a little high, so plans beyond the last sure one are tried too.
    sure = bisect_right(plans, problem.limit, key=lambda plan: plan[0])
    tried = bisect(problem, schedule, range(sure, len(plans)), allowance).values()
    return min(Attempt.of(problem, schedule(max(sure - 1, 0))), Attempt.plain(problem), *tried)


@lru_cache(maxsize=2)
def table_of(chain: Chain, points: int, allowance: Allowance | None) -> Table:
    return Table(footprints(chain), points, allowance)
