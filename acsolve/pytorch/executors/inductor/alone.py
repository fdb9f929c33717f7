"""Compile a loop's body, which has no backward, and keep its source."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from acsolve.pytorch import compat as torch_compat
from acsolve.pytorch.executors.inductor import compat, steering
from acsolve.pytorch.executors.inductor.loading import Half
from acsolve.pytorch.executors.inductor.tuning import tune_when_there_is_room


def compile_alone(module: fx.GraphModule, inputs: Sequence[Any]) -> tuple[Callable[..., Any], Half]:
    """The function, and its generated code. `inputs` may be fake."""
    halves = []

    def generate(graph: fx.GraphModule, examples: Any, **keywords: Any) -> Any:
        placeholders = graph.graph.find_nodes(op="placeholder")
        code = compat.compile_fx_inner(graph, examples, **keywords)
        halves.append(Half.of(placeholders, code))
        tune_when_there_is_room(compat.names_in(code))
        return code

    with torch_compat.always_partitioning(compile_backward_now=False):
        function = compat.compile_fx(module, inputs, generate, steering.COUNTABLE)
    return function, halves[0]


def compile_in_order(
    module: fx.GraphModule, inputs: list[Any], limit: int | None
) -> tuple[Callable[..., Any], Half]:
    """The same for a planned body, on fake `inputs`, with only the fusions that fit `limit` bytes.

    It is already decomposed. Tracing it again would put off its additions to its inputs to the end.
    """
    placeholders = module.graph.find_nodes(op="placeholder")
    for place, node in enumerate(placeholders):
        node.target = f"arg{place}"  # by this name Inductor knows that it cannot free an input
    module.recompile()
    FakeTensorProp(module, compat.detect_fake_mode(inputs)).propagate_dont_convert_inputs(*inputs)
    settings = steering.settings({}, on_cuda=False)
    with compat.configured(settings), steering.fusing_within(limit):
        code: Any = compat.compile_fx_inner(module, inputs)
    tune_when_there_is_room(compat.names_in(code))
    return lambda *given: code(list(given)), Half.of(placeholders, code)
