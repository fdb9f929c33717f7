"""The benchmark's graphs, each with fixed limits and the best plans and bounds known for them.

    for case in corpus.cases("resnet50"):
        solution = acsolve.solve(corpus.graph(case.graph), peak=case.limit)
        print(case.level, solution.extra_cost, case.best, case.bound)

`graphs/` holds ordinary graph files. `python -m experiments.corpus` rebuilds them, and `cases/`.
"""

import gzip
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import msgspec

from acsolve.core.errors import InputError
from acsolve.core.graph import Graph
from acsolve.corpus.case import LEVELS, TRACKS, Case
from acsolve.formats.load import load

__all__ = ["LEVELS", "TRACKS", "VERSION", "Case", "cases", "graph", "names"]

VERSION = 2  # rises when a graph or a limit changes, and scores can no longer be compared

FOLDER = Path(__file__).parent
CASES_FORMAT = 2


@dataclass(frozen=True)
class CasesFile:
    ops: int
    cases: tuple[Case, ...]
    format: int = CASES_FORMAT


def names() -> list[str]:
    """From the graph with the fewest ops to the one with the most."""
    return sorted(_files(), key=lambda name: (_files()[name].ops, name))


@lru_cache(maxsize=2)
def graph(name: str) -> Graph:
    """The corpus's graph of that name."""
    return load(graph_path(_known(name)))


def cases(name: str) -> tuple[Case, ...]:
    """A graph's cases, from the loosest limit to the tightest."""
    return _files()[_known(name)].cases


def graph_path(name: str) -> Path:
    return FOLDER / "graphs" / f"{name}.json.gz"


def cases_path(name: str) -> Path:
    return FOLDER / "cases" / f"{name}.json.gz"


def read_cases(path: Path) -> CasesFile:
    return msgspec.json.decode(gzip.decompress(path.read_bytes()), type=CasesFile)


@cache
def _files() -> dict[str, CasesFile]:
    paths = (FOLDER / "cases").glob("*.json.gz")
    return {path.name.removesuffix(".json.gz"): read_cases(path) for path in paths}


def _known(name: str) -> str:
    if name not in _files():
        raise InputError(f"the corpus has no graph {name!r}: choose from {', '.join(names())}")
    return name
