"""The cases that a benchmark runs: those of the corpus, and those made from the user's files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path

from acsolve import corpus
from acsolve.core.errors import InputError
from acsolve.core.graph import Graph
from acsolve.corpus.case import Case, cases_of
from acsolve.formats.load import load_all
from acsolve.solvers.protocol import check_choice

OWN = "own"  # the track of the user's graphs
QUICK_GRAPHS = 6
QUICK_SHARE = 0.75  # of the graphs, the smallest first, over which those are spread


@dataclass(frozen=True)
class Selection:
    cases: list[Case]
    own: dict[str, Graph]  # the user's graphs, by the names that their cases give


def select(
    graphs: Sequence[str] = (), levels: Sequence[str] = (), tracks: Sequence[str] = ()
) -> Selection:
    """Every case of `graphs`, which are names, globs or paths. With none, the open cases."""
    for level in levels:
        check_choice("level", level, corpus.LEVELS)
    for track in tracks:
        check_choice("track", track, corpus.TRACKS)
    names, own = corpus.names(), dict[str, Graph]()
    for word in dict.fromkeys(graphs):
        if not any(fnmatchcase(name, word) for name in names):
            for graph in _read(word):
                numbered = (f"{graph.name}_{number}" for number in count(2))
                name = graph.name
                while name in own or name in names:
                    name = next(numbered)
                own[name] = replace(graph, name=name)
    chosen = (name for name in names if any(fnmatchcase(name, p) for p in graphs or ["*"]))
    cases = [
        case
        for name in chosen
        for case in corpus.cases(name)
        if case.track in (tracks or corpus.TRACKS) and (graphs or not case.closed)
    ]
    cases += (case for graph in own.values() for case in cases_of(graph, OWN))
    if not (cases := [case for case in cases if case.level in (levels or corpus.LEVELS)]):
        raise InputError("no case is left by these --graphs, --levels and --tracks")
    return Selection(cases, own)


def quick_graphs() -> list[str]:
    """The graphs of `--quick`, which are fixed for a version of the corpus."""
    names = corpus.names()
    last = round(QUICK_SHARE * (len(names) - 1))
    places = {round(last * step / (QUICK_GRAPHS - 1)) for step in range(QUICK_GRAPHS)}
    return [names[place] for place in sorted(places)]


def _read(word: str) -> Iterator[Graph]:
    """Each graph in a file or a folder, named after it."""
    if not word or not (path := Path(word).expanduser()).exists():
        raise InputError(
            f"{word!r} is no file, and matches no graph of the corpus: {', '.join(corpus.names())}"
        )
    found, stem = load_all(path), Path(path.resolve().name.removesuffix(".gz")).stem
    for number, graph in enumerate(found):
        if graph.partial:
            raise InputError(f"{path}: is only a knapsack ({graph.partial}), so it has no peak")
        yield replace(graph, name=f"{stem}.{number}" if found[1:] else stem)
