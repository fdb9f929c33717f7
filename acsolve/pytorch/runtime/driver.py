"""The driver: the one loop that runs a step under its limit, by the plainest means that fits.

All that is learned over a step's life is here or in its `Regions`. A call's own state is in a
`StepCall`, and after forward in an `Account`.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import fx, nn

from acsolve.core.errors import InputError
from acsolve.planning.options import Options
from acsolve.planning.report import StepReport
from acsolve.pytorch import compat
from acsolve.pytorch.capture import dynamic
from acsolve.pytorch.capture.dynamo import Code, Origin, traced_call
from acsolve.pytorch.capture.fake import on_fakes
from acsolve.pytorch.regions import backward, finding
from acsolve.pytorch.regions import compat as region_compat
from acsolve.pytorch.regions.deferred import Deferred, computed
from acsolve.pytorch.regions.signature import Signature, tensors_among
from acsolve.pytorch.regions.state import Modes, State
from acsolve.pytorch.regions.trace import Traced
from acsolve.pytorch.runtime import attach, notes
from acsolve.pytorch.runtime.call import StepCall
from acsolve.pytorch.runtime.ledger import Account, Overflow
from acsolve.pytorch.runtime.limits import Limits
from acsolve.pytorch.runtime.outcome import Outcome
from acsolve.pytorch.runtime.planner import Planner, Refusal
from acsolve.pytorch.runtime.regions import Goal, Means, Regions

# With this many times a call's peak free, the model runs as it is. More is asked for if the call's
# data or its integers may make it larger than the one that was measured.
_AMPLE, _AMPLE_IF_UNSURE = 2, 16
_MOST_SEEN = 64
_WORTH_COMPILING = 30e9  # nanoseconds of eager training, by the cost model: about a compilation's


class _Seen(NamedTuple):
    """A call that has fitted."""

    signature: Signature
    means: Means
    lowest: int  # its peak under the lowest plans
    plain: int | None  # and as the model is, if it ran so
    varies: bool


class Driver:
    """Runs one step under its limit. With no `model`, it only serves `compile_graph`."""

    def __init__(
        self,
        model: Callable[..., Any] | None,
        options: Options,
        settings: dict[str, Any],
        largest: dynamic.Shapes,
        keywords: dict[str, Any],
        blocks: finding.Blocks = False,
        goal: Goal = "run",
    ) -> None:
        """`settings` are Inductor's, and `keywords` are `torch.compile`'s."""
        if not isinstance(model, nn.Module) and blocks not in (False, "auto"):
            raise InputError("blocks= names submodules, so the step must be a module")
        if options.limit.kind == "budget" and blocks not in (False, "auto"):
            raise InputError("blocks= goes with memory= or peak=, and not with budget=")
        self.model, self.options, self.largest, self.keywords = model, options, largest, keywords
        traced = replace(
            options, backend="inductor" if options.backend == "inductor" else "aot_eager"
        )
        self.regions = Regions(model, traced, blocks, keywords, self.compile_graph, goal)
        self.limits, self.planner = Limits(model, options), Planner(self.regions, settings)
        self.wants_inductor = False  # whether the user has asked for compilation
        self._seen: list[_Seen] = []
        self._too_large: list[tuple[Signature, Means]] = []  # calls, and what they did not fit by
        self._eager_cost = 0.0  # of all the steps so far
        self._lock = threading.RLock()

    @property
    def report(self) -> StepReport | None:
        """Of the latest call that trained, or was refused."""
        return self.planner.report

    def __call__(
        self, args: Sequence[Any], kwargs: dict[str, Any], through: attach.Attachment | None = None
    ) -> Any:
        """Run the step once: its model, or the module that the user has called it `through`."""
        function = through.original if through else self.model
        assert function is not None
        if region_compat.under_transform() or self.keywords.get("disable"):
            return self.as_it_is(function, args, kwargs)
        signature = self._signature(args, kwargs, through)
        if account := self._with_room_to_spare(signature, (args, kwargs)):
            result = self.as_it_is(function, args, kwargs)
            account.close(node for node, _ in backward.edges_of(tensors_among(result)))
            return result
        refusals: list[Refusal] = []
        for means in self._ladder(signature, through):
            refusals.append(
                attempt := self._attempt(means, signature, function, args, kwargs, through)
            )
            if not isinstance(attempt, Refusal):
                return attempt[0]
            if not attempt.is_undone or attempt.is_hopeless:
                break
            self._too_large = [*self._too_large[-_MOST_SEEN:], (signature, means)]
        self._too_large = [x for x in self._too_large if x[0] is not signature]
        return self._refuse(refusals, args, kwargs)

    def as_it_is(self, function: Code, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        token = attach.running.set(_Unplanned(self.regions))
        try:
            return function(*args, **kwargs)
        finally:
            attach.running.reset(token)

    def compile_graph(self, module: fx.GraphModule, inputs: Sequence[Any], origin: Origin) -> Code:
        """Dynamo's back end. The code that it gives asks the running call for a plan."""
        call = attach.running.get()
        call = call if isinstance(call, StepCall) else None
        if origin.stops_at_mask and call and self.regions.may_trace_masks(call.is_fresh):
            raise _BreaksAtMask
        account = call.account if call else self.limits.open(Means.WHOLE, inputs, 0)
        region = self.planner.start(module, inputs, origin, account, call.largest if call else {})
        return partial(_run_region, region, weakref.ref(self.regions))

    # Choose the means

    def _signature(self, args: Any, kwargs: Any, through: attach.Attachment | None) -> Signature:
        trained = [
            x.grad is None for x in self.limits.holdings.weights if x.requires_grad and x.is_leaf
        ]
        mode = getattr(through.module if through else self.model, "training", None)
        return Signature.of(
            (args, kwargs),
            through and id(through.source),
            Modes.now(),
            mode,
            len(trained),
            any(trained),
        )

    def _with_room_to_spare(self, signature: Signature, arguments: object) -> Account | None:
        """An account for a call that can run as it is, even if others follow it."""
        needs = [
            x.plain
            * (_AMPLE if x.signature.covers(signature) and not x.varies else _AMPLE_IF_UNSURE)
            for x in self._seen
            if x.plain is not None and x.signature.holds(signature)
        ]
        if not needs or self._should_compile:
            return None
        return self.limits.open_if_ample(
            min(needs), min(needs) // _AMPLE, arguments, signature.volume
        )

    @property
    def _should_compile(self) -> bool:
        return self.wants_inductor and self.options.backend == "auto"

    def _ladder(self, signature: Signature, through: attach.Attachment | None) -> list[Means]:
        with self._lock:
            self.regions.find()
        regions, backend, limit = self.regions, self.options.backend, self.options.limit
        if self._should_compile and self._eager_cost >= _WORTH_COMPILING:
            regions.options, backend = replace(regions.options, backend="inductor"), "inductor"
        ladder = [Means.EAGER] * (backend in ("auto", "eager") and bool(regions.blocks))
        if backend == "auto" and not (regions.has_blocks or limit.size or limit.whole):
            ladder = []  # a fraction asks for recomputation, of which eager code has none
        ladder += [Means.TRACED] * (backend != "eager" and regions.has_blocks)
        is_root = through is None or through.role is attach.Role.ROOT
        may_go_whole = regions.blocks == "auto" and (regions.entry or backend == "auto")
        if (
            backend != "eager"
            and is_root
            and (not ladder or (may_go_whole and not regions.is_distributed))
        ):
            ladder.append(Means.WHOLE)
        if not is_root and self.options.limit.kind != "peak":
            return []
        failed = {means for known, means in self._too_large if signature.holds(known)}
        return [means for means in ladder[:-1] if means not in failed] + ladder[-1:] or [
            Means.EAGER
        ]

    # Run

    def _attempt(
        self,
        means: Means,
        signature: Signature,
        function: Code,
        args: Any,
        kwargs: Any,
        through: Any,
    ) -> Any:
        """The result in a tuple, or the refusal. Plans that prove too high get one more try."""
        for is_last in (False, True):
            if not any(x.signature.covers(signature) for x in self._seen):
                self.limits.holdings.refresh()
            account = self.limits.open(means, (args, kwargs), signature.volume)
            if account.cap is None:
                account.cap = self.planner.cap_for(signature)
            known = (
                x.lowest for x in self._seen if x.signature.covers(signature) and x.means is means
            )
            is_sure = not account.others() and min(known, default=2**62) * 1.1 <= account.capacity()
            state = (
                None if is_sure else State([self.model, function, args, kwargs], [account.device])
            )
            call = StepCall(
                self.regions, means, account, signature, *self.planner.assignments_for(signature)
            )
            call.is_fresh = not self._seen
            try:
                self.limits.require_room(account)
                result = self._forward(call, function, args, kwargs, through)
                self._finish(call, result)
                return (result,)
            except _BreaksAtMask:
                self.regions.traces_masks = True
                return self._attempt(means, signature, function, args, kwargs, through)
            except Overflow as overflow:
                refusal = self.planner.cut_short(
                    self._outcome(call, call.trace.finished([])), overflow, means
                )
            except Refusal as found:
                refusal = found.with_traceback(None)
            result = None
            untouched = means is Means.WHOLE and not call.trace.has_entries
            refusal.is_undone = _undo(state, call, self.regions) or untouched
            if is_last or not (refusal.may_fit_now and refusal.is_undone):
                break
        return refusal

    def _forward(self, call: StepCall, function: Code, args: Any, kwargs: Any, through: Any) -> Any:
        breaks = len(compat.graph_breaks())
        token = attach.running.set(call)
        try:
            if call.means is Means.WHOLE:
                call.largest = (
                    dynamic.named_sizes((args, kwargs), self.largest)
                    if torch.is_grad_enabled()
                    else {}
                )
                root: Any = (
                    through.module if through else self.model if self.regions.entry else None
                )
                function = self.regions.whole(root, self.limits.holdings.modules, call.account.size)
                function = partial(traced_call, function, self.regions.traces_masks)
            with call.trace:
                result = function(*args, **kwargs)
                for head in call.heads:
                    head.loss = None
                # Logits that went into no loss are sure to be read, and so count against the limit.
                for tensor in tensors_among(result) if call.heads and not call.unchunked else ():
                    if isinstance(tensor, Deferred):
                        computed(tensor)
            return result
        finally:
            attach.running.reset(token)
            self.planner.breaks |= notes.graph_breaks(breaks) if call.means is Means.WHOLE else {}

    def _finish(self, call: StepCall, result: Any) -> None:
        """Plan for the calls to come, and have this one's backward fit."""
        results = tensors_among(result)
        outcome = self._outcome(call, call.trace.finished(results))
        nodes = [node for node, _ in backward.edges_of(results)]
        with self._lock:
            lowest = self.planner.settle(outcome, call, trains=bool(nodes))
            self.wants_inductor |= call.wants_inductor
            self._eager_cost += lowest.cost if nodes else 0
            if not any(
                x.signature.covers(call.signature) and x.plain is not None for x in self._seen
            ):
                as_it_is = call.means is Means.EAGER and not (call.heads or outcome.has_lowered)
                plain = (
                    self.planner.judged(outcome.as_run()).used()
                    if as_it_is and self.regions.goal == "run"
                    else None
                )
                seen = _Seen(
                    call.signature, call.means, lowest.used(), plain, outcome.traced.varies
                )
                others = (x for x in self._seen[-_MOST_SEEN:] if x.signature != call.signature)
                self._seen = [*others, seen]
        if call.is_limited:
            call.account.close(nodes)

    def _outcome(self, call: StepCall, traced: Traced) -> Outcome:
        outcome = Outcome.of(
            traced, call.account, call.means is not Means.EAGER, self.options.consumed
        )
        batch = next(iter(call.signature.sizes), None)
        return replace(outcome, batch=batch, chunks=call.chunks, unchunked=call.unchunked)

    # Refuse

    def rehearse(self, means: Means | None, args: Any, kwargs: Any, device: str = "cpu") -> Outcome:
        """Run the step on fake tensors, which takes no memory and changes nothing."""
        assert self.model is not None and self.regions.goal != "run"
        with on_fakes(self.model, args, kwargs, device) as (args, kwargs):
            self.limits.holdings.refresh()
            signature = self._signature(args, kwargs, None)
            means = self._ladder(signature, None)[0] if means is None else means
            self.regions.find()
            account = self.limits.open(means, (args, kwargs), signature.volume)
            call = StepCall(
                self.regions, means, account, signature, *self.planner.assignments_for(signature)
            )
            result = self._forward(call, self.model, args, kwargs, None)
            return self._outcome(call, call.trace.finished(tensors_among(result)))

    def _refuse(self, refusals: list[Refusal], args: Any, kwargs: Any) -> NoReturn:
        if not refusals:
            raise InputError("budget= is for a whole step: call the model that was enabled")
        if not any(x.is_whole_step for x in refusals) and (
            whole := self._rehearsed(refusals[0].means, args, kwargs)
        ):
            refusals = [whole]
        best = min(refusals, key=lambda x: (not x.is_whole_step, x.report.lowest_bytes or 2**62))
        raise self.planner.refused(best, self.limits.holdings.has_optimizer) from None

    def _rehearsed(self, means: Means, args: Any, kwargs: Any) -> Refusal | None:
        """What the whole of a call that was cut short would have taken, if it runs on fakes."""
        settings, blocks = self.planner.settings, self.regions.blocks
        twin = Driver(self.model, self.options, settings, [], self.keywords, blocks, "count")
        twin.limits.room, twin.regions.options = self.limits.room, self.regions.options
        twin.regions.entry = self.regions.entry
        try:
            refusal = twin.planner.lowest_refusal(twin.rehearse(means, args, kwargs), means)
        except Exception:  # whatever keeps the model from running on fakes, the refusal stands
            return None
        return refusal if refusal.report.peak_bytes is None else None


class _Unplanned(NamedTuple):
    """In place of a `StepCall`, while the model runs as it is."""

    regions: Regions

    def intercept(self, attachment: attach.Attachment, args: Any, kwargs: dict[str, Any]) -> Any:
        own = attachment.source in self.regions.attachments
        return attachment.original(*args, **kwargs) if own else NotImplemented


class _BreaksAtMask(BaseException):
    """Ends the tracing of a call, before any of it has run, so that it can be traced further."""


def _run_region(region: Any, regions: Callable[[], Regions | None], *arguments: Any) -> Any:
    call = attach.running.get()
    # DDP runs a graph while it compiles the next.
    if (
        not isinstance(call, StepCall)
        or call.regions is not regions()
        or region.first.plan is None
        or compat.is_tracing()
    ):
        return region.first.code(*arguments)
    return call.traced(region, arguments)


def _undo(state: State | None, call: StepCall, regions: Regions) -> bool:
    """Take back what a refused call did. One rank alone cannot run a collective again."""
    if state is None or state.obstacle or regions.is_distributed or call.account.has_exchanged:
        return False
    if call.account.has_overwritten or state.changed():
        return False
    state.restore()
    return True
