"""DDP, FSDP2 and collectives in the graph, on two real processes whose batches differ in size."""

from tests.ranks import launch


def test_ranks_with_plans_of_their_own_train_like_eager(tmp_path):
    (large, errors), (small, others) = launch("tests.pytorch.ranks", tmp_path)
    assert len(errors) == 3 and max(*errors.values(), *others.values()) < 1e-5
    for name in large:
        for seen in (large[name], small[name]):
            assert seen["error"] < 1e-5, name
            assert seen["same_collectives"] and seen["within_cap"] and seen["extra_cost"] > 0, name
