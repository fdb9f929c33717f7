"""The variants of cross-entropy that language models use."""

import torch
import torch.nn.functional as F

from tests.pytorch.rewrites.case import BATCH, LENGTH, Case, case, flat_cross_entropy, head

CROSS_ENTROPY: dict[str, Case] = {}


@case(CROSS_ENTROPY)
def two_dimensions(t):
    return F.cross_entropy(t.x.flatten(0, 1) @ t.w.T, t.labels.flatten())


@case(CROSS_ENTROPY)
def three_dimensions(t):
    return flat_cross_entropy(head(t), t.labels)


@case(CROSS_ENTROPY)
def classes_in_the_middle(t):
    return F.cross_entropy(head(t).transpose(1, 2), t.padded)


@case(CROSS_ENTROPY)
def bias(t):
    return flat_cross_entropy(F.linear(t.x, t.w, t.bias), t.labels)


@case(CROSS_ENTROPY)
def tied_weights(t):
    return flat_cross_entropy(F.linear(F.embedding(t.labels.flip(1), t.w).tanh(), t.w), t.labels)


@case(CROSS_ENTROPY)
def frozen_head(t):
    return flat_cross_entropy(F.linear(t.x, t.w.detach()), t.labels)


@case(CROSS_ENTROPY)
def ignore_index(t):
    return flat_cross_entropy(head(t), t.padded)


@case(CROSS_ENTROPY)
def class_weights(t):
    return flat_cross_entropy(head(t), t.padded, weight=t.class_weights)


@case(CROSS_ENTROPY)
def label_smoothing(t):
    return flat_cross_entropy(head(t), t.padded, label_smoothing=0.1)


@case(CROSS_ENTROPY)
def shifted_logits(t):
    return flat_cross_entropy(head(t)[..., :-1, :].contiguous(), t.padded[..., 1:])


@case(CROSS_ENTROPY, batch=1, length=BATCH * LENGTH)
def shifted_logits_of_one_sequence(t):
    return flat_cross_entropy(head(t)[:, :-1], t.padded[:, 1:])


@case(CROSS_ENTROPY)
def shifted_labels(t):
    return flat_cross_entropy(head(t).float(), F.pad(t.padded, (0, 1), value=-100)[..., 1:])


@case(CROSS_ENTROPY)
def soft_capping(t):
    return flat_cross_entropy(3 * torch.tanh(head(t) / 3), t.labels)


@case(CROSS_ENTROPY)
def z_loss(t):
    logits = head(t)
    return flat_cross_entropy(logits, t.labels) + 0.1 * logits.logsumexp(-1).square().mean()


@case(CROSS_ENTROPY)
def accuracy(t):
    logits = head(t)
    return flat_cross_entropy(logits, t.labels), (logits.argmax(-1) % 2 == 0).float().mean()


@case(CROSS_ENTROPY)
def reduction_sum(t):
    return flat_cross_entropy(head(t), t.padded, reduction="sum")


@case(CROSS_ENTROPY, recomputes=True)
def reduction_none(t):
    return flat_cross_entropy(head(t), t.padded, reduction="none")


@case(CROSS_ENTROPY)
def scaled_loss(t):
    return flat_cross_entropy(head(t), t.labels) * 128


@case(CROSS_ENTROPY, dtype=torch.bfloat16, tolerance=2e-2)
def bfloat16(t):
    return flat_cross_entropy(F.linear(t.x, t.w, t.bias), t.padded)


@case(CROSS_ENTROPY, tolerance=2e-2)
def autocast(t):
    with torch.autocast("cpu"):
        return flat_cross_entropy(F.linear(t.x, t.w, t.bias), t.padded)


@case(CROSS_ENTROPY, batch=1, length=251)
def prime_rows(t):
    return flat_cross_entropy(head(t), t.labels)


@case(CROSS_ENTROPY)
def everything_at_once(t):
    logits = 3 * torch.tanh(F.linear(t.x, t.w, t.bias) / 3)
    options = {"weight": t.class_weights, "label_smoothing": 0.1}
    loss = flat_cross_entropy(logits[:, :-1], t.padded[:, 1:], **options)
    return (
        loss + 0.1 * logits.logsumexp(-1).square().mean(),
        logits.argmax(-1),
        logits.detach().max(),
    )
