"""Checksums of tensors, by which a second run is compared with the first."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from acsolve.pytorch.compat import FakeTensor
from acsolve.pytorch.regions import compat
from acsolve.pytorch.regions.storages import parts

# A checksum adds up this many evenly spaced runs of elements, which cover all of a small tensor.
# The length is prime, so that the runs do not follow a matrix's rows.
_RUNS, _LENGTH = 256, 509
# Kernels that add with atomics do not repeat their last bits.
_TOLERANCE, _HALF_TOLERANCE, _HALF_TOLERANCE_ON_CARD = 1e-4, 2e-3, 3e-2


class Checksum(NamedTuple):
    sums: Tensor | bytes  # on the host, bytes, which are no part of the step's memory
    dtype: torch.dtype

    def values(self) -> Tensor:
        if isinstance(self.sums, bytes):
            return torch.frombuffer(bytearray(self.sums), dtype=self.dtype)
        return self.sums


def checksum(tensor: object) -> Checksum | None:
    """Of the storage behind a tensor of floats."""
    part = next(parts([tensor]), None)
    if part is None or not part.is_floating_point() or part.itemsize < 2 or part.is_meta:
        return None
    count = part.untyped_storage().nbytes() // part.itemsize
    if not count or type(part) is FakeTensor:
        return None
    length = min(count, _LENGTH)
    runs = min(-(-count // length), _RUNS)
    step = (count - length) // max(runs - 1, 1)
    with compat.without_modes(), compat.no_autocast():
        rows = part.detach().as_strided((runs, length), (step, 1), 0)
        if not part.is_cpu:
            return Checksum(rows.sum(0), part.dtype)
        sums = bytearray(length * part.itemsize)
        torch.sum(rows, 0, out=torch.frombuffer(sums, dtype=part.dtype))
    return Checksum(bytes(sums), part.dtype)


def differing(
    first: Mapping[int, Checksum | None], second: Mapping[int, Checksum | None]
) -> set[int]:
    """The keys under which `second` has a checksum that is not the one in `first`."""
    pairs = {key: (a, b) for key, b in second.items() if b and (a := first.get(key))}
    with compat.without_modes():
        on_cards = {key: pair for key, pair in pairs.items() if isinstance(pair[0].sums, Tensor)}
        unequal = {k for k, (a, b) in pairs.items() if k not in on_cards and a.sums != b.sums}
        if on_cards and _any_differ(list(on_cards.values())):
            unequal |= on_cards.keys()
        return {key for key in unequal if not _are_close(*pairs[key])}


def _any_differ(pairs: list[tuple[Checksum, Checksum]]) -> bool:
    """Bit for bit, with one wait for the card."""
    device = pairs[0][0].values().device
    first, second = (
        torch.cat([x.values().to(device).view(torch.uint8) for x in side])
        for side in zip(*pairs, strict=True)
    )
    differs = torch.tensor(first.shape != second.shape, device=device)
    if first.shape == second.shape:
        differs |= (first != second).any()
    return bool(differs)


def _are_close(first: Checksum, second: Checksum) -> bool:
    a, b = (x.values().double().nan_to_num(0, 0, 0) for x in (first, second))
    half = _HALF_TOLERANCE if a.is_cpu else _HALF_TOLERANCE_ON_CARD
    tolerance = half if first.dtype.itemsize == 2 else _TOLERANCE
    return a.shape == b.shape and bool((a - b).norm() <= tolerance * a.norm())
