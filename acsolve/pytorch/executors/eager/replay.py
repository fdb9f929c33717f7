"""Run a block's own Python again, with work done only by the ops that an empty slot needs.

The record itself is never replayed: a Triton kernel or a C extension writes where the dispatcher
does not see it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from acsolve.pytorch.executors.eager.collectives import Collective, is_exchange
from acsolve.pytorch.executors.eager.record import Record
from acsolve.pytorch.executors.eager.results import Made, Operand, described, each_tensor
from acsolve.pytorch.fx.values import tensors
from acsolve.pytorch.regions import compat
from acsolve.pytorch.regions.calls import Diverged
from acsolve.pytorch.regions.meter import Mode


class Whole(Mode):
    """Runs every op but the collectives, which give what they gave at first."""

    def __init__(self, collectives: Sequence[Collective]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._collectives = iter(collectives)

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not is_exchange(op):
            return op(*args, **kwargs)
        if (first := next(self._collectives, None)) is None or first.op is not op:
            raise Diverged("would have repeated a collective")
        return first.again(args, kwargs)


class Following(Whole):
    """Checks that the ops are those of a record, and notes what they return at these sizes."""

    def __init__(self, record: Record, collectives: Sequence[Collective]) -> None:
        super().__init__(collectives)
        self.results: list[Any] = []
        self._ops, self._on_fakes = enumerate(record.ops), compat.faking()

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if compat.faking() and not self._on_fakes:
            return op(*args, **kwargs)  # a DTensor is working out its result's sizes
        index, recorded = next(self._ops, (0, None))
        if recorded is None or recorded.op is not op:
            raise Diverged(f"ran {op} out of turn")
        return self.step(index, op, args, kwargs)

    def step(self, index: int, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = super().run(op, args, kwargs)
        self.results.append(described(result, list(tensors((args, kwargs)))))
        return result


class Shortcut(Following):
    """Any op that is not `needed` gives a held tensor, or else one that nothing will read."""

    def __init__(
        self,
        record: Record,
        collectives: Sequence[Collective],
        results: Sequence[Any],
        needed: frozenset[int],
        answers: Mapping[int, UntypedStorage],
    ) -> None:
        super().__init__(record, collectives)
        self._record, self._results, self._needed, self._answers = record, results, needed, answers
        # Since nothing reads them, all of those others share one storage on each device.
        sizes = Counter[torch.device]()
        for index in set(range(len(results))) - needed:
            found = zip(record.ops[index].makes, _in(results[index]), strict=False)
            for result in (
                x for number, x in found if isinstance(x, Made) and number not in answers
            ):
                sizes[result.layout.device] = max(sizes[result.layout.device], result.reach)
        self.noise = {
            device: torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
            for device, size in sizes.items()
        }

    def step(self, index: int, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if index in self._needed or index >= len(self._results):
            return Whole.run(self, op, args, kwargs)
        numbers = iter(self._record.ops[index].makes)

        def stand_in(result: Made | Operand) -> Tensor:
            storage = self._answers.get(next(numbers))  # type: ignore[arg-type]
            if isinstance(result, Operand):
                return list(tensors((args, kwargs)))[result.place]
            (layout, offset) = result
            storage = self.noise[layout.device] if storage is None else storage
            tensor = torch.empty(0, dtype=layout.dtype, device=layout.device)
            return tensor.set_(storage, offset, layout.shape, layout.stride)

        return each_tensor(self._results[index], Made | Operand, stand_in)


def _in(result: Any) -> list[Made | Operand]:
    found: list[Made | Operand] = []
    each_tensor(result, Made | Operand, found.append)
    return found
