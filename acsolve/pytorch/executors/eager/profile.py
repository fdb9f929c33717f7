"""What one recorded call of a block says of the memory and the cost of others like it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from acsolve.planning.plan import Plan
from acsolve.pytorch.executors.eager.levels import Levels
from acsolve.pytorch.regions.measurement import Measurement, Part
from acsolve.pytorch.regions.signature import Signature
from acsolve.pytorch.regions.slots import Form, Level, Saved

_DOUBT = 0.1  # of a backward that is partly estimated


@dataclass(eq=False)
class Profile:
    """All that one recorded call has shown. It serves calls that are a little smaller too."""

    signature: Signature
    measurement: Measurement
    levels: Levels
    slots: Saved
    kept: int  # the bytes that the call leaves alive, outside its slots and its results
    obstacle: str  # why it cannot be run again, if it cannot
    is_exact: bool
    # By the shapes in the slots, what each op returns.
    results: dict[Hashable, Sequence[Any]] = field(default_factory=dict)
    _parts: dict[Level | None, tuple[Part, ...]] = field(default_factory=dict, init=False)
    _variants: dict[frozenset[int], "Profile"] = field(default_factory=dict, init=False)

    @cached_property
    def forms(self) -> Sequence[Form]:
        return self.slots.own()

    def without(self, places: frozenset[int]) -> "Profile":
        """For a call whose caller has let go of these results, which are now only saved."""
        if places not in self._variants:
            slots, old = self.slots.without(places), self.measurement
            levels = Levels(self.levels.record, slots.own(), self.levels.solve)
            rerun = old.rerun_peak + levels.most_alive - self.levels.most_alive
            measurement = replace(old, read_back=old.read_back - places, rerun_peak=rerun)
            self._variants[places] = replace(
                self, measurement=measurement, levels=levels, slots=slots
            )
        return self._variants[places]

    def plan(self, level: Level | None, kept: tuple[bool, ...], keeps_weights: bool) -> Plan:
        """With no `level`, the plan that recomputes nothing."""
        if level not in self._parts:
            self._parts[level] = self.levels.parts(level, self.kept)
        return self.measurement.plan(self._parts[level], kept, keeps_weights)

    @cached_property
    def saved(self) -> int:
        return saved_bytes(self.forms)

    @cached_property
    def excess(self) -> int:
        """How far a level between the ends may take backward above the lowest plan's peak."""
        if (found := self.measurement.backward) is None:
            return 0
        # Its results' gradients wait, and so do those of the nodes that save nothing.
        most = self.saved + self.levels.largest_excess() + 2 * sum(self.measurement.results)
        lowest = max(found.peak, self.measurement.rerun_peak)
        return max(0, most - lowest) + int(_DOUBT * lowest) * (not self.is_exact)


def saved_bytes(forms: Sequence[Form]) -> int:
    return sum({form.group: form.size for form in forms if form.group is not None}.values())
