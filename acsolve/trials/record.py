"""The record of one trial. A figure that was not found or not measured is None."""

from enum import StrEnum
from typing import Any

import msgspec
from msgspec import Struct

from acsolve.core.errors import InputError
from acsolve.core.link import Transfers
from acsolve.formats.text import PathLike, located, read_json

FORMAT_NAME = "acsolve.trial"
FORMAT_VERSION = 1
# Method 1 counted the products that checkpointing aborts, and took all gradients as one vector.
METHOD = 2


class Outcome(StrEnum):
    """The statuses of a trial beyond those of a solver."""

    MEASURED = "measured"  # a rival ran; nothing is claimed about its plan
    OUT_OF_MEMORY = "out_of_memory"
    TIMEOUT = "timeout"
    CRASHED = "crashed"
    INVALID = "invalid"  # in the benchmark: the answer breaks a rule


class Predicted(Struct, frozen=True):
    """The simulator's figures for the plan. Extras are fractions of the step."""

    peak_bytes: int | None = None
    saved_bytes: int | None = None
    extra_cost: float | None = None
    lower_bound: float | None = None
    extra_flops: float | None = None
    limit_bytes: int | None = None
    budget: float | None = None  # the saved bytes on the scale of PyTorch's budget
    chunks: int | None = None
    micro_batches: int | None = None
    tiles: int | None = None  # the most in any region of the layers
    offloaded_bytes: int | None = None  # None unless there is a link
    transfers: int | None = None

    @property
    def split(self) -> str:
        """What runs in pieces, as in "4 micro-batches, 2 loss chunks"."""
        counts = {"micro-batches": self.micro_batches, "tiles": self.tiles}
        counts["loss chunks"] = self.chunks
        return ", ".join(f"{count} {what}" for what, count in counts.items() if (count or 1) > 1)


class Measured(Struct, frozen=True):
    """The figures of a real step."""

    peak_bytes: int | None = None
    reserved_bytes: int | None = None  # on CUDA
    saved_bytes: int | None = None
    flops: int | None = None  # of matrix products, convolutions and attention
    extra_flops: float | None = None  # over eager's
    step_seconds: float | None = None  # a median, and its spread the interquartile range
    step_spread: float | None = None
    cpu_seconds: float | None = None  # the same in processor time
    cpu_spread: float | None = None
    gradient_error: float | None = None  # of the worst tensor
    gradients_match: bool | None = None
    time_ratio: float | None = None  # a step's time over that of eager's in the same round
    ratio_spread: float | None = None
    timed_with: int | None = None  # how many other trials took turns in those rounds


class Reference(Struct, frozen=True):
    """A rival that was measured beside the plan."""

    solver: str
    limit: str
    status: str
    measured: Measured


class StoredPlan(Struct, frozen=True):
    """The plan of one of the step's graphs."""

    graph: str  # a graph file, relative to the record
    schedule: tuple[int, ...] | None
    notes: tuple[str, ...] = ()
    transfers: Transfers = ()


class Hardware(Struct, frozen=True):
    processor: str = ""
    cores: int | None = None
    gpu: str = ""  # empty unless the trial used one
    threads: int | None = None  # that PyTorch used

    def __str__(self) -> str:
        host = f"{self.processor}, {self.cores} cores"
        return f"{self.gpu} with {host}" if self.gpu else host


class Record(Struct, frozen=True, kw_only=True):
    """A trial's JSON file. A figure that was not found or not measured is null."""

    kind: str = FORMAT_NAME
    format: int = FORMAT_VERSION
    model: str  # a label, like `solver` and `limit`
    solver: str
    limit: str = ""
    status: str  # a solver's, `measured` for a rival, or `crashed`, `out_of_memory` or `timeout`
    scope: str = ""  # what a proof covers
    reason: str = ""  # why something is missing
    ops: int | None = None  # of the step's graphs together
    parameter_bytes: int | None = None
    cost_model: str = ""
    capture_seconds: float | None = None
    solve_seconds: float | None = None  # wall time, like the others
    solve_cpu_seconds: float | None = None  # processor time
    compile_seconds: float | None = None  # the warm-up, less its steps
    predicted: Predicted = Predicted()
    measured: Measured = Measured()
    references: tuple[Reference, ...] = ()  # the rivals that were measured beside the plan
    config: dict[str, Any] = {}  # all of its keys
    versions: dict[str, str] = {}
    hardware: Hardware = Hardware()
    finished: str = ""
    traceback: str = ""
    plans: tuple[StoredPlan, ...] = ()
    # The way of measuring, now 2. In 1, FLOPs included the products that checkpointing aborts.
    method: int = 1
    gradient_reference: str = ""  # the run that `measured.gradient_error` compares with
    graph_digest: str = ""  # of a stored graph, since its file may change between two sweeps

    @property
    def overcounts_flops(self) -> bool:
        """Whether it is a checkpointing rival whose FLOPs include products that never ran."""
        return self.method == 1 and self.solver.startswith("per_layer") and self.succeeded

    @property
    def succeeded(self) -> bool:
        return self.status in ("optimal", "feasible", Outcome.MEASURED)

    @property
    def stopped_after(self) -> float | None:
        """The seconds that it was given, if it ran out of them."""
        return self.config.get("timeout") if self.status == Outcome.TIMEOUT else None

    def encode(self) -> bytes:
        """JSON with one line for each key: indenting would give a line to each step of a plan."""
        lines = (
            b'  "%s": %s' % (key.encode(), msgspec.json.format(msgspec.json.encode(v), indent=0))
            for key, v in msgspec.structs.asdict(self).items()
        )
        return b"{\n%s\n}\n" % b",\n".join(lines)


class NotARecord(InputError):
    """The file is sound JSON of some other kind."""


def load(path: PathLike) -> Record:
    document = read_json(path)
    if not isinstance(document, dict) or document.get("kind") != FORMAT_NAME:
        raise NotARecord(f"{path}: is not a trial record")
    with located(str(path)):
        version = document.get("format")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(f"has format {version}, newer than {FORMAT_VERSION}: upgrade acsolve")
        return msgspec.convert(document, Record)
