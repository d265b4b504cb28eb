"""The newest output items, for clients that send an item's id back in its place.

The Vercel AI SDK does so unless it is told not to. Ids are random, so only an item's own client can name it.
"""

import threading
from collections import OrderedDict
from typing import Any

import msgspec

MAX_BYTES = 64 << 20
_OVERHEAD_BYTES = 256  # of an entry, beside its JSON


class RecentItems:
    """Forgets the least recently used items first. Any thread may call it."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._items: OrderedDict[str, bytes] = OrderedDict()
        self._room = max_bytes
        self._lock = threading.Lock()

    def add(self, item: dict[str, Any]) -> None:
        data = msgspec.json.encode(item)
        with self._lock:
            self._items[item["id"]] = data
            self._room -= len(data) + _OVERHEAD_BYTES
            while self._room < 0:
                self._room += len(self._items.popitem(last=False)[1]) + _OVERHEAD_BYTES

    def get(self, item_id: str) -> bytes | None:
        """The item's JSON, unless it has been forgotten."""
        with self._lock:
            if item_id in self._items:
                self._items.move_to_end(item_id)
            return self._items.get(item_id)


recent_items = RecentItems()
