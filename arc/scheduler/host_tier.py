"""The host tier's accounts: what host memory holds, and which copies are under way.

A step's copies make one transfer. Transfers run in order, each after its step, and hold both ends of every
copy until they are done. So a slot can be indexed, and read, as soon as the copy that fills it is planned.
"""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from arc.scheduler.group import BlockTable
from arc.scheduler.pages import PagePool
from arc.types.step import Copy, Step, Transfer


class Swap(NamedTuple):
    """A preempted sequence in host memory. The numbers are slots, in place of its row and its pages."""

    row: int
    block_tables: list[BlockTable]


class HostTier:
    """Keeps slots behind each pool: the cache groups' in their order, then the snapshots', then the rows'."""

    def __init__(self, totals: Sequence[int], slots: Sequence[int]) -> None:
        self.pools = [
            TieredPool(*sizes, self, kind) for kind, sizes in enumerate(zip(totals, slots, strict=True))
        ]
        *self.groups, _, self.rows = self.pools
        self.planned, self.done = Transfer(number=1), 0
        self._in_flight: deque[Transfer] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._in_flight or self.planned)

    @property
    def slots_used(self) -> int:
        """How many of the groups' slots hold a page: an indexed one, or a swapped-out sequence's."""
        return sum(pool.slots.total - pool.slots.blank for pool in self.groups)

    def attach(self, step: Step) -> None:
        """Has the planned copies follow this step."""
        step.transfers_done = self.done
        if self.planned:
            step.transfer, self.planned = self.planned, Transfer(self.planned.number + 1)
            self._in_flight.append(step.transfer)

    def finish(self, done: int) -> None:
        """Learns that the transfers up to this number are done."""
        self.done = done
        while self._in_flight and self._in_flight[0].number <= done:
            transfer = self._in_flight.popleft()
            # Last page first, so that a prefix is evicted from its end.
            for kind, page, slot in reversed(transfer.stores + transfer.loads):
                self.pools[kind].end_copy(page, slot)

    def swap_out(self, row: int, block_tables: list[BlockTable]) -> Swap | None:
        """Saves a row and its pages, which the caller may then release. None if there is no room."""
        tables = list(zip(self.groups, block_tables, strict=True))
        if not (self.rows.slots.can_take(1) and all(p.slots.can_take(len(t.pages)) for p, t in tables)):
            return None
        saved = [_renumbered(table, pool.store(list(table.pages.values()))) for pool, table in tables]
        return Swap(self.rows.store([row])[0], saved)

    def swap_in(self, swap: Swap) -> tuple[int, list[BlockTable]]:
        """Takes a row and pages, and starts to fill them. The swap stays whole until it is dropped."""
        tables = zip(self.groups, swap.block_tables, strict=True)
        loaded = [_renumbered(table, pool.load(list(table.pages.values()))) for pool, table in tables]
        return self.rows.load([swap.row])[0], loaded

    def wanted(self, swap: Swap) -> list[int]:
        """For each group, the free pages that `swap_in` takes."""
        return [
            len(table.pages) - pool.in_use(map(pool.slots.keys.get, table.pages.values()))
            for pool, table in zip(self.groups, swap.block_tables, strict=True)
        ]

    def drop(self, swap: Swap) -> None:
        self.rows.slots.release(swap.row)
        for pool, table in zip(self.groups, swap.block_tables, strict=True):
            for slot in reversed(table.pages.values()):
                pool.slots.release(slot)


class TieredPool(PagePool):
    """A pool with slots in host memory behind it. An indexed page and its slot have the same key."""

    def __init__(self, total: int, slots: int, tier: HostTier, kind: int) -> None:
        super().__init__(total)
        self.slots, self._tier, self._kind = PagePool(slots), tier, kind
        self._copying: Counter[int] = Counter()  # the references that transfers hold to each page
        self._arrivals: dict[int, int] = {}

    def __contains__(self, key: object) -> bool:
        return key in self.index or key in self.slots.index

    def use(self, keys: Sequence[bytes]) -> list[int]:
        """Also takes a page for each key that only the host has, and starts to fill it."""
        return self._bring(keys, [self.slots.index.get(key, -1) for key in keys])

    def load(self, slots: Sequence[int]) -> list[int]:
        """Gives a page for each slot: an indexed one that is the same, or else one that it starts to fill."""
        return self._bring([self.slots.keys.get(slot) for slot in slots], slots)

    def store(self, pages: Sequence[int]) -> list[int]:
        """Gives a slot for each page, which the caller must release. There must be room."""
        keys = [self.keys.get(page) for page in pages]
        slots, fresh = _share_or_take(self.slots, keys)
        for place in fresh:
            self._start_copy(self._tier.planned.stores, pages[place], slots[place])
        return slots

    def back_up(self, keys: Iterable[bytes]) -> None:
        """Copies as many of these pages as fit, from the first, and makes them the last to be evicted."""
        pages = [self.index[key] for key in keys if key in self.index][: len(self.slots.free)]
        for slot in reversed(self.store(pages)):
            self.slots.release(slot)

    def discard(self, key: bytes) -> None:
        super().discard(key)
        self.slots.discard(key)

    def arrival(self, pages: Iterable[int]) -> int:
        latest = max((self._arrivals.get(page, 0) for page in pages), default=0)
        return latest if latest > self._tier.done else 0

    def leaving(self) -> int:
        return sum(self.references[page] == count for page, count in self._copying.items())

    def end_copy(self, page: int, slot: int) -> None:
        self._copying[page] -= 1
        if not self._copying[page]:
            del self._copying[page]
        self.release(page)
        self.slots.release(slot)

    def _bring(self, keys: Sequence[bytes | None], slots: Sequence[int]) -> list[int]:
        pages, fresh = _share_or_take(self, keys)
        for place in fresh:
            self._start_copy(self._tier.planned.loads, pages[place], slots[place])
            self._arrivals[pages[place]] = self._tier.planned.number
        return pages

    def _start_copy(self, copies: list[Copy], page: int, slot: int) -> None:
        copies.append(Copy(self._kind, page, slot))
        self._copying[page] += 1
        self.share(page)
        self.slots.share(slot)


def _share_or_take(pool: PagePool, keys: Sequence[bytes | None]) -> tuple[list[int], list[int]]:
    """Holds a page for each key: the indexed one, or else a fresh one, whose places it also returns."""
    pages = [pool.index.get(key, -1) if key else -1 for key in keys]
    for page in pages:  # first, lest taking evict it
        if page >= 0:
            pool.share(page)
    fresh = [place for place, page in enumerate(pages) if page < 0]
    for place, page in zip(fresh, pool.take(len(fresh)), strict=True):
        pages[place] = page
        if key := keys[place]:
            pool.publish(page, key)
    return pages, fresh


def _renumbered(block_table: BlockTable, pages: list[int]) -> BlockTable:
    return replace(block_table, pages=dict(zip(block_table.pages, pages, strict=True)))
