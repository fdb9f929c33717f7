"""A model's regions, and all that has been learned of them: records, graphs and code."""

import inspect
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, fx, nn

from acsolve.core.errors import AcsolveError
from acsolve.planning.options import Options
from acsolve.planning.solving import CachedSolver, Solve
from acsolve.pytorch import compat
from acsolve.pytorch.capture import dynamic
from acsolve.pytorch.capture.dynamo import (
    Code,
    Declined,
    Origin,
    calling,
    compiled_with,
    inner_results,
)
from acsolve.pytorch.executors.eager.region import EagerRegion
from acsolve.pytorch.fx.values import Sizes
from acsolve.pytorch.offload.link import counting_the_processor
from acsolve.pytorch.regions import compat as region_compat
from acsolve.pytorch.regions import finding
from acsolve.pytorch.regions.trace import EagerCode
from acsolve.pytorch.runtime import attach, engines
from acsolve.pytorch.runtime import compat as runtime_compat
from acsolve.pytorch.runtime.placement import Placement
from acsolve.pytorch.runtime.resident import is_trained

if TYPE_CHECKING:
    from acsolve.pytorch.executors.traced import TracedRegion

Goal = Literal["run", "count", "trace"]  # see `Builder`
CompileGraph = Callable[[fx.GraphModule, Sequence[Any], Origin], Code]

_MOST_NODES = 3000  # a larger block is a loop that Dynamo unrolled, and would compile for minutes
_MOST_KINDS = 1024
_BYTES_OF_A_LOGIT = 32  # with its copies in a loss, and as much again for the rest of the step


class Means(IntEnum):
    """How a call is run, from the plainest to the one that reaches the lowest peak."""

    EAGER = 0  # its blocks run eagerly
    TRACED = 1  # each kind of block is traced, and can be tiled
    WHOLE = 2  # the step is traced, so that plans reach across blocks


class Regions:
    def __init__(
        self,
        model: Any,
        options: Options,
        blocks: finding.Blocks,
        keywords: dict[str, Any],
        compile_graph: CompileGraph,
        goal: Goal = "run",
    ) -> None:
        """`keywords` are `torch.compile`'s, and `compile_graph` is its back end."""
        self.model, self.goal, self._keywords = model, goal, keywords
        self.compiles = options.backend == "inductor"  # whether traced regions go to Inductor
        self.options = options if self.compiles else replace(options, backend="aot_eager")
        self.placement: Placement | None = None  # of weights, if the user has named a device
        self.blocks = (
            blocks if isinstance(model, nn.Module) and options.limit.kind == "peak" else False
        )
        self.entry: attach.Entry | None = None  # of an enabled model
        self.attachments: set[attach.Attachment] = set()
        self.has_blocks = self.is_distributed = self.keeps_order = False
        self.eager_code: dict[object, list[EagerCode]] = {}
        self.traces_masks = False  # whether `x[mask]` stays in a graph
        # Dynamo keeps its back end for as long as the traced code lives, which a class's does.
        self._compile_graph = weakref.WeakMethod(compile_graph)
        self._layout: list[tuple[dict[str, Any], list[Any]]] | None = None
        self._eager: dict[Hashable, EagerRegion] = {}
        self._functions: dict[Hashable, Code] = {}
        self._declined: dict[Hashable, str] = {}  # why each kind of block is not traced

    @property
    def solve(self) -> Solve:
        solve, offload = (
            CachedSolver(self.options, plan_cache()).solve_for_training,
            self.options.offload,
        )
        return partial(counting_the_processor, solve, offload) if offload else solve

    @property
    def is_streaming(self) -> bool:
        return self.placement is not None and bool(self.placement.streamed)

    @property
    def blocks_found(self) -> list[nn.Module]:
        """In the model's own order."""
        found = {x.module for x in self.attachments if x.role is attach.Role.BLOCK}
        return [module for module in self.model.modules() if module in found] if found else []

    def compile_from_now_on(self) -> None:
        self.compiles, self.options = True, replace(self.options, backend="inductor")

    def place(self, device: torch.device, room: int) -> None:
        """Have the model compute on `device`, with the weights that do not fit there streamed."""
        self.placement = Placement(self.model, self.blocks_found, device, room)
        self._layout = None
        self.find()

    def find(self) -> None:
        """Attach to the model's regions, unless its modules are those that were found last time."""
        # An engine may take a model over after `enable`, and leave its modules where they are.
        self.is_distributed = self.is_distributed or engines.is_distributed(self.model)
        self.keeps_order = self.keeps_order or engines.reduces_in_order(self.model)
        is_same = all(list(table.values()) == children for table, children in self._layout or ())
        if self._layout is not None and is_same and all(map(attach.is_attached, self.attachments)):
            return
        self._layout = []
        if self.blocks and isinstance(self.model, nn.Module):
            self.attachments = set(attach.attach_inside(self.model, self.blocks, self.entry))
            found = [x.module for x in self.attachments if x.role is attach.Role.BLOCK]
            self.has_blocks = bool(found)
            holders = (self.model, *finding.leading_to(self.model, found, with_stacks=True))
            tables = (vars(module)[region_compat.CHILDREN] for module in holders)
            self._layout = [(table, list(table.values())) for table in tables]
        self.attachments |= set(attach.attachments_of(self.model) if self.entry else ())
        for module in self.placement.units if self.placement else ():
            assert self.placement is not None
            found_here = (x for x in self.attachments if x.module is module and x.name == "forward")
            forward = next(found_here, None) or attach.attach(module, attach.Role.WEIGHTS)
            forward.fetch = self.placement.fetched
            self.attachments.add(forward)
            attach.attach(module, attach.Role.MOVE, self.placement.moved)

    def detach(self) -> None:
        """Leave the model's insides as they were, as Dynamo must find them to trace it whole."""
        for attachment in self.attachments:
            if attachment.role is not attach.Role.ROOT:
                attach.detach(attachment.module)
        self.attachments = {x for x in self.attachments if x.role is attach.Role.ROOT}
        self._layout = None if self.blocks else []

    def eager(self, kind: Hashable, why: str) -> EagerRegion:
        if kind not in self._eager:
            self._eager = dict(list(self._eager.items())[-_MOST_KINDS:])
            named = None if self.options.solver == "auto" else self.solve
            self._eager[kind] = EagerRegion(self.options.cost, named, why)
        return self._eager[kind]

    def forget_measurements(self) -> None:
        self._eager, self.eager_code = {}, {}

    # Tracing

    def whole(self, root: nn.Module | None, modules: Sequence[nn.Module], cap: int | None) -> Code:
        """The step under `torch.compile`: the model, or else an enabled `root` or its replica."""
        self.detach()
        # Dynamo does not notice a module's first hook.
        hooks = (bool(region_compat.hooks_on(module)) for module in modules)
        key = (
            self.traces_masks,
            self.options.backend,
            bool(region_compat.hooks_on_all_modules()),
            *hooks,
        )
        if key not in self._functions:
            may_defer = (
                root is not None
                and self.options.chunk is not False
                and self.options.limit.kind == "peak"
            )
            defers = partial(_is_worth_deferring, cap if may_defer else 2**62)
            function = self.model if root is None else calling()
            self._functions[key] = compiled_with(
                self._backend(), function, defers, **self._keywords
            )
        if root is None:
            return self._functions[key]
        has_hooks = region_compat.hooks_on(root) or region_compat.hooks_on_all_modules()
        method = (
            getattr(type(root), runtime_compat.CALL).__get__(root) if has_hooks else root.forward
        )
        return lambda *args, **kwargs: self._functions[key](*_unbound(method), args, kwargs)

    def may_trace_masks(self, is_fresh: bool) -> bool:
        """A loss on `hidden[keep]` is only chunked if no graph break comes between the two.

        Inductor's code for such sizes cannot be counted. The call starts again, so none of it may
        have run.
        """
        options = self.options
        wanted = options.limit.kind == "peak" and options.chunk and options.backend == "aot_eager"
        begun = self.is_distributed or compat.inside_ddp() or compat.has_pre_hooks(self.model)
        return bool(
            wanted
            and is_fresh
            and not (begun or self.traces_masks or compat.enclosing_checkpoint())
        )

    def traced_block(
        self, block: nn.Module, forward: Code, args: Any, kwargs: Any
    ) -> tuple[Any, str]:
        """What the block returns when traced, or else why it cannot be."""
        kind = type(block), *(x.shape for x in block.parameters())
        if why := self._declined.get(kind) or _obstacle(block, self.is_distributed):
            return None, why
        if (key := (kind, self.options.backend)) not in self._functions:
            keywords: dict[str, Any] = self._keywords | {"fullgraph": True}
            backend = self._backend(type(block).__name__)
            self._functions[key] = compiled_with(backend, calling(), **keywords)
        try:
            with compat.tracing_blocks():
                return self._functions[key](*_unbound(forward), args, kwargs), ""
        except compat.BackendCompilerFailed as error:
            if isinstance(cause := error.inner_exception, AcsolveError):
                raise cause.with_traceback(None) from None
            if not isinstance(cause, Declined):
                raise
            self._declined[kind] = str(cause)
        except compat.DYNAMO_ERRORS as error:
            self._declined[kind] = f"Dynamo stops at: {str(error).strip().splitlines()[0]}"
        return None, self._declined[kind]

    def freed(self, origin: Origin, arguments: Sequence[Any]) -> frozenset[int]:
        """The places of the weights whose gradients a plan need have no room to keep."""
        limit, options = self.options.limit, self.options
        if limit.kind != "peak" or not torch.is_grad_enabled():
            return frozenset()

        def is_freed(weight: Tensor) -> bool:
            consumed = options.consumed and bool(compat.accumulation_hooks(weight))
            return limit.whole or consumed or (limit.fraction is None and weight.grad is not None)

        return frozenset(
            i for i in origin.parameters if is_trained(arguments[i]) and is_freed(arguments[i])
        )

    @staticmethod
    def sizes_to_plan(region: "TracedRegion", sizes: Sizes, largest: dynamic.Largest) -> Sizes:
        return (
            {}
            if region.joint is None
            else dynamic.sizes_to_plan(region.joint.shapes, sizes, largest)
        )

    def _backend(self, block: str = "") -> CompileGraph:
        return partial(_compile_graph, self._compile_graph, block)


def plan_cache() -> Path | None:
    """The folder for plans, beside Inductor's caches, unless those are turned off."""
    return None if compat.caches_disabled() else Path(compat.cache_dir(), "acsolve")


def _unbound(method: Code) -> tuple[Code, object]:
    """Its function and its owner. A nested compile region is a block here, and no more."""
    if not inspect.ismethod(method):
        return method, None
    return region_compat.inside_region(method.__func__) or method.__func__, method.__self__


def _is_worth_deferring(cap: int | None, elements: int) -> bool:
    return cap is None or elements * _BYTES_OF_A_LOGIT > cap


def _compile_graph(
    compile_graph: Any, block: str, module: fx.GraphModule, inputs: Sequence[Any], origin: Origin
) -> Code:
    if block:
        if compat.depends_on_data(module):
            raise Declined("its sizes or its path depend on the data")
        if len(module.graph.nodes) > _MOST_NODES:
            raise Declined(f"it unrolls to {len(module.graph.nodes)} ops")
        if inner_results(module):
            raise Declined(
                "it returns a tensor that it also uses, whose gradient a graph would hide"
            )
        origin = origin.as_block(block)
    return compile_graph()(module, inputs, origin)  # type: ignore[no-any-return]


def _obstacle(block: nn.Module, is_distributed: bool) -> str:
    """Why this one call of a block cannot share a graph with others of its kind."""
    inside = [module for module in block.modules() if module is not block]
    if region_compat.hooks_on_all_modules() or any(map(region_compat.hooks_on, inside)):
        return "it has hooks inside"
    if is_distributed and engines.gathers_inside(inside):
        return "its weights are gathered as it runs"
    if region_compat.saving_hooks():
        return "the model's own code calls checkpoint on it"
    is_plain = isinstance(region_compat.current_mode(), compat.FakeTensorMode | None)
    return "" if is_plain else "a dispatch mode is active"
