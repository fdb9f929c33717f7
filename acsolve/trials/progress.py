"""How far a trial has come. The worker sends each new state, so a failure loses no figure."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from acsolve.core.errors import InputError
from acsolve.core.graph import Graph
from acsolve.core.link import Transfers
from acsolve.core.schedule import Schedule
from acsolve.core.solution import Status
from acsolve.trials import machine
from acsolve.trials.config import Trial
from acsolve.trials.record import METHOD, Record

_STARTING = "starting"


class GraphPlan(NamedTuple):
    graph: Graph
    schedule: Schedule | None
    notes: tuple[str, ...] = ()
    transfers: Transfers = ()


@dataclass(frozen=True)
class Progress:
    stage: str  # what happens next; empty once the trial is over
    record: Record
    plans: tuple[GraphPlan, ...] = ()

    @classmethod
    def first(cls, trial: Trial) -> "Progress":
        record = Record(
            model=trial.model_name,
            solver=trial.solver_name,
            limit=str(trial.limit or ""),
            status=Status.UNKNOWN,
            versions=machine.versions(),
            hardware=machine.host(),
            method=METHOD,
        )
        return cls(_STARTING, record)

    def then(self, stage: str, **fields: Any) -> "Progress":
        # These come from a solver, and one that JSON cannot hold as text would end the sweep.
        for key in fields.keys() & {"scope", "reason", "traceback"}:
            fields[key] = str(fields[key] or "").encode(errors="backslashreplace").decode()
        return Progress(stage, msgspec.structs.replace(self.record, **fields), self.plans)

    def done(self, **fields: Any) -> "Progress":
        return self.then("", **fields)

    def failed(self, status: str, cause: str, traceback: str = "") -> "Progress":
        if self.stage == _STARTING:  # the installation is at fault, and a record would outlast that
            raise InputError(f"the trial could not start: {cause}")
        return self.done(status=status, reason=f"while {self.stage}: {cause}", traceback=traceback)
