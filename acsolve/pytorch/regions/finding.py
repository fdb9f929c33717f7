"""Find a model's regions: its blocks, and its head."""

import inspect
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal

from torch import nn
from torch.nn.parameter import is_lazy

from acsolve.core.errors import InputError
from acsolve.pytorch.regions import compat
from acsolve.pytorch.regions.deferred import WIDENING

Blocks = Literal["auto", False] | tuple[type[nn.Module], ...]

STACKS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


def checked(blocks: object) -> Blocks:
    """`blocks=`, with one class or a list of them as a tuple."""
    if blocks is False or blocks == "auto":
        return "auto" if blocks else False
    kinds = tuple(blocks) if isinstance(blocks, list | tuple | set) else (blocks,)
    if not kinds or not all(isinstance(k, type) and issubclass(k, nn.Module) for k in kinds):
        raise InputError(f"blocks must be 'auto', False or classes of modules, not {blocks!r}")
    return kinds


def blocks_of(model: nn.Module, blocks: Blocks) -> list[nn.Module]:
    """The outermost submodules of the given classes, or for "auto" the layers of its stacks."""
    if isinstance(blocks, tuple):
        wanted = {module for module in model.modules() if isinstance(module, blocks)} - {model}
        if not wanted:
            names = " or ".join(kind.__name__ for kind in blocks)
            raise InputError(f"blocks= names {names}, and the model has no such submodule")
    else:
        wanted = _layers(model) if blocks else set()
    return list(dict.fromkeys(_outermost(model, wanted)))


def head_of(model: nn.Module, blocks: list[nn.Module]) -> nn.Linear | None:
    """The widest linear layer outside the blocks, if it widens as a language model's head does."""
    inside = {module for block in blocks for module in block.modules()}
    # FSDP gives a layer that it shards another class, and frees its weight before the loss.
    linear = [m for m in model.modules() if type(m) is nn.Linear and m not in inside]
    widening = [m for m in linear if m.out_features >= WIDENING * m.in_features]
    return max(reversed(widening), key=lambda layer: layer.out_features, default=None)


def norms_beside(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """Those that are called beside a stack of blocks, as a transformer's last one is."""
    children = (
        child for parent in (model, *leading_to(model, blocks)) for child in parent.children()
    )
    return [
        m
        for m in children
        if type(m).__name__.endswith(("RMSNorm", "LayerNorm")) and m not in blocks and blocks
    ]


def leading_to(
    model: nn.Module, blocks: list[nn.Module], with_stacks: bool = False
) -> list[nn.Module]:
    """The modules between `model` and its blocks that can be called, or else all of them."""
    wanted, found = set(blocks), list[nn.Module]()

    def leads(module: nn.Module) -> bool:
        if module in wanted or not any([leads(child) for child in module.children()]):  # noqa: C419
            return module in wanted
        if module is not model and (with_stacks or _forward_of(module) is not nn.Module.forward):
            found.append(module)
        return True

    leads(model)
    return list(dict.fromkeys(found))


def _layers(model: nn.Module) -> set[nn.Module]:
    """What its library would checkpoint, and the members of stacks that are not stages of more."""
    stacks = [_members(module) for module in model.modules() if isinstance(module, STACKS)]
    members = {module for stack in stacks for module in stack if _is_composite(module)}
    twins: set[nn.Module] = set()
    for stack in stacks:
        forms = Counter(map(_form_of, stack))
        twins |= {module for module in stack if forms[_form_of(module)] > 1} & members
    kinds = {type(module) for module in twins} - {nn.Sequential}
    layers = twins | {module for module in members if type(module) in kinds}
    marked = {m for m in model.modules() if _is_marked(m)} - {model}
    outer = {m for m in marked if len(marked.intersection(m.modules())) > 1}
    layers = (
        layers | marked | {x for m in outer for x in m.children() if _is_composite(x)}
    ) - outer
    # A stage of a ResNet or of a U-Net holds layers. A layer with twins may hold experts.
    stages = {m for m in members - layers if not layers.isdisjoint(m.modules())}
    stages |= {m for m in members if _is_stage(m, members)}
    return (layers | members) - stages


def _is_stage(module: nn.Module, members: set[nn.Module]) -> bool:
    """Whether it says that it checkpoints its own layers."""
    checkpoints = any(hasattr(module, x) for x in ("gradient_checkpointing", "grad_checkpointing"))
    inner = (m for m in module.modules() if m is not module)
    return checkpoints and not _is_marked(module) and not members.isdisjoint(inner)


def _is_marked(module: nn.Module) -> bool:
    names = (kind.__name__ for kind in type(module).__mro__)
    return "GradientCheckpointingLayer" in names or bool(compat.inside_region(_forward_of(module)))


def _forward_of(module: nn.Module) -> Any:
    return inspect.getattr_static(type(module), "forward")  # a scripted class's cannot be read


def _members(stack: Any) -> list[nn.Module]:
    return [
        m for m in (stack.values() if isinstance(stack, nn.ModuleDict) else stack) if m is not None
    ]


def _form_of(module: nn.Module) -> tuple[Any, ...]:
    return type(module), *(x.shape for x in module.parameters() if not is_lazy(x))


def _is_composite(module: nn.Module) -> bool:
    """A single layer has nothing inside it to recompute, unless it is recurrent or one's own."""
    if _forward_of(module) is nn.Module.forward or not any(True for _ in module.parameters()):
        return False
    own = not type(module).__module__.startswith("torch.")
    return own or isinstance(module, nn.RNNBase) or any(True for _ in module.children())


def _outermost(module: nn.Module, wanted: set[nn.Module]) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if child in wanted else _outermost(child, wanted)
