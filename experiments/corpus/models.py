"""The corpus's training steps: published shapes, built on the null GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import nn

from acsolve.trials import models
from acsolve.trials.models.lora import add_adapters

Step = tuple[nn.Module, tuple[torch.Tensor, ...]]


class Source(NamedTuple):
    what: str
    make: Callable[[], Step]


class Loss(nn.Module):
    """The library's own loss if there are labels, and else the mean square of its first output."""

    def __init__(self, net: nn.Module, keys: tuple[str, ...]) -> None:
        super().__init__()
        self.net, self.keys = net.train(), keys

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        first = self.net(**dict(zip(self.keys, inputs, strict=True)))[0]
        return first if "labels" in self.keys else first.float().square().mean()


def step(net: nn.Module, **inputs: torch.Tensor) -> Step:
    return Loss(net, tuple(inputs)), tuple(inputs.values())


def integers(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.int64)


def bundled(name: str, /, lora: int = 0, **sizes: Any) -> Step:
    work = models.build(name, device="cuda", dtype="bfloat16", **sizes)
    if lora:
        add_adapters(work.model.net, lora)
    return work.model, work.inputs


def text(kind: str, auto: Any, batch: int, length: int, **config: Any) -> Step:
    config = hf.AutoConfig.for_model(kind, use_cache=False, **config)
    net = auto.from_config(config, dtype=torch.bfloat16)
    return step(net, input_ids=integers(batch, length), labels=integers(batch, length))


def images(kind: str, batch: int, **config: Any) -> Step:
    labelled = {"num_labels": 1000, "problem_type": "single_label_classification"}
    config = hf.AutoConfig.for_model(kind, **labelled, **config)
    net = hf.AutoModelForImageClassification.from_config(config, dtype=torch.bfloat16)
    return step(net, pixel_values=torch.empty(batch, 3, 224, 224), labels=integers(batch))


def vgg16() -> Step:
    layers, channels = [], 3
    for width, count in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(count):
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU()]
            channels = width
        layers.append(nn.MaxPool2d(2))
    for size in (512 * 7 * 7, 4096):
        layers += [nn.Flatten(), nn.Linear(size, 4096), nn.ReLU(), nn.Dropout()]
    net = nn.Sequential(*layers, nn.Linear(4096, 1000))
    return step(net, input=torch.empty(256, 3, 224, 224))


resnet18 = partial(
    images, "resnet", 256, layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
)
vit = partial(
    bundled, "vit", layers=12, width=768, heads=12, patch=16, classes=1000, batch=256, side=224
)
# Beside a few layers, a full vocabulary's logits would be all that a limit could hold.
llama_stage = partial(bundled, "llama3_8b", vocabulary=1024)

SOURCES = {
    "vgg16": Source("VGG-16, 256 images", vgg16),
    "llama_layer": Source(
        "1 layer of Llama-3 8B, 4 x 8,192 tokens", partial(llama_stage, layers=1, batch=4)
    ),
    "unet": Source(
        "A U-Net of 4 levels and width 64, 16 images of 512 x 512",
        partial(bundled, "unet", levels=4, width=64, batch=16, side=512),
    ),
    "resnet18": Source("ResNet-18, 256 images", resnet18),
    "convnext": Source("ConvNeXt-T, 256 images", partial(images, "convnext", 256)),
    "distilbert": Source(
        "DistilBERT with dropout, 32 x 512 tokens",
        partial(text, "distilbert", hf.AutoModelForMaskedLM, 32, 512),
    ),
    "vit_b": Source("ViT-B/16, 256 images", vit),
    "llama3_8b": Source("Llama-3 8B, 8,192 tokens", partial(bundled, "llama3_8b")),
    "llama_stage": Source("3 layers of Llama-3 8B, 8,192 tokens", partial(llama_stage, layers=3)),
    "llama_lora": Source(
        "2 layers of Llama-3 8B with LoRA of rank 16, 8,192 tokens",
        partial(llama_stage, layers=2, lora=16),
    ),
    "llama70_stage": Source(
        "3 layers of Llama-3 70B, 8,192 tokens",
        partial(bundled, "llama3_70b", layers=3, vocabulary=1024),
    ),
}


def build(name: str) -> Step:
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("cuda"):
            return SOURCES[name].make()
    finally:
        torch.set_default_dtype(torch.float32)
