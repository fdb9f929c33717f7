"""What is known of a call before it runs, by which an earlier one may stand for it."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

_DEEPEST = 5  # containers and objects inside one another
_LONGEST = 256  # of a longer container, only the length counts


class Signature(NamedTuple):
    kind: Hashable  # all that must be equal: the arguments' structure, types and flags
    numbers: tuple[int, ...]  # integer arguments, any of which may be a size
    sizes: tuple[int, ...]  # every dimension of every tensor
    volume: int  # the tensors' elements

    @classmethod
    def of(cls, arguments: object, *others: Hashable) -> "Signature":
        kind, numbers, sizes, volume = list[Any](others), [], list[int](), 1
        for leaf in _leaves(arguments, 0):
            if isinstance(leaf, Tensor):
                kind.append((leaf.dim(), leaf.dtype, leaf.device, leaf.requires_grad))
                sizes += () if leaf.is_nested else leaf.shape
                volume += leaf.numel()
            elif type(leaf) is int:
                numbers.append(leaf)
            else:
                kind.append(leaf if type(leaf) in (bool, type(None), _Name) else type(leaf))
        return cls(tuple(kind), tuple(numbers), tuple(sizes), volume)

    def holds(self, other: "Signature") -> bool:
        """Whether no tensor of the other call is larger in any dimension."""
        pairs = zip(other.sizes, self.sizes, strict=True)
        return self.kind == other.kind and all(size <= most for size, most in pairs)

    def covers(self, other: "Signature") -> bool:
        """Whether the other call needs no more memory, unless its data says otherwise."""
        return self.numbers == other.numbers and self.holds(other)


def tensors_among(arguments: object) -> list[Tensor]:
    """Even those inside a dataclass or any other object."""
    return [leaf for leaf in _leaves(arguments, 0) if isinstance(leaf, Tensor)]


class _Name(str):
    """A key of a mapping, as against a string among the data."""


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, Tensor | nn.Module | type) or depth > _DEEPEST or callable(value):
        yield value
    elif isinstance(value, Mapping) and len(value) <= _LONGEST:
        for key, item in value.items():
            yield _Name(key)
            yield from _leaves(item, depth + 1)
    elif isinstance(value, tuple | list | Mapping):
        if len(value) > _LONGEST:
            yield len(value)
        else:
            yield from (leaf for item in value for leaf in _leaves(item, depth + 1))
    elif isinstance(attributes := getattr(value, "__dict__", None), dict):
        yield from _leaves(attributes, depth)
    elif slots := getattr(type(value), "__slots__", None):
        yield from _leaves({name: getattr(value, name, None) for name in slots}, depth)
    else:
        yield value
