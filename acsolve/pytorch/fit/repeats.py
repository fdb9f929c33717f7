"""A rehearsal that runs one block of each kind, and only notes that the others would run."""

from collections import Counter
from collections.abc import Hashable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from acsolve.pytorch import compat
from acsolve.pytorch.capture.fake import on_fakes
from acsolve.pytorch.fit.job import Job
from acsolve.pytorch.fx.values import Layout
from acsolve.pytorch.regions.calls import RegionCall
from acsolve.pytorch.regions.signature import Signature, tensors_among
from acsolve.pytorch.regions.storages import GATHERED
from acsolve.pytorch.runtime import attach
from acsolve.pytorch.runtime.attach import Attachment
from acsolve.pytorch.runtime.call import StepCall
from acsolve.pytorch.runtime.driver import Driver
from acsolve.pytorch.runtime.ladder import Rung
from acsolve.pytorch.runtime.outcome import EagerVisit, Outcome, Visit
from acsolve.pytorch.runtime.regions import Means

_SETTINGS = (bool, float, str, type(None))  # a module's integers may be only its place in a stack


class Rehearsed(NamedTuple):
    outcome: Outcome
    movable: tuple[int, ...]  # for each call, the bytes of its inputs that could wait on the host


def rehearsed(job: Job, size: int, means: Means, is_stock: bool = False) -> Rehearsed:
    """The step as the runtime would run it by these means, on fake tensors.

    A stock step has whole logits, and its caller keeps only the loss, as trainers do.
    """
    chunk = False if is_stock else job.options.chunk
    options = replace(job.options, optimizers=(), backend="aot_eager", chunk=chunk)
    blocks = job.request.blocks or "auto"
    driver = Driver(job.model, options, {}, [], {"dynamic": False}, blocks, "count")
    if isinstance(job.model, nn.Module) and (enabled := attach.enabled_step(job.model)):
        driver.regions.entry = enabled.enter  # so that this rehearsal owns its calls
    with job.rehearsing(), on_fakes(job.model, *job.inputs(size), job.traced_on) as arguments:
        driver.limits.holdings.refresh()
        driver.regions.find()
        account = driver.limits.open(Rung(means), arguments, 0)
        if job.gpus > 1:
            inside = {x for block in driver.regions.blocks_found for x in block.parameters()}
            for weight in driver.limits.holdings.weights:
                vars(weight)[GATHERED] = weight.nbytes // (job.gpus if weight in inside else 1)
        account.cap = max(1, job.limit - job.resident().total)
        signature, plans = Signature.of(arguments), driver.planner.assignments()
        call = _Repeating(driver.regions, means, account, signature, *plans)
        with attach.while_running(call):
            with job.around_forward():
                results = tensors_among(call.run(job.model, *arguments))
            results = [x for x in results if is_stock and x.numel() == 1] or results
            outcome = call.outcome(results)
    driver.limits.close()
    uses = Counter(key for taken in call.taken.values() for key in taken)
    own = (call.taken.get(visit, {}).items() for visit in outcome.visits)
    return Rehearsed(outcome, tuple(sum(n for key, n in x if uses[key] == 1) for x in own))


class _Known(NamedTuple):
    """The first call of its kind. It holds no tensor, so that each is freed when it would be."""

    visit: Visit
    arguments: list[int | None]  # the region's, by place among the block's tensors
    results: list[int | None]  # and among those that it returns
    made: list[tuple[Layout, bool]]  # each of those, and whether it needs a gradient
    leaves: list[Any]  # of its result, with `Tensor` in place of each tensor
    structure: Any


class _Repeating(StepCall):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.taken: dict[Visit, dict[StorageWeakRef, int]] = {}  # the bytes of each activation
        self._known: dict[Hashable, _Known] = {}
        self._noted: list[tuple[Visit, list[int | None], list[int | None]]] = []
        self._copies: list[tuple[Visit, Visit]] = []  # each with the visit that it repeats

    def _reclaim(self) -> None:
        super()._reclaim()
        for visit, first in self._copies:
            if isinstance(visit, EagerVisit) and isinstance(first, EagerVisit):
                visit.profile, visit.excess = first.profile, first.excess

    def _block(self, attachment: Attachment, args: Any, kwargs: dict[str, Any]) -> Any:
        block, given = attachment.module, tensors_among((args, kwargs))
        tensors = [*given, *block.parameters(), *block.buffers()]
        self._noted = []
        if known := self._known.get(kind := _kind(block, args, kwargs, tensors)):
            result = self._repeat(known, tensors)
        else:
            result = super()._block(attachment, args, kwargs)
            self._remember(kind, tensors, result)
        for visit, _, _ in self._noted[:1]:
            inputs = (x.untyped_storage() for x in given if x.grad_fn)
            self.taken[visit] = {StorageWeakRef(x): x.nbytes() for x in inputs}
        return result

    def _note(
        self,
        visit: Visit,
        call: RegionCall | None,
        arguments: Sequence[Any],
        results: Sequence[Any],
    ) -> None:
        super()._note(visit, call, arguments, results)
        self._noted.append((visit, _identities(arguments), _identities(results)))

    def _remember(self, kind: Hashable, tensors: list[Tensor], result: Any) -> None:
        """Only a block that is one region, and has no tensors but those that can be seen here."""
        leaves, structure = compat.tree_flatten(result)
        made = [x for x in leaves if isinstance(x, Tensor)]
        places, returned = ({id(x): i for i, x in enumerate(xs)} for xs in (tensors, made))
        if len(self._noted) != 1 or not places.keys().isdisjoint(returned):
            return
        visit, arguments, results = self._noted[0]
        if set(arguments) <= {None, *places} and set(results) <= {None, *returned}:
            self._known[kind] = _Known(
                visit,
                [places.get(key or 0) for key in arguments],
                [returned.get(key or 0) for key in results],
                [(Layout.of(x), x.requires_grad) for x in made],
                [Tensor if isinstance(x, Tensor) else x for x in leaves],
                structure,
            )

    def _repeat(self, known: _Known, tensors: list[Tensor]) -> Any:
        with self.trace.paused():
            made = _Blank.apply(known.made, *tensors)  # type: ignore[no-untyped-call]
            arguments = [None if place is None else tensors[place] for place in known.arguments]
            results = [None if place is None else made[place] for place in known.results]
            self._note(visit := copy(known.visit), None, arguments, results)
            self._copies.append((visit, known.visit))
        rest = iter(made)
        return known.structure.unflatten([next(rest) if x is Tensor else x for x in known.leaves])


class _Blank(torch.autograd.Function):
    """Results like a block's, by which autograd's graph leads to its inputs."""

    @staticmethod
    def forward(context: Any, made: list[tuple[Layout, bool]], *inputs: Tensor) -> Any:
        results = tuple(layout.empty() for layout, _ in made)
        constant = (x for x, (_, trains) in zip(results, made, strict=True) if not trains)
        context.mark_non_differentiable(*constant)
        context.save_for_backward(*inputs)
        return results


def _identities(values: Sequence[Any]) -> list[int | None]:
    return [id(x) if isinstance(x, Tensor) else None for x in values]


def _kind(block: nn.Module, args: Any, kwargs: Any, tensors: list[Tensor]) -> Hashable:
    """Equal for calls that take the same memory."""
    others = (x for x in compat.tree_leaves((args, kwargs)) if isinstance(x, (int, *_SETTINGS)))
    modules = (
        (type(module), *(x for x in vars(module).values() if isinstance(x, _SETTINGS)))
        for module in block.modules()
    )
    layouts = ((x.shape, x.stride(), x.dtype, x.requires_grad) for x in tensors)
    kind: tuple[Any, ...] = (torch.is_grad_enabled(), *kwargs, *others, *modules, *layouts)
    return kind
