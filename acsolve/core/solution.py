"""What `solve` returns: a solver's answer, scored by `simulate`."""

from dataclasses import dataclass, field
from enum import StrEnum

from acsolve.core.budget import Kind, format_bytes
from acsolve.core.errors import BudgetError, InputError
from acsolve.core.link import Transfers
from acsolve.core.schedule import Schedule


class Status(StrEnum):
    """What a solver found, and what it proved."""

    OPTIMAL = "optimal"  # proved, within the scope
    FEASIBLE = "feasible"
    INFEASIBLE = "infeasible"  # proved, within the scope
    UNKNOWN = "unknown"  # no plan was found, and nothing proved
    UNSUPPORTED = "unsupported"


@dataclass(frozen=True)
class Solution:
    """The schedule and its figures are None unless it meets the limit."""

    status: Status
    solver: str
    kind: Kind
    limit_bytes: int | None  # None for peak="min"
    scope: str = ""  # the class of schedules that a proof covers
    schedule: Schedule | None = field(default=None, repr=False)
    peak_bytes: int | None = None
    saved_bytes: int | None = None
    extra_cost: float | None = None  # a fraction of the cost with no recomputation, as is the bound
    lower_bound: float = 0.0
    peak_op: str = ""  # where the peak occurs, in the plan or else in the nearest miss
    lowest_bytes: int | None = None  # with no plan: the lowest figure that was found
    reason: str = ""  # why there is no plan
    seconds: float = field(default=0.0, compare=False)
    transfers: Transfers = field(default=(), repr=False)  # what the schedule offloads

    def require(self) -> Schedule:
        """The schedule, or the error that says why there is none."""
        if self.schedule is not None:
            return self.schedule
        if self.status is Status.UNSUPPORTED:
            raise InputError(f"solver {self.solver!r} does not support this graph: {self.reason}")
        message = f"solver {self.solver!r} found no plan"
        if self.limit_bytes is not None:
            message += f" with a {self.kind} of {format_bytes(self.limit_bytes)} or less"
        if self.lowest_bytes is not None:
            sizes = format_bytes(self.lowest_bytes), f"{self.lowest_bytes} B"
            message += f": the lowest is {sizes[0]}" + f" ({sizes[1]})" * (sizes[0] != sizes[1])
            if self.kind == "peak":
                message += f", at {self.peak_op}"
        if self.reason:
            message += f"; {self.reason}"
        raise BudgetError(message, self.lowest_bytes, self.peak_op)
