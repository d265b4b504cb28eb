"""Sizing the prefix cache's tier in host memory."""

from typing import NamedTuple

from arc.config.budget import MEGABYTE, Budget, gigabytes, page_bytes
from arc.system.cpu import host_memory_bytes

SWAPPED_ROWS_SHARE = 1 / 16  # of the tier, at most, for the rings and states of swapped-out sequences


class HostSizes(NamedTuple):
    slots: list[int]  # on each rank, by kind of `Copy`
    tokens: int


def size_host_tier(budget: Budget, pages: int) -> HostSizes | None:
    """Shares the tier out in the proportions of a cache of so many pages. None if there is no tier."""
    if not (megabytes := budget.options.pa_host_memory_mb):
        return None
    room = megabytes * MEGABYTE // budget.machine.ranks.count
    rows = budget.max_seqs
    if budget.ring_bytes:
        rows = min(rows, max(1, int(room * SWAPPED_ROWS_SHARE) // budget.ring_bytes))
    room = max(0, room - rows * budget.ring_bytes)

    windows = dict.fromkeys(stream.window for stream in budget.spec.streams)
    totals = [budget.group_pages(pages, window) for window in windows] + [budget.snapshots(pages)]
    sizes = [page_bytes(each for each in budget.stores if each.stream.window == window) for window in windows]
    whole = sum(total * size for total, size in zip(totals, [*sizes, budget.snapshot_bytes], strict=True))
    slots = [total * room // max(1, whole) for total in totals]
    usable = all(count > budget.head_pages for count in slots[:-1]) and bool(slots[-1]) == bool(totals[-1])
    tokens = (max(slots[:-1]) - budget.head_pages) * budget.settings.page_size if usable else 0
    return HostSizes([*slots, rows], tokens)


def host_tier_obstacle(budget: Budget) -> str | None:
    """Why this machine cannot have the tier, if it cannot."""
    asked, memory = (budget.options.pa_host_memory_mb or 0) * MEGABYTE, host_memory_bytes()
    beside = 0 if budget.machine.gpu else budget.fixed_bytes + budget.cache_bytes(budget.pages)
    if asked and asked + beside >= memory:
        model = f", of which the model and its cache take {gigabytes(beside)}" if beside else ""
        return (
            f"--pa-host-memory-mb asks for {gigabytes(asked)}, "
            f"but this machine or its container has {gigabytes(memory)}{model}"
        )
    return None
