"""How long a sequence Llama-3 8B can train on, on one card of 80 GiB.

make longest, on the null GPU. Its sizes are those of PyTorch's own allocator.
"""

import multiprocessing
import sys
from typing import Any

import torch
import transformers as hf

import acsolve
from acsolve.core.budget import format_bytes
from acsolve.pytorch.explain import report
from acsolve.report.cells import percent
from acsolve.trials import models, recipes, rivals
from experiments import card, tables

TILED = {"name": "tiled_eager", "mlp_tiles": 64, "loss_tiles": 256}
HOST = {"offload": "256GiB", "offload_bandwidth": "25GB"}
# A rival of the runner's, or acsolve's options, with the lengths that it is tried at.
STEPS: dict[str, tuple[dict[str, Any], tuple[int, ...]]] = {
    "`per_layer_eager`": ({"name": "per_layer_eager"}, (24_576, 28_672)),
    "`tiled_eager`": (TILED, (114_688, 131_072)),
    "acsolve": ({}, (131_072, 327_680)),
    "acsolve with `offload`": (HOST, (524_288, 1_048_576)),
}
HEADER = ("Step", "Tokens", "Reserved (GiB)", "Extra time, predicted")
METHOD = f"""\
The model takes one sequence. Its bfloat16 weights and their gradients are on the card, 30 GiB in \
all, and no optimizer state is. Its attention has no mask. Each row runs two steps in a new \
process, and *reserved* is the most that the allocator took in them. Only the lengths in the \
table were tried.

[The rivals](../docs/rivals.md) run uncompiled, `tiled_eager` with {TILED["mlp_tiles"]} tiles for \
each feed-forward block and {TILED["loss_tiles"]} for the loss. acsolve has `memory="auto"` and \
`aot_eager`. With `offload`, the host has 256 GiB, over a link of 25 GB/s. The extra time is by \
the card's roofline."""


def cells(how: dict[str, Any], length: int) -> list[str]:
    card.prepare()
    # Under its usual name, transformers reads the positions to decide on a mask, and on the null
    # GPU they hold noise.
    hf.AttentionInterface.register("causal", hf.AttentionInterface()["sdpa"])
    work = models.build("llama3_8b", device="cuda", length=length)
    work.model.net.config._attn_implementation = "causal"
    for weight in work.model.parameters():
        weight.grad = torch.zeros_like(weight)
    if is_rival := "name" in how:
        step = recipes.apply(rivals.recipe_of(how), work)
    else:
        step = acsolve.compile(work.model, memory="auto", backend="aot_eager", **how)
    torch.cuda.reset_peak_memory_stats()
    try:
        for _ in range(2):
            step(*work.inputs).backward()
    except torch.OutOfMemoryError:
        return ["out of memory", "-"]
    except acsolve.BudgetError as refusal:
        return [f"refused: it needs {format_bytes(refusal.lowest_bytes or 0)}", "-"]
    reserved = f"{torch.cuda.max_memory_reserved() / 2**30:.1f}"
    return [reserved, "-" if is_rival else percent(report(step).extra_cost)]


def main() -> None:
    rows = []
    # A process for each row, or it would start among the segments that the last one left.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, (how, lengths) in STEPS.items():
            for length in lengths:
                rows.append([name, f"{length:,}", *pool.apply(cells, (how, length))])
                print(*rows[-1], sep="  ", file=sys.stderr, flush=True)
    title, table = "Llama-3 8B on long sequences", tables.table(HEADER, rows)
    tables.write("longest", title, "make longest", table, METHOD, card=card.name())


if __name__ == "__main__":
    main()
