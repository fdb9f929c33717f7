"""Have a Triton kernel time its configurations only when the limit leaves room for that.

Timing takes a buffer as large as the L2 cache, and a copy of each tensor that it overwrites.
Without that room a launch takes the first configuration, and a later one tries again.
"""

import logging
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

log = logging.getLogger("acsolve.progress")

# The most bytes that may be allocated on each card, under the limit of the latest call there.
ceilings: dict[torch.device, int] = {}


def tune_when_there_is_room(names: Mapping[str, Any]) -> None:
    """Apply that to each kernel among the globals of Inductor's code."""
    for kernel in names.values():
        if hasattr(type(kernel), "autotune_to_one_config"):
            kernel.run = partial(_run, kernel)


def _run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    if not kernel.launchers:
        kernel.precompile()
    launchers, run = kernel.launchers, type(kernel).run
    descends = kernel.inductor_meta.get("coordinate_descent_tuning", False)
    if (len(launchers) == 1 and not descends) or _has_room(kernel, args):
        vars(kernel).pop("run", None)
        return run(kernel, *args, **kwargs)
    if not vars(kernel).get("is_waiting"):
        kernel.is_waiting = True
        log.warning("acsolve: the limit leaves no room to tune %s yet", kernel.fn.__name__)
    meta = kernel.inductor_meta
    kernel.launchers, kernel.inductor_meta = (
        launchers[:1],
        meta | {"coordinate_descent_tuning": False},
    )
    try:
        return run(kernel, *args, **kwargs)
    finally:
        kernel.launchers, kernel.inductor_meta = launchers, meta
        kernel._cached_launcher = None


def _has_room(kernel: Any, args: tuple[Any, ...]) -> bool:
    card = torch.device("cuda", torch.cuda.current_device())
    named = zip(kernel.fn.arg_names, args, strict=False)
    copied = (x for name, x in named if name in kernel.mutated_arg_names and isinstance(x, Tensor))
    need = torch.cuda.get_device_properties(card).L2_cache_size
    need += sum(x.untyped_storage().nbytes() for x in copied)
    return torch.cuda.memory_allocated(card) + need <= ceilings.get(card, math.inf)
