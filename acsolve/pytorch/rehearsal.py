"""`capture`: a step's graphs, traced on fake tensors, to be planned without running anything."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from acsolve.core.budget import Amount, Limit
from acsolve.core.errors import InputError
from acsolve.core.graph import Graph
from acsolve.core.step import Overhead, Resident
from acsolve.planning.assignment import Candidates, assign, cap_of
from acsolve.planning.options import Chunk, Options
from acsolve.planning.report import StepReport, assess
from acsolve.planning.solving import CachedSolver
from acsolve.planning.step_plan import StepPlan
from acsolve.pytorch.capture.joint import Joint
from acsolve.pytorch.capture.variants import variants_of
from acsolve.pytorch.costs import models
from acsolve.pytorch.fx import roles
from acsolve.pytorch.runtime.driver import Driver
from acsolve.pytorch.runtime.ladder import Rung
from acsolve.pytorch.runtime.outcome import Outcome, TracedVisit
from acsolve.pytorch.runtime.regions import Means, plan_cache
from acsolve.pytorch.runtime.resident import Holdings
from acsolve.pytorch.runtime.room import CAUTION
from acsolve.pytorch.step import uncompiled
from acsolve.solvers.protocol import Solver, check_choice


def capture(
    model: Callable[..., Any],
    *inputs: Any,
    kwargs: dict[str, Any] | None = None,
    cost: models.Cost = "roofline",
    backend: str = "aot_eager",
    index: int | None = None,
) -> Graph:
    """The joint forward and backward graph of `model(*inputs)`. Of several, `index` picks one."""
    graphs = capture_all(model, *inputs, kwargs=kwargs, cost=cost, backend=backend)
    if index is None and len(graphs) == 1:
        return graphs[0]
    if type(index) is int and -len(graphs) <= index < len(graphs):
        return graphs[index]
    listed = "; ".join(f"{i}: {g.name} ({len(g.ops)} ops)" for i, g in enumerate(graphs))
    raise InputError(f"pick one of the step's graphs with index=, or use capture_all: {listed}")


def capture_all(
    model: Callable[..., Any],
    *inputs: Any,
    kwargs: dict[str, Any] | None = None,
    cost: models.Cost = "roofline",
    backend: str = "aot_eager",
) -> list[Graph]:
    """Every training graph of the step, in the order in which they first run."""
    return rehearse(model, *inputs, kwargs=kwargs, cost=cost, backend=backend).graphs


@dataclass(frozen=True)
class Rehearsal:
    """A traced step, which can be planned as `compile` would plan it, any number of times."""

    outcome: Outcome
    options: Options
    resident: Resident  # what `memory=` counts beside the step
    on_card: bool = False  # whether it is for a CUDA card, even if it was traced on the CPU

    @property
    def joints(self) -> list[Joint]:
        regions = dict.fromkeys(visit.region for visit in self.outcome.route)
        return [region.joint for region in regions if region.joint]

    @property
    def graphs(self) -> list[Graph]:
        """The graphs that train."""
        return [joint.ranged_graph() for joint in self.joints if joint.origin.trains]

    def plan(
        self,
        budget: Amount | None = None,
        peak: Amount | None = None,
        solver: str | Solver = "auto",
        effort: float = 1.0,
        time_limit: float | None = None,
        chunk: Chunk = "auto",
        memory: Amount | None = None,
    ) -> StepReport:
        """Nothing is read from the cache, and a limit that is not met is a status, not an error."""
        limit = Limit.parse(budget, peak, memory)
        options = replace(
            self.options,
            limit=limit,
            solver=solver,
            effort=effort,
            time_limit=time_limit,
            chunk=chunk,
        )
        return assess(self.planned(options))

    def planned(self, options: Options, limit: Limit | None = None) -> StepPlan:
        """The plans that `options` ask for, or those of the same variants under another `limit`."""
        whole, limit = options.limit.whole, limit or options.limit
        on_card = self.on_card or any(roles.only_card(joint.module.graph) for joint in self.joints)
        outcome = replace(
            self.outcome,
            limit=options.limit,
            resident=self.resident if whole else Resident(),
            overhead=CAUTION.foreseen if on_card and limit.kind == "peak" else Overhead(),
            reserves_gradients=whole,
        )
        step, graphs, visits = outcome.candidates()
        for index, visit in enumerate(visits):
            if isinstance(visit, TracedVisit) and (joint := visit.region.joint):
                # As in a first call, when no weight has a `.grad` yet.
                freed = frozenset(joint.origin.parameters if whole or options.consumed else ())
                graphs[index] = Candidates(
                    variants_of(joint, options, joint.shapes.traced, freed=freed)
                )
        solve = CachedSolver(options, plan_cache()).solve
        return assign(step, graphs, limit, cap_of(step, graphs, limit), solve)


def rehearse(
    model: Callable[..., Any],
    *inputs: Any,
    kwargs: dict[str, Any] | None = None,
    cost: models.Cost = "roofline",
    backend: str = "aot_eager",
    device: str = "cpu",
) -> Rehearsal:
    """Trace a step. Meta tensors stand for ones on `device`, so that real kernels are chosen."""
    models.check(cost)
    check_choice("backend", backend, ("inductor", "aot_eager"))
    model = uncompiled(model)
    options = Options(Limit("peak"), cost=cost, chunk=False, backend=backend)
    driver = Driver(model, options, {}, [], {"dynamic": False}, goal="trace")
    with torch.enable_grad():
        outcome = driver.rehearse(Rung(Means.WHOLE), inputs, kwargs or {}, device)
    resident = Holdings(model, meta_as=device).count((inputs, kwargs), consumed=False).resident
    if not (rehearsal := Rehearsal(outcome, options, resident)).graphs:
        causes = (cause for visit in outcome.route for cause in visit.plan.warnings)
        cause = next(causes, "no result of a compiled graph needs a gradient")
        raise InputError(f"the step has no training graph: {cause}")
    return rehearsal


def lowest_as_compiled(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    options: Options,
    settings: dict[str, Any],
) -> StepPlan:
    """The step's lowest plans, with Inductor's code for them generated and counted."""
    driver = Driver(model, options, settings, [], {"dynamic": False}, goal="count")
    with torch.enable_grad():
        return driver.rehearse(Rung(Means.WHOLE), args, kwargs).as_run()
