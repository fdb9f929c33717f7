"""What a plan does: its score, the buffers at its peak, and the fate of each op's results."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from acsolve.analysis.costly import candidates
from acsolve.core.errors import InputError
from acsolve.core.graph import Graph
from acsolve.core.simulate import Lifetime, Simulation, simulate

Fate = Literal["saved", "recomputed", "pinned"]


@dataclass(frozen=True)
class Decision:
    """What a plan does with one op, and why."""

    op: int
    fate: Fate
    size: int  # the bytes that are saved of its results; for a recomputed op, that it writes
    extra_runs: int
    reason: str


def score_recorded(graph: Graph) -> Simulation:
    """The plan that the graph's trace recorded, judged as any other."""
    if graph.recorded is None:
        raise InputError(f"graph {graph.name!r} has no recorded plan")
    return simulate(graph, graph.recorded.schedule, graph.recorded.transfers)


def alive_at_peak(graph: Graph, seen: Simulation) -> list[Lifetime]:
    """The copies of buffers that make up the peak, the largest first."""
    alive = (copy for copy in seen.lifetimes if copy.start <= seen.peak_step <= copy.end)
    return sorted(alive, key=lambda copy: -graph.buffers[copy.buffer].size)


def decisions(graph: Graph, schedule: Sequence[int]) -> list[Decision]:
    """The ops that are pinned, run again or have a result saved, in the graph's order."""
    seen, runs = simulate(graph, schedule), Counter(schedule)
    turn = -1 if graph.boundary is None else schedule.index(graph.boundary)
    held_for: dict[int, str] = {}  # for each op, the last reader of a result that is saved
    rerun_for: dict[int, str] = {}  # and of its last run
    for buffer, start, end in seen.lifetimes:
        reader = "backward" if graph.partial else graph.ops[schedule[end]].name
        if buffer in seen.saved and start < turn:
            held_for[schedule[start]] = "backward" if graph.buffers[buffer].kept else reader
        if end > start:
            rerun_for[schedule[start]] = reader
    # Of a partial graph, only the candidates have a size and a cost to decide about.
    known = sorted(c.op for c in candidates(graph)) if graph.partial else range(len(graph.ops))
    whole = "the candidates' runtime" if graph.partial else "the step"
    found = []
    for index in known:
        op, again = graph.ops[index], runs[index] - 1
        size = sum(graph.buffers[buffer].size for buffer in op.writes if buffer in seen.saved)
        share = f"{op.cost / (graph.base_cost or 1):.2%} of {whole}"
        if op.pinned and index != graph.boundary:
            found.append(Decision(index, "pinned", size, 0, op.pinned))
        elif index in held_for:
            why = f"running it again would take its inputs and {share}"
            if index > (graph.boundary or 0):
                why = "it belongs to backward, but runs early so that its inputs can go"
            found.append(
                Decision(index, "saved", size, again, f"{held_for[index]} reads it; {why}")
            )
        elif again:
            size = sum(graph.buffers[buffer].size for buffer in op.writes)
            reason = f"{rerun_for.get(index, 'nothing')} reads it; running it again takes {share}"
            found.append(Decision(index, "recomputed", size, again, reason))
    return found
