"""The knapsack by dynamic programming, exact in bytes.

At effort 1 it may fill 2^32 cells, or keep 2^26 (weight, value) pairs, in about 0.5 GB. Beyond that
it solves each half of the items and joins them, or else keeps only the most promising pairs, and
says `feasible` unless it has a proof.
"""

from dataclasses import dataclass

from acsolve.solvers.allowance import Allowance
from acsolve.solvers.packing import Items, KnapsackSolver, Packing

_CELLS_PER_STATE = 16  # a state takes about as long as this many cells of the table


@dataclass(frozen=True)
class Dp(KnapsackSolver):
    """Over undominated states, and over a table where the states turn out to be the more work."""

    def pack(self, items: Items, allowance: Allowance) -> Packing:
        from acsolve.solvers.packing import sparse, states, table

        if not table.affordable(items, allowance):
            return sparse.without_table(items, allowance)
        work = min(states.WORK, len(items) * items.capacity / _CELLS_PER_STATE)
        packing = states.by_states(items, allowance, work)
        if not packing.proved and (chosen := table.by_table(items, allowance)) is not None:
            return Packing(chosen, proved=True)
        return packing
