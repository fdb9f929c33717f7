"""Trials run in a child process, so that a crash, a time-out or Ctrl-C costs only that process.

The child serves one trial after another, which spares each the imports and the capture.
"""

import atexit
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from acsolve.core.errors import InputError
from acsolve.trials.config import Trial
from acsolve.trials.progress import Progress
from acsolve.trials.record import Outcome

_QUIET = {"TRANSFORMERS_VERBOSITY": "error", "KINETO_LOG_LEVEL": "6"}
_LONGEST_WAIT = 2e6  # seconds; `poll` counts milliseconds in 32 bits


class Worker:
    def __init__(self) -> None:
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        atexit.register(self.stop)

    def run(self, trial: Trial, timeout: float | None, on_stage: Callable[[str], None]) -> Progress:
        """The trial's last state, whatever happens to it. Only bad input raises."""
        try:
            state = self._attempt(trial, timeout, on_stage)
            if self._child is None and state.record.status != Outcome.TIMEOUT:
                # An earlier trial or another program may be to blame for the death.
                state = self._attempt(trial, timeout, on_stage)
        except InputError:
            raise
        except BaseException:
            self.stop()
            raise
        if state.record.traceback and state.record.hardware.gpu:
            self.stop()  # a CUDA error lasts as long as its process
        return state

    def time_together(self, rounds: int, timeout: float | None) -> dict[str, Any]:
        """New times, by name, for the steps that the child still has. None if that goes wrong."""
        if self._child is not None:
            _, connection = self._child
            with suppress(EOFError, OSError):
                connection.send(rounds)
                if _answers(connection, timeout):
                    return dict(connection.recv())
            self.stop()
        return {}

    def stop(self) -> int:
        """End the child and whatever it started, and give its exit code."""
        if self._child is None:
            return 0
        (process, connection), self._child = self._child, None
        assert process.stdin is not None
        process.stdin.close()
        process.kill()
        connection.close()
        return process.wait()

    def _attempt(
        self, trial: Trial, timeout: float | None, on_stage: Callable[[str], None]
    ) -> Progress:
        process, connection = self._child = self._child or _start()
        state, deadline = Progress.first(trial), None
        with suppress(ConnectionError):  # a child that has died shows below
            connection.send(trial)
        while _answers(connection, deadline and max(0.0, deadline - time.monotonic())):
            try:
                message: Progress | InputError = connection.recv()
            except (EOFError, OSError):
                process.wait()
                return _death(state, self.stop())
            if isinstance(message, InputError):
                raise message
            state = message
            if not state.stage:
                return state
            on_stage(state.stage)
            # The clock starts at the first stage: imports are not the trial's doing.
            deadline = deadline or (timeout and time.monotonic() + timeout)
        self.stop()
        return state.failed(Outcome.TIMEOUT, f"stopped after {timeout:g} s")


def _answers(connection: Connection, seconds: float | None) -> bool:
    """Wait for a message. A time-out of many weeks, such as 1e9 seconds, stands for none."""
    return connection.poll(None if seconds is None or seconds > _LONGEST_WAIT else seconds)


def _start() -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", "acsolve.trials.child", str(theirs.fileno())],
            stdin=subprocess.PIPE,
            pass_fds=[theirs.fileno()],
            env={**_QUIET, **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,
        )
    return process, ours


def _death(state: Progress, code: int) -> Progress:
    if code == -signal.SIGKILL:
        return state.failed(Outcome.OUT_OF_MEMORY, "killed, as by a system that is out of memory")
    cause = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
    return state.failed(Outcome.CRASHED, f"the process ended with {cause}")
