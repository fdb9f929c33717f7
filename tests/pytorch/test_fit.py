"""What `fit` promises, `enable` and `compile` accept and run."""

import json

import pytest
import torch
import transformers

import acsolve
from acsolve.cli import main
from acsolve.pytorch.check import measure
from acsolve.pytorch.costs.kernel import Kernel, flops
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


def llama(layers=6):
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 2}
    return transformers.LlamaConfig(vocab_size=1024, num_hidden_layers=layers, **sizes)


def answer(capsys, folder, flags):
    assert main(["fit", str(folder), "--json", *flags.split()]) == 0
    return json.loads(capsys.readouterr().out)


def held_in_training(model, tokens):
    """All that three iterations hold, measured from outside."""
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad])

    def train():
        for _ in range(3):
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return sum(x.nbytes for x in model.parameters()) + measure.peak_bytes(train)


def test_by_default_the_size_is_one_with_which_an_enabled_model_trains():
    model, memory = transformers.LlamaForCausalLM(llama()), 16_000_000

    def inputs(batch):
        tokens = torch.zeros(batch, 32, dtype=torch.long)
        return {"input_ids": tokens, "labels": tokens}

    options = {"memory": memory, "optimizer": torch.optim.AdamW(model.parameters())}
    found = acsolve.fit(model, inputs, backend="eager", start=30, **options)
    assert found.rows[0].extra_cost < next(x for x in found.rows if x.size == found.size).extra_cost
    acsolve.enable(model, backend="eager", **options)
    assert acsolve.fit(model, inputs, backend="eager", start=30, **options).size == found.size
    assert 0.85 * memory <= held_in_training(model, inputs(found.size)["labels"]) <= memory
    with pytest.raises(acsolve.BudgetError):
        model(**inputs(found.size * 13 // 10))


@pytest.mark.parametrize("targets", [None, ["q_proj", "v_proj"]])
def test_the_stock_columns_agree_with_the_libraries(targets, tmp_path, capsys):
    llama().save_pretrained(tmp_path)
    flags = "--memory 1GB --batch 4 --length 256 --gpu cpu --dtype float32"
    found = answer(
        capsys, tmp_path, flags + " --lora 4 --lora-targets q_proj,v_proj" * bool(targets)
    )
    model, tokens = transformers.LlamaForCausalLM(llama()), torch.randint(1024, (4, 256))
    model.config.use_cache = False
    if targets:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets))
    assert found["plain_bytes"] == pytest.approx(held_in_training(model, tokens), rel=0.05)
    model.activation_checkpointing_enable()
    assert found["checkpointing_bytes"] == pytest.approx(held_in_training(model, tokens), rel=0.05)
    assert found["lowest_bytes"] < found["checkpointing_bytes"] and found["fits"]
    assert found["extra_time"] < 0.1 < found["checkpointing_extra_time"]


def test_cards_share_the_weights_and_four_bits_shrink_them(tmp_path, capsys):
    llama().save_pretrained(tmp_path)
    flags = "--memory 1MB --batch 1 --length 64 --lora 4"
    one, eight, packed = (
        answer(capsys, tmp_path, f"{flags} {more}") for more in ("", "--gpus 8", "--quantize nf4")
    )
    weights = [x["resident_bytes"]["weights"] for x in (one, eight, packed)]
    frozen = 6 * (4 * 64 * 64 + 3 * 64 * 192)
    assert weights[1] == weights[0] // 8 and not (one["fits"] or one["fits_with_host"])
    assert weights[0] - weights[2] == pytest.approx(frozen * (2 - 1 / 2 - 4 / 64), rel=0.03)
    assert one["lowest_with_host_bytes"] < one["lowest_bytes"] and one["host_bytes"] > 2 * frozen


def test_experts_are_priced_as_products_and_fit_in_any_type(tmp_path, capsys):
    sizes = {"vocab_size": 64, "hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    transformers.MixtralConfig(num_key_value_heads=2, **sizes).save_pretrained(tmp_path)
    flags = "--memory 10GB --batch 1 --length 512 --dtype"
    narrow, wide = (answer(capsys, tmp_path, f"{flags} {x}") for x in ("bfloat16", "float32"))
    assert 1.5 < wide["plain_bytes"] / narrow["plain_bytes"] < 2.1
    x, experts = (torch.empty(*x, dtype=torch.bfloat16) for x in ((64, 16), (4, 16, 32)))
    for operands in (
        (x, experts),
        (x.T, torch.empty(64, 32)),
    ):  # forward, and the experts' gradient
        assert flops(Kernel.of(torch.ops.aten._grouped_mm.default, operands, {}, None)) == 2**16


def test_the_command_answers_from_a_config_with_no_card(tmp_path, capsys):
    llama(layers=1).save_pretrained(tmp_path)
    command = ["fit", str(tmp_path), "--memory", "300MB", "--length", "4096", "--lora", "4"]
    for backend in ("auto", "aot_eager"):
        assert main([*command, "--backend", backend]) == 0
        printed = capsys.readouterr().out
        assert " x 4096 is the largest that fits memory=300.0 MB" in printed
        assert "predictions" in printed and "acsolve and the host" in printed
    assert main([*command, "--batch", "4096", "--backend", "eager"]) == 1
    assert "even with the host" in capsys.readouterr().err
    assert main(["fit", str(tmp_path), "--memory", "200kB"]) == 1
    assert "optimizer state" in capsys.readouterr().err
    assert main(["fit", str(tmp_path / "nothing"), "--memory", "1GB"]) == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--gpus 0", "--gpus must be at least 1"),
        ("--quantize nf4", "needs --lora"),
        ("--batch 100000 --length 100000", "must be at most"),
        ("--lora-targets q_proj", "needs --lora"),
        ("--lora 4 --lora-targets q_proj,qkv", "named 'qkv': choose from q_proj, k_proj"),
    ],
)
def test_flags_that_make_no_sense_are_refused(flags, cause, tmp_path, capsys):
    llama(layers=1).save_pretrained(tmp_path)
    assert main(["fit", str(tmp_path), "--memory", "1GB", *flags.split()]) == 2
    assert cause in capsys.readouterr().err


def test_a_model_that_cannot_be_asked_about_is_refused_with_the_cause(tmp_path, capsys):
    def cause(*flags):
        assert main(["fit", str(tmp_path), "--memory", "1GB", *flags]) == 2
        return capsys.readouterr().err

    assert "has no config.json" in cause()
    custom = {"model_type": "unheard_of", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(custom))
    assert "code of its own" in cause()
    transformers.WhisperConfig().save_pretrained(tmp_path)
    assert "(whisper) is no language model" in cause()
    transformers.BloomConfig().save_pretrained(tmp_path)
    assert "has no flash attention" in cause("--attention", "flash")


def test_the_longest_length_is_one_that_learned_positions_reach(tmp_path, capsys):
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    (config := transformers.RobertaConfig(max_position_embeddings=66, **sizes)).save_pretrained(
        tmp_path
    )
    length = answer(capsys, tmp_path, "--memory 1GB --batch 1")["length"]
    model = transformers.RobertaForMaskedLM(config)
    model(torch.full((1, length), 5))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, length + 1), 5))


def test_a_window_takes_a_mask_unless_attention_is_flash(tmp_path, capsys):
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    transformers.MistralConfig(sliding_window=128, **sizes).save_pretrained(tmp_path)
    flags, mask = "--memory 10GB --batch 1 --length 8192", 2 * 8192**2
    usual, flash = (answer(capsys, tmp_path, flags + x) for x in ("", " --attention flash"))
    assert (usual["attention"], flash["attention"]) == ("sdpa", "flash")
    assert flash["plain_bytes"] < 2 * mask < usual["plain_bytes"] - flash["plain_bytes"]


def test_a_models_vision_tower_is_held_and_not_trained(tmp_path, capsys):
    vision = transformers.CLIPVisionConfig(hidden_size=96, num_hidden_layers=2)
    config = transformers.LlavaConfig(vision_config=vision, text_config=llama(layers=2))
    config.save_pretrained(tmp_path)
    held = answer(capsys, tmp_path, "--memory 1GB --batch 1 --length 64")["resident_bytes"]
    whole = transformers.LlavaForConditionalGeneration(config).num_parameters()
    text = transformers.LlamaForCausalLM(llama(layers=2)).num_parameters()
    assert (held["weights"], held["gradients"]) == pytest.approx((2 * whole, 2 * text), rel=0.03)
