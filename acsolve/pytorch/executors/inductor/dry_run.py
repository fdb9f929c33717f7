"""What Inductor's generated code does with memory, found by running it on fake tensors."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from acsolve.core.errors import BudgetError
from acsolve.core.schedule import plain_schedule
from acsolve.core.simulate import simulate
from acsolve.core.step import Indices, Ports, Run
from acsolve.planning.plan import Plan
from acsolve.pytorch import compat as torch_compat
from acsolve.pytorch.capture.joint import Joint
from acsolve.pytorch.costs import probe, smaller
from acsolve.pytorch.costs.kernel import Kernel
from acsolve.pytorch.costs.pricing import Pricing, Scratch
from acsolve.pytorch.executors.gradients.ops import deliver, deliver_product
from acsolve.pytorch.executors.inductor.allocations import Allocations
from acsolve.pytorch.executors.inductor.loading import Half, current_line, loaded, stand_in
from acsolve.pytorch.executors.loops import generated
from acsolve.pytorch.fx import roles
from acsolve.pytorch.offload import ops as offload
from acsolve.pytorch.rewrites.loops.loop import chunk_loop
from acsolve.pytorch.rewrites.loops.pricing import scratch_as_compiled

aten = torch.ops.aten

_ROUNDS = 2  # of a loop, since one iteration's results may be alive during the next


def dry_run(plan: Plan, joint: Joint, halves: Sequence[Half]) -> Run:
    """The code's allocations and kernels as a graph, with the same ports as the plan's."""
    _require_countable(joint)
    by_target: dict[str, int] = {}
    for op in plan.graph.ops:
        name = op.target or op.name
        by_target[name] = max(op.scratch, by_target.get(name, 0))
    by_target.pop(str(chunk_loop), None)
    floors: Counter[Any] = Counter()
    pricing = Pricing.of("flops", plan.sizes, probing=True)
    for node, size in smaller.scratch(joint.module.graph.nodes, pricing).items():
        floors |= {node.target: size}

    def scratch(kernels: list[Kernel]) -> dict[Kernel, int]:
        return {k: max(size, floors[k.target]) for k, size in _scratch(kernels).items()}

    rounds = (_ROUNDS, 0) if _may_skip(joint.module) else (_ROUNDS,)
    runs = (_run(plan, halves, _Branching(by_target, n), scratch) for n in rounds)
    return max(runs, key=lambda run: simulate(run.graph, run.schedule).peak_bytes)


def with_loops_counted(plan: Plan, calls: Mapping[str, Kernel]) -> Run:
    """The plan's own account, but for the loops, which `calls` has by name."""
    run = plan.predicted
    ops = (
        replace(op, scratch=loop_scratch(calls[op.name])) if op.name in calls else op
        for op in run.graph.ops
    )
    return run._replace(graph=replace(run.graph, ops=tuple(ops)))


def loop_scratch(call: Kernel) -> int:
    """Of a loop over chunks, from the code that Inductor generates for its body."""
    return scratch_as_compiled(call, _body_memory)


def _scratch(kernels: list[Kernel]) -> dict[Kernel, int]:
    loops = {k: loop_scratch(k) for k in kernels if k.target is chunk_loop}
    return probe.scratch(kernels) | loops


def _body_memory(program: str, inputs: list[Any], dynamic: bool) -> tuple[int, int] | None:
    """The most bytes that a loop's compiled body takes, and those that it returns."""
    if (body := generated(program, inputs, dynamic)) is None:
        return None
    log = Allocations({})
    with torch_compat.FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        log.add_inputs(given := [stand_in(value, {}) for value in body.inputs])
        with log:
            outputs = loaded(body)(list(given))
        kept = set(log.buffers_of(outputs))
        graph = log.graph(log.add("boundary", pinned="the loop goes on"), kept, _scratch)
    return simulate(graph, plain_schedule(graph)).peak_bytes, sum(
        buffer.size for buffer in graph.buffers if buffer.kept
    )


def _may_skip(module: fx.GraphModule) -> bool:
    """Whether it has a condition that can fail at once, unlike that of a `map` or a `scan`."""
    return any(
        str(node.target) in ("cond", "while_loop") or any(map(_may_skip, roles.bodies(node)))
        for node in module.graph.nodes
    )


def _require_countable(joint: Joint) -> None:
    for node in joint.module.graph.nodes:
        if roles.size_depends_on_data(node):
            raise BudgetError(
                f"Inductor's code cannot be checked against the cap, since the size of {node.name} "
                "depends on data: use backend='aot_eager', or budget= in place of peak="
            )


class _Branching(Allocations):
    """Answers for the data that the code reads: each condition holds `rounds` times, then not."""

    def __init__(self, scratch: Mapping[str, int], rounds: int) -> None:
        super().__init__(scratch)
        self.rounds = rounds
        self.asked: Counter[int] = Counter()
        self.fetched: dict[int, tuple[Tensor, Tensor]] = {}  # a ticket and its tensor
        self.delivered: dict[int, int | None] = {}  # the buffer of each early gradient, by slot

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (aten._local_scalar_dense.default, aten.is_nonzero.default, aten.item.default):
            if args[0].dtype is not torch.bool:
                return 1.0 if args[0].is_floating_point() else 0  # no size depends on it
            self.asked[line := current_line()] += 1
            return self.asked[line] <= self.rounds
        if func is offload.wait:
            return self.fetched.pop(id(args[0]))[1]
        index = len(self.ops)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func is offload.fetch:  # it allocates what `wait` later returns
            self.fetched[id(result)] = result, offload.blank(*args)
            self.add("fetch", self.fetched[id(result)][1:])
        elif func is deliver:
            [self.delivered[args[-1]]] = self.buffers_of(args[:1])
        elif func is deliver_product:
            self.delivered[args[-1]] = None
            self.kernels[index] = Kernel.of(aten.mm.default, args[:2], {}, args[0] @ args[1])
        return result


def _run(plan: Plan, halves: Sequence[Half], log: _Branching, scratch: Scratch) -> Run:
    planned, _, ports = plan.predicted
    forward, backward = halves[0], halves[1] if plan.variants.trains else None
    with torch_compat.FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        given = [stand_in(value, plan.sizes) for value in forward.inputs]
        inputs = log.add_inputs(given)
        with log:
            outputs = list(loaded(forward)(given))
        saved = len(backward.inputs) - backward.tangents if backward else 0
        results = log.buffers_of(outputs[: len(outputs) - saved])
        # Forward returns sizes last, and backward takes them first.
        given = sorted(outputs[len(outputs) - saved :], key=lambda x: isinstance(x, Tensor))
        del outputs
        given += [stand_in(x, plan.sizes) for x in backward.inputs[saved:]] if backward else []
        boundary = log.add("boundary", given[saved:], reads=results, pinned="the caller runs")
        gradients: Indices = ()
        if backward is not None:
            held = given[saved:] * torch_compat.HOLDS_TANGENTS
            with log:
                outputs = loaded(backward)(given)
            del held
            early = {
                slot: None if ports.gradients[slot] is None else buffer
                for slot, buffer in log.delivered.items()
            }
            gradients = tuple(early.get(*pair) for pair in enumerate(log.buffers_of(outputs)))
            log.add("accumulate_grad", scratch=log.scratch.get("accumulate_grad", 0))

    # Inductor's code has none of the tokens that order effects, which come first in the plan's.
    inputs, gradients = (
        (None,) * (len(ports.inputs) - len(inputs)) + x for x in (inputs, gradients)
    )
    results = (None,) * (len(ports.results) - len(results)) + results
    pairs = (
        *zip(results, ports.results, strict=True),
        *zip(
            reversed(log.ops[boundary].writes),
            reversed(planned.ops[planned.boundary or 0].writes),
            strict=False,
        ),
    )
    kept = {own for own, like in pairs if like is not None and planned.buffers[like].kept}
    graph = log.graph(boundary, kept.union(gradients), scratch)
    return Run(graph, plain_schedule(graph), Ports(inputs, results, gradients))
