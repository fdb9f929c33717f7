"""The private names of FSDP2 that its buffers are worked out from."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn


class Weight(NamedTuple):
    shard: Tensor
    padded: int  # the elements of a shard, which is as large on every rank
    whole: Tensor | None  # once it has been gathered
    outputs: list[Tensor]  # the memory of that, which FSDP2 frees by resizing it
    is_accumulating: bool  # whether a whole gradient waits for a later backward


def groups_of(modules: Iterable[nn.Module]) -> list[Any]:
    states = (m._get_fsdp_state() for m in modules if hasattr(type(m), "_get_fsdp_state"))  # type: ignore[operator]
    # A module had at most one group until torch 2.12.
    found = (getattr(x, "_fsdp_param_groups", None) or [x._fsdp_param_group] for x in states)
    return list(dict.fromkeys(group for groups in found for group in groups if group))


def weights_of(group: Any) -> Iterator[Weight]:
    for own in group.fsdp_params:
        whole = getattr(own, "_unsharded_param", None)
        gradients = getattr(own, "unsharded_accumulated_grad", None), getattr(whole, "grad", None)
        waits, padded = any(x is not None for x in gradients), own.padded_sharded_param_size.numel()
        yield Weight(own.sharded_param, padded, whole, own.all_gather_outputs, waits)


def ranks_of(group: Any) -> int:
    return getattr(group.mesh_info, "shard_mesh_size", 1)


def stays_gathered(group: Any) -> bool:
    """By default the root's do, which FSDP2 only settles in its first forward."""
    state = group.modules[0]._get_fsdp_state()
    is_root = state._is_root is not False and len(groups_of(group.modules[0].modules())) > 1
    return group.post_forward_mesh_info is None or (is_root and state._auto_reshard_after_forward)
