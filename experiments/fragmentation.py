"""Whether a step runs when only its cap and 3% more is free, and how much of the cap it uses.

make fragmentation, or on a real card: python -m experiments.fragmentation [MODEL[:BACKEND] ...]
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from acsolve.pytorch.cuda.arena import arena_of

import acsolve
from acsolve.pytorch.explain import report
from acsolve.trials import models
from experiments import card, tables

MODELS: dict[str, dict[str, Any]] = {
    "llama": {
        **{"layers": 8, "width": 2048, "mlp_width": 8192, "heads": 32, "kv_heads": 8},
        **{"vocabulary": 128256, "batch": 4, "length": 4096, "dtype": "bfloat16"},
    },
    "vit": {"layers": 12, "width": 768, "heads": 12, "patch": 16, "batch": 128, "side": 224},
    "resnet": {"depths": [3, 4, 6, 3], "width": 64, "batch": 128, "side": 224},
}
CASES = [f"{model}:{backend}" for model in MODELS for backend in ("aot_eager", "inductor")]
PLACES = (1.0, 0.5, 0.25, 0.1, 0.0)  # of the caps, from the lowest peak up to that of no plan
FREE = 1.03
STEPS = 3
HEADER = (
    *("Model", "Back end", "Cap (MiB)", "Planned extra cost", "Ran", "Reserved / cap"),
    *("Allocated / cap", "Tensors / cap, predicted", "Compactions", "Moved (MiB)"),
)
METHOD = f"""\
The models are a Llama of 8 layers, width 2,048 and 128,256 words on 4 x 4,096 tokens in bfloat16,
and ViT-B/16 and ResNet-50 on 128 images of 224 x 224. The caps go from `aot_eager`'s peak with
nothing recomputed down to `peak="min"`.

For each row, the allocator's cache and the store of measurements are emptied, {FREE:.0%} of the cap
is left free, and {STEPS} steps run, the first of which plans and compiles. *Reserved* is the most
that the allocator took from the driver in all of them. The last step gives the rest: *allocated* is
its `max_memory_allocated`, which includes the blocks that steer a move, and *compactions* and
*moved* are counted as they happen."""


def row(work: Any, backend: str, cap: int, lowest: bool) -> list[str]:
    step = acsolve.compile(work.model, peak="min" if lowest else cap, backend=backend)
    arena = arena_of(torch.device("cuda", torch.cuda.current_device()))
    seen = []
    with tempfile.TemporaryDirectory() as store, card.only_free(int(FREE * cap)):
        os.environ["ACSOLVE_CACHE_DIR"] = store
        start = torch.cuda.memory_reserved()
        for _ in range(STEPS):
            before = arena.compactions, arena.bytes_moved
            try:
                seen.append(card.peaks(lambda: step(*work.inputs).backward()))
            except torch.OutOfMemoryError:
                return [f"{cap >> 20}", "", "**no**"]
            finally:
                work.model.zero_grad()
            seen[-1] = seen[-1]._replace(reserved=torch.cuda.max_memory_reserved() - start)
    plan = report(step)
    assert plan.layout is not None
    shares = (max(x.reserved for x in seen), seen[-1].allocated, plan.layout.reserved.tensors)
    return [
        *(f"{cap >> 20}{' (min)' * lowest}", f"{plan.extra_cost:.1%}", "yes"),
        *(f"{share / cap:.1%}" for share in shares),
        *(f"{arena.compactions - before[0]}", f"{arena.bytes_moved - before[1] >> 20}"),
    ]


def peak_of(work: Any, backend: str, peak: float | str) -> int:
    torch.compiler.reset()
    step = acsolve.compile(work.model, peak=peak, backend=backend)
    step(*work.inputs).backward()
    work.model.zero_grad()
    layout = report(step).layout
    assert layout is not None
    return layout.reserved.total


def rows(model: str, backend: str) -> Iterator[list[str]]:
    card.empty()  # or the weights would lie in the last arena, and keep its room for this model
    work = models.build(model, device="cuda", **MODELS[model])
    # In this order, cuBLAS's workspaces are made before the lowest peak, and are no part of it.
    high, low = peak_of(work, "aot_eager", 1.0), peak_of(work, backend, "min")
    for place in PLACES:
        torch.compiler.reset()
        cells = [model, backend, *row(work, backend, int(low + place * (high - low)), not place)]
        print(*cells, sep="  ", file=sys.stderr, flush=True)
        yield cells


def written() -> list[list[str]]:
    """The rows of the page as it is, if it was made on this card."""
    page = tables.RESULTS / "fragmentation.md"
    text = page.read_text() if page.exists() else ""
    cells = (line.strip("| ").split(" | ") for line in text.splitlines())
    return [row for row in cells if row[0] in MODELS] if card.name() in text else []


def main() -> None:
    """A case takes minutes, so each replaces its own rows of the page, and the others stay."""
    card.prepare()
    found = written()
    for case in sys.argv[1:] or CASES:
        model, _, backend = case.partition(":")
        with card.without_triton():
            new = list(rows(model, backend or "aot_eager"))
        found = [row for row in found if row[:2] != new[0][:2]] + new
        found.sort(key=lambda row: (list(MODELS).index(row[0]), row[1]))
        title = "A step's use of its cap on CUDA"
        command = "python -m experiments.fragmentation MODEL:BACKEND"
        table = tables.table(HEADER, found)
        tables.write("fragmentation", title, command, table, METHOD, card=card.name())
    sys.exit(any("**no**" in row for row in found))


if __name__ == "__main__":
    main()
