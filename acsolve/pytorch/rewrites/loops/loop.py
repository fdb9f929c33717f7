"""The op that runs a body on each chunk of rows. Its kernel is with the executors."""

from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from acsolve.pytorch.fx.nodes import Size, arguments, hint, shape, with_arguments
from acsolve.pytorch.rewrites.loops.program import read

# Where no kernel adds a 16-bit product to a float32 total, that is done in this many blocks, to
# keep the temporaries small.
PRODUCT_BLOCKS = 16

# With `only_if`, the loop runs only if one of those tensors is not all zeros, and else gives zeros.
LIBRARY = torch.library.Library("acsolve", "FRAGMENT")
LIBRARY.define(
    "chunk_loop(Tensor[] split, Tensor[] whole, SymInt[] sizes, SymInt[] shapes, str program, "
    "int chunks, bool fused, bool dynamic, Tensor[] only_if) -> Tensor[]",
    tags=(torch.Tag.flexible_layout,),
)
chunk_loop = torch.ops.acsolve.chunk_loop.default


def loops_in(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="call_function", target=chunk_loop))


def rows_of(loop: Node) -> Size:
    return shape(arguments(loop)["split"][0])[0]


def rows_in_chunk(loop: Node, chunks: int) -> int:
    """In the longest of that many chunks, at the traced sizes."""
    return -(-hint(rows_of(loop)) // chunks)


def set_count(loop: Node, chunks: int) -> None:
    loop.args, loop.kwargs = with_arguments(loop, chunks=chunks)


def _fake(split: Any, whole: Any, sizes: Any, shapes: list[int], program: str, *_: Any) -> Any:
    return allocate(shapes, program)


torch.library.register_fake(chunk_loop, _fake, lib=LIBRARY)


def allocate(shapes: list[int], program: str) -> list[Tensor]:
    remaining = iter(shapes)
    return [
        torch.empty(list(islice(remaining, result.rank)), dtype=result.dtype, device=result.device)
        for result in read(program).results
    ]


def add_product(total: Tensor, first: bool, left: Tensor, right: Tensor) -> None:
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
    if torch.__version__ < "2.14":  # 2.11 has the op, and fails on it with fake tensors
        return False
    if device.type != "cuda" or rank != 2 or torch.version.hip:
        return False
    return not torch.cuda.is_available() or torch.cuda.get_device_capability(device) >= (8, 0)
