"""`knapsack`: the solvers of that family, on a bare instance."""

from array import array
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from math import lcm
from numbers import Rational, Real
from typing import Any

import numpy as np

from acsolve.core.errors import InputError
from acsolve.core.solution import Status
from acsolve.solvers import registry
from acsolve.solvers.allowance import Allowance
from acsolve.solvers.packing.items import Column, column
from acsolve.solvers.packing.solver import KnapsackSolver

Number = int | float | Fraction | Decimal

_LARGEST = 2**480  # so that ratios and products of two amounts are still floats


@dataclass(frozen=True)
class Choice:
    """The answer to a knapsack."""

    status: Status  # `optimal` if that is proved, and else `feasible`
    chosen: tuple[int, ...]  # indices, rising
    value: Number
    weight: Number


def knapsack(
    weights: Iterable[Number],
    values: Iterable[Number],
    capacity: Number,
    solver: str | KnapsackSolver = "dp",
    *,
    effort: float = 1.0,
    time_limit: float | None = None,
    **options: object,
) -> Choice:
    """The items of most value whose weights add up to `capacity` or less.

    Nothing is rounded: a float counts as the decimal that it prints as. `options` go to the
    solver, as in `solver="ilp", backend="pulp"`.
    """
    method = registry.get(solver, **options)
    if not isinstance(method, KnapsackSolver):
        name = registry.name_of(solver)
        raise InputError(f"{name!r} is not a knapsack solver: use greedy, dp, hirschberg or ilp")
    allowance = Allowance.start(effort, time_limit)
    weights, values = _listed("weights", weights), _listed("values", values)
    if len(weights) != len(values):
        raise InputError(f"there are {len(weights)} weights, but {len(values)} values")
    whole_weights, scale = _whole("weight", weights)
    whole_values, value_scale = _whole("value", values)
    room = int(_exact("the capacity", capacity) * scale)
    chosen, proved = method.choose(whole_weights, whole_values, room, allowance)
    return Choice(
        Status.OPTIMAL if proved else Status.FEASIBLE,
        tuple(np.asarray(chosen).tolist()),
        _like(values, int(whole_values[chosen].sum()), value_scale),
        _like(weights, int(whole_weights[chosen].sum()), scale),
    )


def _listed(what: str, numbers: Any) -> list[Any]:
    try:
        return list(numbers.tolist() if hasattr(numbers, "tolist") else numbers)
    except TypeError:
        raise InputError(f"the {what} must be a sequence of numbers, not {numbers!r}") from None


def _whole(what: str, numbers: list[Any]) -> tuple[Column, int]:
    """The numbers times the least factor that makes them all whole, and that factor."""
    with suppress(TypeError, OverflowError):  # the quick way takes only integers from 0 to 2**64
        return column(np.asarray(array("Q", numbers))), 1
    exact = [_exact(f"{what} {index}", number) for index, number in enumerate(numbers)]
    scale = lcm(*(number.denominator for number in exact))
    whole = [number.numerator * (scale // number.denominator) for number in exact]
    if max(whole) >= _LARGEST:
        raise InputError(f"the {what}s span more than the limit of {len(str(_LARGEST)) - 1} digits")
    return column(whole), scale


def _exact(what: str, number: Any) -> Fraction:
    try:
        if isinstance(number, Rational):
            exact = Fraction(int(number.numerator), int(number.denominator))
        elif isinstance(number, Real | Decimal):
            exact = Fraction(str(number))
        else:
            raise ValueError
    except ValueError:
        raise InputError(f"{what} is {number!r}, which is not a finite number") from None
    if exact < 0:
        raise InputError(f"{what} is {number}, which is negative")
    return exact


def _like(numbers: list[Any], total: int, scale: int) -> Number:
    """A total in the caller's own kind of number."""
    if scale == 1:
        return total
    exact = all(isinstance(number, Rational | Decimal) for number in numbers)
    return Fraction(total, scale) if exact else total / scale
