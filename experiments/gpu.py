"""Run the CUDA tests, then measure a Llama of about a billion parameters against rivals.

make gpu-check on a real card, which writes results/gpu.md; make gpu-rehearsal on the null GPU,
which only prints, and gives no time or value. Nothing is downloaded.
"""

import argparse
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch._functorch.config

import acsolve
from acsolve.core.budget import MIB
from acsolve.pytorch.check import measure
from acsolve.pytorch.explain import report
from acsolve.report.cells import percent
from acsolve.trials import lineup, models, recipes, rivals, training
from acsolve.trials.record import Predicted
from experiments import card, tables

LLAMA: dict[str, Any] = {
    **{"width": 2048, "mlp_width": 8192, "heads": 32, "kv_heads": 8, "vocabulary": 49152},
    "dtype": "bfloat16",
}
# Seconds from the start. A step that is not ready in time gets an empty row.
TESTS_HOLD_UP, RIVALS_BY, READY_BY, DONE_BY = 150, 240, 420, 510
# These compare values, and recover from a full card. They run first, in case time runs out.
FIRST_TESTS = ("attention", "jobs", "kernels", "values")
ROUNDS = 5
FREE = 1.03  # times its cap, with which a step that is accepted must run
TOLERANCE = 0.05  # between the two sides' losses, and each of their gradients, in bfloat16
SAMPLED = 251  # one in so many of a gradient's elements is compared
# The bandwidth is declared, so that a card gets the plan that was rehearsed.
HOST = {"offload": "16GiB", "offload_bandwidth": "25GB"}


@dataclass(frozen=True)
class Contest:
    """A rival of the runner's, and how acsolve is given the memory that the rival took."""

    rival: dict[str, Any]
    ours: str = "`compile`"
    options: dict[str, Any] = field(default_factory=dict)
    shape: tuple[int, int] = (4, 2048)
    budget: float = 1.0  # PyTorch's
    enabled: bool = False
    eager: bool = False  # acsolve must trace nothing, so that it is the eager executor that runs
    optimizes: bool = False  # both sides take a step of AdamW, and the cap is `memory`
    must: Callable[[Predicted], bool] = lambda plan: True  # use the lever that it is there for


CONTESTS = {
    "plain": Contest({"name": "pytorch"}),
    "budget": Contest({"name": "pytorch"}, budget=0.5),
    "selective": Contest({"name": "selective"}),
    "enable": Contest(
        {"name": "per_layer_eager"},
        "`enable`",
        enabled=True,
        eager=True,
        must=lambda plan: (plan.extra_cost or 0) > 0,
    ),
    "blocks": Contest(
        {"name": "every_kth"}, "`enable` on Inductor", {"backend": "inductor"}, enabled=True
    ),
    "streamed": Contest(
        {"name": "per_layer_eager"},
        "`enable`, `device`",
        {"device": "cuda"},
        enabled=True,
        eager=True,
    ),
    "offload": Contest(
        {"name": "tiled_eager"},
        "`offload`",
        HOST,
        shape=(1, 32768),
        must=lambda plan: (plan.offloaded_bytes or 0) >= MIB,
    ),
    "split": Contest(
        {"name": "micro_batches", "count": 12},
        shape=(96, 1024),
        must=lambda plan: max(plan.micro_batches or 1, plan.tiles or 1) > 1,
    ),
    "memory": Contest({"name": "per_layer"}, "`memory`, `optimizer`", optimizes=True),
}
HEADER = (
    *("Contest", "Step", "Cap (MiB)", "Allocated (MiB)", "Reserved (MiB)", "Planned extra cost"),
    *("Split", "Offloaded (MiB)", "Ready in (s)", "Step time (ms)", "Loss", "Gradient error"),
)
METHOD = f"""\
The model has {{layers}} layers and {{parameters:.2f}} billion bfloat16 parameters. Each contest
names its batch and length, and has [a rival](../docs/sweeps.md#rivals) and acsolve, whose cap is
what that rival reserved. The `_eager` rivals and the default `enable` are not compiled. Sizes are
above the weights and inputs, and from an empty cache. In `memory`, a step includes one of fused
AdamW, whose state counts, and acsolve is given the cap with the weights and inputs added. Steps
compile side by side, so a time to be ready is of a busy machine. They then take turns for {ROUNDS}
rounds. A step's time is the median, ± half the interquartile range."""


class Seen(NamedTuple):
    parameters: int
    peaks: card.Peaks
    plan: Predicted
    loss: float
    gradients: list[np.ndarray]  # a sample of each
    is_streamed: bool  # whether any weight is on the host
    is_traced: bool  # whether acsolve traced any of it

    def gradient_error(self, other: "Seen") -> float:
        found, wanted = ([*map(torch.from_numpy, seen.gradients)] for seen in (self, other))
        return measure.gradient_error(found, wanted)


# In each step's own process


class Iteration(measure.TrainingStep):
    """One side of a contest: the rival's if there is no cap, and else acsolve's."""

    def __init__(self, contest: Contest, layers: int, cap: int | None) -> None:
        batch, length = contest.shape
        sizes = LLAMA | {"layers": layers, "batch": batch, "length": length}
        work, self.cap = models.build("llama", device="cuda", **sizes), cap
        card.empty()
        self.before = card.Peaks(torch.cuda.memory_allocated(), torch.cuda.memory_reserved())
        # At a rate of 0 the weights stay, and both sides' losses can be compared.
        weights = work.model.parameters()
        self.optimizer = torch.optim.AdamW(weights, 0, fused=True) if contest.optimizes else None
        if cap is None:
            torch._functorch.config.activation_memory_budget = contest.budget
            # So that activations do not wait on the card while backward is compiled.
            torch._functorch.config.force_non_lazy_backward_lowering = True
            backend = "inductor" if rivals.is_compiled(contest.rival["name"]) else None
            forward = recipes.apply(rivals.recipe_of(contest.rival), work, backend)
        else:
            whole = {"memory": cap + self.before.allocated, "optimizer": self.optimizer}
            limit = whole if contest.optimizes else {"peak": cap}
            planner = acsolve.enable if contest.enabled else acsolve.compile
            forward = planner(work.model, **limit, **contest.options)
        super().__init__(forward, work.model, work.inputs)

    def __call__(self) -> torch.Tensor:
        loss = super().__call__()
        if self.optimizer:
            self.optimizer.step()
        return loss

    def leave_card(self) -> None:
        self.clear()
        card.empty()


def begin(name: str, layers: int, cap: int | None) -> float:
    """Build the step and warm it up, and give the seconds since this process loaded its modules."""
    global _step
    card.prepare()
    _step = Iteration(CONTESTS[name], layers, cap)
    # Beside the others it may find the card full. `observe` then has the card to itself.
    with card.without_triton(), suppress(torch.OutOfMemoryError):
        measure.warm_up(_step)
    _step.leave_card()
    return time.monotonic() - _START


def observe() -> Seen:
    with card.without_triton():
        measure.warm_up(_step)
    _step.leave_card()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_reserved() - _step.before.reserved
    # The allocator keeps more than it needs while it can, so acsolve has only what it promises.
    with card.only_free(int(FREE * _step.cap) - held) if _step.cap else nullcontext():
        loss, weights = float(_step()), list(_step.model.parameters())
    most = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    peaks = card.Peaks(*(now - then for now, then in zip(most, _step.before, strict=True)))
    gradients = [weight.grad.flatten()[::SAMPLED].float().cpu().numpy() for weight in weights]
    _step.leave_card()
    plan, is_streamed, is_traced = Predicted(), any(weight.is_cpu for weight in weights), False
    if _step.cap is not None:
        found = report(_step.forward)
        plan = Predicted(extra_cost=found.extra_cost, **training.levers(found))
        is_traced = not all(each.variants.is_eager for each in found.plans)
    parameters = sum(weight.numel() for weight in weights)
    return Seen(parameters, peaks, plan, loss, gradients, is_streamed, is_traced)


def take_turn() -> float:
    seconds = lineup.take_turn(_step).seconds
    _step.leave_card()
    return seconds


# In the main process


class Side:
    """A step in a process of its own, and what has been seen of it."""

    def __init__(self, name: str, layers: int, rival: "Side | None" = None) -> None:
        self.name, self.rival, self.failure = name, rival and rival.seen, ""
        self.cap = self.rival.peaks.reserved if self.rival else None
        self.seen: Seen | None = None
        self.ready_in = 0.0
        self.times: list[float] = []
        self.pool = multiprocessing.get_context("spawn").Pool(1)
        self.begun = self.pool.apply_async(begin, (name, layers, self.cap))

    def ask(self, function: Callable[[], Any], by: float) -> Any:
        return None if self.failure else self.wait(self.pool.apply_async(function), by)

    def wait(self, result: Any, by: float) -> Any:
        """One side's failure fails the check, and leaves the other sides their rows."""
        try:
            return result.get(seconds_until(by))
        except multiprocessing.TimeoutError:
            self.failure = "out of time"
        except Exception as error:
            traceback.print_exc()
            self.failure = f"{type(error).__name__}: {error}".partition("\n")[0]
        self.pool.terminate()
        return None


class Tests:
    """The CUDA tests, which run while the rivals compile."""

    def __init__(self, output: Any) -> None:
        workers = ["-n", "10"] if find_spec("xdist") and not card.IS_NULL else []
        if not (workers or card.IS_NULL):
            print("Without pytest-xdist the tests will run out of time.", file=sys.stderr)
        first = [Path(f"tests/cuda/test_{name}.py") for name in FIRST_TESTS]
        files = dict.fromkeys([*first, *sorted(Path("tests/cuda").glob("test_*.py"))])
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *files, *workers]
        self.output, self.is_cut_short = output, False
        self.process = subprocess.Popen(command, stdout=output, process_group=0)

    def wait(self, by: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds_until(by))

    def stop(self) -> None:
        """Interrupt them first, so that pytest reports the tests that have run."""
        if self.process.poll() is None:
            self.is_cut_short = True
            self.process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(15)
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def summary(self) -> str:
        self.output.seek(0)
        print(text := self.output.read())
        if self.process.wait() < 0:
            return "stopped before their end"
        counts = text.strip().rpartition("\n")[2].partition(" in ")[0]
        return counts + ", and the rest were out of time" * self.is_cut_short


_START = time.monotonic()


def seconds_until(moment: float) -> float | None:
    """The null GPU has no deadlines: it stands in for the card, and not for the card's host."""
    return None if card.IS_NULL else max(0.0, _START + moment - time.monotonic())


def compete(names: Sequence[str], layers: int, tests: Tests | None) -> list[Side]:
    """Compile the rivals side by side, then acsolve at their peaks, and time all in turns."""

    def observed(sides: list[Side], by: float) -> list[Side]:
        for side in sides:
            side.ready_in = side.wait(side.begun, by)
        for side in sides:
            side.seen = side.ask(observe, DONE_BY)
        return sides

    # A rival has a deadline of its own, or one slow rival would leave no contest any time.
    theirs = observed([Side(name, layers) for name in names], RIVALS_BY)
    if tests:
        tests.wait(TESTS_HOLD_UP)
    ours = observed([Side(s.name, layers, s) for s in theirs if s.seen], READY_BY)
    if tests:
        tests.wait(READY_BY)
        tests.stop()
    sides = sorted(theirs + ours, key=lambda side: names.index(side.name))
    for side in map(sides.__getitem__, lineup.turns(len(sides), 1 if card.IS_NULL else ROUNDS)):
        if (seconds := side.ask(take_turn, DONE_BY)) is not None:
            side.times.append(seconds)
    for side in sides:
        side.pool.close()
    return sides


def row(side: Side) -> list[object]:
    contest = CONTESTS[side.name]
    options = {"budget": contest.budget} if contest.rival["name"] == "pytorch" else {}
    name, *rest = (contest.rival | options).items()
    rival = " ".join([name[1], *(f"{key}={value}" for key, value in rest)])
    cells: list[object] = [f"`{side.name}`, {contest.shape[0]} x {contest.shape[1]}"]
    cells += (
        [f"`{rival}`", "-"] if side.cap is None else [f"acsolve: {contest.ours}", side.cap >> 20]
    )
    if side.seen is None:
        return [*cells, side.failure]
    plan, sent = side.seen.plan, side.seen.plan.offloaded_bytes
    cells += [*(size >> 20 for size in side.seen.peaks), percent(plan.extra_cost)]
    cells += [plan.split or "-", "-" if sent is None else sent >> 20, f"{side.ready_in:.0f}"]
    if card.IS_NULL or not side.times:
        return [*cells, "-", "-", "-"]
    seconds, spread = lineup.median_and_spread(side.times)
    error = f"{side.seen.gradient_error(side.rival):.1e}" if side.rival else "-"
    return [*cells, f"{1e3 * seconds:.1f} ±{1e3 * spread / 2:.1f}", f"{side.seen.loss:.4f}", error]


def faults(sides: Sequence[Side]) -> list[str]:
    found = [f"`{side.name}`: {side.failure}" for side in sides if side.failure]
    for side in sides:
        if side.seen is None or side.rival is None:
            continue
        agrees = card.IS_NULL or (
            math.isclose(side.seen.loss, side.rival.loss, rel_tol=TOLERANCE)
            and side.seen.gradient_error(side.rival) <= TOLERANCE
        )
        checks = {
            "went over its cap": side.seen.peaks.allocated <= side.cap,
            "did not use the lever that this is to try": CONTESTS[side.name].must(side.seen.plan),
            "traced its blocks": not (CONTESTS[side.name].eager and side.seen.is_traced),
            "streamed no weight": side.seen.is_streamed
            == ("device" in CONTESTS[side.name].options),
            "and the rival differ in their loss or gradients": agrees,
        }
        found += [f"`{side.name}`: acsolve {fault}" for fault, held in checks.items() if not held]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--only", nargs="+", choices=CONTESTS, default=list(CONTESTS))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no CUDA card: to try this without one, use make gpu-rehearsal")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")  # for each of the processes
    # The null GPU's host may be small, so it runs one thing at a time.
    groups = [[name] for name in options.only] if card.IS_NULL else [options.only]
    with tempfile.TemporaryFile("w+") as output:
        tests = None if options.skip_tests else Tests(output)
        try:
            if tests and card.IS_NULL:
                tests.wait(READY_BY)
            sides = [side for names in groups for side in compete(names, options.layers, tests)]
        finally:
            if tests:
                tests.stop()
        summary = tests.summary() if tests else "not run"

    found = faults(sides) + ["the CUDA tests did not pass"] * bool(tests and tests.process.wait())
    parameters = max((side.seen.parameters for side in sides if side.seen), default=0) / 1e9
    sections = (
        f"The CUDA tests: {summary}. Faults: {'; '.join(found) or 'none'}.",
        tables.table(HEADER, map(row, sides)),
        METHOD.format(layers=options.layers, parameters=parameters),
    )
    if card.IS_NULL:
        print("A rehearsal on the null GPU. Nothing is written.", *sections, sep="\n\n")
    else:
        command = " ".join(["python -m experiments.gpu", *sys.argv[1:]])
        took = f"The command took {time.monotonic() - _START:.0f} seconds."
        tables.write("gpu", "On a GPU", command, *sections, took, card=card.name())
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
