"""The trace of one call to a step: its calls to regions, and the eager code between them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from acsolve.core.step import UNCOMPILED, Call, Indices, Shared, StepGraph
from acsolve.planning.plan import Plan
from acsolve.pytorch import compat as torch_compat
from acsolve.pytorch.costs.models import Cost
from acsolve.pytorch.fx.values import allocated
from acsolve.pytorch.regions import backward, compat
from acsolve.pytorch.regions.backward import Edge
from acsolve.pytorch.regions.deferred import held_by
from acsolve.pytorch.regions.measurement import LOOSENESS, Measurement, Part
from acsolve.pytorch.regions.meter import Guard, Meter
from acsolve.pytorch.regions.storages import GATHERED, parts, storages

# A storage, by a weak reference that also keeps its address from being used again. A weight goes
# by its own identity, since many may lie in one storage.
Identity = StorageWeakRef | int

# Marks the storage of a weight's copy, which is not the step's, with a list of the writes to it.
STREAMED = "acsolve_streamed"

_MOST_KNOWN = 32  # measurements of the code at one place in the step


class Gradient(NamedTuple):
    """Of a leaf that the step trains."""

    size: int
    is_missing: bool  # its `.grad` is None
    has_hooks: bool  # that run once it is accumulated
    is_parameter: bool


@dataclass(frozen=True, eq=False)
class EagerCode:
    """The code between two regions. It is measured, and never recomputed."""

    measurement: Measurement
    part: Part
    figures: tuple[int, ...]  # by which it is compared with another run of the same code

    def plan(self, kept: tuple[bool, ...], keeps_weights: bool) -> Plan:
        return self.measurement.plan((self.part,), kept, keeps_weights)


@dataclass
class _Stretch:
    """The same while the step runs."""

    meter: Meter
    start: int  # on autograd's clock
    stop: int = 0
    made: dict[int, tuple[StorageWeakRef, int]] = field(default_factory=dict)  # alive at its end


@dataclass
class _Entry:
    visit: Any
    arguments: Indices = ()
    results: Indices = ()


@dataclass(frozen=True)
class Traced:
    """A finished trace. Call `i` of `step` names graph `i`, and is `visits[i]`."""

    step: StepGraph
    visits: tuple[Any, ...]  # an `EagerCode`, or what `Trace.add` was given
    gradients: dict[int | None, Gradient]  # by the index of the shared tensor
    is_exact: bool  # whether no eager code is counted at a larger size, or by an estimate
    varies: bool  # whether the data decided a size in the eager code
    is_borrowed: bool = False  # whether it is counted at a larger size

    def uses(self) -> Counter[int | None]:
        """For each leaf, the number of calls that give it a gradient."""
        return Counter(
            x for call in self.step.calls for x in set(call.arguments) if x in self.gradients
        )


class Trace:
    """A context, inside which the step runs. Calls to regions go in `paused`."""

    def __init__(
        self,
        device: torch.device,
        cost: Cost,
        guard: Guard | None = None,
        known: dict[object, list[EagerCode]] | None = None,
    ) -> None:
        """`known` has measurements from earlier traces, and gains this one's."""
        self._device, self._cost, self._guard = device, cost, guard
        self._known = {} if known is None else known
        self._entries: list[_Entry] = []
        self._index: dict[Identity, int] = {}
        self._gradients: dict[int | None, Gradient] = {}
        self._watched: dict[StorageWeakRef, int] = {}  # the storages that have not been freed
        self._last_call: dict[int, int] = {}  # of those that have
        self._in_plans: set[int | None] = set()  # alive for as long as some plan says
        self._taken: list[Edge] = []  # where gradients will leave the regions
        self._given: dict[Edge, int | None] = {}  # and where they will enter them
        self._streamed: dict[int, int] = {}  # the call that each copy of a weight is for
        self._is_exact, self._is_borrowed, self.varies = True, False, False

    def __enter__(self) -> None:
        meter = Meter(self._device, self._cost, self._guard)
        self._stretch = _Stretch(meter, torch_compat.autograd_clock())
        compat.push_mode(meter)

    def __exit__(self, *_: object) -> None:
        compat.pop_mode()
        stretch = self._stretch
        stretch.stop = torch_compat.autograd_clock()
        self.varies |= stretch.meter.varies
        for storage in stretch.meter.made.alive():
            size = allocated(storage.nbytes(), self._device)
            if self._guard:
                self._guard.track(storage)  # FSDP frees a storage by resizing it
            stretch.made[compat.address(storage)] = StorageWeakRef(storage), size
        # Compiling moves autograd's clock too.
        if stretch.meter.largest or (stretch.meter.has_run and stretch.stop > stretch.start):
            made = self._indices(key for key, _ in stretch.made.values())
            self._entries.append(_Entry(stretch, (), made))

    @property
    def has_entries(self) -> bool:
        """Whether anything has run."""
        return bool(self._entries)

    @property
    def can_pause(self) -> bool:
        """Not inside a region, nor while the step's own code has put a mode above the meter."""
        return compat.current_mode() is self._stretch.meter

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.__exit__()
        self._note_freed()
        try:
            yield
        finally:
            self.__enter__()

    def add(self, visit: object, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        """Note a region that has run."""
        indices = self._tensors(arguments)
        self._in_plans.update(indices)
        for index, x in zip(indices, arguments, strict=True):
            if index is not None and any(STREAMED in vars(s) for s in storages([x]).values()):
                self._streamed[index] = len(self._entries)
        self._taken += backward.edges_of(arguments)
        self._entries.append(_Entry(visit, indices, self._tensors(results)))
        saved = {
            key for node, _ in backward.edges_of(results) for key in backward.saved_storages(node)
        }
        for result, index in zip(results, self._entries[-1].results, strict=True):
            self._given.update(dict.fromkeys(backward.edges_of([result]), index))
            self._in_plans.update([index] * (not saved.isdisjoint(storages([result]))))

    def let_go(self, storage: UntypedStorage) -> None:
        """The caller holds this result no longer, though its region may."""
        if (index := self._watched.pop(StorageWeakRef(storage), None)) is not None:
            self._last_call[index] = len(self._entries) - 1

    def finished(self, results: Sequence[Tensor]) -> Traced:
        """The whole step, which has returned `results`, or has been stopped and has none."""
        self._note_freed()
        trained = [x for x in results if x.requires_grad]
        losses = [x for x in trained if x.numel() == 1] or trained
        seeds = [*self._taken, *backward.edges_of(losses)]
        returned = list(held_by(results))
        stretches = [x for x in self._entries if isinstance(x.visit, _Stretch)]
        if stretches:
            roots = (node for node, _ in (*seeds, *backward.edges_of(trained)))
            spans = [range(x.visit.start, x.visit.stop) for x in stretches]
            nodes = backward.history(roots, lambda at: any(at in span for span in spans))
            # A later stretch may send a gradient straight to an earlier one.
            for place, entry in reversed(list(enumerate(stretches))):
                own = [node for node in nodes if torch_compat.made_at(node) in spans[place]]
                entry.visit = self._measured(entry, place, own, seeds, storages(returned))
                seeds += (
                    edge for node in own for edge in node.next_functions if edge[0] not in own
                )
        # A tensor that is still alive, and not for backward's sake, is the caller's.
        released = self._in_plans - set(self._tensors(returned))
        last_call = dict.fromkeys(released, len(self._entries) - 1) | self._last_call
        shared = (
            # A copy's gradient leaves with its call, as that of any tensor which is made for one.
            Shared(1, self._streamed[index])
            if index in self._streamed
            else Shared(0, last_call.get(index) if isinstance(key, StorageWeakRef) else None)
            for key, index in self._index.items()
        )
        calls = (Call(place, x.arguments, x.results) for place, x in enumerate(self._entries))
        # `backward()` starts from a 1 for each loss, which lives until it ends.
        sizes = [gradient_bytes(x) for x in losses if x.numel() == 1]
        ones = sum(sizes if results else [allocated(4, self._device)]) * bool(stretches)
        step = StepGraph(tuple(calls), tuple(shared), ones)
        visits = [x.visit for x in self._entries]
        self._taken, self._given = [], {}  # nodes, which keep the step's tensors alive
        flags = self._is_exact, self.varies, self._is_borrowed
        return Traced(step, tuple(visits), self._gradients, *flags)

    def _measured(
        self,
        entry: _Entry,
        place: int,
        nodes: list[Any],
        seeds: list[Edge],
        returned: Iterable[int],
    ) -> EagerCode:
        """Find a stretch's arguments, and its measurement or an earlier one that covers it."""
        stretch: _Stretch = entry.visit
        meter, inside = stretch.meter, set(nodes)
        saved = {key for node in nodes for key in backward.saved_storages(node)}
        made = {key: size for key, (weak, size) in stretch.made.items() if not weak.expired()}
        others = {i for key, i in self._watched.items() if key.cdata in saved - made.keys()}
        sizes: dict[int | None, int | None] = dict.fromkeys(sorted(others))
        for edge in (edge for node in nodes for edge in node.next_functions):
            if hasattr(edge[0], "variable"):
                [index] = self._tensors([edge[0].variable])
                sizes[index] = gradient_bytes(edge[0].variable)
            elif edge in self._given and edge[0] not in inside:
                shape, dtype = backward.form_of(edge, meter)
                sizes[self._given[edge]] = torch.Size(shape).numel() * dtype.itemsize
        entry.arguments = tuple(sizes)
        read_back = frozenset(i for i, key in enumerate(stretch.made) if key in saved & made.keys())
        self._in_plans.update(others, (entry.results[i] for i in read_back))

        results = tuple(size for _, size in stretch.made.values())
        figures = (meter.peak.without_scratch, *results, *(size or 0 for size in sizes.values()))
        form = place, len(nodes), read_back, len(results), len(others)
        known = self._known.setdefault((*form, *(x is None for x in sizes.values())), [])
        covering = (x for x in known if _covers(x.figures, figures))
        if (code := min(covering, key=lambda x: x.figures, default=None)) is None:
            # What the caller holds is not freed when its node has run.
            freed = {key: made[key] for key in saved & made.keys() - set(returned)}
            predicted = backward.predict(nodes, seeds, freed, meter, self._cost) if nodes else None
            if predicted:
                held = sum(results[i] for i in read_back) - sum(freed.values())
                peaks = predicted.peak + held, predicted.peak_keeping + held
                predicted = predicted._replace(peak=peaks[0], peak_keeping=peaks[1])
            peak, gradients = meter.peak.measured(), tuple(sizes.values())
            measurement = Measurement(
                UNCOMPILED,
                peak,
                results,
                read_back,
                gradients,
                predicted,
                trains=False,
                held_arguments=len(others),
            )
            known.append(code := EagerCode(measurement, Part("", meter.cost, meter.flops), figures))
            del known[:-_MOST_KNOWN]
        predicted = code.measurement.backward
        self._is_borrowed |= code.figures != figures
        self._is_exact &= code.figures == figures and (predicted is None or predicted.is_exact)
        return code

    def _tensors(self, values: Sequence[Any]) -> Indices:
        indices = self._indices(map(_identity, values))
        for index, x in zip(indices, values, strict=True):
            if index is not None and index not in self._gradients and x.requires_grad and x.is_leaf:
                hooks, is_parameter = (
                    torch_compat.accumulation_hooks(x),
                    isinstance(x, torch.nn.Parameter),
                )
                self._gradients[index] = Gradient(
                    gradient_bytes(x), x.grad is None, bool(hooks), is_parameter
                )
        return indices

    def _indices(self, keys: Iterable[Identity | None]) -> Indices:
        found = []
        for key in keys:
            if key is not None and key not in self._index:
                self._index[key] = len(self._index)
                if isinstance(key, StorageWeakRef):
                    self._watched[key] = self._index[key]
            found.append(None if key is None else self._index[key])
        return tuple(found)

    def _note_freed(self) -> None:
        for key in [key for key in self._watched if key.expired()]:
            self._last_call[self._watched.pop(key)] = len(self._entries) - 1


def gradient_bytes(tensor: Tensor) -> int:
    """Of a sharded tensor, this rank's part."""
    if GATHERED in vars(tensor):
        return int(vars(tensor)[GATHERED])
    return sum(allocated(x.numel() * x.itemsize, x.device) for x in parts([tensor]))


def _covers(known: Sequence[int], figures: Sequence[int]) -> bool:
    return known[0] <= LOOSENESS * figures[0] and all(map(int.__ge__, known, figures))


def _identity(value: object) -> Identity | None:
    if not isinstance(value, Tensor):
        return None
    if torch_compat.is_parameter(value) or (part := next(parts([value]), None)) is None:
        return id(torch_compat.base_of(value))
    return StorageWeakRef(part.untyped_storage())
