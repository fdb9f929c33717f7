"""The Hugging Face Trainer: python examples/trainer.py (needs accelerate)."""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import acsolve


def make_model():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=1024, num_hidden_layers=4, **sizes))


def train(model, folder, resume=None, **settings):
    data = [{"input_ids": row, "labels": row} for row in torch.randint(1024, (16, 64))]
    arguments = TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        report_to=[],
        **settings,
    )
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(folder)  # `from_pretrained` loads this, with or without acsolve
    return [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]


if __name__ == "__main__":
    model = make_model()
    acsolve.enable(model)
    with tempfile.TemporaryDirectory() as folder:
        train(model, folder)
    print(acsolve.explain(model))
