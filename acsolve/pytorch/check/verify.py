"""`verify`: check a step against an unplanned run, and its measured peak against its cap."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from acsolve.core.budget import format_bytes
from acsolve.core.errors import InputError
from acsolve.planning.options import Options
from acsolve.pytorch import compat
from acsolve.pytorch.check import measure
from acsolve.pytorch.check.compat import stock_compile
from acsolve.pytorch.check.state import Snapshot
from acsolve.pytorch.compat import accumulation_hooks
from acsolve.pytorch.explain import report
from acsolve.pytorch.regions.backward import history
from acsolve.pytorch.step import step_of

EAGER, STOCK_INDUCTOR = "eager", "stock Inductor"

_TOLERANCE = 1e-3  # at least, since the model and its conditioning are the user's
_SETTLING_CALLS = 2  # a step with graph breaks gets its final plans after its first call


@dataclass(frozen=True)
class Verification:
    """Errors are relative, and of the worst tensor. It is true if there is no problem."""

    loss_error: float
    gradient_error: float
    buffer_error: float
    tolerance: float
    peak_bytes: int
    cap_bytes: int | None  # None unless the step has a `peak`
    reference: str = EAGER  # the run that the errors are measured against

    @property
    def problems(self) -> list[str]:
        errors = {
            "loss": self.loss_error,
            "gradients": self.gradient_error,
            "buffers": self.buffer_error,
        }
        found = [f"{name} off by {e:.1e}" for name, e in errors.items() if not e <= self.tolerance]
        if self.cap_bytes is not None and self.peak_bytes > self.cap_bytes:
            found.append(f"peak over the cap by {format_bytes(self.peak_bytes - self.cap_bytes)}")
        return found

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        cap = "" if self.cap_bytes is None else f" of {format_bytes(self.cap_bytes)}"
        return (
            f"{'; '.join(self.problems) or 'ok'} (against {self.reference}: "
            f"loss error {self.loss_error:.1e}, gradient error "
            f"{self.gradient_error:.1e}, buffer error {self.buffer_error:.1e}, "
            f"measured peak {format_bytes(self.peak_bytes)}{cap})"
        )


@dataclass(frozen=True)
class _Outcome:
    losses: list[Tensor]
    gradients: dict[int, Tensor | None]  # by the identity of the leaf
    state: list[Tensor]


def verify(
    step: Callable[..., Any], /, *inputs: Any, tolerance: float | None = None, **kwargs: Any
) -> Verification:
    """Run `step(*inputs, **kwargs)` and its backward, with and without the plan, and compare.

    The reference is eager PyTorch or, if a step on Inductor differs from that, `torch.compile`
    with no recomputation. It needs its usual memory. Weights, gradients, buffers, inputs and
    random generators are left as they were.
    """
    planned = step_of(step)
    args = (step.__self__, *inputs) if hasattr(step, "__self__") else inputs
    state = Snapshot((planned.model, args, kwargs))
    if tolerance is None:
        autocast = torch.is_autocast_enabled(state.device.type)
        tolerance = max(_TOLERANCE, measure.usual_tolerance(state.tensors, autocast))
    with ExitStack() as stack:
        stack.callback(state.restore)
        leaves = _leaves(planned(*args, **kwargs))
        gradients = stack.enter_context(_OwnGradients(leaves, planned.request.options))

        def run(function: Callable[..., Any]) -> _Outcome:
            state.restore()
            gradients.reset(collecting=True)
            losses = [loss.detach().cpu() for loss in _backward(function(*args, **kwargs))]
            return _Outcome(losses, gradients.collected(), state.values())

        for _ in range(_SETTLING_CALLS):
            found = run(planned)
        state.restore()
        gradients.reset(collecting=False)
        usage = measure.observe(lambda: _backward(planned(*args, **kwargs)), state.device)
        plan = report(step)
        capped = plan.limit.kind == "peak" and plan.limit_bytes is not None
        cap = (plan.limit_bytes or 0) - plan.resident.total if capped else None

        def against(name: str, reference: Callable[..., Any]) -> Verification:
            errors = _errors(found, run(reference))
            return Verification(*errors, tolerance, usage.peak_bytes, cap, name)

        # The stance also switches off any step that is compiled inside the model. Under
        # "force_eager", the backward of `torch.cond` would fail.
        with planned.set_aside(), torch.compiler.set_stance(force_backend="eager"):
            result = against(EAGER, planned.model)
        if planned.request.options.backend == "inductor" and not replace(result, cap_bytes=None):
            # Inductor rounds and draws random numbers in its own way.
            with planned.set_aside():
                return against(STOCK_INDUCTOR, stock_compile(planned.model))
        return result


class _OwnGradients:
    """Sets the user's `.grad` and hooks aside, and gives backward others of the same form."""

    def __init__(self, leaves: list[Tensor], options: Options) -> None:
        self.leaves = leaves
        self.theirs = [(x.grad, dict(accumulation_hooks(x))) for x in leaves]
        self.consumed = {id(x) for x in leaves if options.consumed and accumulation_hooks(x)}
        self.present = {id(x) for x in leaves if options.limit.whole or x.grad is not None}
        self.taken: dict[int, Tensor | None] | None = None

    def __enter__(self) -> "_OwnGradients":
        for leaf in self.leaves:
            accumulation_hooks(leaf).clear()
            if id(leaf) in self.consumed:
                leaf.register_post_accumulate_grad_hook(self._take)
        return self

    def __exit__(self, *_: object) -> None:
        for leaf, (gradient, hooks) in zip(self.leaves, self.theirs, strict=True):
            leaf.grad = gradient
            if hooks:
                accumulation_hooks(leaf).clear()
                accumulation_hooks(leaf).update(hooks)

    def reset(self, collecting: bool) -> None:
        self.taken = {} if collecting else None
        for leaf in self.leaves:
            leaf.grad = torch.zeros_like(leaf) if id(leaf) in self.present - self.consumed else None

    def collected(self) -> dict[int, Tensor | None]:
        for leaf in self.leaves:
            if leaf.grad is not None:
                self._take(leaf)
        return self.taken or {}

    def _take(self, leaf: Tensor) -> None:
        if self.taken is not None and leaf.grad is not None:
            self.taken[id(leaf)] = leaf.grad.cpu()
        leaf.grad = None


def _losses(result: Any) -> list[Tensor]:
    """The scalars in `result` that need a gradient, or else all such tensors."""
    outputs = [x for x in compat.tree_leaves(result) if isinstance(x, Tensor) and x.requires_grad]
    if not outputs:
        raise InputError("the step returns no tensor that needs a gradient")
    return [x for x in outputs if x.numel() == 1] or outputs


def _leaves(result: Any) -> list[Tensor]:
    nodes = history(loss.grad_fn for loss in _losses(result))
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _backward(result: Any) -> list[Tensor]:
    losses = _losses(result)
    # Equal weights would hide a fault behind a softmax or a normalisation.
    weights = [
        torch.linspace(1, 2, x.numel(), dtype=x.dtype, device=x.device).view(x.shape)
        for x in losses
    ]
    torch.autograd.backward(losses, weights)
    return losses


def _errors(found: _Outcome, wanted: _Outcome) -> tuple[float, float, float]:
    keys = found.gradients | wanted.gradients
    gradients = ([outcome.gradients.get(key) for key in keys] for outcome in (found, wanted))
    return (
        measure.gradient_error(found.losses, wanted.losses),
        measure.gradient_error(*gradients),
        measure.gradient_error(found.state, wanted.state),
    )
