"""Do with each early gradient what autograd would have done with it, in this very backward."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from acsolve.core.budget import Limit, format_bytes
from acsolve.core.errors import BudgetError
from acsolve.pytorch import compat as torch_compat
from acsolve.pytorch.executors.gradients import compat
from acsolve.pytorch.extraction.sinks import Sink
from acsolve.pytorch.regions.backward import history

# Asks for bytes that the plan has no room for, with the reason. It raises if they break the cap.
Claim = Callable[[int, str], None]
Boxed = Callable[[list[Any]], Any]  # takes its arguments in a list, which it empties

RETURNED = "autograd.grad or create_graph asks for the gradients themselves"
SHARED = "a weight with hooks is also used outside this call, so its gradient must wait"
UNLIKE = "a gradient cannot be added to the `.grad` that is there"
NOT_FREED = "with gradients='consumed', a weight's hooks must set its `.grad` to None"


@dataclass
class Slack:
    """What the latest call that trained left of a limit. Compiled code holds it, and no model."""

    limit: Limit
    bytes: int | None = None
    _claimed: tuple[int, int] = (-1, 0)  # the latest backward that passed its plan, and by how much

    def claim(self, size: int, cause: str) -> None:
        """A backward needs `size` bytes more than its plan has room for."""
        backward, total = torch_compat.running_backward(), self._claimed[1]
        self._claimed = backward, size + total * (backward == self._claimed[0])
        if self.bytes is not None and self._claimed[1] > self.bytes:
            needed = (self.limit.size or 0) - self.bytes + self._claimed[1]
            over = f"{format_bytes(needed)}, over {self.limit}"
            raise BudgetError(f"this backward may take {over}: {cause}", needed)


class Action(Enum):
    DROP = auto()  # this backward does not ask for the gradient
    RETURN = auto()  # autograd gets it when the graph ends, as from any compiled backward
    ADD = auto()  # it is added to `.grad` now, and autograd runs any later hooks
    FINISH = auto()  # it is complete, so its hooks run now as well


def delivering(code: Boxed, sinks: Sequence[Sink], consumed: bool, claim: Claim) -> Boxed:
    """A compiled backward whose gradients go through `sinks`."""

    def backward(arguments: list[Any]) -> list[Any]:
        delivery = Delivery(sinks, consumed, claim)
        token = running.set(delivery)
        try:
            gradients = list(code(arguments))
        finally:
            running.reset(token)
        for sink in sinks:
            gradients[sink.slot] = delivery.returned.pop(sink.slot, None)
        return gradients

    vars(backward)["_boxed_call"] = True
    return backward


class Delivery:
    """One run of a compiled backward. It decides at its start what becomes of each gradient."""

    def __init__(self, sinks: Sequence[Sink], consumed: bool, claim: Claim) -> None:
        self.consumed, self.claim = consumed, claim
        self.returned: dict[int, Tensor] = {}
        self._as_outside_ops = compat.present_dispatch()
        self._routes: dict[int, tuple[Action, Any, int]] = {}
        edges, unplanned, cause = compat.running_node().next_functions, 0, ""
        for sink in sinks:
            node = edges[sink.edge][0]
            action, why = self._action(node, sink)
            self._routes[sink.slot] = action, getattr(node, "variable", None), sink.freed
            if why and sink.freed:
                unplanned, cause = unplanned + sink.freed, why
        if unplanned:
            claim(unplanned, cause)

    def deliver(self, slot: int, gradient: Tensor) -> None:
        action, weight, freed = self._routes[slot]
        if action is Action.RETURN:
            self.returned[slot] = gradient
        elif action is not Action.DROP:
            with self._as_outside_ops():
                if action is Action.ADD:
                    weight.grad.add_(gradient)
                else:
                    self._finish(weight, gradient, freed)

    def deliver_product(self, slot: int, left: Tensor, right: Tensor, transposed: bool) -> None:
        action, weight, _ = self._routes[slot]
        if action is Action.ADD:
            with self._as_outside_ops():
                (weight.grad.t() if transposed else weight.grad).addmm_(left, right)
        elif action is not Action.DROP:
            product = left @ right
            self.deliver(slot, product.t() if transposed else product)

    def _action(self, node: Any, sink: Sink) -> tuple[Action, str]:
        """What to do with a gradient, and why that takes memory of its own, if it does."""
        if node is None:
            return Action.DROP, ""
        if not hasattr(node, "variable"):
            return Action.RETURN, RETURNED
        weight, accumulates = node.variable, compat.will_accumulate(node)
        if accumulates is False:
            return Action.DROP, ""
        consumes = self.consumed and sink.freed > 0
        # A first gradient becomes `.grad`, and so takes the room that is counted for that.
        first = weight.grad is None and not consumes
        if accumulates is None or compat.records_backward():
            return Action.RETURN, "" if first else RETURNED
        if first:
            return Action.RETURN, ""
        if weight.grad is not None and not _can_add_to(weight.grad, weight):
            return Action.RETURN, UNLIKE
        if not (consumes or torch_compat.tensor_hooks(weight)):
            return Action.ADD, ""
        alone = _contributions(torch_compat.running_backward())[id(weight)] == 1
        return (Action.FINISH, "") if alone else (Action.RETURN, SHARED)

    def _finish(self, weight: Tensor, gradient: Tensor, freed: int) -> None:
        for hook in list(torch_compat.tensor_hooks(weight).values()):
            if (changed := hook(gradient)) is not None:
                gradient = changed
        _mute(torch_compat.tensor_hooks(weight))
        if weight.grad is not None:
            weight.grad.add_(gradient)
        elif gradient.stride() == weight.stride():
            weight.grad = gradient.detach()
        else:
            weight.grad = torch.empty_like(weight).copy_(gradient)
        if self.consumed and freed:
            for hook in list(torch_compat.accumulation_hooks(weight).values()):
                hook(weight)
            _mute(torch_compat.accumulation_hooks(weight))
            if weight.grad is not None:
                self.claim(freed, NOT_FREED)


running: ContextVar[Delivery] = ContextVar("delivery")


@lru_cache(maxsize=1)
def _contributions(backward: int) -> Counter[int]:
    """By the identity of each leaf, how many gradients the running `backward` sends to it."""
    for roots in compat.backward_roots():
        if compat.running_node() in (nodes := set(history(roots))):
            targets = (target for node in nodes for target, _ in node.next_functions)
            return Counter(id(target.variable) for target in targets if hasattr(target, "variable"))
    return Counter()


def _can_add_to(total: Tensor, weight: Tensor) -> bool:
    return total.layout is torch.strided and total.dtype == weight.dtype and not total.requires_grad


def _mute(hooks: dict[Any, Any]) -> None:
    """Autograd calls these hooks once more when the graph ends, and they have run already."""
    for key, hook in list(hooks.items()):
        hooks[key] = _Muted(hooks, key, hook, torch_compat.running_backward())


@dataclass
class _Muted:
    """Puts a hook back at its next call, and lets that through unless it is in `backward`."""

    hooks: dict[Any, Any]
    key: Any
    hook: Callable[[Any], Any]
    backward: int

    def __call__(self, value: Any) -> Any:
        self.hooks[self.key] = self.hook
        return None if torch_compat.running_backward() == self.backward else self.hook(value)
