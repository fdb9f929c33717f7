"""`enable` and `disable`: a plan for a module's training calls, with the module left in place."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from acsolve.core.errors import InputError, PlanWarning
from acsolve.integrations import timm, transformers, trl
from acsolve.integrations.overrides import Finder, Override, applied
from acsolve.pytorch import compat, progress
from acsolve.pytorch.runtime import attach
from acsolve.pytorch.runtime.attach import Attachment, Role
from acsolve.pytorch.runtime.compat import CALL
from acsolve.pytorch.step import PICKLE_FORMAT, Request, Step, compile, request_from

Model = TypeVar("Model", bound=nn.Module)

LIBRARIES: tuple[Finder, ...] = (transformers.overrides, timm.overrides)
UNDER_A_NAMED_LIMIT: tuple[Finder, ...] = (trl.overrides,)  # they cost time, and change rounding

_LIMITS = ("memory", "peak", "budget")
_BYPASSED = (
    "part of an enabled model is training with no plan and no limit, because its forward or one of "
    "its submodules was called directly: call the model itself, or enable the module that is called"
)


def enable(model: Model, device: str | torch.device | None = None, **keywords: Any) -> Model:
    """Train `model` within the memory that there is, in place of its own checkpointing.

        acsolve.enable(model)
        model(input_ids=tokens, labels=tokens).loss.backward()

    Args:
        model: Any module. Its class, weights and `forward` stay as they are, and it is returned.
        device: Where the model is to compute. The weights that do not fit there stay on the host,
            with their gradients and their optimizer's state, and inputs are moved to it.
        **keywords: Those of `acsolve.compile`. With no limit among them, `memory="auto"` holds.
            `backend` and `blocks` are "auto" by default.

    Calls with gradients are planned, and so are calls with `labels`. Others, such as those of
    `generate`, run as before. A call raises `BudgetError` if even the lowest plans do not fit.
    """
    if isinstance(model, compat.OptimizedModule):
        raise InputError("enable takes the model that is not compiled: compile it afterwards")
    if not isinstance(model, nn.Module):
        raise InputError(f"expected a module, not a {type(model).__name__}: use acsolve.compile")
    if all(keywords.get(limit) is None for limit in _LIMITS):
        keywords["memory"] = "auto"
    backend = keywords.setdefault("backend", "auto")
    # One graph's transfers are planned op by op, so it can offload more than its blocks could.
    is_whole = keywords.get("offload") and backend in ("inductor", "aot_eager") and device is None
    keywords.setdefault("blocks", False if is_whole else "auto")
    step = EnabledStep(model, compile(**keywords), device)
    step.driver  # noqa: B018  # it checks the keywords against the model
    step.install()
    return model


def disable(model: Model) -> Model:
    """Undo `enable` on `model` and on every module inside it, and return it."""
    if not isinstance(model, nn.Module):
        raise InputError(f"expected a module, not a {type(model).__name__}")
    for module in model.modules():
        _migrate(module)
        if (step := attach.enabled_step(module)) is not None:
            step.driver.limits.close()
            if placement := step.driver.regions.placement:
                placement.close()
        attach.detach(module)
    return model


class EnabledStep(Step):
    """What calling an enabled module does. A copy or a pickle installs itself at its first call."""

    model: nn.Module

    def __init__(self, model: nn.Module, request: Request, device: Any = None) -> None:
        super().__init__(model, request)
        self.device, self._is_set_aside = None if device is None else _checked(device), False
        if device is not None and (request.options.limit.kind != "peak" or not request.blocks):
            raise InputError("device= streams weights block by block, under memory= or peak=")

    def install(self) -> None:
        disable(self.model)
        self._overrides: tuple[object, list[Override]] = (None, [])
        self.driver.regions.entry = self.enter
        attach.attach(self.model, Role.ROOT, self.enter)
        self.driver.regions.find()
        if self.device is not None:
            self.driver.regions.place(self.device, self.driver.limits.room_on(self.device))
        elif not self.driver.regions.has_blocks and (watched := _first_layer(self.model)):
            attach.attach(watched, Role.TRIPWIRE, _warn_if_unplanned)
        self.driver.limits.holdings.release()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if attach.enabled_step(self.model) is not self:
            self.install()
        return getattr(self.model, CALL)(*args, **kwargs)

    def enter(
        self, through: Attachment, args: Any, kwargs: dict[str, Any], wants_inductor: bool
    ) -> Any:
        """A call of the model, or of a module on the way to its blocks, while no step runs."""
        if (placement := self.driver.regions.placement) is None:
            return self._enter(through, args, kwargs, wants_inductor)
        args, kwargs = compat.tree_map_only(
            Tensor, lambda x: x.to(placement.device), (args, kwargs)
        )
        try:
            return self._enter(through, args, kwargs, wants_inductor)
        finally:
            placement.stream.end_call()

    def _enter(
        self, through: Attachment, args: Any, kwargs: dict[str, Any], wants_inductor: bool
    ) -> Any:
        is_root, driver = through.role is Role.ROOT, self.driver
        trains = torch.is_grad_enabled() or (is_root and kwargs.get("labels") is not None)
        # In backward, it is the model's own `checkpoint` that calls a block.
        if (
            not trains
            or self._is_set_aside
            or compat.forced_eager()
            or (compat.in_backward() and not is_root)
        ):
            return driver.as_it_is(through.called, args, kwargs)
        driver.wants_inductor |= wants_inductor
        with progress.timing(), applied(self._found_overrides()):
            return driver(args, kwargs, through)

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        self._is_set_aside = True
        try:
            yield
        finally:
            self._is_set_aside = False

    def _found_overrides(self) -> list[Override]:
        """They are looked for again whenever the driver has looked at the model again."""
        modules, regions = self.driver.limits.holdings.modules, self.driver.regions
        if self._overrides[0] is not modules:
            finders = LIBRARIES + UNDER_A_NAMED_LIMIT * (not self.driver.limits.room.is_auto)
            self._overrides = modules, [x for find in finders for x in find(modules)]
        is_whole = not regions.has_blocks and self.request.options.backend != "eager"
        return [*self._overrides[1], *(transformers.input_hooks(modules) if is_whole else ())]

    def __reduce__(self) -> tuple[Any, ...]:
        return restored, (
            self.model,
            PICKLE_FORMAT,
            self.request.given | {"device": self.device and str(self.device)},
        )


def restored(model: nn.Module, version: int, keywords: dict[str, Any]) -> EnabledStep:
    """What a pickle of an enabled model calls. The model has no attributes yet."""
    device = keywords.pop("device", None)
    return EnabledStep(model, request_from(version, keywords), device)


def _checked(device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device).device  # with its index
    except (RuntimeError, TypeError, AssertionError) as error:
        raise InputError(f"device={device!r} cannot be used: {error}") from None


def _first_layer(model: nn.Module) -> nn.Module | None:
    """A submodule that any training step is likely to call."""
    inner = (module for module in model.modules() if module is not model)
    weighted = (m for m in inner if any(True for _ in m.parameters(recurse=False)))
    return next((module for module in weighted if not attach.attachments_of(module)), None)


def _warn_if_unplanned(through: Attachment, args: Any, kwargs: dict[str, Any], _: bool) -> Any:
    unplanned = attach.running.get() is None and not compat.in_backward()
    if unplanned and through.module.training and torch.is_grad_enabled():
        warnings.warn(f"acsolve: {_BYPASSED}", PlanWarning, stacklevel=2)
    return through.original(*args, **kwargs)


def _migrate(module: nn.Module) -> None:
    """Remove what a pickle has left on a module: the step itself, and in format 1 a hook too."""
    attributes = vars(module)
    for name in (CALL, "_acsolve_step"):
        if isinstance(attributes.get(name), EnabledStep):
            del attributes[name]
    hooks = attributes["_forward_pre_hooks"]
    for key in [key for key, hook in hooks.items() if hook is _warn_of_bypass]:
        del hooks[key]


def _warn_of_bypass(*_: object) -> None:
    """The hook that pickles of format 1 name."""
