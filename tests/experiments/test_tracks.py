"""The graphs that the benchmark's tracks make from a captured step."""

import pytest

from acsolve import Buffer, Graph, Op, ScheduleError, simulate
from experiments.corpus import tracks

STEP = Graph(
    (
        Op("mm", (0,), (1,), 10),
        Op("boundary", (1,), (2,), pinned="caller"),
        Op("to_weight", (1, 2), (3,), 10),
        Op("to_input", (0, 2), (4,), 10),
    ),
    (
        Buffer("w", 800, "parameter"),
        *(Buffer(name, 1) for name in ("y", "dy")),
        Buffer("dw", 800, kept=True),
        Buffer("dx", 50),
    ),
    boundary=1,
)


def test_a_gradient_is_freed_once_it_is_made():
    assert simulate(tracks.accumulating(STEP), range(4)).memory == (1, 2, 802, 51)


def test_a_fixed_order_allows_repeats_and_no_swap():
    graph = tracks.in_fixed_order(STEP)
    assert simulate(STEP, (0, 1, 3, 2)) and simulate(graph, (0, 1, 0, 2, 3))
    with pytest.raises(ScheduleError, match="must run after"):
        simulate(graph, (0, 1, 3, 2))


def test_a_sharded_weight_is_held_or_gathered_again():
    graph = tracks.accumulating(tracks.sharded(STEP))
    assert graph.parameter_bytes == 100 and graph.ops[4].target == "reduce_scatter"
    held, again = simulate(graph, range(6)), simulate(graph, (0, 1, 2, 3, 4, 0, 5))
    assert (held.peak_bytes, again.peak_bytes) == (1602, 851)
    assert again.cost - held.cost == tracks.COLLECTIVE_LATENCY + 700 // tracks.NVLINK
