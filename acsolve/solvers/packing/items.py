"""A knapsack instance in the form that every method wants."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Column = NDArray[Any]  # int64, or Python integers where a sum of those would overflow
Picks = list[int] | NDArray[np.intp]


@dataclass(frozen=True)
class Items:
    """Positive integers, the best value for its weight first, to the precision of a float.

    Each item fits by itself, and they do not all fit together.
    """

    weights: Column
    values: Column
    capacity: int

    def __len__(self) -> int:
        return len(self.weights)

    def split(self) -> tuple[int, int]:
        """How many items fit, taken in order, and the room that they leave."""
        count = int(np.count_nonzero(self.weights.cumsum() <= self.capacity))
        return count, self.capacity - int(self.weights[:count].sum())

    def greedy(self) -> Picks:
        """Each item in turn, if it still fits."""
        count, room = self.split()
        chosen = np.arange(len(self)) < count
        small = np.flatnonzero(~chosen & (self.weights <= room))
        for item, weight in zip(small.tolist(), self.weights[small].tolist(), strict=True):
            if weight <= room:
                room -= weight
                chosen[item] = True
        return np.flatnonzero(chosen)

    def bound(self) -> int:
        """No choice has more value: room is sold at the rate of the first item not to fit."""
        weights, values = self.weights.astype(object), self.values.astype(object)
        first, _ = self.split()
        surplus = np.maximum(values * weights[first] - weights * values[first], 0).sum()
        return int((surplus + self.capacity * values[first]) // weights[first])


class Packing(NamedTuple):
    """What `KnapsackSolver.pack` returns."""

    chosen: Picks
    proved: bool  # that no other choice has more value


class Reduction:
    """An instance as `Items`, and the way back.

    Identical items, of which a model of many layers has many, go into bundles of 1, 2, 4 and so
    on. Any number of them is then a choice among far fewer items.
    """

    def __init__(self, weights: Column, values: Column, capacity: int) -> None:
        capacity = min(capacity, int(weights.sum()))
        self._free = (weights == 0) & (values > 0)
        useful = np.flatnonzero((weights > 0) & (weights <= capacity) & (values > 0))
        sizes = weights[useful].astype(float)
        useful = useful[np.lexsort((sizes, values[useful].astype(float) / sizes))]
        # Number each item within its run of identical ones, and drop those that could never fit.
        weights, values, places = weights[useful], values[useful], np.arange(len(useful))
        repeats = (np.diff(weights, prepend=0) == 0) & (np.diff(values, prepend=0) == 0)
        rank = places - np.maximum.accumulate(np.where(repeats, 0, places))
        fits = rank < capacity // weights
        self._members, rank = useful[fits], rank[fits]
        opens = rank & (rank + 1) == 0
        self._bundle = opens.sum() - opens.cumsum()  # for each member; the best come first

        def bundled(column: Column) -> tuple[Column, int]:
            totals = np.add.reduceat(column[fits], np.flatnonzero(opens))[::-1]
            unit = int(np.gcd.reduce(totals)) if len(totals) else 1
            return totals // unit, unit

        weights, unit = bundled(weights)
        self.items = Items(weights, bundled(values)[0], capacity // unit)

    def expand(self, chosen: Picks) -> NDArray[np.intp]:
        """The original indices that a choice among `items` stands for."""
        taken, original = np.zeros(len(self.items), dtype=np.bool_), self._free.copy()
        taken[chosen] = True
        original[self._members] = taken[self._bundle]
        return np.flatnonzero(original)


def column(numbers: Sequence[int] | Column) -> Column:
    """An array in which every sum of these numbers, which are not negative, is exact."""
    array = numbers if isinstance(numbers, np.ndarray) else np.array(numbers, dtype=object)
    return array.astype(np.int64 if array.sum(dtype=float) < 2.0**61 else object)
