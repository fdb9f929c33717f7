"""From a live FX graph to a `Graph` that solvers can plan."""
