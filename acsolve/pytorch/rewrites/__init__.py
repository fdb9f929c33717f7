"""Rewrites of a joint graph. `contract` says what one is, and `attempt` is the way to run it.

`prepare.PASSES` tidy every graph first, and `in_place` comes last, on the lowered graph.

Each rewrite is a module with `accepts` and `apply`, and runs on a copy of the graph:

- `loss`, `micro_batches`, `tiles` and `blocks` find their regions, and make them into `loops`;
- `causal` is causal attention on a tile of tokens;
- `masks` and `affine` prove a mask causal and drop it, and `flash` chooses the kernel again.

A loop is priced at any number of chunks by simulating its body as a `Graph`. So the planner
compares the numbers on one copy, whose loops get the chosen one when the code is emitted.
`planning.one_graph` chooses among the forms, and `planning.one_form` the count and the schedule.
"""

from acsolve.pytorch.rewrites import blocks, loss, masks, micro_batches, tiles
from acsolve.pytorch.rewrites.contract import Rewrite

# In the order in which they run. Each is a choice of the planner, made in a `Variant`.
REWRITES = (
    Rewrite("The loss is not chunked", lambda v: v.chunks > 1 or v.tiles_wide_parts, loss),
    Rewrite("The masks are not dropped", lambda v: v.unmasked or v.is_split, masks),
    Rewrite("The layers are not tiled", lambda v: v.tiles_wide_parts, tiles),
    Rewrite("The blocks are not tiled", lambda v: v.whole_blocks, blocks),
    Rewrite("The batch is not split", lambda v: v.batches > 1, micro_batches),
)
