"""Watch eager code run, to learn what it allocates and what it costs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage

from acsolve.pytorch import compat as torch_compat
from acsolve.pytorch.costs import formulas, models, probe
from acsolve.pytorch.costs.kernel import Kernel, flops
from acsolve.pytorch.fx.values import Layout, allocated, tensors
from acsolve.pytorch.regions import compat
from acsolve.pytorch.regions.storages import PLAIN, Tally, parts, storages, storages_on

aten = torch.ops.aten

_VIEWS = (aten._unsafe_view.default, aten.lift_fresh.default)  # that their schemas do not show
_MOST_SCRATCH = 16  # times its tensors' bytes: a kernel further below the peak is not probed


class Guard(Protocol):
    """Whoever keeps the limit, as the code that it limits sees it."""

    has_exchanged: bool  # whether a collective has run

    def before_op(self, name: str, need: Callable[[], int], device: torch.device) -> None:
        """An op is about to allocate that many bytes."""

    def before_write(self, tensor: Tensor) -> None:
        """An op is about to overwrite this tensor."""

    def track(self, storage: UntypedStorage) -> None:
        """Count this memory as the step's."""

    def recover(self) -> bool:
        """The device has run out of memory. Whether any has now been freed."""


class Traits(NamedTuple):
    """What an op's schema and tags say."""

    is_view: bool = False
    written: tuple[tuple[int, str], ...] = ()
    is_collective: bool = False
    is_random: bool = False
    varies: bool = False  # the data decides its result's size, or later sizes


@cache
def traits_of(op: Any) -> Traits:
    if not isinstance(op, torch_compat.OpOverload):
        return Traits()
    tags = op.tags
    return Traits(
        op.is_view or op in _VIEWS or op.namespace in ("prim", "profiler"),
        () if torch.Tag.inplace_view in tags else compat.written_operands(op),
        "c10d" in op.namespace or op.namespace == "_dtensor",
        torch.Tag.nondeterministic_seeded in tags,
        torch.Tag.dynamic_output_shape in tags and op is not aten.index.Tensor,
    )


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    named = (args[i] if i < len(args) else kwargs.get(name) for i, name in traits_of(op).written)
    return list(tensors(list(named)))


class Mode(torch_compat.TorchDispatchMode):
    """A dispatch mode that sees the plain ops behind a subclass's, and lets Dynamo compile."""

    supports_higher_order_operators = True
    has_run = False  # any op
    shards: dict[tuple[int, ...], torch.Size] = {}  # noqa: RUF012  # this rank's, by whole shape

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.has_run = True
        if types and not all(kind in PLAIN for kind in types):
            if any(kind.__name__ == "FunctionalTensor" for kind in types):
                return func(*args, **(kwargs or {}))  # DDP compiles its graphs under this mode
            sharded = (x for x in tensors(args) if hasattr(x, "device_mesh"))
            self.shards = self.shards | {
                tuple(x.shape): torch_compat.local_part(x).shape for x in sharded
            }
            return NotImplemented
        if traits_of(func).is_view:
            return func(*args, **(kwargs or {}))
        return self.run(func, args, kwargs or {})

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an op that is no view."""
        raise NotImplementedError


@contextmanager
def unmetered() -> Iterator[None]:
    """Inside, the modes above see no op. The user's own do, such as CUDA's sanitizer."""
    ours = []
    while isinstance(compat.current_mode(), Mode):
        ours.append(compat.pop_mode())
    try:
        yield
    finally:
        for mode in reversed(ours):
            compat.push_mode(mode)


class Peak:
    """The most bytes that were alive at once, with the scratch of the kernel that then ran."""

    def __init__(self) -> None:
        self._tensors = 0
        self._kernels: dict[Kernel, int] = {}  # may take scratch, on top of this many bytes

    def note(self, alive: int, kernel: Kernel | None = None) -> None:
        self._tensors = max(self._tensors, alive)
        if kernel is not None:
            self._kernels[kernel] = max(alive, self._kernels.get(kernel, 0))

    @property
    def without_scratch(self) -> int:
        return self._tensors

    def measured(self) -> int:
        """It may run kernels by themselves, to learn their scratch."""
        near = {
            kernel: beside
            for kernel, beside in self._kernels.items()
            if beside + _MOST_SCRATCH * kernel.bytes > self._tensors and _may_take_scratch(kernel)
        }
        with compat.without_modes():
            scratch = probe.scratch(list(near))
        return max((self._tensors, *(scratch[kernel] + beside for kernel, beside in near.items())))


class Ran(NamedTuple):
    """One op, just after it has run."""

    op: Any
    args: Any
    kwargs: dict[str, Any]
    operands: list[Tensor]
    result: Any
    made: dict[int, UntypedStorage]  # by address
    kernel: Kernel | None
    cost: int
    flops: int


class Meter(Mode):
    """Follows the storages that are made under it on one kind of device, until they are freed."""

    def __init__(self, device: torch.device, cost: models.Cost, guard: Guard | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device, self.guard, self.made, self.peak = device, guard, Tally(device), Peak()
        self.cost = self.flops = self.largest = 0
        self.varies = False  # whether the data has decided a size
        # The cost and FLOPs of each `autograd.Function`'s forward, by when its node was made.
        self.forwards: dict[int, tuple[int, int]] = {}
        self._formula, self._on_fakes = models.resolve(cost, device)[1], compat.faking()

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if compat.faking() and not self._on_fakes:
            return op(*args, **kwargs)  # a DTensor is working out its result's sizes
        operands = list(tensors((args, kwargs)))
        result = self._guarded(op, args, kwargs, operands)
        results = list(tensors(result))
        given = storages(operands)
        made = {k: s for k, s in storages_on(self.device, results).items() if k not in given}
        for storage in made.values():
            self.largest = max(self.largest, self.made.add(storage))
            if self.guard:
                self.guard.track(storage)
        kernel = _kernel(op, args, kwargs, result, operands) if results else None
        work = flops(kernel) if kernel else 0
        moved = sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in parts(operands + results))
        half = any(x.is_floating_point() and x.itemsize <= 2 for x in operands)
        cost = self._formula.nanoseconds(work, moved, half, 1)
        self.note(Ran(op, args, kwargs, operands, result, made, kernel, cost, work))
        return result

    def note(self, ran: Ran) -> None:
        self.peak.note(self.made.bytes, ran.kernel)
        self.cost, self.flops = self.cost + ran.cost, self.flops + ran.flops
        self.varies |= traits_of(ran.op).varies or _reads_values(ran.op, ran.operands)
        if compat.inside_function():
            cost, work = self.forwards.get(node := torch_compat.autograd_clock() - 1, (0, 0))
            self.forwards[node] = cost + ran.cost, work + ran.flops

    def before_write(self, tensor: Tensor) -> None:
        """An op is about to overwrite a tensor that was not made under this meter."""
        if self.guard:
            self.guard.before_write(tensor)

    def _guarded(self, op: Any, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> Any:
        if self.guard is None:
            return op(*args, **kwargs)
        for tensor in written_by(op, args, kwargs):
            if not storages([tensor]).keys() <= self.made.sizes.keys():
                self.before_write(tensor)
        device = next(
            (x.device for x in operands if x.device.type == self.device.type), self.device
        )
        self.guard.before_op(str(op), lambda: self._need(op, args, kwargs, operands), device)
        traits = traits_of(op)
        self.guard.has_exchanged |= traits.is_collective
        while True:
            try:
                return op(*args, **kwargs)
            except torch.OutOfMemoryError:
                # Any of these may have had its effect already.
                spent = traits.written or traits.is_collective or traits.is_random
                if spent or not self.guard.recover():
                    raise

    def _need(self, op: Any, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> int:
        kernel = _kernel(op, args, kwargs, None, operands)
        return 0 if kernel is None else _result_bytes(kernel, self.device)


def _kernel(
    op: Any, args: Any, kwargs: dict[str, Any], result: Any, operands: list[Tensor]
) -> Kernel | None:
    """The call by its sizes alone, unless it has arguments that sizes do not describe."""
    dense = all(x.layout is torch.strided and not x.is_nested for x in operands)
    if not (dense and isinstance(op, torch_compat.OpOverload)) or traits_of(op).is_collective:
        return None
    return Kernel.of(
        op, args, kwargs | {"generator": None} if "generator" in kwargs else kwargs, result
    )


def _reads_values(op: Any, operands: list[Tensor]) -> bool:
    """A mask picks elements, or an integer is read, which may then be used as a size."""
    if op is aten.index.Tensor:
        return any(x.dtype is torch.bool for x in operands[1:])
    return op is aten._local_scalar_dense.default and operands[0].dtype in (torch.int, torch.long)


def _may_take_scratch(kernel: Kernel) -> bool:
    if torch.Tag.pointwise in kernel.target.tags:  # the CPU converts mixed types beforehand
        return kernel.device.type == "cpu" and len({x.dtype for x in kernel.inputs}) > 1
    return kernel.target.namespace == "aten" and bool(flops(kernel) or formulas.scratch(kernel))


@lru_cache(maxsize=4096)
def _result_bytes(kernel: Kernel, device: torch.device) -> int:
    """What an op will allocate. If the data decides that, it is taken for as much as it reads."""
    try:
        with compat.without_modes(), torch_compat.quiet_fake_mode():
            args, kwargs = kernel.arguments(Layout.empty)
            given = storages(tensors((args, kwargs)))
            made = storages_on(device, tensors(kernel.target(*args, **kwargs)))
    except Exception:  # any op may lack a fake kernel, and says so in its own way
        return (
            sum(x.allocated_bytes for x in kernel.inputs) if traits_of(kernel.target).varies else 0
        )
    return sum(allocated(s.nbytes(), device) for key, s in made.items() if key not in given)
