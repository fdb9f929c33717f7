"""Chen, Xu, Zhang and Guestrin (2016): hold the input of each segment, and run it once more.

The paper seeks the lowest peak, but a limit asks for the cheapest plan that fits. So "greedy" tries
a wider range of thresholds on a segment's bytes, whose number `effort` scales.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

from acsolve.core.budget import Kind
from acsolve.solvers.allowance import Allowance
from acsolve.solvers.attempt import Attempt
from acsolve.solvers.chains import Chain, solve_on_chain
from acsolve.solvers.protocol import Answer, Problem, check_choice

Starts = tuple[int, ...]  # the first layer of each segment

_THRESHOLDS = 16  # to try at effort 1, beside the paper's


@dataclass(frozen=True)
class Chen:
    """A heuristic. The last segment's backward follows at once, so that one is not run again."""

    method: str = "greedy"  # segments of equal bytes, or "sqrt": √n segments of equally many layers

    limits: ClassVar[tuple[Kind, ...]] = ("peak",)

    def __post_init__(self) -> None:
        check_choice("method", self.method, ("greedy", "sqrt"))

    def solve(self, problem: Problem) -> Answer:
        return solve_on_chain(problem, self._plan)

    def _plan(self, problem: Problem, chain: Chain, allowance: Allowance) -> Answer:
        count = len(chain.layers)
        if self.method == "sqrt":
            segments = round(math.sqrt(count))
            splits = [tuple(count * segment // segments for segment in range(segments))]
        else:
            splits = [_greedy(chain, limit) for limit in _thresholds(chain, problem.effort)]
        best = Attempt.plain(problem)
        for starts in dict.fromkeys(splits):
            plan = {stop - 1: start for start, stop in pairwise(starts)}
            best = min(best, Attempt.of(problem, chain.schedule(plan)))
            if allowance.expired:
                break
        return best.answer()


def _greedy(chain: Chain, threshold: float) -> Starts:
    """The paper's Algorithm 3: end a segment as soon as its tapes pass `threshold` bytes."""
    starts, held = [0], 0
    for following, layer in enumerate(chain.layers[:-1], start=1):
        held += chain.size(layer.tape)
        if held > threshold:
            starts.append(following)
            held = 0
    return tuple(starts)


def _thresholds(chain: Chain, effort: float) -> Iterator[float]:
    """The paper's search for the lowest peak, and a wider one for the cheapest plan under a cap."""
    tapes = [chain.size(layer.tape) for layer in chain.layers]
    links = sum(chain.size(chain.layers[start].link) for start in _greedy(chain, 0))
    balanced = math.sqrt(links * max(tapes))
    yield from (balanced, 0)
    yield from (balanced * 2 ** (step / 5 - 0.5) for step in range(6))
    steps = math.ceil(_THRESHOLDS * min(effort, 64))
    yield from (sum(tapes) * (step / steps) ** 2 for step in range(1, steps))
