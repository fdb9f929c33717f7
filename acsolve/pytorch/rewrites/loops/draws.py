"""Take the random draws out of ops that could otherwise run a chunk at a time.

No loop draws random numbers, so the generator gives what it gives with no loop.
"""

import torch
from torch import Tensor
from torch.fx import Node

from acsolve.pytorch.fx.nodes import (
    arguments,
    count,
    is_attention,
    is_random,
    is_tensor,
    shape,
    value,
)
from acsolve.pytorch.rewrites.editor import Editor

aten = torch.ops.aten


def separate_draws(editor: Editor) -> None:
    """Have each dropout draw its whole mask apart from its input, and attention draw nothing."""
    for node in list(editor.graph.nodes):
        if node.target is aten.native_dropout.default:
            _draw_mask_apart(editor, node)
        elif is_attention(node) and not is_random(node) and "logsumexp" not in arguments(node):
            # With no dropout, backward takes the generator's state but does not read it.
            _blank(editor, [part for part in node.users if part.args[1] not in (0, 1)])
        elif node.target is aten._native_batch_norm_legit_no_training.default:
            _blank(editor, [part for part in node.users if not count(shape(part))])


def _draw_mask_apart(editor: Editor, dropout: Node) -> None:
    source, probability, training = arguments(dropout).values()
    parts = {part.args[1]: part for part in dropout.users}
    like = value(source)
    # On CUDA, which element gets which number depends on the input's layout.
    if training is False or len(parts) < 2 or not like.is_contiguous() or probability == 1:
        return
    blank = editor.record(dropout, torch.zeros, like.shape, dtype=like.dtype, device=like.device)
    dropout.replace_input_with(source, blank)
    last = max(parts.values())

    def masked(_: Tensor, tensor: Tensor, mask: Tensor) -> Tensor:
        return aten.native_dropout_backward(tensor, mask, 1 / (1 - probability))  # type: ignore[no-any-return]

    editor.replace(parts[0], editor.record(last, masked, last, source, parts[1]))
    editor.prune([parts[0]])


def _blank(editor: Editor, parts: list[Node]) -> None:
    """Make results whose values are never read apart from their op, whose others have rows."""
    for part in filter(is_tensor, parts):
        like = value(part)
        blank = editor.record(part, torch.empty, like.shape, dtype=like.dtype, device=like.device)
        editor.replace(part, blank)
        editor.prune([part])
