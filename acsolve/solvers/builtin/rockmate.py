"""Rockmate (Zhao et al., 2023): Checkmate inside each block of a chain, and Rotor across them.

A heuristic. Each option saves part of what a block's backward reads, and recomputes the rest during
that backward. Identical blocks are solved once. With a `time_limit`, the options get half of it.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import ClassVar

from acsolve.core.budget import Kind
from acsolve.core.errors import InputError
from acsolve.core.graph import Graph
from acsolve.core.schedule import Schedule
from acsolve.core.solution import Status
from acsolve.solvers.allowance import Allowance
from acsolve.solvers.builtin import rotor
from acsolve.solvers.chains import Chain, Layer, solve_on_chain
from acsolve.solvers.chains.blocks import backwards, block_of, option_of
from acsolve.solvers.chains.footprint import footprints
from acsolve.solvers.chains.persistent import Plan, Table
from acsolve.solvers.protocol import Answer, Problem

_MOST_OPS = 1000  # in a block
_BLOCK_EFFORT = 0.05  # the share of `checkmate`'s usual work that one option may take
_COARSE = (4, 32)  # points on a front, in the tables that a time limit starts with


@dataclass(frozen=True)
class Rockmate:
    """Integer programs give each distinct block several options, and a dynamic program picks.

    peaks: for how many limits on its peak each block is solved, the first being no limit.
    saves: for how many limits on the bytes that it saves for backward, at each of those.
    """

    peaks: int = 10
    saves: int = 10

    limits: ClassVar[tuple[Kind, ...]] = ("peak",)

    def __post_init__(self) -> None:
        for name, value, least in (("peaks", self.peaks, 1), ("saves", self.saves, 2)):
            if type(value) is not int or value < least:
                raise InputError(f"{name}={value!r} is not a whole number of {least} or more")

    def solve(self, problem: Problem) -> Answer:
        return solve_on_chain(problem, self._plan, rotor.size_at(problem.effort)[0])

    def _plan(self, problem: Problem, chain: Chain, allowance: Allowance) -> Answer:
        if reason := rotor.overflow(chain) or _too_large(chain):
            return Answer(Status.UNSUPPORTED, reason=reason)
        options = self._options(chain, allowance)
        layers = footprints(chain, options)

        def schedule(plan: Plan) -> Schedule:
            chosen = (each[option] for each, option in zip(options, plan.options, strict=True))
            return replace(chain, layers=tuple(chosen)).schedule(plan.restarts)

        points = rotor.points_for(chain, rotor.size_at(problem.effort)[1])
        first, *finer = (*_COARSE, points) if allowance.deadline else (points,)
        # The first table is always finished, so that there is a plan.
        best = rotor.best_plan(problem, Table(layers, first), schedule, allowance)
        with suppress(TimeoutError):
            for room in finer:
                table = Table(layers, room, allowance)
                best = min(best, rotor.best_plan(problem, table, schedule, allowance))
        return best.answer()

    def _options(self, chain: Chain, allowance: Allowance) -> list[list[Layer]]:
        """Under a time limit they get half of it, the blocks with the most to drop going first."""
        half = allowance.first_half()
        half = replace(half, effort=half.effort * _BLOCK_EFFORT)
        blocks, tapes = [block_of(chain, layer) for layer in chain.layers], Counter[Graph]()
        for block, layer in zip(blocks, chain.layers, strict=True):
            tapes[block] += chain.size(layer.tape)
        solved: dict[Graph, dict[Schedule, None]] = {block: {} for block in tapes}
        # With no limit on its peak a block is quick, so all get that far before any goes further.
        grids = sorted({1, self.peaks}) if half.deadline else [self.peaks]
        for peaks, (block, size) in product(grids, tapes.most_common()):
            if size and not half.expired:
                solved[block] |= dict.fromkeys(backwards(block, peaks, self.saves, half))
        return [
            [layer, *(option_of(chain, layer, backward) for backward in solved[block])]
            for block, layer in zip(blocks, chain.layers, strict=True)
        ]


def _too_large(chain: Chain) -> str:
    ops = max(len(layer.forward) + len(layer.backward) for layer in chain.layers)
    reason = f"one of its blocks has {ops:,} ops, and the limit is {_MOST_OPS:,}; use anneal"
    return reason * (ops > _MOST_OPS)
