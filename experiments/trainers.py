"""The README's line, as printed, on large jobs under real trainers and on the null GPU.

tests/nullgpu/run .venv-cuda/nullgpu .venv-cuda/bin/python -m experiments.trainers llama3_trainer
"""

import importlib
import sys
import tempfile
from typing import Any

import torch
import transformers as hf

import acsolve
from experiments import card, jobs

GIB = 2**30
SETTINGS: dict[str, Any] = {"max_steps": 5, "report_to": [], "save_strategy": "no", "bf16": True}
LLAMA3 = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
SIZES = {
    "1B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80},
}


def llama3(size: str, device: str = "cuda") -> Any:
    """In bfloat16, with weights that are never written, and so take none of the host's memory."""
    sizes = LLAMA3 | SIZES[size] | ({"num_attention_heads": 64} if size == "70B" else {})
    config = hf.LlamaConfig(**sizes, attn_implementation=jobs.CAUSAL, max_position_embeddings=2**20)
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.to_empty(device=device).train()


def llama3_trainer(folder: str) -> hf.Trainer:
    """Llama-3 8B on 1 x 8,192 tokens and 80 GiB."""
    model, tokens = acsolve.enable(llama3("8B")), torch.zeros(8192, dtype=torch.long)
    arguments = hf.TrainingArguments(folder, per_device_train_batch_size=1, **SETTINGS)
    return hf.Trainer(model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 5)


def dpo(folder: str) -> hf.Trainer:
    """DPO of a 1B model beside its reference, on 2 pairs of 2,048 tokens and 24 GiB."""
    import trl
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers

    # It would pick the tokens to score by a mask, which is noise here. Now it scores them all.
    vars(importlib.import_module("trl.trainer.utils"))["_use_triton"] = lambda _: False
    words = Tokenizer(models.WordLevel({"pad": 0, "end": 1, "a": 2}, unk_token="a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")
    data = Dataset.from_dict(dict.fromkeys(("prompt", "chosen", "rejected"), ["a " * 1020] * 10))
    config = trl.DPOConfig(folder, per_device_train_batch_size=2, max_length=2048, **SETTINGS)
    model, reference = acsolve.enable(llama3("1B")), llama3("1B")
    return trl.DPOTrainer(model, reference, config, train_dataset=data, processing_class=tokenizer)


JOBS = {"llama3_trainer": (llama3_trainer, 80 * GIB), "dpo": (dpo, 24 * GIB)}


def main(name: str) -> None:
    make, size = JOBS[name]
    card.prepare()
    with card.only_free(size), tempfile.TemporaryDirectory() as folder:
        (trainer := make(folder)).train()
        reserved, failures = torch.cuda.max_memory_reserved(), jobs.failed_allocations()
    print(f"{trainer.state.global_step} steps in {reserved / GIB:.1f} GiB, {failures} retries")
    print(acsolve.explain(trainer.model))


if __name__ == "__main__":
    main(sys.argv[1])
