"""cuBLAS's workspaces: allocated at a thread's first product, and kept until the process ends."""

import threading

import torch

from acsolve.pytorch import compat

# With no card to ask: on an H100, cuBLAS's 32 MiB and cuBLASLt's 1, for each of the two threads.
MOST_BYTES = 2 * 33 * 2**20

_SIDE = 16  # of a product that is large enough for cuBLASLt

_made: set[object] = set()


def allocate(device: torch.device) -> int:
    """Make this thread's and autograd's now, so that they are no op's scratch. Gives the bytes."""
    if (key := (device, threading.get_ident(), torch.cuda.current_stream(device))) in _made:
        return 0
    _made.add(key)
    before = torch.cuda.memory_allocated(device)
    with compat.plain_dispatch(), torch.inference_mode(False), torch.enable_grad():
        _multiply_on_both_threads(device)
    return max(0, torch.cuda.memory_allocated(device) - before)


def _multiply_on_both_threads(device: torch.device) -> None:
    def multiply(matrix: torch.Tensor) -> None:
        torch.addmm(matrix[0], matrix, matrix @ matrix)

    leaf = torch.zeros(_SIDE, _SIDE, device=device, requires_grad=True)
    multiply(leaf.detach())
    result = leaf.clone()
    result.register_hook(multiply)
    torch.autograd.grad(result, leaf, leaf.detach())
