"""What the user asked for, checked once."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from acsolve.core.budget import Amount, Limit, parse_size
from acsolve.core.errors import InputError
from acsolve.solvers import registry
from acsolve.solvers.allowance import check_work
from acsolve.solvers.protocol import Solver, check_choice

BACKENDS = ("auto", "eager", "aot_eager", "inductor")
GRADIENTS = ("kept", "consumed")
Chunk = Literal["auto", False] | int


@dataclass(frozen=True, eq=False)
class Offload:
    """One step's far memory: host memory, or a file in `folder`."""

    capacity: int
    folder: str | None = None
    bandwidth: float | None = None  # bytes a second, if it is not to be measured

    @classmethod
    def parse(cls, size: Amount | None, folder: Any, bandwidth: Amount | None) -> "Offload | None":
        if size is None:
            if folder is not None or bandwidth is not None:
                raise InputError("offload_to and offload_bandwidth need offload=, such as '8GiB'")
            return None
        if folder is not None and not (
            isinstance(folder, str | PathLike) and Path(folder).is_dir()
        ):
            raise InputError(f"offload_to={folder!r} is not a folder that exists")
        rate = None if bandwidth is None else parse_size(bandwidth, "offload_bandwidth")
        place = None if folder is None else str(Path(folder).resolve())
        return cls(parse_size(size, "offload"), place, rate)


@dataclass(frozen=True)
class Options:
    """The keywords of `acsolve.compile` that decide a plan."""

    limit: Limit
    solver: str | Solver = "auto"
    cost: Any = "roofline"  # a cost model or its name, which the front end applies
    chunk: Chunk = "auto"
    effort: float = 1.0
    time_limit: float | None = None
    backend: str = "inductor"
    gradients: str = "kept"
    optimizers: tuple[Any, ...] = ()
    micro_batches: bool = True  # whether `chunk="auto"` may split the batch
    offload: Offload | None = None

    def __post_init__(self) -> None:
        registry.get(self.solver)
        check_work(self.effort, self.time_limit)
        check_choice("backend", self.backend, BACKENDS)
        check_choice("gradients", self.gradients, GRADIENTS)
        if self.backend == "eager" and self.limit.kind == "budget":
            raise InputError("budget= is on a traced graph's saved tensors: give peak= or memory=")
        if self.optimizers and not self.limit.whole:
            raise InputError("optimizer= goes with memory=, the only limit that covers its state")
        if self.offload and (self.limit.kind != "peak" or self.cost == "flops"):
            raise InputError("offload needs peak= or memory=, and a cost model that counts time")
        counted = type(self.chunk) is int and self.chunk >= 1
        if not (counted or self.chunk is False or self.chunk == "auto"):
            raise InputError(f"chunk must be 'auto', False or a count from 1, not {self.chunk!r}")

    @property
    def consumed(self) -> bool:
        """Whether the user's hooks update each weight and free its gradient."""
        return self.gradients == "consumed"

    @property
    def shared(self) -> bool:
        """Whether the step's graphs share the limit. A fractional budget is each graph's own."""
        return self.limit.kind == "peak" or self.limit.fraction is None
