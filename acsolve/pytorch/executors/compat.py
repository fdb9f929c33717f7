"""The private names that compiling a stored graph again needs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch._guards import TracingContext, tracing


class Tracing:
    """Dynamo's state for the graph that it is compiling, kept to compile that graph again."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self._context, self._assumed = TracingContext.get(), list[Any]()
        self._mode: Any = self._context.fake_mode
        self.inputs = [self._fake(x) if isinstance(x, Tensor) else x for x in inputs]

    @contextmanager
    def resumed(self) -> Iterator[list[Any]]:
        """Gives a list, which afterwards holds what was assumed of the sizes in the meantime.

        Dynamo has made its guards by now, so the caller must check those assumptions.
        """
        shapes, assumed = self._mode.shape_env, list[Any]()
        known, frozen, shapes.frozen = len(shapes.guards), shapes.frozen, False
        self._context.fake_mode = self._mode
        try:
            with tracing(self._context):
                yield assumed
        finally:
            # An assumption that is remembered would not be noted again for the next plan.
            self._assumed += shapes.guards[known:]
            assumed += (guard.expr for guard in self._assumed)
            shapes.frozen = frozen

    def _fake(self, tensor: Tensor) -> Tensor:
        known = self._context.tensor_to_context.get(tensor)
        source = known and known.tensor_source
        return self._mode.from_tensor(tensor, symbolic_context=known, source=source, trace=False)  # type: ignore[no-any-return]


def overwritten_inputs() -> tuple[int, ...]:
    """The places of the inputs that the graph which AOTAutograd is compiling changes in place."""
    facts = getattr(TracingContext.try_get(), "fw_metadata", None)
    return tuple(i for i, x in enumerate(facts.input_info) if x.mutates_data) if facts else ()
