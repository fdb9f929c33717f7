"""The ledger of a device, which knows every region call that waits for its backward there.

When something needs room, those calls give up the saved tensors that cost least for each byte.
"""

import threading
import weakref
from collections.abc import Iterable
from functools import cache
from itertools import count, takewhile
from typing import TYPE_CHECKING

import torch

from acsolve.pytorch.regions.calls import RegionCall
from acsolve.pytorch.runtime import allocator
from acsolve.pytorch.runtime.host import Host

if TYPE_CHECKING:
    from acsolve.pytorch.runtime.account import Account


class Ledger:
    def __init__(self, device: torch.device) -> None:
        self.device, self._lock, self._numbers = device, threading.RLock(), count()
        self._calls: weakref.WeakValueDictionary[int, RegionCall] = weakref.WeakValueDictionary()
        self._gap: tuple[weakref.ref[Account], int, allocator.Reading] | None = None

    def add(self, call: RegionCall) -> None:
        with self._lock:
            self._calls[next(self._numbers)] = call

    def calls(self, before: RegionCall | None = None) -> list[RegionCall]:
        """In the order in which they ran."""
        with self._lock:
            return list(takewhile(lambda call: call is not before, list(self._calls.values())))

    def release(self, size: float, among: Iterable[RegionCall], host: Host | None = None) -> int:
        """Have these calls give up `size` bytes, cheapest first. Gives what they gave up."""
        with self._lock:
            calls, freed = list(among), 0
            away = sum(call.shipment.is_away for call in calls)

            def next_step(call: RegionCall) -> tuple[float, bool] | None:
                """Its price, and whether it is to the host."""
                prices = (call.price(), False), (host.price(call, away) if host else None, True)
                return min(((x, sends) for x, sends in prices if x is not None), default=None)

            steps = {call: step for call in calls if (step := next_step(call))}
            while steps:
                call = min(steps, key=steps.__getitem__)
                step = next_step(call) if host else steps[call]  # the host may have filled up
                if step != steps[call]:
                    pass
                elif host and steps[call][1] and (freed < size or away):
                    call.shipment.send(host.memory, with_slots=host.is_asked_for)
                    if freed >= size:
                        break  # it is likely to be next, so its copy runs beside the next block
                    freed, away = freed + call.let_go(), away + 1
                    step = None
                elif freed < size:
                    freed += call.lower()
                    step = next_step(call)
                else:
                    break
                steps.pop(call) if step is None else steps.update({call: step})
        if freed:
            torch.clear_autocast_cache()  # it would keep each weight's cast to the end of forward
        return freed

    def leave(self, account: "Account", pending: int) -> None:
        """The code outside the models is about to run."""
        self._gap = weakref.ref(account), pending, allocator.read(self.device)

    def enter(self) -> None:
        gap, self._gap = self._gap, None
        if gap and (account := gap[0]()) and account in account.room.accounts:
            account.room.note_gap(self.device, gap[1], account.volume, gap[2])


@cache
def ledger_of(device: torch.device) -> Ledger:
    return Ledger(device)
