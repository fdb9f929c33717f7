"""Replace a region of a joint graph by loops over its rows. Every rewrite that splits uses these.

The rows are followed from op to op (rules, placement, expansions, region). The ops are grouped
into passes over the rows (passes), and each pass becomes one op (splice, body, boundary, loop).
"""
