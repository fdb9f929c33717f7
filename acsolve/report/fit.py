"""`acsolve fit`: what fits on a card, and at what cost, from a model's config alone."""

import argparse
import gc
import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import transformers

from acsolve.core.budget import format_bytes
from acsolve.core.errors import BudgetError, InputError
from acsolve.integrations.fitting import experts_on_fakes
from acsolve.integrations.overrides import applied
from acsolve.planning.report import describe_parts
from acsolve.pytorch.fit.blocks import ByBlock, Way, Ways, blocks_of
from acsolve.pytorch.fit.job import Job
from acsolve.pytorch.fit.search import Search
from acsolve.pytorch.step import compile
from acsolve.report.console import print_table, say
from acsolve.report.trial import progress
from acsolve.trials import models
from acsolve.trials.models import lora

OPTIMIZERS: dict[str, Any] = {
    "adamw": torch.optim.AdamW,
    "adamw-fused": partial(torch.optim.AdamW, fused=True),
    "adafactor": torch.optim.Adafactor,
    "sgd": torch.optim.SGD,
    "sgd-momentum": partial(torch.optim.SGD, momentum=0.9),
}
_USUAL_LENGTH = 2048
_USUAL_STATES = 64  # hidden states that a lean plan holds for each token; only the first guess
_GC_THRESHOLD = 100_000  # tracing makes millions of objects, and few of them are garbage
_FUSED = "acsolve_fused"
_TITLES = ("no checkpointing", "checkpointing", "acsolve", "acsolve and the host")
_ADVICE = "try --lora, --quantize, more --gpus, another --optimizer or a shorter --length"


class Question:
    """The job that the command's options describe. Its size is its batch, or else its length."""

    def __init__(self, options: argparse.Namespace, stage: Callable[[str], None]) -> None:
        _check(options)
        config = {"path": options.model, "dtype": options.dtype, "batch": 1, "length": 2}
        self._work = models.build("huggingface", device="meta", **config)
        net: Any = self._work.model.net
        _prepare(net, options)
        self.is_text = not self._work.inputs[0].is_floating_point()
        if not self.is_text and options.length:
            raise InputError("--length is for language models: leave it out")
        text = net.config.get_text_config()
        positions = getattr(text, "max_position_embeddings", None)
        self._seeks_length = bool(self.is_text and options.batch and not options.length)
        self._batch = options.batch
        self._length = options.length or min(positions or _USUAL_LENGTH, _USUAL_LENGTH)
        # Only learned positions are a limit on the length. Rotary ones can be stretched.
        longest = (not getattr(text, "rope_parameters", None) and positions) or 2**30
        self._most = longest if self._seeks_length else 2**30
        self._token_bytes = getattr(text, "hidden_size", 1) * net.dtype.itemsize
        make = OPTIMIZERS.get(options.optimizer)
        optimizer = make and make([x for x in net.parameters() if x.requires_grad], lr=1e-4)
        request = compile(
            memory=options.memory,
            optimizer=optimizer,
            cost=options.gpu,
            # What is known of 4-bit layers is their sizes, and not whether they can be traced.
            backend="eager" if options.quantize else options.backend,
            blocks="auto",
        )
        device = "cpu" if options.gpu == "cpu" else "cuda"
        self._is_widened = bool(options.quantize) and options.dtype == "float32"
        self.job = Job(net, self._inputs, request, device, stage, options.gpus, self._running)
        if not blocks_of(self.job):
            raise InputError(f"{options.model!r} has no stack of layers to plan: use acsolve.fit")
        self.forecast = ByBlock(self.job)

    def size(self) -> int:
        """The one that was named, or else the largest that fits."""
        if self._batch and not self._seeks_length:
            return int(self._batch)
        self.job.require_room()
        room = self.job.limit - self.job.resident().total
        tokens = self._batch if self._seeks_length else self._length
        guess = room // (_USUAL_STATES * self._token_bytes * tokens) if self.is_text else 2
        return Search(self.forecast).largest(max(1, guess), self._most, quickly=True)

    def shape(self, size: int) -> tuple[int, ...]:
        if not self.is_text:
            return (size,)
        return (self._batch, size) if self._seeks_length else (size, self._length)

    @contextmanager
    def _running(self) -> Iterator[None]:
        """A 4-bit model that PEFT has widened to float32 is trained under autocast."""
        with torch.autocast("cpu", torch.bfloat16, self._is_widened), applied(experts_on_fakes()):
            yield

    def _inputs(self, size: int) -> dict[str, torch.Tensor]:
        shape, names = self.shape(size), ("input_ids" if self.is_text else "pixel_values", "labels")
        return {
            name: torch.empty((*shape, *x.shape[len(shape) :]), dtype=x.dtype)
            for name, x in zip(names, self._work.inputs, strict=True)
        }


def run(options: argparse.Namespace) -> None:
    gc.set_threshold(_GC_THRESHOLD)
    warnings.filterwarnings("ignore", "Dynamo detected a call")  # it is of code that is not run
    with nullcontext(lambda _: None) if options.json else progress() as stage:
        question = Question(options, stage)
        try:
            size = question.size()
        except BudgetError as error:
            host = "--batch with --length shows what the host can take"
            raise BudgetError(f"{str(error).splitlines()[0]}; {_ADVICE}; {host}") from None
        ways = question.forecast.ways(size)
    if options.json:
        print(json.dumps(_answer(question, size, ways, options), indent=2))
    else:
        _show(question, size, ways, options)


def _check(options: argparse.Namespace) -> None:
    for name in ("batch", "length", "lora", "gpus"):
        if (value := getattr(options, name)) is not None and value < 1:
            raise InputError(f"--{name} must be at least 1, not {value}")
    if options.optimizer not in (*OPTIMIZERS, "none"):
        choices = ", ".join(OPTIMIZERS)
        raise InputError(f"unknown optimizer {options.optimizer!r}: choose from {choices} or none")
    if options.lora_targets is not None and not options.lora:
        raise InputError("--lora-targets needs --lora, the adapters' rank")
    if options.quantize and not options.lora:
        raise InputError("--quantize needs --lora, since 4-bit weights cannot be trained")
    if options.quantize and options.backend not in ("auto", "eager"):
        raise InputError("--quantize is predicted for eager blocks only: leave out --backend")


def _prepare(net: Any, options: argparse.Namespace) -> None:
    if options.lora:
        lora.add_adapters(net, options.lora, (options.lora_targets or "").replace(",", " ").split())
    if options.quantize:
        lora.quantize(net)
    transformers.AttentionInterface.register(_FUSED, _fused_attention)
    for config in (m.config for m in net.modules() if hasattr(m, "config")):
        if config._attn_implementation == "sdpa":
            config._attn_implementation = _FUSED
        config.use_cache = False


def _fused_attention(*args: Any, **kwargs: Any) -> Any:
    """As on a card with unpadded batches: it has no mask, and its dropout takes no memory."""
    return transformers.AttentionInterface()["sdpa"](*args, **kwargs | {"dropout": 0.0})


def _extra_time(way: Way, ways: Ways) -> float | None:
    plain = ways.plain.nanoseconds
    return max(0.0, way.nanoseconds / plain - 1) if way.nanoseconds and plain else None


def _answer(question: Question, size: int, ways: Ways, options: Any) -> dict[str, Any]:
    (batch, *length), job = question.shape(size), question.job
    return {
        "model": options.model,
        "batch": batch,
        "length": next(iter(length), None),
        "gpus": job.gpus,
        "memory_bytes": job.limit,
        "plain_bytes": ways.plain.needed,
        "checkpointing_bytes": ways.checkpointing.needed,
        "lowest_bytes": ways.planned.needed,
        "lowest_with_host_bytes": ways.with_host.needed,
        "host_bytes": ways.with_host.on_host,
        "fits": ways.planned.needed <= job.limit,
        "fits_with_host": min(ways.planned.needed, ways.with_host.needed) <= job.limit,
        "checkpointing_extra_time": _extra_time(ways.checkpointing, ways),
        "extra_time": _extra_time(ways.planned, ways),
        "resident_bytes": job.resident(size).parts,
    }


def _show(question: Question, size: int, ways: Ways, options: Any) -> None:
    job, label = question.job, " x ".join(map(str, question.shape(size)))
    fits, limit = [way.needed <= job.limit for way in ways], job.options.limit
    where = f" on each of {job.gpus} cards" * (job.gpus > 1)
    is_named = options.batch and (options.length or not question.is_text)
    verdict = "is the largest that fits" if not is_named else "fits" if fits[2] else "does not fit"
    held = describe_parts(tuple(part for part in job.resident(size).parts.items() if part[1]))
    say(f"{label} {verdict} {limit}{where}", style="bold")
    say(f"Beside the step, training holds {held}.")
    extra = (_extra_time(way, ways) for way in ways)
    rows = (
        ("needs at least", *(format_bytes(way.needed) for way in ways)),
        ("and on the host", *(format_bytes(way.on_host) if way.on_host else "-" for way in ways)),
        ("fits", *("yes" if x else "no" for x in fits)),
        ("extra time", *("-" if x is None else f"{x:.1%}" for x in extra)),
    )
    print_table(("", *_TITLES), rows, numbers=range(1, 5))
    say(f"These are predictions, on the {options.gpu} roofline. Nothing was run.")
    if options.backend == "auto" and not (is_named or options.quantize):
        say("Traced blocks may go further, and take longer: --backend aot_eager looks at those.")
    if options.quantize and options.dtype != "float32":
        say("PEFT's prepare_model_for_kbit_training takes more: for that, add --dtype float32.")
    keywords = f", backend={options.backend!r}" * (options.backend != "auto")
    if fits[0]:
        say("It fits as it is: turn checkpointing off.")
    elif fits[2]:
        say(f"Call acsolve.enable(model{keywords}).")
    elif fits[3] and job.gpus == 1:
        say(f"Load the model on the host, and call acsolve.enable(model, device='cuda'{keywords}).")
    elif fits[3]:
        say(f"Call acsolve.enable(model{keywords}), which sends the layers' inputs to the host.")
    else:
        raise BudgetError(f"{label} does not fit {limit}, even with the host: {_ADVICE}")
