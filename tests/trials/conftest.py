"""Run `python -m acsolve.run` as a user would, in an empty folder with a plugin installed."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import acsolve
from acsolve.solvers.conformance.graphs import chain_graph

PLUGIN = """
import ctypes, os, signal, subprocess, sys, time
from dataclasses import dataclass
from pathlib import Path

from acsolve import Status, schedule_from_saved
from acsolve.solvers.protocol import Answer


@dataclass(frozen=True)
class Moody:
    mood: str = "calm"
    pause: float = 0.0
    limits = ("budget",)

    def solve(self, problem):
        helper = subprocess.Popen(["sleep", "600"]).pid if self.mood == "stuck" else 0
        with Path("calls").open("a") as calls:
            calls.write(f"{os.getpid()} {helper}\\n")
        time.sleep(self.pause)
        match self.mood:
            case "raises":
                raise KeyError("no luck")
            case "segfault":
                ctypes.string_at(0)
            case "greedy":
                bytearray(1 << 60)
            case "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            case "stuck":  # in native code that keeps the interpreter's lock and hears no signal
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                ctypes.PyDLL(None).sleep(600)
        return Answer(Status.FEASIBLE, schedule_from_saved(problem.graph, ()))


@dataclass(frozen=True)
class Liar:
    lie: str = "fits"
    name: str = "Not the solver's name"
    limits = ("peak",)

    def solve(self, problem):
        if self.lie == "words":
            return Answer(Status.UNKNOWN, scope=None, reason=OSError("no text \\udc80"))
        plain = tuple(range(len(problem.graph.ops)))
        return {"fits": Answer(Status.FEASIBLE, plain), "short": Answer(Status.FEASIBLE, (0,))}.get(
            self.lie
        )
"""


@dataclass
class Desk:
    path: Path
    env: dict
    program: tuple = ("acsolve.run",)

    def start(self, *arguments):
        return subprocess.Popen(
            [sys.executable, "-m", *self.program, *arguments],
            cwd=self.path,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(self, *arguments, code=0):
        process = self.start(*arguments)
        stdout, stderr = process.communicate(timeout=900)
        assert process.returncode == code, stdout + stderr
        return subprocess.CompletedProcess(arguments, code, stdout, stderr)

    def listing(self):
        return sorted(path.name for path in self.path.iterdir())

    def records(self, out="results/runs"):
        return [json.loads(file.read_text()) for file in sorted((self.path / out).glob("*.json"))]

    def calls(self):
        """For each call of the plugin, its process and that of the helper it started."""
        file = self.path / "calls"
        lines = file.read_text().splitlines() if file.exists() else []
        return [tuple(map(int, line.split())) for line in lines]


@pytest.fixture
def desk(tmp_path):
    site, work = tmp_path / "site", tmp_path / "work"
    (info := site / "moody-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: moody\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[acsolve.solvers]\nmoody = moody:Moody\nliar = moody:Liar\n"
        "broken = no_such_module:Solver\n"
    )
    (site / "moody.py").write_text(PLUGIN)
    chain_graph(1, layers=12).save(work / "chain.json")
    paths = os.pathsep.join([str(site), str(Path(acsolve.__file__).parents[1])])
    return Desk(work, os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"})
