"""The default: `milp` for a budget, and for a peak the best of `anneal` and others, polished.

For a peak, `mincut` and then the knapsacks also run if a choice of saved tensors comes close to the
annealed plan, and the chain solvers if the graph is a chain of thin layers. Those are estimates: a
solver that is left out could have won. Under a `time_limit` it first gets a plan from `chen`,
`revolve` or `mincut`, in case `anneal` finds none in time. A partial graph goes to `dp`.

It then anneals under three more seeds, and polishes the best plan with `checkmate`'s program, for
graphs of up to 4,000 ops. That takes seconds and gains little, so a training job does it only with
an `effort` above 1 or a `time_limit`.
"""

from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import ClassVar

from acsolve.core.budget import Kind
from acsolve.core.graph import Graph
from acsolve.solvers import flow, registry
from acsolve.solvers.allowance import Allowance
from acsolve.solvers.attempt import Attempt
from acsolve.solvers.chains import chain_of
from acsolve.solvers.offloading import with_offloading
from acsolve.solvers.polish import polished
from acsolve.solvers.protocol import ALL_SCHEDULES, Answer, Problem
from acsolve.solvers.solve import ask

_MILP_EFFORT = 0.1  # it starts from mincut's plan, and the rest would go on a longer proof
_QUICK_SOLVERS = ("chen", "revolve", "mincut")  # for a plan in hand, should time run out
_QUICK_SHARE, _ANNEAL_SHARE = 0.15, 0.9  # of the time that is left
_LEAST_SECONDS = 1e-3  # a time limit must be positive
_THIN_LAYER, _LONGEST_CHAIN = 16, 2000  # in ops, forward and backward
_BUDGETS = 256  # the steps in which the saved bytes of a cheaper plan are looked for
_NEAR = 1.02  # times the peak, up to which a choice of saved tensors is near to fitting
_MORE_SEEDS, _WORTH_A_SEED = (1, 2, 3), 0.001  # the latter of the step's cost, above the bound


@dataclass(frozen=True)
class Auto:
    limits: ClassVar[tuple[Kind, ...]] = ("budget", "peak")
    takes_partial: ClassVar[bool] = True
    offloads: ClassVar[bool] = True

    def solve(self, problem: Problem) -> Answer:
        if problem.graph.partial:
            return ask(registry.get("dp"), problem)
        if problem.kind == "budget":
            return ask(registry.get("milp"), replace(problem, effort=problem.effort * _MILP_EFFORT))
        allowance = Allowance.start(problem.effort, problem.time_limit)
        best = with_offloading(problem, _for_peak) if problem.graph.link else _for_peak(problem)
        if best.extra_cost and not (problem.quick or best.excess or allowance.expired):
            best = _improved(problem, best, allowance)
        return best.answer(ALL_SCHEDULES)


def _improved(problem: Problem, best: Attempt, allowance: Allowance) -> Attempt:
    """Anneal under more seeds, which a time limit has done already, and polish the best plan."""
    bound = flow.lower_bound(problem.graph, "peak", problem.limit)
    for seed in () if problem.time_limit else _MORE_SEEDS:
        if best.extra_cost - bound > _WORTH_A_SEED * problem.graph.base_cost:
            found = registry.get("anneal", seed=seed).solve(problem)
            best = min(best, Attempt.of(problem, found.schedule or (), found.transfers))
    return polished(problem, best, bound, allowance)


def _for_peak(problem: Problem) -> Attempt:
    """Only the solvers that stand a chance are asked: all of them take several times as long."""
    allowance = Allowance.start(problem.effort, problem.time_limit)

    def attempt(name: str, share: float = 1.0) -> Attempt:
        seconds = allowance.seconds
        limit = None if seconds is None else share * seconds + _LEAST_SECONDS
        schedule = ask(registry.get(name), replace(problem, time_limit=limit)).schedule
        return Attempt.of(problem, schedule) if schedule else Attempt.plain(problem)

    plans, others = [], []
    for name in _QUICK_SOLVERS if problem.time_limit else ():
        plans.append(attempt(name, _QUICK_SHARE))
        if not plans[-1].excess or allowance.expired:
            break
    plans.insert(0, annealed := attempt("anneal", _ANNEAL_SHARE))
    if _rank(annealed) == (0, 0) or allowance.expired:
        return min(plans, key=_rank)
    if _saved_sets_come_close(problem, annealed):
        plans.append(attempt("mincut"))
        if _rank(plans[-1]) <= _rank(annealed):
            others += ["greedy", "dp"]
    if _is_thin_chain(problem.graph):
        others += ["chen", "revolve", "rotor"]
    plans += [attempt(name) for name in others if not allowance.expired]
    return min(plans, key=_rank)


def _rank(plan: Attempt) -> tuple[int, int]:
    return plan.excess, plan.extra_cost


def _is_thin_chain(graph: Graph) -> bool:
    """The chain solvers treat a layer as a whole, so they do best if there is little inside one."""
    if len(graph.ops) > _LONGEST_CHAIN:
        return False
    chain = chain_of(graph)
    return not chain.flaw and len(graph.ops) <= _THIN_LAYER * len(chain.layers)


def _saved_sets_come_close(problem: Problem, annealed: Attempt) -> bool:
    """Whether a plan that saves the fewest bytes that a cheaper one could is near to fitting."""
    if problem.graph.boundary is None:
        return False
    cuts, peak = flow.frontier(problem.graph), problem.limit + annealed.excess
    step = peak // _BUDGETS + 1
    budgets = range(peak + step, 0, -step)
    too_dear = bisect_left(budgets, annealed.extra_cost, key=cuts.bound)
    if not too_dear:
        return False
    budget = budgets[too_dear] if too_dear < len(budgets) else 0
    return Attempt.of(problem, cuts.schedule(cuts.within(budget))).peak <= _NEAR * peak
