"""A case of the benchmark, and the rule that gives any graph its cases."""

import math
from dataclasses import dataclass, field

from acsolve.core.graph import Graph
from acsolve.core.link import Transfers
from acsolve.core.schedule import Schedule, plain_schedule
from acsolve.core.simulate import simulate
from acsolve.solvers import flow

TRACKS = ("recompute", "fixed_order", "offload", "lora", "sharded")
# Where each limit lies, on a logarithmic scale from a proved floor to the peak with no plan.
PLACES = {"loose": 0.8, "medium": 0.6, "tight": 0.4, "tightest": 0.2}
LEVELS = tuple(PLACES)


@dataclass(frozen=True)
class Case:
    """One graph under one limit. Costs are extra costs, as fractions of the step."""

    graph: str
    level: str  # one of `LEVELS`
    limit: int  # on the peak, in bytes
    schedule: Schedule = field(default=(), repr=False)  # the best plan known
    best: float = math.inf  # the cost of that plan
    bound: float = 0.0  # no plan within the limit costs less
    track: str = TRACKS[0]
    transfers: Transfers = field(default=(), repr=False)  # of the best plan
    closed: bool = False  # the strong solvers all come near its bound, so it tells them little
    pytorch: Schedule = field(default=(), repr=False)  # the best plan of PyTorch's partitioner


def cases_of(graph: Graph, track: str) -> tuple[Case, ...]:
    """A case for each distinct limit, with a quick bound and no plan. No solver has a say."""
    low = max(1, flow.peak_floor(graph)[0])
    high = max(1, simulate(graph, plain_schedule(graph)).peak_bytes)
    levels: dict[int, str] = {}
    for level, place in PLACES.items():
        levels.setdefault(max(low, int(low * (high / low) ** place)), level)

    def bound(limit: int) -> float:
        return flow.lower_bound(graph, "peak", limit) / (graph.base_cost or 1)

    return tuple(
        Case(graph.name, level, limit, bound=bound(limit), track=track)
        for limit, level in levels.items()
    )
