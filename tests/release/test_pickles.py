"""Pickles of enabled models open in every later release."""

import copy
import pickle
import pickletools
from pathlib import Path

import pytest
import torch

import acsolve
from acsolve.pytorch import step
from acsolve.pytorch.step import step_of

FORMAT_1 = Path(__file__).parent / "0.1.0" / "enabled.pt"


def test_format_1_keeps_its_limit_and_trains_like_eager():
    model = torch.load(FORMAT_1, weights_only=False)
    assert str(step_of(model).request.options.limit) == "peak=0.7"
    right = acsolve.disable(copy.deepcopy(model))
    first = next(x for x in model.modules() if isinstance(x, torch.nn.Linear))
    x = torch.randn(512, first.in_features)
    for each in (model, right):
        each.zero_grad()
        each(x).square().mean().backward()
    torch.testing.assert_close(*([x.grad for x in each.parameters()] for each in (model, right)))
    assert "Limit: peak=0.7" in acsolve.explain(model)


def test_a_pickle_names_one_function_of_acsolves_and_holds_plain_keywords():
    model = acsolve.enable(torch.nn.Sequential(torch.nn.Linear(2, 2)), peak="1MB")
    model(torch.ones(2))
    operations = pickletools.genops(pickle.dumps(model, protocol=2))
    names = {name for op, name, _ in operations if op.name == "GLOBAL" and "acsolve" in name}
    assert names == {"acsolve.integrations.enabling restored"}


def test_a_later_format_is_named():
    with pytest.raises(acsolve.InputError, match="a later acsolve"):
        step.request_from(step.PICKLE_FORMAT + 1, {})
