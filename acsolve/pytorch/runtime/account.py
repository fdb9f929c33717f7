"""One call's claim on a limit: it has the ledger make room, in forward and then for backward."""

import gc
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from acsolve.core.step import Overhead, Resident
from acsolve.pytorch.regions import compat
from acsolve.pytorch.regions.calls import RegionCall
from acsolve.pytorch.regions.state import SMALL_BYTES, State
from acsolve.pytorch.regions.storages import Tally, storages
from acsolve.pytorch.regions.trace import STREAMED
from acsolve.pytorch.runtime import allocator
from acsolve.pytorch.runtime.host import Host
from acsolve.pytorch.runtime.ledger import ledger_of
from acsolve.pytorch.runtime.room import CAUTION, Room

# The gaps of an iteration go by the number of other calls that wait, but for these.
_BETWEEN_BACKWARDS, _BEFORE_REGIONS = -1, -2
_DOUBTFUL = 0.1  # the share of a card that holes may take


class Overflow(BaseException):
    """Ends a call that cannot go on within its limit. The model's own code must not catch it."""

    def __init__(self, needed: int, place: str) -> None:
        """`needed` is what the step was about to take, and so at least its peak."""
        self.needed, self.place = needed, place


class Need(NamedTuple):
    """The peak of a step during one call's backward, if the calls before it hold all they must."""

    call: Callable[[], RegionCall | None] | None  # None for the code after the last region
    floor: int
    excess: int = 0  # of those bytes, the ones that it takes only at a level between the ends


class Account:
    """One call of a step, from its forward until its backward has ended.

    Autograd's graph keeps it alive, so it must not lead back to the model or to any tensor.
    """

    def __init__(self, room: Room, device: torch.device, volume: int) -> None:
        self.room, self.device, self.volume, self.tally = room, device, volume, Tally(device)
        self.cap: int | None = None  # for all the room's pending calls; None if not yet known
        self.size: int | None = None  # the limit in bytes, which also holds what is `resident`
        self.resident = Resident()
        self.reserved = 0  # of the device, for gradients and state that do not exist yet
        self.overhead = Overhead()
        self.is_strict = False  # whether a call is stopped before it passes the limit
        self.uses_host = self.is_wary = False  # as its `Rung` says
        self.spares_host = False  # for as long as the host would only add to a margin
        self.is_estimated = False  # whether its eager code has a backward that can only be watched
        self.has_exchanged = False  # whether a collective has run
        self.has_overwritten = False  # a tensor that was there before it, of more than a few bytes
        self.state: Callable[[], State | None] = lambda: None  # to which forward may be undone
        self.gradients = 0  # the bytes of its weights', which autograd sums over pending calls
        self.needs: Sequence[Need] = ()
        self.lowers_traced = False  # whether those count on its traced calls holding only inputs
        self.devices = {device}
        self._calls: weakref.WeakSet[RegionCall] = weakref.WeakSet()
        self._in_backward = False
        self._has_collected = False
        self._room_in_backward = 0

    # What there is

    def free(self, device: torch.device | None = None) -> int:
        """The bytes that may still be allocated."""
        device, room = device or self.device, self.room
        if room.reads_allocator(device):
            left = room.ceiling(device) - allocator.read(device).allocated
            passing = room.passing.bytes if room.passing else 0
            left -= max(0, self.reserved - passing) * (not self._in_backward)
            return self.overhead.within(left + self.tally.bytes) - self.tally.bytes
        others = self.others() if room.limit.size or room.limit.whole else ()
        used = self.tally.bytes + sum(account.tally.bytes for account in others)
        return self.overhead.within(self.cap or 0) - used

    def margin(self, device: torch.device | None = None) -> int:
        return self.room.margin(device or self.device, self.cap or 0)

    def holes(self) -> int:
        """The bytes that pages which are partly used may take, when the card is full."""
        return min(CAUTION.most_holes, int(_DOUBTFUL * self.room.ceiling(self.device)))

    def others(self) -> list["Account"]:
        return [account for account in list(self.room.accounts) if account is not self]

    def lowerable(
        self, device: torch.device | None = None, before: RegionCall | None = None
    ) -> list[RegionCall]:
        """The calls whose memory this limit counts."""
        device, limit = device or self.device, self.room.limit
        calls: list[Any] = ledger_of(device if limit.whole else self.device).calls(before)
        if self.room.reads_allocator(device):
            return calls
        if limit.size or limit.whole:
            return [call for call in calls if call.keeper.room is self.room]
        return [call for call in calls if call.keeper is self]

    def capacity(self) -> int:
        """The most that this call's tensors could take, with all other calls at their lowest."""
        others = [x for x in self.lowerable() if x.keeper is not self and not x.in_backward]
        movable = sum(x.shipment.movable_inputs for x in others) if self.uses_host else 0
        return self.free() + self.tally.bytes + sum(call.held for call in others) + movable

    def gradients_waiting(self) -> int:
        """Autograd holds one call's gradients while it runs the next, to add them up."""
        return (
            0 if self.room.limit.fraction else max((x.gradients for x in self.others()), default=0)
        )

    # Forward

    def open(self) -> None:
        ledger_of(self.device).enter()
        self._reclaim()
        self.room.refresh(self.device)
        self.overhead = self.room.overhead(self.device)

    def add(self, call: RegionCall) -> None:
        """A region has run."""
        self._calls.add(call)
        self.devices.add(call.device)
        ledger_of(call.device if self.room.limit.whole else self.device).add(call)
        if self.uses_host and call.device.type == "cuda":
            sent = (sum(x.shipment.sizes) for x in self._calls if x.shipment.is_away)
            self.room.in_transit = max(sent, default=self.room.in_transit)
        if self.room.outside(call.device, len(self.others()), self.volume) is None:
            self._hold_little(call.device)

    def make_room(self, need: int, device: torch.device | None = None, place: str = "") -> None:
        """Have pending calls give way, so that `need` more bytes fit. If there is a `place`, the
        need is certain, and the call is stopped there if it is not met."""
        ledger, margin = ledger_of(device or self.device), self.margin(device)
        while self.cap is not None and (short := need + margin - self.free(device)) > 0:
            if not ledger.release(short, self.lowerable(device), self._host(device)):
                if self._turns_to_host(short - margin):
                    continue
                if place and self.is_strict and short > margin:
                    raise Overflow(self.tally.bytes + need, place)
                break
        self._keep_reserved_within(need, device or self.device)

    def _keep_reserved_within(self, need: int, device: torch.device) -> None:
        while (over := self.room.excess_reserved(need, device)) > 0:
            if not ledger_of(device).release(over, self.lowerable(device), self._host(device)):
                return

    def before_op(self, name: str, need: Callable[[], int], device: torch.device) -> None:
        if self.cap is not None and (self.is_strict or self._calls or self.room.accounts):
            self.make_room(need(), device, name)

    def before_write(self, tensor: Tensor) -> None:
        written = storages([tensor])
        for storage in written.values():
            vars(storage).get(STREAMED, []).append(True)
        foreign = [x for key, x in written.items() if key not in self.tally.sizes]
        self.has_overwritten |= any(x.nbytes() > SMALL_BYTES for x in foreign)
        if foreign and (state := self.state()):
            state.keep(tensor, most=SMALL_BYTES)
        for call in {*self._calls, *ledger_of(self.device).calls()}:
            if not (call.in_backward or call.reads.isdisjoint(written)):
                call.before_write(tensor)

    def track(self, storage: UntypedStorage) -> None:
        self.tally.add(storage)

    def recover(self) -> bool:
        """Half of what is held goes at each failure, since nothing says how much was lacking."""
        freed = 0
        for device in self.devices:
            calls = ledger_of(device).calls()
            half = max(sum(call.held for call in calls) / 2, 1)
            freed += ledger_of(device).release(half, calls, self._host(device))
            self.room.refresh(device)
        if not freed and self._turns_to_host(1):
            return True
        if not (freed or self._has_collected):
            self._has_collected = True
            gc.collect()
            return True
        return bool(freed)

    def close(self, nodes: Iterable[Any]) -> None:
        """Forward is over, and backward will begin at one of these autograd nodes."""
        for node in nodes:
            node.register_prehook(self._begin_backward)
            self.room.accounts.add(self)
        self.room.most_pending = max(self.room.most_pending, len(self.room.accounts))
        if self in self.room.accounts:
            self._leave(len(self.others()))

    # Backward

    def prepare_backward(self, beside: int = 0) -> int:
        """Lower what must be, for backward to fit. Gives the bytes by which it still does not."""
        ledger, most, margin = ledger_of(self.device), 0, self.margin()
        # Whether what each call holds is on top of the floors, and not a part of them.
        counted = {call: not call.is_traced or self.lowers_traced for call in self._calls}

        def held_by(calls: Iterable[RegionCall]) -> int:
            return sum(x.held * counted[x] + x.shipment.overdue for x in calls if x in counted)

        calls, room = self.lowerable(), self.free() + self.tally.bytes - beside
        places = {call: place for place, call in enumerate(calls)}
        # In a pipeline, backward passes come in forward's order, while later calls still wait.
        later = [call for call in calls if call.keeper is not self]
        for reference, floor, excess in self.needs:
            if (call := reference and reference()) is None and reference is not None:
                continue
            earlier = calls[: places.get(call)] if call else calls
            while (over := floor + held_by(earlier) - room) + margin > 0:
                among = dict.fromkeys((*earlier, *later))
                if not ledger.release(over + margin, among, self._host()):
                    if self._turns_to_host(over - excess):
                        continue
                    most = max(most, over)
                    if call and call.depth and call.price() is not None:
                        call.lower_fully()  # a level between the ends takes more in backward
                    break
                room = self.free() + self.tally.bytes - beside
        self._room_in_backward = room - margin + self.room.in_transit
        return most

    def before_backward(self, call: RegionCall) -> None:
        """Only the allocator knows what has been taken since backward was prepared."""
        if not self._in_backward:
            self._begin_backward()
        if self.room.reads_allocator(call.device):
            ledger_of(call.device).enter()
            self.make_room(call.backward_bytes - call.held + call.shipment.inputs_away, call.device)
        if compat.keeps_graph() and not torch.is_grad_enabled() and call in self._calls:
            # Autograd will not free its slots, and the plans for backward count on that.
            most = max(x.backward_bytes for x in self._calls)
            is_tight = self.free() - self.margin() < self.gradients + 2 * most
            call.is_fleeting = not call.obstacle and (is_tight or bool(call.reached))
        if self.uses_host:
            call.shipment.fetch()
            self._fetch_ahead(call)

    def _fetch_ahead(self, call: RegionCall) -> None:
        """Bring back the tensors of the call whose backward is next, if there is room for both."""
        earlier = [x for x in self.lowerable(call.device, before=call) if x.keeper is self]
        floor = next((x.floor for x in self.needs if x.call and x.call() is call), None)
        if earlier and (shipment := earlier[-1].shipment).is_away and floor is not None:
            held = sum(x.held + x.shipment.overdue for x in earlier)
            if floor + held + sum(shipment.sizes) <= self._room_in_backward:
                shipment.fetch()

    def _reclaim(self) -> None:
        """The code outside may have kept only the loss, of all that the model has returned."""
        for account in list(self.room.accounts):
            for call in list(account._calls):
                call.reclaim()

    def _host(self, device: torch.device | None = None) -> Host | None:
        is_open = self.uses_host and not self.spares_host
        return self.room.host(device or self.device) if is_open else None

    def _turns_to_host(self, over: int) -> bool:
        """Nothing more can be recomputed, and the step is still `over` its room by so much."""
        if not self.spares_host or self._in_backward:
            return False
        self.spares_host = over + self.holes() * self.room.is_auto <= 0
        return not self.spares_host

    def _begin_backward(self, *_: object) -> None:
        if self._in_backward:
            return
        self._in_backward = True
        compat.after_backward(self._end_backward)
        for device in self.devices:
            ledger_of(device).enter()
            self.room.refresh(device)
        self._reclaim()
        if self.room.reads_allocator(self.device):
            self.prepare_backward()
            last = max((x.floor for x in self.needs if x.call is None), default=0)
            held = sum(x.held + x.shipment.overdue for x in self._calls)
            self._prove_room(last + held - self.tally.bytes, self.device)
            if self.is_estimated:
                self._leave(_BEFORE_REGIONS)
        elif others := self.others():
            self.prepare_backward(max(x.gradients * x._in_backward for x in others))

    def _end_backward(self) -> None:
        self._in_backward, retained = False, False
        for call in list(self._calls):
            retained |= call.after_backward()
        if not retained:
            self.room.accounts.discard(self)
        if waiting := [x for x in self.others() if not x._in_backward]:
            waiting[0]._leave(_BETWEEN_BACKWARDS)

    # The code outside the model, which cannot be tried again

    def _hold_little(self, device: torch.device) -> None:
        """A precaution, and so none is taken that backward would not survive."""
        calls = self.lowerable(device)
        calls = [x for x in calls if not x.again_bytes or x.again_bytes <= self.capacity()]
        held = sum(call.held for call in calls)
        if (excess := held - CAUTION.at_first * (held + self.free(device))) > 0:
            ledger_of(device).release(excess, calls)

    def _prove_room(self, need: int, device: torch.device) -> None:
        """Holes between tensors count as free, and only the allocator knows if they are of use."""
        self._keep_reserved_within(need, device)
        doubtful = _DOUBTFUL * self.room.ceiling(device)
        if not self.room.is_auto and need > self.free(device):
            return  # the trial itself would pass the limit, on a card that is larger
        while self.margin(device) < need > self.free(device) - doubtful:
            try:
                torch.empty(need, dtype=torch.uint8, device=device)
                return
            except torch.OutOfMemoryError:
                if not ledger_of(device).release(need / 2, self.lowerable(device)):
                    return

    def _leave(self, gap: int) -> None:
        for device in filter(self.room.reads_allocator, self.devices):
            if (need := self.room.outside(device, gap, self.volume)) is None:
                self._hold_little(device)
            else:
                self.make_room(need - self.reserved * (not self._in_backward), device)
                self._prove_room(need, device)
            ledger_of(device).leave(self, gap)
