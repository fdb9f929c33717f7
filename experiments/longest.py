"""The longest sequences and the largest models that train on one card.

make longest, on the null GPU. Its sizes are those of PyTorch's own allocator. With --missing, only
the rows that the page lacks are made.
"""

import multiprocessing
import sys
from typing import Any, NamedTuple

import torch

import acsolve
from acsolve.pytorch.explain import report
from acsolve.report.cells import percent
from experiments import card, tables
from experiments.trainers import GIB, llama3

FLOPS, LINK = 600e12, 25e9  # a second: what an H100 sustains in bfloat16, and PCIe 4
CHECKPOINTING, OFFLOADING = "checkpointing", "checkpointing with `offload=True`"
FSDP2 = "checkpointing, and FSDP2's CPU offload"
OURS: dict[str, dict[str, Any]] = {
    "`enable(model)`": {},
    '`enable(model, offload="400GiB")`': {"offload": "400GiB"},
    '`enable(model, device="cuda")`': {"device": "cuda"},
}
DEFAULT, OFFLOAD, STREAMED = OURS


class Job(NamedTuple):
    way: str
    tokens: int
    gibibytes: int = 80  # of the card
    size: str = "8B"  # the 70B has LoRA


JOBS = [
    *(Job(CHECKPOINTING, n) for n in (24_576, 28_672)),
    *(Job(OFFLOADING, n) for n in (24_576, 28_672)),
    *(Job(DEFAULT, n) for n in (28_672, 131_072, 327_680)),
    Job(OFFLOAD, 1_048_576),
    *(Job(FSDP2, n, 12) for n in (4096, 8192)),
    *(Job(STREAMED, n, 12) for n in (4096, 16_384)),
    *(Job(FSDP2, n, 24, "70B") for n in (4096, 8192)),
    *(Job(STREAMED, n, 24, "70B") for n in (4096, 8192)),
]
HEADER = (
    *("Model", "Card (GiB)", "With", "Tokens", "Reserved (GiB)", "Host (GiB)"),
    *("Extra work, predicted", "Step (s), predicted"),
)
METHOD = f"""\
Each row runs forward and backward twice in a new process, on one sequence, in bfloat16, with
attention that has no mask. *Reserved* is the most that the allocator took. Only the lengths in
the table were tried. On 80 GiB the weights and their gradients are on the card, 30 GiB in all.
The 70B trains LoRA of rank 8 on every linear layer. No optimizer steps: this host could not hold
its state, nor touch all of those weights, so their memory is allocated and never written.

*Host* is the weights, gradients and saved tensors that wait there. Our extra work is by the
card's roofline, and a rival's is one more forward of its layers. The step's time is arithmetic:
its FLOPs at {FLOPS / 1e12:.0f} TFLOP/s, and its copies at {LINK / 1e9:.0f} GB/s each way. Copies
run beside compute, but for those of `offload=True`, which are on the compute stream."""


def prepared(job: Job) -> Any:
    on_host = job.way in (FSDP2, STREAMED)
    model = llama3(job.size, "meta" if on_host else "cuda")
    if job.size == "70B":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    if job.way == FSDP2:
        _shard(model)
    if on_host:
        model.to_empty(device="cpu")
    for weight in model.parameters() if not on_host else ():
        weight.grad = torch.empty_like(weight)
    if job.way in OURS:
        return acsolve.enable(model, **OURS[job.way])
    for buffer in model.buffers():
        buffer.data = buffer.data.cuda()
    model.activation_checkpointing_enable(offload=job.way == OFFLOADING)
    return model


def _shard(model: Any) -> None:
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    layers = [m for m in model.modules() if type(m).__name__ == "LlamaDecoderLayer"]
    for module in (*layers, model.get_input_embeddings(), model.get_output_embeddings(), model):
        fully_shard(module, offload_policy=CPUOffloadPolicy(pin_memory=False))


def cells(job: Job) -> list[str]:
    card.prepare()
    with card.only_free(job.gibibytes * GIB):
        try:
            model, tokens = prepared(job), torch.zeros(1, job.tokens, dtype=torch.long).cuda()
            for _ in range(2):
                model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
                if job.way in (FSDP2, STREAMED):
                    model.zero_grad()  # adding to them would touch the host's memory
        except torch.OutOfMemoryError:
            return ["out of memory", "-", "-", "-"]
        except acsolve.BudgetError as refusal:
            return [f"refused: it needs {(refusal.lowest_bytes or 0) / GIB:.1f}", "-", "-", "-"]
    return [f"{torch.cuda.max_memory_reserved() / GIB:.1f}", *predictions(job, model)]


def predictions(job: Job, model: Any) -> list[str]:
    config, weights = model.config, list(model.parameters())
    width, layers, head = config.hidden_size, config.num_hidden_layers, model.lm_head.weight.numel()
    products = 2 * job.tokens * (sum(x.numel() for x in weights) - head)  # less the embedding
    attention = 2 * layers * job.tokens**2 * width
    passes = 2 if job.size == "70B" else 3  # frozen weights get no gradient
    flops = passes * products + 3 * attention
    streamed = [x for x in weights if x.is_cpu]
    inward, outward = (sum(x.nbytes for x in streamed if x.requires_grad >= n) for n in (0, 1))
    if job.way in OURS:
        extra, saved = report(model).extra_cost or 0, report(model).offloaded_bytes
    else:
        extra = (products - 2 * job.tokens * head + attention) / flops
        saved = 2 * layers * job.tokens * width * (job.way == OFFLOADING)
    compute, copies = flops * (1 + extra) / FLOPS, 2 * (inward + saved) / LINK
    seconds = compute + copies if job.way == OFFLOADING else max(compute, copies)
    return [f"{(inward + outward + saved) / GIB:.0f}", percent(extra), f"{seconds:,.1f}"]


def main() -> None:
    rows, context = [], multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "experiments.card",
            "acsolve.integrations.enabling",
            "transformers.models.llama.modeling_llama",
        ]
    )
    page = (tables.RESULTS / "longest.md").read_text() if "--missing" in sys.argv else ""
    known = {tuple(x[:4]): x[4:] for x in (line[2:-2].split(" | ") for line in page.splitlines())}
    # A process for each row, or it would start among the segments that the last one left.
    with context.Pool(1, maxtasksperchild=1) as pool:
        for job in JOBS:
            start = [f"Llama-3 {job.size}", job.gibibytes, job.way, f"{job.tokens:,}"]
            rows.append([*start, *(known.get(tuple(map(str, start))) or pool.apply(cells, (job,)))])
            print(*rows[-1], sep="  ", file=sys.stderr, flush=True)
    title, table = "The largest jobs on one card", tables.table(HEADER, rows)
    tables.write("longest", title, "make longest", table, METHOD, card=card.name())


if __name__ == "__main__":
    main()
