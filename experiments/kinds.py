"""Models of many kinds on a card: what `fit` predicts, and `enable` beside checkpointing."""

import tempfile
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
import transformers as hf

import acsolve
from acsolve.cli import _parser
from acsolve.core.budget import MIB
from acsolve.integrations.fitting import unpacked_rows
from acsolve.integrations.overrides import applied
from acsolve.pytorch.explain import report
from acsolve.pytorch.fit.blocks import Ways
from acsolve.pytorch.runtime.allocator import use_expandable_segments
from acsolve.report.cells import percent
from acsolve.report.fit.question import Question
from acsolve.trials import models
from experiments import card, tables

LAYERS, STEPS, GIB, PAGE = 4, 3, 1024 * MIB, 20 * MIB
DEPTH = {"num_hidden_layers": LAYERS}
WIDE = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, **DEPTH}
GROUPED = WIDE | {"num_key_value_heads": 4, "vocab_size": 32768}


class Case(NamedTuple):
    config: Callable[[], Any]
    batch: int
    length: int | None
    flags: str = ""


CASES = {
    "Llama": Case(lambda: hf.LlamaConfig(**GROUPED), 4, 4096),
    "Llama, eager attention": Case(lambda: hf.LlamaConfig(**GROUPED), 4, 2048, "--attention eager"),
    "Llama, float32": Case(lambda: hf.LlamaConfig(**GROUPED), 4, 2048, "--dtype float32"),
    "Mistral": Case(lambda: hf.MistralConfig(sliding_window=1024, **GROUPED), 1, 16384),
    "Qwen3": Case(lambda: hf.Qwen3Config(**GROUPED), 4, 4096),
    "Gemma 2": Case(lambda: hf.Gemma2Config(**GROUPED), 2, 2048),
    "Gemma 3, with a vision tower": Case(
        lambda: hf.Gemma3Config(text_config=GROUPED, vision_config=DEPTH), 2, 8192
    ),
    "Phi": Case(lambda: hf.PhiConfig(**DEPTH), 8, 2048),
    "Falcon": Case(lambda: hf.FalconConfig(**DEPTH), 4, 2048),
    "GPT-2": Case(lambda: hf.GPT2Config(), 16, 1024),
    "OPT": Case(lambda: hf.OPTConfig(), 8, 2048),
    "BLOOM": Case(
        lambda: hf.BloomConfig(hidden_size=1024, n_head=16, n_layer=8, vocab_size=8192), 4, 2048
    ),
    "BERT": Case(lambda: hf.BertConfig(), 32, 512),
    "T5": Case(lambda: hf.T5Config(decoder_start_token_id=0), 16, 1024),
    "BART": Case(lambda: hf.BartConfig(encoder_layers=LAYERS, decoder_layers=LAYERS), 8, 1024),
    "ViT": Case(lambda: hf.ViTConfig(), 128, None),
    "Swin": Case(lambda: hf.SwinConfig(), 128, None),
}


class Trained(NamedTuple):
    peak: int  # the most bytes in tensors, from the weights on
    extra_cost: float | None = None  # if it was enabled
    means: str = ""


def checkpointed(net: Any) -> None:
    net.activation_checkpointing_enable()


def trained(case: Case, prepare: Callable[[Any], object]) -> Trained:
    """Over whole iterations with AdamW."""
    card.empty()
    before = torch.cuda.memory_allocated()
    with described(case) as options:
        config = {"attn_implementation": options.attention} if options.attention else {}
        sizes = {"batch": case.batch, "length": case.length or 1, "dtype": options.dtype}
        work = models.build(
            "huggingface", device="meta", path=options.model, config=config, **sizes
        )
    net = work.model.net.to_empty(device="cuda")
    net.tie_weights()
    is_enabled = prepare(net) is net
    inputs = [torch.zeros_like(x, device="cuda") for x in work.inputs]
    optimizer = torch.optim.AdamW([x for x in net.parameters() if x.requires_grad])
    torch.cuda.reset_peak_memory_stats()
    with applied(unpacked_rows()):  # the null GPU's positions hold no values
        for _ in range(STEPS):
            work.model(*inputs).backward()
            optimizer.step()
            optimizer.zero_grad()
    peak = torch.cuda.max_memory_allocated() - before
    if not is_enabled:
        return Trained(peak)
    found = report(net)
    means = "eager" if all(x.variants.is_eager for x in found.plans) else "traced"
    return Trained(peak, found.extra_cost, means + ", with the host" * bool(found.offloaded_bytes))


@contextmanager
def described(case: Case) -> Iterator[Any]:
    """As the options of `acsolve fit`."""
    with tempfile.TemporaryDirectory() as folder:
        case.config().save_pretrained(folder)
        words = f"--memory 80GiB --batch {case.batch} {case.flags}".split()
        words += ["--length", str(case.length)] * bool(case.length)
        yield _parser().parse_args(["fit", folder, *words])


def predicted(case: Case) -> Ways:
    with described(case) as options:
        return Question(options, lambda _: None).forecast.ways(case.batch)


def peaks(case: Case) -> list[int]:
    """With no checkpointing, with the library's own, and at acsolve's lowest."""
    lowest = partial(acsolve.enable, peak="min", backend="eager")
    return [trained(case, prepare).peak for prepare in (lambda net: None, checkpointed, lowest)]


def smallest_card(case: Case) -> int:
    """The fewest bytes with which checkpointing trains."""

    def trains(size: int) -> bool:
        with card.only_free(size), suppress(torch.OutOfMemoryError):
            return bool(trained(case, checkpointed))
        return False

    use_expandable_segments()  # so that it has the allocator that acsolve has
    peak = trained(case, checkpointed).peak
    sizes = range(peak, 2 * peak, PAGE)
    return sizes[bisect_left(sizes, True, key=trains)]


def enabled_on(case: Case, size: int) -> tuple[int, Trained]:
    """With the bytes that had to be added to the card, two pages at a time."""
    added = count(0, 2 * PAGE)
    while True:
        with card.only_free(size + (more := next(added))), suppress(torch.OutOfMemoryError):
            return more, trained(case, acsolve.enable)


METHOD = """\
Each model has random weights and few layers, and trains for three steps with AdamW, in bfloat16 \
and with the attention that transformers picks, unless it says otherwise. Sizes are in GiB.

The first three figures are the most that the allocator held in tensors, each with the prediction \
of `acsolve fit` over it. The lowest is that of `acsolve.enable(model, peak="min", \
backend="eager")`. A prediction has room for what the allocator loses.

The card is the smallest, to within 20 MiB, on which the library's own checkpointing trains, with \
expandable segments. `acsolve.enable(model)` then trains on that card, or on one that is larger by \
steps of 40 MiB: at the same peak, the holes between tensors decide. **Extra times are \
predictions.**"""

HEADER = ["model", "batch", "no checkpointing", "checkpointing", "acsolve's lowest", "card"]
HEADER += ["MiB more for `enable`", "how it trains", "its extra time", "checkpointing's"]


def line(name: str) -> list[object]:
    ways, size = predicted(case := CASES[name]), smallest_card(case)
    pairs = zip(ways, peaks(case), strict=False)
    cells = [f"{peak / GIB:.1f}, {way.needed / peak:.2f}" for way, peak in pairs]
    more, ours = enabled_on(case, size)
    theirs = (ways.checkpointing.nanoseconds or 0) / (ways.plain.nanoseconds or 1) - 1
    shape = " x ".join(str(x) for x in (case.batch, case.length) if x)
    times = percent(ours.extra_cost), percent(theirs)
    return [name, shape, *cells, f"{size / GIB:.1f}", more // MIB, ours.means, *times]


def main() -> None:
    card.prepare()
    table = tables.table(HEADER, map(line, CASES))
    title, command = "Models of many kinds on a card", "make kinds"
    tables.write("kinds", title, command, METHOD, table, card=card.name())


if __name__ == "__main__":
    main()
