"""The limits, `budget`, `peak` and `memory`, as users write them."""

import math
import re
from dataclasses import dataclass, field, replace
from fractions import Fraction
from numbers import Real
from typing import Literal

from acsolve.core.errors import InputError

Kind = Literal["budget", "peak"]
Amount = float | str

MIB = 2**20

_UNITS = {"b": 1} | {
    f"{prefix}{infix}b": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for infix, base in (("", 1000), ("i", 1024))
}
_AMOUNT = re.compile(r"([-+]?(?:\d[\d_]{0,30}\.?\d{0,30}|\.\d{1,30})(?:e[-+]?\d\d?)?)\s*(%|[a-z]*)")
_FORMS = "give a fraction from 0 to 1, or a size such as '12GiB', '800 MB' or '50%'"


@dataclass(frozen=True)
class Limit:
    """A size or a fraction. With neither, it asks for the lowest peak that can be found."""

    kind: Kind
    size: int | None = None
    fraction: Fraction | None = None
    # `memory=`: a peak of all that training holds. With no size, it is what the device can give.
    whole: bool = False
    unit: str = field(default="", compare=False, repr=False)  # as the user typed it

    @classmethod
    def parse(
        cls, budget: Amount | None = None, peak: Amount | None = None, memory: Amount | None = None
    ) -> "Limit":
        if memory is not None:
            if budget is not None or peak is not None:
                raise InputError("memory is a limit of its own: give it without budget or peak")
            auto = isinstance(memory, str) and memory.strip().lower() == "auto"
            return (
                cls("peak", whole=True) if auto else replace(_sized(memory, "memory"), whole=True)
            )
        if budget is not None and peak is not None:
            raise InputError("give either budget or peak, not both")
        if peak is None:
            return _parse("budget", 0.5 if budget is None else budget)
        if isinstance(peak, str) and peak.strip().lower() == "min":
            return cls("peak")
        return _parse("peak", peak)

    @property
    def lowest(self) -> bool:
        return self.size is None and self.fraction is None and not self.whole

    def between(self, low: int, high: int) -> int | None:
        """The limit in bytes, where fractions 0 and 1 stand for `low` and `high`."""
        if self.fraction is None:
            return self.size
        return low + math.floor(self.fraction * (high - low))

    def format(self, size: int) -> str:
        """A size, in units like those that the user typed."""
        return format_bytes(size, binary="i" in self.unit)

    def __str__(self) -> str:
        if self.whole:
            return f"memory={'auto' if self.size is None else self.format(self.size)}"
        if self.fraction is not None:
            return f"{self.kind}={float(self.fraction):g}"
        return f"{self.kind}={'min' if self.size is None else self.format(self.size)}"


def format_bytes(size: int, binary: bool = False) -> str:
    for unit in ("TiB", "GiB", "MiB", "KiB") if binary else ("TB", "GB", "MB", "kB"):
        if abs(size) >= (scale := _UNITS[unit.lower()]):
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"


def parse_size(amount: object, keyword: str) -> int:
    """A number of bytes, where a fraction would mean nothing."""
    return _sized(amount, keyword).size or 0


def _sized(amount: object, keyword: str) -> Limit:
    if (limit := _parse("peak", amount, keyword)).size:
        return limit
    raise InputError(f"{keyword}={amount!r} is not a size: give one such as '24GiB'")


def _parse(kind: Kind, amount: object, keyword: str = "") -> Limit:
    given = f"{keyword or kind}={amount!r}"
    # Going through text keeps 0.3 exactly three tenths.
    match = _AMOUNT.fullmatch(str(amount).strip().lower())
    if not match or not isinstance(amount, str | Real):
        raise InputError(f"{given} is not a finite number or a size: {_FORMS}")
    number, unit = Fraction(match[1].replace("_", "")), match[2]
    if number < 0:
        raise InputError(f"{given} is negative: {_FORMS}")
    if unit == "%":
        if number > 100:
            raise InputError(f"{given} is above 100%: {_FORMS}")
        return Limit(kind, fraction=number / 100)
    if unit:
        if unit not in _UNITS:
            raise InputError(f"{given} has an unknown unit: use B, kB, MB, GB, TB, KiB, MiB or GiB")
        return Limit(kind, size=math.floor(number * _UNITS[unit]), unit=unit)
    if number <= 1:
        return Limit(kind, fraction=number)
    if number <= 100:
        raise InputError(
            f"{given} is ambiguous: add a unit, as in '{match[1]}%' or '{match[1]}GiB'"
        )
    if number.denominator != 1:
        raise InputError(f"{given} is not a whole number of bytes: {_FORMS}")
    return Limit(kind, size=int(number))
