"""The eager executor, which traces nothing of the model's.

One call of each kind of block is recorded op by op (record). A minimum cut of that record orders
its saved tensors by what they cost to make again (levels). In backward the block's own Python runs
again, and only the ops that lead to an empty slot do any work (replay).
"""
