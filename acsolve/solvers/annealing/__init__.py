"""Simulated annealing over schedules. From the top down:

- `search` takes the best of one or more attempts, and `tidy` undoes reordering that bought nothing;
- `course` steers an attempt: how hot the walk is, and what a byte over the cap costs;
- `walk` is the Metropolis loop, and the only door to the compiled code;
- `recompute` and `reorder` are its moves;
- `profile` scores a move by what it does to the memory curve;
- `runs` keeps the schedule as a linked list, with the lifetime of every copy;
- `heap` lays all of that out in one array of integers, with undo.

The walk minimises the schedule's cost plus a price on the bytes over the cap. Its moves are:

- evict: recompute a buffer just before an op that reads it. What that needs is held longer or
  recomputed too, whichever is cheaper at the current price;
- drop: remove a repeat, and sometimes evict at the op that read it;
- shift: move an op as far as its dependencies allow, with some of its producers or readers;
- join: move an op beside another reader of one of its inputs, so that they share a copy.

An attempt first squeezes: from the graph's own order, the price rises until the peak is near the
cap. It then cools just over the cap, and finishes under it by removing needless repeats. Last, ops
return to the graph's order wherever the cap allows, because compilers fuse neighbours.
"""
