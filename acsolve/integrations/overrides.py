"""What a model does to save memory or to generate text, and must not do while a plan runs it.

Each override lasts for as long as any planned call runs, so the model looks the same from outside,
and it does not matter when a trainer turns these things on. Each library has a file of its own.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn


class Override(NamedTuple):
    """An entry of a table, such as an object's attributes, and what it becomes from what it is."""

    table: dict[Any, Any]
    key: Any
    change: Callable[[Any], Any]


# Finds a library's overrides among a model's modules.
Finder = Callable[[Sequence[nn.Module]], Iterable[Override]]

_lock = threading.Lock()
_applied: dict[tuple[int, Any], tuple[Any, Any, int]] = {}  # the old value, the new, and its users


def switched_off(table: dict[str, Any], key: str) -> Override:
    return Override(table, key, lambda value: False if value is True else value)


@contextmanager
def applied(overrides: Iterable[Override]) -> Iterator[None]:
    """Calls on several threads may overlap, so the last to end puts each value back."""
    held = []
    with _lock:
        for table, key, change in overrides:
            if key not in table:
                continue
            old, new, users = _applied.get((id(table), key)) or (table[key], change(table[key]), 0)
            if new is not old:
                table[key], _applied[id(table), key] = new, (old, new, users + 1)
                held.append((table, key))
    try:
        yield
    finally:
        with _lock:
            for table, key in held:
                old, new, users = _applied.pop((id(table), key))
                if users > 1:
                    _applied[id(table), key] = old, new, users - 1
                elif table.get(key) is new:
                    table[key] = old
