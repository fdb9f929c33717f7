"""What planning knows of one traced graph: the rewrites on offer, and the graph that each gives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from acsolve.core.graph import Graph
from acsolve.core.schedule import Schedule, plain_schedule
from acsolve.core.step import Ports, Run


@dataclass(frozen=True)
class Variant:
    """One choice of rewrites. All counts above 1 give the same ops, at other sizes and costs."""

    chunks: int = 1  # of the loss
    in_place: bool = False  # pointwise ops write over an operand that nothing else reads
    unmasked: bool = False  # attention is told that it is causal, in place of a mask
    tiles: tuple[int, ...] = ()  # a count for each kind of region inside the layers
    batches: int = 1  # micro-batches, at the traced sizes. Other rewrites are then the body's
    body: "Variant | None" = None  # with none, the loop over micro-batches counts as empty
    body_schedule: Schedule = ()
    whole_blocks: bool = False  # the regions in `tiles` are whole blocks, the loss among them

    @property
    def tiles_wide_parts(self) -> bool:
        return bool(self.tiles) and not self.whole_blocks

    @property
    def is_split(self) -> bool:
        """Whether more than the loss runs in a loop."""
        return self.batches > 1 or bool(self.tiles)


class Region(NamedTuple):
    """A part of a graph that can run as a loop. Repeated layers count as one."""

    label: str
    counts: tuple[int, ...]  # rising
    bytes: int = 0  # of the largest value that then never exists whole


class Offer(NamedTuple):
    regions: tuple[Region, ...] = ()
    declined: tuple[str, ...] = ()  # what is left whole, and why


@dataclass(frozen=True, eq=False)
class Splits:
    """The rewrites beyond the loss. Each takes a search, which runs when it is first asked for."""

    tiles: Callable[[bool], Offer]  # of whole blocks, or of their wide parts
    batches: Callable[[], Offer]  # of one region at most
    body: Callable[[int], "Variants | None"]  # one of that many micro-batches, unless declined


@dataclass(frozen=True, eq=False)
class Variants:
    """The forms that one graph can take, all at the same sizes."""

    lower: Callable[[Variant], tuple[Graph, Ports]]  # a pure function
    counts: tuple[int, ...] = (1,)  # of chunks, rising
    fused: bool = False  # a compiler generates the code, and itself decides what runs in place
    trains: bool = True
    is_eager: bool = False  # it is a summary of eager code, and no graph that was traced
    sizes: Mapping[str, int] = field(default_factory=dict)  # of the symbols in dynamic shapes
    relations: Mapping[str, str] = field(default_factory=dict)  # for each, such as "x[0] <="
    budget_range: Callable[[Variant], tuple[int, int] | None] = lambda _: None
    regional_budget: float | None = None  # one that the user's code gives this graph
    chunked: tuple[str, ...] = ()  # what a count above 1 splits
    declined: tuple[str, ...] = ()  # what is left whole, and why
    warnings: tuple[str, ...] = ()
    splits: Splits | None = None
    form: Variant = Variant()  # the rewrites that `plainest` and `leanest` have besides the loss's
    # The places of the inputs whose gradients hold no memory once they are complete.
    freed: frozenset[int] = frozenset()

    @property
    def plainest(self) -> Variant:
        """The variant that is fastest when memory is no object."""
        return replace(self.form, chunks=self.counts[0])

    def leanest(self, chunks: int) -> Variant:
        """The variant that takes the least memory at this count."""
        return replace(self.form, chunks=chunks, in_place=not self.fused)

    def graph(self, variant: Variant) -> Graph:
        return self.lower(variant)[0]

    def plain_run(self, variant: Variant) -> Run:
        """The variant with nothing recomputed."""
        graph, ports = self.lower(variant)
        return Run(graph, plain_schedule(graph), ports)

    def among_others(self) -> "Variants":
        """As one graph of several, whose results live as long as the step says, not to its end."""

        @cache
        def lower(variant: Variant) -> tuple[Graph, Ports]:
            graph, ports = self.lower(variant)
            results = set(ports.results)
            buffers = enumerate(graph.buffers)
            passed = tuple(replace(b, kept=False) if i in results else b for i, b in buffers)
            return replace(graph, buffers=passed), ports

        return replace(self, lower=lower)
