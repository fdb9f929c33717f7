"""The record of one eager call: its ops, the storages that they pass, and those that it saves."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from acsolve.pytorch import compat as torch_compat
from acsolve.pytorch.costs.models import Cost
from acsolve.pytorch.executors.eager.collectives import Collective, is_exchange, is_pairwise
from acsolve.pytorch.executors.eager.results import described
from acsolve.pytorch.fx.values import tensors
from acsolve.pytorch.regions import compat
from acsolve.pytorch.regions.calls import RegionCall
from acsolve.pytorch.regions.meter import Guard, Meter, Ran, traits_of, written_by
from acsolve.pytorch.regions.storages import storages, storages_on

aten = torch.ops.aten

_UNWRITTEN = (
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
)
# By these, Triton, ctypes and numpy reach a tensor's memory where the dispatcher cannot see it.
_RAW_ACCESS = (Tensor.data_ptr, Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)


class Executed(NamedTuple):
    """One op. Storages go by number, in the order in which the call made them."""

    op: Any
    reads: frozenset[int]
    makes: tuple[int | None, ...]  # for each tensor that it returns
    overwrites: frozenset[int]
    cost: int
    flops: int
    module: str  # the block's child that ran it
    alive: int  # the bytes of the call's storages, once it has run
    draws: bool  # from a generator, whose state later draws depend on
    always_runs: bool  # something reads its result where the record cannot see it


@dataclass(eq=False)
class Record:
    ops: list[Executed] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)  # of each op, as `Made` and `Operand`s
    sizes: list[int] = field(default_factory=list)  # of each storage
    saves: list[tuple[int | None, int]] = field(default_factory=list)  # storage, and ops so far
    # Kernels that the dispatcher does not see read these storages after so many ops, or write them.
    hidden_reads: list[tuple[int, int]] = field(default_factory=list)
    hidden_writes: set[int] = field(default_factory=set)
    is_opaque: bool = False  # whether it may have such kernels, known or not


class Watcher(Meter):
    """Keeps what a second run of `call` cannot have otherwise: old values, and collectives."""

    def __init__(self, call: RegionCall, cost: Cost, guard: Guard | None) -> None:
        super().__init__(call.device, cost, guard)
        self.call = call
        self.collectives: list[Collective] = []
        self.is_needed = False  # whether it has done anything that a run without it would lack

    def before_write(self, tensor: Tensor) -> None:
        self.is_needed |= not self.call.state.has_kept(tensor)
        self.call.before_write(tensor)
        super().before_write(tensor)

    def note(self, ran: Ran) -> None:
        super().note(ran)
        self.is_needed |= self.varies
        if is_exchange(ran.op) and not self.call.repeats_collectives:
            self.is_needed = True
            if is_pairwise(ran.op):
                self.call.repeats_collectives = True
                self.collectives.clear()
                return
            self.collectives.append(kept := Collective.of(ran, len(self.call.forms)))
            for storage in storages_on(self.device, kept.values).values():
                self.made.add(storage)
                self.call.keeper.track(storage)
            self.peak.note(self.made.bytes)


class Recorder(Watcher):
    """Writes the record of a call to `block`."""

    def __init__(self, block: nn.Module, *others: Any) -> None:
        super().__init__(*others)
        self.record = Record()
        self.functions = _RawAccess(self)
        self._names = {child: name for name, child in block.named_children()}
        self._names |= {
            member: name
            for child, name in list(self._names.items())
            if isinstance(child, nn.ModuleList | nn.ModuleDict)
            for member in child.children()
        }
        self._block, self._numbers = block, dict[int, int]()  # by address
        self._blank: dict[int, tuple[int, frozenset[int]]] = {}  # what was alive when each was made

    def numbers(self, values: Any) -> frozenset[int]:
        return frozenset(
            self._numbers[key]
            for key in storages(values)
            if key in self.made.sizes and key in self._numbers
        )

    def saved(self, tensor: Tensor) -> None:
        self.record.saves.append((min(self.numbers([tensor]), default=None), len(self.record.ops)))

    def note(self, ran: Ran) -> None:
        reads, record = self.numbers(ran.operands), self.record
        overwrites = self.numbers(written := written_by(ran.op, ran.args, ran.kwargs))
        for key in ran.made:
            self._numbers[key] = len(record.sizes)
            record.sizes.append(self.made.sizes[key])
        super().note(ran)
        results = list(tensors(ran.result))
        makes = tuple(min(self.numbers([x]) - reads, default=None) for x in results)
        if getattr(ran.op, "overloadpacket", None) in _UNWRITTEN and makes[0] is not None:
            alive = frozenset(self._numbers[key] for key in self.made.sizes if key in self._numbers)
            self._blank[makes[0]] = len(record.ops), alive
        for number in overwrites:
            self._blank.pop(number, None)
        own = {number for number in makes if number is not None}
        # It can be left out only if it does nothing but make or overwrite the call's storages.
        ordinary = bool(own or overwrites) and len(own) == len(makes) - makes.count(None)
        ordinary &= len(written) == len(overwrites) or "batch_norm" in ran.op.__name__
        ordinary &= ran.kernel is not None and not traits_of(ran.op).varies
        record.ops.append(
            Executed(
                ran.op, reads, makes, overwrites, ran.cost, ran.flops, self._module(),
                self.made.bytes, _draws(ran), not ordinary,
            )
        )  # fmt: skip
        record.results.append(described(ran.result, ran.operands) if ordinary else None)

    def finish(self, passed_on: Iterable[Any]) -> Record:
        """An `empty` that no op wrote was a hidden kernel's, which may have read anything.

        A storage that is alive, and not `passed_on` to autograd or the caller, is in some cache.
        """
        for number, (position, alive) in self._blank.items():
            self.record.hidden_writes.add(number)
            self.record.ops[position] = self.record.ops[position]._replace(reads=alive - {number})
        self.record.is_opaque |= bool(self._blank or self.record.hidden_reads)
        alive = frozenset(self._numbers[key] for key in self.made.sizes if key in self._numbers)
        self.record.hidden_reads += ((number, 0) for number in alive - self.numbers(passed_on))
        return self.record

    def _module(self) -> str:
        name = ""
        frame: Any = sys._getframe(1)
        while frame and (module := compat.calling_module(frame)) is not self._block:
            name, frame = (
                self._names.get(module, name) if module is not None else name,
                frame.f_back,
            )
        return name


class _RawAccess(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._record, self._numbers = recorder.record, recorder.numbers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _RAW_ACCESS and not torch.compiler.is_compiling():
            self._record.hidden_reads += ((n, len(self._record.ops)) for n in self._numbers(args))
        return func(*args, **(kwargs or {}))


def _draws(ran: Ran) -> bool:
    """Attention's kernels are tagged as random, even with no dropout."""
    if not traits_of(ran.op).is_random:
        return not isinstance(ran.op, torch_compat.OpOverload) or ran.op.namespace != "aten"
    return bool(compat.named_argument(ran.op, "dropout_p", ran.args, ran.kwargs) != 0)
