"""The means by which a call is tried, from the plainest up, and what earlier calls have shown."""

from collections.abc import Sequence
from typing import NamedTuple

from acsolve.planning.options import Options
from acsolve.pytorch.regions.signature import Signature
from acsolve.pytorch.runtime.regions import Means, Regions

# With this many times a call's peak free, the model runs as it is. More is asked for if the call's
# data or its integers may make it larger than the one that was measured.
_AMPLE, _AMPLE_IF_UNSURE = 2, 16
_SURE = 1.1  # times a peak or a capacity, beyond which an earlier call's verdict no longer holds
_MOST_KEPT = 64


class Rung(NamedTuple):
    means: Means
    uses_host: bool = False
    is_wary: bool = False  # whether a call that would fit only narrowly is left to a later rung


class _Fitted(NamedTuple):
    signature: Signature
    rung: Rung
    lowest: int  # its peak under the lowest plans
    plain: int | None  # and as the model is, if it ran so
    varies: bool  # whether the data decided any size


def rungs(options: Options, regions: Regions, is_root: bool, has_host: bool) -> list[Rung]:
    """For a call of the whole model, or else of a module inside it."""
    backend, limit = regions.options.backend if regions.compiles else options.backend, options.limit
    # A fraction asks for recomputation, which a model with no blocks has only if it is traced.
    is_plannable = regions.has_blocks or backend == "eager" or limit.size or limit.whole
    ladder = [Means.EAGER] * bool(backend in ("auto", "eager") and regions.blocks and is_plannable)
    ladder += [Means.TRACED] * (backend != "eager" and regions.has_blocks)
    falls_back = regions.blocks == "auto" and (regions.entry or backend == "auto")
    is_fixed = regions.is_distributed or regions.keeps_order or regions.placement is not None
    ladder = ladder[:1] if regions.keeps_order else ladder
    may_trace_whole = not ladder or (falls_back and not is_fixed)
    whole = [Means.WHOLE] * bool(backend != "eager" and is_root and may_trace_whole)
    if not (has_host and options.offload is None and regions.has_blocks and ladder):
        return [Rung(x, options.offload is not None) for x in ladder + whole] or [Rung(Means.EAGER)]
    # Unasked, the host takes only what cannot be recomputed. A rank's first attempt is its last.
    with_host = [Rung(x, uses_host=True) for x in ladder]
    if regions.is_distributed:
        return with_host
    first, *others = (Rung(x, is_wary=True) for x in ladder + whole)
    return [first, first._replace(uses_host=True), *others, *with_host]


def is_skipped(rung: Rung, narrow: Sequence[bool]) -> bool:
    """After refusals that were `narrow` or not. The host mends a narrow miss with no tracing."""
    if rung.is_wary and rung.uses_host:
        return not all(narrow)
    return rung.means is Means.WHOLE and any(narrow)


class History:
    """The calls that have fitted, and those that have not."""

    def __init__(self) -> None:
        self._fitted: list[_Fitted] = []
        self._failed: list[tuple[Signature, Rung, int]] = []  # with the bytes that there were
        self.capacity = 0  # of the latest call

    def __bool__(self) -> bool:
        return bool(self._fitted)

    def knows(self, signature: Signature) -> bool:
        return any(x.signature.covers(signature) for x in self._fitted)

    def knows_as_it_is(self, signature: Signature) -> bool:
        return any(x.signature.covers(signature) and x.plain is not None for x in self._fitted)

    def as_it_is(self, signature: Signature) -> tuple[int, int] | None:
        """The free bytes with which a call may run unplanned, and those that it should take."""
        found = []
        for known, _, _, plain, varies in self._fitted:
            if plain is not None and known.kind == signature.kind:
                ratios = (a / max(b, 1) for a, b in zip(signature.sizes, known.sizes, strict=True))
                need = int(plain * max((1, *ratios)) ** 3)  # attention's scores grow so, at worst
                is_sure = known.covers(signature) and not varies
                found.append((need * (_AMPLE if is_sure else _AMPLE_IF_UNSURE), need))
        return min(found, default=None)

    def is_sure_to_fit(self, signature: Signature, rung: Rung) -> bool:
        like = (x for x in self._fitted if x.rung == rung and x.signature.covers(signature))
        return any(x.lowest * _SURE <= self.capacity for x in like)

    def worth_trying(self, ladder: list[Rung], signature: Signature) -> list[Rung]:
        """Without the rungs by which a call that was no larger did not fit in as much memory."""
        failed = {
            rung
            for known, rung, room in self._failed
            if signature.holds(known) and self.capacity <= room * _SURE
        }
        return [rung for rung in ladder[:-1] if rung not in failed] + ladder[-1:]

    def note_fit(
        self, signature: Signature, rung: Rung, lowest: int, plain: int | None, varies: bool
    ) -> None:
        others = (x for x in self._fitted[-_MOST_KEPT:] if x.signature != signature)
        self._fitted = [*others, _Fitted(signature, rung, lowest, plain, varies)]

    def note_failures(self, signature: Signature, rungs: list[Rung]) -> None:
        """A later rung has fitted where these did not."""
        self._failed = [
            *self._failed[-_MOST_KEPT:],
            *((signature, x, self.capacity) for x in rungs),
        ]
