"""`fit`: the largest input whose step has a plan, found on fake tensors."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acsolve.core.budget import Amount, Limit, format_bytes
from acsolve.core.errors import BudgetError, InputError
from acsolve.core.step import Resident
from acsolve.planning.options import Options
from acsolve.planning.report import assess, describe_parts
from acsolve.planning.step_plan import StepPlan
from acsolve.pytorch import compat
from acsolve.pytorch.rehearsal import Rehearsal, lowest_as_compiled, rehearse
from acsolve.pytorch.runtime.available import free_bytes
from acsolve.pytorch.runtime.resident import Holdings
from acsolve.pytorch.step import compile, uncompiled

_PRECISION = 0.02  # a size this close to the largest is not worth another trace
_UNCOUNTED_CODE = 1.03  # times its plan's peak, for Inductor's code where it cannot be generated
_LONGEST_LEAP = 64  # times the largest size that is known to fit
_SECANT_STEPS = 6  # before the search falls back on halving
_NEAR = 0.85  # of the answer: a larger size is not worth planning for a row of its own
_FEW_NODES = 2000  # up to here, tracing is quick enough to fill the table with smaller sizes


class Row(NamedTuple):
    """Predictions for one size."""

    size: int
    lowest_bytes: int  # the least that the limit could be
    extra_cost: float | None  # of the plan within the limit, as a part of the step; None if none


@dataclass(frozen=True)
class Fit:
    """The largest `size` that fits the `limit`, and a row for each size that was looked at."""

    size: int
    limit: Limit
    rows: tuple[Row, ...]
    resident: Resident  # what training holds beside the step, at that size

    def __str__(self) -> str:
        lines = [f"the largest size within {self.limit} is {self.size}; predicted:"]
        for size, lowest, extra in self.rows:
            cost = "does not fit" if extra is None else f"{extra:.1%} extra time"
            lines.append(f"  {size}: {cost}, needs at least {format_bytes(lowest)}")
        return "\n".join(lines)


def fit(
    model: Callable[..., Any],
    make_inputs: Callable[[int], Any],
    *,
    memory: Amount | None = None,
    start: int | Callable[[int], int] = 2,
    most: int = 2**30,
    device: str | torch.device | None = None,
    progress: Callable[[str], None] | None = None,
    **keywords: Any,
) -> Fit:
    """The largest `n` for which `model(*make_inputs(n))` has a plan, to within 2%.

        found = acsolve.fit(model, make_inputs, memory="24GiB", optimizer=optimizer)
        print(found.size, found)

    Args:
        model: A module or a function. It may be on the meta device, and is not changed.
        make_inputs: From a size to a tensor, a tuple of arguments or a dict of keywords. It is
            called under a fake mode, so its tensors take no memory.
        memory: As for `compile`, whose other keywords it takes too.
        start: The first size to try, or a function to it from the bytes that are left to the
            step. A close guess spares a trace or two.
        most: The largest size to consider.
        device: What the meta device stands for: "cpu" by default, or "cuda", even with no card.
        progress: Called with a line for each stage. By default the lines go to standard error.

    The step is not split into micro-batches, so `compile` may accept a larger batch.
    It raises `BudgetError` if even a size of 1 does not fit.
    """
    request = compile(memory=memory, **keywords)
    limit = request.options.limit
    if limit.kind != "peak" or not (limit.whole or limit.size):
        raise InputError("fit needs memory=, or a peak in bytes")
    sizes = (most,) if callable(start) else (start, most)
    if not all(type(size) is int and size >= 1 for size in sizes):
        raise InputError(f"start={start!r} and most={most!r} must be whole numbers from 1")
    say = progress or (lambda line: print(f"acsolve: {line}", file=sys.stderr, flush=True))
    search = _Search(uncompiled(model), make_inputs, request, device, say)
    first = max(1, start(search.room)) if callable(start) else start
    size = search.largest(min(first, most), most)
    return Fit(size, search.options.limit, search.rows(size), search.lowest[size].step.resident)


class _Search:
    def __init__(
        self,
        model: Callable[..., Any],
        make_inputs: Callable[[int], Any],
        request: Any,
        device: str | torch.device | None,
        say: Callable[[str], None],
    ) -> None:
        self.model, self.make_inputs, self.say = model, make_inputs, say
        self.settings, options = request.settings, request.options
        holdings = self.holdings = Holdings(model, options.optimizers, meta_as=device or "cpu")
        self.device, self.on_meta = holdings.device(), any(x.is_meta for x in holdings.weights)
        # With no card, the step is traced with the CPU's kernels, which are much alike in memory.
        absent = self.device.type == "cuda" and not torch.cuda.is_available()
        self.traced_on = torch.device("cpu") if absent else self.device
        cost = "h100" if absent and options.cost == "roofline" else options.cost
        limit, (resident, gradients, state) = options.limit, holdings.count((), options.consumed)
        if limit.size is None:
            present = 0 if self.on_meta else resident.total - gradients - state
            limit = replace(limit, size=free_bytes(self.device) + present)
        # As micro-batches, almost any batch would fit, or not, by what divides its size.
        self.options: Options = replace(options, limit=limit, cost=cost, micro_batches=False)
        self.limit = self.options.limit.size or 0
        self.traced: dict[int, Rehearsal] = {}
        self.lowest: dict[int, StepPlan] = {}
        fused = options.backend == "inductor"
        self.counts_code = fused and not self.on_meta
        self.factor = _UNCOUNTED_CODE if fused and self.on_meta else 1.0
        resident = resident if limit.whole else Resident()
        self._require_room(resident)
        self.room = self.limit - resident.total

    def largest(self, start: int, most: int) -> int:
        """On Inductor the answer's code is counted, and if that is over, the search aims lower."""
        while True:
            size = self._by_prediction(start, most)
            if not self.counts_code:
                return size
            self.say(f"generating the code for size {size}")
            predicted = self.lowest[size]
            counted = lowest_as_compiled(
                self.model, *self._inputs(size), self.options, self.settings
            )
            used = _step_bytes(replace(counted, step=predicted.step))
            if predicted.step.resident.total + used <= self.limit:
                return size
            self.factor = max(used / _step_bytes(predicted), self.factor * (1 + _PRECISION / 4))
            start = size

    def rows(self, largest: int) -> tuple[Row, ...]:
        joints = self.traced[largest].joints
        small = sum(len(joint.module.graph.nodes) for joint in joints) <= _FEW_NODES
        rows = []
        for size in sorted({*self.traced, *([largest // 2, largest // 4] * small)} - {0}):
            if _NEAR * largest < size < largest:
                continue
            needed, extra = self._needed(size), None
            if size <= largest:
                self.say(f"planning size {size}")
                found = assess(self.traced[size].planned(self.options))
                extra = (found if found.peak_bytes else assess(self.lowest[size])).extra_cost
            resident = self.lowest[size].step.resident
            rows.append(Row(size, max(needed, resident.total + resident.after), extra))
        return tuple(rows)

    def _by_prediction(self, size: int, most: int) -> int:
        """Memory is about linear in the size, so a secant finds the limit in a few traces."""
        low, high, tried = 0, most + 1, []  # `low` fits, and `high` does not
        while True:
            tried.append(size)
            low, high = (size, high) if self._needed(size) <= self.limit else (low, size)
            guess = self._crossing(*tried[-2:])
            if high == 1:
                cap = self.limit - self.lowest[1].step.resident.total
                raise assess(replace(self.lowest[1], limit=self.options.limit, cap=cap)).error()
            close = max(low + 1, low * (1 + _PRECISION))
            if high <= close or (len(tried) > 1 and low + 1 < close > guess >= low):
                return low
            if len(tried) > _SECANT_STEPS and high <= most:
                guess = (low + high) / 2
            # Aim a little low, since only a size that fits can be the answer.
            size = min(max(round(guess * (1 - _PRECISION / 4) - 0.5), low + 1), high - 1)

    def _crossing(self, *sizes: int) -> float:
        """Where the line through the last two sizes meets the limit. One size is joined to zero."""
        last = sizes[-1]
        resident = self.lowest[last].step.resident
        first, there = 0, resident.total - resident.inputs
        if len(sizes) > 1:
            first, there = sizes[0], self._needed(sizes[0])
        slope, room = (self._needed(last) - there) / (last - first), self.limit - self._needed(last)
        if slope <= 0:
            return last * _LONGEST_LEAP if room >= 0 else last / 2
        return min(last + room / slope, last * _LONGEST_LEAP)

    def _needed(self, size: int) -> int:
        """The lowest limit under which the step runs at this size."""
        if size not in self.traced:
            self.say(f"tracing size {size}")
            args, kwargs = self._inputs(size)
            options, device = self.options, str(self.traced_on)
            rehearsal = rehearse(
                self.model,
                *args,
                kwargs=kwargs,
                cost=options.cost,
                backend=options.backend,
                device=device,
            )
            self.traced[size] = replace(
                rehearsal,
                resident=self.holdings.count((args, kwargs), options.consumed).resident,
                on_card=self.device.type == "cuda",
            )
            self.lowest[size] = self.traced[size].planned(self.options, Limit("peak"))
            for plan in self.lowest[size].plans:
                plan.solution.require()
        lowest = self.lowest[size]
        return lowest.step.resident.total + int(self.factor * _step_bytes(lowest))

    def _inputs(self, size: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        place = torch.device("meta") if self.on_meta else self.device
        with compat.FakeTensorMode(allow_non_fake_inputs=True), place:
            made = self.make_inputs(size)
        if self.on_meta:
            made = compat.tree_map_only(Tensor, _on_meta, made)
        if isinstance(made, Mapping):
            return (), dict(made)
        return tuple(made) if isinstance(made, tuple | list) else (made,), {}

    def _require_room(self, resident: Resident) -> None:
        if (needed := resident.total + resident.after) > self.limit:
            parts = resident.parts | {"optimizer temporaries": resident.after or resident.during}
            listed = describe_parts(tuple(part for part in parts.items() if part[1]))
            raise BudgetError(
                f"nothing fits {self.options.limit}: before any activation, training holds "
                f"{format_bytes(needed)}: {listed}",
                needed,
            )


def _step_bytes(planned: StepPlan) -> int:
    """The step's own, which grow with its size. The optimizer's temporaries do not."""
    return replace(planned, step=replace(planned.step, resident=Resident())).used()


def _on_meta(tensor: Tensor) -> Tensor:
    like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return like.requires_grad_(tensor.requires_grad)
