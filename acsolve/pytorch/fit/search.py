"""The search for the largest input whose step has a plan."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from acsolve.core.budget import Limit, format_bytes
from acsolve.core.step import Resident
from acsolve.pytorch.fit.blocks import ByBlock
from acsolve.pytorch.fit.whole import Whole

_PRECISION = 0.02  # a size this close to the largest is not worth another trace
_LONGEST_LEAP = 64  # times the largest size that is known to fit
_SECANT_STEPS = 6  # before the search falls back on halving
_NEAR = 0.85  # of the answer: a larger size is not worth planning for a row of its own


class Row(NamedTuple):
    """Predictions for one size."""

    size: int
    lowest_bytes: int  # the least that the limit could be
    extra_cost: float | None  # of the plan within the limit, as a part of the step; None if none


@dataclass(frozen=True)
class Fit:
    """The largest `size` that fits the `limit`, and a row for each size that was looked at."""

    size: int
    limit: Limit
    rows: tuple[Row, ...]
    resident: Resident  # what training holds beside the step, at that size

    def __str__(self) -> str:
        lines = [f"the largest size within {self.limit} is {self.size}; predicted:"]
        for size, lowest, extra in self.rows:
            cost = "does not fit" if extra is None else f"{extra:.1%} extra time"
            lines.append(f"  {size}: {cost}, needs at least {format_bytes(lowest)}")
        return "\n".join(lines)


class Search:
    def __init__(self, forecast: ByBlock | Whole) -> None:
        self._forecast, self._job, self._tried = forecast, forecast.job, list[int]()

    def largest(self, start: int, most: int, quickly: bool = False) -> int:
        """If it must answer `quickly`, it goes by the plainest means under which any size fits."""
        forecast, size = self._forecast, min(start, most)
        if isinstance(forecast, ByBlock):
            # A trace takes seconds, so the first is of a size that is just too large without one.
            size = self._by_prediction(forecast.plainly, size, most)
            if quickly and size:
                return size
            size = min(max(size + 1, round(size * (1 + _PRECISION))), most)
        while size := self._by_prediction(forecast.needed, size, most):
            if forecast.confirms(size):
                return size
        raise forecast.refusal(1)

    def rows(self, largest: int) -> tuple[Row, ...]:
        forecast, rows = self._forecast, []
        for size in sorted({*self._tried, *([largest // 2, largest // 4] * forecast.is_quick)}):
            if size and not _NEAR * largest < size < largest:
                needed, resident = forecast.needed(size), self._job.resident(size)
                extra = forecast.extra_cost(size) if size <= largest else None
                rows.append(Row(size, max(needed, resident.total + resident.after), extra))
        return tuple(rows)

    def _by_prediction(self, needed: Callable[[int], int], size: int, most: int) -> int:
        """Memory is about linear in the size, so a secant finds the limit in a few traces."""
        low, high = 0, most + 1  # `low` fits, and `high` does not
        tried = self._tried = []
        while True:
            tried.append(size)
            low, high = (size, high) if needed(size) <= self._job.limit else (low, size)
            guess, close = self._crossing(needed, *tried[-2:]), max(low + 1, low * (1 + _PRECISION))
            if high <= close or (len(tried) > 1 and low and low <= guess < close):
                return low
            if len(tried) > _SECANT_STEPS and high <= most:
                guess = (low + high) / 2
            # Aim a little low, since only a size that fits can be the answer.
            size = min(max(round(guess * (1 - _PRECISION / 4) - 0.5), low + 1), high - 1)

    def _crossing(self, needed: Callable[[int], int], *sizes: int) -> float:
        """Where the line through the last two sizes meets the limit. One size is joined to zero."""
        last = sizes[-1]
        first, there = (
            (sizes[0], needed(sizes[0])) if sizes[1:] else (0, self._job.resident().total)
        )
        slope, room = (needed(last) - there) / (last - first), self._job.limit - needed(last)
        if slope <= 0:
            return last * _LONGEST_LEAP if room >= 0 else last / 2
        return min(last + room / slope, last * _LONGEST_LEAP)
