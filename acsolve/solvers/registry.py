"""Solvers by name: the files in `builtin`, and other packages' `acsolve.solvers` entry points."""

import pkgutil
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

from acsolve.core.errors import InputError
from acsolve.solvers import builtin
from acsolve.solvers.protocol import Solver

GROUP = "acsolve.solvers"


def names() -> list[str]:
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
        return get(factory(**options))
    except TypeError as error:
        raise InputError(f"solver {solver!r} does not take these options: {error}") from error
    except InputError:
        raise
    except ValueError as error:  # how a plugin usually refuses a value
        raise InputError(f"solver {solver!r} refuses these options: {error}") from error


def name_of(solver: str | Solver) -> str:
    return solver if isinstance(solver, str) else type(solver).__name__.lower()


@cache
def _builtin_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(builtin.__path__)]


def _load(name: str) -> Any:
    if name in _builtin_names():
        return getattr(import_module(f"{builtin.__name__}.{name}"), name.capitalize())
    for entry in entry_points(group=GROUP, name=name):
        try:
            return entry.load()
        except Exception as error:
            raise InputError(f"the plugin for solver {name!r} failed to load: {error}") from error
    raise InputError(f"unknown solver {name!r}: choose from {', '.join(names())}")
