"""All that a call can see besides its tensor arguments, kept so that it can run again.

A second run must see what the first saw, and leave no trace. So a `State` walks from the call's
modules, arguments and functions to every attribute, container, variable and generator in reach, and
notes what each holds. The walk is bounded, and `calls.py` checks a second run against the first.
"""

import ctypes
import functools
import io
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn

from acsolve.pytorch.compat import FakeTensor, version_of
from acsolve.pytorch.regions import compat, places
from acsolve.pytorch.regions.storages import PLAIN, storages

SMALL_BYTES = 2**16  # a buffer up to this size is copied before each call, in case it changes

_HOPS = 5  # from the call's own modules, through objects, functions and containers
_MOST_OBJECTS = 4000  # besides those modules
_LONGEST_WALKED = 256  # of a longer container, the entries are noted but not looked into
_CACHE = type(functools.cache(print))
_ATOMS = frozenset(
    (int, float, complex, bool, str, bytes, type(None), range, slice, types.BuiltinFunctionType)
) | {torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format}
# These keep books on the pass that is running, as FSDP does, and must see a second run as one.
_ENGINES = frozenset(("torch", "deepspeed", "accelerate", "acsolve", "triton", "_pytest"))
# Their functions keep no state in global variables that decides a block's values.
_LIBRARIES = _ENGINES | sys.stdlib_module_names | {"numpy", "transformers", "diffusers", "peft"}
_PLAIN_DATA = frozenset(("types", "argparse", "collections"))  # stdlib modules with mere holders

_ATTENTION_KERNELS = [
    (
        getattr(torch.backends.cuda, f"{name}_enabled"),
        getattr(torch.backends.cuda, f"enable_{name}"),
    )
    for name in ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp")
]
_SWITCHES = (*_ATTENTION_KERNELS, (torch.get_default_dtype, torch.set_default_dtype))


@dataclass(frozen=True)
class Modes:
    """The settings that decide what an op gives."""

    grad: bool
    autocast: tuple[tuple[str, bool, torch.dtype], ...]
    switches: tuple[Any, ...]

    @classmethod
    def now(cls) -> Self:
        kinds = ("cpu", "cuda") if torch.cuda.is_initialized() else ("cpu",)
        casts = ((k, torch.is_autocast_enabled(k), torch.get_autocast_dtype(k)) for k in kinds)
        return cls(torch.is_grad_enabled(), tuple(casts), tuple(get() for get, _ in _SWITCHES))

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for kind, enabled, dtype in self.autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled))
            for (get, put), value in zip(_SWITCHES, self.switches, strict=True):
                if (present := get()) != value:
                    stack.callback(put, present)
                    put(value)
            yield


class State:
    """What `roots` reach, as it is now. Of the tensors, only the small buffers are copied."""

    def __init__(self, roots: Iterable[Any], devices: Iterable[torch.device] = ()) -> None:
        self.obstacle = ""  # why the call cannot be run again, if it cannot
        self.modules: list[nn.Module] = []  # those among the roots, with their submodules
        self.tensors: list[Tensor] = []
        self.own: list[Tensor] = []  # of those, the modules' weights and buffers
        self.caches: list[Any] = []  # of `functools`, which can be emptied but not put back
        self._readings: list[tuple[places.Place, Any, Any]] = []
        self._copies: dict[int, tuple[UntypedStorage, UntypedStorage | bytes]] = {}
        self._written: list[Tensor] = []
        self.modes, self._function_modes = Modes.now(), compat.function_modes()
        self._walk(roots)
        cards = {x.device for x in self.own if type(x) in PLAIN and x.is_cuda} | set(devices)
        generators = (torch.cuda.default_generators[c.index] for c in cards if c.type == "cuda")
        for generator in (torch.default_generator, *generators):
            self._note(places.TORCH_GENERATOR, generator)
        self._shared: list[Any] = [(places.PYTHON_GENERATOR, random, random.getstate())]
        self._shared.append((places.NUMPY_GENERATOR, np.random, np.random.get_state()))
        self._versions = [version_of(x) for x in self.tensors]
        self.has_large_buffers = False  # which only a dispatch mode can see being written
        for tensor in self.own:
            if (
                type(tensor) in PLAIN
                and tensor.layout is torch.strided
                and not _is_gathered(tensor)
            ):
                self._note(places.TENSOR, tensor)
            if not (isinstance(tensor, nn.Parameter) or tensor.requires_grad):
                self.keep(tensor, most=SMALL_BYTES)
                self.has_large_buffers |= not self.has_kept(tensor)
        for tensor in self.tensors:
            if type(tensor) in PLAIN and tensor.requires_grad and not _is_gathered(tensor):
                self._note(places.HOOKS, tensor)
        for table in compat.tables_of_all_modules():
            self._note(places.DICT, table)

    def keep(self, tensor: Tensor, most: float = float("inf")) -> list[UntypedStorage]:
        """Copy a tensor that is about to be overwritten. Gives the memory that this takes."""
        self._written.append(tensor)
        new = {
            key: (storage, _copy_of(storage))
            for key, storage in storages([tensor]).items()
            if key not in self._copies
            and storage.nbytes() <= most
            and not (type(tensor) is FakeTensor or tensor.is_meta)
        }
        self._copies |= new
        return [copy for _, copy in new.values() if not isinstance(copy, bytes)]

    def has_kept(self, tensor: Tensor) -> bool:
        own = storages([tensor]).keys()
        # A fake has no bytes to copy, and counts as the tensor that it stands for would.
        kept = storages(self._written) if type(tensor) is FakeTensor else self._copies
        return bool(own) and own <= kept.keys()

    def changed(self) -> list[Tensor]:
        """The tensors that autograd has seen overwritten since, and of which there is no copy."""
        pairs = zip(self.tensors, self._versions, strict=True)
        return [x for x, version in pairs if version_of(x) != version and not self.has_kept(x)]

    @property
    def can_restore(self) -> bool:
        """Not if a write was missed, or has given its tensor a history."""
        return not (self.obstacle or self.changed() or any(x.grad_fn for x in self._written))

    def close(self) -> None:
        """The first run is over. A generator of the whole process that it did not draw from is
        left alone, since another thread may be using it."""
        (_, _, python), (_, _, numpy) = self._shared
        now: Any = np.random.get_state()
        drawn = random.getstate() != python, now[2:] != numpy[2:] or (now[1] != numpy[1]).any()
        self._readings += (x for x, used in zip(self._shared, drawn, strict=True) if used)
        self._shared = []

    def restore(self) -> None:
        """Put everything back as it was, for good."""
        for place, holder, reading in (*self._readings, *self._shared):
            place.write(holder, reading)
        for storage, copy in self._copies.values():
            _overwrite(storage, copy)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Inside, everything is as it was. Afterwards, it is as it is now."""
        readings = [(place, holder, place.read(holder)) for place, holder, _ in self._readings]
        copies = [(storage, _copy_of(storage)) for storage, _ in self._copies.values()]
        versions = [(x, version_of(x)) for x in self._written]
        self.restore()
        try:
            with ExitStack() as stack:
                stack.enter_context(self.modes.restored())
                for mode in self._function_modes:
                    if mode not in compat.function_modes():
                        stack.enter_context(mode)
                yield
        finally:
            torch.clear_autocast_cache()  # the caller's own autocast would keep this run's casts
            for place, holder, reading in readings:
                place.write(holder, reading)
            for storage, copy in copies:
                _overwrite(storage, copy)
            for tensor, version in versions:
                compat.set_version(tensor, version)

    def _note(self, place: places.Place, holder: Any) -> Any:
        self._readings.append((place, holder, reading := place.read(holder)))
        return reading

    def _walk(self, roots: Iterable[Any]) -> None:
        """Breadth first, so that the bounds leave out only what is far from the call."""
        seen: set[int] = set()
        level: list[Any] = []
        for root in roots:
            level += self._module_tree(root, seen) if isinstance(root, nn.Module) else [root]
        most = len(seen) + _MOST_OBJECTS
        for hops in range(_HOPS):
            found: list[Any] = []
            for value in level:
                if type(value) not in _ATOMS and id(value) not in seen and len(seen) < most:
                    seen.add(id(value))
                    found += self._visit(value, near=hops < 2)
            level = found

    def _module_tree(self, root: nn.Module, seen: set[int]) -> list[Any]:
        found, pending = [], [root]
        while pending:
            if (module := pending.pop()) is None or id(module) in seen:
                continue
            seen.add(id(module))
            self.modules.append(module)
            attributes = self._note(places.DICT, vars(module))
            pending += attributes[compat.CHILDREN].values()
            found.append(type(module))
            for name, value in attributes.items():
                if type(value) in _ATOMS or name in compat.IDLE_TABLES:
                    continue
                if name in (compat.WEIGHTS, compat.BUFFERS):
                    place = places.WEIGHTS if name == compat.WEIGHTS else places.DICT
                    self.own += (x for x in self._note(place, value).values() if x is not None)
                elif isinstance(value, dict) and (not value or name == compat.CHILDREN):
                    self._note(places.DICT, value)
                elif isinstance(value, Tensor):
                    self.own.append(value)
                else:
                    found.append(value)
        self.tensors = list(self.own)
        seen.update(map(id, self.own))
        return found

    def _visit(self, value: Any, near: bool) -> Iterable[Any]:
        """Note what `value` holds, and give what lies behind it."""
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return ()
        if isinstance(value, dict):
            return _if_short(self._note(places.DICT, value).values())
        if isinstance(value, list | set | deque):
            return _if_short(
                self._note(places.SET if isinstance(value, set) else places.SEQUENCE, value)
            )
        if isinstance(value, tuple | frozenset):
            return _if_short(value)
        for kind, place in places.BY_TYPE:
            if isinstance(value, kind):
                return (
                    [self._note(place, value)] if kind is ContextVar else self._leaf(place, value)
                )
        if isinstance(value, _CACHE):
            self.caches.append(value)
            return ()
        if isinstance(value, functools.partial):
            return value.func, *value.args, *value.keywords.values()
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
            return [value.__self__]
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            kinds = (kind for kind in value.__mro__ if _package(kind) not in _LIBRARIES)
            return [x for kind in kinds for x in self._class(kind)]
        if isinstance(value, Iterator) and near and not isinstance(value, io.IOBase):
            self.obstacle = f"it can reach a {type(value).__name__}, which cannot be rewound"
        return self._object(value)

    def _leaf(self, place: places.Place, value: Any) -> tuple[()]:
        if place is not places.ARRAY or (value.flags.writeable and value.nbytes <= SMALL_BYTES):
            self._note(place, value)
        return ()

    def _object(self, value: Any) -> Iterable[Any]:
        package = _package(type(value))
        foreign = package in _ENGINES or package in sys.stdlib_module_names - _PLAIN_DATA
        if isinstance(value, types.ModuleType) or (foreign and not isinstance(value, nn.Module)):
            return ()
        slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
        found = list(self._note(places.attributes(tuple(slots)), value)) if slots else []
        if isinstance(table := getattr(value, "__dict__", None), dict):
            found += self._note(places.DICT, table).values()
        return *found, type(value)

    def _class(self, kind: type) -> Iterator[Any]:
        names = tuple(name for name in vars(kind) if name == "__call__" or name[:2] != "__")
        for value in self._note(places.attributes(names), kind):
            yield value.fget if isinstance(value, property) else getattr(value, "__func__", value)

    def _function(self, function: types.FunctionType) -> Iterable[Any]:
        cells = [self._note(places.CELL, cell) for cell in function.__closure__ or ()]
        if _package(function) in _LIBRARIES:
            return cells
        names = _names_in(function.__code__)
        found = [
            *cells,
            *(function.__defaults__ or ()),
            *self._note(places.DICT, vars(function)).values(),
        ]
        spaces = [function.__globals__]
        for space in spaces:
            values = self._note(places.variables(names), space)
            own = (x for x in values if isinstance(x, types.ModuleType) and space is spaces[0])
            spaces += (vars(x) for x in own if x.__name__.partition(".")[0] not in _LIBRARIES)
            found += values
        return found


def contents(value: Any) -> Iterator[Callable[[], object]]:
    """For each container among a call's arguments, what puts back all that it now holds."""
    if isinstance(value, dict | list | deque):
        place = places.DICT if isinstance(value, dict) else places.SEQUENCE
        yield functools.partial(place.write, value, place.read(value))
    if isinstance(value, dict | list | deque | tuple):
        for inner in _if_short(value.values() if isinstance(value, dict) else value):
            yield from contents(inner)


def _package(defined: Any) -> str:
    return str(getattr(defined, "__module__", "")).partition(".")[0]


def _if_short(values: Any) -> Iterable[Any]:
    return values if len(values) <= _LONGEST_WALKED else ()


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return tuple({*code.co_names, *(name for x in inner for name in _names_in(x))})


def _is_gathered(weight: Tensor) -> bool:
    """Whether an engine swaps its data as it sees fit."""
    return hasattr(weight, "ds_id") or hasattr(weight, "_fsdp_flattened")


def _copy_of(storage: UntypedStorage) -> UntypedStorage | bytes:
    """Small copies on the host are Python's own, like the rest of a state."""
    if storage.device.type == "cpu" and storage.nbytes() <= SMALL_BYTES:
        return ctypes.string_at(storage.data_ptr(), storage.nbytes())
    with compat.without_modes():
        copy: UntypedStorage = storage.clone()
    return copy


def _overwrite(storage: UntypedStorage, copy: UntypedStorage | bytes) -> None:
    """A storage that has grown since, as an observer's does at first, keeps its later bytes."""
    if isinstance(copy, bytes):
        ctypes.memmove(storage.data_ptr(), copy, min(len(copy), storage.nbytes()))
    elif size := min(copy.nbytes(), storage.nbytes()):
        with compat.without_modes():
            storage[:size].copy_(copy[:size])
