"""The op that runs a body on each chunk of rows, and gathers the results in place."""

from itertools import islice
from typing import Any

import torch
from torch import Tensor

from acsolve.pytorch.rewrites.chunking.compat import below_autograd, no_autocast
from acsolve.pytorch.rewrites.chunking.program import neutral, read
from acsolve.pytorch.rewrites.chunking.rows import Combine
from acsolve.pytorch.rewrites.chunking.runner import runnable

# Where no kernel adds a 16-bit product to a float32 total, that is done in this many blocks, to
# keep the temporaries small.
PRODUCT_BLOCKS = 16

_LIBRARY = torch.library.Library("acsolve", "FRAGMENT")
_LIBRARY.define(
    "chunk_loop(Tensor[] split, Tensor[] whole, SymInt[] sizes, SymInt[] shapes, str program, "
    "int chunks, bool fused, bool dynamic) -> Tensor[]",
    tags=(torch.Tag.flexible_layout,),
)
chunk_loop = torch.ops.acsolve.chunk_loop.default


@torch.library.impl("acsolve::chunk_loop", "CompositeExplicitAutograd", lib=_LIBRARY)
def _run(
    split: list[Tensor],
    whole: list[Tensor],
    sizes: list[int],
    shapes: list[int],
    program: str,
    chunks: int,
    fused: bool,
    dynamic: bool,
) -> list[Tensor]:
    """The chunks' lengths differ by at most 1, and the shorter ones come last.

    Those of a planned body are all equal.
    """
    totals, parsed = _allocate(shapes, program), read(program)
    chunks = min(chunks, len(split[0])) or 1
    combines = [result.combine for result in parsed.results]
    # The same state on every call, whatever the caller's, or Dynamo would compile the body again.
    with torch.no_grad(), below_autograd(), no_autocast():
        pieces = zip(*(tensor.detach().tensor_split(chunks) for tensor in split), strict=True)
        shared = [*(tensor.detach() for tensor in whole), *sizes]
        targets = [
            total.tensor_split(chunks) if combine == "rows" else [total] * chunks
            for total, combine in zip(totals, combines, strict=True)
        ]
        if parsed.planned:
            for total, combine in zip(totals, combines, strict=True):
                if combine != "rows":
                    total.fill_(neutral(combine, total.dtype))
            calls = [[*piece, *shared, *own] for piece, *own in zip(pieces, *targets, strict=True)]
            body = runnable(program, calls[0], fused, dynamic)
            for inputs in calls:
                body(*inputs)
            return totals
        length = None
        for chunk, piece in enumerate(pieces):
            if piece[0].shape[0] != length:
                length = piece[0].shape[0]
                body = runnable(program, [*piece, *shared], fused, dynamic)
            shares = parsed.by_result(body(*piece, *shared))
            for index, combine in enumerate(combines):
                _fold(targets[index][chunk], combine, chunk == 0, *shares[index])
            del shares  # or two chunks would be alive at once
    return totals


def _fake(split: Any, whole: Any, sizes: Any, shapes: list[int], program: str, *_: Any) -> Any:
    return _allocate(shapes, program)


torch.library.register_fake(chunk_loop, _fake, lib=_LIBRARY)


def _allocate(shapes: list[int], program: str) -> list[Tensor]:
    remaining = iter(shapes)
    return [
        torch.empty(list(islice(remaining, result.rank)), dtype=result.dtype, device=result.device)
        for result in read(program).results
    ]


def _fold(total: Tensor, combine: Combine, first: bool, *share: Tensor) -> None:
    if combine == "product":
        _add_product(total, first, *share)
    elif combine == "rows" or first:
        total.copy_(share[0])
    else:
        merge: Any = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}[combine]
        merge(total, *share, out=total)


def _add_product(total: Tensor, first: bool, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        (total.addmm_ if total.dim() == 2 else total.baddbmm_)(left, right, beta=0 if first else 1)
    elif has_widening_product(total.device, total.dim()):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=0 if first else 1, out=total)
    else:
        blocks = (tensor.tensor_split(PRODUCT_BLOCKS, dim=-2) for tensor in (total, left))
        for block, part in zip(*blocks, strict=True):
            (block.copy_ if first else block.add_)(part @ right)


def has_widening_product(device: torch.device, rank: int) -> bool:
    """Whether one kernel adds a 16-bit product to a float32 total. cuBLAS has one, from Ampere."""
    if device.type != "cuda" or rank != 2 or torch.version.hip:
        return False
    return not torch.cuda.is_available() or torch.cuda.get_device_capability(device) >= (8, 0)
