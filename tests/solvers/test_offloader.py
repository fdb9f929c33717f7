from dataclasses import replace

import pytest

import acsolve
from acsolve import Buffer, Graph, InputError, Link, Op, Status, Transfer
from acsolve.solvers import get

KB = 8192
SIZES = (2 * KB, 4 * KB, KB, KB, 8 * KB)


def layered():
    """Each layer saves a tensor that cannot be recomputed, and has two steps in each pass."""
    count = len(SIZES)
    forward, backward = [], []
    for layer in range(count):
        named = {"cost": 10, "module": f"layers.{layer}.mlp"}
        forward += [Op("make", (), (layer,), pinned="random", **named), Op("rest", **named)]
        backward[:0] = [Op("rest", (count,), **named), Op("read", (layer, count), **named)]
    buffers = (*(Buffer(f"a{i}", size) for i, size in enumerate(SIZES)), Buffer("g", 0))
    ops = (*forward, Op("boundary", (), (count,), pinned="caller"), *backward)
    return Graph(ops, buffers, 2 * count, link=Link(capacity=100 * KB, bandwidth=KB / 10))


def test_it_sends_the_largest_outside_the_last_layer_with_a_layer_to_spare():
    plan = acsolve.solve(layered(), peak=f"{12 * KB}B", solver="offloader")
    assert plan.transfers[0] == Transfer(1, freed=5, fetched=15)
    assert 4 not in (transfer.buffer for transfer in plan.transfers)
    # That copy takes 40, beside three ops on its way out and three on its way back.
    assert plan.extra_cost == (10 + 10) / 200
    assert not acsolve.solve(layered(), peak=f"{8 * KB - 1}B", solver="offloader").schedule


def test_it_needs_a_link_and_a_whole_lookahead():
    plan = acsolve.solve(replace(layered(), link=None), peak=0.8, solver="offloader")
    assert plan.status is Status.UNSUPPORTED and "no link" in plan.reason
    with pytest.raises(InputError, match="lookahead=-1"):
        get("offloader", lookahead=-1)
