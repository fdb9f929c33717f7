"""A joint graph seen as a chain of layers, for the solvers that were invented for chains.

A forward of more than 16 ops is not a chain if two thirds of them have no cut point between them,
or if side inputs are over a third of the bytes that outlive their layer. In a graph with no
boundary, forward ends where the most buffers are alive.
"""

from acsolve.solvers.chains.chain import Chain, Layer, Restarts, chain_of, solve_on_chain

__all__ = ["Chain", "Layer", "Restarts", "chain_of", "solve_on_chain"]
