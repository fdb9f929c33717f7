"""What a step tells its user when it does not run as asked, each time with what to change."""

from collections import Counter
from pathlib import PurePath

from acsolve.planning.report import StepReport
from acsolve.pytorch import compat
from acsolve.pytorch.runtime.outcome import EagerVisit, Outcome, TracedVisit

UNCOMPILED = "some memory is in code that PyTorch does not compile, and cannot be recomputed"
NOTHING_COMPILED = (
    "PyTorch compiled no training graph of this step, so nothing is planned: look for its "
    "recompile limit or a disabled compiler, with TORCH_LOGS=recompiles,graph_breaks"
)
KEEPS_GROWING = (
    "the inputs keep growing, and the limit leaves no room to plan ahead, so each larger one is "
    "planned anew: name the largest with largest= to plan once"
)
CALL_AGAIN = (
    "this call ran under plans that were made before all of it was known, and could not be undone; "
    "new ones fit, so call the step again"
)
RANKS_STAY_EAGER = (
    "one rank cannot start to trace its blocks without the others: backend='aot_eager' traces "
    "them on every rank, and may need less"
)
CUT_SHORT = "the call was stopped before it went over the limit, so its later parts are not counted"
# accelerate, and on a card Lightning, look for these words when they search for a batch size.
RUNS_OUT = "within this limit, {} would run out of memory."
FORWARD_REPLACED = (
    "this call ran with no plan and no limit, because the compiled module's forward was replaced, "
    "as TRL's trainers do: use acsolve.enable(model), which plans whatever forward the model has"
)
BACKEND_SEES_NO_STEP = (
    "a backend cannot see a whole step with graph breaks, so each graph gets its lowest plan and "
    "the limit is not checked for their sum: use acsolve.compile"
)

_FRESH_GRADIENTS = (
    "fresh gradients count against a peak: they do not if `.grad` exists before the step, as after "
    "zero_grad(set_to_none=False), or with gradients='consumed', and memory= counts them only once"
)
_FIXED = ("weights", "gradients", "optimizer state", "optimizer temporaries")
_SMALLER_STATE = (
    "the weights, their gradients and the optimizer's state take {}, whatever the batch: "
    "train fewer weights, as with LoRA, keep them in fewer bits, or shard them with FSDP2"
)
_SMALLER_BATCH = "to fit, lower the batch size and accumulate gradients, or shorten the sequences"
_NO_OPTIMIZER = (
    "no optimizer has stepped yet, so its state is not in that figure: AdamW's would add {}"
)


def of_regions(outcome: Outcome, backend: str) -> list[str]:
    """How a step's calls ran."""
    eager = Counter(x.name for x in outcome.visits if isinstance(x, EagerVisit))
    blocks = (x for x in outcome.visits if isinstance(x, TracedVisit) and x.region.origin.is_block)
    found = {"run eagerly": eager, f"traced for {backend}": Counter(x.name for x in blocks)}
    listed = [
        f"{', '.join(f'{n} x {name}' for name, n in calls.items())} {how}"
        for how, calls in found.items()
        if calls
    ]
    return [f"planned block by block: {'; '.join(listed)}"] * bool(listed)


def advice(report: StepReport, unstepped: int) -> list[str]:
    """What could make a refused step fit. `unstepped` bytes of weights have no optimizer yet."""
    if report.limit.kind != "peak" or report.limit_bytes is None:
        return []
    parts = dict(report.peak_parts)
    if not report.limit.whole:
        return [_FRESH_GRADIENTS] * (max(parts, key=parts.__getitem__, default="") == "gradients")
    resident = report.resident
    fixed = max(
        sum(parts.get(name, 0) for name in _FIXED),
        resident.total - resident.inputs - resident.other + resident.after,
    )
    lines = [
        _SMALLER_STATE.format(report.limit.format(fixed))
        if fixed > report.limit_bytes
        else _SMALLER_BATCH
    ]
    return lines + [_NO_OPTIMIZER.format(report.limit.format(2 * unstepped))] * bool(unstepped)


def graph_breaks(start: int) -> dict[str, None]:
    """A line for each graph break that Dynamo has met since it had met `start` of them."""
    lines = []
    for found in compat.graph_breaks()[start:]:
        cause = str(found.reason).strip().partition("\n")[0]
        frames = found.user_stack[-1:]
        place = "".join(f" at {PurePath(frame.filename).name}:{frame.lineno}" for frame in frames)
        lines.append(f"graph break{place}, across which nothing is recomputed or chunked: {cause}")
    return dict.fromkeys(lines)
