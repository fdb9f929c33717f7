"""Predict cost against peak for Llama-3 8B on an H100, with each lever added in turn."""

import sys
from collections.abc import Iterator
from dataclasses import replace

from acsolve.core.budget import Limit
from acsolve.planning import one_graph
from acsolve.planning.footprint import Share
from acsolve.planning.options import Offload, Options
from acsolve.planning.solving import CachedSolver
from acsolve.planning.variants import Variant, Variants
from acsolve.pytorch.capture.joint import Joint
from acsolve.pytorch.capture.variants import variants_of
from acsolve.pytorch.rehearsal import rehearse
from acsolve.trials import models
from experiments import tables

CAPS = (96, 48, 24, 12, 6)  # GiB
BATCH, LENGTH = 2, 16384
# The trace is on fake CPU tensors, whose far memory is a folder. Nothing is written to it.
HOST = Offload(capacity=256 * 2**30, folder=".", bandwidth=25e9)
METHOD = f"""\
**Every figure is a prediction: no GPU was used and no step was run.** A cell is the step's extra \
time on the H100 roofline, over that of the step with no limit. A dash means that no plan was \
found. Each row has the levers of the rows above it.

The model has its published shape and bfloat16 weights, and takes {BATCH} sequences of {LENGTH:,} \
tokens. It is traced on fake CPU tensors for `aot_eager`. The peak leaves out the weights. It \
counts their gradients, 15 GiB, until the row that adds them to a `.grad` that exists. The host \
has 256 GiB, over a link of 25 GB/s each way."""


def levers(joint: Joint, options: Options) -> Iterator[tuple[str, Variants]]:
    sizes, weights = joint.shapes.traced, frozenset(joint.origin.parameters)
    yield "Recomputation", variants_of(joint, replace(options, chunk=False), sizes)
    splitting = variants_of(joint, options, sizes)
    yield "A chunked loss", splitting.unsplit()
    yield "Micro-batches, tiles and no mask", splitting
    yield "Gradients handed over early", variants_of(joint, options, sizes, freed=weights)
    yield "Offloading", variants_of(joint, replace(options, offload=HOST), sizes, freed=weights)


def main() -> None:
    work = models.build("llama3_8b", device="meta", batch=BATCH, length=LENGTH)
    (traced,) = rehearse(work.model, *work.inputs, cost="h100").traced
    assert traced.joint is not None
    options, rows = Options(Limit("peak"), cost="h100", backend="aot_eager"), []
    solve = CachedSolver(options).solve
    for name, variants in levers(traced.joint, options):
        base = variants.graph(Variant()).base_cost
        plans = (one_graph.within_share(variants, Share.all_of(cap << 30), solve) for cap in CAPS)
        rows.append([name, *(f"{p.cost / base - 1:z.1%}" if p.found else "-" for p in plans)])
        print(*rows[-1], sep="  ", file=sys.stderr, flush=True)
    table = tables.table(["Lever", *(f"{cap} GiB" for cap in CAPS)], rows)
    title = "Llama-3 8B on an H100, lever by lever: predictions"
    tables.write("levers", title, "python -m experiments.levers", table, METHOD)


if __name__ == "__main__":
    main()
