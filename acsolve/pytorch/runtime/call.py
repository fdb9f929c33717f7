"""One call of a step, while its forward runs: each region gets room, a plan and an executor."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from acsolve.planning.plan import Plan
from acsolve.pytorch.compat import version_of
from acsolve.pytorch.executors.eager import loss
from acsolve.pytorch.executors.eager.region import EagerCall
from acsolve.pytorch.executors.inductor import tuning
from acsolve.pytorch.fx.values import Sizes
from acsolve.pytorch.regions import compat
from acsolve.pytorch.regions.calls import RegionCall
from acsolve.pytorch.regions.deferred import Deferred, Head, computed, deferred_linear
from acsolve.pytorch.regions.signature import Signature, tensors_among
from acsolve.pytorch.regions.state import State, contents
from acsolve.pytorch.regions.storages import PLAIN, storages, storages_on
from acsolve.pytorch.regions.trace import Trace
from acsolve.pytorch.runtime import engines
from acsolve.pytorch.runtime.account import Account, Overflow
from acsolve.pytorch.runtime.assigning import Assignment
from acsolve.pytorch.runtime.attach import Attachment, Role
from acsolve.pytorch.runtime.logits import Logits
from acsolve.pytorch.runtime.outcome import EagerVisit, Outcome, TracedVisit, Visit
from acsolve.pytorch.runtime.regions import Means, Regions

if TYPE_CHECKING:
    from acsolve.pytorch.executors.traced import TracedRegion

_NORM_COPIES = 32  # of its input: about twelve in float32, and the rest of the step


class _NoSlots(Exception):
    """A block cannot run with slots. Its attempt has been undone."""


class StepCall:
    """All the state of a call is here, so that threads and replicas can share a model."""

    def __init__(
        self,
        regions: Regions,
        means: Means,
        account: Account,
        signature: Signature,
        choose: Callable[["StepCall", Sequence[Assignment]], Sequence[Assignment]],
        assignments: Sequence[Assignment],
    ) -> None:
        """`choose` is given the `assignments` that start as this call does, and orders them."""
        self.regions, self.means, self.account, self.signature = regions, means, account, signature
        self.options, self.device = regions.options, account.device
        self.assignments, self._choose = list(assignments), choose  # that it has followed so far
        self.is_limited = self.options.limit.kind == "peak" and regions.goal == "run"
        self.trace = Trace(
            self.device, self.options.cost, account if self.is_limited else None, regions.eager_code
        )
        self.heads: list[Head] = []
        self.unchunked = 0  # the bytes that the logits would have taken, had they not been deferred
        self.largest: Any = {}  # the sizes that the user has named
        self.wants_inductor = False
        self.chunks = 1  # of the loss
        self._resume: Any = None  # fetches the running block's weights again, for its backward
        self._lent: dict[EagerVisit, set[int]] = {}  # the addresses of results that it has saved
        self._traced = 0  # calls to traced regions so far
        self._block_need = 0  # the most that the backward of one block takes

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        with self.trace:
            try:
                result = function(*args, **kwargs)
            finally:
                for head in self.heads:
                    head.loss = None  # it leads back here, and would keep a refused call's tensors
            # Logits that went into no loss are sure to be read, and so count against the limit.
            for tensor in tensors_among(result) if self.heads and not self.unchunked else ():
                if isinstance(tensor, Deferred):
                    computed(tensor)
        return result

    def outcome(self, results: Sequence[Tensor]) -> Outcome:
        """Once it has returned `results`, or has been stopped and has none."""
        self._reclaim()
        traced = self.trace.finished(results)
        reserves = self.options.limit.whole and self.means is not Means.EAGER
        for visit in traced.visits if self.account.uses_host else ():
            if isinstance(visit, Visit) and (call := visit.call()) is not None:
                sent = call.shipment
                visit.movable = sent.assumed_away = sent.inputs_away + sent.movable_inputs
        outcome = Outcome.of(traced, self.account, reserves, self.options.consumed)
        batch = next(iter(self.signature.sizes), None)
        return replace(outcome, batch=batch, chunks=self.chunks, unchunked=self.unchunked)

    def can_undo(self, state: State | None) -> bool:
        """Back to `state`. One rank alone cannot run a collective again."""
        account = self.account
        is_final = self.regions.is_distributed or account.has_exchanged or account.has_overwritten
        return state is not None and not is_final and state.can_restore

    def undo(self, state: State | None) -> bool:
        """Take back what it did. Whether it has now left no trace."""
        if state is None or not self.can_undo(state):
            return self.means is Means.WHOLE and not self.trace.has_entries
        state.restore()
        return True

    def owns(self, attachment: Attachment) -> bool:
        return attachment.source in self.regions.attachments

    def unmetered(self) -> AbstractContextManager[None]:
        return self.trace.paused() if self.trace.can_pause else nullcontext()

    def intercept(
        self, attachment: Attachment, args: Any, kwargs: dict[str, Any], resume: Any = None
    ) -> Any:
        """What a module of this step's model does."""
        role, self._resume = attachment.role, resume
        if self.means is not Means.WHOLE and self.trace.can_pause and not compat.under_transform():
            self._reclaim()
            if role is Role.BLOCK or (role is Role.NORM and self._is_large(args)):
                return self._block(attachment, args, kwargs)
            if role is Role.HEAD and attachment.previous is None and len(args) == 1:
                return self._head(attachment.module, args[0])  # type: ignore[arg-type]
        return attachment.original(*args, **kwargs)

    def _is_large(self, args: Any) -> bool:
        """Whether a norm of these takes so much that it must be tiled, as the blocks are."""
        size = sum(x.nbytes for x in tensors_among(args))
        may_differ = self.means is Means.TRACED and not self.regions.keeps_order
        return may_differ and _NORM_COPIES * size > (self.account.cap or math.inf)

    # Blocks

    def _block(self, attachment: Attachment, args: Any, kwargs: dict[str, Any]) -> Any:
        block, forward = attachment.module, attachment.original
        given = tensors_among((args, kwargs))
        if attachment.source.has_no_slots or any(isinstance(x, Deferred) for x in given):
            return forward(*args, **kwargs)
        self.account.room.before_block(block, self.account.tally)
        with self.trace.paused():
            why = ""
            if self.means is Means.TRACED and torch.is_grad_enabled():
                result, why = self.regions.traced_block(block, forward, args, kwargs)
                if not why:
                    return result
            device = next(
                (x.device for x in given if x.device.type == self.device.type), self.device
            )
            attempt = functools.partial(self._eagerly, attachment, why, device, args, kwargs)
            with suppress(_NoSlots):
                return self._retrying(attempt, list(contents((args, kwargs))))
        attachment.source.has_no_slots = True
        return forward(*args, **kwargs)

    def _eagerly(
        self,
        attachment: Attachment,
        why: str,
        device: torch.device,
        args: Any,
        kwargs: Any,
        started: list[RegionCall],
    ) -> Any:
        account, source = self.account, attachment.source
        call = EagerCall(attachment.module, attachment.original, (args, kwargs), device, account)
        if not torch.is_grad_enabled():
            call.obstacle = "it has no backward"
        call.repeats_collectives = self.regions.is_distributed and engines.gathers_inside(
            call.state.modules[1:]
        )
        region = self.regions.eager((call.kind, source.is_apart and source), why)
        if self.is_limited and (profile := region.profile_for(call.signature)):
            certain = profile.signature == call.signature and not (
                region.varies or call.is_enclosed
            )
            account.make_room(profile.measurement.peak, device, call.name * certain)
        started.append(call)
        visit, arguments = EagerVisit(call.name, is_enclosed=call.is_enclosed), call.arguments
        result = call.run_as(region, account if self.is_limited else None, args, kwargs)
        visit.profile, visit.excess = call.profile, call.excess
        visit.is_borrowed = call.profile.signature != call.signature
        visit.is_exact = call.profile.is_exact and call.is_like and not visit.is_borrowed
        source.is_apart |= not (call.is_like or region.varies)
        self.trace.varies |= region.varies
        if backward := call.profile.measurement.backward:
            call.backward_bytes = (
                max(backward.peak_keeping, call.profile.measurement.rerun_peak) + call.excess
            )
        self._note(visit, call, arguments, tensors_among(result))
        # A result that this call reads is held for it, whatever the caller does.
        lent = ((x, keys - call.reads) for x, keys in self._lent.items())
        self._lent = {x: keys for x, keys in lent if keys}
        if call.saved.returned:
            results = tensors_among(result)
            self._lent[visit] = set(storages(results[place] for place in call.saved.returned))
        if self.is_limited and (call.repeats_collectives or account.cap is None):
            call.lower_fully()
        return result

    def _reclaim(self) -> None:
        for visit, keys in self._lent.items():
            if keys and isinstance(call := visit.call(), EagerCall):
                for storage in call.reclaim():
                    keys.discard(compat.address(storage))
                    self.trace.let_go(storage)
                    visit.profile, visit.excess = call.profile, call.excess

    def _retrying(self, attempt: Callable[[list[RegionCall]], Any], undoing: Any = ()) -> Any:
        """A region that runs out of memory makes room, and runs again."""
        while True:
            started: list[RegionCall] = []
            try:
                return attempt(started)
            except RuntimeError as error:
                is_full = isinstance(error, torch.OutOfMemoryError) and self.is_limited
                may_repeat = is_full or compat.refuses_slots(error)
                if not (may_repeat and started and started[0].undo()) or self.account.has_exchanged:
                    raise
            for put_back in undoing:
                put_back()
            if not is_full:
                raise _NoSlots
            name = started.pop().name  # and with that, the failed attempt's tensors are freed
            if not self.account.recover():
                raise Overflow(self.account.capacity() + 1, name)

    def _note(
        self,
        visit: Visit,
        call: RegionCall | None,
        arguments: Sequence[Any],
        results: Sequence[Any],
    ) -> None:
        self.trace.add(visit, arguments, results)
        given = call.reads if call else storages_on(self.device, arguments)
        for key, storage in storages_on(self.device, results).items():
            if key not in given:
                self.account.track(storage)
        need = max(visit.plan.footprint) if isinstance(visit, TracedVisit) else 0
        self._block_need = max(self._block_need, need, call.backward_bytes if call else 0)
        if call is not None:
            visit.follow(call)
            call.resume = self._resume
            if self.is_limited:
                self.account.add(call)

    # Traced regions

    def traced(self, region: "TracedRegion", arguments: Sequence[Any]) -> Any:
        """Run one of Dynamo's graphs, under the plan that this call of it has been assigned."""
        if not self.trace.can_pause:  # a block's, around which the trace is paused already
            return self._traced_call(region, arguments)
        with self.trace.paused():
            return self._traced_call(region, arguments)

    def _traced_call(self, region: "TracedRegion", arguments: Sequence[Any]) -> Any:
        from acsolve.pytorch.executors.traced import (
            TracedCall,
            check_before_backward,
            forbid_observers,
        )

        sizes, freed = region.sizes_of(arguments), self.regions.freed(region.origin, arguments)
        plan = self._plan_for(region, sizes, freed)
        graph = region.code(plan, sizes) or region.first
        gradients = {
            i: graph.freed[place] for i, place in enumerate(graph.places) if place in graph.freed
        }
        wanted = (
            plan.sizes
            if region.origin.whole
            else self.regions.sizes_to_plan(region, sizes, self.largest)
        )
        visit = TracedVisit(
            region.name,
            region=region,
            plan=plan,
            sizes=wanted,
            freed={i: arguments[i].nbytes for i in freed},
            gradients=gradients,
        )
        visit.is_exact = region.origin.whole or region.covers(sizes, plan.sizes)
        has_slots = self.is_limited and plan.variants.trains and not compat.saving_hooks()

        if graph.card and graph.halves and self.is_limited:
            spare = self.account.free(graph.card) if self.account.cap else max(plan.footprint)
            tuning.ceilings[graph.card] = torch.cuda.memory_allocated(graph.card) + spare

        def attempt(started: list[RegionCall]) -> Any:
            if self.is_limited:
                self.account.make_room(
                    plan.footprint.forward, graph.card, region.name * visit.is_exact
                )
            if not has_slots:
                results, call = graph.code(*arguments), None
                visit.is_repeatable = (
                    self.options.limit.kind == "peak"
                    and region.is_repeatable
                    and not compat.saving_hooks()
                )
            else:
                started.append(
                    call := TracedCall(
                        region, graph, arguments, graph.card or self.device, self.account
                    )
                )
                results = call.run(arguments, {})
                call.cost, call.backward_bytes = plan.forward_cost, max(plan.footprint)
                call.again_bytes = max(plan.run_again.footprint) if region.origin.whole else 0
                call.allow_double_backward(results)
            self._note(visit, call, _at(arguments, graph.places), _at(results, graph.result_places))
            if call and plan.is_run_again:
                call.lower_fully()
            return results

        # In eager code, a batch norm's statistics change with no new version, and are saved.
        statistics = [(x, version_of(x)) for x in _at(arguments, region.statistics)]
        try:
            results = self._retrying(attempt)
        except Overflow:
            self.trace.add(visit, _at(arguments, graph.places), ())
            raise
        for tensor, version in statistics:
            compat.set_version(tensor, version)
        self.account.has_exchanged |= region.exchanges
        check_before_backward(region.name, graph, arguments, results, visit.call)
        if region.inner_results and plan.variants.trains:
            forbid_observers([results[place] for place in region.inner_results])
        return results

    def _plan_for(self, region: "TracedRegion", sizes: Sizes, freed: frozenset[int]) -> Plan:
        """Calls are matched to plans by their place in the step, while the route agrees."""
        place, self._traced = self._traced, self._traced + 1

        def agrees(assignment: Assignment) -> bool:
            route = assignment.outcome.route
            if place >= len(route) or route[place].region is not region:
                return False
            plan = assignment.plans[place]
            frugal = plan.variants.freed <= freed or not self.options.limit.size
            return (
                frugal and region.covers(plan.sizes, sizes) and region.code(plan, sizes) is not None
            )

        self.assignments = list(filter(agrees, self.assignments))
        if place == 0 and self.assignments:
            self.assignments = list(filter(agrees, self._choose(self, self.assignments)))
        return self.assignments[0].plans[place] if self.assignments else region.first_at(sizes)

    # The head

    def _head(self, layer: nn.Linear, x: Any) -> Tensor:
        """Its logits are deferred if they are too large to hold."""
        weight, account, chunk = layer.weight, self.account, self.options.chunk
        account.room.before_block(layer, account.tally)  # it may have been gathered only now
        plain = all(type(y) in PLAIN and not hasattr(y, "ds_id") for y in (x, weight))
        if not plain or chunk in (False, 1) or compat.saving_hooks() or x.dim() < 2 or x.is_nested:
            return layer.__class__.forward(layer, x)
        logits = Logits(x, weight, account if self.is_limited else None)
        may_choose = chunk == "auto" and not (self.regions.keeps_order and layer.bias is not None)
        if may_choose and logits.are_best_whole(self.means is Means.TRACED):
            return layer.__class__.forward(layer, x)
        most, size = logits.rows_in_a_chunk(self._block_need), logits.bytes

        def rows_in_a_chunk(labels: int) -> int:
            rows = most if chunk == "auto" else -(-labels // chunk)
            self.unchunked, self.chunks = self.unchunked + size, -(-labels // rows)
            return rows

        deferred = deferred_linear(
            x, weight, layer.bias, functools.partial(loss.chunked_cross_entropy, rows_in_a_chunk)
        )
        self.heads.append(deferred.head)
        return deferred


def _at(values: Sequence[Any], places: tuple[int, ...]) -> list[Any]:
    return [None if place < 0 else values[place] for place in places]
