"""Rewrites of a joint graph.

`PASSES` run in this order on every graph, before it is planned. Three more rewrites are choices
of the planner, and leave that graph as it is: `masks`, `chunking`, and then `in_place`.
"""

from acsolve.pytorch.rewrites import prepare

PASSES = (
    prepare.tag_backward,
    prepare.merge_duplicates,
    prepare.keep_old_values,
    prepare.honour_must_recompute,
    prepare.separate_results,
)
