"""Dynamic shapes: a cap in bytes holds up to known sizes, and a larger input is planned anew."""

from collections.abc import Mapping

from torch import Tensor

from acsolve.core.errors import InputError
from acsolve.pytorch import compat
from acsolve.pytorch.fx import shapes as symbolic
from acsolve.pytorch.fx.values import Sizes

Shapes = list[tuple[int, ...]]  # of a call's tensor arguments
Largest = Mapping[tuple[int | None, int], int]  # by axis and present size; None is any axis


def shapes_of(largest: object) -> list[tuple[int, ...]]:
    """`largest=`: a shape for each tensor argument, in order. A tensor stands for its shape."""
    if largest is None:
        return []
    if isinstance(largest, Tensor):
        return [tuple(largest.shape)]
    if isinstance(largest, Mapping):
        largest = list(largest.values())
    if not isinstance(largest, tuple | list):
        raise InputError(f"largest must hold a shape or a tensor for each input, not {largest!r}")
    if all(type(size) is int for size in largest):
        return [tuple(largest)]
    return [shape for item in largest for shape in shapes_of(item)]


def named_sizes(arguments: object, largest: list[tuple[int, ...]]) -> Largest:
    """The largest value that the user names for each size in a call."""
    tensors = [x for x in compat.tree_leaves(arguments) if isinstance(x, Tensor)]
    if largest and [x.dim() for x in tensors] != [len(shape) for shape in largest]:
        given = [tuple(x.shape) for x in tensors]
        raise InputError(f"largest={largest} does not match the step's tensor inputs, {given}")
    found: dict[tuple[int | None, int], int] = {}
    for place, tensor in enumerate(tensors):
        named = dict(enumerate(largest[place])) if largest else {}
        for axis, most in (named | compat.declared_maxima(tensor)).items():
            size = tensor.shape[axis]
            for key in ((axis, size), (None, size)):
                found[key] = max(most, size, found.get(key, 0))
            if most > size and axis in named:
                compat.maybe_mark_dynamic(tensor, axis)
    return found


def sizes_to_plan(shapes: symbolic.Shapes, given: Sizes, largest: Largest) -> Sizes:
    """Graphs after a break have symbols of their own, tied to the inputs only by axis and value."""
    given = {name: given.get(name, size) for name, size in shapes.traced.items()}
    sizes = dict(given)
    for name in shapes.growing:
        size = sizes[name]
        sizes[name] = largest.get((shapes.axes[name], size)) or largest.get((None, size), size)
    return sizes if sizes == given or shapes.covered_by(sizes) else given
