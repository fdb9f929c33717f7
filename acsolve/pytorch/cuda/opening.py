"""Give each call of a step its arena, before the first graph that needs it."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from acsolve.planning.variants import Variant, Variants
from acsolve.planning.whole_step import StepPlan
from acsolve.pytorch.capture.dynamo import CompiledGraph
from acsolve.pytorch.capture.joint import Joint
from acsolve.pytorch.cuda import workspaces
from acsolve.pytorch.cuda.arena import arena_of
from acsolve.pytorch.fx import roles

# With this many times a step's memory free, the allocator manages without an arena.
_AMPLE = 4

# The step that a graph is part of, and whether that is all of the step or only its beginning.
Foresee = Callable[[], tuple[StepPlan, bool]]


class Opener:
    """One step's use of its card."""

    def __init__(self) -> None:
        self._earlier_workspaces = workspaces.taken.copy()
        self._sizes: weakref.WeakKeyDictionary[CompiledGraph, tuple[int, int]]
        self._sizes = weakref.WeakKeyDictionary()
        self._is_open = False

    def counting(self, variants: Variants, joint: Joint) -> Variants:
        """If the graph is on one card, have its plans count what the card's memory adds."""
        if (card := roles.only_card(joint.module.graph)) is None:
            return variants
        # The report needs this variant. Lowered now, its probes do not run beside the arena.
        if any(op.flops for op in variants.graph(Variant()).ops):
            workspaces.allocate(card)
        return replace(variants, workspaces=self._new_workspaces(card))

    def start_call(self, first: bool) -> None:
        self._is_open = False
        if first:
            self._earlier_workspaces = workspaces.taken.copy()

    def forget(self) -> None:
        """More has been learned about the step, so its arena's size is to be worked out again."""
        self._sizes.clear()

    def before(
        self, graph: CompiledGraph, inputs: object, foresee: Foresee, fresh: int = 0
    ) -> None:
        """Open the arena, with room too for `fresh` bytes of gradients that no plan counts."""
        if self._is_open or graph.card is None:
            return
        if (sizes := self._sizes.get(graph)) is None:
            planned, complete = foresee()
            if (layout := planned.layout) is None:
                return
            if complete:
                sizes = self._sizes[graph] = layout.reserved.least.arena, layout.arena
            elif (sizes := self._while_unknown(planned, graph.card)) is None:
                return
        arena_of(graph.card).open(sizes[0] + fresh, sizes[1] + fresh, inputs)
        self._is_open = True

    def by_itself(self, graph: CompiledGraph, planned: StepPlan) -> CompiledGraph:
        """For a named back end, which sees no calls: a graph that opens the arena when it runs."""

        def run(*arguments: Any) -> Any:
            self.start_call(first=False)
            self.before(graph, arguments, lambda: (planned, True))
            return graph.code(*arguments)

        return replace(graph, code=run) if graph.card else graph

    def _new_workspaces(self, card: torch.device) -> int:
        """The bytes of cuBLAS's workspaces that did not exist before this step's first call."""
        return workspaces.taken[card] - self._earlier_workspaces[card]

    def _while_unknown(self, so_far: StepPlan, card: torch.device) -> tuple[int, int] | None:
        """Later graphs may need any part of the cap, so where memory is short, take all of it."""
        reserved = so_far.reserved
        assert reserved is not None
        cached = torch.cuda.memory_reserved(card) - torch.cuda.memory_allocated(card)
        room = torch.cuda.mem_get_info(card)[0] + cached
        if so_far.limit.size is not None and so_far.cap is not None:
            # The tensors that earlier graphs hold are outside the arena.
            step = so_far.unroll()
            held = step.simulation.memory[step.forward[-1].start - 1]
            room = min(room, so_far.cap - self._new_workspaces(card) - held)
        if not reserved.least.arena or room > _AMPLE * reserved.least.total:
            return None
        size = max(0, room - 2 * reserved.least.small_pool)
        return size, size
