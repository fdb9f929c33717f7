"""Ask the question, and print its answer as a table with advice, or as JSON."""

import argparse
import gc
import json
import logging
import warnings
from contextlib import nullcontext
from typing import Any

from acsolve.core.budget import format_bytes
from acsolve.core.errors import BudgetError
from acsolve.integrations.overrides import Override, applied
from acsolve.planning.report import describe_parts
from acsolve.pytorch.compat import FakeTensor
from acsolve.pytorch.fit.blocks import Way, Ways
from acsolve.report.console import print_table, say
from acsolve.report.fit.question import Question
from acsolve.report.trial import progress
from acsolve.trials.models.transformer import has_tower

_GC_THRESHOLD = 100_000  # tracing makes millions of objects, and few of them are garbage
_TITLES = ("no checkpointing", "checkpointing", "acsolve", "acsolve and the host")
_ADVICE = "try --lora, --quantize, more --gpus, another --optimizer or a shorter --length"


def run(options: argparse.Namespace) -> None:
    gc.set_threshold(_GC_THRESHOLD)
    warnings.filterwarnings("ignore", "Dynamo detected a call")  # it is of code that is not run
    # It would log a traceback for each op that a model gets wrong, beside the error.
    quiet = Override(vars(logging.getLogger(FakeTensor.__module__)), "disabled", lambda _: True)
    with applied([quiet]), nullcontext(lambda _: None) if options.json else progress() as stage:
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


def _extra_time(way: Way, ways: Ways) -> float | None:
    plain = ways.plain.nanoseconds
    return max(0.0, way.nanoseconds / plain - 1) if way.nanoseconds and plain else None


def _answer(question: Question, size: int, ways: Ways, options: Any) -> dict[str, Any]:
    (batch, *length), job = question.shape(size), question.job
    return {
        "model": options.model,
        "architecture": type(question.net).__name__,
        "attention": question.attention,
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
    if size == question.most:
        verdict = "takes all of the model's positions, and fits"
    held = describe_parts(tuple(part for part in job.resident(size).parts.items() if part[1]))
    say(f"{label} {verdict} {limit}{where}", style="bold")
    say(f"It is a {type(question.net).__name__}, with {question.attention} attention.")
    if question.is_text and has_tower(question.net):
        say("It is given text alone, and its vision tower is frozen. For images, use acsolve.fit.")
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
    if options.backend == "auto" and not (is_named or options.quantize or size == question.most):
        say("Traced blocks may go further, and take longer: --backend aot_eager looks at those.")
    if not (fits[0] or options.attention) and question.has_masks:
        say("Flash attention makes no masks or scores: --attention flash shows what that saves.")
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
