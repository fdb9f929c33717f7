"""`fit`: the largest input with which an enabled model trains, found on fake tensors."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from acsolve.core.budget import Amount
from acsolve.core.errors import InputError
from acsolve.integrations.enabling import LIBRARIES
from acsolve.integrations.overrides import Override, applied
from acsolve.pytorch.fit.blocks import ByBlock, blocks_of
from acsolve.pytorch.fit.job import Job
from acsolve.pytorch.fit.search import Fit, Search
from acsolve.pytorch.fit.whole import Whole
from acsolve.pytorch.step import compile


def experts_on_fakes() -> list[Override]:
    """A fake `grouped_mm` takes only bfloat16, which transformers allows for only under Dynamo."""
    module = sys.modules.get("transformers.integrations.moe")

    def narrowed(can_use: Any) -> Any:
        return lambda x, weight, *rest: weight.dtype is torch.bfloat16 and can_use(x, weight, *rest)

    return [Override(vars(module), "_can_use_grouped_mm", narrowed)] if module else []


def unpacked_rows() -> list[Override]:
    """Transformers cannot read fake positions, so it would mask each row as several sequences."""
    module = sys.modules.get("transformers.masking_utils")
    name = "find_packed_sequence_indices"
    return [Override(vars(module), name, lambda _: lambda *_: None)] if module else []


def fit(
    model: Callable[..., Any],
    make_inputs: Callable[[int], Any],
    *,
    memory: Amount | None = None,
    start: int | Callable[[int], int] = 2,
    most: int = 2**30,
    device: str | torch.device | None = None,
    progress: Callable[[str], None] | None = None,
    **keywords: Any,
) -> Fit:
    """The largest `n` for which `model(*make_inputs(n))` has a plan, to within 2%.

        found = acsolve.fit(model, make_inputs, memory="24GiB", optimizer=optimizer)
        print(found.size, found)

    Args:
        model: A module or a function. It may be on the meta device, and is not changed.
        make_inputs: From a size to a tensor, a tuple of arguments or a dict of keywords. It is
            called under a fake mode, so its tensors take no memory.
        memory: As for `compile`, whose other keywords it takes too. The answer is for `enable`,
            unless `backend` is "inductor" or "aot_eager": then it is for `compile`.
        start: The first size to try, or a function to it from the bytes that are left to the
            step. A close guess spares a trace or two.
        most: The largest size to consider.
        device: What the meta device stands for: "cpu" by default, or "cuda", even with no card.
        progress: Called with a line for each stage. By default the lines go to standard error.

    The step is not split into micro-batches, so `compile` may accept a larger batch.
    It raises `BudgetError` if even a size of 1 does not fit.
    """
    keywords.setdefault("backend", "auto")
    request = compile(memory=memory, **keywords)
    sizes = (most,) if callable(start) else (start, most)
    if not all(type(size) is int and size >= 1 for size in sizes):
        raise InputError(f"start={start!r} and most={most!r} must be whole numbers from 1")
    say = progress or (lambda line: print(f"acsolve: {line}", file=sys.stderr, flush=True))
    job = Job(model, make_inputs, request, device, say)
    job.require_room()
    first = max(1, start(job.limit - job.resident().total)) if callable(start) else start
    is_enabled = isinstance(job.model, nn.Module) and job.options.backend in ("auto", "eager")
    modules = list(job.model.modules()) if is_enabled else []  # type: ignore[attr-defined]
    by_block = blocks_of(job) or (is_enabled and job.options.backend == "eager")
    search = Search(ByBlock(job) if by_block else Whole(job))
    overrides = [*(x for find in LIBRARIES for x in find(modules)), *experts_on_fakes()]
    if by_block and "position_ids" not in job.inputs(1)[1]:
        overrides += unpacked_rows()
    with applied(overrides):
        size = search.largest(first, most)
        return Fit(size, job.options.limit, search.rows(size), job.resident(size))
