"""Each example's training, with and without `enable`."""

import importlib
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers as hf

import acsolve
from acsolve.pytorch.explain import report
from tests.integrations.models import TOKENS, llama
from tests.pytorch.helpers import planned, tower

pytestmark = pytest.mark.filterwarnings("error::acsolve.PlanWarning")

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


def trained(script, folder, keywords, **settings):
    torch.manual_seed(0)
    model = script.make_model()
    model = model if keywords is None else acsolve.enable(model, **keywords)
    return model, script.train(model, folder, **settings)


@pytest.mark.parametrize("name", ["trl_lora", "accelerate_diffusers", "lightning_module"])
def test_a_library_trains_as_in_eager_under_a_cap_that_binds(name, tmp_path):
    script = example(name)
    (model, losses), (right, wanted) = (
        trained(script, tmp_path, x) for x in ({"peak": script.CAP}, None)
    )
    assert report(model).extra_cost and losses == pytest.approx(wanted, rel=1e-4)
    torch.testing.assert_close(model.state_dict(), right.state_dict(), rtol=1e-3, atol=1e-3)


def test_a_step_with_a_graph_break_works_once_lightning_has_wrapped_torch_compile():
    importlib.import_module("lightning")
    model, x = tower(depth=2, breaks=(1,))
    assert acsolve.verify(planned(model, peak=0.8, chunk=False), x)


@pytest.mark.parametrize("keywords", [{}, {"peak": "1.5MB"}], ids=["default", "capped"])
def test_the_trainer_accumulates_evaluates_saves_and_resumes_in_bf16(keywords, tmp_path):
    script = example("trainer")
    settings = {"bf16": True, "use_cpu": True, "activation_checkpointing": True}
    right, wanted = trained(script, tmp_path / "eager", None, **settings)
    model, losses = trained(script, tmp_path, keywords, **settings)
    assert bool(report(model).extra_cost) == bool(keywords)
    assert losses == pytest.approx(wanted, rel=1e-3)
    saved = type(model).from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(saved, right.state_dict(), rtol=1e-2, atol=2e-4)

    resumed, _ = trained(script, tmp_path, keywords, resume=tmp_path / "checkpoint-2", **settings)
    torch.testing.assert_close(resumed.state_dict(), saved, rtol=1e-2, atol=2e-4)


def test_a_trainer_that_asks_for_compilation_gets_inductor_once_that_pays(tmp_path, monkeypatch):
    monkeypatch.setattr("acsolve.pytorch.runtime.driver._WORTH_COMPILING", 1)  # after one step
    script = example("trainer")
    _, wanted = trained(script, tmp_path / "eager", None)
    model, losses = trained(script, tmp_path, {}, torch_compile=True)
    assert losses == pytest.approx(wanted, rel=1e-4)
    assert any(plan.compiled for plan in report(model).plans)


def test_the_trainer_finds_a_batch_size_that_is_not_refused(tmp_path):
    model = acsolve.enable(llama(), peak="2MB", backend="eager", chunk=False)
    tokens = TOKENS[0, :32]  # the loss of one such example takes about 0.8 MB
    settings = {"max_steps": 2, "use_cpu": True, "report_to": [], "save_strategy": "no"}
    arguments = hf.TrainingArguments(
        tmp_path, per_device_train_batch_size=4, auto_find_batch_size=True, **settings
    )
    data = [{"input_ids": tokens, "labels": tokens}] * 8
    assert hf.Trainer(model, arguments, train_dataset=data).train().global_step == 2
    assert report(model).batch < 4
