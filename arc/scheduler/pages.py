"""Pools of page numbers."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class PagePool:
    """Counted references, and the prefix index. A free page keeps its key until it is taken again.

    Snapshots and rows are counted in such pools too. `TieredPool` adds host memory behind one.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.references = [0] * total
        self.free = OrderedDict.fromkeys(range(total))  # the next to be taken comes first
        self.blank = total  # the free pages that have no key
        self.index: dict[bytes, int] = {}
        self.keys: dict[int, bytes] = {}

    def __contains__(self, key: object) -> bool:
        """Whether `use` can give a page with this key."""
        return key in self.index

    def can_take(self, count: int) -> bool:
        return count <= len(self.free)

    def take(self, count: int) -> list[int]:
        pages = self._choose(count)
        for page in pages:
            self._unpublish(page)
            self.share(page)
        return pages

    def use(self, keys: Sequence[bytes]) -> list[int]:
        """Shares the pages with these keys."""
        pages = [self.index[key] for key in keys]
        for page in pages:
            self.share(page)
        return pages

    def in_use(self, keys: Iterable[bytes | None]) -> int:
        """How many of the pages with these keys are held already, so that sharing them takes no free one."""
        return sum(self.references[self.index[key]] > 0 for key in keys if key in self.index)

    def share(self, page: int) -> None:
        if not self.references[page]:
            del self.free[page]
            self.blank -= page not in self.keys
        self.references[page] += 1

    def release(self, page: int) -> None:
        self.references[page] -= 1
        if not self.references[page]:
            self.free[page] = None
            self.free.move_to_end(page, last=page in self.keys)
            self.blank += page not in self.keys

    def publish(self, page: int, key: bytes) -> None:
        """Offers a page that will not be written again. The first to hold these tokens stays the one."""
        if key not in self.index:
            self.index[key], self.keys[page] = page, key

    def discard(self, key: bytes) -> None:
        if key in self.index:
            self._unpublish(self.index[key])

    def back_up(self, keys: Iterable[bytes]) -> None:
        """Has the next tier, if there is one, keep the pages with these keys."""

    def arrival(self, pages: Iterable[int]) -> int:
        """The number of the transfer that brings the last of these pages; 0 if all are here."""
        return 0

    def leaving(self) -> int:
        """How many pages only transfers hold, which will soon be free."""
        return 0

    def _unpublish(self, page: int) -> None:
        if (key := self.keys.pop(page, None)) is not None:
            del self.index[key]
            self.blank += page in self.free

    def _choose(self, count: int) -> list[int]:
        return [page for page, _ in zip(self.free, range(count), strict=False)]


class ContiguousPool(PagePool):
    """The eager cache: each taker gets one unbroken run of pages, the first that is long enough."""

    def can_take(self, count: int) -> bool:
        return super().can_take(count) and self._find(count) >= 0

    def _choose(self, count: int) -> list[int]:
        first = self._find(count)
        return list(range(first, first + count))

    def _find(self, count: int) -> int:
        # Nothing is shared here, so a page's count is 0 or 1.
        return bytes(self.references).find(bytes(count))
