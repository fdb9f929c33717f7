"""The worker's child process: it takes trials from a connection and sends back their states."""

import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from acsolve.core.errors import InputError
from acsolve.core.solution import Status
from acsolve.trials import machine, planning, scoring
from acsolve.trials.config import Trial
from acsolve.trials.progress import Progress
from acsolve.trials.record import Outcome
from acsolve.trials.rivals import RECORDED, RIVALS

if TYPE_CHECKING:
    from acsolve.trials.lineup import Lineup


def serve(connection: Connection) -> None:
    while True:
        try:
            if isinstance(request := connection.recv(), int):
                connection.send(_time_together(rounds=request))
                continue
            for state in _to_the_end(request):
                connection.send(state)
        except InputError as error:
            connection.send(InputError(str(error)))


@cache
def _lineup() -> "Lineup":
    from acsolve.trials.lineup import Lineup  # a stored graph is planned without torch

    return Lineup()


def _time_together(rounds: int) -> dict[str, Any]:
    """The new times of the steps that trials have left, by name. The steps are then let go."""
    lineup = _lineup()
    times = lineup.times(lineup.steps, rounds) if len(lineup.steps) > 1 else {}
    lineup.clear()
    return times


def _to_the_end(trial: Trial) -> Iterator[Progress]:
    state = Progress.first(trial)
    try:
        for state in _states(trial):
            yield state
    except InputError:
        raise
    except Exception as error:
        status = Outcome.OUT_OF_MEMORY if machine.is_out_of_memory(error) else Outcome.CRASHED
        cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
        yield state.failed(status, cause, traceback.format_exc())


def _states(trial: Trial) -> Iterator[Progress]:
    if trial.corpus:
        yield from scoring.plan_case(trial)
    elif trial.solver_name == RECORDED and not trial.graph:
        reason = "a recorded plan comes from a trace: give graph="
        yield Progress.first(trial).done(status=Status.UNSUPPORTED, reason=reason)
    elif trial.solver_name in RIVALS and trial.solver_name != RECORDED and not trial.measure:
        reason = "a rival predicts nothing: it needs a model and measure=true"
        yield Progress.first(trial).done(status=Status.UNSUPPORTED, reason=reason)
    elif trial.graph:
        yield from planning.plan_file(trial)
    else:
        from acsolve.trials import training  # a stored graph is planned without torch

        yield from training.run(trial, _lineup())


def _end_with_parent(connection: Connection) -> None:
    """Leave a guard that kills this process group when the parent closes stdin or dies.

    A thread could not do it: a solver's native code may hold the interpreter's lock for hours.
    """
    if os.fork() == 0:
        connection.close()
        sys.stdin.buffer.read()
        os.killpg(0, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())


if __name__ == "__main__":
    parent = Connection(int(sys.argv[1]))
    os.set_inheritable(parent.fileno(), False)
    _end_with_parent(parent)
    with suppress(EOFError, ConnectionError):
        serve(parent)
