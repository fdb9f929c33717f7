"""Decide which activations a PyTorch training step saves and which it recomputes.

Importing this package loads neither torch nor a solver back end.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from acsolve.core.errors import AcsolveError, BudgetError, InputError, PlanWarning, ScheduleError
from acsolve.core.graph import Buffer, Graph, Op
from acsolve.core.link import Link, Transfer
from acsolve.core.schedule import Schedule, schedule_from_saved
from acsolve.core.simulate import simulate
from acsolve.core.solution import Solution, Status

if TYPE_CHECKING:
    from acsolve.formats.load import load, load_all
    from acsolve.integrations.enabling import disable, enable
    from acsolve.integrations.fitting import fit
    from acsolve.pytorch.check.verify import verify
    from acsolve.pytorch.costs.formulas import declare_scratch
    from acsolve.pytorch.rehearsal import capture, capture_all
    from acsolve.pytorch.step import compile
    from acsolve.report.explain.live import explain
    from acsolve.solvers.packing import knapsack
    from acsolve.solvers.solve import solve

__version__ = "0.2.0"

__all__ = [
    "AcsolveError",
    "BudgetError",
    "Buffer",
    "Graph",
    "InputError",
    "Link",
    "Op",
    "PlanWarning",
    "Schedule",
    "ScheduleError",
    "Solution",
    "Status",
    "Transfer",
    "capture",
    "capture_all",
    "compile",
    "declare_scratch",
    "disable",
    "enable",
    "explain",
    "fit",
    "knapsack",
    "load",
    "load_all",
    "schedule_from_saved",
    "simulate",
    "solve",
    "verify",
]

_HOMES = {
    "capture": "pytorch.rehearsal",
    "capture_all": "pytorch.rehearsal",
    "compile": "pytorch.step",
    "declare_scratch": "pytorch.costs.formulas",
    "disable": "integrations.enabling",
    "enable": "integrations.enabling",
    "explain": "report.explain.live",
    "fit": "integrations.fitting",
    "knapsack": "solvers.packing",
    "load": "formats.load",
    "load_all": "formats.load",
    "solve": "solvers.solve",
    "verify": "pytorch.check.verify",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"acsolve.{_HOMES[name]}"), name)
    if name in ("analysis", "pytorch", "solvers", "trials"):
        return import_module(f"acsolve.{name}")
    raise AttributeError(f"module 'acsolve' has no attribute {name!r}")
