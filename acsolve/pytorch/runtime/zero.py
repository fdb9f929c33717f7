"""The memory of DeepSpeed's ZeRO, worked out from its optimizer's own attributes."""

import inspect
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from acsolve.pytorch.compat import accumulation_hooks
from acsolve.pytorch.fx.values import tensors
from acsolve.pytorch.regions.storages import GATHERED


def optimizer_of(weights: Iterable[Tensor]) -> Any:
    """Under stages 1 and 2, only the hooks by which it takes their gradients lead to it."""
    for weight in weights:
        if found := vars(weight).get("_z3_optimizer"):
            return found
        for hook in accumulation_hooks(weight).values():
            if getattr(hook, "__module__", None) == "deepspeed.runtime.zero.stage_1_and_2":
                return inspect.getclosurevars(hook).nonlocals.get("self")
    return None


def held_by(zero: Any) -> list[Tensor]:
    """Between steps: shards, their copies in float32, the optimizer's state and ZeRO-3's bucket."""
    buckets = [bucket.buffer for bucket in zero.ipg_buckets.values()]
    return list(tensors([vars(zero), zero.optimizer.state, buckets]))


def bytes_in_backward(zero: Any, weights: list[Tensor]) -> int:
    """Its buffers take the gradients as they come, so the weights are marked to keep none."""
    counts = [getattr(x, "ds_numel", x.numel()) for x in weights]
    trained = [count for count, x in zip(counts, weights, strict=True) if x.requires_grad]
    for weight in weights if getattr(zero, "partition_gradients", True) else ():
        vars(weight)[GATHERED] = 0
    # A bucket is copied to be reduced, and a gradient that is larger waits outside it.
    count = max(min(zero.reduce_bucket_size, sum(trained)), 2 * max(trained))
    if hasattr(zero, "parameter_offload"):  # ZeRO-3 has its bucket already, and gathers ahead
        count += min(zero.parameter_offload._max_available_parameters_in_numel, sum(counts))
    else:
        count += zero.reduce_bucket_size * zero.contiguous_gradients * (1 + zero.overlap_comm)
        own = (x.numel() for group in zero.params_in_partition for x in group)
        count += 0 if zero.cpu_offload else sum(own)
    return int(count * max(zero.dtype.itemsize, zero.gradient_accumulation_dtype.itemsize))
