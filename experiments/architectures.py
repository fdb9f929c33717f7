"""`enable` on unchanged models of many kinds, against each one's own checkpointing.

python -m experiments.architectures [NAME ...]     with names, only those rows are made anew
"""

import copy
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import torch
import transformers as hf

import acsolve
from acsolve.pytorch.check import measure
from acsolve.pytorch.explain import report
from experiments import tables

Case = tuple[torch.nn.Module, dict[str, Any]]

HEADER = (
    *("Model", "Kind", "Eager peak (MB)", "Its checkpointing: peak, the cap (MB)"),
    *("Its extra FLOPs", "Ours", "Our peak / cap", "Gradient error", "Means", "Seconds", "Verdict"),
)
METHOD = """\
Each model has a tiny config and random weights, and trains on one thread. It gets
`acsolve.enable(model, peak=cap)` with the default back end, where the cap is the measured peak of
its own checkpointing. Batches are padded, and have two shapes: the second has one example fewer,
and text is a quarter shorter. Our peak is the greater of the two, and FLOPs are the first's, both
from the profiler. The gradient error is that of the worst tensor against eager, at either shape and
from the same seed. Seconds are the processor time of the first step at each shape. A row passes if
the gradient error is under 1e-4, the peak is within the cap and the extra FLOPs are no more."""

WORDS, TOKENS, LAYERS = 2048, 128, 4
TEXTS = ("input_ids", "attention_mask", "labels", "token_type_ids", "mm_token_type_ids")
TEXT = {
    "vocab_size": WORDS,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 16}
VISION = {k: v for k, v in TEXT.items() if k != "vocab_size"} | {"image_size": 64, "patch_size": 8}
SEQUENCES = {
    "vocab_size": WORDS,
    "d_model": 64,
    **dict.fromkeys(("encoder_layers", "decoder_layers"), LAYERS),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 192),
    **dict.fromkeys(("bos_token_id", "eos_token_id", "decoder_start_token_id"), 1),
    "pad_token_id": 0,
}


def words(length: int = TOKENS) -> torch.Tensor:
    return torch.randint(3, WORDS, (4, length))


def language(kind: str, config: dict[str, Any], auto: Any = hf.AutoModelForCausalLM) -> Case:
    tokens = words((config := dict(config)).pop("length", TOKENS))
    model = auto.from_config(hf.AutoConfig.for_model(kind, **config))
    return model, padded(tokens)


def padded(tokens: torch.Tensor) -> dict[str, Any]:
    """Each example is an eighth shorter than the one before it."""
    rows, length = tokens.shape
    mask = torch.arange(length) < length - length // 8 * torch.arange(rows)[:, None]
    labels = tokens.masked_fill(~mask, -100)
    return {"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": labels}


def smaller(inputs: dict[str, Any]) -> dict[str, Any]:
    def cut(name: str, x: torch.Tensor) -> torch.Tensor:
        is_text = name in TEXTS and "input_ids" in inputs
        return (x[:-1, : x.shape[1] * 3 // 4] if is_text else x[: len(x) - each[name]]).contiguous()

    batch = min(map(len, inputs.values()))
    each = {name: len(x) // batch for name, x in inputs.items()}  # an image may be many patches
    return {name: cut(name, x) for name, x in inputs.items()}


def images(kind: str, config: dict[str, Any]) -> Case:
    model = hf.AutoModelForImageClassification.from_config(hf.AutoConfig.for_model(kind, **config))
    return model, {"pixel_values": torch.randn(8, 3, 64, 64), "labels": torch.randint(2, (8,))}


def whisper() -> Case:
    config = hf.WhisperConfig(**SEQUENCES, num_mel_bins=16, max_source_positions=128)
    inputs = {"input_features": torch.randn(4, 16, 256), "labels": words(64)}
    return hf.WhisperForConditionalGeneration(config), inputs


def wav2vec2() -> Case:
    stem = {"conv_dim": (32, 32, 32), "conv_stride": (5, 4, 2), "conv_kernel": (10, 4, 2)}
    sizes = TEXT | {"vocab_size": 32, "num_conv_pos_embeddings": 16}
    config = hf.Wav2Vec2Config(**sizes, **stem, layerdrop=0.0, mask_time_prob=0.0)
    inputs = {"input_values": torch.randn(4, 5120), "labels": torch.randint(1, 32, (4, 16))}
    return hf.Wav2Vec2ForCTC(config), inputs


def llava() -> Case:
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**VISION),
        text_config=hf.LlamaConfig(**DECODER),
        image_token_index=2,
    )
    tokens = torch.cat([torch.full((4, 64), 2), words(64)], 1)
    inputs = padded(tokens) | {"pixel_values": torch.randn(4, 3, 64, 64)}
    return hf.LlavaForConditionalGeneration(config), inputs


def gemma3() -> Case:
    config = hf.Gemma3Config(
        vision_config=VISION, text_config=DECODER, mm_tokens_per_image=16, image_token_index=2
    )
    tokens = torch.cat([torch.full((4, 16), 2), words(112)], 1)
    inputs = {"pixel_values": torch.randn(4, 3, 64, 64), "token_type_ids": (tokens == 2).long()}
    model = hf.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    return model, padded(tokens) | inputs


def qwen2_vl() -> Case:
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    vision = {"depth": LAYERS, "embed_dim": 64, "hidden_size": 64, "num_heads": 4, "patch_size": 4}
    text = DECODER | {"rope_parameters": rope, "bos_token_id": 0, "eos_token_id": 0}
    config = hf.Qwen2VLConfig(text_config=text, vision_config=vision, image_token_id=2)
    tokens = torch.cat([torch.full((4, 16), 2), words(112)], 1)
    inputs = {"pixel_values": torch.randn(4 * 64, 96), "mm_token_type_ids": (tokens == 2).int()}
    inputs["image_grid_thw"] = torch.tensor([[1, 8, 8]] * 4)
    return hf.Qwen2VLForConditionalGeneration(config), padded(tokens) | inputs


def dit() -> Case:
    model = diffusers.DiTTransformer2DModel(4, 16, num_layers=LAYERS, sample_size=16)
    labels, times = torch.randint(10, (2, 8))
    return model, {
        "hidden_states": torch.randn(8, 4, 16, 16),
        "timestep": times,
        "class_labels": labels,
    }


def unet() -> Case:
    model = diffusers.UNet2DModel(
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        block_out_channels=(32, 32),
        add_attention=False,
    )
    return model, {"sample": torch.randn(4, 3, 32, 32), "timestep": torch.randint(10, (4,))}


EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True}
T5 = {"vocab_size": WORDS, "d_model": 64, "d_kv": 16, "d_ff": 192, "num_heads": 4}
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 32}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
SMALL_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
LINEAR = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
SWIN = {"image_size": 64, "embed_dim": 32, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4}
# By kind, each model's name in transformers and its config.
LANGUAGE: dict[str, dict[str, dict[str, Any]]] = {
    "decoder": {
        **dict.fromkeys(("llama", "qwen3", "mistral", "phi3"), DECODER),
        **dict.fromkeys(("olmo2", "cohere", "granite", "starcoder2"), DECODER),
        **dict.fromkeys(("gpt2", "gpt_neox", "bloom", "phi"), TEXT),
        "gemma2": DECODER | {"sliding_window": 32},
        "opt": TEXT | {"ffn_dim": 192, "word_embed_proj_dim": 64},
    },
    "experts": {
        "mixtral": DECODER | EXPERTS | {"num_local_experts": 4},
        "qwen3_moe": DECODER | EXPERTS | SMALL_EXPERTS | {"num_experts": 4},
        "gpt_oss": DECODER | EXPERTS | {"num_local_experts": 4, "sliding_window": 32},
        "deepseek_v3": TEXT | LATENT | ROUTED | SMALL_EXPERTS
        | {"num_key_value_heads": 4, "v_head_dim": 16},
    },
    "state space": {
        "mamba": TEXT | {"hidden_size": 32, "intermediate_size": 64, "length": 32},
    },
    "hybrid": {
        "bamba": DECODER | MAMBA2 | {"attn_layer_indices": [1, 3]},
        "falcon_h1": DECODER | MAMBA2 | {"mamba_d_ssm": 128},
        "lfm2": DECODER | {"layer_types": ["conv", "full_attention"] * 2},
        "qwen3_next": DECODER | LINEAR | SMALL_EXPERTS
        | {"linear_num_value_heads": 4, "num_experts": 4, "shared_expert_intermediate_size": 64},
    },
    "encoder": {
        **dict.fromkeys(("bert", "roberta", "modernbert"), TEXT),
        "deberta-v2": TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    },
    "encoder-decoder": {
        "t5": T5 | {"num_layers": LAYERS, "decoder_start_token_id": 0},
        "bart": SEQUENCES,
    },
}  # fmt: skip
AUTO = {"encoder": hf.AutoModelForMaskedLM, "encoder-decoder": hf.AutoModelForSeq2SeqLM}
CASES: dict[str, tuple[str, Callable[[], Case]]] = {
    **{
        name: (
            kind,
            partial(language, name, SPECIAL | config, AUTO.get(kind, hf.AutoModelForCausalLM)),
        )
        for kind, configs in LANGUAGE.items()
        for name, config in configs.items()
    },
    **{name: ("vision", partial(images, name, VISION)) for name in ("vit", "dinov2", "beit")},
    "swin": ("vision", partial(images, "swin", SWIN)),
    **{make.__name__: ("audio", make) for make in (whisper, wav2vec2)},
    **{make.__name__: ("vision-language", make) for make in (llava, gemma3, qwen2_vl)},
    **{make.__name__: ("diffusion", make) for make in (dit, unet)},
}


def step_of(model: torch.nn.Module, inputs: dict[str, Any]) -> measure.TrainingStep:
    def loss() -> torch.Tensor:
        outputs = model(**inputs)
        return outputs.loss if "labels" in inputs else outputs.sample.square().mean()

    return measure.TrainingStep(loss, model.train(), ())


def row(name: str) -> list[object]:
    kind, make = CASES[name]
    torch.manual_seed(0)
    model, inputs = make()
    batches, own = (inputs, smaller(inputs)), step_of(copy.deepcopy(model), inputs)
    eager = [step_of(copy.deepcopy(model), batch) for batch in batches]
    if isinstance(model, diffusers.ModelMixin):
        own.model.enable_gradient_checkpointing()
    else:
        own.model.activation_checkpointing_enable()
    wanted = [step.gradients() for step in eager]
    plain, theirs = measure.observe(eager[0]), measure.observe(own)
    cap, their_flops = theirs.peak_bytes, theirs.flops / plain.flops - 1
    start = [name, kind, f"{plain.peak_bytes / 1e6:.1f}", f"{cap / 1e6:.1f}", f"{their_flops:.1%}"]

    began = time.process_time()
    acsolve.enable(model, peak=cap)
    steps = [step_of(model, batch) for batch in batches]
    try:
        error = max(map(measure.gradient_error, (step.gradients() for step in steps), wanted))
    except acsolve.BudgetError as refusal:
        return [*start, "", "", "", "", "", f"refused: {(refusal.lowest_bytes or 0) / 1e6:.1f} MB"]
    seconds, (second, first) = time.process_time() - began, map(measure.observe, steps[::-1])
    flops, peak = first.flops / plain.flops - 1, max(first.peak_bytes, second.peak_bytes)
    faults = {
        "gradients differ": error > 1e-4,
        "over the cap": peak > cap,
        "more FLOPs": flops > their_flops,
    }
    is_eager = all(plan.variants.is_eager for plan in report(model).plans)
    return [
        *(*start, f"{flops:.1%}", f"{peak / cap:.2f}", f"{error:.0e}"),
        *("eager" if is_eager else "traced", f"{seconds:.1f}"),
        ", ".join(fault for fault, found in faults.items() if found) or "passes",
    ]


def main(names: list[str]) -> None:
    torch.set_num_threads(1)
    page = tables.RESULTS / "architectures.md"
    lines = page.read_text().splitlines() if names and page.exists() else []
    rows = {cells[0]: cells for line in lines if (cells := line[2:-2].split(" | "))[0] in CASES}
    for name in names or CASES:
        torch.compiler.reset()
        rows[name] = [str(cell) for cell in row(name)]
        table = tables.table(HEADER, [rows[known] for known in CASES if known in rows])
        command = "python -m experiments.architectures"
        tables.write("architectures", "`enable` on many architectures", command, table, METHOD)


if __name__ == "__main__":
    main(sys.argv[1:])
