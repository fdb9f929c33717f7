"""One call of a region, whose saved tensors are in slots that can be emptied before backward.

A call keeps its inputs and its `State`, so backward can run it again to fill the slots. That lets
a plan be lowered after it has run, down to ordinary checkpointing.
"""

import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import saved_tensors_hooks

from acsolve.core.errors import AcsolveError, PlanWarning
from acsolve.pytorch import compat as torch_compat
from acsolve.pytorch.fx.values import allocated
from acsolve.pytorch.regions import compat
from acsolve.pytorch.regions.checksums import Checksum, checksum, differing
from acsolve.pytorch.regions.meter import Mode, unmetered
from acsolve.pytorch.regions.parcels import Shipment
from acsolve.pytorch.regions.signature import tensors_among
from acsolve.pytorch.regions.slots import Form, Input, Level, Saved, Slot
from acsolve.pytorch.regions.state import State
from acsolve.pytorch.regions.storages import Tally, storages, storages_on

CHANGED_UNSEEN = (
    "Between forward and backward, something that it reads has changed unseen, as through `.data`"
)
_OVERWRITTEN = (
    "one of the variables needed for gradient computation has been modified by an inplace operation"
)


class Keeper(Protocol):
    """Whoever keeps the limit, as a call sees it."""

    tally: Tally  # the step's memory

    def track(self, storage: UntypedStorage) -> None:
        """Count this memory as the step's."""

    def before_write(self, tensor: Tensor) -> None:
        """This tensor, which earlier calls may have read, is about to be overwritten."""

    def before_backward(self, call: "RegionCall") -> None:
        """Make room for this call's backward."""

    def recover(self) -> bool:
        """The device has run out of memory. Whether any has now been freed."""


class Diverged(Exception):
    """A second run did something that the first did not."""


class RegionCall:
    """Its slots are emptied all at once. A subclass may know of levels between."""

    is_traced = False
    repeats_collectives = False  # and so is run again once by every rank, or by none

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        arguments: tuple[Sequence[Any], dict[str, Any]],
        roots: Iterable[Any],
        device: torch.device,
        keeper: Keeper,
    ) -> None:
        """`roots` are what the function uses besides its arguments, such as its module."""
        self.name, self.function, self.device, self.keeper = name, function, device, keeper
        leaves, self._layout = torch_compat.tree_flatten(arguments)
        inputs = {id(x): Input(x) for x in leaves if isinstance(x, Tensor)}
        self._leaves = [inputs[id(x)] if isinstance(x, Tensor) else x for x in leaves]
        self.inputs = list(inputs.values())
        self.state = State([*roots, *(x for x in leaves if not isinstance(x, Tensor))], [device])
        self.reads = set(storages([*(x.tensor for x in self.inputs), *self.state.tensors]))
        self.forms: list[Form] = []
        self.saved = Saved((), {})
        self.obstacle = self.state.obstacle  # why it cannot run again, if it cannot
        self.cost = self.backward_bytes = 0  # of running it again; and beside what it holds
        self.again_bytes = 0  # the peak of a step that is this call alone, if it runs again
        self.held = 0  # the bytes that emptying all of its slots would free
        self.reached: list[Level] = []  # each level that it has gone down to
        self.depth = 0  # in its levels
        self._price: float | None = None
        self.resume: Callable[[], None] | None = None  # to call before its backward
        self.is_running, self.in_backward = True, False
        self.is_fleeting = False  # whether each slot is emptied as soon as backward has read it
        self.differentiates = False  # whether it runs a backward of its own, inside its forward
        self._slots: list[weakref.ref[Slot]] = []
        self.shipment = Shipment(self.inputs, self._slots, self.reads, keeper.tally)
        self._groups: dict[int, int] = {}  # by the address of a storage that the call has made
        self._emptied: set[int] = set()  # groups
        self._checksums: dict[int, Checksum | None] = {}  # by group
        self.checksums_of_results: dict[int, Checksum | None] = {}
        self._outer_hooks = compat.saving_hooks()
        self.is_enclosed = self._outer_hooks is not None
        self.was_surprised = False  # by a write of which it had no copy
        self.can_finish = True  # whether a second run may go on past its last slot
        if self.is_enclosed:
            self.obstacle = "the model's own code checkpoints it, or has hooks on what it saves"

    # The first run

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with saved_tensors_hooks(self._pack, _unpack):
            result = self.function(*args, **kwargs)
        self.is_running = False
        self.state.close()
        results = tensors_among(result)
        keys = ((place, key) for place, x in enumerate(results) for key in storages([x]))
        self.saved = Saved(self.forms, {i: self._groups[k] for i, k in keys if k in self._groups})
        self.forms = self.saved.own()
        if not self.obstacle and (self._changed() or self.state.changed()):
            self.obstacle = "it overwrites an input or a tensor of its own"
            self.was_surprised = True
        if not self.obstacle:
            self.checksums_of_results = dict(enumerate(map(checksum, results)))
        self._count()
        return result

    def undo(self) -> bool:
        """After a first run that failed, put back what it changed, if that can be done."""
        rewritten = any(x.requires_grad and self.state.has_kept(x.tensor) for x in self.inputs)
        if self.state.obstacle or self._outer_hooks or rewritten or self._changed():
            return False
        self.state.restore()
        return True

    def before_write(self, tensor: Tensor) -> None:
        """Copy a tensor that a second run would read, since it is about to be overwritten."""
        for copy in self.state.keep(tensor) if not self.obstacle else ():
            self.keeper.track(copy)

    def _pack(self, tensor: Tensor) -> Slot:
        number, group, size = len(self.forms), None, 0
        for key, storage in storages_on(self.device, [tensor]).items():
            if key not in self.reads:
                holder = self._slots[self._groups[key]]() if key in self._groups else None
                if holder is None or holder.tensor is None:  # else the address is a new storage's
                    self._groups[key] = number
                group, size = self._groups[key], allocated(storage.nbytes(), self.device)
                self.keeper.track(storage)
        shape = torch.Size(()) if tensor.is_nested else tensor.shape
        self.forms.append(Form(shape, tensor.dtype, group, size, tensor.requires_grad))
        slot = Slot(self, number, tensor)
        self._slots.append(weakref.ref(slot))
        if self._outer_hooks:
            slot.packed, slot.tensor = self._outer_hooks[0](tensor), None
        return slot

    # Lowering

    @property
    def is_busy(self) -> bool:
        return self.is_running or self.in_backward

    def levels(self) -> Sequence[Level]:
        return (self.lowest_level(),)

    def lowest_level(self) -> Level:
        everything = (number for number, form in enumerate(self.forms) if form.group is not None)
        return Level(frozenset(everything), self.cost)

    def price(self) -> float | None:
        """What going down a level costs for each byte. None if it cannot."""
        if self.obstacle or self.is_busy or self.shipment.is_sent:
            return None
        if self._price is None and self.held:
            levels = self.levels()
            paid = levels[self.depth - 1].cost if self.depth else 0
            steps = ((x.cost - paid, self._bytes(x.emptied)) for x in levels[self.depth :])
            self._price = next((max(0, cost) / freed for cost, freed in steps if freed), None)
        return self._price

    def cheaply_held(self) -> int:
        """The bytes that it could give up at little cost."""
        levels = self.levels() if self.price() is not None else ()
        return max((self._bytes(level.emptied) for level in levels if level.is_cheap), default=0)

    def lower(self) -> int:
        """Go down to the next level that frees something, and give those bytes."""
        if not self.depth and self._changed():
            self.obstacle = "an input or a weight has been overwritten since it ran"
        levels, freed = () if self.obstacle or self.shipment.is_sent else self.levels(), 0
        while not freed and self.depth < len(levels):
            freed = self._empty(levels[self.depth].emptied)
            self.reached.append(levels[self.depth])
            self.depth += 1
        self._count()
        return freed

    def lower_fully(self) -> None:
        """To ordinary checkpointing, without working out the levels between."""
        if not self.obstacle:
            self.reached.append(lowest := self.lowest_level())
            self._empty(lowest.emptied)
            self._count()

    def reclaim(self) -> list[UntypedStorage]:
        """Have the saved results that its caller has dropped count as its own. Gives those."""
        return []

    def after_backward(self) -> bool:
        """Whether autograd has retained any of its slots, which can then be emptied again."""
        was_fleeting, self.in_backward, self.is_fleeting = self.is_fleeting, False, False
        self.lower_fully() if was_fleeting else self._count()
        return bool(self.slots())

    def slots(self) -> list[Slot]:
        """Those that autograd still holds."""
        return [slot for reference in self._slots if (slot := reference()) is not None]

    def _count(self) -> None:
        full = (slot.number for slot in self.slots() if slot.tensor is not None)
        self.held, self._price = 0 if self.obstacle else self._bytes(full), None

    def _bytes(self, numbers: Iterable[int]) -> int:
        forms = (self.forms[number] for number in numbers)
        sizes = {x.group: x.size for x in forms if x.group not in self._emptied}
        return sum(size for group, size in sizes.items() if group is not None)

    def _empty(self, numbers: Collection[int]) -> int:
        slots = self.slots()
        groups = {self.forms[number].group for number in numbers} - self._emptied - {None}
        # Autograd raises if backward needs a tensor that was overwritten, and so must this.
        groups -= {self.forms[slot.number].group for slot in slots if slot.is_overwritten}
        chosen = [slot for slot in slots if self.forms[slot.number].group in groups]
        freed = self._bytes(slot.number for slot in chosen)
        for slot in chosen:
            group = self.forms[slot.number].group
            assert group is not None
            self._emptied.add(group)
            self._clear(slot, group)
        return freed

    def _clear(self, slot: Slot, group: int) -> None:
        if group not in self._checksums:
            self._checksums[group] = checksum(slot.tensor)
        slot.tensor = None

    def _changed(self) -> bool:
        inputs = (x for x in self.inputs if x.is_overwritten)
        own = set(map(id, self.state.own))
        return any(not self.state.has_kept(x.tensor) for x in inputs) or any(
            id(x) in own for x in self.state.changed()
        )

    # The host

    def let_go(self) -> int:
        """Free what its shipment has sent, and give those bytes."""
        freed = self.shipment.let_go()
        self._count()
        return freed

    def _take_back(self) -> None:
        if self.shipment.is_sent:
            self.shipment.hand_back()
            self._count()

    # The second run

    def begin_backward(self) -> None:
        """Fill the slots at once, while all that it holds can spare ops, and no gradients wait."""
        if self.resume:
            self.resume()
        if not (self.is_busy or self._outer_hooks):
            self.in_backward = True
            self.keeper.before_backward(self)
            self._take_back()
            if any(slot.tensor is None for slot in self.slots()):
                self._refill()

    def unpack(self, slot: Slot) -> Tensor:
        if torch_compat.in_backward() and not compat.faking():
            self.begin_backward()
        if self._outer_hooks:
            if compat.faking():
                form = self.forms[slot.number]
                with unmetered():  # what the second run makes is counted apart
                    return torch.empty(form.shape, dtype=form.dtype, device=self.device)
            return self._outer_hooks[1](slot.packed)  # type: ignore[no-any-return]
        self.differentiates |= self.is_running
        self._take_back()
        if slot.tensor is None:
            self._refill()
        if slot.is_overwritten:  # hooks turn autograd's own check off
            raise RuntimeError(f"{_OVERWRITTEN}: a tensor that {self.name} saved")
        tensor = slot.tensor
        assert tensor is not None
        if self.is_fleeting and (group := self.forms[slot.number].group) is not None:
            self._clear(slot, group)
        return tensor

    @property
    def stops_early(self) -> bool:
        """Whether it may end at its last slot. A compiled forward saves everything at its end."""
        return not (self.is_traced or self.repeats_collectives)

    def shortcut(self) -> bool:
        """Fill the empty slots with less than a whole run, if there is a way. Whether it did."""
        return False

    def whole_run_mode(self) -> Mode | None:
        """A mode under which all of the region runs again."""
        return None

    def empty_all(self) -> None:
        self._empty(range(len(self.forms)))
        self._count()

    def _refill(self) -> None:
        if self._changed():
            raise RuntimeError(f"{_OVERWRITTEN}: an input or a weight of {self.name}")
        try:
            if not self.shortcut():
                self._run_whole()
        except Diverged as cause:
            raise AcsolveError(
                f"{self.name} was run again to save memory, and {cause}. {CHANGED_UNSEEN}"
            ) from None
        self._emptied.clear()
        self.depth = 0

    def _run_whole(self) -> None:
        self.empty_all()
        wrong = self.rerun(self.whole_run_mode())
        if wrong and self.stops_early:
            if not self.can_finish:
                raise Diverged("gave other activations")
            # Padding that no kernel writes differs too, and then the results do not.
            self.empty_all()
            wrong = self.rerun(self.whole_run_mode(), to_the_end=True)
        if any(self.forms[group].is_differentiable for group in wrong):
            message = (
                f"acsolve: run again, {self.name} gave the same results from other activations"
            )
            warnings.warn(message, PlanWarning, stacklevel=2)

    def rerun(self, mode: Mode | None, to_the_end: bool = False) -> set[int]:
        """Fill the empty slots. Gives the groups whose values are not those of the first run."""
        empty = [slot for slot in self.slots() if slot.tensor is None]
        while True:
            try:
                self._fill(empty, mode, to_the_end or not self.stops_early)
                break
            except torch.OutOfMemoryError:
                for slot in empty:
                    slot.tensor = None
                if mode is not None or self.repeats_collectives or not self.keeper.recover():
                    raise
        groups = {self.forms[slot.number].group: slot.tensor for slot in reversed(empty)}
        found = {group: checksum(x) for group, x in groups.items() if group is not None}
        self._emptied -= found.keys()
        return differing(self._checksums, found)

    def _fill(self, empty: Sequence[Slot], mode: Mode | None, to_the_end: bool) -> None:
        waiting, forms = {slot.number: slot for slot in empty}, enumerate(self.forms)

        def pack(tensor: Tensor) -> Any:
            number, form = next(forms, (0, None))
            if form is None or form.dtype != tensor.dtype:
                raise Diverged("saved other tensors")
            if number in waiting and form.shape != tensor.shape:
                raise Diverged("saved tensors of other sizes")
            if slot := waiting.pop(number, None):
                slot.fill(tensor)
                for storage in storages_on(self.device, [tensor]).values():
                    self.keeper.track(storage)
                if not (waiting or to_the_end):
                    raise _Filled
            return _Passing(tensor.detach() if self.differentiates else None)

        with torch.inference_mode(False), self.state.replayed():
            args, kwargs = self.arguments_again()
            try:
                with (
                    saved_tensors_hooks(pack, _Passing.get),
                    compat.pushed(mode) if mode else nullcontext(),
                ):
                    result = self.function(*args, **kwargs)
            except Exception:  # TorchScript turns any exception into its own
                if waiting or to_the_end:
                    raise
                return
        if waiting:
            raise Diverged("saved fewer tensors")
        results = dict(enumerate(map(checksum, tensors_among(result))))
        if differing(self.checksums_of_results, results):
            raise Diverged("gave other results")

    def arguments_again(self, attached: bool = False) -> tuple[Sequence[Any], dict[str, Any]]:
        """In containers of their own, so that what a second run appends to them is dropped."""
        again = {
            id(x): x.tensor if attached else x.again(self.state.has_kept(x.tensor))
            for x in self.inputs
        }
        leaves = [again[id(x)] if isinstance(x, Input) else x for x in self._leaves]
        return self._layout.unflatten(leaves)  # type: ignore[no-any-return]


class _Filled(Exception):
    """Ends a second run that has filled every slot."""


class _Passing(NamedTuple):
    """What a second run saves for a backward that nobody will run."""

    tensor: Tensor | None

    def get(self) -> Tensor:
        if self.tensor is None:
            raise Diverged("ran a backward that it had not run at first")
        return self.tensor


def _unpack(slot: Slot) -> Tensor:
    return slot.call.unpack(slot)
