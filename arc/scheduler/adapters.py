"""Which adapter each of the device's slots holds."""

from arc.scheduler.pages import PagePool
from arc.types.step import AdapterLoad, Step

BASE = 0  # the slot of a sequence without an adapter


class AdapterSlots:
    """A running sequence holds its adapter's slot. Of the free ones, the least recently used is refilled.

    A sequence that finds none free blocks the queue behind it, so the holders drain and no adapter starves.
    """

    def __init__(self, count: int) -> None:
        self.pool = PagePool(count)

    def can_use(self, name: str | None) -> bool:
        return name is None or name.encode() in self.pool or self.pool.can_take(1)

    def use(self, name: str | None, step: Step) -> int:
        """Holds the adapter's slot, and has the step fill it if need be."""
        if name is None:
            return BASE
        if (key := name.encode()) in self.pool:
            return 1 + self.pool.use([key])[0]
        [place] = self.pool.take(1)
        self.pool.publish(place, key)
        step.adapter_loads.append(AdapterLoad(1 + place, name))
        step.counts["lora_loads"] += 1
        return 1 + place

    def release(self, slot: int) -> None:
        if slot != BASE:
            self.pool.release(slot - 1)
