"""A region that Dynamo has traced, with code for each plan that some call has been given.

A new plan is built from the stored graph, so Dynamo traces nothing again for it.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx

from acsolve.core.errors import AcsolveError
from acsolve.lowering import pins
from acsolve.planning.assignment import Candidates
from acsolve.planning.plan import Plan
from acsolve.planning.variants import Variants
from acsolve.pytorch import compat as torch_compat
from acsolve.pytorch.capture.dynamo import Origin, inner_results
from acsolve.pytorch.capture.joint import Joint
from acsolve.pytorch.capture.variants import variants_of
from acsolve.pytorch.executors import compat
from acsolve.pytorch.executors.build import Builder, CompiledGraph, Retraced
from acsolve.pytorch.executors.gradients.compat import running_node
from acsolve.pytorch.executors.inductor.dry_run import dry_run
from acsolve.pytorch.fx.values import Sizes
from acsolve.pytorch.regions import backward
from acsolve.pytorch.regions.calls import CHANGED_UNSEEN, Keeper, RegionCall
from acsolve.pytorch.regions.checksums import checksum, differing
from acsolve.pytorch.regions.state import SMALL_BYTES, Modes
from acsolve.pytorch.regions.storages import storages

Freed = frozenset[int]  # the places of the weights whose gradients a plan has no room to keep

_MOST_PLANS = 6  # from then on, a block's calls choose among the plans that have code
_MOST_SIZES = 16  # at which a graph's figures are remembered
_UNREACHED = (
    "a traced graph returns a tensor that it also uses itself, so a hook on it, or retain_grad, "
    "would see only a part of its gradient: use acsolve.enable with its default backend and blocks"
)


@dataclass(frozen=True)
class _Built:
    graph: CompiledGraph
    assumptions: Sequence[Any] = ()  # about the sizes, which none of Dynamo's guards check


class TracedRegion:
    """Made while Dynamo compiles the graph. `start` gives it its first plan."""

    joint: Joint | None = None  # None if it cannot be planned, and so saves what eager saves
    first: CompiledGraph

    def __init__(
        self, module: fx.GraphModule, inputs: Sequence[Any], origin: Origin, builder: Builder
    ) -> None:
        self.name, self.module, self.origin, self.builder = origin.name, module, origin, builder
        self.inner_results = inner_results(module)
        self._tracing, self._modes = compat.Tracing(inputs), Modes.now()
        self._symbols = {str(x): i for i, x in enumerate(inputs) if isinstance(x, torch.SymInt)}
        self._built: dict[Hashable, _Built] = {}
        self._at: dict[Hashable, tuple[Variants, dict[Hashable, Plan]]] = {}
        self._valid: dict[Hashable, bool] = {}

    def start(self, inputs: Sequence[Any], choose: Callable[[], Plan]) -> None:
        """Trace its backward, and compile it under the plan that `choose` then gives."""

        def chosen(joint: Joint) -> Plan:
            self.joint = joint
            return choose()

        self.first = self.builder.build(self.module, inputs, self.origin, chosen)
        self.joint = self.first.joint
        if plan := self.first.plan:
            self._remember(plan, _Built(self.first))

    def prefer(self, plan: Plan) -> None:
        """Make a plan that has been built the first."""
        self.first = replace(self._built[plan.key].graph, plan=plan)

    @cached_property
    def is_repeatable(self) -> bool:
        """Whether all of it may run again. Custom ops may, as under checkpointing."""
        plan = self.first.plan
        if plan is None or self.joint is None or plan.graph.link or self.exchanges:
            return False
        return plan.variants.trains and not any(op.pinned == pins.EFFECT for op in plan.graph.ops)

    @cached_property
    def exchanges(self) -> bool:
        """Whether it runs a collective."""
        plan = self.first.plan
        return plan is not None and any(op.pinned == pins.COLLECTIVE for op in plan.graph.ops)

    @cached_property
    def statistics(self) -> tuple[int, ...]:
        """The places of the arguments that only a batch norm overwrites."""
        inputs = self.module.graph.find_nodes(op="placeholder")
        return tuple(
            place
            for place in self.first.overwrites
            if all("batch_norm" in str(user.target) for user in inputs[place].users)
        )

    def sizes_of(self, arguments: Sequence[Any]) -> Sizes:
        """The value that each symbol of its dynamic shapes has in a call."""
        return {name: arguments[place] for name, place in self._symbols.items()}

    def covers(self, planned: Sizes, given: Sizes) -> bool:
        """Whether a plan for the first sizes holds for the second."""
        if self.origin.whole or self.joint is None:
            return True  # Dynamo's guards see to that
        growing = self.joint.shapes.growing
        pairs = ((name, most, given.get(name, most)) for name, most in planned.items())
        return all(size <= most if name in growing else size == most for name, most, size in pairs)

    def variants(self, sizes: Sizes, freed: Freed, probing: bool = True) -> Variants:
        assert self.joint is not None
        sizes = {name: sizes.get(name, n) for name, n in self.joint.shapes.traced.items()}
        if not probing:
            return variants_of(self.joint, self.builder.options, sizes, False, freed)
        if (key := (tuple(sizes.values()), freed)) not in self._at:
            self._at = dict(list(self._at.items())[-_MOST_SIZES:])
            self._at[key] = variants_of(self.joint, self.builder.options, sizes, freed=freed), {}
        return self._at[key][0]

    def candidates(self, sizes: Sizes, freed: Freed) -> Candidates:
        """With the plans that have code, and their figures at these sizes."""
        assert self.first.plan is not None
        if self.joint is None:
            return Candidates.only(self.first.plan)
        variants = self.variants(sizes, freed)
        usable = (b.graph for b in self._built.values() if self._holds(b, sizes))
        ready = tuple(
            self._scored(x, variants) for x in usable if x.plan and x.plan.variants.freed == freed
        )
        is_lowest = not self.origin.whole and self.first.plan.variants.freed == freed
        is_open = self.origin.whole or len(ready) < _MOST_PLANS
        return Candidates(
            variants, ready, ready[0] if is_lowest else None, is_open, self.is_repeatable
        )

    def first_at(self, sizes: Sizes) -> Plan:
        """Its first plan, with the figures for these sizes."""
        plan = self.first.plan
        assert plan is not None
        if self.covers(plan.sizes, sizes):
            return plan
        return self._scored(self.first, self.variants(sizes, plan.variants.freed))

    def build(self, plan: Plan) -> Plan | None:
        """The plan, with what its code really takes. None if it cannot be given any."""
        if plan.key not in self._built:
            builder = replace(self.builder, guarded=False)
            # Tracing may draw random numbers.
            cards = [x for x in (self.first.card,) if x is not None and torch.cuda.is_available()]
            with (
                self._modes.restored(),
                self._tracing.resumed() as assumed,
                torch.random.fork_rng(cards),
            ):
                try:
                    graph = builder.build(
                        self.module, self._tracing.inputs, self.origin, lambda _: plan, self.joint
                    )
                except Retraced:
                    return None
            assert graph.plan is not None
            self._remember(graph.plan, _Built(graph, assumed))
        if plan.is_run_again:
            return plan
        counted = self._scored(self._built[plan.key].graph, plan.variants)
        return (
            plan if counted.compiled is plan.compiled else replace(plan, compiled=counted.compiled)
        )

    def code(self, plan: Plan, sizes: Sizes) -> CompiledGraph | None:
        """A plan's code, unless that was compiled on an assumption that these sizes break."""
        built = self._built[plan.key]
        return built.graph if self._holds(built, sizes) else None

    def _remember(self, plan: Plan, built: _Built) -> None:
        self._built[plan.key] = built
        key = tuple(plan.sizes.values()), plan.variants.freed
        self._at.setdefault(key, (plan.variants, {}))[1][plan.key] = plan

    def _scored(self, graph: CompiledGraph, variants: Variants) -> Plan:
        plan = graph.plan
        assert plan is not None
        _, plans = self._at.setdefault(
            (tuple(variants.sizes.values()), variants.freed), (variants, {})
        )
        if plan.key not in plans and self.joint:
            scored = plan.changed(variants=variants)
            with torch_compat.unset_fake_temporarily():
                run = dry_run(scored, self.joint, graph.halves) if graph.halves else None
            plans[plan.key] = replace(scored, compiled=run)
        return plans.get(plan.key, plan)

    def _holds(self, built: _Built, sizes: Sizes) -> bool:
        key = id(built), tuple(sizes.items())
        if built.assumptions and key not in self._valid:
            claims = (
                x.xreplace({s: sizes.get(s.name, s) for s in x.free_symbols})
                for x in built.assumptions
            )
            self._valid[key] = all(claim == True for claim in claims)  # noqa: E712
        return self._valid.get(key, True)


class TracedCall(RegionCall):
    """A call of a traced region. Its graph is functional, so its state is in its arguments."""

    is_traced = True

    def __init__(
        self,
        region: TracedRegion,
        graph: CompiledGraph,
        arguments: Sequence[Any],
        device: torch.device,
        keeper: Keeper,
    ) -> None:
        super().__init__(region.name, graph.code, (arguments, {}), (), device, keeper)
        self._eagerly = region.module
        overwritten = [arguments[place] for place in graph.overwrites]
        if not region.is_repeatable or any(x.nbytes > SMALL_BYTES for x in overwritten):
            self.obstacle = "it has effects"
        for tensor in overwritten:
            keeper.before_write(tensor)
            self.before_write(tensor)

    def before_write(self, tensor: Tensor) -> None:
        """A plan may have saved an input that eager would not. A second run reads its old value."""
        super().before_write(tensor)
        written = storages([tensor]).keys()
        for slot in self.slots() if not self.obstacle else ():
            if not written.isdisjoint(storages([slot.tensor])):
                slot.tensor = None

    def allow_double_backward(self, results: Sequence[Any]) -> None:
        """A compiled backward cannot be differentiated, so under `create_graph` it runs eagerly."""
        edges = {edge: place for place, x in enumerate(results) for edge in backward.edges_of([x])}
        node = next((node for node, _ in edges if node.name().startswith("CompiledFunction")), None)
        if node is None or not all(other is node for other, _ in edges):
            return
        call, places = weakref.ref(self), {number: place for (_, number), place in edges.items()}

        def differentiable(found: Sequence[Any], given: Sequence[Any]) -> Any:
            if torch.is_grad_enabled() and (alive := call()) is not None:
                tangents = {
                    places[n]: x for n, x in enumerate(given) if n in places and x is not None
                }
                gradients = alive._gradients(tangents, running_node().next_functions)
                return tuple(
                    b if a is not None and b is not None else a
                    for a, b in zip(found, gradients, strict=True)
                )
            return None

        # A hook after a node keeps its gradients alive, so it is added only when it is needed.
        def before(_: object) -> None:
            if torch.is_grad_enabled() and not added:
                added.append(running_node().register_hook(differentiable))

        added: list[object] = []
        node.register_prehook(before)

    def _gradients(self, tangents: dict[int, Tensor], edges: Sequence[Any]) -> list[Tensor | None]:
        given, _ = self.arguments_again(attached=True)
        with self.state.replayed():
            # Views, so that each argument gets only what reaches it inside the region.
            aliases = [x.view_as(x) if getattr(x, "requires_grad", False) else x for x in given]
            results = self._eagerly(*aliases)
        if differing(
            self.checksums_of_results,
            dict(enumerate(map(checksum, (x for x in results if isinstance(x, Tensor))))),
        ):
            raise AcsolveError(
                f"{self.name} draws on Inductor, so its backward cannot be differentiated"
            )
        pairs = [(x, alias) for x, alias in zip(given, aliases, strict=True) if alias is not x]
        outputs = [results[place] for place in tangents]
        found = torch.autograd.grad(
            outputs,
            [alias for _, alias in pairs],
            list(tangents.values()),
            create_graph=True,
            allow_unused=True,
        )
        keys = (torch.autograd.graph.get_gradient_edge(x) for x, _ in pairs)
        by_edge = {(key.node, key.output_nr): x for key, x in zip(keys, found, strict=True)}
        return [by_edge.get(edge) for edge in edges]


def check_before_backward(
    name: str,
    graph: CompiledGraph,
    arguments: Sequence[Any],
    results: Sequence[Any],
    call: Callable[[], RegionCall | None],
) -> None:
    """Raise in backward if an argument that is recomputed from has changed unseen since now."""
    watched = {
        place: (weakref.ref(x), torch_compat.version_of(x))
        for place in graph.read_again
        if isinstance(x := arguments[place], Tensor)
    }
    first = {place: checksum(arguments[place]) for place in watched}

    def check(_: object) -> None:
        alive = ((place, reference(), version) for place, (reference, version) in watched.items())
        # Autograd itself raises for a change that it has seen, and a call may have kept a copy.
        has_kept = found.state.has_kept if (found := call()) else lambda _: False
        now = {
            place: checksum(x)
            for place, x, version in alive
            if x is not None and torch_compat.version_of(x) == version and not has_kept(x)
        }
        watched.clear()  # an optimizer in backward may step them from now on
        if differing(first, now):
            raise AcsolveError(f"{name} recomputes ops to save memory. {CHANGED_UNSEEN}")

    for node, _ in backward.edges_of(results) if watched else ():
        node.register_prehook(check)


def forbid_observers(results: Sequence[Tensor]) -> None:
    """Raise in backward if the gradient of one of these results of a graph is looked at."""
    watched = [weakref.ref(x) for x in results]

    def check(_: object) -> None:
        for tensor in filter(lambda x: x is not None, (reference() for reference in watched)):
            hooks = torch_compat.tensor_hooks(tensor).values()  # type: ignore[arg-type]
            own = (str(getattr(getattr(x, "func", x), "__module__", "")) for x in hooks)
            if tensor.retains_grad or not all(name.startswith("torch.distributed") for name in own):  # type: ignore[union-attr]
                raise AcsolveError(_UNREACHED)

    for node, _ in backward.edges_of(results):
        node.register_prehook(check)
