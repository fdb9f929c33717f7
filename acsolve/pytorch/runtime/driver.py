"""The driver: the one loop that runs a step under its limit, by the plainest means that fits.

What is learned over a step's life is in its `Regions`, `Planner` and `History`. A call's own state
is in a `StepCall`, and after forward in an `Account`.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import fx, nn

from acsolve.core.errors import InputError
from acsolve.core.step import UNCOMPILED
from acsolve.planning.options import Options
from acsolve.planning.report import StepReport
from acsolve.pytorch import compat
from acsolve.pytorch.capture import dynamic
from acsolve.pytorch.capture.dynamo import Code, Origin, traced_call
from acsolve.pytorch.capture.fake import on_fakes
from acsolve.pytorch.regions import backward, finding
from acsolve.pytorch.regions.compat import under_transform
from acsolve.pytorch.regions.signature import Signature, tensors_among
from acsolve.pytorch.regions.state import Modes, State
from acsolve.pytorch.runtime import attach, notes
from acsolve.pytorch.runtime.account import Overflow
from acsolve.pytorch.runtime.attach import Attachment, Role
from acsolve.pytorch.runtime.call import StepCall
from acsolve.pytorch.runtime.ladder import History, Rung, is_skipped, rungs
from acsolve.pytorch.runtime.limits import Limits
from acsolve.pytorch.runtime.outcome import Outcome
from acsolve.pytorch.runtime.planner import Planner, Refusal
from acsolve.pytorch.runtime.regions import Goal, Means, Regions

_WORTH_COMPILING = 30e9  # nanoseconds of eager training, by the cost model: about a compilation's


class _Asked(NamedTuple):
    """One call of the step, as the user made it."""

    function: Code
    args: Sequence[Any]
    kwargs: dict[str, Any]
    signature: Signature
    through: Attachment | None  # the module of an enabled model that was called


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
        self.regions = Regions(model, options, blocks, keywords, self.compile_graph, goal)
        self.limits, self.planner = Limits(model, options), Planner(self.regions, settings)
        self.wants_inductor = False  # whether the user has asked for compilation
        self._history, self._lock = History(), threading.RLock()
        self._eager_cost = 0.0  # of all the steps so far
        self._may_be_lazy = True

    @property
    def report(self) -> StepReport | None:
        """Of the latest call that trained, or was refused."""
        return self.planner.report

    def __call__(
        self, args: Sequence[Any], kwargs: dict[str, Any], through: Attachment | None = None
    ) -> Any:
        """Run the step once: its model, or the module that the user has called it `through`."""
        asked, is_lazy, self._may_be_lazy = (
            self._asked(args, kwargs, through),
            self._is_lazy(),
            False,
        )
        if under_transform() or self.keywords.get("disable") or is_lazy:
            return self.as_it_is(asked.function, args, kwargs)
        if (result := self._with_room_to_spare(asked)) is not NotImplemented:
            return result
        ladder, refusals = self._ladder(asked), list[Refusal]()
        for place, rung in enumerate(ladder):
            if is_skipped(rung, [x.is_narrow for x in refusals]):
                continue
            try:
                with self.limits.room.forgiving(Refusal):
                    result = self._attempt(rung, asked)
            except Refusal as refusal:
                refusals.append(refusal.with_traceback(None))
                if not refusal.is_undone or refusal.is_hopeless:
                    break
            else:
                self._history.note_failures(asked.signature, ladder[:place])
                return result
        return self._refuse(refusals, asked)

    def as_it_is(self, function: Code, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with attach.while_running(_Unplanned(self.regions)):
            return function(*args, **kwargs)

    def compile_graph(self, module: fx.GraphModule, inputs: Sequence[Any], origin: Origin) -> Code:
        """Dynamo's back end. The code that it gives asks the running call for a plan."""
        call = attach.running.get()
        call = call if isinstance(call, StepCall) else None
        if origin.stops_at_mask and call and self.regions.may_trace_masks(not self._history):
            raise _BreaksAtMask
        account = call.account if call else self.limits.open(Rung(Means.WHOLE), inputs, 0)
        if call is None and self.regions.goal == "run":
            with compat.unset_fake_temporarily():
                account.open()  # it was left closed, as for any call on fake tensors
        region = self.planner.start(module, inputs, origin, account, call.largest if call else {})
        return partial(_run_region, region, weakref.ref(self.regions))

    def rehearse(self, rung: Rung | None, args: Any, kwargs: Any, device: str = "cpu") -> Outcome:
        """Run the step on fake tensors, which takes no memory and changes nothing."""
        assert self.model is not None and self.regions.goal != "run"
        with on_fakes(self.model, args, kwargs, device) as (args, kwargs):
            if any(weight.is_meta for weight in self.limits.holdings.weights):
                self.limits.holdings.refresh()  # to find them on the device that they stand for
            ladder = self._ladder(asked := self._asked(args, kwargs, None))
            call = self._open(rung or ladder[0], asked)
            return call.outcome(tensors_among(self._forward(call, asked)))

    # Choose the means

    def _asked(
        self, args: Sequence[Any], kwargs: dict[str, Any], through: Attachment | None
    ) -> _Asked:
        function = self.model if through is None else through.called
        assert function is not None
        weights = self.limits.holdings.weights
        fresh = [x.grad is None for x in weights if x.requires_grad and x.is_leaf]
        entry = (
            (id(through.source), through.module.training)
            if through
            else getattr(self.model, "training", None)
        )
        signature = Signature.of((args, kwargs), entry, Modes.now(), len(fresh), any(fresh))
        return _Asked(function, args, kwargs, signature, through)

    def _is_lazy(self) -> bool:
        """Whether this is the first call, and it is to give some weights their sizes."""
        return self._may_be_lazy and any(map(nn.parameter.is_lazy, self.limits.holdings.weights))

    def _with_room_to_spare(self, asked: _Asked) -> Any:
        """The result of the model as it is, or NotImplemented if it may not have the room."""
        is_watched = self.regions.is_streaming or (
            self.wants_inductor and self.options.backend == "auto"
        )
        if is_watched or (needs := self._history.as_it_is(asked.signature)) is None:
            return NotImplemented
        account = self.limits.open_if_ample(
            *needs, (asked.args, asked.kwargs), asked.signature.volume
        )
        if account is None:
            return NotImplemented
        result = self.as_it_is(asked.function, asked.args, asked.kwargs)
        account.close(node for node, _ in backward.edges_of(tensors_among(result)))
        return result

    def _ladder(self, asked: _Asked) -> list[Rung]:
        with self._lock:
            self.regions.find()
        # Ranks that keep one order must change together, whatever their steps have cost.
        is_due = self._eager_cost > (0 if self.regions.keeps_order else _WORTH_COMPILING)
        if self.wants_inductor and self.options.backend == "auto" and is_due:
            self.regions.compile_from_now_on()
        is_root = asked.through is None or asked.through.role is Role.ROOT
        on_card = self.limits.holdings.device((asked.args, asked.kwargs)).type == "cuda"
        return self._history.worth_trying(
            rungs(self.options, self.regions, is_root, on_card), asked.signature
        )

    # Run

    def _attempt(self, rung: Rung, asked: _Asked, tries: int = 2) -> Any:
        """If the call is refused, it is undone if it can be, so that it may be made again."""
        if not self._history.knows(asked.signature):
            self.limits.holdings.refresh()
        with self._lock:  # before its state is noted, which an undo would put back
            self.regions.detach() if rung.means is Means.WHOLE else self.regions.find()
        call = self._open(rung, asked)
        self._history.capacity = call.account.capacity()
        is_sure = not call.account.others() and self._history.is_sure_to_fit(asked.signature, rung)
        state = None if is_sure else State([self.model, *asked[:3]], [call.device])
        if state:
            call.account.state = weakref.ref(state)
        try:
            self.limits.require_room(call.account)
            return self._finish(
                call, rung, self._forward(call, asked), state if tries > 1 else None
            )
        except _BreaksAtMask:
            self.regions.traces_masks = True
            return self._attempt(rung, asked)
        except Overflow as overflow:
            refusal = self.planner.cut_short(call.outcome([]), overflow, rung.means)
        except torch.OutOfMemoryError:  # between regions, where no more could be freed
            if not (call.is_limited and call.can_undo(state)):
                raise
            full = Overflow(call.account.capacity() + 1, UNCOMPILED)
            refusal = self.planner.cut_short(call.outcome([]), full, rung.means)
        except Refusal as found:
            refusal = found.with_traceback(None)
        refusal.is_undone = call.undo(state)
        del call, state
        placement = self.regions.placement
        if (
            tries > 1
            and refusal.is_undone
            and (refusal.may_fit_now or (placement and placement.send_out()))
        ):
            return self._attempt(rung, asked, tries - 1)
        raise refusal

    def _open(self, rung: Rung, asked: _Asked) -> StepCall:
        signature = asked.signature
        account = self.limits.open(rung, (asked.args, asked.kwargs), signature.volume, self.regions)
        # Calls that wait together under "min" would each fill what one alone cannot do without.
        holds_least = self.options.limit.lowest and account.room.most_pending > 1
        if account.cap is None and not holds_least:
            account.cap = self.planner.cap_for(signature)
        return StepCall(self.regions, rung.means, account, signature, *self.planner.assignments())

    def _forward(self, call: StepCall, asked: _Asked) -> Any:
        function, args, kwargs, _, through = asked
        breaks, is_whole = len(compat.graph_breaks()), call.means is Means.WHOLE
        if is_whole:
            named = self.largest if torch.is_grad_enabled() else []
            call.largest = dynamic.named_sizes((args, kwargs), named)
            root: Any = through.module if through else self.model if self.regions.entry else None
            compiled = self.regions.whole(root, self.limits.holdings.modules, call.account.size)
            function = partial(traced_call, compiled, self.regions.traces_masks)
        try:
            with attach.while_running(call):
                return call.run(function, args, kwargs)
        finally:
            self.planner.breaks |= notes.graph_breaks(breaks) if is_whole else {}

    def _finish(self, call: StepCall, rung: Rung, result: Any, state: State | None) -> Any:
        """Plan for the calls to come, and have this one's backward fit, or else undo it."""
        results, signature = tensors_among(result), call.signature
        outcome, nodes = call.outcome(results), [node for node, _ in backward.edges_of(results)]
        with self._lock:
            floor = self.planner.settle(outcome, call, bool(nodes), call.can_undo(state))
            self.wants_inductor |= call.wants_inductor
            self._eager_cost += floor.cost if nodes else 0
            self.limits.room.step_cost = floor.cost * (self.options.cost != "flops")
            if not self._history.knows_as_it_is(signature):
                is_plain = rung.means is Means.EAGER and not (call.heads or outcome.has_lowered)
                plain = self.planner.judged(outcome.as_run()).used() if is_plain else None
                self._history.note_fit(signature, rung, floor.used(), plain, outcome.traced.varies)
            if nodes and self.regions.placement:
                self.regions.placement.note(outcome.demand(floor, call.account))
        if call.is_limited:
            call.account.close(nodes)
        return result

    # Refuse

    def _refuse(self, refusals: list[Refusal], asked: _Asked) -> NoReturn:
        if not any(x.is_whole_step for x in refusals) and (
            whole := self._rehearsed(refusals[0].means, asked)
        ):
            refusals = [whole]
        best = min(refusals, key=lambda x: (not x.is_whole_step, x.report.lowest_bytes or 2**62))
        holdings = self.limits.holdings
        device = holdings.device((asked.args, asked.kwargs))
        unstepped = holdings.without_optimizer(device)
        raise self.planner.refused(best, unstepped, device.type == "cuda") from None

    def _rehearsed(self, means: Means, asked: _Asked) -> Refusal | None:
        """What the whole of a call that was cut short would have taken, if it runs on fakes."""
        is_auto = self.limits.room.is_auto
        is_part = asked.through and asked.through.module is not self.model
        # An engine would remember the fake weights that it had gathered. A cache that is out of
        # reach may keep a fake too, so this is risked only to correct a limit that the user named.
        if self.regions.placement or self.regions.is_distributed or is_part or is_auto:
            return None
        settings, blocks = self.planner.settings, self.regions.blocks
        twin = Driver(self.model, self.options, settings, [], self.keywords, blocks, "count")
        twin.limits.room, twin.regions.entry = self.limits.room, self.regions.entry
        try:
            outcome = twin.rehearse(Rung(means), asked.args, asked.kwargs)
            refusal = twin.planner.lowest_refusal(outcome, means)
        except Exception:  # whatever keeps the model from running on fakes, the refusal stands
            return None
        finally:
            twin.limits.close()
        return refusal if refusal.report.peak_bytes is None else None


class _Unplanned(NamedTuple):
    """In place of a `StepCall`, while the model runs as it is."""

    regions: Regions
    unmetered: Any = nullcontext

    def owns(self, attachment: Attachment) -> bool:
        return attachment.source in self.regions.attachments

    def intercept(self, attachment: Attachment, args: Any, kwargs: dict[str, Any], *_: Any) -> Any:
        return attachment.original(*args, **kwargs)


class _BreaksAtMask(BaseException):
    """Ends the tracing of a call, before any of it has run, so that it can be traced further."""


def _run_region(region: Any, regions: Callable[[], Regions | None], *arguments: Any) -> Any:
    call = attach.running.get()
    is_ours = isinstance(call, StepCall) and call.regions is regions()
    # DDP runs a graph while it compiles the next.
    if not is_ours or region.first.plan is None or compat.is_tracing():
        return region.first.code(*arguments)
    return call.traced(region, arguments)  # type: ignore[union-attr]
