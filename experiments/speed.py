"""`enable` against transformers' checkpointing, tuned, at equal measured memory.

python -m experiments.speed
"""

import time
from functools import partial
from statistics import median
from typing import Any

import torch
import transformers as hf
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import acsolve
from acsolve.pytorch.check import measure
from experiments import tables

ROUNDS, BATCH, LENGTH = 5, 4, 256
SIZES = {"hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 6}
_KEPT = [
    torch.ops.aten.mm.default,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
]
_SELECTIVE = {
    "use_reentrant": False,
    "context_fn": partial(create_selective_checkpoint_contexts, _KEPT),
}
# Each rival's arguments to `activation_checkpointing_enable`, and its micro-batches.
RIVALS: dict[str, tuple[dict[str, Any] | None, int]] = {
    "every layer": ({}, 1),
    "`every_n_layers=2`": ({"every_n_layers": 2}, 1),
    "`every_n_layers=3`": ({"every_n_layers": 3}, 1),
    "selective": ({"activation_checkpointing_kwargs": _SELECTIVE}, 1),
    "2 micro-batches, selective": ({"activation_checkpointing_kwargs": _SELECTIVE}, 2),
    "4 micro-batches, no checkpointing": (None, 4),
    "no checkpointing": (None, 1),
}
HEADER = (
    *("Rival", "Its peak (MB)", "Our peak / its", "Its extra FLOPs", "Ours"),
    *("Its step (s)", "Our time / its"),
)
METHOD = f"""\
The model is a Llama of 6 layers, width {SIZES["hidden_size"]} and 8,192 words, on {BATCH} x
{LENGTH} tokens and one thread. Neither side is compiled. Gradients exist before each step, as
they do while they are accumulated. acsolve has `enable(model, peak=...)` with the rival's
measured peak, and in the last row `enable(model)` alone. `enable` takes the batch whole.
*Selective* keeps the results of matrix products and of attention. Peaks and FLOPs are the
profiler's, and extra FLOPs are a share of the step with no checkpointing. The two sides take
turns for {ROUNDS} rounds, and the last column is the median of their ratios of processor time,
with its range."""

COMPILED = """\
`compile` can split the batch too. Its micro-batches run before the loss's gradient is known, so
they add up the weights' gradients in a second copy, where hand-written ones add to `.grad`. That
copy takes most of these peaks, so it recomputes where the rival need not. Here it has a function
that returns the loss, and `aot_eager`, so that both sides run the same kernels:"""


class Side:
    def __init__(self, checkpointing: dict[str, Any] | None = None, parts: int = 1) -> None:
        torch.manual_seed(0)
        config = hf.LlamaConfig(vocab_size=8192, num_hidden_layers=6, use_cache=False, **SIZES)
        self.model, self.parts = hf.LlamaForCausalLM(config).train(), parts
        self.loss = lambda tokens, model=self.model: model(input_ids=tokens, labels=tokens).loss
        self.tokens = torch.randint(8192, (BATCH, LENGTH))
        for weight in self.model.parameters():
            weight.grad = torch.zeros_like(weight)
        if checkpointing is not None:
            self.model.activation_checkpointing_enable(**checkpointing)

    def __call__(self) -> float:
        start = time.process_time()
        for tokens in self.tokens.chunk(self.parts):
            (self.loss(tokens) / self.parts).backward()
        return time.process_time() - start


def row(name: str, plain_flops: int, compiled: bool = False) -> list[str]:
    rival, ours = Side(*RIVALS[name]), Side()
    theirs = measure.observe(rival)
    limit = {} if RIVALS[name] == (None, 1) else {"peak": theirs.peak_bytes}
    if compiled:
        ours.loss = acsolve.compile(ours.loss, backend="aot_eager", **limit)
    else:
        acsolve.enable(ours.model, **limit)
    ours()
    own, times = measure.observe(ours), [(rival(), ours()) for _ in range(ROUNDS)]
    ratios = [b / a for a, b in times]
    return [
        *(name, f"{theirs.peak_bytes / 1e6:.0f}", f"{own.peak_bytes / theirs.peak_bytes:.2f}"),
        *(f"{seen.flops / plain_flops - 1:.1%}" for seen in (theirs, own)),
        f"{median(a for a, _ in times):.2f}",
        f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
    ]


def main() -> None:
    torch.set_num_threads(1)
    plain_flops = measure.observe(Side()).flops
    table = tables.table(HEADER, [row(name, plain_flops) for name in RIVALS])
    split = [row(name, plain_flops, True) for name, (_, parts) in RIVALS.items() if parts > 1]
    sections = table, METHOD, COMPILED, tables.table(HEADER, split)
    tables.write("speed", "Against tuned checkpointing", "python -m experiments.speed", *sections)


if __name__ == "__main__":
    main()
