"""What a custom op allocates, read from its Python code. It may keep state, so it is never run."""

import re
import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from acsolve.pytorch import compat
from acsolve.pytorch.costs.compat import python_kernel, traced_without_running
from acsolve.pytorch.costs.kernel import Kernel
from acsolve.pytorch.fx.values import Layout, allocated, tensors

# For ops of our own that read a tensor on the host: a function that allocates at least as much.
WORST_CASES: dict[Any, Callable[..., Any]] = {}


@lru_cache(maxsize=256)
def kernels_inside(kernel: Kernel) -> list[tuple[Kernel, int]]:
    """Each kernel that the op calls, with the bytes that it then holds beyond its own results.

    The list is empty if Dynamo cannot trace the op, as when it calls a C extension.
    """
    if (function := WORST_CASES.get(kernel.target) or python_kernel(kernel.target)) is None:
        return []
    with compat.plain_dispatch(), warnings.catch_warnings(action="ignore"):
        with (mode := compat.FakeTensorMode(allow_non_fake_inputs=True)):
            args, kwargs = kernel.arguments(Layout.empty)
        try:
            if kernel.target not in WORST_CASES:
                module = traced_without_running(function, args, kwargs)
                function = _WithLocals(module, function.__code__.co_varnames).run
            with mode, _Allocations() as seen:
                function(*args, *kwargs.values())
        except Exception:  # Dynamo has many ways to say that it cannot
            return []
    results = sum(layout.allocated_bytes for layout in kernel.outputs)
    return [(inner, held - results) for inner, held in seen.kernels]


class _WithLocals(fx.Interpreter):
    """Keeps a variable's value alive, as Python does. Dynamo names nodes after their variables."""

    def __init__(self, module: fx.GraphModule, variables: tuple[str, ...]) -> None:
        super().__init__(module)
        self.variables: dict[str, Any] = dict.fromkeys(variables)

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        if (name := re.sub(r"_\d+$", "", n.name)) in self.variables:
            self.variables[name] = result
        return result


class _Allocations(compat.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kernels: list[tuple[Kernel, int]] = []
        self._made: list[tuple[StorageWeakRef, int]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = set(map(compat.storage_id, tensors((args, kwargs))))
        for made in (x for x in tensors(result) if compat.storage_id(x) not in given):
            storage = made.untyped_storage()
            self._made.append((StorageWeakRef(storage), allocated(storage.nbytes(), made.device)))
        held = sum(size for storage, size in self._made if not storage.expired())
        if any(True for _ in tensors(result)) and not func.is_view:
            self.kernels.append((Kernel.of(func, args, kwargs or {}, result), held))
        return result
