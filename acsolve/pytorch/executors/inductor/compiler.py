"""Have Inductor trace a graph and generate code for its halves, keeping to their order."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor, fx

from acsolve.pytorch.executors.inductor import compat, steering
from acsolve.pytorch.executors.inductor.loading import Half

Halves = tuple[fx.GraphModule, fx.GraphModule]


class Inductor:
    """One run of `compile_fx`. If `steered`, the code keeps to a plan's order.

    If it is `counted` too, it is of a kind whose memory can be counted, and is kept for that.
    """

    def __init__(
        self,
        partition: Callable[..., Halves],
        settings: dict[str, Any],
        steered: bool,
        counted: bool,
    ) -> None:
        self._adapter, self._settings = _Adapter(partition, steered), settings
        self._counted = counted
        self.halves: list[Half] = []  # the generated code of forward, and then of backward

    def trace(
        self, module: fx.GraphModule, inputs: Sequence[Any], compile_half: Callable[..., Any]
    ) -> Callable[..., Any]:
        """Decompose the graph, call `partition` on it, and then `compile_half` on each half."""
        on_cuda = any(isinstance(x, Tensor) and x.is_cuda for x in inputs)
        if self._counted:
            own = steering.settings(self._settings, on_cuda)
        else:
            own = steering.in_order(self._settings) if self._adapter.steered else {}
        patches = self._settings | own | {"custom_partitioner_fn": self._adapter}
        return compat.compile_fx(module, inputs, compile_half, patches)

    def generate(
        self, half: fx.GraphModule, examples: Any, limit: int | None, **keywords: Any
    ) -> Any:
        """The code for one half, with only those fusions that stay within `limit` bytes."""
        placeholders = half.graph.find_nodes(op="placeholder")
        self._adapter.limit = limit
        if not keywords.get("is_backward"):
            steering.save_inputs_as_they_are(half)
        with steering.fusing_within(limit) if self._adapter.steered else nullcontext():
            code = compat.compile_fx_inner(half, examples, **keywords)
        if self._counted:
            self.halves.append(Half.of(placeholders, code))
        return code


class _Adapter(compat.CustomPartitionerFn):
    def __init__(self, partition: Callable[..., Halves], steered: bool) -> None:
        self.partition, self.steered = partition, steered
        self.limit: int | None = None  # of the half that is being compiled

    def __call__(
        self, gm: fx.GraphModule, joint_inputs: Sequence[object], **keywords: Any
    ) -> Halves:
        return self.partition(gm, joint_inputs, **keywords)

    def uuid(self) -> str:
        """Inductor's cache is keyed on the emitted graphs, and so on the plan, as well as this."""
        return f"acsolve {_steering_code()} {self.steered} {self.limit}"

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self.uuid(),)


@cache
def _steering_code() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
