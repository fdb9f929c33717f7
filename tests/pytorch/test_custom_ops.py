"""Custom ops that are known to be pure are recomputed. Any other runs exactly once."""

import pytest
import torch
from torch import Tensor, nn

from acsolve.pytorch.fx import custom_ops
from tests.pytorch.helpers import planned

RUNS = []


@torch.library.custom_op("pure_test::widen", mutates_args=())
def widen(x: Tensor, dropout_p: float) -> Tensor:
    RUNS.append(x.shape)
    return x.repeat(1, 16)


widen.register_fake(lambda x, dropout_p: x.repeat(1, 16))


@pytest.mark.parametrize(("listed", "dropout", "runs"), [(1, 0.0, 2), (1, 0.1, 1), (0, 0.0, 1)])
def test_only_a_listed_op_with_no_dropout_runs_again(listed, dropout, runs, monkeypatch):
    monkeypatch.setattr(custom_ops, "PURE_OPS", {"pure_test::widen"} if listed else set())
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 2), torch.randn(32, 4)

    def loss(x):
        return layer(widen(x, dropout)).square().sum()

    wanted = torch.autograd.grad(loss(x), layer.weight)
    RUNS.clear()
    found = torch.autograd.grad(planned(loss, budget=0)(x), layer.weight)
    torch.testing.assert_close(found, wanted)
    assert len(RUNS) == runs
