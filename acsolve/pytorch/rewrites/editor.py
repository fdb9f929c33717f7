"""Edit a joint graph by writing ordinary torch code, which runs on its fake tensors."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from acsolve.pytorch.compat import TorchDispatchMode, mutates, storage_id, tree_leaves
from acsolve.pytorch.fx.nodes import formula, has_effect, is_fixed, is_tensor, op_name, value
from acsolve.pytorch.fx.roles import reachable, side
from acsolve.pytorch.fx.values import tensors_of
from acsolve.pytorch.rewrites import compat

# What a new node takes over from the node that it stands in for.
_INHERITED = (
    "stack_trace", "nn_module_stack", "source_fn_stack", "fwd_nn_module_stack", "seq_nr", "custom",
    "fwd_source_fn_stack", "partitioner_tag", "mutation_region_id",
)  # fmt: skip
ADDED = "acsolve_added"
_SIZE_READERS = (torch.ops.aten.sym_size.int, torch.ops.aten.sym_numel.default)
_ARITHMETIC: dict[type, Callable[..., Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    compat.FloorDiv: operator.floordiv,
    compat.CleanDiv: operator.floordiv,
    compat.Mod: operator.mod,
    compat.PythonMod: operator.mod,
    compat.Max: torch.sym_max,
    compat.Min: torch.sym_min,
}


class Unrecordable(Exception):
    """An edit that the graph cannot express, such as one that needs a size it does not have."""


class Editor:
    """A copy of a graph, and the means to change it."""

    def __init__(self, original: Graph) -> None:
        self.graph = _copy_of(original)
        self.prune(self.graph.nodes)
        inputs = self.graph.find_nodes(op="placeholder")
        self._last_size = inputs[-1]
        self._mode = next(value(node).fake_mode for node in inputs if is_tensor(node))  # type: ignore[attr-defined]
        self._sizes: dict[Any, Any] = {
            node.meta["val"].node.expr: node
            for node in inputs
            if isinstance(node.meta.get("val"), torch.SymInt)
        }
        self.decompositions: dict[Any, Callable[..., Any]] = {}  # applied to what is recorded
        for target in _SIZE_READERS:
            for reader in self.graph.find_nodes(op="call_function", target=target):
                self._compute_from_inputs(reader)

    def size(self, size: int | torch.SymInt) -> Node | int:
        """A size as an argument for a node."""
        return self._evaluate(size.node.expr) if isinstance(size, torch.SymInt) else size

    def record(self, like: Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function` with tensors for nodes, and add the ops that it runs to the graph.

        They take the meta of `like` and go before it, or after it if it is one of `args`.
        """
        recorder = _Recorder(self, like, like.next if any(like is arg for arg in args) else like)
        with self._mode, compat.enable_python_dispatcher(), torch.no_grad():
            given, named = map_arg((args, kwargs), recorder.tensor_for)
            with compat.no_autocast(), recorder:
                # A decomposition may change a list that it is given, which FX's own forbid.
                result = function(*(list(x) if isinstance(x, list) else x for x in given), **named)
        return map_aggregate(result, recorder.node_for)

    def repeat(self, node: Node, operands: Mapping[Node, Node]) -> Node:
        """Add to backward a copy of an op that reads other `operands`, and has its own value."""
        copy = self.graph.node_copy(node, lambda given: operands.get(given, given))
        copy.meta["partitioner_tag"] = "is_backward"
        self._evaluate_op(copy)
        return copy

    def decompose_additions(self, table: dict[Any, Callable[..., Any]]) -> None:
        """A compiler that had the joint graph decomposed needs the same of the ops added since."""
        self.decompositions = table
        for node in list(self.graph.nodes):
            if ADDED in node.meta and node.target in table and is_tensor(node):
                self.replace(node, self.record(node, node.target, *node.args, **node.kwargs))
                self.prune([node])

    def replace(self, old: Node, new: Node, users: Iterable[Node] | None = None) -> None:
        """Make `users` (by default, all) read `new`, and bring their views up to date."""
        for user in list(old.users if users is None else users):
            user.replace_input_with(old, new)
            if is_tensor(old):
                self._refresh_view(user, value(old), value(new))

    def prune(self, nodes: Iterable[Node]) -> None:
        """Erase those of `nodes` that nothing needs, and then what only they needed."""
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if not node.users and not node._erased and not has_effect(node):
                pending += node.all_input_nodes
                self.graph.erase_node(node)

    def sort(self) -> None:
        """Move each node that is read before it is computed, with what it needs, to its reader."""
        order = list(self.graph.nodes)
        position = {node: index for index, node in enumerate(order)}
        done: set[Node] = set()

        def pull(node: Node) -> None:
            if not done.issuperset(node.all_input_nodes):
                missing = reachable([node], lambda n: set(n.all_input_nodes) - done) - {node}
                for late in sorted(missing, key=position.__getitem__):
                    if late not in done:
                        node.prepend(late)
                        if side(late) == "is_backward" and side(node).endswith("forward"):
                            late.meta["partitioner_tag"] = "is_forward"
                        pull(late)
            done.add(node)

        fixed = [node for node in order if is_fixed(node)]
        for node in order:
            pull(node)
        if fixed != [node for node in self.graph.nodes if is_fixed(node)]:
            raise Unrecordable("it would reorder random ops or side effects")

    def _refresh_view(self, node: Node, old: Tensor, new: Tensor) -> None:
        if "as_strided" in op_name(node) and _addressing(old) != _addressing(new):
            raise Unrecordable(f"{node.name} depends on where a result lies in memory")
        if node.op == "output" or storage_id(old) not in map(storage_id, tensors_of(node)):
            return
        try:
            self._evaluate_op(node)
        except ValueError as error:  # as a fake `view` refuses strides
            raise Unrecordable(f"{node.name} depends on a result's order in memory") from error
        for user in node.users:
            self._refresh_view(user, old, new)

    def _evaluate_op(self, node: Node) -> None:
        args, kwargs = map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"])
        with self._mode, compat.enable_python_dispatcher(), torch.no_grad():
            _set_value(node, node.target(*args, **kwargs))  # type: ignore[operator]

    def _compute_from_inputs(self, reader: Node) -> None:
        """Reading a size off a tensor would look like a need for the whole tensor."""
        try:
            size = self.size(reader.meta["val"])
        except Unrecordable:  # such as the number of rows that a mask picks
            self._sizes.setdefault(reader.meta["val"].node.expr, reader)
        else:
            for user in list(reader.users):
                given = (user.args, user.kwargs)
                user.args, user.kwargs = map_arg(given, lambda n: size if n is reader else n)
            self.graph.erase_node(reader)

    def _evaluate(self, expression: Any) -> Node | int:
        if expression.is_Integer:
            return int(expression)
        if expression not in self._sizes or self._sizes[expression]._erased:
            terms, function = expression.args, _ARITHMETIC.get(type(expression))
            if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
                terms, function = [expression.base] * int(expression.exp), operator.mul
            if function is None:
                raise Unrecordable(f"the size {expression} does not follow from the inputs' sizes")
            self._sizes[expression] = reduce(
                lambda left, right: self._add_size(function, left, right),
                map(self._evaluate, terms),
            )
        found: Node = self._sizes[expression]
        return found

    def _add_size(self, function: Callable[..., Any], *terms: Node | int) -> Node:
        while self._last_size._erased:
            self._last_size = self._last_size.prev
        with self.graph.inserting_after(self._last_size):
            node = self._last_size = self.graph.call_function(function, terms)
        node.meta["val"] = function(*map_arg(terms, lambda term: term.meta["val"]))
        node.meta["partitioner_tag"] = "is_forward"
        return node


class _Recorder(TorchDispatchMode):
    def __init__(self, editor: Editor, like: Node, anchor: Node) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._editor, self._like, self._anchor = editor, like, anchor
        # By the value's id. Each entry holds its value, so that no other can get that id.
        self._nodes: dict[int, tuple[Node, object]] = {}

    def tensor_for(self, node: Node) -> Any:
        # Two nodes may share one fake tensor, so each gets an alias of its own.
        found = value(node).detach() if is_tensor(node) else node.meta["val"]
        self._nodes[id(found)] = node, found
        return found

    def node_for(self, item: Any) -> Any:
        if isinstance(item, torch.SymInt):
            return self._editor.size(item)
        if not isinstance(item, Tensor | torch.SymFloat | torch.SymBool):
            return item
        if id(item) not in self._nodes:
            raise Unrecordable("it needs a constant that the graph does not have")
        return self._nodes[id(item)][0]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in self._editor.decompositions:
            with self:
                result = self._editor.decompositions[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        if mutates(func):
            raise Unrecordable(f"{func} is not functional")
        try:
            result = func(*args, **kwargs)
        except compat.NEEDS_VALUES as error:
            raise Unrecordable(f"{func} would need a tensor's values") from error
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            node = self._add(func, result, *map_aggregate((args, kwargs), self.node_for))
            for index, item in enumerate(() if isinstance(result, Tensor) else result):
                self._add(operator.getitem, item, (node, index), {})
        return result

    def _add(self, target: Any, result: Any, args: Any, kwargs: Any) -> Node:
        with self._editor.graph.inserting_before(self._anchor):
            node = self._editor.graph.call_function(target, tuple(args), kwargs)
        node.meta = {key: self._like.meta[key] for key in _INHERITED if key in self._like.meta}
        node.meta[ADDED] = True
        _set_value(node, result)
        self._nodes[id(result)] = node, result
        return node


def _copy_of(graph: Graph) -> Graph:
    """A copy with the same names and meta."""
    copy = Graph()
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        copies[node] = copy.node_copy(node, copies.__getitem__)
    copy.set_codegen(graph._codegen)
    return copy


def _addressing(tensor: Tensor) -> list[Any]:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return [formula(tensor.storage_offset()), *(formula(s) for n, s in steps if formula(n) != 1)]


def _set_value(node: Node, result: Any) -> None:
    node.meta["val"] = result
    if isinstance(result, Tensor):
        node.meta["tensor_meta"] = compat.tensor_metadata(result, include_contiguity=False)
