"""What an op costs: by formula, or by running it.

A kernel's scratch memory is found in one of these ways:

- a small one is run: on the CPU it is the peak of its allocations, and on CUDA the sum of its
  requests in a second call, which is an upper bound;
- a larger one is extrapolated from a few small sizes, plus 2%;
- a convolution with dynamic shapes takes the most of its largest input and of the smaller ones at
  which PyTorch switches library;
- `cond`, `map` and `scan` take their body's, and the results that wait between iterations;
- a custom op that is written in PyTorch's ops takes what its code allocates, as Dynamo reads it;
- one that cannot be run takes a formula, or else a copy of each of its tensors.
"""
