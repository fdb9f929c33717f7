"""Compare `acsolve fit` with fine-tuning runs that were measured on A100s.

The first argument is `scripts/benchmarks/refs/a100_80gb.csv` of
foundation-model-stack/fms-acceleration. The second is a folder with the transformers of those runs:

    pip install --no-deps --target FOLDER transformers==4.48.1 tokenizers==0.21.4 \\
        huggingface_hub==0.36.2
"""

import argparse
import csv
import gc
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers as hf

from acsolve.cli import _parser
from acsolve.core.errors import InputError
from acsolve.report.fit import question
from experiments import tables

CARD = 80 * 2**30
STOCK, QLORA = "none", "baseline-peft-bnb"
THEIR_VERSION = "4.48.1"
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
        if row["framework_config"] in (STOCK, QLORA):
            sizes = int(row["num_gpus"]), int(row["per_device_train_batch_size"])
            length = min(4096, getattr(CONFIGS[model], "n_positions", 4096))
            measured = (int(peak), float(row["train_tokens_per_second"])) if peak else (None, None)
            lora = row["r"], row["target_modules"]
            runs.append(Run(model, row["framework_config"], *sizes, length, *lora, *measured))
    return runs


def predicted(run: Run) -> tuple[int, float]:
    """`checkpointing_bytes`, and the roofline's tokens a second."""
    with tempfile.TemporaryDirectory() as folder:
        CONFIGS[run.model].save_pretrained(folder)
        words = f"--memory 80GiB --gpu a100 --gpus {run.gpus} --batch {run.batch}".split()
        words += ["--attention", "flash", "--length", str(run.length)]
        words += ["--quantize", "nf4"] * (run.kind != STOCK)
        words += ["--lora", run.rank, "--lora-targets", run.targets] * bool(run.rank)
        # Their trainer had PEFT prepare a 4-bit model, unless it was to be sharded.
        words += ["--dtype", "float32"] * (run.kind == QLORA and run.gpus == 1)
        asked = question.Question(_parser().parse_args(["fit", folder, *words]), lambda _: None)
    _, way = asked.forecast.stock(run.batch)
    return way.needed, 1e9 * run.batch * run.length / way.nanoseconds


def adapt_to_transformers_4() -> None:
    """Give it the names by which `fit` builds a model. The models' own code is left as it is."""
    build, functions = (
        hf.AutoModelForCausalLM.from_config,
        hf.modeling_utils.ALL_ATTENTION_FUNCTIONS,
    )

    def from_config(config: Any, dtype: torch.dtype) -> Any:
        config.attn_pdrop = 0.0  # as `fit` has it for today's models: fused, it takes no memory
        return build(config, torch_dtype=dtype)

    def set_attention(net: Any, name: str) -> None:
        net.config._attn_implementation = name

    hf.AutoModelForCausalLM.from_config = from_config
    hf.modeling_layers = SimpleNamespace(GradientCheckpointingLayer=())
    hf.AttentionInterface = mock.Mock(return_value=functions, register=functions.__setitem__)
    hf.PreTrainedModel._supports_flash_attn = True
    hf.PreTrainedModel.set_attn_implementation = set_attention
    question._FUSED = "flash_attention_2"  # for which a model makes no mask


def print_predictions(path: str) -> None:
    """With the transformers of the runs. A model that reads its data has no prediction."""
    assert hf.__version__ == THEIR_VERSION, f"the folder has no transformers {THEIR_VERSION}"
    adapt_to_transformers_4()
    gc.set_threshold(100_000)
    for run in read(Path(path)):
        try:
            print(json.dumps(predicted(run)))
        except InputError:
            print("null")


def predicted_with(folder: Path, path: Path) -> list[Any]:
    code = f"from {__spec__.name} import print_predictions; print_predictions({str(path)!r})"
    with tempfile.TemporaryDirectory() as home:  # or that version would rearrange the user's cache
        variables = os.environ | {"PYTHONPATH": str(folder), "HF_HOME": home}
        printed = subprocess.check_output([sys.executable, "-c", code], env=variables)
    return list(map(json.loads, printed.splitlines()))


def is_miss(run: Run, size: int) -> bool:
    if run.peak is None:
        return size <= CARD
    return abs(size / run.peak - 1) > (0.10 if run.gpus == 1 else 0.15)


def cause(run: Run, size: int, today: int) -> str:
    if is_miss(run, size):
        return "experts" if "Mixtral" in run.model and run.kind == QLORA else "not found"
    if is_miss(run, today):
        return "today's loss" if "santacoder" in run.model else "not found"
    return ""


def ratio(run: Run, size: int) -> str:
    return f"{size / run.peak:.2f}" if run.peak else "over the card" if size > CARD else "fits"


def line(run: Run, size: int, speed: float, today: int) -> list[object]:
    how = "QLoRA" if run.kind == QLORA else "LoRA" if run.rank else "full"
    sizes = f"{run.peak / 1e9:.1f}" if run.peak else "out of memory", f"{size / 1e9:.1f}"
    speeds = (
        (f"{run.speed:,.0f}", f"{speed:,.0f}", f"{run.speed / speed:.2f}") if run.speed else "---"
    )
    job = run.model, how, run.gpus, f"{run.batch} x {run.length}"
    return [*job, *sizes, ratio(run, size), ratio(run, today), *speeds, cause(run, size, today)]


def summary(found: list[tuple[Run, int]]) -> str:
    hits = [run.peak is None for run, size in found if not is_miss(run, size)]
    failed = sum(run.peak is None for run, _ in found)
    return (
        f"{hits.count(False)} of {len(found) - failed} peaks are within their bound, and "
        f"{sum(hits)} of {failed} runs that ran out of memory are predicted to."
    )


METHOD = """\
**The measured figures are from fms-acceleration** (foundation-model-stack, Apache-2.0, at \
`876e2ed`): 80 GB A100s, bfloat16, checkpointing, flash attention and AdamW, with FSDP1 on two \
cards, under torch 2.4.1 and transformers 4.48.1. **All others are predictions**: \
`checkpointing_bytes` of `acsolve fit --json --attention flash`, for FSDP2, and the A100 \
roofline's speed for forward and backward, with no optimizer or communication. Nothing in `fit` \
is fitted to these runs. \
Peaks are in GB, and batches and speeds are for each card. A miss is a peak that is off by \
over 10% on one card or 15% on two, or a failed run that is predicted to fit.

`fit` runs the installed library's own code for a model, so the prediction is made with \
transformers 4.48.1, from `FOLDER`. acsolve itself needs version 5, and the script supplies the \
few names that the older one lacks. The column "today" is the ratio with transformers {today}. \
Mixtral has only that prediction, since in 4.48.1 its data decides its tensors' sizes. QLoRA on \
one card is predicted with `--dtype float32`, since PEFT had widened those models."""

CAUSES = """\
## The causes of the misses

- **today's loss**: transformers now widens this model's logits to float32 for the loss, and \
4.48.1 did not. `tests/cuda/test_engines.py` checks today's prediction against today's code.
- **experts**: transformers now holds a layer's experts in two tensors, and no longer in linear \
layers. bitsandbytes quantizes only linear layers, so `fit` leaves the experts in `--dtype`.
- **not found**: these runs take more than their weights and activations explain."""

HEADER = ["model", "training", "cards", "batch", "measured peak", "predicted peak", "ratio"]
HEADER += ["today", "measured tokens/s", "roofline tokens/s", "share", "cause of a miss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument("folder", type=Path)
    options, rows, sections = parser.parse_args(), [], []
    gc.set_threshold(100_000)
    for run, then in zip(
        read(options.csv), predicted_with(options.folder, options.csv), strict=True
    ):
        today = predicted(run)
        rows.append((run, *(then or today), today[0]))
    for title, kind in (("Stock code", STOCK), ("QLoRA", QLORA)):
        own = [row for row in rows if row[0].kind == kind]
        then, today = (summary([(row[0], row[place]) for row in own]) for place in (1, 3))
        table = tables.table(HEADER, [line(*row) for row in own])
        sections.append(f"## {title}\n\n{then} With today's transformers, {today}\n\n{table}")
    command = "python -m experiments.a100_runs a100_80gb.csv FOLDER"
    method = METHOD.format(today=hf.__version__)
    tables.write("a100_runs", "`fit` beside runs on A100s", command, method, *sections, CAUSES)


if __name__ == "__main__":
    main()
