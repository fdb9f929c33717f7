"""What the engines of distributed training do around a model's blocks."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from acsolve.core.errors import InputError
from acsolve.pytorch.compat import local_part
from acsolve.pytorch.regions.compat import current_mode
from acsolve.pytorch.regions.meter import Meter
from acsolve.pytorch.regions.storages import GATHERED, Tally, storages
from acsolve.pytorch.runtime import compat, fsdp, zero


def gathers_inside(modules: Iterable[nn.Module]) -> bool:
    """Whether weights are gathered for any of these submodules of a block, as it runs.

    Running the block again then repeats collectives, so every rank must do so, or none.
    """
    return any(
        compat.is_sharded(module) or any(hasattr(x, "ds_id") for x in module.parameters(False))
        for module in modules
    )


def is_distributed(model: object) -> bool:
    """Whether its forward talks to other ranks, so that one rank cannot start a call anew."""
    if not (isinstance(model, nn.Module) and torch.distributed.is_initialized()):
        return False
    return gathers_inside(model.modules()) or any(
        hasattr(x, "device_mesh") for x in model.parameters()
    )


def reduces_in_order(model: object) -> bool:
    """Whether every rank must make its gradients in one order, as ZeRO fills its buckets so.

    Tracing a block changes that order, and so does deferring a head that has a bias.
    """
    is_rank = isinstance(model, nn.Module) and torch.distributed.is_initialized()
    return is_rank and zero.optimizer_of(model.parameters()) is not None  # type: ignore[attr-defined]


def require_supported(weights: Iterable[Tensor], is_whole: bool, streams: bool) -> None:
    """For a distributed model, whose step is traced whole or whose weights are streamed."""
    if streams:
        raise InputError(
            "device= cannot stream weights that an engine has sharded: leave it out, and use "
            "FSDP2's CPUOffloadPolicy or ZeRO's offload_param"
        )
    if is_whole and any(hasattr(x, "ds_id") for x in weights):
        raise InputError(
            "under ZeRO-3 a weight is empty between its uses, so the step cannot be traced whole: "
            "use acsolve.enable with memory= or peak=, and its default backend and blocks"
        )


class Unit(NamedTuple):
    """The bytes of some weights that FSDP2 gathers together."""

    is_block: bool
    gathered: int
    gradients: int  # before they are reduced
    reduced: int  # the same, as the input of their reduce-scatter
    shards: int  # of those gradients, that are yet to be made on the device
    stays: bool  # gathered, from its forward to its backward
    waiting: int = 0  # of whole gradients that an accumulation keeps, and nothing else counts

    @classmethod
    def foreseen(cls, weights: Iterable[nn.Parameter], is_block: bool, ranks: int) -> "Unit":
        """Of weights that are not sharded yet, under `fully_shard` with its defaults."""
        sizes = [(x.nbytes, x.nbytes * x.requires_grad) for x in weights]
        gathered, gradients = sum(x for x, _ in sizes), sum(x for _, x in sizes)
        shards = gradients // ranks * (1 if is_block else 2)  # as in `_unit`
        return cls(is_block, gathered, gradients, gradients, shards, not is_block)


class Buffers(NamedTuple):
    """The bytes that an engine takes beside its shards, and beside what the step's plans count."""

    live: int = 0  # in tensors, during a block's backward
    pools: int = 0  # that its streams keep on a card, and give up only when the card is full
    at_the_end: int = 0  # of backward, in tensors, when no activation is left
    prefetched: int = 0  # of the live ones, those that are in another stream's pool

    @classmethod
    def of(cls, units: Sequence[Unit], is_traced: bool, sees_gathered: bool = False) -> "Buffers":
        """If the limit `sees_gathered` weights that stay, they need not be counted here."""
        blocks, others = ([x for x in units if x.is_block is kind] for kind in (True, False))
        block = max((x.gathered for x in blocks), default=0)
        # A block's weights, the next block's, and the input of the last reduce-scatter.
        live = 2 * max((x.gathered for x in blocks if not x.stays), default=0)
        live += max((x.reduced for x in blocks), default=0) + sum(x.waiting for x in units)
        live += sum(x.gathered for x in others if not x.stays)
        live += sum(x.gathered for x in units if x.stays and not sees_gathered)
        if is_traced:  # such plans have no room for gradients
            live += max((x.gradients for x in blocks), default=0)
            live += sum(x.gradients for x in others)
        # Two gathers overlap, so the largest is never alone. One block's is among the live ones.
        pools = max((x.gathered for x in units), default=0) + sum(x.shards for x in units)
        pools += block * all(x.stays for x in blocks)
        at_the_end = max((x.gradients + x.reduced for x in others), default=0)
        return cls(live, pools, at_the_end, block)


class Sharding:
    """A model's groups of weights under FSDP2. It has none under any other engine."""

    def __init__(self, model: object = None, blocks: Sequence[nn.Module] = ()) -> None:
        modules = model.modules() if isinstance(model, nn.Module) else ()
        self._weights = list(model.parameters()) if isinstance(model, nn.Module) else []
        self._inside = {block: fsdp.groups_of(block.modules()) for block in blocks}
        taken = {group for groups in self._inside.values() for group in groups}
        self._others = [x for x in fsdp.groups_of(modules) if x not in taken]

    def __bool__(self) -> bool:
        return bool(self._others) or any(self._inside.values())

    def buffers(self, is_traced: bool, reads_allocator: bool) -> Buffers:
        if optimizer := zero.optimizer_of(self._weights):
            return Buffers(zero.bytes_in_backward(optimizer, self._weights))
        units = [_unit(x, True, reads_allocator) for x in self._inside.values() if x]
        units += (_unit([group], False, reads_allocator) for group in self._others)
        return Buffers.of(units, is_traced, reads_allocator)

    def before_block(self, block: nn.Module, tally: Tally, has_pools: bool) -> None:
        """Keep what FSDP2 has gathered out of the step's own memory, since `buffers` counts it.

        Of a block's gradients only shards last, and those are in the pools if it `has_pools`.
        """
        own, meter = self._inside.get(block, ()), current_mode()
        for group in (*own, *self._others):
            for weight in fsdp.weights_of(group):
                for key in storages(weight.outputs):
                    tally.remove(key)
                    if isinstance(meter, Meter):
                        meter.made.remove(key)
                if weight.whole is not None:
                    lasting = local_part(weight.shard if group in own else weight.whole)
                    is_here = lasting.device == weight.whole.device
                    counts = is_here and not (has_pools and group in own)
                    vars(weight.whole)[GATHERED] = lasting.nbytes * counts


def _unit(groups: Sequence[Any], is_block: bool, reads_allocator: bool) -> Unit:
    gathered = gradients = reduced = shards = waiting = 0
    for group in groups:
        policy, ranks = group.mp_policy, fsdp.ranks_of(group)
        for weight in fsdp.weights_of(group):
            shard = local_part(weight.shard)
            count = weight.padded * ranks
            dtype = (shard.is_floating_point() and policy.param_dtype) or shard.dtype
            gathered += count * dtype.itemsize
            if weight.shard.requires_grad:
                size = count * (policy.reduce_dtype or dtype).itemsize
                gradients, reduced = gradients + count * dtype.itemsize, reduced + size
                is_missing = weight.shard.grad is None and shard.device.type == group.device.type
                shards += shard.nbytes * is_missing
                if weight.is_accumulating:
                    waiting += size * (not reads_allocator)
                else:
                    waiting += size * (not group.reduce_grads)
    stays = all(map(fsdp.stays_gathered, groups))
    # A reduce-scatter's result is made before it is cast, added or sent to the host.
    shards += reduced // ranks * (not is_block)
    return Unit(is_block, gathered, gradients, reduced, shards, stays, waiting)
