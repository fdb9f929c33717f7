"""Turn a schedule into PyTorch's forward and backward graphs. An op may run many times."""

import operator
from collections import ChainMap, Counter
from collections.abc import Callable, MutableMapping, Sequence
from functools import cached_property
from itertools import starmap
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from acsolve.core.link import Transfers
from acsolve.core.schedule import Schedule
from acsolve.core.simulate import idle_buffers, transfer_events
from acsolve.pytorch import compat
from acsolve.pytorch.executors import loops  # noqa: F401  # the kernel of the loops that are emitted
from acsolve.pytorch.executors.gradients import ops
from acsolve.pytorch.extraction.describe import is_fused
from acsolve.pytorch.extraction.extract import Extraction
from acsolve.pytorch.extraction.sinks import Sink
from acsolve.pytorch.fx import batch_norm, roles
from acsolve.pytorch.fx.values import SYMBOLIC, tensors_of
from acsolve.pytorch.offload import ops as offload
from acsolve.pytorch.offload.link import nodes_by_buffer
from acsolve.pytorch.rewrites import in_place
from acsolve.pytorch.rewrites.loops.loop import set_count
from acsolve.pytorch.rewrites.loops.planned import set_body

Values = MutableMapping[fx.Node, fx.Node]  # from a node of the joint graph to a copy of it
Events = dict[tuple[int, bool], list[tuple[str, int]]]  # see `transfer_events`
aten = torch.ops.aten
_UNCHECKED = "saved_tensor_with_no_vc_check"


def emit(
    extraction: Extraction,
    schedule: Schedule,
    sinks: Sequence[Sink] = (),
    fused: bool = False,
    transfers: Transfers = (),
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Forward and backward, which hands gradients to `sinks`. A compiler follows, if `fused`."""
    joint, count = extraction.joint, extraction.forward_outputs
    turn = schedule.index(extraction.graph.boundary)
    before, after = (
        [node for op in part if (node := extraction.nodes[op]) is not None]
        for part in (schedule[:turn], schedule[turn:])
    )
    repeated = {node for node, runs in Counter(before + after).items() if runs > 1}
    inputs = joint.graph.find_nodes(op="placeholder")
    outputs = roles.outputs(joint)
    descriptions = roles.descriptions(joint)

    forward = _Half(extraction, repeated, None)
    events = transfer_events(
        transfers, idle_buffers(extraction.graph, schedule) if transfers else {}
    )
    steps = list(enumerate(schedule))
    forward.begin([node for node in inputs if not roles.is_backward_input(node)])
    forward.run(steps[:turn], (), fused, events)
    results = forward.returned(outputs[:count])
    backward = _Half(extraction, repeated, forward)
    backward.begin([node for node in inputs if roles.is_backward_input(node)])
    receipts = backward.run(steps[turn:], sinks, fused, events)
    gradients = [None if slot in receipts else x for slot, x in enumerate(outputs[count:])]
    returned = (receipts.get(slot, x) for slot, x in enumerate(backward.returned(gradients)))
    backward.finish(list(returned), descriptions[count:])

    saved = backward.arrange_inputs(results)
    checked = (not node.meta.get(_UNCHECKED) for node in saved)
    described = [compat.saved_description(*pair) for pair in enumerate(checked)]
    forward.finish(results + saved, descriptions[:count] + described)
    _drop_needless_copies(forward.graph, saved)
    forward.overwrite()
    backward.overwrite()
    for node in backward.graph.nodes:
        if node.op in ("call_function", "get_attr"):
            node.meta["autograd_backward"] = True
    return (
        compat.make_graph_module(joint, forward.graph),
        compat.make_graph_module(joint, backward.graph),
    )


def _emit_body(extraction: Extraction, schedule: Schedule) -> fx.Graph:
    """A loop's planned body. It draws no random numbers, and runs straight through."""
    body = _Half(extraction, set(), None)
    body.begin(extraction.joint.graph.find_nodes(op="placeholder"))
    body.run(list(enumerate(schedule)), (), False, {})
    body.finish([], [])
    body.overwrite()
    return body.graph


class _Half:
    """Forward, or backward, which takes from `forward` whatever it has not made itself."""

    def __init__(
        self, extraction: Extraction, repeated: set[fx.Node], forward: "_Half | None"
    ) -> None:
        self.extraction = extraction
        self.tickets: Values = {}  # for each tensor that is offloaded, its latest
        self.layouts: dict[fx.Node, Any] = {}
        self.joint, self.counts = extraction.joint, extraction.counts
        self.scratch, self.bodies = extraction.scratch, extraction.bodies
        self.overwrites = dict(extraction.overwrites)  # gains this half's copies
        makers = starmap(in_place.overwritten, self.overwrites.items())
        self.inlined = {*extraction.inlined, *makers}
        self.repeated, self.forward = repeated, forward
        self.graph = fx.Graph()
        self.first: Values = {}
        self.latest: Values = {}
        self.states: Values = {}  # for each random op, the generator's state before it
        self.saved: Values = {}  # from a node of forward to backward's placeholder for it

    @cached_property
    def holders(self) -> dict[str, fx.Node]:
        return nodes_by_buffer(self.extraction)

    def begin(self, inputs: list[fx.Node]) -> None:
        for node in inputs:
            self._define(node, self.graph.node_copy(node))
        constants = [
            n for n in self.joint.graph.nodes if not n.all_input_nodes and roles.is_size(n)
        ]
        for node in [] if self.forward else constants:
            self._define(node, self.graph.node_copy(node))
        for node in inputs + constants:
            self._add_sizes(node, {})

    def run(
        self, steps: list[tuple[int, int]], sinks: Sequence[Sink], fused: bool, events: Events
    ) -> dict[int, fx.Node]:
        """Run a part of the schedule, with its transfers. Gives the receipt of each sink."""
        due: dict[int, list[Sink]] = {}
        for sink in sinks:
            due.setdefault(sink.op, []).append(sink)
        receipts: dict[int, fx.Node] = {}
        waiting: list[Sink] = []
        for step, op in steps:
            node, own = self.extraction.nodes[op], due.pop(op, [])
            # A call in the midst of generated code would keep its neighbours from being fused.
            if not (fused and node is not None and is_fused(node)):
                receipts |= {sink.slot: self._deliver(sink) for sink in waiting}
                waiting = []
            self._transfer(events.get((step, False), []))
            if node is not None and own and own[0].product:
                sink = own.pop()
                receipts[sink.slot] = self._deliver_product(node, sink)
            elif node is not None:
                self._execute(node)
            self._transfer(events.get((step, True), []))
            waiting += own
        return receipts | {sink.slot: self._deliver(sink) for sink in waiting}

    def _deliver(self, sink: Sink) -> fx.Node:
        gradient = self._value(sink.gradient, ChainMap({}, self.first))
        return self._call(ops.deliver, gradient, sink.slot)

    def _deliver_product(self, product: fx.Node, sink: Sink) -> fx.Node:
        known: Values = {}
        factors: Any = fx.map_arg(product.args, lambda factor: self._value(factor, known))
        receipt = self._call(ops.deliver_product, *factors, sink.transposed, sink.slot)
        return receipt

    def _transfer(self, events: list[tuple[str, int]]) -> None:
        for kind, buffer in events:
            node = self.holders[self.extraction.graph.buffers[buffer].name]
            if kind == "send":
                self.tickets[node] = self._call(offload.send, self.latest[node])
                self.layouts[node] = self._layout(self.latest[node])
            elif kind == "free":
                self.tickets[node] = self._call(offload.free, self.tickets[node], self.latest[node])
            elif kind == "fetch":
                assert self.forward is not None
                given = (self.forward.tickets[node], self.forward.layouts[node])
                ticket, self.layouts[node] = fx.map_arg(given, self._receive)
                self.tickets[node] = self._call(offload.fetch, ticket, *self.layouts[node])
            else:
                self._define(
                    node, self._call(offload.wait, self.tickets[node], *self.layouts[node])
                )

    def _layout(self, node: fx.Node) -> tuple[Any, ...]:
        """The sizes, strides and type from which backward makes the tensor again."""
        value = node.meta["val"]
        sizes, strides = (
            [n if type(n) is int else self._call(query, node, dim) for dim, n in enumerate(numbers)]
            for query, numbers in (
                (aten.sym_size.int, value.shape),
                (aten.sym_stride.int, value.stride()),
            )
        )
        return sizes, strides, value.dtype

    def _call(self, target: Any, first: fx.Node, *others: Any) -> fx.Node:
        """Add an op that the joint graph does not have."""
        node = self.graph.call_function(target, (first, *others))
        with first.meta["val"].fake_mode:
            node.meta["val"] = target(*fx.map_arg(node.args, lambda given: given.meta["val"]))
        return node

    def returned(self, outputs: list[Any]) -> list[Any]:
        """The caller gets first copies, as `simulate` assumes."""
        known = dict(self.first)
        return [self._value(x, known) if isinstance(x, fx.Node) else x for x in outputs]

    def finish(self, outputs: list[Any], descriptions: list[Any]) -> None:
        node = self.graph.output(tuple(outputs))
        node.meta["desc"] = descriptions
        traces = (x.meta.get("stack_trace") if isinstance(x, fx.Node) else None for x in outputs)
        node.meta["output_stack_traces"] = list(traces)
        self.graph.eliminate_dead_code()

    def overwrite(self) -> None:
        """This comes last, because passes over a graph take its ops to be functional."""
        for node in self.graph.nodes:
            if node in self.overwrites:
                in_place.overwrite(node, self.overwrites[node])

    def arrange_inputs(self, results: list[Any]) -> list[fx.Node]:
        """Put backward's inputs in PyTorch's order, and give what forward must return for them."""
        assert self.forward is not None
        for source, placeholder in list(self.saved.items()):
            if not placeholder.users:
                self.graph.erase_node(self.saved.pop(source))
        # A view may have a version counter of its own: save it too, so that autograd sees a change.
        for result in results:
            if isinstance(result, fx.Node) and roles.base(result) in self.saved:
                self._receive(result)
        bindings = self._bind_symbols(self.forward)
        kinds: dict[str, list[fx.Node]] = {
            kind: [] for kind in ("size", "checked", "unchecked", "opaque", "state")
        }
        for source in sorted(self.saved, key=lambda node: (node not in bindings, node)):
            kinds[_kind(source)].append(source)
        tensors = kinds["checked"] + kinds["unchecked"] + kinds["opaque"]
        for source in reversed(kinds["size"] + tensors):
            next(iter(self.graph.nodes)).prepend(self.saved[source])
        # AOTAutograd passes the state of backward hooks last, whether or not it is used.
        for source in self.forward.graph.find_nodes(op="placeholder"):
            if _kind(source) == "state":
                state = self._receive(source)
                next(n for n in self.graph.nodes if n.op != "placeholder").prepend(state)
        return tensors + kinds["size"]

    def _bind_symbols(self, forward: "_Half") -> set[fx.Node]:
        """Backward must be given each symbol that its inputs' sizes mention."""
        bindings = compat.symbol_bindings(forward.graph)
        values = (node.meta.get("val") for node in self.graph.find_nodes(op="placeholder"))
        symbols = {s for v in values if isinstance(v, (Tensor, *SYMBOLIC)) for s in free_symbols(v)}
        sources = sorted(bindings[symbol] for symbol in symbols if symbol in bindings)
        for source in sources:
            self._receive(source)
        return set(sources)

    def _execute(self, node: fx.Node) -> None:
        known: Values = {}
        parts = list(roles.results(node))
        if batch_norm.updates_statistics(node) and self._made(node):
            copy = batch_norm.repeat(node, self.graph, lambda given: self._value(given, known))
            parts = [part for part in parts if part not in batch_norm.new_statistics(node)]
        else:
            copy = self._copy(node, known)
        if node in self.repeated and roles.draws(node):
            copy = self._with_same_draws(node, copy)
        self._define(node, copy)
        for part in parts[1:]:
            self._define(part, self.graph.node_copy(part, self.latest.__getitem__))
        for part in parts:
            self._add_sizes(part, {})

    def _with_same_draws(self, node: fx.Node, copy: fx.Node) -> fx.Node:
        if node not in self.states and self.forward and node in self.forward.states:
            self.states[node] = self._receive(self.forward.states[node])
        args: tuple[Any, ...] = (copy.target, *copy.args)
        kwargs, meta = copy.kwargs, copy.meta
        self.graph.erase_node(copy)
        if node in self.states:
            again = (self.states[node], *args)
            result = self.graph.call_function(compat.run_with_rng_state, again, kwargs)
        else:
            pair = self.graph.call_function(compat.run_and_save_rng_state, args, kwargs)
            state, result = (self.graph.call_function(operator.getitem, (pair, i)) for i in (0, 1))
            state.meta["val"] = _fake_generator_state(node)
            pair.meta["val"] = (state.meta["val"], meta["val"])
            self.states[node] = state
        result.meta = meta
        return result

    def _add_sizes(self, node: fx.Node, known: Values) -> None:
        """Work out sizes as soon as they can be, so that none keeps a tensor alive."""
        for user in node.users:
            if roles.is_view(user) or user in self.inlined:
                self._add_sizes(user, known)
            elif roles.is_size(user) and not self._made(user) and self._can_make(user):
                self._define(user, self._copy(user, known))
                self._add_sizes(user, known)
                for reader in user.users:
                    if roles.is_view(reader):
                        self._add_sizes(reader, known)

    def _made(self, node: fx.Node) -> bool:
        return node in self.latest or (self.forward is not None and node in self.forward.latest)

    def _can_make(self, node: fx.Node) -> bool:
        return all(
            self._made(given) or (self._is_derived(given) and self._can_make(given))
            for given in node.all_input_nodes
        )

    def _is_derived(self, node: fx.Node) -> bool:
        return node.op == "get_attr" or roles.is_view(node) or node in self.inlined

    def _value(self, node: fx.Node, known: Values) -> fx.Node:
        """The latest copy. A view is taken anew, since its base may have been recomputed."""
        if node in known:
            return known[node]
        if node in self.latest:
            return self.latest[node]
        # Inductor takes integers as inputs, but not every other kind of number.
        rebuilt = roles.is_size(node) and not isinstance(node.meta.get("val"), torch.SymInt)
        if self._is_derived(node) or rebuilt:
            known[node] = self._copy(node, known)
            return known[node]
        assert self.forward is not None, f"{node.name} is read before it is written"
        return self._receive(self.forward.latest[node])

    def _copy(self, node: fx.Node, known: Values) -> fx.Node:
        copy = self.graph.node_copy(node, lambda given: self._value(given, known))
        if node in self.counts:
            set_count(copy, self.counts[node])
        if node in self.bodies:
            body, schedule, rows = self.bodies[node]
            set_body(copy, _emit_body(body, schedule), self.scratch[node], rows)
        if node in self.overwrites:
            self.overwrites[copy] = self.overwrites[node]
        return copy

    def _receive(self, source: fx.Node) -> fx.Node:
        if source not in self.saved:
            with self.graph.inserting_before(None):
                self.saved[source] = self.graph.placeholder(source.name)
            self.saved[source].target = self.saved[source].name
            self.saved[source].meta = dict(source.meta)
        return self.saved[source]

    def _define(self, node: fx.Node, copy: fx.Node) -> None:
        self.latest[node] = copy
        self.first.setdefault(node, copy)


def _kind(node: fx.Node) -> str:
    value = node.meta.get("val")
    if isinstance(value, Tensor):
        return "unchecked" if node.meta.get(_UNCHECKED) else "checked"
    if isinstance(value, compat.BackwardState):
        return "state"
    return "size" if isinstance(value, SYMBOLIC) else "opaque"


def _fake_generator_state(node: fx.Node) -> Tensor:
    device = roles.generator_device(node)
    on_cuda = device is not None and device.type == "cuda"
    read: Callable[[], Tensor] = torch.cuda.get_rng_state if on_cuda else torch.get_rng_state
    with compat.unset_fake_temporarily():
        size = read().numel()
    value: Any = next(tensors_of(node))
    with value.fake_mode:
        return torch.empty(size, dtype=torch.uint8, device="cpu")


def _drop_needless_copies(forward: fx.Graph, saved: list[fx.Node]) -> None:
    """An input's copy stays if it outlives the input, and a result's if it is saved or a view."""

    def last_use(node: fx.Node) -> fx.Node:
        return max((last_use(u) if roles.is_view(u) else u for u in node.users), default=node)

    end = next(n for n in forward.nodes if n.op == "output" or compat.mutates(n.target))
    for node in list(forward.nodes):
        if (roles.SNAPSHOT_KEY in node.meta and last_use(node) < end) or (
            roles.RESULT_KEY in node.meta
            and not (roles.source(node) in saved or roles.is_view(roles.source(node)))
        ):
            node.replace_all_uses_with(roles.source(node))
            forward.erase_node(node)
