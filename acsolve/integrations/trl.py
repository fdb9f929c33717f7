"""TRL."""

import sys
from collections.abc import Iterator, Sequence

from torch import nn

from acsolve.integrations.overrides import Override

UTILITIES, TILE_WORDS = "trl.trainer.utils", "_CHUNKED_LOGPROB_CHUNK_SIZE"

_TILE_WIDTHS = 2  # of the hidden state


def overrides(modules: Sequence[nn.Module]) -> Iterator[Override]:
    """Its fused head, which computes logits a tile at a time, takes about what one block does.

    Its own tiles are so wide that they set the peak, whatever the plan.
    """
    head = (
        getattr(modules[0], "get_output_embeddings", lambda: None)()
        if UTILITIES in sys.modules
        else None
    )
    if isinstance(head, nn.Linear):
        most = min(head.out_features, _TILE_WIDTHS * head.in_features)
        yield Override(vars(sys.modules[UTILITIES]), TILE_WORDS, lambda usual: min(usual, most))
