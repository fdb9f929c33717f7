"""What a piece of eager code takes, in the planner's terms."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from acsolve.core.graph import Buffer, Graph, Op
from acsolve.core.step import Ports
from acsolve.planning.plan import Plan
from acsolve.planning.variants import Variant, Variants
from acsolve.pytorch.regions.backward import Backward

LOOSENESS = 1.25  # a measurement also serves sizes that are this many times smaller

_ONCE = "it runs once"


class Part(NamedTuple):
    """Some ops of one submodule, and the bytes that they save for backward."""

    module: str
    cost: int
    flops: int
    saved: int = 0
    recomputed: bool = False


@dataclass(frozen=True, eq=False)
class Measurement:
    """One run of a block, or of the code between two regions."""

    name: str
    peak: int  # of forward, with all that it saves
    results: tuple[int, ...]  # the bytes of each; 0 for one that it did not make
    read_back: frozenset[int]  # the results that its backward reads
    gradients: tuple[int | None, ...]  # for each argument, the bytes of its gradient
    backward: Backward | None
    rerun_peak: int = 0  # of a second run, with the gradients that wait for it
    trains: bool = True  # whether it is a region, and not the code between two
    notes: tuple[str, ...] = ()
    held_arguments: int | None = None  # how many of the first ones backward reads, if not all
    _plans: dict[object, Plan] = field(default_factory=dict, init=False, repr=False)

    def plan(self, parts: tuple[Part, ...], kept: tuple[bool, ...], keeps_weights: bool) -> Plan:
        """Forward is `parts`. `kept` says for each argument whether its gradient takes room."""
        if (key := (parts, kept, keeps_weights)) not in self._plans:
            graph, ports, schedule = self._lowered(parts, kept, keeps_weights)
            variants = Variants(
                lambda _: (graph, ports), trains=self.trains, is_eager=True, declined=self.notes
            )
            self._plans[key] = Plan.plain(variants, Variant(), "mincut").changed(schedule)
        return self._plans[key]

    def _lowered(
        self, parts: Sequence[Part], kept: Sequence[bool], keeps_weights: bool
    ) -> tuple[Graph, Ports, tuple[int, ...]]:
        buffers = [Buffer("input", 0, "input") for _ in self.gradients]

        def added(name: str, sizes: Sequence[int], is_kept: bool = False) -> tuple[int, ...]:
            buffers.extend(Buffer(name, size, kept=is_kept) for size in sizes)
            return tuple(range(len(buffers) - len(sizes), len(buffers)))

        inputs, saved = tuple(range(len(buffers))), added("saved", [x.saved for x in parts])
        results, held = added(self.name, self.results), sum(x.saved for x in parts)
        ops = [
            Op(
                x.module or self.name,
                inputs,
                (b,),
                x.cost,
                flops=x.flops,
                target=self.name,
                module=x.module,
            )
            for x, b in zip(parts, saved, strict=True)
        ]
        scratch = max(0, self.peak - held - sum(self.results))
        ops += (
            Op(self.name, saved, results, 0, scratch, _ONCE),
            Op("boundary", results, pinned=_ONCE),
        )
        boundary, again = len(ops) - 1, [i for i, part in enumerate(parts) if part.recomputed]
        gradients: list[int | None] = [None] * len(inputs)
        if backward := self.backward:
            read_back = tuple(results[place] for place in sorted(self.read_back))
            held += sum(self.results[place] for place in self.read_back)
            peak = backward.peak_keeping if keeps_weights else backward.peak
            scratch = max(0, max(peak, self.rerun_peak * bool(again)) - held)
            reads = (*inputs[: self.held_arguments], *saved, *read_back)
            name = f"the backward of {self.name}"
            ops.append(Op(name, reads, (), backward.cost, scratch, _ONCE, flops=backward.flops))
            for place, size in enumerate(self.gradients):
                if size is not None and kept[place]:
                    [gradients[place]] = added("gradient", [size], is_kept=True)
            ops.append(
                Op("gradients", (), tuple(b for b in gradients if b is not None), pinned=_ONCE)
            )
        graph = Graph(tuple(ops), tuple(buffers), boundary, self.name)
        schedule = (*range(boundary + 1), *again, *range(boundary + 1, len(ops)))
        return graph, Ports(inputs, results, tuple(gradients)), schedule
