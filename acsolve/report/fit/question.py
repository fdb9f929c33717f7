"""The model, the optimizer and the inputs that the command's options describe."""

import argparse
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers

from acsolve.core.errors import AcsolveError, InputError
from acsolve.integrations.enabling import LIBRARIES
from acsolve.integrations.fitting import experts_on_fakes, unpacked_rows
from acsolve.integrations.overrides import applied
from acsolve.pytorch.fit.blocks import ByBlock, blocks_of
from acsolve.pytorch.fit.job import Job
from acsolve.pytorch.fit.search import Search
from acsolve.pytorch.step import compile
from acsolve.trials import models
from acsolve.trials.models import lora

OPTIMIZERS: dict[str, Any] = {
    "adamw": torch.optim.AdamW,
    "adamw-fused": partial(torch.optim.AdamW, fused=True),
    "adafactor": torch.optim.Adafactor,
    "sgd": torch.optim.SGD,
    "sgd-momentum": partial(torch.optim.SGD, momentum=0.9),
}
_USUAL_LENGTH, _MOST = 2048, 2**30
_USUAL_STATES = 64  # hidden states that a lean plan holds for each token; only the first guess
_FUSED = "acsolve_fused"


class Question:
    """The job that the command's options describe. Its size is its batch, or else its length."""

    def __init__(self, options: argparse.Namespace, stage: Callable[[str], None]) -> None:
        _check(options)
        config = {"path": options.model, "dtype": options.dtype, "batch": 1, "length": 2}
        config["config"] = {"attn_implementation": "eager"} if options.attention == "eager" else {}
        self._work = models.build("huggingface", device="meta", name=options.model, **config)
        net: Any = self._work.model.net
        self.net, self.attention = net, options.attention or net.config._attn_implementation
        _prepare(net, options)
        self.is_text = not self._work.inputs[0].is_floating_point()
        if not self.is_text and options.length:
            raise InputError("--length is for language models: leave it out")
        text = net.config.get_text_config()
        positions = _positions(net)
        self._seeks_length = bool(self.is_text and options.batch and not options.length)
        self._batch = options.batch
        self._length = options.length or min(positions or _USUAL_LENGTH, _USUAL_LENGTH)
        # Only learned positions are a limit on the length. Rotary ones can be stretched.
        longest = (not getattr(text, "rope_parameters", None) and positions) or _MOST
        self.most = longest if self._seeks_length else _MOST
        if self._length > longest:
            warnings.warn(f"--length is beyond the model's {longest} positions", stacklevel=1)
        self._token_bytes = getattr(text, "hidden_size", 1) * net.dtype.itemsize
        make = OPTIMIZERS.get(options.optimizer)
        optimizer = make and make([x for x in net.parameters() if x.requires_grad], lr=1e-4)
        request = compile(
            memory=options.memory,
            optimizer=optimizer,
            cost=options.gpu,
            # What is known of 4-bit layers is their sizes, and not whether they can be traced.
            backend="eager" if options.quantize else options.backend,
            blocks="auto",
        )
        device = "cpu" if options.gpu == "cpu" else "cuda"
        self._is_widened = bool(options.quantize) and options.dtype == "float32"
        self.job = Job(net, self._inputs, request, device, stage, options.gpus, self._running)
        if not blocks_of(self.job):
            raise InputError(f"{options.model!r} has no stack of layers to plan: use acsolve.fit")
        self.forecast = ByBlock(self.job)

    def size(self) -> int:
        """The one that was named, or else the largest that fits."""
        if self._batch and not self._seeks_length:
            return int(self._batch)
        self.job.require_room()
        room = self.job.limit - self.job.resident().total
        tokens = self._batch if self._seeks_length else self._length
        guess = room // (_USUAL_STATES * self._token_bytes * tokens) if self.is_text else 2
        return Search(self.forecast).largest(max(1, guess), self.most, quickly=True)

    @property
    def has_masks(self) -> bool:
        """Whether it may make masks or scores that its flash attention would not."""
        window = getattr(self.net.config.get_text_config(), "sliding_window", None)
        return _supports(self.net, "flash") and (self.attention == "eager" or bool(window))

    def shape(self, size: int) -> tuple[int, ...]:
        if not self.is_text:
            return (size,)
        return (self._batch, size) if self._seeks_length else (size, self._length)

    @contextmanager
    def _running(self) -> Iterator[None]:
        """A 4-bit model that PEFT has widened to float32 is trained under autocast."""
        modules = list(self.net.modules())
        overrides = [x for find in LIBRARIES for x in find(modules)]
        overrides += [*experts_on_fakes(), *unpacked_rows()]
        try:
            with torch.autocast("cpu", torch.bfloat16, self._is_widened), applied(overrides):
                yield
        except AcsolveError:
            raise
        except Exception as error:  # the library's code for a model may raise anything
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            name = type(self.net).__name__
            raise InputError(f"{name} does not run on fake tensors: {cause}") from error

    def _inputs(self, size: int) -> dict[str, torch.Tensor]:
        shape, names = self.shape(size), ("input_ids" if self.is_text else "pixel_values", "labels")
        return {
            name: torch.empty((*shape, *x.shape[len(shape) :]), dtype=x.dtype)
            for name, x in zip(names, self._work.inputs, strict=True)
        }


def _check(options: argparse.Namespace) -> None:
    if (options.batch or 1) * (options.length or 1) > _MOST:
        raise InputError(f"--batch times --length must be at most {_MOST}")
    for name in ("batch", "length", "lora", "gpus"):
        if (value := getattr(options, name)) is not None and value < 1:
            raise InputError(f"--{name} must be at least 1, not {value}")
    if options.optimizer not in (*OPTIMIZERS, "none"):
        choices = ", ".join(OPTIMIZERS)
        raise InputError(f"unknown optimizer {options.optimizer!r}: choose from {choices} or none")
    if options.lora_targets is not None and not options.lora:
        raise InputError("--lora-targets needs --lora, the adapters' rank")
    if options.quantize and not options.lora:
        raise InputError("--quantize needs --lora, since 4-bit weights cannot be trained")
    if options.quantize and options.backend not in ("auto", "eager"):
        raise InputError("--quantize is predicted for eager blocks only: leave out --backend")


def _prepare(net: Any, options: argparse.Namespace) -> None:
    if options.lora:
        targets = (options.lora_targets or "").replace(",", " ").split()
        lora.add_adapters(net, options.lora, [] if targets == ["all-linear"] else targets)
    if options.quantize:
        lora.quantize(net)
    if getattr(net.config, "quantization_config", None) and not options.quantize:
        message = f"the config's quantization is ignored: the weights count as {options.dtype}"
        warnings.warn(message, stacklevel=1)
    if options.attention not in (None, "eager") and not _supports(net, options.attention):
        raise InputError(f"{type(net).__name__} has no {options.attention} attention")
    if options.attention == "flash":
        transformers.AttentionInterface.register(_FUSED, _fused_attention)
        net.set_attn_implementation(_FUSED)


def _supports(net: Any, attention: str) -> bool:
    return bool(net._supports_flash_attn if attention == "flash" else net._supports_sdpa)


def _fused_attention(*args: Any, **kwargs: Any) -> Any:
    """It takes what flash attention does: nothing for masks, windows or capped scores."""
    return transformers.AttentionInterface()["sdpa"](*args, **kwargs | {"softcap": None})


def _positions(net: Any) -> int | None:
    """Those that the model was made for. A table with a row for padding starts after that row."""
    tables = (m for name, m in net.named_modules() if name.endswith("position_embeddings"))
    padding = next((getattr(m, "padding_idx", None) for m in tables), None)
    rows = getattr(net.config.get_text_config(), "max_position_embeddings", None)
    return rows if rows is None or padding is None else int(rows - padding - 1)
