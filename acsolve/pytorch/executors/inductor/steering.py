"""Keep Inductor to a schedule's order, while it still fuses whatever runs side by side.

Left alone, it moves work across library calls in three ways, and each holds buffers longer than
the plan does: it inlines a value into a late reader, fuses distant kernels, and reorders them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import fx

from acsolve.core.errors import BudgetError
from acsolve.pytorch import compat as torch_compat
from acsolve.pytorch.executors.inductor import compat
from acsolve.pytorch.extraction.describe import is_fused, is_kernel, readers
from acsolve.pytorch.fx import roles

_VISIBLE = "user_visible_output_idxs"  # the outputs whose strides Inductor must keep
_UNCHECKED = "cannot be checked against the cap"
_OR_BUDGET = "or use budget= in place of peak="

# Code with these settings allocates in Python, as it runs. To choose whether to pad a product,
# Inductor would run it at full size, before it is chunked.
COUNTABLE = {"cpp_wrapper": False, "triton.cudagraphs": False, "shape_padding": False}


def settings(theirs: dict[str, Any], on_cuda: bool) -> dict[str, Any]:
    """Inductor's settings under a cap, given the user's."""
    if theirs.get("cpp_wrapper", compat.setting("cpp_wrapper")):
        raise BudgetError(f"code with cpp_wrapper {_UNCHECKED}: turn that off, {_OR_BUDGET}")
    if on_cuda and theirs.get("triton.cudagraphs", compat.setting("triton").cudagraphs):
        raise BudgetError(
            f"the pool of a CUDA graph {_UNCHECKED}: use mode='default' or "
            f"'max-autotune-no-cudagraphs', {_OR_BUDGET}"
        )
    return COUNTABLE | in_order(theirs)


def in_order(theirs: dict[str, Any]) -> dict[str, Any]:
    """The settings with which Inductor keeps to a schedule, given the user's."""
    name = "post_grad_custom_post_pass"
    return {
        name: _StoreInPlace(theirs.get(name) or compat.setting(name)),
        "reorder_for_peak_memory": False,
        # A freed buffer would be held for its next use, through kernels that need the room.
        "allow_buffer_reuse": False,
    }


@contextmanager
def fusing_within(room: int | None) -> Iterator[None]:
    """Fuse only neighbours, and only while all that a fused kernel holds at once fits `room`.

    With no room given, that is what the graph takes before fusion.
    """
    with compat.V.set_choices_handler(_Neighbours(room)):
        yield


def save_inputs_as_they_are(forward: fx.GraphModule) -> None:
    """Inductor would save a channels-last copy of each input that a convolution reads."""
    output = forward.graph.output_node()
    returned = enumerate(roles.outputs(forward))
    inputs = {i for i, x in returned if isinstance(x, fx.Node) and x.op == "placeholder"}
    output.meta[_VISIBLE] = sorted(inputs.union(output.meta.get(_VISIBLE, ())))


class _StoreInPlace(compat.CustomGraphPass):
    """Compute each value where the plan has it, if it is read beyond the next library call."""

    def __init__(self, users_pass: Any) -> None:
        self.users_pass = users_pass

    def __call__(self, graph: fx.Graph) -> None:
        if self.users_pass:
            self.users_pass(graph)
        stretch, calls = {}, 0
        for node in graph.nodes:
            stretch[node] = calls
            calls += is_kernel(node) and not is_fused(node)
        for node in list(graph.nodes):
            single = isinstance(node.meta.get("val"), torch.Tensor)
            computed = single and node.all_input_nodes and is_kernel(node) and is_fused(node)
            late = computed and any(stretch.get(r, 0) > stretch[node] for r in readers(node))
            if late or (computed and _is_attention_mask(node)):
                with graph.inserting_after(node):
                    stored = graph.call_function(_store, (node,))
                node.replace_all_uses_with(stored, propagate_meta=True)
                stored.args = (node,)

    def uuid(self) -> Any:
        theirs = getattr(self.users_pass, "uuid", lambda: None)() if self.users_pass else ""
        return None if theirs is None else ("acsolve", theirs)


def _is_attention_mask(node: fx.Node) -> bool:
    """Unless it is stored before it is broadcast, Inductor writes it out for every head."""
    masks = (torch_compat.argument(reader, "attn_bias") for reader in readers(node))
    return any(isinstance(mask, fx.Node) and roles.base(mask) is node for mask in masks)


@compat.passing_through
def _store(value: Any) -> Any:
    value.realize()
    return value


class _Neighbours(compat.InductorChoices):
    def __init__(self, room: int | None) -> None:
        super().__init__()
        self.room = room
        self.timelines: dict[Any, _Timeline] = {}  # each subgraph has a scheduler of its own

    def can_fuse(self, scheduler: Any, node1: Any, node2: Any, shared_data_score: int) -> bool:  # type: ignore[override]
        if scheduler not in self.timelines:
            self.timelines[scheduler] = timeline = _Timeline(scheduler, self.room)
            scheduler.get_backend(torch.device("cpu")).ready_to_flush = timeline.must_end_function
        fits = self.timelines[scheduler].allows([[node1, node2]])
        return fits and super().can_fuse(scheduler, node1, node2, shared_data_score)


class _Timeline:
    """A graph's kernels and memory before any fusion."""

    def __init__(self, scheduler: Any, room: int | None) -> None:
        self.scheduler, nodes = scheduler, scheduler.nodes
        self.step = {part.get_name(): i for i, n in enumerate(nodes) for part in n.get_nodes()}
        self.calls = list(accumulate(node.is_extern() for node in nodes))
        self.made: list[list[compat.Lifetime]] = [[] for _ in nodes]
        change = [0] * (len(nodes) + 2)
        for life in compat.lifetimes(scheduler):
            change[life.start + 1] += life.size
            change[life.end + 1] -= life.size
            if life.start >= 0:
                self.made[life.start].append(life)
        self.before = list(accumulate(change))
        alone = (self.before[i] + sum(x.size for x in made) for i, made in enumerate(self.made))
        self.room = max(alone, default=0) if room is None else room
        self.function: list[list[Any]] = []  # the kernels of the C++ function being written

    def allows(self, kernels: list[list[Any]]) -> bool:
        """Whether the kernels, each made of some nodes, may hold their buffers all at once."""
        groups = [self._steps(nodes) for nodes in kernels]
        steps = set().union(*groups)
        first, last = min(steps, default=0), max(steps, default=0)
        if self.calls[first] != self.calls[last]:
            return False
        # A value that is made and used up within one kernel is never stored.
        made = (life for step in range(first, last + 1) for life in self.made[step])
        stored = (x.size for x in made if not any(g >= {x.start, x.end} for g in groups))
        return self.before[first] + sum(stored) <= self.room

    def must_end_function(self) -> bool:
        """On the CPU, adjacent kernels share one function, which frees nothing until its end."""
        nodes, current = self.scheduler.nodes, self.scheduler.current_node
        place = nodes.index(current)
        self.function.append([current])
        onward = [node for node in nodes[place + 1 : place + 2] if not node.is_extern()]
        if current.is_extern() or not onward or not self.allows([*self.function, onward]):
            self.function = []
        return not self.function

    def _steps(self, nodes: list[Any]) -> set[int]:
        names = (part.get_name() for node in nodes for part in node.get_nodes())
        return {self.step[name] for name in names if name in self.step}
