"""One kind of block under the eager executor: what is known of it, and its calls."""

import gc
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.multiprocessing.reductions import StorageWeakRef

from acsolve.core.errors import AcsolveError
from acsolve.planning.solving import Solve
from acsolve.pytorch import compat as torch_compat
from acsolve.pytorch.costs.models import Cost
from acsolve.pytorch.executors.eager.collectives import Collective
from acsolve.pytorch.executors.eager.levels import Levels
from acsolve.pytorch.executors.eager.profile import Profile, saved_bytes
from acsolve.pytorch.executors.eager.record import Recorder, Watcher
from acsolve.pytorch.executors.eager.replay import Following, Shortcut, Whole
from acsolve.pytorch.regions import backward, compat
from acsolve.pytorch.regions.calls import Diverged, RegionCall
from acsolve.pytorch.regions.checksums import checksum, differing
from acsolve.pytorch.regions.measurement import LOOSENESS, Measurement
from acsolve.pytorch.regions.meter import Guard, Mode
from acsolve.pytorch.regions.signature import Signature, tensors_among
from acsolve.pytorch.regions.slots import Level, Slot
from acsolve.pytorch.regions.storages import PLAIN, storages, storages_on
from acsolve.pytorch.regions.trace import gradient_bytes

_MOST_SIZES = 32  # at which one kind of block is remembered
_NEGLIGIBLE = 0.01  # of the saved bytes


class EagerRegion:
    """Blocks of the same classes, weights and hooks, called with the same kinds of argument."""

    def __init__(self, cost: Cost, solve: Solve | None, note: str = "") -> None:
        self.cost, self.solve, self.note = cost, solve, note
        self.is_watched = False  # whether each call needs a `Watcher`
        self.varies = False  # whether the data decides its sizes
        self._profiles: list[Profile] = []
        self._blocks = weakref.WeakSet[nn.Module]()

    def is_new(self, block: nn.Module) -> bool:
        """Whether this is asked of `block` for the first time."""
        is_new = block not in self._blocks
        self._blocks.add(block)
        return is_new

    def profile_for(self, signature: Signature) -> Profile | None:
        most = LOOSENESS * signature.volume
        found = (
            x
            for x in self._profiles
            if x.signature.volume <= most and x.signature.covers(signature)
        )
        return min(found, key=lambda profile: profile.signature.volume, default=None)

    def remember(self, profile: Profile) -> None:
        self._profiles = [*self._profiles[1 - _MOST_SIZES :], profile]


class EagerCall(RegionCall):
    """A call of a block, which can go down through the levels of its profile."""

    profile: Profile

    def __init__(
        self,
        block: nn.Module,
        forward: Callable[..., Any],
        arguments: tuple[Sequence[Any], dict[str, Any]],
        device: torch.device,
        keeper: Any,
    ) -> None:
        super().__init__(type(block).__name__, forward, arguments, [block, forward], device, keeper)
        self.block, self.signature = block, Signature.of(arguments, len(self.inputs))
        weights = [x for x in self.state.own if x.requires_grad]
        self.arguments: list[Tensor] = [*(x.tensor for x in self.inputs), *weights]
        self.is_like = True  # whether it saved what its profile's call did
        self._recorder: Recorder | None = None
        self._collectives: list[Collective] = []
        self._levels: Sequence[Level] | None = None

    @property
    def kind(self) -> Hashable:
        """Equal for calls that are likely to do the same, at whatever size."""
        modules = self.state.modules
        hooks = (
            (place, getattr(hook, "__code__", type(hook)))
            for place, module in enumerate(modules)
            for hook in compat.hooks_on(module)
        )
        return (
            self.signature.kind,
            self.state.modes,
            bool(self.obstacle),
            *((type(module), module.training) for module in modules),
            *((x.shape, x.dtype, x.requires_grad) for x in self.state.own),
            *hooks,
        )

    def run_as(self, region: EagerRegion, guard: Guard | None, args: Any, kwargs: Any) -> Any:
        """The first run, which is recorded if `region` has no profile for these sizes."""
        profile, start = region.profile_for(self.signature), torch_compat.autograd_clock()
        watching, exchanges = (self, region.cost, guard), compat.collectives_so_far()
        # One block may talk to other ranks where the others of its kind do not.
        is_watched = (exchanges is not None and region.is_new(self.block)) or region.is_watched
        watcher = Watcher(*watching) if is_watched else None
        with ExitStack() as stack:
            if profile is None:
                watcher = self._recorder = Recorder(self.block, *watching)
                stack.enter_context(self._recorder.functions)
            if watcher:
                stack.enter_context(compat.pushed(watcher))
                stack.callback(setattr, watcher, "call", None)
            result = self.run(args, kwargs)
        if watcher:
            last = max(
                (n for n, form in enumerate(self.saved.forms) if form.group is not None), default=-1
            )
            self._collectives = [x for x in watcher.collectives if x.saves_before <= last]
            self.can_finish = len(self._collectives) == len(watcher.collectives)
            watcher.collectives.clear()
            region.is_watched |= watcher.is_needed
            region.varies |= watcher.varies
        elif not self.repeats_collectives and compat.collectives_so_far() != exchanges:
            self.obstacle, region.is_watched = "it has begun to run a collective", True
            self._count()
            if guard:
                guard.has_exchanged = True
        if profile is None:
            region.remember(profile := self._profiled(region, tensors_among(result), start))
        if missing := profile.slots.returned.keys() - self.saved.returned.keys():
            profile = profile.without(frozenset(missing))  # the recorded block returns more
        region.is_watched |= profile.kept > _NEGLIGIBLE * profile.saved or bool(self.was_surprised)
        region.is_watched |= self.state.has_large_buffers
        if any(map(torch_compat.accumulation_hooks, self.arguments)):
            # An optimizer in backward may step a weight before any slot has been read.
            begin = weakref.WeakMethod(self.begin_backward)
            for node, _ in backward.edges_of(tensors_among(result)):
                node.register_prehook(lambda _: (alive := begin()) and alive())
        self.profile, self.cost, self._recorder = profile, profile.levels.lowest.cost, None
        self.is_like = len(self.forms) == len(profile.forms) and all(
            (a.dtype, a.group) == (b.dtype, b.group) and a.size <= b.size
            for a, b in zip(self.forms, profile.forms, strict=True)
        )
        self.arguments = []
        return result

    def reclaim(self) -> list[UntypedStorage]:
        """Attention's weights are often saved, returned and dropped."""
        if not self.saved.returned or self.obstacle or self.shipment.is_sent or self.is_busy:
            return []
        slots, found = self.slots(), dict[int, UntypedStorage]()
        for place, group in self.saved.returned.items():
            held = [x.tensor for x in slots if self.saved.forms[x.number].group == group]
            if held and type(held[0]) in PLAIN:
                for storage in storages(held).values():
                    found |= {place: storage} if compat.owners(storage) == len(held) else {}
        if found:
            was_lowest = self.reached and not self.held
            self.saved = self.saved.without(found)
            self.profile = self.profile.without(frozenset(found))
            self.forms, self.cost = self.saved.own(), self.profile.levels.lowest.cost
            self._levels, self.depth = None, 0
            self.lower_fully() if was_lowest else self._count()
        return list(found.values())

    @property
    def excess(self) -> int:
        """The bytes that its backward may take beyond what its lowest plan says."""
        return self.profile.excess + 2 * max(0, saved_bytes(self.forms) - self.profile.saved)

    def levels(self) -> Sequence[Level]:
        if self._levels is None:
            stepwise = self.is_like and not self.repeats_collectives
            self._levels = self.profile.levels.all if stepwise else super().levels()
        return self._levels

    def whole_run_mode(self) -> Mode | None:
        return Whole(self._collectives) if self._collectives else None

    def shortcut(self) -> bool:
        levels, slots = self.profile.levels, self.slots()
        if not (self.is_like and levels.has_shortcuts and self.held):
            return False
        shapes = tuple(form.shape for form in self.forms)
        try:
            if shapes in self.profile.results:
                return self._skipping(self.profile.results[shapes], slots)
            # The first call at a new size runs whole, which shows what the others can leave out.
            self.empty_all()
            if not self.rerun(mode := Following(levels.record, self._collectives)):
                known = list(self.profile.results.items())[-_MOST_SIZES:]
                self.profile.results = dict([*known, (shapes, mode.results)])
                return True
        except Diverged:
            pass
        levels.distrust(())
        return False

    def _skipping(self, results: Sequence[Any], slots: Sequence[Slot]) -> bool:
        levels, record = self.profile.levels, self.profile.levels.record
        held = {slot.number: slot.tensor for slot in slots if slot.tensor is not None}
        needed = levels.needed(
            frozenset(slot.number for slot in slots).difference(held), frozenset(held)
        )
        found = {record.saves[number][0]: x for number, x in held.items()}
        answers = {n: found[n] for n in needed.answers}
        del found, held
        before = {n: checksum(x) for n, x in answers.items()} if record.is_opaque else {}
        memory = {n: s for n, x in answers.items() for s in storages([x]).values()}
        mode = Shortcut(record, self._collectives, results, needed.ops, memory)
        try:
            failed = bool(self.rerun(mode))
        except Diverged:
            failed = True
        noise = list(map(StorageWeakRef, mode.noise.values()))
        mode.noise.clear()
        if not failed and _is_kept(noise):
            levels.distrust(())
            raise AcsolveError(
                f"{self.name} was run again in part to save memory, and kept a tensor that it had "
                "never kept before, which then was not computed: use backend='aot_eager'"
            )
        if (overwritten := differing(before, {n: checksum(answers[n]) for n in before})) or failed:
            levels.distrust(overwritten)
            self.trust(before, record.saves)
        return not (overwritten or failed)

    def trust(self, checksums: Any, saves: Sequence[tuple[int | None, int]]) -> None:
        """The held tensors may have been spoiled, so their checksums are those from before."""
        for (number, _), form in zip(saves, self.forms, strict=True):
            if number in checksums and form.group is not None:
                self._checksums.setdefault(form.group, checksums[number])

    def _pack(self, tensor: Tensor) -> Slot:
        if self._recorder:
            self._recorder.saved(tensor)
        return super()._pack(tensor)

    def _profiled(self, region: EagerRegion, results: list[Tensor], start: int) -> Profile:
        recorder = self._recorder
        assert recorder is not None
        record = recorder.finish([*results, *(slot.tensor for slot in self.slots())])
        alive = dict(recorder.made.sizes)
        in_slots = (
            storages_on(self.device, (slot.tensor for slot in self.slots())).keys() - self.reads
        )
        own = [storages_on(self.device, [x]).keys() - self.reads for x in results]
        returned = {
            key: self.keeper.tally.add(s)
            for key, s in storages_on(self.device, results).items()
            if key not in self.reads
        }
        saved = {key: self.keeper.tally.sizes[key] for key in in_slots}
        kept = sum(size for key, size in alive.items() if key not in saved and key not in returned)
        sizes = tuple(sum(returned.pop(key, 0) for key in keys) for keys in own)
        read_back = frozenset(place for place, keys in enumerate(own) if keys & in_slots)
        levels = Levels(record, self.forms, region.solve)
        peak, predicted = recorder.peak.measured(), None
        unseen = sum(size for key, size in saved.items() if key not in alive)
        peak += unseen
        if nodes := backward.history(
            (x.grad_fn for x in results), range(start, torch_compat.autograd_clock()).__contains__
        ):
            predicted = backward.predict(
                nodes, backward.edges_of(results), saved, recorder, region.cost
            )
            outside = kept + saved_bytes(self.forms) * self.is_enclosed
            predicted = predicted._replace(
                peak=predicted.peak + outside, peak_keeping=predicted.peak_keeping + outside
            )
            record.is_opaque |= any(map(compat.function_of, nodes))
        trained = [x for x in results if x.requires_grad]
        rerun = levels.most_alive + sum(map(gradient_bytes, trained))
        gradients = tuple(gradient_bytes(x) if x.requires_grad else None for x in self.arguments)
        obstacle = "" if self.is_enclosed else self.obstacle
        notes = [f"{self.name} runs eagerly: {region.note}"] * bool(region.note)
        notes += [f"{self.name} is not recomputed: {self.obstacle}"] * bool(self.obstacle and nodes)
        measurement = Measurement(
            self.name,
            peak,
            sizes,
            read_back,
            gradients,
            predicted,
            rerun,
            bool(nodes),
            tuple(notes),
        )
        is_exact = (
            (predicted is None or predicted.is_exact) and len(trained) < 2 and not self.is_enclosed
        )
        profile = Profile(self.signature, measurement, levels, self.saved, kept, obstacle, is_exact)
        profile.results[tuple(form.shape for form in self.forms)] = record.results
        return profile


def _is_kept(storages: Sequence[StorageWeakRef]) -> bool:
    if not all(storage.expired() for storage in storages):
        gc.collect()  # it may only be in a cycle
    return not all(storage.expired() for storage in storages)
