"""Llama-3 8B as one rank of eight, in a fake group: what it takes under a named limit."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

import acsolve
from acsolve.pytorch.explain import report
from experiments import card, tables

RANKS, STEPS, GIB = 8, 3, 2**30
LLAMA_3_8B = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
LLAMA_3_8B |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
MIXED = "FSDP2, float32 with mixed precision"
SETUPS: dict[str, dict[str, Any]] = {
    "FSDP2": {},
    MIXED: {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
    "FSDP2, no resharding": {"reshard_after_forward": False},
    "FSDP2, CPU offload": {"offload_policy": CPUOffloadPolicy(pin_memory=False)},
    "tensor parallel": {},
    "DDP": {},
}
# CPU offload is left to the tests, since a real host would have to hold the shards.
RUNS = [("FSDP2", 20, 1), ("FSDP2", 40, 2), ("FSDP2", 80, 1), (MIXED, 32, 1)]
RUNS += [("FSDP2, no resharding", 40, 1), ("tensor parallel", 32, 1), ("FSDP2", 16, 1)]

# With "sdpa", transformers reads the position ids, which hold nothing on the null GPU.
hf.AttentionInterface.register("causal", hf.AttentionInterface()["sdpa"])


class Trained(NamedTuple):
    reserved: list[int]  # the most in each step
    extra_cost: float


def join_fake_group() -> None:
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())


def sharded(setup: str, sizes: dict[str, int]) -> Any:
    config = hf.LlamaConfig(use_cache=False, attn_implementation="causal", **sizes)
    with torch.device("meta"):
        dtype = torch.float32 if setup == MIXED else torch.bfloat16
        model = hf.AutoModelForCausalLM.from_config(config, dtype=dtype).train()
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


def train(setup: str, sizes: dict[str, int], shape: tuple[int, int], **limit: Any) -> Trained:
    model = acsolve.enable(sharded(setup, sizes), **limit)
    step = torch.nn.parallel.DistributedDataParallel(model) if setup == "DDP" else model
    if setup == "DDP":
        step.register_comm_hook(None, noop_hook)  # a fake group's all-reduce gives DDP no result
    kinds = dict.fromkeys(map(type, model.parameters()))  # a fused step takes one kind of tensor
    groups = [{"params": [x for x in model.parameters() if type(x) is kind]} for kind in kinds]
    optimizer, reserved = torch.optim.AdamW(groups, fused=True), []
    tokens = torch.zeros(shape, dtype=torch.long, device="cuda")
    for _ in range(STEPS):
        torch.cuda.reset_peak_memory_stats()
        step(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        reserved.append(torch.cuda.max_memory_reserved())
    return Trained(reserved, report(model).extra_cost)


def line(setup: str, memory: int, batch: int) -> list[object]:
    card.empty()
    start = [setup, f"{batch} x 8192", memory]
    try:
        found = train(setup, LLAMA_3_8B, (batch, 8192), memory=f"{memory}GiB")
    except acsolve.BudgetError as error:
        return [*start, f"refused: needs {error.lowest_bytes / GIB:.1f}", "-", "-"]
    peaks = ", ".join(f"{x / GIB:.1f}" for x in found.reserved)
    return [*start, peaks, f"{max(found.reserved) / memory / GIB:.0%}", f"{found.extra_cost:.1%}"]


METHOD = """\
Llama-3 8B trains for three steps with fused AdamW under `acsolve.enable(model, memory=...)`, in \
bfloat16 unless it says otherwise, as rank 0 of PyTorch's fake group of 8. Sizes are in GiB, and \
are the most that the allocator reserved in each step. **The extra time is a prediction**, and a \
fake group has none of NCCL's own buffers."""

HEADER = ["engine", "batch", "memory", "reserved in each step", "used", "predicted extra time"]


def main() -> None:
    card.prepare()
    join_fake_group()
    table = tables.table(HEADER, [line(*run) for run in RUNS])
    title, command = "A named memory on many cards", "python -m experiments.engines"
    tables.write("engines", title, command, METHOD, table, card=card.name())


if __name__ == "__main__":
    main()
