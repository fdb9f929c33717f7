"""Dynamic Tensor Rematerialization (Kirisame et al., 2021), with the heuristics of its paper.

The paper evicts while the model runs. Here the run is simulated, and its ops become the schedule.
The buffer with the lowest score goes. Its staleness is the time since its last use, and its evicted
neighbourhood is the evicted buffers that recomputing it would bring back, or that would need it.

- `full`: the cost of the buffer and that neighbourhood / (size · staleness).
- `union_find`: the same, with the neighbourhood approximated by undirected components.
- `local`: its own cost / (size · staleness).
- `neighbourhood`, `msps`: its cost with that neighbourhood's, or its evicted ancestors', / size.
- `lru`, `size`: 1 / staleness, and 1 / size.

Gradients and the results of pinned ops are never evicted. One that is larger than its last reader's
results is freed after that op, and those are held in its place: the paper's banishing.
"""

from dataclasses import dataclass
from typing import ClassVar

from acsolve.core.budget import Kind
from acsolve.core.errors import InputError
from acsolve.core.schedule import Schedule
from acsolve.solvers.allowance import Allowance
from acsolve.solvers.eviction import HEURISTICS, Runtime
from acsolve.solvers.passes import most_steps, solve_by_passes
from acsolve.solvers.protocol import Answer, Problem, check_choice


@dataclass(frozen=True)
class Dtr:
    """Evicts when memory is full, and recomputes on demand.

    heuristic: what to evict: full, union_find, local, neighbourhood, msps, lru, size or random.
    seed: for the random heuristic.
    """

    heuristic: str = "full"
    seed: int = 0

    limits: ClassVar[tuple[Kind, ...]] = ("peak",)

    def __post_init__(self) -> None:
        check_choice("heuristic", self.heuristic, HEURISTICS)
        if type(self.seed) is not int or self.seed < 0:
            raise InputError(f"seed={self.seed!r} is not a whole number of 0 or more")

    def solve(self, problem: Problem) -> Answer:
        allowance = Allowance.start(problem.effort, problem.time_limit)
        runtime = Runtime(problem.graph, self.heuristic, self.seed)

        def run(budget: int) -> Schedule | None:
            return runtime.run(budget, most_steps(problem), allowance)

        return solve_by_passes(problem, run, allowance)
