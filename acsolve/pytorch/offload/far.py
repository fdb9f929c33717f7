"""Far memory: pages that hold offloaded tensors, and copies that run beside compute."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from torch import Tensor

from acsolve.core.budget import format_bytes
from acsolve.core.errors import BudgetError

Wait = Callable[[], object]  # has compute wait until a copy is done

_SMALLEST_SENT = 2**16
_PAGES = 4096  # about this many, so that a tensor's last page wastes little
_SMALLEST_PAGE, _LARGEST_PAGE = 2**9, 2**24


def page_for(capacity: int) -> int:
    """A power of two, since pinned memory is allocated in those."""
    return min(max(1 << max(capacity // _PAGES, 1).bit_length() - 1, _SMALLEST_PAGE), _LARGEST_PAGE)


class FarMemory(ABC):
    """At most `capacity` bytes, in pages that are used again from step to step.

    The caller keeps a tensor alive, and leaves it alone, until it has waited for its copy.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.page = capacity, page_for(capacity)
        self.pages_made = 0
        self._free: list[int] = []
        self._lock = threading.RLock()  # a page may be given back by any thread, or the collector

    def take(self, size: int) -> list[int]:
        """Pages for `size` bytes."""
        count = -(-size // self.page)
        with self._lock:
            lacking = max(0, count - len(self._free))
            if (self.pages_made + lacking) * self.page > self.capacity:
                raise BudgetError(
                    f"offload={format_bytes(self.capacity)} is used up by earlier calls whose "
                    "backward may still run: run it, let go of their results, or raise offload"
                )
            for _ in range(lacking):
                self._add_page()
                self._free.append(self.pages_made)
                self.pages_made += 1
            return sorted(self._free.pop() for _ in range(count))

    @property
    def left(self) -> int:
        return self.capacity - self.pages_in_use * self.page

    def room_for(self, size: int, parts: int) -> int:
        """The most that `size` bytes take, in so many tensors, each of which rounds up."""
        return size + min(parts, size // _SMALLEST_SENT + 1) * self.page

    def give_back(self, pages: list[int]) -> None:
        with self._lock:
            self._free += pages

    @property
    def pages_in_use(self) -> int:
        return self.pages_made - len(self._free)

    @abstractmethod
    def send(self, data: Tensor, pages: list[int]) -> Wait:
        """Start copying a flat tensor of bytes to `pages`, once compute has written it."""

    @abstractmethod
    def fetch(self, pages: list[int], data: Tensor) -> Wait:
        """Start copying `pages` back."""

    @abstractmethod
    def _add_page(self) -> None: ...

    def _parts(self, data: Tensor, pages: list[int]) -> Iterator[tuple[int, Tensor]]:
        return zip(pages, data.split(self.page), strict=True)
