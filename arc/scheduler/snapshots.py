"""Snapshots of state that cannot be cut back. A prefix hit needs one where it ends, as well as the pages."""

from arc.scheduler.pages import PagePool


class Snapshots:
    """A pool of slots, each known by the key of the last page before its position.

    No request holds one: a hit copies it. So the least recently used is always free to be replaced.
    """

    def __init__(self, total: int) -> None:
        self.pool = PagePool(total)
        self.pending: dict[bytes, int] = {}  # those that the step being planned will write

    def __contains__(self, key: bytes) -> bool:
        return key in self.pool.index

    def use(self, key: bytes) -> int:
        """Returns a snapshot's slot, and makes it the last to be replaced."""
        slot = self.pool.index[key]
        self.pool.share(slot)
        self.pool.release(slot)
        return slot

    def take(self, key: bytes) -> int | None:
        """A slot for this step to write. None if the snapshot exists, or if the step has taken them all."""
        if key in self:
            self.use(key)
        elif key not in self.pending and self.pool.can_take(1):
            self.pending[key] = self.pool.take(1)[0]
            return self.pending[key]
        return None

    def publish(self) -> None:
        """Offers the planned step's snapshots to later steps."""
        for key, slot in self.pending.items():
            self.pool.publish(slot, key)
            self.pool.release(slot)
        self.pending.clear()

    def discard(self, keys: list[bytes]) -> None:
        for key in filter(self.__contains__, keys):
            self.pool.unpublish(self.pool.index[key])
