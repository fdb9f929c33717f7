"""The tensors and helpers that the test losses share."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.nn.functional as F

BATCH, LENGTH, WIDTH, CLASSES = 4, 64, 8, 320


@dataclass(frozen=True)
class Case:
    loss: Callable
    batch: int = BATCH
    length: int = LENGTH
    dtype: torch.dtype = torch.float32
    recomputes: bool = False  # whether the head's product has to run more than once
    tolerance: float = 1e-5

    def tensors(self, batch=None, length=None):
        """The same for every call. The second sequence's labels are all to be ignored."""
        torch.manual_seed(0)
        rows = (batch or self.batch, length or self.length)

        def learned(*shape, scale=1.0):
            return (scale * torch.randn(shape)).to(self.dtype).requires_grad_()

        labels = torch.randint(CLASSES, rows)
        padded = labels.masked_fill(torch.rand(rows) < 0.2, -100)
        padded[1:2] = -100
        return SimpleNamespace(
            x=learned(*rows, WIDTH),
            other=learned(*rows, WIDTH),
            w=learned(CLASSES, WIDTH, scale=0.4),
            w2=learned(CLASSES, WIDTH, scale=0.4),
            bias=learned(CLASSES),
            by_position=learned(rows[1], 1),
            temperature=learned(scale=0.1),
            teacher_x=torch.randn(*rows, 4 * WIDTH),
            teacher_w=0.2 * torch.randn(CLASSES, 4 * WIDTH),
            given=torch.randn(*rows, CLASSES),
            class_weights=torch.rand(CLASSES),
            mask=(torch.rand(rows) < 0.7).float(),
            labels=labels,
            padded=padded,
        )


def case(group, **options):
    def register(loss):
        group[loss.__name__] = Case(loss, **options)
        return loss

    return register


def head(t):
    return F.linear(t.x, t.w)


def flat_cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **options)
