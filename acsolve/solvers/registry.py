"""Solvers by name: the files in `builtin`, `acsolve.solvers` entry points, and `module:Class`."""

import pkgutil
import sys
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from acsolve.core.errors import InputError
from acsolve.solvers import builtin
from acsolve.solvers.protocol import Solver

GROUP = "acsolve.solvers"


def names() -> list[str]:
    """The names of the built-in solvers and the installed plugins."""
    return sorted({*_builtin_names(), *entry_points(group=GROUP).names})


def get(solver: str | Solver, **options: object) -> Solver:
    """The solver of that name, with `options` as its fields. A solver object passes through."""
    if not isinstance(solver, str):
        if options:
            raise InputError(f"options go with a solver's name, not with the object {solver!r}")
        if isinstance(solver, type) or not isinstance(solver, Solver):
            raise InputError(f"solver must be a name or a solver object, not {solver!r}")
        return solver
    factory = _load(solver)
    try:
        made = factory(**options)
    except TypeError as error:
        raise InputError(f"solver {solver!r} does not take these options: {error}") from error
    except InputError:
        raise
    except ValueError as error:  # how a plugin usually refuses a value
        raise InputError(f"solver {solver!r} refuses these options: {error}") from error
    if isinstance(made, type) or not isinstance(made, Solver):
        raise InputError(
            f"solver {solver!r} needs a method `solve(problem)`, and `limits`, such as ('peak',)"
        )
    return made


def source_of(name: str) -> Path | None:
    """The file of a solver that is named as `module:Class`."""
    file = getattr(_module_of(name), "__file__", None) if ":" in name else None
    return Path(file) if file else None


def name_of(solver: str | Solver) -> str:
    return solver if isinstance(solver, str) else type(solver).__name__.lower()


@cache
def _builtin_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(builtin.__path__)]


def _load(name: str) -> Any:
    if ":" in name:
        return getattr(_module_of(name), name.rpartition(":")[2])
    if name in _builtin_names():
        return getattr(import_module(f"{builtin.__name__}.{name}"), name.capitalize())
    for entry in entry_points(group=GROUP, name=name):
        try:
            return entry.load()
        except Exception as error:
            raise InputError(f"the plugin for solver {name!r} failed to load: {error}") from error
    raise InputError(
        f"unknown solver {name!r}: choose from {', '.join(names())}, or give module:Class"
    )


def _module_of(name: str) -> ModuleType:
    """For `module:Class`, which may be in the working folder, or `path/to/file.py:Class`."""
    place, _, attribute = name.rpartition(":")
    file = Path(place).expanduser().absolute() if place.endswith(".py") else None
    if file and not file.is_file():
        raise InputError(f"solver {name!r}: there is no file {file}")
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        module = import_module(file.stem if file else place)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"solver {name!r} cannot be imported: {cause}") from error
    origin = getattr(module, "__file__", None)
    if file and not (origin and file.samefile(origin)):
        raise InputError(f"solver {name!r}: another module is called {file.stem}, so rename it")
    if not hasattr(module, attribute):
        raise InputError(f"solver {name!r}: {origin or place} has no {attribute!r}")
    return module
