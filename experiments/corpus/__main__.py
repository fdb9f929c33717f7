"""Rebuild the corpus, or look for better plans and bounds.

python -m experiments.corpus [NAME ...]                        capture anew, and fix new limits
python -m experiments.corpus --improve --seed 2 --effort 4     keep the graphs and the limits
python -m experiments.corpus --plans DIR/better                take the plans of `acsolve bench`

New graphs or limits need a new `acsolve.corpus.VERSION`. All rewrite results/corpus.md.
"""

import argparse
import gzip
import statistics
import sys
from pathlib import Path

import msgspec

import acsolve
from acsolve import corpus
from acsolve.core.budget import format_bytes
from acsolve.core.files import write_atomically
from experiments import tables
from experiments.corpus import cases, models

METHOD = f"""\
Each graph is one training step in bfloat16, captured on fake CPU tensors for `aot_eager`, or for
Inductor where its name says so. It has the CPU kernels' scratch, and the H100 roofline's costs, so
**every cost is a prediction**. The peak counts the gradients and not the weights.

A cell has the limit, as a part of the peak with no plan; the extra cost of the best plan known; and
the best lower bound. On a logarithmic scale from the lowest peak that `anneal` found to the peak
with no plan, the limits lie at {", ".join(map(str, cases.PLACES.values()))} of the way. Each plan
is the best of the leaderboard's, `anneal`'s under seed 1 and, if that was over
{100 * cases.SETTLED:g} points from its bound, `anneal`'s under seed 2 at effort 4 and seed 3 at
effort 8. One plan is from a run at effort 0.1. The bounds are minimum cuts at single moments."""


def store(path: Path, value: object) -> None:
    write_atomically(path, gzip.compress(msgspec.json.encode(value), mtime=0))


def with_plans(graph: acsolve.Graph, case: corpus.Case, folder: Path) -> corpus.Case:
    for path in folder.glob(f"{case.graph}-{case.level}-*.json"):
        case = cases.offered(graph, case, msgspec.json.decode(path.read_bytes())["schedule"])
    return case


def write_page() -> None:
    rows, gaps = [], {level: [] for level in corpus.LEVELS}
    for name in corpus.names():
        graph, source = corpus.graph(name), models.SOURCES[name]
        peak = acsolve.simulate(graph, range(len(graph.ops))).peak_bytes
        rows.append([f"`{name}`", source.what, f"{len(graph.ops):,}", format_bytes(peak)])
        for case in corpus.cases(name):
            rows[-1].append(f"{case.limit / peak:.2f}: {case.best:.1%} ≥ {case.bound:.1%}")
            gaps[case.level].append(100 * (case.best - case.bound))
    kinds = {source.architecture for source in models.SOURCES.values()}
    medians = (f"{statistics.median(found):.2f} at {level}" for level, found in gaps.items())
    summary = (
        f"Version {corpus.VERSION} has {len(rows)} graphs of {len(kinds)} architectures. "
        f"In points of the step, the median gap from the best plan to the bound is "
        f"{', '.join(medians)}."
    )
    table = tables.table(["Graph", "Step", "Ops", "Peak", *corpus.LEVELS], rows)
    tables.write("corpus", "The corpus", "python -m experiments.corpus", summary, table, METHOD)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--improve", action="store_true")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--effort", type=float, default=1.0)
    parser.add_argument("--plans", type=Path, metavar="DIR")
    options = parser.parse_args()
    for name in options.names or models.SOURCES:
        if options.improve or options.plans:
            graph = acsolve.load(corpus.graph_path(name))
            known = corpus.read_cases(corpus.cases_path(name)).cases
        else:
            graph = models.capture(name)
            store(corpus.graph_path(name), graph.document())
            known = cases.first_cases(graph)
        if options.plans:
            found = tuple(with_plans(graph, case, options.plans) for case in known)
        else:
            found = tuple(cases.improved(graph, x, options.seed, options.effort) for x in known)
        store(corpus.cases_path(name), corpus.CasesFile(len(graph.ops), found))
        print(name, *(f"{x.best:.2%} ≥ {x.bound:.2%}" for x in found), sep="  ", file=sys.stderr)
    write_page()


if __name__ == "__main__":
    main()
