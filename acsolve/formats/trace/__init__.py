"""PyTorch's traces.

`log` and `tlparse` find records, `records` groups them by compilation, and `assemble` makes a graph
of each group: a whole one from the printed FX graphs, or a partial one from a knapsack alone.

These records are read:

- `aot_joint_graph`: ops, storages, FLOPs, pins and source lines. Without it the graph is partial;
- `aot_forward_graph`, `aot_backward_graph`: the nodes after Inductor's passes, and PyTorch's plan;
- `min_cut_information`, the last of several: the knapsack, and the bytes that budget 1 stands for;
- `dynamo_output_graph`, `optimize_ddp_split_child`: which inputs are parameters, and their modules.
  Without them, whatever has a gradient is taken for a parameter;
- `create_symbol`: dynamic sizes, as they were at compilation;
- any of Inductor's graphs: that pointwise ops are fused.
"""
