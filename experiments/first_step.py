"""How long a model's first steps take: by default, and on Inductor.

python -m experiments.first_step
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from itertools import pairwise
from typing import Any

import torch
import transformers as hf

import acsolve
from acsolve.pytorch.check import measure
from acsolve.pytorch.explain import report
from experiments import tables

DEEP, SHALLOW = 32, 8
LENGTHS = (128, 96, 160, 112, 192, 144)
PEAK = 0.4  # of the step with no recomputation
METHOD = f"""\
Each time is a new process's processor time on one thread, with that of the C++ compiler and of
whatever the steps import. A cold run has empty caches, and a restart has those of the cold run.

By default: a Llama of 24 layers and width 96 takes six steps, on batches of 4 and the lengths
{", ".join(map(str, LENGTHS))}. The `peak` is 0.4 of what the longest takes with no recomputation.

On Inductor: a Llama of width 128 takes two steps on 4 x 256 tokens, under
`enable(model, peak={PEAK}, backend="inductor")`.

The plans are compared on `aot_eager`, with `chunk=False` and a cap of {PEAK} of eager's measured
peak. The extra cost is a prediction by the roofline model. Peaks and FLOPs are read from the
profiler."""


def step_of(layers: int) -> measure.TrainingStep:
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4}
    config = hf.LlamaConfig(vocab_size=2048, num_hidden_layers=layers, use_cache=False, **sizes)
    model, tokens = hf.LlamaForCausalLM(config), torch.randint(2048, (4, 256))
    return measure.TrainingStep(lambda: model(input_ids=tokens, labels=tokens).loss, model, ())


def processor_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def two_steps(way: str, layers: int) -> float:
    step, start = step_of(layers), processor_seconds()
    if way == "acsolve":
        acsolve.enable(step.model, peak=PEAK, backend="inductor")
    else:
        for layer in step.model.model.layers:
            layer.compile()
    step()
    step()
    return processor_seconds() - start


def six_steps(cap: int) -> list[float]:
    """Each step's seconds, with checkpointing if `cap` is 0. If it is -1, the longest's peak."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "intermediate_size": 256, "num_attention_heads": 4}
    config = hf.LlamaConfig(vocab_size=1024, num_hidden_layers=24, use_cache=False, **sizes)
    model = hf.LlamaForCausalLM(config).train()

    def step(length: int) -> float:
        model.zero_grad()
        tokens = torch.randint(1024, (4, length))
        model(input_ids=tokens, labels=tokens).loss.backward()
        return processor_seconds()

    if cap < 0:
        return [measure.peak_bytes(lambda: step(max(LENGTHS)))]
    start = processor_seconds()
    acsolve.enable(model, peak=cap) if cap else model.activation_checkpointing_enable()
    return [b - a for a, b in pairwise([start, *map(step, LENGTHS)])]


def by_default() -> str:
    with tempfile.TemporaryDirectory() as caches:
        cap = int(PEAK * six_steps(-1)[0])
        theirs, ours = (in_new_process("default", size, caches) for size in (0, cap))
    runs = {"checkpointing": theirs, "`enable(model, peak=...)`, cold": ours}
    rows = (
        [name, *(f"{x:.2f}" for x in (*times, sum(times), sum(times) / sum(theirs)))]
        for name, times in runs.items()
    )
    return tables.table(("Seconds, at length", *map(str, LENGTHS), "All six", "Ratio"), rows)


def in_new_process(way: str, layers: int, caches: str) -> Any:
    folders = dict.fromkeys(("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "ACSOLVE_CACHE_DIR"), caches)
    threads = dict.fromkeys(("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"), "1")
    command = [sys.executable, "-m", __spec__.name, way, str(layers)]
    done = subprocess.run(
        command, env=os.environ | folders | threads, stdout=subprocess.PIPE, check=True
    )
    print(way, layers, seconds := json.loads(done.stdout), flush=True)
    return seconds


def plans() -> list[list[object]]:
    eager, rows = measure.observe(step_of(DEEP)), []
    cap = int(PEAK * eager.peak_bytes)
    for name, blocks in (("block by block", "auto"), ("whole graph", False)):
        step = step_of(DEEP)
        acsolve.enable(step.model, peak=cap, chunk=False, blocks=blocks, backend="aot_eager")
        step()
        step()
        usage = measure.observe(step)
        figures = (report(step.model).extra_cost, usage.flops / eager.flops - 1)
        rows.append([name, *(f"{x:.1%}" for x in figures), f"{usage.peak_bytes / cap:.3f}"])
        print(*rows[-1], flush=True)
    return rows


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as caches:
        deep, restart = (in_new_process("acsolve", DEEP, caches) for _ in range(2))
    with tempfile.TemporaryDirectory() as caches:
        stock = in_new_process("torch.compile", DEEP, caches)
    with tempfile.TemporaryDirectory() as caches:
        shallow = in_new_process("acsolve", SHALLOW, caches)
    times = [
        [f"acsolve, {DEEP} layers, cold", f"{deep:.0f}", "", ""],
        [
            f"`torch.compile` on each of {DEEP} blocks, cold",
            f"{stock:.0f}",
            f"the first is {deep / stock:.2f} of it",
            2.5,
        ],
        [
            f"acsolve, {SHALLOW} layers, cold",
            f"{shallow:.0f}",
            f"the first is {deep / shallow:.2f} of it",
            1.3,
        ],
        [
            f"acsolve, {DEEP} layers, restart",
            f"{restart:.0f}",
            f"{restart / deep:.2f} of the first",
            0.25,
        ],
    ]
    tables.write(
        "first_step",
        "The first steps",
        "python -m experiments.first_step",
        by_default(),
        tables.table(("On Inductor", "Seconds", "Ratio", "Target, at most"), times),
        tables.table((f"{DEEP} layers", "Extra cost", "Extra FLOPs", "Peak / cap"), plans()),
        METHOD,
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        way, number = sys.argv[1], int(sys.argv[2])
        print(six_steps(number) if way == "default" else two_steps(way, number))
    else:
        main()
