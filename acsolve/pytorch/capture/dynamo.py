"""The back end that Dynamo calls for each graph, and what Dynamo knows of that graph."""

import functools
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import count, takewhile
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from acsolve.core.errors import AcsolveError, InputError
from acsolve.pytorch import compat
from acsolve.pytorch.capture.logits import deferring_logits
from acsolve.pytorch.fx.nodes import ancestors

Code = Callable[..., Any]


@dataclass(frozen=True)
class Origin:
    """What Dynamo knows of a graph, and AOTAutograd does not pass on."""

    name: str = "graph"
    whole: bool = True  # whether the graph is all of the step
    parameters: Mapping[int, str] = field(default_factory=dict)  # by place among the inputs
    trains: bool = True  # whether it has a backward
    stops_at_mask: bool = False  # whether it begins the step, and breaks at `x[mask]`
    is_block: bool = False

    def as_block(self, name: str) -> "Origin":
        return replace(self, name=name, whole=False, is_block=True)


class Declined(Exception):
    """A graph that is better run eagerly."""


CompileGraph = Callable[[fx.GraphModule, Sequence[Any], Origin], Code]

_outermost: ContextVar[FrameType | None] = ContextVar("outermost", default=None)  # a step's frame
_copies = count()


@dataclass(eq=False)
class Backend:
    """Dynamo reuses compiled code only under an equal backend, and no two of these are equal."""

    compile_graph: CompileGraph
    entry: CodeType | None = None  # the step's outermost function, if it is known
    defers: Callable[[int], bool] = lambda size: False  # whether to defer logits of that many bytes

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Code:
        if any(isinstance(x, Tensor) and x.is_meta for x in inputs):
            raise InputError("a step on the meta device cannot run: plan it with acsolve.capture")
        restoring = deferring_logits(module, self.defers)
        code = self.compile_graph(module, inputs, self._origin(module, inputs))
        return restoring(lambda *arguments: code(*arguments))

    def __deepcopy__(self, memo: object) -> "Backend":
        """Lightning wraps `torch.compile` and copies its keywords, which would copy the step."""
        return self

    def _origin(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Origin:
        code, complete = compat.traced_frame(module)
        outermost = not resumes(code) and (self.entry is None or _is_outermost(code, self.entry))
        pairs = enumerate(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False))
        parameters = {i: compat.input_source(node) for i, (node, x) in pairs if _is_parameter(x)}
        wraps = code is compat.WRAPPER_CODE or code.co_filename == __file__
        name = "forward" if wraps else code.co_name.removeprefix("torch_dynamo_")
        at_mask = compat.breaks_at_mask(module) and outermost
        return Origin(name, complete and outermost, parameters, stops_at_mask=at_mask)


def compiled_with(
    compile_graph: CompileGraph,
    model: Code,
    defers: Callable[[int], bool] = lambda size: False,
    **keywords: Any,
) -> Code:
    """`torch.compile`, sharing no code and no limit on recompiles with any other use of it."""
    backend = Backend(compile_graph, _entry_of(model), defers)
    return torch.compile(model, backend=backend, **compat.separate_recompiles() | keywords)


def calling() -> Code:
    """A new function that calls a method. Dynamo remembers by its name which sizes vary."""
    code = _call.__code__.replace(co_name=f"call_{next(_copies)}")
    return FunctionType(code, _call.__globals__)


def _call(function: Code, self: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo names the module's layers from `self`."""
    return function(*args, **kwargs) if self is None else function(self, *args, **kwargs)


def traced_call(compiled: Code, traces_masks: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Call a compiled step. With `traces_masks`, `x[mask]` does not break its graph."""
    token = _outermost.set(sys._getframe())
    try:
        with compat.tracing_steps(), compat.tracing_masks() if traces_masks else nullcontext():
            return compiled(*args, **kwargs)
    except compat.TorchDynamoException as error:
        if isinstance(cause := getattr(error, "inner_exception", None), AcsolveError):
            raise cause.with_traceback(None) from None
        raise
    finally:
        _outermost.reset(token)


def inner_results(module: fx.GraphModule) -> list[int]:
    """The places of the differentiable results from which the graph computes another."""
    results: Any = module.graph.output_node().args[0]
    values: dict[fx.Node, Any] = {
        x: x.meta.get("example_value") for x in results if isinstance(x, fx.Node)
    }
    trained = [x for x, value in values.items() if getattr(value, "requires_grad", False)]
    behind = ancestors([given for x in trained for given in x.all_input_nodes])
    inner = {x for x in trained if x in behind and x.op != "placeholder"}
    return [place for place, x in enumerate(results) if x in inner and values[x].dim()]


def resumes(code: CodeType) -> bool:
    """Whether Dynamo made this code, to go on after a graph break."""
    return code.co_name.startswith("torch_dynamo_resume")


def _entry_of(model: Code) -> CodeType:
    """The code of the first frame that Dynamo sees. Hooks would be frames beside it."""
    function = model.forward if isinstance(model, nn.Module) else model
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code or compat.WRAPPER_CODE


def _is_outermost(code: CodeType, entry: CodeType) -> bool:
    """A decorator's code may be the entry and an inner frame's too, so look for a caller."""
    starts = {(start.co_filename, start.co_firstlineno) for start in (entry, compat.WRAPPER_CODE)}
    step = _outermost.get()
    frames = takewhile(lambda frame: frame is not step, (f for f, _ in traceback.walk_stack(None)))
    callers = (frame.f_code for frame in frames)
    nested = any((c.co_filename, c.co_firstlineno) in starts or resumes(c) for c in callers)
    return code in (entry, compat.WRAPPER_CODE) and not nested


def _is_parameter(value: object) -> bool:
    trained = isinstance(value, Tensor) and value.is_leaf and value.requires_grad
    return trained or isinstance(value, nn.Parameter)
