"""What every rewrite of a joint graph is given, what it returns, and what happens if it fails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from torch.fx import Graph, GraphModule

from acsolve.planning.variants import Variant
from acsolve.pytorch import compat
from acsolve.pytorch.fx import roles
from acsolve.pytorch.fx.nodes import forward_results, with_arguments
from acsolve.pytorch.rewrites.compat import inductor_decompositions
from acsolve.pytorch.rewrites.editor import Editor
from acsolve.pytorch.rewrites.loops.loop import loops_in


class Setting(NamedTuple):
    """What a rewrite is told about the joint graph."""

    forward_outputs: int
    parameters: frozenset[str]  # by the name of the placeholder
    is_full_graph: bool  # whether the graph is all of the step
    fused: bool  # whether Inductor will compile it
    is_block: bool = False


class Split(NamedTuple):
    """A part of the graph that now runs as loops. Repeated layers count as one."""

    label: str
    most: int  # the most rounds that make sense
    bytes: int = 0  # of the largest value that no longer exists whole


class Rewritten(NamedTuple):
    """What a rewrite did. Its loops have one round each, until a plan is emitted."""

    graph: Graph | None = None  # None if it changed nothing
    splits: tuple[Split, ...] = ()
    declined: tuple[str, ...] = ()  # for the user: what is left as it was, and why


class Rule(Protocol):
    """A module with these two functions. Neither may change the graph that it is given."""

    def accepts(self, graph: Graph, setting: Setting) -> bool:
        """A quick test of whether there is anything to try."""

    def apply(self, graph: Graph, setting: Setting) -> Rewritten:
        """A copy that gives the same results and gradients, up to rounding."""


class Rewrite(NamedTuple):
    refusal: str  # how the note begins if it fails
    is_in: Callable[[Variant], bool]
    rule: Rule


def attempt(
    rewrite: Rewrite, module: GraphModule, setting: Setting
) -> tuple[GraphModule, Rewritten]:
    """The rewritten module, ready to be lowered; or else the very same module."""
    failures: list[str] = []
    with declining(rewrite.refusal, failures):
        if not rewrite.rule.accepts(module.graph, setting):
            return module, Rewritten()
        found = rewrite.rule.apply(module.graph, setting)
        return _finished(module, found.graph, setting) if found.graph else module, found
    return module, Rewritten(declined=tuple(failures))


@contextmanager
def declining(refusal: str, notes: list[str]) -> Iterator[None]:
    """Turn any error into a note. A rewrite only saves memory, so the step can run without it."""
    try:
        yield
    except Exception as error:
        cause = str(error).partition("\n")[0]
        notes.append(f"{refusal}: the rewrite failed with {type(error).__name__}: {cause}")


def _finished(original: GraphModule, rewritten: Graph, setting: Setting) -> GraphModule:
    editor = Editor(rewritten)
    graph, output = editor.graph, editor.graph.output_node()
    # Autograd would not let the caller change a result in place, if it has become a view.
    results = (forward_results(g, setting.forward_outputs) for g in (original.graph, graph))
    for old, new in dict(zip(*results, strict=True)).items():
        if roles.is_view(new) and not roles.is_view(old):
            output.replace_input_with(new, editor.record(new, lambda x: x.clone(), new))
    if setting.fused:
        editor.decompose_additions(inductor_decompositions())
    for loop in loops_in(graph):
        loop.args, loop.kwargs = with_arguments(loop, fused=setting.fused)
    graph.lint()
    module: GraphModule = compat.make_graph_module(original, graph)
    module.meta.update(original.meta)
    return module
