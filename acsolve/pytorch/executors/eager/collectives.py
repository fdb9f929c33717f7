"""What a block receives from other ranks, kept so that one rank alone can run the block again."""

from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from acsolve.pytorch.executors.eager.results import Operand, each_tensor
from acsolve.pytorch.fx.values import tensors
from acsolve.pytorch.regions import compat
from acsolve.pytorch.regions.meter import Ran, traits_of, written_by

_PAIRWISE = ("send", "recv", "isend", "irecv", "batch_p2p")


def is_exchange(op: Any) -> bool:
    return traits_of(op).is_collective and not op.__name__.startswith(("wait_tensor", "_wrap"))


def is_pairwise(op: Any) -> bool:
    """Only the block's own code can wait for these, since a peer may not yet have done its part."""
    return is_exchange(op) and op.__name__.startswith(_PAIRWISE)


class Collective(NamedTuple):
    op: Any
    result: Any  # with an `Operand` for each tensor
    values: list[Tensor]  # copies, since the block may overwrite what it has received
    saves_before: int

    @classmethod
    def of(cls, ran: Ran, saves_before: int) -> "Collective":
        """It waits until the values are there."""
        received = _overwritten(ran.op, ran.args, ran.kwargs) or list(tensors(ran.result))
        if ran.op.namespace != "c10d":
            received = list(map(torch.ops._c10d_functional.wait_tensor, received))
        places, result = count(), each_tensor(ran.result, torch.ScriptObject, _finished)
        result = each_tensor(result, Tensor, lambda _: Operand(next(places)))
        return cls(ran.op, result, [x.clone() for x in received], saves_before)

    def again(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Write and return what the op did."""
        if targets := _overwritten(self.op, args, kwargs):
            for target, value in zip(targets, self.values, strict=True):
                target.copy_(value)
        given = targets or [x.clone() for x in self.values]
        return each_tensor(self.result, Operand, lambda found: given[found.place])


def _finished(work: Any) -> Any:
    """A stand-in, since a `Work` holds its thread's hooks, and those would keep the call alive."""
    work.wait()
    return compat.finished_work()


def _overwritten(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """c10d's own ops write their first argument, which their schemas do not say."""
    return list(tensors(args[0])) if op.namespace == "c10d" else written_by(op, args, kwargs)
