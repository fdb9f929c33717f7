"""TRL's SFT and then DPO, with PEFT's LoRA: python examples/trl_lora.py (needs trl and peft)."""

import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import acsolve

CAP = "2MB"
WORDS = 64


def make_model():
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, num_hidden_layers=3, **sizes))
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))


def texts(*lengths):
    return [" ".join(f"w{i}" for i in torch.randint(3, WORDS, (n,))) + " " for n in lengths]


def train(model, folder):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(WORDS)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")
    settings = {"max_steps": 2, "logging_steps": 1, "learning_rate": 0.01, "report_to": []}
    settings |= {"bf16": False, "save_strategy": "no"}

    data = Dataset.from_dict({"text": texts(90, 70, 40, 60)})
    config = SFTConfig(folder, per_device_train_batch_size=4, **settings)
    sft = SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)
    sft.train()

    pairs = {"prompt": texts(20, 30), "chosen": texts(50, 40), "rejected": texts(30, 45)}
    config = DPOConfig(folder, per_device_train_batch_size=2, **settings)
    dpo = DPOTrainer(
        model, args=config, train_dataset=Dataset.from_dict(pairs), processing_class=tokenizer
    )
    dpo.train()
    return [entry["loss"] for t in (sft, dpo) for entry in t.state.log_history if "loss" in entry]


if __name__ == "__main__":
    model = make_model()
    acsolve.enable(model, peak=CAP)
    with tempfile.TemporaryDirectory() as folder:
        train(model, folder)
    print(acsolve.explain(model))
