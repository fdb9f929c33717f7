"""The logs of Dynamic Tensor Rematerialization's prototype, whose op times were measured.

Each line is one instruction in JSON. As in the authors' simulator, every op is pure: one that
changes a tensor in place writes a new buffer of the same size. Views take no memory.

Constants are outside the peak, and what is never released is kept. A view's time goes to the next
op. The first op after `BACKWARD` is the boundary.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import msgspec

from acsolve.core.errors import InputError
from acsolve.core.graph import Buffer, Graph, Op
from acsolve.formats.graph_file import checked
from acsolve.formats.text import decode, located

MOST_RECORDS = 10**6  # of ops and tensors together

_FIRST_LINE = re.compile(rb'\s*\{[^\n]*"INSTRUCTION"\s*:')


class _Line(msgspec.Struct, rename="upper"):
    instruction: str
    name: str = ""
    annotation: str = ""
    args: tuple[str, ...] = ()
    result: tuple[str, ...] = ()
    mutate: tuple[int, ...] = ()
    time: int | None = None  # nanoseconds
    memory: int | None = None
    alias: int | None = None  # the argument that a result is a view of, or -1
    src: str = ""
    dst: str = ""


def recognises(head: bytes) -> bool:
    return bool(_FIRST_LINE.match(head))


def read(lines: Iterable[bytes], name: str, where: str) -> Graph:
    decoder, log = msgspec.json.Decoder(_Line, strict=False), _Log()
    for number, line in enumerate(lines, start=1):
        if line.strip():
            with located(where, number):
                try:
                    log.follow(decoder.decode(decode(line)))
                except msgspec.DecodeError as error:
                    raise InputError(f"is no instruction of a DTR log: {error}") from None
    with located(where):
        return checked(log.graph(name))


@dataclass
class _Log:
    ops: list[Op] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    tensors: dict[str, int] = field(default_factory=dict)  # the buffer behind each live name
    boundary: int | None = None
    # A CALL or a CONSTANT is followed by the sizes and the aliases of its results.
    pending: _Line | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    aliases: dict[str, int] = field(default_factory=dict)
    view_time: int = 0  # of the views since the last op, which the next one pays

    def follow(self, line: _Line) -> None:
        kind = line.instruction
        if kind in ("MEMORY", "ALIAS"):
            return self._describe(line)
        self._finish()
        if kind in ("CALL", "CONSTANT"):
            self._buffers(line.args)  # so that an error names this line
            self.pending = line
        elif kind == "MUTATE":
            self._mutate(line)
        elif kind in ("COPY", "COPY_FROM"):
            (self.tensors[line.dst],) = self._buffers([line.src])
        elif kind == "RELEASE":
            self.tensors.pop(line.name, None)
        elif kind != "ANNOTATE":
            raise InputError(f"unknown instruction {kind!r:.40}")
        elif line.annotation == "START":  # what came before was a warm-up
            self.ops, self.buffers, self.tensors = [], [], {}
            self.boundary, self.view_time = None, 0
        elif line.annotation == "BACKWARD" and self.boundary is None:
            self.boundary = len(self.ops)
        if len(self.ops) + len(self.buffers) + len(self.tensors) > MOST_RECORDS:
            raise InputError(f"has more than the limit of {MOST_RECORDS:,} ops and tensors")

    def graph(self, name: str) -> Graph:
        """The first op of backward makes the loss's tangent, and so stands for the caller."""
        self._finish()
        if not self.ops:
            raise InputError("the DTR log runs no op")
        ops, buffers = self.ops, self.buffers
        ops[-1] = replace(ops[-1], cost=ops[-1].cost + self.view_time)
        if self.boundary == len(ops):
            raise InputError("the DTR log is cut short: it has no op after BACKWARD")
        if self.boundary is not None:
            ops[self.boundary] = replace(ops[self.boundary], pinned="the caller runs here")
        for index in self.tensors.values():
            buffers[index] = replace(buffers[index], kept=buffers[index].kind == "activation")
        return Graph(tuple(ops), tuple(buffers), self.boundary, name, cost_model="measured")

    def _describe(self, line: _Line) -> None:
        table, value = self.sizes, line.memory
        if line.instruction == "ALIAS":
            table, value = self.aliases, line.alias
        if self.pending is None or line.name not in (*self.pending.result, self.pending.name):
            raise InputError(f"{line.name!r:.40} is no result of the instruction before")
        if value is None:
            raise InputError(f"the key {line.instruction!r} is missing")
        table[line.name] = value

    def _finish(self) -> None:
        if (line := self.pending) is None:
            return
        reads, first = self._buffers(line.args), len(self.buffers)
        constant = line.instruction == "CONSTANT"
        for name in (line.name,) if constant else line.result:
            if name not in self.sizes or not (constant or name in self.aliases):
                raise InputError(f"{name!r:.40} lacks its MEMORY or ALIAS line")
            if (viewed := self.aliases.get(name, -1)) == -1:
                self.tensors[name] = len(self.buffers)
                self.buffers.append(
                    Buffer(name, self.sizes[name], "input" if constant else "activation")
                )
            else:
                self.tensors[name] = _argument(reads, viewed)
        if not constant:
            self._add_op(line, reads, first)
        self.pending, self.sizes, self.aliases = None, {}, {}

    def _mutate(self, line: _Line) -> None:
        reads, first = self._buffers(line.args), len(self.buffers)
        for place in line.mutate:
            size = self.buffers[_argument(reads, place)].size
            self.tensors[line.args[place]] = len(self.buffers)
            self.buffers.append(Buffer(f"{line.args[place]}_{len(self.ops)}", size))
        self._add_op(line, reads, first)

    def _add_op(self, line: _Line, reads: list[int], first: int) -> None:
        if line.time is None or line.time < 0:
            raise InputError(f"{line.name!r:.40} has no TIME of 0 or more")
        self.view_time += line.time
        if (writes := tuple(range(first, len(self.buffers)))) or not line.result:
            name, distinct = f"{line.name}_{len(self.ops)}", tuple(dict.fromkeys(reads))
            self.ops.append(Op(name, distinct, writes, self.view_time, target=line.name))
            self.view_time = 0

    def _buffers(self, names: Iterable[str]) -> list[int]:
        try:
            return [self.tensors[name] for name in names]
        except KeyError as error:
            raise InputError(
                f"tensor {error} is used before it is made, or once released"
            ) from None


def _argument(reads: list[int], place: int) -> int:
    if not 0 <= place < len(reads):
        raise InputError(f"there is no argument {place}, of {len(reads)}")
    return reads[place]
