"""What autograd's engine knows of the backward that is running. All of it is private."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C


def running_node() -> Any:
    return _C._current_autograd_node()


def will_accumulate(node: Any) -> bool | None:
    """Whether the engine adds to a leaf's `.grad`; None if `autograd.grad` is to return it."""
    try:
        return bool(_C._will_engine_execute_node(node))
    except RuntimeError as error:
        if "autograd.grad" not in str(error):
            raise
        return None


def records_backward() -> bool:
    """Under `create_graph`, AOTAutograd runs backward inside an autograd function's forward."""
    return not _C._is_fwd_grad_enabled()


def backward_roots() -> Iterator[list[Any]]:
    """The nodes from which each backward that is under way, on any thread, began.

    The engine does not say, but the Python call that waits for it has them as an argument.
    """
    waiting = torch.autograd.graph._engine_run_backward.__code__
    for top in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(top):
            if frame.f_code is waiting:
                roots = frame.f_locals[waiting.co_varnames[0]]
                yield [x.grad_fn if isinstance(x, Tensor) else x.node for x in roots]


def present_dispatch() -> Callable[[], AbstractContextManager[Any]]:
    """A way back to this state of the dispatcher, from inside an op, where autograd is off."""
    included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    return partial(_C._ForceDispatchKeyGuard, included, excluded)
