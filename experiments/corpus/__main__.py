"""Rebuild the corpus, or add to what is known of its cases.

python -m experiments.corpus capture [NAME ...]     on the null GPU: new graphs and limits
python -m experiments.corpus adopt --scores DIR     take the best plans of `acsolve bench`
python -m experiments.corpus bound --seconds 20     look for better bounds

New graphs or limits need a new `acsolve.corpus.VERSION`. All rewrite results/corpus.md.
"""

import argparse
import gzip
import sys
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import msgspec

import acsolve
from acsolve import corpus
from acsolve.core.budget import format_bytes
from acsolve.core.files import write_atomically
from acsolve.corpus.case import PLACES
from experiments import tables
from experiments.corpus import cases, models, tracks
from experiments.corpus.capture import capture

METHOD = f"""\
A cell has the limit, as a part of the peak with no plan; the extra cost of the best plan known; and
the best lower bound. A closed case is in brackets: `{"`, `".join(cases.STRONG)}` all come
within {100 * cases.CLOSED:g} points of its bound, where they take the graph. Scratch is that of the
op with the most, as a part of the tightest limit. The bounds had 6 to 60 s each.

Each graph is one training step in bfloat16, captured for `aot_eager` with torch 2.14.1 on the null
GPU. It has CUDA's kernels and the scratch that PyTorch allocates for them, but no cuDNN workspace.
Its costs are the H100 roofline's, so **every cost is a prediction**. Weights and `.grad` lie
outside the limit, and a new gradient counts until it is added to `.grad`. A Llama of a few layers
has 1,024 words.

On a logarithmic scale from a proved floor to the peak with no plan, the limits lie at
{", ".join(map(str, PLACES.values()))} of the way. The floor is a minimum cut, so no solver has a
say, and a limit may have no plan at all."""


def store(path: Path, value: object) -> None:
    write_atomically(path, gzip.compress(msgspec.json.encode(value), mtime=0))


def store_cases(graph: acsolve.Graph, found: Sequence[corpus.Case]) -> None:
    stored = corpus.CasesFile(len(graph.ops), tuple(map(cases.as_stored, found)))
    store(corpus.cases_path(graph.name), stored)
    print(graph.name, *(f"{x.best:.2%} ≥ {x.bound:.2%}" for x in found), sep="  ", file=sys.stderr)


def cell(case: corpus.Case, peak: int) -> str:
    known = f"{case.best:.2%} ≥ {case.bound:.2%}" if case.schedule else "no plan known"
    text = f"{case.limit / peak:.2f}: {known}"
    return f"[{text}]" if case.closed else text


def write_page() -> None:
    rows, states = [], Counter()
    for name, (source, track) in tracks.GRAPHS.items():
        graph, found = corpus.graph(name), corpus.cases(name)
        peak = acsolve.simulate(graph, range(len(graph.ops))).peak_bytes
        scratch = max(op.scratch for op in graph.ops) / found[-1].limit
        facts = [f"{len(graph.ops):,}", format_bytes(peak), f"{scratch:.0%}"]
        cells = (cell(case, peak) for case in found)
        rows.append([f"`{name}`", track, models.SOURCES[source].what, *facts, *cells])
        states.update("closed" if x.closed else "open" if x.schedule else "no plan" for x in found)
    summary = (
        f"Version {corpus.VERSION} has {len(rows)} graphs. Of their {states.total()} cases, "
        f"{states['open']} are open, {states['closed']} are closed, and {states['no plan']} have "
        "no known plan."
    )
    header = ["Graph", "Track", "Step", "Ops", "Peak", "Scratch", *corpus.LEVELS]
    table = tables.table(header, rows)
    tables.write("corpus", "The corpus", "python -m experiments.corpus", summary, table, METHOD)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=("capture", "adopt", "bound"))
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--scores", type=Path, default=Path("results/bench"), metavar="DIR")
    parser.add_argument("--seconds", type=float, default=10, help="for each case's bound")
    options, captured = parser.parse_args(), cache(capture)
    for name in options.names or tracks.GRAPHS:
        if options.action == "capture":
            step, partitions = captured(tracks.GRAPHS[name].source)
            graph = tracks.pose(name, step)
            store(corpus.graph_path(name), graph.document())
            store_cases(graph, cases.first_cases(graph, partitions))
            continue
        graph = acsolve.load(corpus.graph_path(name))
        known = corpus.read_cases(corpus.cases_path(name)).cases
        if options.action == "adopt":
            store_cases(graph, [cases.with_runs(graph, case, options.scores) for case in known])
        else:
            store_cases(graph, [cases.with_bound(graph, case, options.seconds) for case in known])
    write_page()


if __name__ == "__main__":
    main()
