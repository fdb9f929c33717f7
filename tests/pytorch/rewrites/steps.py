"""Run a loss with and without chunks, and compare."""

import torch

from acsolve.pytorch.check import measure
from acsolve.pytorch.explain import report


def train(loss, tensors):
    """The results, then every gradient. Each result gets a tangent that is not 1."""
    for tensor in vars(tensors).values():
        tensor.grad = None
    results = loss(tensors)
    results = results if isinstance(results, tuple) else (results,)
    trained = [result for result in results if result.requires_grad]
    tangents = [torch.linspace(0.3, 2, r.numel(), dtype=r.dtype).view(r.shape) for r in trained]
    torch.autograd.backward(trained, tangents)
    return [result.detach() for result in results] + [t.grad for t in vars(tensors).values()]


def assert_like_eager(step, loss, tensors, tolerance=1e-5, floor=0.0):
    """Errors are relative to each tensor's norm, or to `floor` if that is more."""
    torch.manual_seed(1)
    wanted = train(loss, tensors)
    torch.manual_seed(1)
    for ours, theirs in zip(train(step, tensors), wanted, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            error, size = (ours.double() - theirs.double()).norm(), theirs.double().norm()
            assert error <= tolerance * max(size, floor)


def usage(loss, tensors):
    for tensor in vars(tensors).values():
        tensor.grad = None
    return measure.observe(lambda: train(loss, tensors))


def chunks_of(step):
    return [plan.chunks for plan in report(step).plans]
