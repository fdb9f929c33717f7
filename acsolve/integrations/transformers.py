"""Hugging Face transformers. diffusers names its checkpointing in the same way."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from acsolve.integrations.overrides import Override, switched_off

CHECKPOINTING = "gradient_checkpointing"
INPUT_HOOKS = ("make_inputs_require_grads", "make_inputs_require_grad")  # its own, and PEFT's


def overrides(modules: Sequence[nn.Module]) -> Iterator[Override]:
    """Its checkpointing is off, and so is the key-value cache, which training never reads."""
    yield from (switched_off(vars(m), CHECKPOINTING) for m in modules if hasattr(m, CHECKPOINTING))
    configs = {id(c): c for m in modules if hasattr(c := vars(m).get("config"), "__dict__")}
    yield from (switched_off(vars(config), "use_cache") for config in configs.values())


def input_hooks(modules: Sequence[nn.Module]) -> Iterator[Override]:
    """Checkpointing makes frozen embeddings need a gradient, which would break a traced graph."""
    for module in modules:
        if isinstance(module, nn.Embedding):
            hooks = module._forward_hooks
            named = (k for k, hook in hooks.items() if getattr(hook, "__name__", "") in INPUT_HOOKS)
            yield from (Override(hooks, key, lambda _: _nothing) for key in named)


def _nothing(*_: Any) -> None:
    return None
