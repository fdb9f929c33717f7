"""Each engine of distributed training, on two gloo processes, beside itself without acsolve."""

import pytest

from tests.integrations.exchanges import CASES
from tests.ranks import launch

ENGINES = ("ddp", "fsdp2", "fsdp2 that stays gathered", "fsdp2 in float64", "tensor parallel")
ENGINES += ("fsdp2 with tied weights", "pipeline", "zero 2", "zero 3")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What each rank saw. One pair of processes serves every test, since imports take longest."""
    return launch("tests.integrations.ranks", tmp_path_factory.mktemp("ranks"), *ENGINES)


def test_each_engine_gives_its_own_losses_and_gradients_within_the_limit(ranks):
    for engine in ENGINES:
        first, second = (rank[engine] for rank in ranks)
        for seen in (first, second):
            (losses, right), (calls, right_calls) = seen["losses"], seen["collectives"]
            assert losses == pytest.approx(right, rel=1e-5) and seen["error"] < 1e-5, engine
            assert seen["used"] <= 1, engine
            # ZeRO-3 gathers inside a block, so every rank runs every block again.
            assert calls == (first["collectives"][0] if engine == "zero 3" else right_calls), engine
        assert first["extra_cost"] > 0, engine
        if engine not in ("tensor parallel", "zero 3"):  # the second rank has the lighter load
            assert second["extra_cost"] < first["extra_cost"] / 2, engine
    for losses, right in (rank["example"] for rank in ranks):
        assert losses == pytest.approx(right, rel=1e-5)
    assert all(rank["held by zero"] == pytest.approx(1, abs=0.02) for rank in ranks)
    assert all("ZeRO-3" in rank["refusal"] for rank in ranks)
    for one, other in zip(*(rank["arrivals"] for rank in ranks), strict=True):
        assert isinstance(one, list) and one == other
    assert all("on every rank" in rank["too tight for eager blocks"] for rank in ranks)


def test_blocks_that_talk_to_other_ranks_by_hand_give_their_own_gradients(tmp_path):
    first, second = launch("tests.integrations.exchanges", tmp_path, *CASES)
    for name in CASES:
        assert all(
            rank[name]["error"] < 1e-6 and rank[name]["used"] <= 1 for rank in (first, second)
        )
        assert first[name]["is_freed"] and second[name]["is_freed"], name
        # Every rank runs a block again if it sends to a peer. Otherwise the lighter one need not.
        assert first[name]["extra_cost"] > 0, name
        assert (second[name]["extra_cost"] > 0) == ("ring" in name), name
