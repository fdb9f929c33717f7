"""`load`: graphs from any file or folder that holds them, recognised by content."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from acsolve.core.errors import InputError
from acsolve.core.graph import Graph
from acsolve.formats import dtr_log, graph_file, node_link
from acsolve.formats.text import CutShort, PathLike, chunks, joined, json_in, lines_of, located
from acsolve.formats.trace import assemble, fx_text, log, min_cut, tlparse
from acsolve.formats.trace.lowering import Cost, cost_name
from acsolve.formats.trace.records import Kind, Record, compilations, warn

MAX_FILES = 20_000  # in a folder and its subfolders
MAX_LISTED = 12

_HEAD = 2**16
# A comment or a fence before it is then refused as JSON, with its line.
_JSON = re.compile(rb'\s*(?:(?://|```).*\s*)?(?:\{|\[\s*(?:[\[{"\]]|-?[\d.]+\s*[,\]]))')
_NEITHER = (
    "is no graph file, and has no aot_joint_graph or min_cut_information record: run a training "
    "step under torch.compile with TORCH_TRACE=DIR and AOT_PARTITIONER_DEBUG=1, then load DIR"
)


@dataclass(frozen=True)
class Entry:
    """A graph that was found, but not read yet."""

    name: str
    where: str
    reader: Callable[[Cost], Graph]
    rank: int | None = None
    index: int = 0  # among its rank's graphs; a damaged one keeps its place
    intact: bool = True

    def read(self, cost: Cost = "roofline") -> Graph:
        wanted = cost_name(cost)
        graph = self.reader(cost)
        if cost != "roofline" and graph.cost_model != wanted:
            raise InputError(
                f"{self.where}: has costs of its own ({graph.cost_model or 'unnamed'}); "
                "only a graph from an aot_joint_graph record can be given others"
            )
        return graph

    def __str__(self) -> str:
        rank = "" if self.rank is None else f"rank={self.rank} "
        state = "" if self.intact else ", damaged"
        return f"{rank}index={self.index} ({self.name}, {Path(self.where).name}{state})"


class NoGraph(InputError):
    """The file is of some other kind. If it is JSON, this is its `document`."""

    def __init__(self, message: str, document: object = None) -> None:
        super().__init__(message)
        self.document = document


def load(
    path: PathLike, index: int | None = None, rank: int | None = None, *, cost: Cost = "roofline"
) -> Graph:
    """The one graph in `path`. Of several, `index` picks one, counting within a `rank`.

    A trace has sizes but no costs, so `cost` prices its ops, as in `capture`.
    """
    return pick(entries(path), path, index, rank).read(cost)


def load_all(path: PathLike, rank: int | None = None, *, cost: Cost = "roofline") -> list[Graph]:
    """Every graph in `path`, or those of one `rank`. A damaged one is left out with a warning."""
    graphs, errors = [], []
    for entry in _matching(entries(path), path, None, rank):
        try:
            graphs.append(entry.read(cost))
        except InputError as error:
            errors += [str(error)] if entry.intact else []  # `entries` has named the others
    if errors and not graphs:
        raise InputError(errors[0])
    warn(*errors)
    return graphs


def entries(path: PathLike) -> list[Entry]:
    """What `path` holds, by rank and then in the order of compilation."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"give the path of a file or a folder, not {path!r:.80}")
    damage: list[str] = []
    try:
        found = list((_in_folder if Path(path).is_dir() else _in_file)(Path(path), damage))
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}") from None
    if not any(entry.intact for entry in found):
        if damage:
            raise InputError(f"{damage[0]}, and no intact graph is left")
        raise NoGraph(f"{path}: {_NEITHER}")
    warn(*damage)
    counts: Counter[int | None] = Counter()
    numbered = []
    for entry in sorted(found, key=lambda entry: entry.rank or 0):
        numbered.append(replace(entry, index=counts[entry.rank or 0]))
        counts[entry.rank or 0] += 1
    return numbered


def pick(found: list[Entry], path: PathLike, index: int | None, rank: int | None) -> Entry:
    matching = _matching(found, path, index, rank)
    usable = [entry for entry in matching if entry.intact] or matching
    if len(usable) > 1:
        needed = [key for key in ("rank", "index") if len({getattr(e, key) for e in usable}) > 1]
        raise InputError(
            f"{path}: holds {len(matching)} graphs, so pick one by {' and '.join(needed)}: "
            + _listing(matching)
        )
    return usable[0]


def _matching(found: list[Entry], path: PathLike, index: object, rank: object) -> list[Entry]:
    asked = {key: value for key, value in (("rank", rank), ("index", index)) if value is not None}
    for key, value in asked.items():
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise InputError(f"{key} must be a whole number, not {value!r}")
    # A job of one process records no rank.
    matching = [e for e in found if index in (None, e.index) and rank in (None, e.rank or 0)]
    if not found:
        raise InputError(f"{path}: has no graph")
    if not matching:
        wanted = " ".join(f"{key}={value}" for key, value in asked.items())
        raise InputError(f"{path}: has no graph with {wanted}, only {_listing(found)}")
    return matching


def _listing(found: list[Entry]) -> str:
    more = f"; and {len(found) - MAX_LISTED} more" if len(found) > MAX_LISTED else ""
    return "; ".join(map(str, found[:MAX_LISTED])) + more


def _in_folder(root: Path, damage: list[str]) -> Iterator[Entry]:
    for source in _sources(root):
        try:
            if source.is_dir():
                yield from _traced(tlparse.scan(source))
            else:
                yield from _in_file(source, damage)
        except NoGraph:
            continue
        except InputError as error:
            damage.append(str(error))


def _sources(root: Path) -> list[Path]:
    """The files and the tlparse folders under `root`."""
    found = []
    seen = 0
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if tlparse.recognises(Path(folder)):
            subfolders.clear()
            found.append(Path(folder))
        else:
            paths = (Path(folder, name) for name in sorted(files) if not name.startswith("."))
            found += filter(Path.is_file, paths)
        if (seen := seen + len(subfolders)) + len(found) > MAX_FILES:
            raise InputError(f"{root}: holds more than the limit of {MAX_FILES:,} files")
    return found


def _in_file(path: Path, damage: list[str]) -> Iterator[Entry]:
    head, pieces = _peek(chunks(path))
    if not head.strip():
        raise NoGraph(f"{path}: is empty")
    if dtr_log.recognises(head):
        name = Path(path.name.removesuffix(".gz")).stem
        graph = dtr_log.read(lines_of(pieces), name, str(path))
        yield Entry(name, str(path), lambda _: graph)
    elif _JSON.match(head) and not log.recognises(head):
        yield _in_json(json_in(pieces, path), path)
    elif fx_text.recognises(head):
        if b"tree_flatten_spec" not in (text := joined(pieces, path)):
            raise NoGraph(
                f"{path}: is an FX graph, but not a whole joint one: load aot_joint_graph"
            )
        yield from _traced([Record(Kind.JOINT, str(path), 1, payload=lambda: text)])
    elif b"\0" in head and not log.recognises(head):
        raise NoGraph(f"{path}: is neither text nor gzip, so it is no graph file or trace")
    else:
        records, lost = log.scan(pieces, str(path))
        damage += lost
        yield from _traced(records)


def _in_json(document: Any, path: Path) -> Entry:
    name = path.name.removesuffix(".gz").removesuffix(".json")
    read: Callable[[], Graph]
    if graph_file.recognises(document):
        read = partial(graph_file.read, document, str(path))
    elif min_cut.recognises(document):
        read = partial(assemble.from_information, document, name)
    elif node_link.recognises(document):
        read = partial(node_link.read, document, name)
    else:
        kinds = "graph file, min_cut_information or node-link graph"
        raise NoGraph(f"{path}: is JSON, but not a {kinds}", document)
    return Entry(name, str(path), located(str(path))(lambda _: read()))


def _traced(records: list[Record]) -> Iterator[Entry]:
    for group in compilations(records):
        read = partial(assemble.graph_of, group)
        yield Entry(group.name, group.first.where, read, group.first.rank, intact=group.intact)


def _peek(pieces: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """The start of a stream, and all of it. A pipe can be read only once."""
    head = b""
    try:
        while len(head) < _HEAD and (piece := next(pieces, None)) is not None:
            head += piece
    except CutShort as error:
        if not log.recognises(head):
            raise
        pieces = _failing(error)
    return head[:_HEAD], chain([head], pieces)


def _failing(error: Exception) -> Iterator[bytes]:
    yield from ()
    raise error
