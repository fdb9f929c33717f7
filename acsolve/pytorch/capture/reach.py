"""The modules, tensors and generators that a step can reach from its model and its inputs."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from acsolve.pytorch import compat

_STATEFUL = (nn.Module, Tensor, torch.Generator)


def holders(roots: object) -> tuple[list[object], list[dict[str, Any]]]:
    """What `roots` reach, and the tables in which its modules keep their attributes."""
    found = list(_reachable(roots, set()))
    modules = {m: None for root in found if isinstance(root, nn.Module) for m in root.modules()}
    return found, [table for module in modules for table in compat.attribute_tables(module)]


def _reachable(root: object, seen: set[int]) -> Iterator[object]:
    """The modules, tensors and generators in `root`, and in what its functions close over."""
    for leaf in compat.tree_leaves(root):
        if id(leaf) in seen:
            continue
        seen.add(id(leaf))
        if isinstance(leaf, _STATEFUL):
            yield leaf
        elif isinstance(leaf, functools.partial):
            yield from _reachable((leaf.func, leaf.args, leaf.keywords), seen)
        elif inspect.ismethod(leaf):
            yield from _reachable((leaf.__self__, leaf.__func__), seen)
        elif inspect.isfunction(leaf):
            with contextlib.suppress(ValueError):  # a closure's variable may be unset
                outer = inspect.getclosurevars(leaf)
                yield from _reachable((dict(outer.nonlocals), dict(outer.globals)), seen)
        elif not (inspect.ismodule(leaf) or inspect.isclass(leaf)):
            members = getattr(leaf, "__dict__", {}).values()
            yield from _reachable([x for x in members if isinstance(x, _STATEFUL)], seen)
