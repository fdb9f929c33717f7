"""Tidy a joint graph so that any op which is not pinned can run again at any later time."""

from collections.abc import Hashable

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from acsolve.pytorch import compat
from acsolve.pytorch.fx import batch_norm, roles
from acsolve.pytorch.fx.nodes import arguments, op_name, shape
from acsolve.pytorch.fx.values import tensors_of
from acsolve.pytorch.rewrites.contract import Setting

_CLONE = torch.ops.aten.clone.default


def tag_backward(joint: fx.GraphModule, setting: Setting) -> None:
    """PyTorch leaves the backward of an autograd function untagged, though it may draw or act."""
    forward = (node for node in joint.graph.nodes if roles.side(node) == "is_forward")
    end = max(forward, default=joint.graph.output_node())
    for node in joint.graph.nodes:
        if node > end and node.op == "call_function" and not roles.side(node):
            node.meta["partitioner_tag"] = "is_backward"


def equate_sizes(joint: fx.GraphModule, setting: Setting) -> None:
    """Have Dynamo guard that an index is as long as the tensor that it picks from, if it now is.

    `gather` also takes a shorter one, so their dynamic sizes are unrelated, and no rewrite could
    follow the rows through it.
    """
    for node in joint.graph.nodes:
        if op_name(node) in ("gather", "scatter", "scatter_add", "scatter_reduce"):
            source, dim, index, *_ = arguments(node).values()
            for axis, sizes in enumerate(zip(shape(source), shape(index), strict=False)):
                traced = {compat.hint(n) if isinstance(n, torch.SymInt) else n for n in sizes}
                if axis != dim % len(shape(source)) and len(traced) == 1 and None not in traced:
                    bool(sizes[0] == sizes[1])  # Dynamo guards on whatever is compared


def merge_duplicates(joint: fx.GraphModule, setting: Setting) -> None:
    """Drop dead code and common subexpressions.

    PyTorch's own pass merges custom ops, and random ops that are missing from its short list.
    """
    graph = joint.graph
    batch_norm.drop_unread_statistics(graph)
    graph.eliminate_dead_code()
    returned = {roles.base(node) for node in graph.output_node().all_input_nodes}
    seen: dict[Hashable, fx.Node] = {}
    for node in list(graph.nodes):
        if compat.mutates(node.target):
            seen.clear()
        if node.op != "call_function" or not returned.isdisjoint(roles.results(node)):
            continue
        late = setting.fused and roles.side(node).endswith("backward")
        # Text keeps 1, 1.0 and True apart, and names nodes by their unique names.
        key = (node.target, repr((node.args, node.kwargs)), node.meta.get("recompute"), late)
        first = seen.setdefault(key, node)
        if first is not node and _is_pure(node) and _is_pure(first):
            node.replace_all_uses_with(first)
            graph.erase_node(node)


def keep_old_values(joint: fx.GraphModule, setting: Setting) -> None:
    """Let ops read a copy of each input that may be overwritten before backward is done.

    These are the inputs that the step changes, and the volatile ones, which another graph of the
    step may change. The emitter drops a copy that the schedule turns out not to need. A block's
    hidden states are too large for that, so its call copies one only when it is overwritten.
    """
    forward = roles.forward_nodes(joint, setting.forward_outputs)
    changed = _changed_inputs(joint)
    hidden = _differentiable_inputs(joint, setting) if setting.is_block else set()
    for node in joint.graph.find_nodes(op="placeholder"):
        readers = _readers(node)
        if node in changed and _changed_only_in_backward(node):
            # Backward must see the value that it finds, which another backward may have left.
            for reader in set(readers) - forward:
                reader.meta["partitioner_tag"] = "must_be_in_backward"
            readers = [reader for reader in readers if reader in forward]
        steady = setting.is_full_graph or node.name in setting.parameters or roles.is_tangent(node)
        volatile = not steady and node not in hidden
        # If backward itself reads a volatile input, eager forbids changing it too.
        if readers and (node in changed or (volatile and forward.issuperset(readers))):
            _snapshot(node, readers)


def separate_results(joint: fx.GraphModule, setting: Setting) -> None:
    """Return a copy of each result that a plan may save and eager does not.

    The caller may change it in place. The emitter drops the copy if the plan does not save it.
    """
    output, forward = joint.graph.output_node(), roles.forward_nodes(joint, setting.forward_outputs)
    returned, descriptions = roles.outputs(joint), roles.descriptions(joint)
    copies: dict[fx.Node, fx.Node] = {}
    views: dict[fx.Node, fx.Node] = {}
    for place, (node, description) in enumerate(zip(returned, descriptions, strict=False)):
        if place >= setting.forward_outputs or not isinstance(node, fx.Node):
            continue
        base = roles.base(node)
        readers = [reader for reader in _readers(base) if roles.RESULT_KEY not in reader.meta]
        value, seen = base.meta.get("val"), compat.is_user_result(description)
        made = base.op == "call_function" and isinstance(value, torch.Tensor)
        if seen and made and readers and forward.issuperset(readers) and compat.is_dense(value):
            if base not in copies:
                copies[base] = _clone(base, output, f"returned_{base.name}", roles.RESULT_KEY)
            if node not in views:
                views[node] = _same_view(node, copies[base], output)
            returned[place] = views[node]
    if copies:
        output.args = (returned,)


def honour_must_recompute(joint: fx.GraphModule, setting: Setting) -> None:
    """Give backward its own copy of each op that a checkpoint policy forbids saving."""
    if not any(map(_must_recompute, joint.graph.nodes)):
        return
    forward = roles.forward_nodes(joint, setting.forward_outputs)
    tagged: set[fx.Node] = set()
    for node in joint.graph.nodes:
        if node in forward and node.op == "call_function" and not roles.is_size(node):
            if roles.is_view(node) or roles.is_result(node):
                wanted = roles.source(node) in tagged
            else:
                wanted = _must_recompute(node) and _is_pure(node)
                wanted &= not batch_norm.updates_statistics(node)
            if wanted:
                tagged.add(node)
    copies: dict[fx.Node, fx.Node] = {}
    for user in [n for n in joint.graph.nodes if n not in forward and n.op == "call_function"]:
        needed = roles.reachable(
            [user], lambda n: (x for x in n.all_input_nodes if x in tagged and x not in copies)
        )
        with joint.graph.inserting_before(user):
            for node in sorted(needed - {user}):
                copies[node] = joint.graph.node_copy(node, lambda n: copies.get(n, n))
                copies[node].meta.update({"partitioner_tag": "is_backward", roles.LATE_KEY: True})
        for node in user.all_input_nodes:
            if node in copies:
                user.replace_input_with(node, copies[node])


PASSES = (
    tag_backward,
    equate_sizes,
    merge_duplicates,
    keep_old_values,
    honour_must_recompute,
    separate_results,
)


def _must_recompute(node: fx.Node) -> bool:
    return node.meta.get("recompute") is CheckpointPolicy.MUST_RECOMPUTE


def _is_pure(node: fx.Node) -> bool:
    if roles.is_view(node) or roles.is_size(node) or roles.is_result(node):
        return "unbacked_bindings" not in node.meta
    return not (roles.draws(node) or roles.pin(node) or "empty" in str(node.target))


def _differentiable_inputs(joint: fx.GraphModule, setting: Setting) -> set[fx.Node]:
    """Traced values are detached, so only their gradients show which they are."""
    inputs = (x for x in joint.graph.find_nodes(op="placeholder") if not roles.is_backward_input(x))
    primals = (x for x in inputs if not compat.is_token(x.meta.get("desc")))
    gradients = roles.outputs(joint)[setting.forward_outputs :]
    return {x for x, gradient in zip(primals, gradients, strict=False) if gradient is not None}


def _changed_inputs(joint: fx.GraphModule) -> set[fx.Node]:
    inputs = joint.graph.find_nodes(op="placeholder")
    afterwards = set(map(compat.mutated_input, roles.descriptions(joint))) - {None}
    changed = {node for node in inputs if compat.outer_input(node.meta.get("desc")) in afterwards}
    for node in joint.graph.nodes:
        if node.target is torch.ops.aten.copy_.default:
            changed.add(roles.base(roles.source(node)))
    storages = {compat.storage_id(value) for node in changed for value in tensors_of(node)}
    return {n for n in inputs if any(compat.storage_id(v) in storages for v in tensors_of(n))}


def _changed_only_in_backward(node: fx.Node) -> bool:
    sides = {roles.side(user) for user in node.users if _overwrites(user, node)}
    return sides == {"must_be_in_backward"}


def _overwrites(op: fx.Node, node: fx.Node) -> bool:
    return compat.mutates(op.target) and op.args[0] is node


def _readers(node: fx.Node) -> list[fx.Node]:
    """The ops that read a tensor's data, directly or through views."""
    found = []
    for user in node.users if isinstance(node.meta.get("val"), torch.Tensor | list | tuple) else ():
        overwrites = _overwrites(user, node) or batch_norm.only_updates(user, node)
        if roles.is_view(user):
            found += _readers(user)
        elif user.op == "call_function" and not overwrites and not roles.is_size(user):
            found.append(user)
    return found


def _snapshot(original: fx.Node, readers: list[fx.Node]) -> None:
    first = next(node for node in original.graph.nodes if node.op != "placeholder")
    copy = _clone(original, first, f"old_{original.name}", roles.SNAPSHOT_KEY)
    for reader in dict.fromkeys(readers):
        for given in reader.all_input_nodes:
            if roles.base(given) is original and not _overwrites(reader, given):
                reader.replace_input_with(given, _same_view(given, copy, reader))


def _clone(original: fx.Node, before: fx.Node, name: str, key: str) -> fx.Node:
    graph, value = original.graph, original.meta["val"]
    with graph.inserting_before(before):
        copy = graph.create_node("call_function", _CLONE, (original,), name=name)
    with value.fake_mode:
        copy.meta = {"val": value.clone(), "partitioner_tag": "is_forward", key: True}
    return copy


def _same_view(view: fx.Node, base: fx.Node, before: fx.Node) -> fx.Node:
    """Take the views that lead to `view` again, from another base."""
    if not roles.is_view(view):
        return base
    source = _same_view(roles.source(view), base, before)
    with view.graph.inserting_before(before):
        return view.graph.node_copy(view, lambda n: source if n is view.args[0] else n)
