"""What the backward of eager code will allocate, learned by running its nodes on fake gradients.

Nothing of the model's runs, no hook fires and no memory is taken, so the figure is known before
the real backward starts, which cannot be tried again.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acsolve.pytorch import compat as torch_compat
from acsolve.pytorch.costs.models import Cost
from acsolve.pytorch.regions import compat
from acsolve.pytorch.regions.meter import Meter, Peak, Ran
from acsolve.pytorch.regions.slots import Slot
from acsolve.pytorch.regions.storages import parts, storages

Edge = tuple[Any, int]  # an autograd node, and the place of one of the gradients that it takes

_GENERATED = re.compile(r"[A-Za-z0-9_]+Backward\d+")


class Backward(NamedTuple):
    """The peaks count the gradients, and the saved tensors that the code itself made."""

    peak: int  # if each weight's gradient is added to a `.grad` that exists
    peak_keeping: int  # if they all stay
    cost: int
    flops: int
    is_exact: bool  # it has no custom `autograd.Function`, whose needs are only estimated


def is_native(node: Any) -> bool:
    """Whether it is the derivative of one of PyTorch's ops."""
    return compat.function_of(node) is None and bool(_GENERATED.fullmatch(type(node).__name__))


def history(roots: Iterable[Any], within: Callable[[int], bool] = lambda _: True) -> list[Any]:
    """The autograd nodes from `roots` back, in the order in which backward runs them.

    It goes on only through those that were made `within` given times of `autograd_clock`.
    """
    found, pending = {}, list(roots)
    while pending:
        node = pending.pop()
        if node is not None and node not in found and within(at := torch_compat.made_at(node)):
            found[node] = at
            pending += [earlier for earlier, _ in node.next_functions]
    return sorted(found, key=found.__getitem__, reverse=True)


def edges_of(values: Iterable[Any]) -> list[Edge]:
    with compat.plain_functions():
        return [(x.grad_fn, x.output_nr) for x in values if isinstance(x, Tensor) and x.grad_fn]


def form_of(edge: Edge, meter: Meter) -> tuple[Sequence[int], torch.dtype]:
    """Of the gradient that enters there. Of a sharded one, this rank's part."""
    node, place = edge
    if hasattr(node, "variable") and hasattr(node.variable, "device_mesh"):
        return torch_compat.local_part(node.variable).shape, node.variable.dtype
    shape, dtype = compat.gradient_forms(node)[place]
    return meter.shards.get(tuple(shape), shape), dtype


def saved_storages(node: Any) -> Iterable[int]:
    """The addresses of what a node holds for its backward."""
    held = (saved.data for saved in compat.saved_by(node))
    return storages(x.tensor if isinstance(x, Slot) else x for x in held)


def predict(
    nodes: Sequence[Any], seeds: Iterable[Edge], saved: Mapping[int, int], like: Meter, cost: Cost
) -> Backward:
    """The backward of `nodes`, from gradients at `seeds`. `like` is the meter of their forward.

    `saved` has, by address, the bytes that are freed once the nodes that hold them have run.
    """
    with compat.without_modes(), torch_compat.quiet_fake_mode(allow_non_fake_inputs=True):
        run = _Run(nodes, saved, _BackwardMeter(like.device, cost), like.largest, like.forwards)
        run.meter.shards = like.shards
        with compat.pushed(run.meter), torch.no_grad(), compat.no_autocast():
            run.start(seeds)
            for node in nodes:
                run.apply(node)
    meter = run.meter
    peaks = meter.peak.measured(), meter.keeping.measured()
    return Backward(*peaks, meter.cost, meter.flops, run.is_exact)


class _BackwardMeter(Meter):
    def __init__(self, device: torch.device, cost: Cost) -> None:
        super().__init__(device, cost)
        self.keeping, self.delivered = Peak(), 0  # with the bytes of the complete gradients

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A fake mode computes some ops of real operands, whose memory FSDP may have freed."""
        return super().run(op, tuple(map(_unless_freed, args)), kwargs)

    def note(self, ran: Ran) -> None:
        super().note(ran)
        self.keeping.note(self.made.bytes + self.delivered, ran.kernel)


def _unless_freed(x: Any) -> Any:
    if isinstance(x, Tensor) and any(not found.nbytes() for found in storages([x]).values()):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
    return x


@dataclass
class _Run:
    """Does what autograd's engine does."""

    nodes: Sequence[Any]
    saved: Mapping[int, int]
    meter: _BackwardMeter
    temporary: int  # what a node that cannot be run is taken to need, beside its gradients
    forwards: Mapping[int, tuple[int, int]]  # and by which it is priced: see `Meter`
    is_exact: bool = True

    def __post_init__(self) -> None:
        self._waiting: dict[Edge, Tensor] = {}
        self._uses = Counter(n for node in self.nodes for n, _ in node.next_functions)
        self._holds = {node: self.saved.keys() & saved_storages(node) for node in self.nodes}
        self._holders = Counter(key for held in self._holds.values() for key in held)
        self.meter.made.bytes += sum(self.saved.values())

    def start(self, seeds: Iterable[Edge]) -> None:
        for edge in dict.fromkeys(seeds):
            if edge[0] in self._holds:
                self._waiting[edge] = self._blank(edge)

    def apply(self, node: Any) -> None:
        places = range(len(compat.gradient_forms(node)))
        given = [self._waiting.pop((node, place), None) for place in places]
        onward = node.next_functions
        found = list(self._gradients(node, given)) if any(x is not None for x in given) else []
        del given
        self._holders.subtract(self._holds[node])
        self.meter.made.bytes -= sum(
            self.saved[k] for k in self._holds[node] if not self._holders[k]
        )
        for edge in onward[: len(found)]:
            self._send(edge, found.pop(0))
        for target, _ in onward:
            self._uses[target] -= 1
            if hasattr(target, "variable") and not self._uses[target]:
                complete = parts([self._waiting.pop((target, 0), None)])
                self.meter.delivered += sum(x.nbytes for x in complete)

    def _gradients(self, node: Any, given: list[Tensor | None]) -> Iterator[Tensor | None]:
        function = compat.function_of(node)
        if function is not None and function.__module__.startswith("torch.distributed.fsdp"):
            return iter(given)  # it is only there to tell FSDP2 that backward has come this far
        ours = function is not None and function.__module__.startswith("acsolve.")
        hooked = (x.data for x in compat.saved_by(node) if x.unpack_hook is not None)
        if (ours or is_native(node)) and all(isinstance(x, Slot) for x in hooked):
            try:
                found = node.apply(*given) if ours else node(*given)
                return iter(found if isinstance(found, tuple) else (found,))
            except Exception:  # it reads values, or a subclass among its tensors refuses fakes
                pass
        holds = bool(compat.saved_by(node)) or function is not None
        self.is_exact &= not holds
        made = [None if edge[0] is None else self._blank(edge) for edge in node.next_functions]
        # A product's backward repeats its work once for each factor that needs a gradient.
        factors = min(2, sum(x is not None and x.dim() > 1 for x in made))
        cost, flops = self.forwards.get(torch_compat.made_at(node), (0, 0))
        self.meter.cost += factors * cost
        self.meter.flops += factors * flops
        # A fused kernel often adds up a 16-bit weight's gradient in float32.
        weights = (
            x for x, (n, _) in zip(made, node.next_functions, strict=True) if hasattr(n, "variable")
        )
        totals = sum(2 * x.nbytes for x in weights if x is not None and x.itemsize == 2)
        torch.empty((self.temporary + totals) * holds, dtype=torch.uint8, device=self.meter.device)
        return iter(made)

    def _send(self, edge: Edge, gradient: Tensor | None) -> None:
        if edge[0] is None or gradient is None or gradient.layout is not torch.strided:
            return
        shape, dtype = form_of(edge, self.meter)
        if list(gradient.shape) != list(shape):
            reduces = (
                gradient.numel() >= torch.Size(shape).numel()
                and type(gradient) is torch_compat.FakeTensor
            )
            gradient = gradient.new_empty(shape) if reduces else gradient
        gradient = gradient if gradient.dtype == dtype else gradient.to(dtype)
        if (earlier := self._waiting.pop(edge, None)) is not None:
            others = storages([gradient, *self._waiting.values()])
            if torch_compat.is_dense(earlier) and others.keys().isdisjoint(storages([earlier])):
                gradient = earlier  # the engine adds in place
            else:
                gradient = torch.empty_like(earlier)
        self._waiting[edge] = gradient

    def _blank(self, edge: Edge) -> Tensor:
        shape, dtype = form_of(edge, self.meter)
        return torch.empty(shape, dtype=dtype, device=self.meter.device)
