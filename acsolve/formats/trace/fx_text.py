"""An FX graph as PyTorch prints it. The text is Python: it is parsed line by line, never run."""

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from acsolve.core.errors import InputError

PLACEHOLDER, GETITEM = "placeholder", "getitem"
MAX_NODES = 1_000_000
MAX_LINE = 2**20

_START = re.compile(rb"\s*class \S{1,200}\(torch\.nn\.Module\):")
_ARGUMENT = re.compile(r'(\w+)(?: ?: (?:"([^"]*)"|[\w.]+))?')
_LINE = re.compile(r"^(.*)$", re.MULTILINE)
_SOURCE = re.compile(r"File: (.*?:\d+)")
_POLICY = re.compile(r"\b(?:MUST|PREFER)_(?:SAVE|RECOMPUTE)\b")
_OBJECT = re.compile(r"<[^<>]*>")  # a repr that is not Python


@dataclass(frozen=True, slots=True)
class Ref:
    """An argument that is another node."""

    name: str


@dataclass(frozen=True)
class Statement:
    name: str
    target: str  # as in `aten.mm.default`; empty for an attribute or arithmetic on sizes
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()
    type: str = ""
    source: str = ""
    policy: str = ""  # the user's checkpoint tag

    @cached_property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys(refs((self.args, self.kwargs))))

    def reading(self, names: Mapping[str, str]) -> "Statement":
        """With its inputs renamed."""
        return replace(self, args=_renamed(self.args, names), kwargs=_renamed(self.kwargs, names))


class Output(NamedTuple):
    name: str | None  # None for a constant
    role: str  # as in `GradAOTOutput(...)`, where it is printed


class PrintedGraph(NamedTuple):
    statements: list[Statement]
    outputs: list[Output]

    @property
    def placeholders(self) -> list[Statement]:
        return [statement for statement in self.statements if statement.target == PLACEHOLDER]


def recognises(head: bytes) -> bool:
    return bool(_START.match(head))


def refs(value: Any) -> Iterator[str]:
    if isinstance(value, Ref):
        yield value.name
    elif isinstance(value, tuple):
        for item in value:
            yield from refs(item)


def short_source(place: str) -> str:
    """A file and line without the folders, of any system."""
    return place.replace("\\", "/").rpartition("/")[2]


def parse(text: str, path: str, first_line: int = 1) -> PrintedGraph:
    """The outermost module's graph."""
    parser = _Parser(text)
    try:
        return parser.program()
    except InputError as error:
        raise InputError(f"{path}:{first_line + parser.taken - 1}: {error}") from None


def arguments(text: str) -> list[tuple[str, str]]:
    """The names and types in the outermost module's signature."""
    return _Parser(text).signature()


class _Parser:
    def __init__(self, text: str) -> None:
        self._lines = (line[1] for line in _LINE.finditer(text))  # a list of them may not fit
        self.taken = 0
        self._nodes: dict[str, Statement] = {}
        self._source = self._policy = ""

    def signature(self) -> list[tuple[str, str]]:
        while not (line := self._next()).startswith("def forward("):
            pass
        parts = [_code(line).removeprefix("def forward(")]
        while not parts[-1].endswith(":"):
            parts.append(_code(self._next()))
        return _ARGUMENT.findall(" ".join(parts).rpartition(")")[0])[1:]

    def program(self) -> PrintedGraph:
        types = dict(self.signature())
        self._start_with(list(types), types)
        while not re.match(r"return\b", line := self._next()):
            if line.startswith("#"):
                self._note(line)
            elif "= fx_pytree.tree_flatten_spec(" in line:
                self._start_with(re.findall(r"\w+", line.partition("=")[0]), types)
            elif "=" not in _code(line):
                types.update(_ARGUMENT.findall(_code(line)))  # declared before they are unpacked
            else:
                self._assign(line)
        return PrintedGraph(list(self._nodes.values()), self._outputs(line))

    def _next(self) -> str:
        line = next(self._lines, None)
        if line is None:
            raise InputError("the printed graph is cut short")
        self.taken += 1
        if len(line) > MAX_LINE:
            raise InputError(f"the line is longer than the limit of {MAX_LINE // 2**20} MiB")
        return line.strip()

    def _start_with(self, names: list[str], types: Mapping[str, str]) -> None:
        self._nodes = {
            name: Statement(name, PLACEHOLDER, type=types.get(name, "")) for name in names
        }

    def _note(self, comment: str) -> None:
        heading = comment.partition(", code: ")[0]
        source, policy = _SOURCE.search(heading[:2000]), _POLICY.search(heading)
        if source or "No stacktrace" in heading:
            self._source = short_source(source[1]) if source else ""
            self._policy = policy[0] if policy else ""

    def _assign(self, line: str) -> None:
        match _python(line):
            case ast.AnnAssign(ast.Name(name), ast.Constant(str(type)), ast.expr() as value):
                pass
            case ast.AnnAssign(ast.Name(name), _, ast.expr() as value) | ast.Assign(
                [ast.Name(name)], value
            ):
                type = ""
            case _:
                raise InputError("the line is not a node of an FX graph")
        if name in self._nodes:
            raise InputError(f"two nodes are named {name!r:.80}")
        if len(self._nodes) == MAX_NODES:
            raise InputError(f"the graph has more nodes than the limit of {MAX_NODES:,}")
        node = Statement(name, "", type=type, source=self._source, policy=self._policy)
        match value:
            case ast.Call(function, args, keywords):
                node = replace(
                    node,
                    target=_dotted(function).removeprefix("torch.ops."),
                    args=tuple(map(self._value, args)),
                    kwargs=tuple(
                        (keyword.arg or "", self._value(keyword.value)) for keyword in keywords
                    ),
                )
            case ast.Subscript(whole, index):
                node = replace(node, target=GETITEM, args=(self._value(whole), self._value(index)))
            case _:
                node = replace(node, args=(self._value(value),))
        self._nodes[name] = node

    def _outputs(self, line: str) -> list[Output]:
        lines = [line]
        depth = _depth(line)
        while depth > 0:
            lines.append(self._next())
            depth += _depth(lines[-1])
        returned = getattr(_python("\n".join(lines)), "value", None)
        if isinstance(returned, ast.Call) and returned.args:
            returned = returned.args[0]  # of pytree.tree_unflatten
        outputs = []
        for element in getattr(returned, "elts", [returned] if returned else []):
            value, role = self._value(element), lines[element.lineno - 1].partition("# ")[2]
            outputs.append(Output(value.name if isinstance(value, Ref) else None, role))
        return outputs

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name) if name in self._nodes:
                return Ref(name)
            case ast.Name(name) if name not in ("inf", "nan", "Ellipsis"):
                raise InputError(f"node {name!r:.80} is read before it is defined")
            case ast.Constant(value):
                return value
            case ast.List(items) | ast.Tuple(items):
                return tuple(map(self._value, items))
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
        # Anything else matters only for what it reads and for being equal to another.
        names = (part.id for part in ast.walk(node) if isinstance(part, ast.Name))
        try:
            return (ast.unparse(node), *(Ref(name) for name in names if name in self._nodes))
        except (RecursionError, ValueError):
            raise InputError("the line is nested too deeply") from None


def _python(text: str) -> ast.stmt:
    for attempt in dict.fromkeys((text, _OBJECT.sub("None", text))):
        try:
            return ast.parse(attempt).body[0]
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
    raise InputError("the line is cut short, corrupt or nested too deeply")


def _dotted(node: ast.expr) -> str:
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([getattr(node, "id", "call"), *reversed(parts)])


def _code(line: str) -> str:
    return line.partition("#")[0].strip()


def _depth(line: str) -> int:
    return sum(map(_code(line).count, "([")) - sum(map(_code(line).count, ")]"))


def _renamed(value: Any, names: Mapping[str, str]) -> Any:
    if isinstance(value, tuple):
        return tuple(_renamed(item, names) for item in value)
    return Ref(names.get(value.name, value.name)) if isinstance(value, Ref) else value
