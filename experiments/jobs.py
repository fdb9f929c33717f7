"""Training jobs on the null GPU: `enable(model)` on a card that checkpointing nearly fills.

make jobs
"""

import multiprocessing
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers as hf

import acsolve
from acsolve.core.budget import MIB
from acsolve.pytorch.explain import report
from acsolve.report.cells import percent
from experiments import card, tables

STEPS, MULTIPLES, WHOLE_CARD = 4, (1.05, 1.5), 40 * 2**30
Prepare = Callable[[torch.nn.Module], object]  # turns on checkpointing, or acsolve
JOBS: dict[str, Callable[[Prepare], None]] = {}
HEADER = (
    *("Job", "Checkpointing needs (MiB)", "Its extra work"),
    *(f"Ours at {multiple}x" for multiple in MULTIPLES),
    f"Failed allocations in the last step, at {MULTIPLES[-1]}x",
)
METHOD = """\
Each job first trains with transformers' checkpointing on an empty card, which gives the memory \
that it needs. It then trains with `acsolve.enable(model)` and no arguments, on a card with a \
multiple of that memory. Each run is a new process. Extra work is a prediction by the card's \
roofline, for the last call, as a share of a step with no recomputation."""

# Under its usual name, transformers reads the positions to decide on a mask, and on the null GPU
# they hold noise.
CAUSAL = "causal"
hf.AttentionInterface.register(CAUSAL, hf.AttentionInterface()["sdpa"])

_failures = [0]  # before the last step


class Run(NamedTuple):
    reserved: int
    extra: float | None = None
    checkpointing_extra: float | None = None
    failures: int = 0  # in the last step


def failed_allocations() -> int:
    return torch.cuda.memory_stats()["num_ooms"] + torch.cuda.memory_stats()["num_alloc_retries"]


def job(function: Callable[[Prepare], None]) -> Callable[[Prepare], None]:
    JOBS[function.__name__] = function
    return function


def llama(
    dtype: torch.dtype = torch.float32, device: str = "cuda", layers: int = 12
) -> torch.nn.Module:
    config = hf.LlamaConfig(
        vocab_size=2048, hidden_size=1024, intermediate_size=4096, num_hidden_layers=layers,
        num_attention_heads=8, use_cache=False, attn_implementation=CAUSAL,
    )  # fmt: skip
    with torch.device(device):
        return hf.AutoModelForCausalLM.from_config(config, dtype=dtype).train()


def tokens(length: int = 2048, batch: int = 4) -> torch.Tensor:
    return torch.zeros(batch, length, dtype=torch.long, device="cuda")


def next_token(model: torch.nn.Module, length: int = 2048) -> torch.Tensor:
    return model(input_ids=tokens(length), labels=tokens(length)).loss


def train(model: torch.nn.Module, loss: Callable[[int], torch.Tensor], steps: int = STEPS) -> None:
    """As a trainer does: the optimizer is made after the model has been prepared."""
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], fused=True)
    for step in range(steps):
        _failures[:] = [failed_allocations()]
        loss(step).backward()
        optimizer.step()
        optimizer.zero_grad()


@job
def adam(prepare: Prepare) -> None:
    """The optimizer's state appears after the first backward."""
    prepare(model := llama())
    train(model, lambda _: next_token(model))


@job
def contrastive(prepare: Prepare) -> None:
    """Three calls before one backward."""
    prepare(model := llama(torch.bfloat16).model)

    def loss(_: int) -> torch.Tensor:
        anchor, *others = (model(input_ids=tokens()).last_hidden_state[:, -1] for _ in range(3))
        return F.cross_entropy(anchor @ torch.cat(others).T, torch.arange(4, device="cuda"))

    train(model, loss)


@job
def distillation(prepare: Prepare) -> None:
    """Another model runs between forward and backward, and the loss is outside both."""
    prepare(model := llama(torch.bfloat16))
    teacher = llama(torch.float32).eval()

    def loss(_: int) -> torch.Tensor:
        ours = model(input_ids=tokens()).logits.float().log_softmax(-1)
        with torch.no_grad():
            theirs = teacher(input_ids=tokens()).logits.softmax(-1)
        return F.kl_div(ours, theirs, reduction="batchmean")

    train(model, loss)


@job
def neighbour(prepare: Prepare) -> None:
    """From the fourth step something else holds 2 GiB, as a generation engine would."""
    prepare(model := llama(torch.bfloat16))
    held = []

    def loss(step: int) -> torch.Tensor:
        if step == 3:
            held.append(torch.empty(2048 * MIB, dtype=torch.uint8, device="cuda"))
        return next_token(model)

    train(model, loss, steps=6)


@job
def lengths(prepare: Prepare) -> None:
    """The longest batch comes late."""
    prepare(model := llama(torch.bfloat16))
    sizes = (600, 900, 450, 1300, 700, 4000, 1100, 3900)
    train(model, lambda step: next_token(model, sizes[step]), steps=len(sizes))


@job
def qlora(prepare: Prepare) -> None:
    """4-bit weights from bitsandbytes, and adapters from PEFT."""
    import bitsandbytes as bnb
    import peft

    model = llama(torch.bfloat16, "cpu", layers=8)
    for name, layer in list(model.model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            sizes = layer.in_features, layer.out_features
            quantized = bnb.nn.Linear4bit(*sizes, False, torch.bfloat16, False, "nf4")
            model.model.set_submodule(name, quantized)
    model.is_loaded_in_4bit = True
    config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    prepare(model := peft.get_peft_model(model.cuda(), config).train())
    train(model, lambda _: next_token(model))


@job
def dropout(prepare: Prepare) -> None:
    """GPT-2 in float32, whose attention has dropout and takes the efficient kernel."""
    config = hf.GPT2Config(n_layer=6, vocab_size=8192, use_cache=False, attn_implementation=CAUSAL)
    with torch.device("cuda"):
        prepare(model := hf.GPT2LMHeadModel(config).train())
    train(model, lambda _: next_token(model, 1024))


@job
def fsdp2(prepare: Prepare) -> None:
    """One rank of eight. FSDP2 gathers weights on streams of its own."""
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    model = llama(layers=8)
    for module in (*model.model.layers, model):
        fully_shard(module)
    prepare(model)
    train(model, lambda _: next_token(model))


def run(name: str, size: int, enabled: bool) -> Run:
    """On a card with `size` bytes free."""
    card.prepare()
    models: list[Any] = []

    def prepare(model: Any) -> None:
        models.append(acsolve.enable(model) if enabled else model.activation_checkpointing_enable())

    with card.only_free(size):
        reserved = card.peaks(lambda: JOBS[name](prepare)).reserved
    if not enabled:
        return Run(reserved)
    found = report(models[0])
    failures = failed_allocations() - _failures[0]
    return Run(reserved, found.extra_cost, found.checkpointing_cost, failures)


def compare(name: str, multiples: tuple[float, ...] = MULTIPLES) -> list[Run]:
    """Checkpointing's run, and then ours at each multiple of what it needed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "experiments.card",
            "acsolve.integrations.enabling",
            "transformers.models.llama.modeling_llama",
        ]
    )
    with context.Pool(1, maxtasksperchild=1) as pool:
        theirs = pool.apply(run, (name, WHOLE_CARD, False))
        ours = [pool.apply(run, (name, int(x * theirs.reserved), True)) for x in multiples]
    return [theirs, *ours]


def main() -> None:
    rows = []
    for name in JOBS:
        theirs, *ours = compare(name)
        extras = (ours[0].checkpointing_extra, *(run.extra for run in ours))
        rows.append([name, theirs.reserved // MIB, *map(percent, extras), ours[-1].failures])
        print(*rows[-1], sep="  ", file=sys.stderr, flush=True)
    table = tables.table(HEADER, rows)
    tables.write("jobs", "Jobs on a nearly full card", "make jobs", table, METHOD, card=card.name())


if __name__ == "__main__":
    main()
