"""The private torch names that the rewrites need."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import no_grad
from torch._C import _AutoDispatchBelowADInplaceOrView as below_autograd
from torch._C import _DisableAutocast as no_autocast
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import tracing
from torch._subclasses.fake_tensor import FakeTensorMode, UnsupportedOperatorException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.fx.passes.shape_prop import _extract_tensor_metadata as tensor_metadata
from torch.utils._sympy.functions import CleanDiv, FloorDiv, Max, Min, Mod, PythonMod

from acsolve.pytorch.compat import NEEDS_DATA

__all__ = [
    "CleanDiv",
    "FloorDiv",
    "Max",
    "Min",
    "Mod",
    "PythonMod",
    "below_autograd",
    "decomposition_table",
    "enable_python_dispatcher",
    "no_autocast",
    "tensor_metadata",
]

NEEDS_VALUES = (GuardOnDataDependentSymNode, UnsupportedOperatorException, *NEEDS_DATA)


@contextmanager
def own_compilation() -> Iterator[None]:
    """Make fake tensors, and compile on them, apart from whatever Dynamo is compiling."""
    with tracing(None), FakeTensorMode(shape_env=ShapeEnv()), no_grad(), no_autocast():
        yield


def inductor_failures() -> tuple[type[Exception], ...]:
    """What Inductor raises when it cannot generate or build code for a valid graph."""
    from torch._inductor import exc

    return exc.InductorError, exc.CppCompileError, exc.InvalidCxxCompiler


def inductor_decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._inductor.decomposition import select_decomp_table

    return dict(select_decomp_table())
