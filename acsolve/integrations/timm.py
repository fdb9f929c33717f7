"""timm."""

from collections.abc import Iterator, Sequence

from torch import nn

from acsolve.integrations.overrides import Override, switched_off

CHECKPOINTING = "grad_checkpointing"


def overrides(modules: Sequence[nn.Module]) -> Iterator[Override]:
    """Its checkpointing is off."""
    return (switched_off(vars(m), CHECKPOINTING) for m in modules if hasattr(m, CHECKPOINTING))
