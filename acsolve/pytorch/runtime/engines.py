"""What the engines of distributed training do around a model's blocks."""

from collections.abc import Iterable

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
