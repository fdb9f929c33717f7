"""`compile`: a model or function whose training step runs under a plan."""

import functools
import os
import types
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from acsolve.core.budget import Amount, Limit
from acsolve.core.errors import InputError, PlanWarning
from acsolve.planning.options import Chunk, Offload, Options
from acsolve.pytorch import compat, progress
from acsolve.pytorch.capture import dynamic
from acsolve.pytorch.costs import models
from acsolve.pytorch.costs.models import Cost
from acsolve.pytorch.regions import finding
from acsolve.pytorch.runtime import notes
from acsolve.pytorch.runtime.attach import enabled_step
from acsolve.pytorch.runtime.compat import CALL
from acsolve.pytorch.runtime.driver import Driver
from acsolve.pytorch.runtime.optimizer import optimizers_in
from acsolve.solvers.protocol import Solver

PICKLE_FORMAT = 2


def compile(
    model: Callable[..., Any] | None = None,
    *,
    budget: Amount | None = None,
    peak: Amount | None = None,
    solver: str | Solver = "auto",
    cost: Cost = "roofline",
    chunk: Chunk = "auto",
    effort: float = 1.0,
    time_limit: float | None = None,
    largest: Any = None,
    backend: str = "inductor",
    memory: Amount | None = None,
    optimizer: Any = None,
    gradients: str = "kept",
    offload: Amount | None = None,
    offload_to: str | os.PathLike[str] | None = None,
    offload_bandwidth: Amount | None = None,
    blocks: Any = None,
    **keywords: Any,
) -> Any:
    """Like `torch.compile`, with the fastest plan for a training step that fits a limit.

        step = acsolve.compile(model, peak="12GiB")
        step(batch).backward()

    Args:
        model: A module or a function. Without one, the result is a decorator.
        budget: A limit on the bytes that forward saves for backward, or a fraction of the usual.
        peak: A limit on the most bytes alive at once during the step, a fraction, or "min".
        memory: A limit on all that training holds on the device, or "auto" for what it can give.
        optimizer: With `memory`, the optimizer (or several) whose state and step it also covers.
        gradients: "consumed" if each weight's post-accumulate hook updates it and frees `.grad`.
        offload: The bytes of activations that may be moved to pinned host memory.
        offload_to: A folder for them, in place of host memory.
        offload_bandwidth: Bytes a second to and from there. By default it is measured, once.
        solver: A solver's name, or a solver object.
        cost: The cost model that prices each op.
        chunk: "auto" splits the loss where that is cheaper. A count forces it, False forbids it.
        effort: Scales the solver's work, which repeats exactly.
        time_limit: Seconds for each search, in place of `effort`.
        largest: The largest shape of each tensor input, so that one plan serves all up to it.
        backend: "inductor", "aot_eager", "eager", which traces nothing, or "auto", which traces
            only if nothing else fits.
        blocks: "auto", or classes of modules, to plan the step block by block. That is the default
            with "eager" and "auto".
        **keywords: Passed on to `torch.compile`.

    The first call raises `BudgetError` if no plan fits.
    """
    given = {name: value for name, value in locals().items() if name not in ("model", "keywords")}
    given |= keywords
    models.check(cost)
    blocks = ("auto" if backend in ("auto", "eager") else False) if blocks is None else blocks
    limit, optimizers = Limit.parse(budget, peak, memory), optimizers_in(optimizer)
    far = Offload.parse(offload, offload_to, offload_bandwidth)
    options = Options(
        limit, solver, cost, chunk, effort, time_limit, backend, gradients, optimizers, offload=far
    )
    mode, patches = keywords.pop("mode", None), keywords.pop("options", None)
    if backend != "inductor" and (patches or mode not in (None, "default")):
        raise InputError(f"mode and options are Inductor's, and the backend is {backend!r}")
    request = Request(
        options,
        dynamic.shapes_of(largest),
        compat.inductor_settings(mode, patches),
        keywords,
        finding.checked(blocks),
        given,
    )
    return request if model is None else request(model)


@dataclass(frozen=True)
class Request:
    """The arguments of `compile`, checked."""

    options: Options
    largest: list[tuple[int, ...]] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    keywords: dict[str, Any] = field(default_factory=dict)
    blocks: finding.Blocks = False
    given: dict[str, Any] = field(default_factory=dict)  # as the user wrote them

    def __reduce__(self) -> tuple[Any, ...]:
        return request_from, (PICKLE_FORMAT, self.given)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(request_from(1, state)))

    def __call__(self, model: Callable[..., Any]) -> Any:
        model = uncompiled(model)
        step = StepModule(model, self) if isinstance(model, nn.Module) else Step(model, self)
        step_of(step).driver  # noqa: B018  # it checks the request against the model
        return step


def request_from(version: int, stored: dict[str, Any]) -> Request:
    """A pickled request. It holds the keywords of `compile`, where format 1 held them parsed."""
    if version > PICKLE_FORMAT:
        raise InputError(f"this model was pickled by a later acsolve, in format {version}")
    if version == 1:
        options, limit = vars(stored["options"]), stored["options"].limit
        name = "memory" if limit.whole else limit.kind
        amount = (
            f"{limit.size}B" if limit.size is not None else limit.fraction and float(limit.fraction)
        )
        far, plain = (
            options.get("offload"),
            ("solver", "cost", "chunk", "effort", "time_limit", "backend", "gradients"),
        )
        stored = {
            name: ("auto" if limit.whole else "min") if amount is None else amount,
            **{key: options[key] for key in plain if key in options},
            "optimizer": options.get("optimizers") or None,
            **({"offload": f"{far.capacity}B", "offload_to": far.folder} if far else {}),
            "offload_bandwidth": far and far.bandwidth and f"{far.bandwidth}B",
            "largest": stored["largest"] or None,
            "options": stored["settings"] or None,
            "blocks": stored.get("blocks", False),
            **{key: value for key, value in stored["keywords"].items() if key != "defer_logits"},
        }
    return compile(**stored)  # type: ignore[no-any-return]


class Step:
    """A function that runs under a plan. Its `driver` holds all that it learns."""

    def __init__(self, model: Callable[..., Any], request: Request) -> None:
        functools.update_wrapper(self, getattr(model, "forward", model), updated=())
        self.model, self.request, self.calls = model, request, 0

    @functools.cached_property
    def driver(self) -> Driver:
        """Not made at once, since a model that is being unpickled has no attributes yet."""
        request = self.request
        asked = (request.options, request.settings, request.largest, request.keywords)
        return Driver(self.model, *asked, request.blocks)

    # An outer torch.compile would otherwise take the model over.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1
        if compat.forced_eager():
            return self.model(*args, **kwargs)
        with progress.timing():
            return self.driver(args, kwargs)

    def set_aside(self) -> AbstractContextManager[None]:
        """Inside, calling `model` runs it with no plan."""
        return nullcontext()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Step, (self.model, self.request)


class StepModule(compat.OptimizedModule):
    """Shares `torch.compile`'s wrapper, so that other libraries know how to unwrap and save it."""

    def __init__(self, model: nn.Module, request: Any) -> None:
        super().__init__(model, request)

    def _initialize(self) -> None:
        request: Any = self.dynamo_ctx
        self.forward = Step(self._orig_mod, request)
        # Some trainers wrap `forward`.
        object.__setattr__(self, "_acsolve_step", self.forward)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        step = vars(self)["_acsolve_step"]
        calls, result = step.calls, super().__call__(*args, **kwargs)
        if step.calls == calls:
            warnings.warn(f"acsolve: {notes.FORWARD_REPLACED}", PlanWarning, stacklevel=2)
        return result


def step_of(compiled: object) -> Step:
    """The step in what `compile` returned, which may since have been wrapped, as by DDP."""
    holders = list(compiled.modules()) if isinstance(compiled, nn.Module) else []
    held = (vars(holder).get(name) for holder in holders for name in ("_acsolve_step", CALL))
    steps = (x for x in (*held, *map(enabled_step, holders)) if isinstance(x, Step))
    step = next(steps, getattr(compiled, "__func__", compiled))
    if not isinstance(step, Step):
        kind = type(compiled).__name__
        raise InputError(
            f"expected the result of acsolve.compile or an enabled model, not a {kind}"
        )
    return step


def uncompiled(model: object) -> Callable[..., Any]:
    while isinstance(model, Step | compat.OptimizedModule):
        model = model.model if isinstance(model, Step) else model._orig_mod
    if not callable(model):
        raise InputError(f"expected a module or a function, not a {type(model).__name__}")
    return model
