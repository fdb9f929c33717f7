"""Replace a region of a joint graph by loops over its rows. Every rewrite that splits uses these.

The rows are followed from op to op (rules, placement, expansions, region). The ops are grouped
into passes over the rows (passes), and each pass becomes one op (splice, body, boundary, loop).

A region starts at a seed, an op that widens its rows (seeds). The loop always cuts the rows of the
seed's result, even if later ops reshape them. A slice such as `logits[:, :-1]` becomes a mask
(indexing), so one long sequence is cut as finely as a batch. Gradients move into forward where that
is proved right (linearity). Random ops never go into a loop, so they draw what they drew (draws).
"""
