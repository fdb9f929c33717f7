"""The private torch names that pricing needs."""

from collections.abc import Callable
from typing import Any

from torch import fx
from torch._guards import tracing
from torch._library.custom_ops import OPDEFS


def python_kernel(op: Any) -> Callable[..., Any] | None:
    """The function of a `torch.library.custom_op`, unless other kernels were registered for it."""
    definition = OPDEFS.get(getattr(op, "_name", ""))
    return definition._init_fn if definition and len(definition._backend_fns) == 1 else None


def traced_without_running(function: Any, args: Any, kwargs: Any) -> fx.GraphModule:
    """Dynamo reads the function's bytecode, so none of its side effects happen."""
    from torch._dynamo.functional_export import dynamo_graph_capture_for_export

    with tracing(None):
        module: fx.GraphModule = dynamo_graph_capture_for_export(function)(*args, **kwargs)
    return module
