"""Simulated annealing over schedules, with reordering and repeated recomputation.

The work grows as ops^0.8, and more `effort` pays mostly near the lowest peak. There, plans from
different seeds can differ by several percent of the step. With a `time_limit` it makes longer and
longer attempts, and keeps the best.

- `peak="min"` gives the lowest peak found, and then the least cost at that peak. It is not proved
  lowest, and its last few bytes can cost much recomputation.
- If no plan fits, it names the lowest peak found. Without a `time_limit`, that is met as a cap.
- The first call after an install compiles the search with numba, outside the `time_limit`. The code
  is cached beside the package, or in `NUMBA_CACHE_DIR`.
- A schedule has room for about 12 executions of each op, on average. Costs are compared to about
  one part in 16,000 of the mean op's, and sizes are exact up to 2^49 bytes in all.
"""

from dataclasses import dataclass
from typing import ClassVar

from acsolve.core.budget import Kind
from acsolve.core.errors import InputError
from acsolve.solvers.attempt import Attempt
from acsolve.solvers.offloading import with_offloading
from acsolve.solvers.protocol import ALL_SCHEDULES, Answer, Problem


@dataclass(frozen=True)
class Anneal:
    """Searches all schedules, and proves nothing unless its plan meets the lower bound."""

    seed: int = 0

    limits: ClassVar[tuple[Kind, ...]] = ("peak",)
    offloads: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if isinstance(self.seed, bool) or not isinstance(self.seed, int):
            raise InputError(f"seed={self.seed!r} is not a whole number")

    def solve(self, problem: Problem) -> Answer:
        if problem.graph.link:
            return with_offloading(problem, self._recomputing).answer(ALL_SCHEDULES)
        return self._recomputing(problem).answer(ALL_SCHEDULES)

    def _recomputing(self, problem: Problem) -> Attempt:
        plain = Attempt.plain(problem)
        if not plain.excess:
            return plain
        from acsolve.solvers.annealing.search import search  # loads numba

        return Attempt.of(problem, search(problem, self.seed))
