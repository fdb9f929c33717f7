"""Real libraries and pretrained models: `enable` gives what the library's checkpointing gives."""

import importlib
import inspect

import pytest
import torch

from acsolve.integrations import transformers, trl
from acsolve.pytorch.explain import report
from experiments import stacks
from tests.integrations.models import llama

pytestmark = pytest.mark.filterwarnings("error::acsolve.PlanWarning")


@pytest.mark.parametrize("name", stacks.STACKS)
def test_a_stack_trains_as_under_its_own_checkpointing(name):
    size = 1 + name.startswith("sentence")  # all of its weights train, and must not set the peak
    runs = (stacks.Run(keywords, steps=2) for keywords in stacks.WAYS.values())
    right, default, lowest = (stacks.trained(name, run, size) for run in runs)
    assert report(default.model).extra_cost == 0 < report(lowest.model).extra_cost
    wanted = {key: x for key, x in right.model.named_parameters() if x.requires_grad}
    for run in (default, lowest):
        assert run.losses == pytest.approx(right.losses, rel=1e-3, abs=1e-5)
    found = {key: x for key, x in default.model.named_parameters() if key in wanted}
    torch.testing.assert_close(found, wanted)


def test_the_private_names_of_transformers_and_peft_are_still_there():
    import peft

    (model := llama()).activation_checkpointing_enable()
    assert vars(model.model.layers[0])[transformers.CHECKPOINTING] is True
    hooks = model.get_input_embeddings()._forward_hooks.values()
    assert [hook.__name__ for hook in hooks] == [transformers.INPUT_HOOKS[0]]
    assert transformers.INPUT_HOOKS[1] in inspect.getsource(peft.prepare_model_for_kbit_training)


def test_so_are_those_of_diffusers():
    import diffusers

    (model := diffusers.DiTTransformer2DModel(1, 8, num_layers=1)).enable_gradient_checkpointing()
    assert vars(model)[transformers.CHECKPOINTING] is True


def test_so_are_those_of_trl():
    assert type(vars(importlib.import_module(trl.UTILITIES))[trl.TILE_WORDS]) is int


def test_so_are_those_of_accelerate():
    from accelerate.hooks import ModelHook, add_hook_to_module

    from acsolve.pytorch.runtime.compat import HOOKED_FORWARD

    assert HOOKED_FORWARD in vars(add_hook_to_module(torch.nn.Linear(1, 1), ModelHook()))
