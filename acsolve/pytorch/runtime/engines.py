"""What the engines of distributed training do around a model's blocks."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import nn

from acsolve.pytorch.runtime import compat

# Beside a block's own weights and gradients, FSDP holds the next block's weights, what they are
# gathered into, and the input of the last reduce-scatter, which is often in float32.
_GATHERED_COPIES = 4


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


def buffer_bytes(block: nn.Module) -> int:
    """Of the buffers that an engine fills while this block runs, whose weights are gathered."""
    if not compat.is_sharded(block):
        return 0
    return _GATHERED_COPIES * sum(weight.nbytes for weight in block.parameters())


class Buffers(NamedTuple):
    """The bytes that an engine takes beside its shards."""

    throughout: int = 0
    at_the_end: int = 0  # of backward, beyond those, when no activation is left


def foreseen(model: nn.Module, blocks: Sequence[nn.Module], ranks: int) -> Buffers:
    """For a model that is not sharded yet, if FSDP2 shards each block and the root."""
    inside = {weight for block in blocks for weight in block.parameters()}
    root = [x for x in model.parameters() if x not in inside]
    groups = [list(block.parameters()) for block in blocks]
    weights = max(sum(x.nbytes for x in group) for group in groups)
    gradients = max(sum(x.nbytes for x in group if x.requires_grad) for group in groups)
    own = sum(x.nbytes for x in root if x.requires_grad)
    return Buffers(sum(x.nbytes for x in root) + 2 * weights + 2 * gradients, 2 * own)
