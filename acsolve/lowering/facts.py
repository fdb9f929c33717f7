"""What a front end has to say about a program's nodes and tensors."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal, NamedTuple

# A "view" shares its first input's storage, a "part" is one result of an op that has several, and
# a "size" is a constant or arithmetic on sizes. None of the three runs a kernel.
Role = Literal["input", "parameter", "tangent", "op", "view", "part", "size"]
PLACEHOLDERS = ("input", "parameter", "tangent")

UNBOUNDED_SIZE = 4096  # stands for a size that depends on data, as in PyTorch's partitioner
LOOP = "acsolve.chunk_loop.default"  # the target of a loop over chunks
CUDA_BLOCK = 512  # the caching allocator rounds every request up to this


class Layout(NamedTuple):
    """All that a kernel's work depends on in a tensor."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: Any  # has `itemsize` and `is_floating_point`, as torch's does
    device: Any  # has `type`

    @property
    def extent(self) -> int:
        """The elements of storage from the first to the last."""
        steps = zip(self.shape, self.stride, strict=True)
        return 0 if 0 in self.shape else 1 + sum((size - 1) * step for size, step in steps)

    @property
    def allocated_bytes(self) -> int:
        return allocated(self.extent * self.dtype.itemsize, self.device)

    @property
    def touched_bytes(self) -> int:
        """What a kernel reads of it: a broadcast element counts once."""
        steps = zip(self.shape, self.stride, strict=True)
        return int(self.dtype.itemsize * math.prod(size for size, step in steps if step))

    def __str__(self) -> str:
        kind = str(self.dtype).removeprefix("torch.")
        for long, short in (("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c")):
            kind = kind.replace(long, short)
        return f"{kind}{list(self.shape)}"


def allocated(size: int, device: Any) -> int:
    """The bytes that a request for `size` takes on `device`."""
    return -(-size // CUDA_BLOCK) * CUDA_BLOCK if device.type == "cuda" else size


class Value(NamedTuple):
    """One tensor in a node's result."""

    layout: Layout
    storage: Hashable  # equal for tensors that share memory
    sparse: bool = False
    tensor: Any = None  # the front end's own object, which the lowering only hands back
    # If its sizes are symbolic, its layout with each symbol at `UNBOUNDED_SIZE`. Fusion goes by
    # that, so that a graph has the same ops at all sizes and one schedule serves them all.
    nominal: Layout | None = None


@dataclass(frozen=True)
class Work:
    """What one op has to do, before a cost model puts a price on it."""

    flops: int = 0  # of matrix products, convolutions and attention
    bytes_moved: int = 0
    scratch: int = 0  # the peak inside the op, beyond its inputs and outputs
    kernels: int = 1
    half: bool = False  # of a part: its products are of 16-bit floats
    target: str = ""  # of a part: the library's kernel, if it is not generated
    # The ops that this one runs. Each is priced alone, or one's traffic would hide in another's
    # arithmetic.
    parts: tuple["Work", ...] = ()

    @classmethod
    def of_parts(cls, works: Sequence["Work"], scratch: int) -> "Work":
        parts = tuple(part for work in works for part in work.parts or (work,))
        flops, moved = sum(x.flops for x in parts), sum(x.bytes_moved for x in parts)
        kernels = sum(x.kernels for x in parts)
        return cls(flops, moved, scratch, kernels, parts=parts)

    def repeated(self, rounds: int, full: Fraction | None = None) -> "Work":
        """Where some rounds are short, the arithmetic is that of `full` whole ones."""
        return replace(
            self,
            flops=int(self.flops * (full or rounds)),
            bytes_moved=self.bytes_moved * rounds,
            kernels=self.kernels * rounds,
            parts=tuple(part.repeated(rounds, full) for part in self.parts),
        )


class Traits(NamedTuple):
    """What is known of a node that runs a kernel."""

    target: str = ""  # for display, like `module` and `source`
    module: str = ""
    source: str = ""
    pin: str = ""  # see `pins`
    generator: str | None = None  # the type of device whose random numbers it may draw
    lookup: bool = False  # it reads only as much of its first input as it writes
    generated: bool = False  # a compiler writes its code, and does not call a library
    pointwise: bool = False  # each element of its result is a function of the element's index
    late: bool = False  # it may only run in backward


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    name: str
    role: Role
    inputs: tuple["Node", ...]
    values: tuple[Value, ...]
    forward: bool  # eager runs it in forward
    number: bool = False  # its result is a number on the host
    traits: Traits = Traits()  # noqa: RUF009

    @property
    def base(self) -> "Node":
        """The node that this one is a view of, or itself."""
        node = self
        while node.role == "view":
            node = node.inputs[0]
        return node

    @cached_property
    def touched_bytes(self) -> int:
        return sum(value.layout.touched_bytes for value in self.values)


@dataclass(frozen=True)
class Facts:
    """A whole program. None stands for an output that is no node."""

    nodes: Sequence[Node]  # each after its inputs
    results: Sequence[Node | None]
    # For each input that is no tangent, its gradient. None in a program that has no backward.
    gradients: dict[Node, Node | None] | None = None
    lasting: Sequence[Node] = ()  # values that only their op's first execution makes
    holds_tangents: bool = False  # whether the caller keeps them alive until backward returns

    @cached_property
    def returned(self) -> list[Node]:
        return list(filter(None, (*self.results, *(self.gradients or {}).values())))

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for given in node.inputs:
                users[given].append(node)
        return users


def rounded(size: int, unit: int = CUDA_BLOCK) -> int:
    return -(-size // unit) * unit
