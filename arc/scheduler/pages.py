"""Pools of page numbers."""

from collections import OrderedDict


class PagePool:
    """Counted references, and the prefix index. A free page keeps its key until it is taken again."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.references = [0] * total
        self.free = OrderedDict.fromkeys(range(total))  # the next to be taken comes first
        self.index: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    def can_take(self, count: int) -> bool:
        return count <= len(self.free)

    def take(self, count: int) -> list[int]:
        pages = self._choose(count)
        for page in pages:
            self.unpublish(page)
            self.share(page)
        return pages

    def share(self, page: int) -> None:
        self.free.pop(page, None)
        self.references[page] += 1

    def release(self, page: int) -> None:
        self.references[page] -= 1
        if not self.references[page]:
            self.free[page] = None
            self.free.move_to_end(page, last=page in self._keys)

    def publish(self, page: int, key: bytes) -> None:
        """Offers a page that will not be written again. The first to hold these tokens stays the one."""
        if key not in self.index:
            self.index[key], self._keys[page] = page, key

    def unpublish(self, page: int) -> None:
        if (key := self._keys.pop(page, None)) is not None:
            del self.index[key]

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
