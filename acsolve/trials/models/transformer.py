"""Models from the transformers library, with random weights and random inputs."""

from pathlib import Path
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

from acsolve.core.errors import InputError
from acsolve.trials.models.workload import Workload

_OTHERWISE = "build it yourself, for acsolve.fit or the runner's model=custom"


class TextLoss(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, tokens: Tensor, labels: Tensor) -> Any:
        return self.net(input_ids=tokens, labels=labels).loss


class ImageLoss(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, images: Tensor, labels: Tensor) -> Any:
        return self.net(pixel_values=images, labels=labels).loss


def llama(
    *,
    layers: int,
    width: int,
    mlp_width: int,
    heads: int,
    kv_heads: int | None,
    vocabulary: int,
    dropout: float,
    batch: int,
    length: int,
) -> Workload:
    config = hf.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=mlp_width,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads or heads,
        vocab_size=vocabulary,
        attention_dropout=float(dropout),
        max_position_embeddings=length,
    )
    return _text(hf.LlamaForCausalLM(config), batch, length)


def gpt2(
    *, layers: int, width: int, heads: int, vocabulary: int, dropout: float, batch: int, length: int
) -> Workload:
    config = hf.GPT2Config(
        n_layer=layers,
        n_embd=width,
        n_head=heads,
        vocab_size=vocabulary,
        n_positions=length,
        bos_token_id=0,
        eos_token_id=0,
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), float(dropout)),
    )
    return _text(hf.GPT2LMHeadModel(config), batch, length)


def bert(
    *, layers: int, width: int, heads: int, vocabulary: int, dropout: float, batch: int, length: int
) -> Workload:
    config = hf.BertConfig(
        vocab_size=vocabulary,
        max_position_embeddings=length,
        **_encoder(layers, width, heads, dropout),
    )
    return _text(hf.BertForMaskedLM(config), batch, length)


def vit(
    *,
    layers: int,
    width: int,
    heads: int,
    patch: int,
    classes: int,
    dropout: float,
    batch: int,
    side: int,
) -> Workload:
    config = hf.ViTConfig(
        image_size=side,
        patch_size=patch,
        num_labels=classes,
        **_encoder(layers, width, heads, dropout),
    )
    return _images(hf.ViTForImageClassification(config), batch, side)


def resnet(*, depths: list[int], width: int, classes: int, batch: int, side: int) -> Workload:
    config = hf.ResNetConfig(
        embedding_size=width,
        hidden_sizes=[4 * width << stage for stage in range(len(depths))],
        depths=list(depths),
        num_labels=classes,
    )
    return _images(hf.ResNetForImageClassification(config), batch, side)


def huggingface(*, path: str, batch: int, length: int, config: dict[str, Any]) -> Workload:
    """A language model or an image classifier by its Hub name or folder. Reads only its config.

    One that also takes images is given text alone, and only its language model is trained.
    """
    found = _config_of(path, config)
    if type(found) in hf.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        net = hf.AutoModelForImageClassification.from_config(found, dtype=torch.get_default_dtype())
        return _images(net, batch, getattr(found, "image_size", 224))
    # Of a model that reads speech, the causal one is only the decoder.
    causal = () if found.is_encoder_decoder else hf.MODEL_FOR_CAUSAL_LM_MAPPING
    for mapping, auto in (
        (hf.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, hf.AutoModelForSeq2SeqLM),
        (hf.MODEL_FOR_MASKED_LM_MAPPING, hf.AutoModelForMaskedLM),
        (hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, hf.AutoModelForImageTextToText),
        (causal, hf.AutoModelForCausalLM),
    ):
        if type(found) in mapping:
            net = auto.from_config(found, dtype=torch.get_default_dtype())
            if has_tower(net):
                net.requires_grad_(False).get_decoder().requires_grad_(True)
                net.get_output_embeddings().requires_grad_(True)
            return _text(net, batch, length)
    kind = found.model_type
    raise InputError(f"{path!r} ({kind}) is no language model or image classifier: {_OTHERWISE}")


def _config_of(path: str, changes: dict[str, Any]) -> Any:
    place = Path(path)
    if place.is_dir() and not (place / "config.json").exists():
        raise InputError(f"the folder {path!r} has no config.json")
    if not place.exists() and (path.startswith((".", "/")) or path.count("/") > 1):
        raise InputError(f"there is no folder {path!r}")
    try:
        return hf.AutoConfig.from_pretrained(path, trust_remote_code=False, **changes)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise InputError(f"{path!r} has code of its own, which is not run: {_OTHERWISE}") from None


def has_tower(net: Any) -> bool:
    """Whether a language model has an encoder of images beside it."""
    return hasattr(net.config, "vision_config") and not net.config.is_encoder_decoder


def _encoder(layers: int, width: int, heads: int, dropout: float) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_attention_heads": heads,
        "hidden_dropout_prob": float(dropout),
        "attention_probs_dropout_prob": float(dropout),
    }


def _text(net: Any, batch: int, length: int) -> Workload:
    net.config.use_cache = False
    tokens = torch.randint(net.config.get_text_config().vocab_size, (batch, length))
    return Workload(TextLoss(net), (tokens, tokens.clone()), _block(net))


def _images(net: Any, batch: int, side: int) -> Workload:
    # Left unset, the library sets it during the first step, and Dynamo then compiles again.
    net.config.problem_type = "single_label_classification"
    images = torch.randn(batch, getattr(net.config, "num_channels", 3), side, side)
    labels = torch.randint(net.config.num_labels, (batch,))
    return Workload(ImageLoss(net), (images, labels), _block(net))


def _block(net: nn.Module) -> type[nn.Module] | tuple[type[nn.Module], ...]:
    """The library's own layers for checkpointing, or else ResNet's residual blocks."""
    layer = hf.modeling_layers.GradientCheckpointingLayer
    found = dict.fromkeys(
        type(module)
        for module in net.modules()
        if isinstance(module, layer) or hasattr(module, "shortcut")
    )
    return next(iter(found)) if len(found) == 1 else tuple(found)
