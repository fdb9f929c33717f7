"""The kinds of place in which a call may keep state, each with a way to read it and put it back."""

import functools
import operator
import random
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from acsolve.pytorch.compat import accumulation_hooks, tensor_hooks
from acsolve.pytorch.regions.storages import storages

_MISSING = object()
_HOOKS = (tensor_hooks, accumulation_hooks)


class Place(NamedTuple):
    """Something that a call may change: how to read it, and how to put a reading back."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]


def _same(now: Any, then: Any) -> bool:
    return len(now) == len(then) and all(map(operator.is_, now, then))


def _entry(item: tuple[Any, Any]) -> tuple[Any, int]:
    return item[0] if type(item[0]) is str else id(item[0]), id(item[1])


def _write_dict(table: dict[Any, Any], reading: dict[Any, Any]) -> None:
    if not (table or reading) or list(map(_entry, table.items())) == [
        *map(_entry, reading.items())
    ]:
        return
    # Entry by entry, since another thread may be reading the module whose attributes these are.
    for key in table.keys() - reading.keys():
        del table[key]
    in_order = _same(table, list(reading)[: len(table)])
    for key, value in reading.items():
        if not in_order and key in table:
            del table[key]
        if table.get(key, _MISSING) is not value:
            table[key] = value


def _write_weights(table: dict[Any, Any], reading: dict[Any, Any]) -> None:
    """FSDP swaps a weight for its shard and back, whenever it sees fit."""
    if not any(hasattr(x, "device_mesh") for x in (*table.values(), *reading.values())):
        _write_dict(table, reading)


def _write_tensor(tensor: Tensor, reading: tuple[Tensor, bool]) -> None:
    data, requires_grad = reading
    if storages([tensor]).keys() != storages([data]).keys():
        tensor.data = data
    if tensor.requires_grad != requires_grad and tensor.is_leaf:
        tensor.requires_grad = requires_grad


def _read_hooks(tensor: Tensor) -> list[dict[Any, Any]]:
    return [dict(hooks_of(tensor)) for hooks_of in _HOOKS]


def _write_hooks(tensor: Tensor, reading: list[dict[Any, Any]]) -> None:
    for hooks_of, hooks in zip(_HOOKS, reading, strict=True):
        _write_dict(hooks_of(tensor), hooks)


def _write_items(container: Any, reading: list[Any]) -> None:
    if not _same(container, reading):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(reading)


@functools.lru_cache(maxsize=4096)
def variables(names: tuple[str, ...]) -> Place:
    def write(space: dict[str, Any], reading: list[Any]) -> None:
        for name, value in zip(names, reading, strict=True):
            if space.get(name, _MISSING) is not value:
                space.pop(name) if value is _MISSING else space.update({name: value})

    return Place(lambda space: [space.get(name, _MISSING) for name in names], write)


@functools.lru_cache(maxsize=4096)
def attributes(names: tuple[str, ...]) -> Place:
    def read(holder: Any) -> list[Any]:
        if isinstance(holder, type):
            return [vars(holder).get(name, _MISSING) for name in names]
        return [getattr(holder, name, _MISSING) for name in names]

    def write(holder: Any, reading: list[Any]) -> None:
        for name, now, then in zip(names, read(holder), reading, strict=True):
            if now is not then:
                delattr(holder, name) if then is _MISSING else setattr(holder, name, then)

    return Place(read, write)


def _read_cell(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not set yet
        return _MISSING


def _write_cell(cell: Any, reading: Any) -> None:
    if reading is not _MISSING and _read_cell(cell) is not reading:
        cell.cell_contents = reading


DICT = Place(lambda table: dict(table.items()), _write_dict)
WEIGHTS = Place(dict, _write_weights)
SEQUENCE = SET = Place(list, _write_items)
TENSOR = Place(lambda x: (x.data, x.requires_grad), _write_tensor)
HOOKS = Place(_read_hooks, _write_hooks)
CELL = Place(_read_cell, _write_cell)
ARRAY = Place(np.copy, np.copyto)
TORCH_GENERATOR = Place(lambda g: g.clone_state(), lambda g, old: g.set_state(old.get_state()))
PYTHON_GENERATOR = Place(lambda g: g.getstate(), lambda g, old: g.setstate(old))
NUMPY_GENERATOR = Place(lambda g: g.get_state(), lambda g, old: g.set_state(old))
_BIT_GENERATOR = Place(
    lambda g: g.bit_generator.state, lambda g, old: setattr(g.bit_generator, "state", old)
)
_VARIABLE = Place(lambda v: v.get(_MISSING), lambda v, old: old is _MISSING or v.set(old))
BY_TYPE: tuple[tuple[type, Place], ...] = (
    (torch.Generator, TORCH_GENERATOR),
    (random.Random, PYTHON_GENERATOR),
    (np.random.RandomState, NUMPY_GENERATOR),
    (np.random.Generator, _BIT_GENERATOR),
    (np.ndarray, ARRAY),
    (ContextVar, _VARIABLE),
)
