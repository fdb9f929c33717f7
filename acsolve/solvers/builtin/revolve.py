"""Revolve (Griewank and Walther, 2000): binomial checkpointing, which takes all layers as equal.

Among plans that hold so many inputs it is optimal if the layers cost the same, and otherwise it
says `feasible`. It tries no schedule of more than a million ops.
"""

from dataclasses import dataclass
from itertools import count, pairwise
from math import comb
from typing import ClassVar

from acsolve.core.budget import Kind
from acsolve.core.errors import InputError
from acsolve.core.solution import Status
from acsolve.solvers.allowance import Allowance
from acsolve.solvers.attempt import Attempt, bisect
from acsolve.solvers.chains import Chain, Restarts, solve_on_chain
from acsolve.solvers.protocol import Answer, Problem

_LONGEST = 1_000_000  # ops in a schedule; with one checkpoint, its length is quadratic


@dataclass(frozen=True)
class Revolve:
    """Holds only layers' inputs, and runs each layer once more just before its backward."""

    checkpoints: int | None = None  # the chain's input is one; by default, as many as fit

    limits: ClassVar[tuple[Kind, ...]] = ("peak",)

    def __post_init__(self) -> None:
        given = self.checkpoints
        if given is not None and (type(given) is not int or given < 1):
            raise InputError(f"checkpoints={given!r} is not a whole number of at least 1")

    def solve(self, problem: Problem) -> Answer:
        return solve_on_chain(problem, self._plan)

    def _plan(self, problem: Problem, chain: Chain, allowance: Allowance) -> Answer:
        steps = len(chain.layers)
        ops = chain.layers[-1].forward.stop / steps
        fewest = next(s for s in count(1) if s >= steps or advances(steps, s) * ops <= _LONGEST)
        choices = range(fewest, steps + 1)
        if self.checkpoints:
            if self.checkpoints < fewest:
                reason = f"fewer than {fewest} checkpoints would run over {_LONGEST:,} ops"
                return Answer(Status.UNSUPPORTED, reason=reason)
            choices = range(self.checkpoints, self.checkpoints + 1)
        tried = bisect(problem, lambda s: chain.schedule(binomial(steps, s)), choices, allowance)
        slots = min(tried, key=tried.__getitem__)
        best = min(tried[slots], Attempt.plain(problem))
        if not _even(chain):
            return best.answer()
        scope = f"plans of {steps} equal layers that hold at most {slots} of their inputs"
        return best.answer(scope, bound=best.extra_cost)


def advances(steps: int, slots: int) -> int:
    """The fewest forward steps that reverse `steps` steps with `slots` checkpoints."""
    repeats = _repeats(steps, slots)
    return repeats * steps - comb(slots + repeats, slots + 1)


def binomial(steps: int, slots: int) -> Restarts:
    """A plan that takes that many."""
    restarts, pending = {}, [(0, steps, slots)]
    while pending:
        start, stop, free = pending.pop()
        restarts[stop - 1] = start
        while stop - start > 1:
            ahead = _stride(stop - start, free)
            pending.append((start, start + ahead, free))
            start, free = start + ahead, free - 1
    return restarts


def _repeats(steps: int, slots: int) -> int:
    """How often the most repeated step is advanced."""
    return next(repeats for repeats in count() if comb(slots + repeats, slots) >= steps)


def _stride(steps: int, slots: int) -> int:
    """How far to advance before the next checkpoint.

    It is optimal if the steps passed can be reversed with one repeat fewer, the rest with one slot
    fewer, and neither part could spare a further repeat. Of those strides this is the longest.
    """
    repeats = _repeats(steps, slots)
    passed, rest = comb(slots + repeats - 1, slots), comb(slots + repeats - 2, slots - 1)
    return min(passed, steps - rest)


def _even(chain: Chain) -> bool:
    """Whether counting steps is counting cost: they cost the same, and none can be left out."""
    costs = set()
    for layer, following in pairwise(chain.layers):
        advance, finish = set(following.link), set(layer.tape)
        costs.add(chain.cost(chain.replay(layer.forward, advance)))
        chain.replay(layer.forward, finish)
        if not advance == finish == layer.link:
            return False
    return len(costs) == 1
