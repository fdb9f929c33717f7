"""The stacks that people train with, each under its own checkpointing and under `enable`.

python -m experiments.stacks
"""

import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from statistics import median
from typing import Any

import peft
import torch
import transformers as hf
from datasets import Dataset
from torch.profiler import profile

import acsolve
from experiments import tables

LANGUAGE, EMBEDDINGS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
)
WAYS: dict[str, dict[str, Any] | None] = {
    "checkpointing": None,
    "`enable(model)`": {},
    '`enable(model, peak="min")`': {"peak": "min"},
}
HEADER = ("Stack", "With", "Losses", "Peak (MB)", "First step (s)", "Steady step (s)")
METHOD = f"""\
The language model is the first layers of `{LANGUAGE}` with LoRA, the embedding model is \
`{EMBEDDINGS}`, and the diffusion transformer has random weights. Each run takes six steps from \
the same seed, on one thread. The peak is the profiler's, in the last step, above what existed \
before it. Times are processor seconds, and the steady step is the median of steps 3 to 5. This \
machine has memory to spare, so the default recomputes nothing.

Liger's kernels and a `device_map` over two cards need CUDA, so they have no rows. \
`tests/cuda/test_stacks.py` trains with each on the null GPU, which checks sizes, and no loss or \
time."""

_WORDS = [
    "the",
    "quick",
    "brown",
    "fox",
    "jumps",
    "over",
    "a",
    "lazy",
    "dog",
    "while",
    "seven",
    "old",
    "wizards",
    "box",
    "in",
    "Paris",
]


class Run(hf.TrainerCallback):
    """One run of a stack, and what was seen of it. With no `keywords`, it uses checkpointing."""

    def __init__(self, keywords: dict[str, Any] | None, steps: int, profiled: bool = False) -> None:
        self.keywords, self.steps, self.profiled = keywords, steps, profiled
        self.losses: list[float] = []
        self.seconds: list[float] = []
        self.peak, self.model, self._open = 0, None, ExitStack()
        self._folder = tempfile.TemporaryDirectory()

    def prepared(self, model: Any) -> Any:
        self.model = model
        return model if self.keywords is None else acsolve.enable(model, **self.keywords)

    def settings(self, **others: Any) -> dict[str, Any]:
        """For any trainer of Hugging Face's."""
        own = {"output_dir": self._folder.name, "max_steps": self.steps, "logging_steps": 1}
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "bf16": False}
        batch = {"per_device_train_batch_size": 4, "learning_rate": 1e-3}
        return own | quiet | batch | {"activation_checkpointing": self.keywords is None} | others

    def train(self, trainer: Any) -> None:
        trainer.add_callback(self)
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
        self.losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    @contextmanager
    def step(self) -> Iterator[None]:
        is_watched, start = (
            self.profiled and len(self.seconds) + 1 == self.steps,
            time.process_time(),
        )
        with ExitStack() as stack:
            session = stack.enter_context(profile(profile_memory=True)) if is_watched else None
            yield
        self.seconds.append(time.process_time() - start)
        if session:
            events = sorted(session.profiler.kineto_results.events(), key=lambda x: x.start_ns())
            self.peak = max(accumulate(x.nbytes() for x in events if x.name() == "[memory]"))

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._open.enter_context(self.step())

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._open.close()


def texts(count: int, most: int) -> list[str]:
    return [
        " ".join(random.choices(_WORDS, k=random.randint(most // 2, most))) for _ in range(count)
    ]


def language_model(layers: int, **options: Any) -> Any:
    model = hf.AutoModelForCausalLM.from_pretrained(
        LANGUAGE, num_hidden_layers=layers, dtype=torch.float32, **options
    )
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.05)
    if options.get("quantization_config"):
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    return peft.get_peft_model(model, config)


def sft(run: Run, size: int, loading: dict[str, Any] | None = None, **settings: Any) -> None:
    import trl

    model = run.prepared(language_model(2 * size, **loading or {}))
    data = Dataset.from_dict({"text": texts(32, 16 * size)})
    config = trl.SFTConfig(**run.settings(**settings))
    run.train(trl.SFTTrainer(model, config, train_dataset=data))


def qlora(run: Run, size: int, optim: str) -> None:
    quantized = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    sft(run, size, {"quantization_config": quantized}, optim=optim)


def dpo(run: Run, size: int) -> None:
    import trl

    model = run.prepared(language_model(2 * size))
    columns = {name: texts(16, 6 * size) for name in ("prompt", "chosen", "rejected")}
    data = Dataset.from_dict(columns | {"prompt": [f"{x}:" for x in columns["prompt"]]})
    config = trl.DPOConfig(**run.settings(per_device_train_batch_size=2))
    run.train(trl.DPOTrainer(model, args=config, train_dataset=data))


def grpo(run: Run, size: int) -> None:
    import trl

    def length(completions: list[str], **_: Any) -> list[float]:
        return [float(len(text)) for text in completions]

    model = run.prepared(language_model(2 * size))
    data = Dataset.from_dict({"prompt": texts(8, 8 * size)})
    settings = run.settings(num_generations=2, max_completion_length=4 * size, beta=0.1)
    run.train(trl.GRPOTrainer(model, length, trl.GRPOConfig(**settings), train_dataset=data))


def ranking(run: Run, size: int) -> None:
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model = st.SentenceTransformer(EMBEDDINGS, config_kwargs={"num_hidden_layers": 2 * size})
    model[0].auto_model.embeddings.requires_grad_(False)  # or their gradient would set the peak
    data = Dataset.from_dict({name: texts(32, 16 * size) for name in ("anchor", "positive")})
    arguments = st.SentenceTransformerTrainingArguments(**run.settings(learning_rate=1e-5))
    loss = MultipleNegativesRankingLoss(run.prepared(model))
    run.train(st.SentenceTransformerTrainer(model, arguments, train_dataset=data, loss=loss))


def diffusion(run: Run, size: int) -> None:
    import diffusers

    model = diffusers.DiTTransformer2DModel(4, 32, num_layers=2 * size, num_embeds_ada_norm=10)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["to_q", "to_k", "to_v"]))
    if run.keywords is None:
        model.enable_gradient_checkpointing()
    optimizer = torch.optim.AdamW(run.prepared(model).parameters(), 1e-3)
    scheduler = diffusers.DDPMScheduler()
    for _ in range(run.steps):
        images, noise = torch.randn(2, size, 4, 32, 32)
        times, labels = torch.randint(1000, (size,)), torch.randint(10, (size,))
        with run.step():
            guess = model(scheduler.add_noise(images, noise, times), times, labels).sample
            (loss := torch.nn.functional.mse_loss(guess, noise)).backward()
            optimizer.step()
            optimizer.zero_grad()
        run.losses.append(loss.item())


STACKS: dict[str, Callable[[Run, int], None]] = {
    "QLoRA, 8-bit AdamW": partial(qlora, optim="adamw_8bit"),
    "QLoRA, paged AdamW": partial(qlora, optim="paged_adamw_8bit"),
    "SFT, padded": sft,
    "SFT, packed": partial(sft, packing=True, max_length=48, per_device_train_batch_size=2),
    "SFT, padding-free": partial(sft, padding_free=True, max_length=None),
    "DPO": dpo,
    "GRPO": grpo,
    "sentence-transformers, ranking loss": ranking,
    "diffusers, LoRA": diffusion,
}


def trained(name: str, run: Run, size: int = 1) -> Run:
    hf.set_seed(0)
    STACKS[name](run, size)
    return run


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    torch.set_num_threads(1)
    rows = []
    for name in STACKS:
        trained(name, Run(None, steps=1))  # so that no row pays for the library's own imports
        for way, keywords in WAYS.items():
            run = trained(name, Run(keywords, steps=6, profiled=True), size=2)
            losses = f"{run.losses[0]:.4f} to {run.losses[-1]:.4f}"
            times = (f"{x:.2f}" for x in (run.seconds[0], median(run.seconds[2:-1])))
            rows.append([name * (keywords is None), way, losses, f"{run.peak / 1e6:.0f}", *times])
    table = tables.table(HEADER, rows)
    tables.write("stacks", "Real stacks", "python -m experiments.stacks", table, METHOD)


if __name__ == "__main__":
    main()
