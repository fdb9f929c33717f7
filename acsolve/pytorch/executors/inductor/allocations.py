"""Turn code that runs on fake tensors into a graph of its allocations, for `simulate` to judge."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from acsolve.core.graph import Buffer, Graph, Op
from acsolve.core.step import Indices
from acsolve.lowering.facts import allocated
from acsolve.pytorch import compat
from acsolve.pytorch.costs.kernel import Kernel
from acsolve.pytorch.costs.pricing import Scratch
from acsolve.pytorch.fx.values import tensors


class Allocations(compat.TorchDispatchMode):
    """Notes each allocation and library call as an op, which reads whatever is freed after it."""

    supports_higher_order_operators = True

    def __init__(self, scratch: Mapping[str, int]) -> None:
        """`scratch` gives, by target, that of the ops which cannot be probed."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.scratch = scratch
        self.ops = [Op("start")]
        self.kernels: dict[int, Kernel] = {}  # by op
        self.buffers: list[Buffer] = []
        self.alive: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        given = set(map(_storage, tensors((args, kwargs))))
        new = [x for x in tensors(result) if _storage(x) not in given]
        if compat.mutates(func) or (new and "empty" not in str(func)):
            index = self.add(str(func), new, scratch=self._known(func, args))
            self.kernels[index] = Kernel.of(func, args, kwargs, result)
        elif new:
            self.add(str(func), new)
        return result

    def add(self, name: str, made: Iterable[Any] = (), reads: Indices = (), **fields: Any) -> int:
        """Append an op that makes these values, and give its index."""
        last, freed = self.ops[-1], [self.alive.pop(k) for k in list(self.alive) if k.expired()]
        self.ops[-1] = replace(
            last, reads=(*last.reads, *(b for b in freed if b not in last.writes))
        )
        start = len(self.buffers)
        for x in tensors(list(made)):
            if self.alive.setdefault(_storage(x), len(self.buffers)) == len(self.buffers):
                size = allocated(x.untyped_storage().nbytes(), x.device)
                self.buffers.append(Buffer(name, size))
        known = tuple(buffer for buffer in reads if buffer is not None)
        self.ops.append(Op(name, known, tuple(range(start, len(self.buffers))), **fields))
        return len(self.ops) - 1

    def add_inputs(self, values: Sequence[Any]) -> Indices:
        for x in tensors(values):
            self.alive[_storage(x)] = len(self.buffers)
            self.buffers.append(Buffer("input", 0, "input"))
        return self.buffers_of(values)

    def buffers_of(self, values: Sequence[Any]) -> Indices:
        return tuple(self.alive.get(_storage(x)) if isinstance(x, Tensor) else None for x in values)

    def graph(self, boundary: int, kept: set[int | None], scratch: Scratch) -> Graph:
        with compat.unset_fake_temporarily():
            found = scratch(list(set(self.kernels.values())))
        ops = list(self.ops)
        for index, kernel in self.kernels.items():
            ops[index] = replace(ops[index], scratch=max(ops[index].scratch, found.get(kernel, 0)))
        buffers = (replace(buffer, kept=i in kept) for i, buffer in enumerate(self.buffers))
        return Graph(tuple(ops), tuple(buffers), boundary)

    def _known(self, func: Any, args: Any) -> int:
        if getattr(func, "namespace", "") == "aten":
            return 0
        replayed = func in (compat.run_and_save_rng_state, compat.run_with_rng_state)
        return self.scratch.get(str(next(filter(callable, args)) if replayed else func), 0)


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
