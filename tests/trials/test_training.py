"""Trials on models. They run in this process, except where the command itself is the subject."""

import gc
import importlib
import sys

import pytest
import torch
from torch import nn
from torch._functorch._activation_checkpointing.knapsack_evaluator import KnapsackEvaluator

from acsolve.pytorch.check import measure
from acsolve.trials import compat, subject, training
from acsolve.trials.config import parse
from acsolve.trials.lineup import Lineup

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

MODULE = '''
import torch
from torch import nn


class Block(nn.Sequential):
    def __init__(self, dropout):
        super().__init__(nn.Linear(32, 64), nn.Tanh(), nn.Dropout(dropout), nn.Linear(64, 32))


class Net(nn.Module):
    """Its buffer changes at every step, and its gradients with it."""

    def __init__(self, dropout, classes):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(dropout) for _ in range(3)))
        self.head = nn.Linear(32, classes)
        self.register_buffer("steps", torch.ones(()))

    def forward(self, x, y):
        self.steps += 1
        return nn.functional.cross_entropy(self.head(self.blocks(x * self.steps)), y)


class Peeking(Net):
    def forward(self, x, y):
        return super().forward(x, y) if y.max() >= 0 else None


class Dropping(nn.Linear):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x)).sum()


class Plain(Net):
    def forward(self, x, y):
        return nn.functional.cross_entropy(self.head(self.blocks(x)), y)


def plain(dropout=0.0, rows=1024):
    return Plain(dropout, 8), *build(rows=rows)[1:]


def dropping():
    return Dropping(4, 4), (torch.randn(16, 4),)


def peeking():
    return Peeking(0.0, 8), build()[1]


def build(dropout=0.0, classes=8, rows=1024):
    return Net(dropout, classes), (torch.randn(rows, 32), torch.randint(classes, (rows,))), Block
'''


@pytest.fixture(scope="module", autouse=True)
def own_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "own_model.py").write_text(MODULE)
    sys.path.append(str(folder))
    yield
    sys.path.remove(str(folder))


PLAIN = {"_target_": "own_model.plain"}


def last_state(solver, model=(), lineup=None, count=None, **keys):
    model = {"name": "own", "_target_": "own_model.build", **dict(model)}
    usual = {"repeats": 1, "device": "cpu", "threads": torch.get_num_threads()}
    solver = {"name": solver} | ({"count": count} if count else {})
    trial, _ = parse(usual | keys | {"solver": solver, "model": model})
    *_, last = training.run(trial, lineup)
    assert not last.stage
    return last


@pytest.fixture
def weights_in_memory():
    """Lists the weights of this test's models. An earlier test may have left some of that shape."""

    def alive():
        gc.unfreeze()
        gc.collect()
        held = [x for x in gc.get_objects() if type(x) is nn.Parameter and x.shape == (64, 32)]
        return {id(x): x for x in held if not x.is_meta}

    earlier = alive()
    return lambda: [x for key, x in alive().items() if key not in earlier]


def run(*arguments, **keys):
    return last_state(*arguments, **keys).record


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
def test_trials_share_one_capture_and_never_a_plan(device):
    subject.captured.cache_clear()
    tight, loose = (run("mincut", budget=budget, device=device) for budget in (0.1, 0.9))
    assert subject.captured.cache_info().misses == 1
    assert tight.measured.saved_bytes < loose.measured.saved_bytes
    for record in (tight, loose):
        assert record.measured.gradients_match
        assert record.measured.extra_flops == pytest.approx(record.predicted.extra_flops)
        assert bool(record.measured.reserved_bytes) == (device == "cuda")
        if device == "cpu":
            assert record.measured.peak_bytes == pytest.approx(record.predicted.peak_bytes, 0.03)


def test_each_rival_is_measured_under_its_own_settings():
    eager, layers = run("eager"), run("per_layer")
    tight, loose = run("pytorch_greedy", budget=0.1), run("pytorch_greedy", budget=0.9)
    assert {record.status for record in (eager, layers, tight, loose)} == {"measured"}
    assert layers.measured.gradients_match and layers.measured.extra_flops > 0
    assert layers.measured.saved_bytes < eager.measured.saved_bytes
    assert tight.measured.saved_bytes < loose.measured.saved_bytes
    assert run("pytorch", peak=0.5).status == "unsupported"


def test_the_dynamic_budget_is_pytorchs_search_for_a_knee(monkeypatch):
    asked = []

    def knee(_, knapsack_algo, max_mem_budget):
        asked.append(max_mem_budget)
        return max_mem_budget / 2

    monkeypatch.setattr(KnapsackEvaluator, "get_knee_point_memory_budget", knee)
    assert run("pytorch_dynamic", budget=0.3).measured.gradients_match and 0.3 in asked


def test_micro_batches_are_measured_where_they_are_exact_and_else_declined():
    record = run("micro_batches_eager", PLAIN, count=3)
    assert record.measured.gradients_match and record.measured.extra_flops == 0
    for model in ({}, PLAIN | {"dropout": 0.1}):  # the first counts its own calls
        record = run("micro_batches_eager", model, count=3)
        assert record.status == "unsupported" and "from eager's" in record.reason


def test_steps_that_wait_in_a_lineup_keep_their_own_code_and_share_their_weights(weights_in_memory):
    lineup, entries = Lineup(), [("pytorch", 0.1), ("pytorch", 0.9), ("mincut", 0.1)]
    subject.captured.cache_clear()
    saved = [run(name, PLAIN, lineup, budget=b).measured.saved_bytes for name, b in entries]
    assert saved[0] < saved[1] > saved[2]
    times = lineup.times(lineup.steps, rounds=1)
    assert [(found["timed_with"], found["time_ratio"] > 0) for found in times.values()] == [
        (2, True)
    ] * 3
    assert [measure.observe(step).saved_bytes for step in lineup.steps.values()] == saved
    assert len({weight.data_ptr() for weight in weights_in_memory()}) == 3  # one for each block


def test_memory_covers_the_weights_and_inputs_and_the_record_shows_what_was_split():
    net, inputs, _ = importlib.import_module("own_model").plain()
    held, memory = sum(x.nbytes for x in (*net.parameters(), *net.buffers(), *inputs)), 500_000
    record = run("auto", PLAIN, memory=memory)
    assert record.limit == "memory=500.0 kB" and record.measured.gradients_match
    assert record.measured.peak_bytes <= record.predicted.limit_bytes == memory - held
    assert record.measured.extra_flops == pytest.approx(record.predicted.extra_flops)
    assert f"{record.predicted.micro_batches} micro-batches" in record.predicted.split
    refused = run("auto", PLAIN, memory=held, chunk=False)
    assert not refused.succeeded and "lowest" in refused.reason


def test_a_trial_offloads_to_a_folder(tmp_path):
    far = {"offload": "8MiB", "offload_to": str(tmp_path), "offload_bandwidth": "1TB"}
    state = last_state("auto", PLAIN | {"rows": 8192}, peak=0.7, chunk=False, **far)
    (plan,), predicted = state.plans, state.record.predicted
    sent = sum(plan.graph.buffers[transfer.buffer].size for transfer in plan.transfers)
    assert predicted.offloaded_bytes == sent > 0
    assert state.record.measured.peak_bytes <= predicted.limit_bytes
    assert state.record.measured.gradient_error == 0


def test_wrong_gradients_are_caught(monkeypatch):
    def careless(model, backend):
        return lambda *inputs: model(*inputs) * 1.5

    monkeypatch.setattr(torch, "compile", careless)
    measured = run("pytorch").measured
    assert (measured.gradient_error, measured.gradients_match) == (pytest.approx(0.5), False)


def test_a_slightly_wrong_gradient_of_one_tensor_is_caught(monkeypatch):
    def careless(model, backend):
        model.head.bias.register_hook(lambda gradient: gradient * 1.001)
        return model

    monkeypatch.setattr(torch, "compile", careless)
    record = run("pytorch")
    assert record.measured.gradient_error == pytest.approx(0.001, rel=0.01)
    assert (record.measured.gradients_match, record.gradient_reference) == (False, "eager")


def test_dropout_on_inductor_is_checked_against_stock_inductor():
    record = run("mincut", {"_target_": "own_model.dropping"}, budget=0, backend="inductor")
    assert (record.measured.gradients_match, record.gradient_reference) == (True, "stock Inductor")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
def test_dropout_and_autocast_keep_the_gradients(device):
    record = run("auto", {"dropout": 0.2}, budget=0.2, autocast=True, device=device)
    assert record.measured.gradient_error < 1e-2


def test_chunk_forces_and_forbids():
    whole, chunked = (run("auto", {"classes": 2048}, chunk=chunk) for chunk in (False, 8))
    assert (whole.predicted.chunks, chunked.predicted.chunks) == (1, 8)
    assert chunked.measured.peak_bytes < whole.measured.peak_bytes / 2
    assert chunked.measured.gradients_match


def test_a_step_that_reads_its_data_is_planned_as_it_compiles():
    record = run("mincut", {"_target_": "own_model.peeking"}, budget=0.3)
    assert record.succeeded and record.measured.gradients_match
    assert record.measured.extra_flops == pytest.approx(record.predicted.extra_flops)


def test_no_trial_leaves_its_model_in_memory(weights_in_memory):
    run("mincut", {"rows": 64})
    run("pytorch", {"rows": 32})
    with compat.clean_compiler():
        assert not weights_in_memory()


def test_a_cap_that_cannot_be_met_is_an_outcome():
    record = run("auto", peak="1kB")
    assert record.status == "infeasible" and "lowest" in record.reason


def test_a_model_too_large_for_the_machine_is_only_planned():
    huge = {"classes": 2**36}
    assert run("auto", huge).status == "out_of_memory"
    record = run("auto", huge, measure=False)
    assert record.predicted.peak_bytes > 2**46 and record.measured.peak_bytes is None


@pytest.mark.slow
@pytest.mark.parametrize(("interleave", "others"), [("true", 1), ("false", 0)])
def test_a_sweep_times_the_entries_of_each_model_in_turns(desk, interleave, others):
    (desk.path / "own_model.py").write_text(MODULE)
    own = ("model=custom", "model._target_=own_model.build", "+model.rows=16,32")
    desk.run("-m", *own, "solver=eager,selective_eager", f"interleave={interleave}")
    seen = [record["measured"] for record in desk.records()]
    assert [(m["timed_with"], m["time_ratio"] > 0) for m in seen] == [(others, True)] * 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "vit", "resnet", "unet"])
def test_the_predicted_peak_of_each_bundled_model_is_the_measured_one(desk, name):
    desk.run("-m", f"model={name}", "limit=budget:0.3,peak:0.5", "device=cpu", "repeats=1")
    for record in desk.records():
        predicted, measured = record["predicted"], record["measured"]
        assert predicted["peak_bytes"] == pytest.approx(measured["peak_bytes"], rel=0.03)
        assert measured["gradient_error"] < 1e-5
