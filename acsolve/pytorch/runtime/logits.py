"""Whether the logits of an eager head are held whole, and if not, how large their chunks are."""

import torch
from torch import Tensor

from acsolve.pytorch.executors.eager import loss
from acsolve.pytorch.runtime.account import Account

_EFFICIENT_ROWS = 1024  # in a chunk of the loss, since each chunk passes over the head's gradient
_BESIDE_TRACED = 4  # times their bytes must be free, since traced plans are made for all the room


class Logits:
    """Those of `x` and `weight`, beside what `account` has free now."""

    def __init__(self, x: Tensor, weight: Tensor, account: Account | None) -> None:
        kind, trains = x.device.type, torch.is_grad_enabled()
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
        self._per_row, self._input = loss.bytes_per_row(weight, dtype, trains), x.nbytes
        self.bytes = x.numel() // x.shape[-1] * self._per_row  # with their copies in a loss
        self._gradient = weight.nbytes * trains
        self._totals = (loss.gradient_total_bytes(weight, dtype) + x.nbytes) * trains  # of chunks
        self._spare, self._calls = 0, []
        if account and account.cap is not None:
            free, margin = account.free(x.device), account.margin(x.device)
            self._spare = free - margin - account.gradients_waiting()
            self._calls = account.lowerable(x.device)

    def are_best_whole(self, beside_traced: bool) -> bool:
        """Unless chunks take less, and blocks would have to repeat matrix products to hold them."""
        need = (self.bytes + self._gradient) * (_BESIDE_TRACED if beside_traced else 1)
        return (
            self.bytes + self._gradient <= self._totals
            or need <= self._spare
            or need <= self._spare + sum(call.cheaply_held() for call in self._calls)
        )

    def rows_in_a_chunk(self, block_need: int) -> int:
        """A power of two. A chunk may take a part of what one block's backward needs anyway."""
        room = self._spare + sum(call.held for call in self._calls)
        wanted = max(block_need // 2, self._input, min(_EFFICIENT_ROWS * self._per_row, room // 4))
        size = min(wanted, room - self._totals) if room > self._totals else wanted
        return 1 << max(1, size // self._per_row).bit_length() - 1
