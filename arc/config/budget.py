"""Whether a model fits, by arithmetic on its config. The engine's own figures come from what it allocates."""

import os
from bisect import bisect_right
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from arc.config.machine import Setup
from arc.models.spec import ModelSpec
from arc.types.footprint import Footprint
from arc.types.stream import CacheType

DEFAULT_MAX_SEQS = {"cuda": 256, "cpu": 16}
DEFAULT_MAX_STEP_TOKENS = {"cuda": 8192, "cpu": 512}
DEFAULT_GPU_MEMORY_FRACTION = 0.9
DEFAULT_CPU_CACHE_MB = 2048
MEGABYTE = 2**20
# An allowance for CUDA's context, activations and graphs. It lowers the estimate, and never causes a refusal.
GPU_WORKSPACE_BYTES = 3 * 2**30


@dataclass(frozen=True)
class Fit:
    """One model, with one cache type, on this machine."""

    setup: Setup
    spec: ModelSpec
    cache_type: CacheType
    itemsize: int
    rollback: int = 0

    @property
    def footprint(self) -> Footprint:
        has_heads = any(stream.row == "heads" for stream in self.spec.streams)
        return Footprint(
            self.cache_type, self.setup.page_size, self.itemsize, self.rollback, has_heads, self.setup.pinned
        )

    @property
    def memory_bytes(self) -> int:
        """The total, not what is free, so that resolving again with the model loaded gives the same."""
        return self.setup.gpu.memory_bytes if self.setup.gpu else host_memory_bytes()

    @property
    def weight_bytes(self) -> int:
        return self.spec.weight_bytes(self.itemsize)

    @property
    def page_bytes(self) -> int:
        """Of each page that a long context adds: windowed streams count only if there are no others."""
        lasting = [stream for stream in self.spec.streams if stream.window is None]
        return sum(map(self.footprint.page_bytes, lasting or self.spec.streams))

    @property
    def ring_bytes(self) -> int:
        """Of one sequence."""
        return sum(map(self.footprint.ring_bytes, self.spec.streams))

    @property
    def window_bytes(self) -> int:
        """What each of `max_seqs` takes from the pages that last: its rings, and its windowed pages."""
        sizes = [
            self._row_pages(s.window) * self.footprint.page_bytes(s) for s in self.spec.streams if s.window
        ]
        return self.ring_bytes + (sum(sizes) if len(sizes) < len(self.spec.streams) else 0)

    @property
    def max_seqs(self) -> int:
        """As requested, or else the default, halved until windows leave most of the room to other pages."""
        options = self.setup.options
        if options.max_seqs:
            return options.max_seqs
        count = DEFAULT_MAX_SEQS[self.setup.device]
        if self.setup.gpu:
            room = (options.pa_memory_mb or 0) * MEGABYTE or self.memory_bytes - self.weight_bytes
            while count > 1 and count * self.window_bytes > room / 4:
                count //= 2
        return count

    @property
    def max_seq_len(self) -> int:
        return self.setup.options.max_seq_len or self.spec.max_positions

    @property
    def max_step_tokens(self) -> int:
        return self.setup.options.max_step_tokens or DEFAULT_MAX_STEP_TOKENS[self.setup.device]

    @property
    def tokens(self) -> int:
        """About how many the cache will hold."""
        options, page_size = self.setup.options, self.setup.page_size
        if options.pa_context_len:
            return options.pa_context_len
        pages = self.pages_within(self._cache_budget(GPU_WORKSPACE_BYTES))
        return max(0, pages - self.footprint.head_pages) * page_size

    def pages_for(self, tokens: int) -> int:
        return self.footprint.head_pages + -(-tokens // self.setup.page_size)

    def share(self, pages: int, window: int | None) -> int:
        """A group's pages. A windowed one never needs more than every row's window and one step's tokens."""
        if window is None or not self.setup.paged:
            return pages
        return min(pages, self.max_seqs * self._row_pages(window) + self.pages_for(self.max_step_tokens))

    def cache_bytes(self, pages: int) -> int:
        """Of a cache whose longest-lived group has this many pages."""
        sizes = Counter[int | None]()
        for stream in self.spec.streams:
            sizes[stream.window] += self.footprint.page_bytes(stream)
        paged = sum(self.share(pages, window) * size for window, size in sizes.items())
        return self.max_seqs * self.ring_bytes + paged

    def pages_within(self, budget: int) -> int:
        # Pages beyond every row's full context only serve the prefix cache, which a default CPU run forgoes.
        frugal = self.setup.gpu is None and not self.setup.options.pa_memory_mb
        bounded = frugal or all(stream.window for stream in self.spec.streams)
        most = self.max_seqs * self.pages_for(self.max_seq_len + 2 * self.rollback) if bounded else 2**31 - 1
        return bisect_right(range(most + 1), budget, key=self.cache_bytes) - 1

    def obstacle(self) -> str | None:
        """Why this is certain not to fit, or None."""
        options = self.setup.options
        where = f"the {self.setup.gpu.name}" if self.setup.gpu else "this machine"
        memory = f"{where} has {gigabytes(self.memory_bytes)} of memory"
        weights = f"the weights take {gigabytes(self.weight_bytes)}"
        if self.weight_bytes >= self.memory_bytes:
            hint = "; --dtype bfloat16 would halve them" if self.itemsize == 4 else ""
            return "; ".join([f"{weights}, and {memory}{hint}", *self.spec.notices])

        rings = self.max_seqs * self.ring_bytes
        if options.pa_context_len:
            cache = self.cache_bytes(self.pages_for(options.pa_context_len))
        elif (cache := self._cache_budget(0)) < self.cache_bytes(1):
            if cache <= 0:
                return f"{weights} and {memory}, which leaves no cache within --pa-memory-fraction"
            windows = f" beside {gigabytes(rings)} of exact windows; lower --max-seqs" if rings else ""
            return f"a cache of {gigabytes(cache)} has no room for a page{windows}"
        if (options.pa_context_len or options.pa_memory_mb) and self.weight_bytes + cache > self.memory_bytes:
            return f"{weights} and the cache asked for takes {gigabytes(cache)}, but {memory}"
        return None

    def crowding(self) -> str | None:
        """Says so if the weights would fit but for what the GPU holds already."""
        gpu = self.setup.gpu
        if gpu is None or not gpu.free_bytes <= self.weight_bytes < gpu.memory_bytes:
            return None
        return (
            f"the weights take {gigabytes(self.weight_bytes)}, and only {gigabytes(gpu.free_bytes)} "
            "of the GPU is free: nvidia-smi shows what is using it"
        )

    def _row_pages(self, window: int) -> int:
        return self.pages_for(window + self.rollback) + 2

    def _cache_budget(self, workspace_bytes: int) -> int:
        options = self.setup.options
        if options.pa_memory_mb or self.setup.gpu is None:
            return (options.pa_memory_mb or DEFAULT_CPU_CACHE_MB) * MEGABYTE
        fraction = options.pa_memory_fraction or DEFAULT_GPU_MEMORY_FRACTION
        return int(fraction * self.memory_bytes) - self.weight_bytes - workspace_bytes


def host_memory_bytes() -> int:
    """The machine's memory, or a container's share of it."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # the file says "max" where there is no limit
            sizes.append(int(Path("/sys/fs/cgroup", limit).read_text()))
    return min(sizes)


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"
