"""Rewrite a joint graph so that a large loss runs a chunk of rows at a time.

`find` picks the ops that widen their rows (seeds), follows the rows through forward and backward
(rules, placement, expansions, region), groups the ops into passes over the rows (passes), and
replaces each pass by a loop op (splice, body, boundary, loop). `apply` sets the number of chunks.
`batch` and `tiles` use the same parts for the whole step, and for regions inside its layers.
"""

from acsolve.pytorch.rewrites.chunking.loop import chunk_loop
from acsolve.pytorch.rewrites.chunking.planned import set_body
from acsolve.pytorch.rewrites.chunking.pricing import loop_calls, price_loops, scratch_as_compiled
from acsolve.pytorch.rewrites.chunking.rewrite import (
    CANNOT_CHUNK,
    Chunkable,
    ChunkedRegion,
    apply,
    find,
    set_count,
)

__all__ = [
    "CANNOT_CHUNK",
    "Chunkable",
    "ChunkedRegion",
    "apply",
    "chunk_loop",
    "find",
    "loop_calls",
    "price_loops",
    "scratch_as_compiled",
    "set_body",
    "set_count",
]
