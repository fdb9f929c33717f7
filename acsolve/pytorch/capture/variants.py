"""What the planner is told of a joint graph: its variants, with no torch in them."""

from dataclasses import replace
from functools import cache

from acsolve.core.graph import Graph
from acsolve.core.step import Ports
from acsolve.planning.options import Options
from acsolve.planning.variants import Offer, Region, Splits, Variant, Variants
from acsolve.pytorch.capture.joint import Joint
from acsolve.pytorch.extraction.sinks import with_sinks
from acsolve.pytorch.fx.values import UNBOUNDED_SIZE, Sizes
from acsolve.pytorch.offload.link import with_link
from acsolve.pytorch.rewrites import REWRITES
from acsolve.pytorch.rewrites.contract import Rewritten, declining

_MOST_CHUNKS = 256
_MOST_ROUNDS = 1024  # of a loop inside the micro-batches' loop, over all of those


def variants_of(
    joint: Joint,
    options: Options,
    sizes: Sizes,
    probing: bool = True,
    freed: frozenset[int] = frozenset(),
    most: int = _MOST_CHUNKS,
) -> Variants:
    """The variants that `options` allow, where the symbols of dynamic shapes have these `sizes`.

    The gradients of the inputs at the places `freed` take no memory once they are complete.
    No loop has more than `most` rounds.
    """

    @cache
    def lower(variant: Variant) -> tuple[Graph, Ports]:
        found = joint.extraction(variant, sizes, probing)
        found, _ = with_sinks(found, freed, freed, options.consumed)
        offloads = options.offload is not None and joint.origin.whole and joint.origin.trains
        graph = with_link(found, options.offload) if options.offload and offloads else found.graph
        return graph, Ports(found.inputs, found.results, found.gradients)

    limit, chunk = options.limit, options.chunk
    counts, declined, chunked, warnings = [1], tuple[str, ...](), tuple[str, ...](), list[str]()
    if chunk not in (False, 1) and (chunk != "auto" or limit.kind == "peak"):
        _, loss = joint.rewritten(Variant(chunks=2))
        # The advice on what was declined is about a loss, which a block does not have.
        declined = () if joint.origin.is_block else loss.declined
        chunked = tuple(split.label for split in loss.splits)
        if loss.splits:
            rows = max(split.most for split in loss.splits)
            counts = _doubling(rows, most) if chunk == "auto" else [int(chunk)]
        elif chunk != "auto":
            warnings += (f"chunk={chunk} is declined: {note}" for note in declined)
            declined = () if declined else ("nothing in this graph is worth chunking",)
    if joint.shapes.unbounded and limit.size is not None:
        warnings.append(
            f"the size of {joint.shapes.unbounded[0]} depends on data, so the limit holds only "
            f"while it is at most {UNBOUNDED_SIZE}: bound it with torch._check"
        )
    rewrites = chunk == "auto" and limit.kind == "peak"
    masks = joint.rewritten(Variant(unmasked=True))[1] if rewrites else Rewritten()
    variants = Variants(
        lower,
        tuple(counts),
        fused=joint.fused,
        trains=joint.origin.trains,
        sizes=sizes,
        relations=joint.shapes.relations,
        budget_range=lambda variant: joint.ranged_graph(variant.chunks, sizes).budget_range,
        regional_budget=None if options.shared else joint.regional_budget,
        chunked=chunked,
        declined=declined + masks.declined,
        warnings=tuple(warnings),
        freed=freed,
        splits=_splits(joint, options, sizes, most) if rewrites else None,
        # Even where memory is ample, since a kernel that is told so skips half of its work.
        form=Variant(unmasked=masks.graph is not None),
    )
    return variants if joint.origin.whole else variants.among_others()


def _splits(joint: Joint, options: Options, sizes: Sizes, most: int) -> Splits:
    failures: list[str] = []  # of the bodies that were asked for

    def batches() -> Offer:
        origin = joint.origin
        if joint.totals or origin.is_block or not (origin.trains and options.micro_batches):
            return Offer()
        _, found = joint.rewritten(Variant(batches=2))
        regions = (Region(label, _batch_counts(rows)) for label, rows, _ in found.splits)
        return Offer(tuple(regions), (*found.declined, *failures))

    def tiles(whole_blocks: bool) -> Offer:
        _, found = joint.rewritten(Variant(tiles=(2,), whole_blocks=whole_blocks))
        regions = (
            Region(s.label, tuple(_doubling(s.most, most)[1:]), s.bytes) for s in found.splits
        )
        return Offer(tuple(regions), found.declined)

    @cache
    def body(count: int) -> Variants | None:
        # A round is over before a copy could pay, and its loop has no place for one.
        inside, rounds = replace(options, offload=None), min(most, _MOST_ROUNDS // count)
        with declining(REWRITES[-1].refusal, failures):
            one = joint.body(count)
            variants = variants_of(one, inside, one.own_sizes(sizes), most=rounds)
            variants.graph(variants.plainest)
            return variants
        return None

    return Splits(cache(tiles), batches, body)


def _batch_counts(rows: int) -> tuple[int, ...]:
    """Rising counts, 1.5 to 2 times apart. Divisors are preferred, as their sizes are static."""
    counts = [-(-rows // -(-rows // _MOST_CHUNKS))]
    while (last := counts[0]) > 2:
        near = range(max(2, last // 2), 2 * last // 3 + 1)
        uneven = -(-rows // -(-rows // near[0]))  # the fewest rounds with that many rows in each
        counts.insert(0, next((n for n in reversed(near) if rows % n == 0), uneven))
    return tuple(counts)


def _doubling(rows: int, most: int) -> list[int]:
    """1, 2, 4 and so on, up to one chunk for each row."""
    most = min(rows, most)
    return [min(2**power, most) for power in range((most - 1).bit_length() + 1)]
