"""What `fit` promises, `compile` accepts and runs."""

import pytest
import torch
import transformers

import acsolve
from acsolve.cli import main
from acsolve.pytorch.check import measure
from acsolve.pytorch.rewrites import micro_batches
from tests.pytorch.helpers import planned, tower

MEMORY = 2_000_000


def rows(size):
    return torch.randn(size, 32)


@pytest.mark.parametrize(
    ("backend", "breaks"), [("aot_eager", ()), ("aot_eager", (1,)), ("inductor", ())]
)
def test_the_size_that_it_gives_runs_and_a_tenth_more_is_refused(backend, breaks, monkeypatch):
    monkeypatch.setattr(micro_batches, "accepts", lambda *_: False)  # `fit` does not split a batch
    model, _ = tower(depth=2, width=32, breaks=breaks)
    options = {"memory": MEMORY, "optimizer": torch.optim.AdamW(model.parameters())}
    stages = []
    found = acsolve.fit(model, rows, backend=backend, progress=stages.append, **options)
    assert f"tracing size {found.size}" in stages and not options["optimizer"].state
    costs = [row.extra_cost for row in found.rows if row.size <= found.size]
    assert costs[0] == 0 < costs[-1]

    step, x = planned(model, backend=backend, **options), rows(found.size)
    step(x).backward()
    model.zero_grad()

    def train():
        for _ in range(3):
            step(x).backward()
            options["optimizer"].step()

    present = x.nbytes + sum(weight.nbytes for weight in model.parameters())
    assert 0.9 * MEMORY <= present + measure.peak_bytes(train) <= MEMORY
    with pytest.raises(acsolve.BudgetError):
        planned(model, backend=backend, **options)(rows(found.size * 11 // 10))


def test_a_model_with_no_weights_gets_the_same_answer_and_most_is_a_limit():
    model, _ = tower(depth=1, width=32)
    with torch.device("meta"):
        outline, _ = tower(depth=1, width=32)
    options = {"memory": MEMORY, "backend": "aot_eager", "start": 1000}
    size = acsolve.fit(model, rows, **options).size
    assert acsolve.fit(outline, lambda n: {"x": rows(n)}, **options).size == size
    assert acsolve.fit(outline, rows, most=7, **options).size == 7


def test_what_cannot_fit_at_any_size_is_refused_with_its_parts():
    model, _ = tower(depth=1, width=32)
    with pytest.raises(acsolve.BudgetError, match=r"before any activation.* of gradients"):
        acsolve.fit(model, rows, memory="20kB")
    with pytest.raises(acsolve.BudgetError, match="the lowest is"):
        acsolve.fit(model, lambda n: rows(10_000 * n), memory="1MB", backend="aot_eager")
    with pytest.raises(acsolve.InputError, match="memory="):
        acsolve.fit(model, rows, budget=0.5)


def test_the_command_answers_from_a_config_with_no_card(tmp_path, capsys):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    transformers.LlamaConfig(vocab_size=256, num_hidden_layers=1, **sizes).save_pretrained(tmp_path)
    command = ["fit", str(tmp_path), "--memory", "300MB", "--length", "4096", "--lora", "4"]
    assert main([*command, "--backend", "aot_eager"]) == 0
    printed = capsys.readouterr().out
    assert (
        " x 4096 is the largest that fits memory=300.0 MB" in printed and "predictions" in printed
    )
    assert main(["fit", str(tmp_path), "--memory", "200kB"]) == 1
    assert "optimizer state" in capsys.readouterr().err
    assert main(["fit", str(tmp_path / "nothing"), "--memory", "1GB"]) == 2
