"""Compare `acsolve fit` with fine-tuning runs that were measured on A100s.

The argument is `scripts/benchmarks/refs/a100_80gb.csv` of foundation-model-stack/fms-acceleration.
"""

import argparse
import csv
import gc
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers as hf

from acsolve.cli import _parser
from acsolve.report.fit import Question
from experiments import tables

CARD = 80 * 2**30
STOCK, QLORA, LEAN_QLORA = "none", "baseline-peft-bnb", "accelerated-peft-bnb"
CONFIGS = {
    "gpt_bigcode-santacoder": hf.GPTBigCodeConfig(
        vocab_size=49280,
        n_positions=2048,
        n_embd=2048,
        n_layer=24,
        n_head=16,
        n_inner=8192,
        bos_token_id=None,
        eos_token_id=None,
    ),
    "Mistral-7B-v0.1": hf.MistralConfig(),
    "Mixtral-8x7B-Instruct-v0.1": hf.MixtralConfig(),
    "Llama-2-70b-hf": hf.LlamaConfig(
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
    ),
}


class Run(NamedTuple):
    model: str
    kind: str
    gpus: int
    batch: int
    length: int
    rank: str
    targets: str
    peak: int | None  # None if it ran out of memory
    speed: float | None  # tokens a second, on each card


def read(path: Path) -> list[Run]:
    runs = []
    for row in csv.DictReader(path.read_text().splitlines()):
        model, peak = (
            row["model_name_or_path"].split("/")[1],
            row["mem_peak_torch_mem_alloc_in_bytes"],
        )
        if row["framework_config"] in (STOCK, QLORA, LEAN_QLORA):
            sizes = int(row["num_gpus"]), int(row["per_device_train_batch_size"])
            length = min(4096, getattr(CONFIGS[model], "n_positions", 4096))
            measured = (int(peak), float(row["train_tokens_per_second"])) if peak else (None, None)
            lora = row["r"], row["target_modules"]
            runs.append(Run(model, row["framework_config"], *sizes, length, *lora, *measured))
    return runs


def predicted(run: Run, change: Any = None) -> tuple[int, float]:
    """`checkpointing_bytes`, and the roofline's tokens a second. `change` is given the model."""
    with tempfile.TemporaryDirectory() as folder:
        CONFIGS[run.model].save_pretrained(folder)
        words = f"--memory 80GiB --gpu a100 --gpus {run.gpus} --batch {run.batch}".split()
        words += ["--length", str(run.length)] + ["--quantize", "nf4"] * (run.kind != STOCK)
        words += ["--lora", run.rank, "--lora-targets", run.targets] * bool(run.rank)
        question = Question(_parser().parse_args(["fit", folder, *words]), lambda _: None)
    if change:
        change(question.job.model.net)
    _, way = question.forecast.stock(run.batch)
    return way.needed, 1e9 * run.batch * run.length / way.nanoseconds


def narrow_loss(net: Any) -> None:
    """The loss of GPTBigCode in transformers 4.48, whose logits stay in bfloat16."""

    def loss(logits: torch.Tensor, labels: torch.Tensor, **_: Any) -> torch.Tensor:
        shifted = logits[:, :-1].contiguous().flatten(0, 1)
        return torch.nn.functional.cross_entropy(shifted, labels[:, 1:].flatten())

    net.loss_function = loss


def is_miss(run: Run, size: int) -> bool:
    if run.peak is None:
        return size <= CARD
    return abs(size / run.peak - 1) > (0.10 if run.gpus == 1 else 0.15)


def cause(run: Run, size: int, runs: list[Run]) -> str:
    if "santacoder" in run.model:
        other, _ = predicted(run, narrow_loss)
        return f"loss: {other / run.peak:.2f} with the older one"
    if "Mixtral" in run.model and run.kind == QLORA:
        return "experts"
    lean = next((x for x in runs if x[:4] == (run.model, LEAN_QLORA, *run[2:4]) and x.peak), None)
    if run.kind == QLORA and run.gpus == 1 and lean:
        return f"float32: {size / lean.peak:.2f} of the run without it"
    return "not found"


def line(run: Run, size: int, speed: float, why: str) -> list[object]:
    how = "QLoRA" if run.kind == QLORA else "LoRA" if run.rank else "full"
    sizes = f"{run.peak / 1e9:.1f}" if run.peak else "out of memory", f"{size / 1e9:.1f}"
    ratio = f"{size / run.peak:.2f}" if run.peak else "over the card" if size > CARD else "fits"
    speeds = (
        (f"{run.speed:,.0f}", f"{speed:,.0f}", f"{run.speed / speed:.2f}") if run.speed else "---"
    )
    return [run.model, how, run.gpus, f"{run.batch} x {run.length}", *sizes, ratio, *speeds, why]


METHOD = """\
**The measured figures are from fms-acceleration** (foundation-model-stack, Apache-2.0, \
at `876e2ed`): 80 GB A100s, bfloat16, checkpointing, flash attention and AdamW, with FSDP1 on two \
cards, under torch 2.4.1 and transformers 4.48.1. **All others are predictions**: \
`checkpointing_bytes` of `acsolve fit --json`, for FSDP2 and today's transformers, and the A100 \
roofline's speed for forward and backward, with no optimizer or communication. Nothing in `fit` is \
fitted to these runs. Peaks are in GB, and batches and speeds are for each card. A miss is a peak \
that is off by over 10% on one card or 15% on two, or a failed run that is predicted to fit."""

CAUSES = """\
## The causes of the misses

- **loss**: transformers now widens this model's logits to float32 for the loss. The second ratio \
is of a prediction with the loss left in bfloat16.
- **float32**: PEFT's `prepare_model_for_kbit_training` widens every weight that is not quantized, \
and so the hidden states, to float32. `fit` keeps them in `--dtype`. That is the likely cause: the \
second ratio is to the same job in the `accelerated-peft-bnb` rows, which prepare the model in \
their own way.
- **experts**: transformers now holds a layer's experts in two tensors, and no longer in linear \
layers. bitsandbytes quantizes only linear layers, so `fit` leaves the experts in 16 bits.
- **not found**: these two runs take more than their weights and activations explain."""

HEADER = ["model", "training", "cards", "batch", "measured peak", "predicted peak", "ratio"]
HEADER += ["measured tokens/s", "roofline tokens/s", "share", "cause of a miss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    runs, sections = read(parser.parse_args().csv), []
    gc.set_threshold(100_000)
    for title, kind in (("Stock code", STOCK), ("QLoRA", QLORA)):
        found = [(run, *predicted(run)) for run in runs if run.kind == kind]
        lines = [
            line(run, size, speed, cause(run, size, runs) if is_miss(run, size) else "")
            for run, size, speed in found
        ]
        hits = [run.peak is None for run, size, _ in found if not is_miss(run, size)]
        failed = sum(run.peak is None for run, _, _ in found)
        summary = (
            f"{hits.count(False)} of {len(found) - failed} peaks are within their bound, and "
            f"{sum(hits)} of {failed} runs that ran out of memory are predicted to."
        )
        sections.append(f"## {title}\n\n{summary}\n\n{tables.table(HEADER, lines)}")
    command = "python -m experiments.a100_runs a100_80gb.csv"
    tables.write("a100_runs", "`fit` beside runs on A100s", command, METHOD, *sections, CAUSES)


if __name__ == "__main__":
    main()
