"""Attach to a model's modules once, in a way that copies, pickles and replicas understand."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from enum import Enum, auto
from typing import Any, Protocol

import torch
from torch import nn

from acsolve.pytorch.regions import finding
from acsolve.pytorch.runtime import compat

_KEY = "_acsolve_attachments"
_PICKLING = "__getstate__"


class Role(Enum):
    ROOT = auto()  # the module that was enabled
    PATH = auto()  # one between that and its blocks, which some trainers call directly
    BLOCK = auto()
    HEAD = auto()
    NORM = auto()  # one beside the blocks, which is a region too if it is large
    WEIGHTS = auto()  # any other layer whose weights are streamed
    MOVE = auto()  # of a module whose weights are streamed, what `.to(...)` calls
    TRIPWIRE = auto()  # in a model with no blocks, it notices a call that bypasses the root


_NAMES = {Role.ROOT: compat.CALL, Role.PATH: compat.CALL, Role.MOVE: compat.APPLY}


class Running(Protocol):
    """The call of a step that is under way on this thread."""

    def owns(self, attachment: "Attachment") -> bool:
        """Whether the module is a part of its model."""

    def intercept(
        self, attachment: "Attachment", args: Any, kwargs: dict[str, Any], resume: Any = None
    ) -> Any:
        """Run one of those. `resume` is to be called before its backward."""

    def unmetered(self) -> AbstractContextManager[None]:
        """Inside, what is allocated is not the step's."""


# Starts a step from a module that is called while none runs. It is told if Inductor is wanted.
Entry = Callable[["Attachment", Any, dict[str, Any], bool], Any]

running: ContextVar[Running | None] = ContextVar("running", default=None)


@contextmanager
def while_running(step: Running) -> Iterator[None]:
    token = running.set(step)
    try:
        yield
    finally:
        running.reset(token)


class Attachment:
    """Takes the place of one method of one module."""

    def __init__(
        self, module: nn.Module, name: str, role: Role, entry: Entry | None = None
    ) -> None:
        self.module, self.name, self.role, self.entry = module, name, role, entry
        self.previous = vars(module).get(name)  # an attribute that had taken that place already
        self.source = self  # of a replica's, the attachment that it was made from
        self.fetch: Callable[..., Any] | None = None  # see `Placement.fetched`
        self.has_no_slots = False  # whether its block uses `torch.func`, which allows none
        self.is_apart = False  # whether its block has proved unlike others of its kind

    @property
    def original(self) -> Any:
        return self.previous or getattr(type(self.module), self.name).__get__(self.module)

    __wrapped__ = original  # for `inspect.signature`

    @property
    def called(self) -> Any:
        """What a step that starts here runs. A block is then its only region."""
        return self if self.role is Role.BLOCK else self.original

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return self._call(args, kwargs, False)
        is_planned = torch.is_grad_enabled() or "labels" in kwargs
        is_idle = self.role is Role.TRIPWIRE or compat.is_exporting() or not is_planned
        if is_idle and self.fetch is None:
            if self.previous is not None:
                return self.previous(*args, **kwargs)
            return getattr(type(self.module), self.name)(self.module, *args, **kwargs)
        return self._call(args, kwargs, compat.compiling_for_inductor())

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _call(self, args: Any, kwargs: dict[str, Any], wants_inductor: bool) -> Any:
        step = running.get()
        if step is None or not step.owns(self):
            entry = self.entry
            return (
                entry(self, args, kwargs, wants_inductor)
                if entry
                else self._run(None, args, kwargs)
            )
        if wants_inductor and hasattr(step, "wants_inductor"):
            step.wants_inductor = True
        return self._run(step, args, kwargs)

    def _run(self, step: Running | None, args: Any, kwargs: dict[str, Any]) -> Any:
        """With its weights on the device."""
        fetched = self.fetch and self.fetch(self.module, step.unmetered if step else nullcontext)
        with fetched or nullcontext([None]) as lease:
            if step is None:
                result = self.original(*args, **kwargs)
            else:
                result = step.intercept(self, args, kwargs, lease[0])
            lease += result, (args, kwargs)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        """For when another library has moved it to an attribute of its own."""
        return _inert, (self.module, self.name, self.previous)


def _inert(module: nn.Module, name: str, previous: Any) -> Any:
    return previous or functools.partial(getattr(type(module), name), module)


def attach(module: nn.Module, role: Role, entry: Entry | None = None) -> Attachment:
    """A block's `forward` is taken, so that its own hooks, such as FSDP's, run once, around it."""
    name = _NAMES.get(role, "forward")
    attributes = vars(module)
    getattr(module, name)  # a scripted module's `forward` becomes an attribute when it is read
    own: dict[str, Attachment] = attributes.setdefault(_KEY, {})
    # accelerate's `forward` moves the inputs to the module's device, and then calls the old one.
    is_hooked = name == "forward" and compat.HOOKED_FORWARD in attributes
    key = compat.HOOKED_FORWARD if is_hooked else name
    if name not in own or attributes.get(key) is not own[name]:
        own[name] = Attachment(module, name, role)
        own[name].previous, attributes[key] = attributes.get(key), own[name]
    found = own[name]
    found.role, found.entry = role, entry or found.entry
    attributes[_PICKLING] = functools.partial(_state_of, module)
    attributes[compat.REPLICATE] = functools.partial(_replica_of, module)
    return found


def is_attached(attachment: Attachment) -> bool:
    attributes = vars(attachment.module)
    return any(
        attributes.get(key) is attachment for key in (attachment.name, compat.HOOKED_FORWARD)
    )


def attachments_of(module: nn.Module) -> list[Attachment]:
    return list(vars(module).get(_KEY, {}).values())


def enabled_step(module: nn.Module) -> Any:
    """What starts the steps of an enabled module. None for any other."""
    roots = (x.entry for x in attachments_of(module) if x.role is Role.ROOT)
    return getattr(next(roots, None), "__self__", None)


def detach(module: nn.Module) -> None:
    """An attachment that other code has wrapped since cannot be taken out, and does nothing."""
    for attachment in attachments_of(module):
        attachment.entry = attachment.fetch = None
    _strip(vars(module))


def attach_inside(
    model: nn.Module, blocks: finding.Blocks, entry: Entry | None
) -> list[Attachment]:
    """To the model's blocks and head and, if it is enabled, to the modules that lead to them."""
    found = finding.blocks_of(model, blocks)
    attachments = [attach(block, Role.BLOCK, entry) for block in found]
    if (head := finding.head_of(model, found)) is not None:
        attachments.append(attach(head, Role.HEAD))
    attachments += (attach(norm, Role.NORM) for norm in finding.norms_beside(model, found))
    if entry is not None:
        attachments += (
            attach(module, Role.PATH, entry) for module in finding.leading_to(model, found)
        )
    return attachments


def _strip(attributes: dict[str, Any]) -> dict[str, Any]:
    own = attributes.pop(_KEY, {})
    for key, value in list(attributes.items()):
        if any(value is attachment for attachment in own.values()):
            del attributes[key]
            attributes.update({} if value.previous is None else {key: value.previous})
    for key in (_PICKLING, compat.REPLICATE) if own else ():
        del attributes[key]
    return attributes


def _state_of(module: nn.Module) -> Any:
    """A copy or a pickle has no attachments. An enabled model's says how to make them again."""
    state = _strip(dict(type(module).__getstate__(module)))
    if (step := enabled_step(module)) is not None:
        state[compat.CALL] = step
    return state


def _replica_of(module: nn.Module) -> nn.Module:
    """`DataParallel` copies a module's attributes, which would still lead to the original."""
    replica: nn.Module = getattr(type(module), compat.REPLICATE)(module)
    _strip(vars(replica))
    for attachment in attachments_of(module):
        attach(replica, attachment.role, attachment.entry).source = attachment.source
    return replica
