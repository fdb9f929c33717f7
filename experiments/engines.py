"""Llama-3 as one rank of eight, in a fake group, and at the sizes that `acsolve fit` finds."""

import io
import json
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

import acsolve
from acsolve import cli
from acsolve.pytorch.explain import report
from acsolve.report.fit.question import OPTIMIZERS
from experiments import card, tables

RANKS, STEPS, GIB = 8, 3, 2**30
LLAMA_3_8B = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
LLAMA_3_8B |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_3_70B = LLAMA_3_8B | {"hidden_size": 8192, "intermediate_size": 28672}
LLAMA_3_70B |= {"num_hidden_layers": 80, "num_attention_heads": 64}
MODELS = {"8B": LLAMA_3_8B, "70B": LLAMA_3_70B}
MIXED, TRAINER = "FSDP2, float32 with mixed precision", "the Trainer's FSDP2, with bf16=True"
SETUPS: dict[str, dict[str, Any]] = {
    "FSDP2": {},
    MIXED: {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
    "FSDP2, no resharding": {"reshard_after_forward": False},
    "FSDP2, CPU offload": {"offload_policy": CPUOffloadPolicy(pin_memory=False)},
    "tensor parallel": {},
    "DDP": {},
    TRAINER: {},
}
# CPU offload is left to the tests, since a real host would have to hold the shards.
RUNS = [("FSDP2", 20, 1), ("FSDP2", 40, 2), ("FSDP2", 80, 1), (MIXED, 32, 1)]
RUNS += [("FSDP2, no resharding", 40, 1), ("tensor parallel", 32, 1), (TRAINER, 32, 1)]
RUNS += [("FSDP2", 16, 1)]
# A model, the GiB of a card, and the other flags of `acsolve fit`.
QUESTIONS = [
    ("8B", 80, "--length 8192"),
    ("8B", 40, "--batch 1 --gpus 8"),
    ("8B", 24, "--batch 1 --lora 16 --quantize nf4"),
    ("8B", 24, "--batch 1 --lora 16 --quantize nf4 --dtype float32"),
    ("70B", 80, "--length 8192 --lora 16 --gpus 8"),
    ("70B", 80, "--length 4096 --lora 16 --quantize nf4"),
]

# With "sdpa", transformers reads the position ids, which hold nothing on the null GPU.
hf.AttentionInterface.register("causal", hf.AttentionInterface()["sdpa"])


class Trained(NamedTuple):
    reserved: list[int]  # the most in each step
    extra_cost: float


def join_fake_group() -> None:
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())


def outline(sizes: dict[str, int], dtype: torch.dtype = torch.bfloat16) -> Any:
    config = hf.LlamaConfig(use_cache=False, attn_implementation="causal", **sizes)
    with torch.device("meta"):
        return hf.AutoModelForCausalLM.from_config(config, dtype=dtype).train()


def sharded(setup: str, model: Any) -> Any:
    mesh = init_device_mesh("cuda", (RANKS,))
    if setup.startswith("FSDP2"):
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, **SETUPS[setup])
    for layer in model.model.layers if setup == "tensor parallel" else ():
        names = (name for name, _ in layer.named_modules() if name.endswith("_proj"))
        rows = ("o_proj", "down_proj")
        styles = {x: RowwiseParallel() if x.endswith(rows) else ColwiseParallel() for x in names}
        parallelize_module(layer, mesh, styles, src_data_rank=None)
    model.to_empty(device="cpu" if "offload" in setup else "cuda").model.rotary_emb.cuda()
    return model


def steps(model: Any, optimizer: torch.optim.Optimizer, shape: tuple[int, int]) -> list[int]:
    tokens, reserved = torch.zeros(shape, dtype=torch.long, device="cuda"), []
    for _ in range(STEPS):
        torch.cuda.reset_peak_memory_stats()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        reserved.append(torch.cuda.max_memory_reserved())
    return reserved


def steps_of_trainer(model: Any, shape: tuple[int, int]) -> list[int]:
    tokens, reserved = torch.zeros(shape[1], dtype=torch.long), []

    class Watcher(hf.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            card.empty()  # of the whole weights, which have just been sharded

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            torch.cuda.reset_peak_memory_stats()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            reserved.append(torch.cuda.max_memory_reserved())

    data = [{"input_ids": tokens, "labels": tokens}] * (RANKS * STEPS * shape[0])
    settings: dict[str, Any] = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    settings |= {"max_steps": STEPS, "per_device_train_batch_size": shape[0]}
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, LOCAL_RANK="0"):
        arguments = hf.TrainingArguments(folder, fsdp=True, bf16=True, **settings)
        trainer = hf.Trainer(model, arguments, train_dataset=data, callbacks=[Watcher()])
        trainer.train()
    assert trainer.accelerator.is_fsdp2
    trainer.accelerator.state._reset_state(reset_partial_state=True)
    return reserved


def train(setup: str, sizes: dict[str, int], shape: tuple[int, int], **limit: Any) -> Trained:
    model = outline(sizes, torch.float32 if setup == MIXED else torch.bfloat16)
    step = acsolve.enable(sharded(setup, model), **limit)
    if setup == TRAINER:
        return Trained(steps_of_trainer(model, shape), report(model).extra_cost)
    if setup == "DDP":
        step = torch.nn.parallel.DistributedDataParallel(model)
        step.register_comm_hook(None, noop_hook)  # a fake group's all-reduce gives DDP no result
    kinds = dict.fromkeys(map(type, model.parameters()))  # a fused step takes one kind of tensor
    groups = [{"params": [x for x in model.parameters() if type(x) is kind]} for kind in kinds]
    return Trained(
        steps(step, torch.optim.AdamW(groups, fused=True), shape), report(model).extra_cost
    )


def in_gib(sizes: list[int]) -> str:
    return ", ".join(f"{x / GIB:.1f}" for x in sizes)


def line(setup: str, memory: int, batch: int) -> list[object]:
    card.empty()
    start = [setup, f"{batch} x 8192", memory]
    try:
        reserved, extra_cost = train(setup, LLAMA_3_8B, (batch, 8192), memory=f"{memory}GiB")
    except acsolve.BudgetError as error:
        return [*start, f"refused: needs {error.lowest_bytes / GIB:.1f}", "-", "-"]
    return [*start, in_gib(reserved), f"{max(reserved) / memory / GIB:.0%}", f"{extra_cost:.1%}"]


def checkpointed() -> str:
    card.empty()
    (model := sharded("FSDP2", outline(LLAMA_3_8B))).activation_checkpointing_enable()
    steps(model, torch.optim.AdamW(model.parameters(), fused=True), (1, 8192))
    needed = in_gib([torch.cuda.max_memory_allocated()])
    return (
        f"Under FSDP2 at 1 x 8192, transformers' own checkpointing has {needed} in tensors alone."
    )


def asked(sizes: dict[str, int], flags: str) -> tuple[dict[str, Any], float]:
    """The answer of `acsolve fit`, and its processor seconds."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as printed:
        hf.LlamaConfig(**sizes).save_pretrained(folder)
        start = time.process_time()
        cli.main(["fit", folder, "--json", *flags.split()])
        return json.loads(printed.getvalue()), time.process_time() - start


def train_as_found(sizes: dict[str, int], flags: str, found: dict[str, Any]) -> Trained:
    """The job that these flags of `acsolve fit` describe, made with the real libraries."""
    import bitsandbytes as bnb
    import peft

    options, model = cli._parser().parse_args(["fit", "", *flags.split()]), outline(sizes)
    if options.quantize:
        model.to_empty(device="cpu").is_loaded_in_4bit = True
        for name, layer in list(model.model.named_modules()):
            if isinstance(layer, torch.nn.Linear):
                with torch.device("cuda"):
                    shape = layer.in_features, layer.out_features
                    packed = bnb.nn.Linear4bit(*shape, False, torch.bfloat16, False, "nf4")
                model.model.set_submodule(name, packed.cuda())
        model.cuda()
        if options.dtype == "float32":
            peft.prepare_model_for_kbit_training(model)
            model.forward = torch.autocast("cuda", torch.bfloat16)(model.forward)
    if options.lora:
        config = peft.LoraConfig(r=options.lora, target_modules="all-linear")
        with torch.device(model.device):
            peft.get_peft_model(model, config).train()  # it changes the model in place
    if not options.quantize:
        sharded("FSDP2" if options.gpus > 1 else "", model)
    card.empty()
    optimizer = OPTIMIZERS[options.optimizer]([x for x in model.parameters() if x.requires_grad])
    # Neither tiles nor the host may come to the rescue, since `fit` has counted on neither.
    acsolve.enable(model, memory=options.memory, backend="eager")
    with card.only_free(found["memory_bytes"] - torch.cuda.memory_reserved()):
        reserved = steps(model, optimizer, (found["batch"], found["length"]))
    assert not report(model).offloaded_bytes
    return Trained(reserved, report(model).extra_cost)


def fit_line(name: str, memory: int, flags: str) -> list[object]:
    card.empty()
    flags = f"--memory {memory}GiB {flags}"
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:  # so that no cache is warm
        found, seconds = fresh.submit(asked, MODELS[name], flags).result()
    start = [name, f"`{flags}`", f"{seconds:.1f}", f"{found['batch']} x {found['length']}"]
    try:
        reserved, extra_cost = train_as_found(MODELS[name], flags, found)
    except acsolve.BudgetError as error:
        return [*start, f"refused: needs {error.lowest_bytes / GIB:.1f}", "-"]
    return [*start, in_gib(reserved), f"{found['extra_time']:.1%}, {extra_cost:.1%}"]


METHOD = """\
Llama-3 8B trains for three steps with fused AdamW under `acsolve.enable(model, memory=...)`, in \
bfloat16 unless it says otherwise, as rank 0 of PyTorch's fake group of 8. Sizes are in GiB, and \
are the most that the allocator reserved in each step. **The extra time is a prediction**, and a \
fake group has none of NCCL's own buffers."""

HEADER = ["engine", "batch", "memory", "reserved in each step", "used", "predicted extra time"]


FIT = """\
## The sizes that `acsolve fit` finds

The command is given each model's config in a new process, and its seconds are the processor's, \
without imports. That size then trains for three steps on a card that has just that memory, \
under `acsolve.enable(model, memory=..., backend="eager")`, with PyTorch's default AdamW, PEFT's \
adapters and bitsandbytes' layers. With `--dtype float32`, PEFT has prepared the model for 4-bit \
training."""

FIT_HEADER = ["model", "flags", "seconds", "size found", "reserved in each step"]
FIT_HEADER += ["extra time, as `fit` and `enable` predict it"]


def main() -> None:
    card.prepare()
    join_fake_group()
    sections = [METHOD, tables.table(HEADER, [line(*run) for run in RUNS]), checkpointed()]
    sections += FIT, tables.table(FIT_HEADER, [fit_line(*question) for question in QUESTIONS])
    title, command = "Llama-3 under a named memory", "python -m experiments.engines"
    tables.write("engines", title, command, *sections, card=card.name())


if __name__ == "__main__":
    main()
