"""Snapshots of state that cannot be cut back. A prefix hit needs one where it ends, as well as the pages."""

from arc.scheduler.pages import PagePool


class Snapshots:
    """A pool of slots, each known by the key of the last page before its position.

    A request holds one only until its row has a copy. So the least recently used is free to be replaced.
    """

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.pending: dict[bytes, int] = {}  # those that the step being planned will write

    def can_use(self, key: bytes) -> bool:
        """Whether the snapshot is on the device, or there is a slot to bring it to."""
        return key in self.pool.index or self.pool.can_take(1)

    def take(self, key: bytes) -> int | None:
        """A slot for this step to write. None if the snapshot exists, or if the step has taken them all."""
        if key in self.pool.index:
            self.pool.release(*self.pool.use([key]))  # it becomes the last to be replaced
        elif key not in self.pending and self.pool.can_take(1):
            self.pending[key] = self.pool.take(1)[0]
            return self.pending[key]
        return None

    def publish(self) -> None:
        """Offers the planned step's snapshots to later steps."""
        for key, slot in self.pending.items():
            self.pool.publish(slot, key)
            self.pool.release(slot)
        self.pool.back_up(self.pending)
        self.pending.clear()

    def discard(self, keys: list[bytes]) -> None:
        for key in keys:
            self.pool.discard(key)
