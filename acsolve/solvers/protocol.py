"""What a solver is given and what it gives back."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, Protocol, runtime_checkable

from acsolve.core.budget import Kind
from acsolve.core.errors import InputError
from acsolve.core.graph import Graph
from acsolve.core.link import Transfers
from acsolve.core.schedule import Schedule
from acsolve.core.simulate import Simulation
from acsolve.core.solution import Status

# The two scopes whose bounds are reported as they are. A solver may name any narrower one.
ALL_SCHEDULES = "all schedules"
SAVED_SETS = "every choice of saved tensors"


@dataclass(frozen=True)
class Problem:
    """Find the cheapest schedule of `graph` whose saved bytes or peak is at most `limit`.

    A peak of 0 stands for peak="min": answer with the lowest schedule found.
    """

    graph: Graph
    kind: Kind  # one of the solver's `limits`
    limit: int  # in bytes
    effort: float = 1.0  # scales a deterministic amount of work
    time_limit: float | None = None  # wall-clock seconds, all of which a solver may use
    quick: bool = False  # a training job is waiting, so skip what gains only a little

    def used(self, run: Simulation) -> int:
        """The bytes of a simulated schedule that count against the limit."""
        return run.peak_bytes if self.kind == "peak" else run.saved_bytes


@dataclass(frozen=True)
class Answer:
    """With no plan that fits, `schedule` may hold the nearest miss, which errors then name."""

    status: Status  # `optimal` or `infeasible` only with a proof
    schedule: Schedule | None = None
    scope: str = ""  # the class of schedules that `optimal` or `infeasible` is proved for
    bound: int = 0  # no schedule in the scope that fits has less extra cost, in the graph's units
    reason: str = ""  # why there is no plan
    transfers: Transfers = ()  # beside the schedule, if the graph has a link


@runtime_checkable
class Solver(Protocol):
    """A frozen dataclass whose fields are its options.

    One that can plan a `partial` graph says so with the class attribute `takes_partial = True`.
    One that keeps the rule of `Op.updates` says `takes_updates = True`; any other is given a graph
    whose pins and ordering edges keep it. One that can use a graph's link says `offloads = True`;
    any other is given the graph without it.
    """

    limits: ClassVar[tuple[Kind, ...]]  # the kinds of limit that it meets by itself

    def solve(self, problem: Problem) -> Answer: ...


def check_choice(option: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"unknown {option} {value!r}: choose from {', '.join(choices)}")
