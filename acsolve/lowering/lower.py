"""Lay a program out as a `Graph`: ops, buffers, ordering edges and the boundary."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Literal

from acsolve.core.graph import Buffer, Graph, Op
from acsolve.lowering import pins
from acsolve.lowering.facts import Layout, Node, Work
from acsolve.lowering.structure import Needs, Storage, Structure

BOUNDARY, CALLER = "boundary", "the caller runs here"

_GENERATOR_STATE_BYTES = 5056  # on the CPU; CUDA's state takes none of the device's memory
_SMALL_TANGENT_BYTES = 512  # `backward()` holds the loss's tangent until it returns


# Of FLOPs, bytes, half precision, the number of kernels and their target.
CostFormula = Callable[[int, int, bool, int, str], int]


class Lowering:
    """A program's `graph`, given each op's work, and where its nodes are in that graph.

    An op costs what its `timings` say, or else what the formula gives. A program with no backward
    gets no boundary, and none of its random ops may run again.
    """

    def __init__(
        self,
        structure: Structure,
        work: Mapping[Node, Work],
        formula: CostFormula | None = None,  # with none, an op costs its FLOPs
        timings: Mapping[Node, int] | None = None,
    ) -> None:
        self.structure, self.work = structure, work
        self._formula, self._timings = formula, timings or {}
        self.op_of: dict[Node, int] = {}
        self.buffer_of: dict[Storage, int] = {}
        self._ops: list[Op] = []
        self._buffers: list[Buffer] = []
        self._boundary: int | None = None
        self._in_order: tuple[int, ...] = ()  # the latest op whose place among such ops matters
        facts = structure.facts
        self._kept = set(structure.needs((*facts.returned, *facts.lasting)).storages)

        for node in facts.nodes:
            if node.role == "input" or node.role == "parameter":
                self._write(node, node.role)
        self._add(node for node in structure.reads if node.forward)
        if facts.gradients is not None:
            self._add_boundary([node for node in facts.nodes if node.role == "tangent"])
            self._add(node for node in structure.reads if not node.forward)
            self._add_accumulation([(p, g) for p, g in facts.gradients.items() if g])
        self.graph = Graph(tuple(self._ops), tuple(self._buffers), self._boundary)

    def cost(self, op: Node, work: Work) -> int:
        """What the formula charges an op for that work."""
        if self._formula is None:
            return work.flops
        parts = work.parts or (self.as_part(op, work),)
        figures = ((x.flops, x.bytes_moved, x.half, x.kernels, x.target) for x in parts)
        return sum(int(self._formula(*part)) for part in figures)

    @staticmethod
    def as_part(op: Node, work: Work) -> Work:
        """An op's work, with what the formula needs to know of the op."""
        types = (value.layout.dtype for given in op.inputs for value in given.values)
        half = work.flops > 0 and any(t.is_floating_point and t.itemsize <= 2 for t in types)
        target = "" if op.traits.generated else op.traits.target
        return replace(work, half=half or work.half, target=target)

    def buffers_behind(self, nodes: Iterable[Node | None]) -> tuple[int, ...]:
        """The buffers that must be alive for these nodes' values to be used."""
        return self._edges(self.structure.needs(nodes))[0]

    def buffer_holding(self, node: Node | None) -> int | None:
        """The buffer that has a tensor's data, or None if `node` is no tensor."""
        storages = self.structure.behind[node].storages if node and node.values else ()
        return next((self.buffer_of[storage] for storage in storages if storage.value), None)

    def _write(
        self, node: Node, kind: Literal["activation", "input", "parameter"] = "activation"
    ) -> tuple[int, ...]:
        start = len(self._buffers)
        for storage in self.structure.writes[node]:
            self.buffer_of[storage] = len(self._buffers)
            kept = kind == "activation" and storage in self._kept
            described = str(storage.value.layout) if storage.value else ""
            self._buffers.append(Buffer(storage.name, storage.size, kind, kept, described))
        return tuple(range(start, len(self._buffers)))

    def _add(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            reads, after = self._edges(self.structure.reads[node])
            traits, work = node.traits, self.work[node]
            pinned = traits.pin or (pins.ALIASED if node in self.structure.aliased else "")
            if traits.generator is not None and self.structure.facts.gradients is None:
                pinned = pinned or pins.GENERATOR
            scratch, ordered = work.scratch, pinned in pins.IN_ORDER or traits.generator is not None
            if ordered and not pinned:
                reads += (self._add_state(node),)
                scratch += self._buffers[-1].size
            elif ordered:
                after += self._in_order
            if pinned == pins.MUTATION:  # its target's readers must see the old value
                targets = set(self.buffers_behind(node.inputs[:1]))
                after += tuple(i for i, op in enumerate(self._ops) if targets & set(op.reads))
            # A gradient made in forward would be saved, and then accumulated into.
            if self._boundary is not None and (
                traits.late or not self._kept.isdisjoint(self.structure.writes[node])
            ):
                after += (self._boundary,)
            writes, cost = self._write(node), self._timings.get(node) or self.cost(node, work)
            shown = (traits.target, traits.module, traits.source)
            op = Op(node.name, reads, writes, cost, scratch, pinned, after, work.flops, *shown)
            self.op_of[node] = self._append(op)
            if ordered:
                self._in_order = (self.op_of[node],)

    def _add_boundary(self, tangents: list[Node]) -> None:
        for node in tangents:
            storages = self.structure.writes[node]
            self._kept.update(s for s in storages if s.size <= _SMALL_TANGENT_BYTES)
        reads = self.buffers_behind(n for n in self.structure.facts.results if n and n.forward)
        writes = tuple(buffer for node in tangents for buffer in self._write(node))
        self._boundary = self._append(Op(BOUNDARY, reads, writes, pinned=CALLER))
        self.op_of |= dict.fromkeys(tangents, self._boundary)

    def _add_accumulation(self, gradients: list[tuple[Node, Node]]) -> None:
        """Autograd copies a gradient that is shared, or not laid out like its parameter."""
        staying, passing, seen = 0, 0, set()
        for primal, gradient in gradients:
            pair = [x.layout for x in (*primal.values, *gradient.values) if not x.sparse]
            if len(pair) == 2 and (gradient in seen or not _same_strides(*pair)):
                if gradient in seen or 0 in pair[1].stride:
                    staying += pair[0].allocated_bytes
                else:
                    passing = max(passing, pair[0].allocated_bytes)
            seen.add(gradient)
        buffers = self.buffers_behind(gradient for _, gradient in gradients)
        writers = {b: i for i, op in enumerate(self._ops) for b in op.writes}
        after = tuple(sorted({writers[b] for b in buffers if b in writers}))
        early = tuple(b for b in buffers if b in writers and writers[b] < (self._boundary or 0))
        if self.structure.facts.holds_tangents:
            early += self._ops[self._boundary or 0].writes
        if (extra := staying + passing) or early:
            self._append(Op("accumulate_grad", early, (), 0, extra, "autograd runs it", after))

    def _add_state(self, node: Node) -> int:
        """The generator's state before a random op: what drawing the same again takes."""
        size = _GENERATOR_STATE_BYTES if node.traits.generator == "cpu" else 0
        name, state = f"{node.name}_rng_state", len(self._buffers)
        self._buffers.append(Buffer(name, size, type=f"u8[{size}]"))
        reason = "it reads the random generator's state"
        self._append(Op(name, (), (state,), pinned=reason, after=self._in_order))
        return state

    def _edges(self, needs: Needs) -> tuple[tuple[int, ...], tuple[int, ...]]:
        after = sorted({self.op_of[node] for node in needs.earlier if node in self.op_of})
        return tuple(self.buffer_of[storage] for storage in needs.storages), tuple(after)

    def _append(self, op: Op) -> int:
        self._ops.append(op)
        return len(self._ops) - 1


def _same_strides(first: Layout, second: Layout) -> bool:
    steps = zip(first.shape, first.stride, second.stride, strict=False)
    return all(size == 1 or a == b for size, a, b in steps)
