"""The private torch names that the rewrites need."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import no_grad
from torch._C import _AutoDispatchBelowADInplaceOrView as below_autograd
from torch._C import _DisableAutocast as no_autocast
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._guards import tracing
from torch._subclasses.fake_tensor import FakeTensorMode, UnsupportedOperatorException
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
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


def own_fake_mode() -> Any:
    return FakeTensorMode(shape_env=ShapeEnv())


def new_size(mode: Any, name: str, hint: int) -> Any:
    """A dynamic size in a mode from `own_fake_mode`."""
    shapes, source = mode.shape_env, ConstantSource(name)
    create = shapes.create_symbol if hint > 1 else shapes.create_unspecified_symbol
    return shapes.create_symintnode(create(hint, source, DimDynamic.DYNAMIC), hint=hint)


def translated(size: Any, mode: Any, symbols: dict[Any, Any]) -> Any:
    """Another mode's size in `mode`. `symbols` maps the other's symbols to these, and grows."""
    if isinstance(size, int):
        return size
    for symbol in sorted(size.node.expr.free_symbols - symbols.keys(), key=str):
        traced = int(size.node.shape_env.backed_var_to_val[symbol])
        symbols[symbol] = new_size(mode, symbol.name, traced).node.expr
    return mode.shape_env.create_symintnode(size.node.expr.xreplace(symbols), hint=size.node.hint)


@contextmanager
def own_compilation() -> Iterator[None]:
    """Make fake tensors, and compile on them, apart from whatever Dynamo is compiling."""
    with tracing(None), own_fake_mode(), no_grad(), no_autocast():
        yield


def inductor_failures() -> tuple[type[Exception], ...]:
    """What Inductor raises when it cannot generate or build code for a valid graph."""
    from torch._inductor import exc

    return exc.InductorError, exc.CppCompileError, exc.InvalidCxxCompiler


def inductor_decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._inductor.decomposition import select_decomp_table

    return dict(select_decomp_table())
