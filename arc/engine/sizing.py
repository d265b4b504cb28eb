"""How many pages each group gets, and so how long a sequence may be."""

from bisect import bisect_right

from arc.engine.config import DEFAULT_CPU_CACHE_MB, EngineConfig
from arc.scheduler.group import Group
from arc.scheduler.pages import ContiguousPool, PagePool
from arc.types.errors import ArcError
from arc.types.footprint import Footprint

MEGABYTE = 2**20


def size_groups(
    config: EngineConfig, footprint: Footprint, windows: list[int | None], gpu_bytes: int | None
) -> tuple[list[Group], int]:
    """The groups, and the longest sequence that they hold. `gpu_bytes` is what the GPU has left for them."""
    options, streams, page_size = config.options, config.spec.streams, footprint.page_size
    page_bytes = [sum(footprint.page_bytes(s) for s in streams if s.window == window) for window in windows]
    ring_bytes = config.max_seqs * sum(footprint.ring_bytes(stream) for stream in streams)

    def pages_for(tokens: int) -> int:
        return footprint.head_pages + -(-tokens // page_size)

    def shares(pages: int) -> list[int]:
        """A windowed group never needs more than every row's window and one step's tokens."""
        step = pages_for(config.max_step_tokens)
        return [
            min(pages, config.max_seqs * (pages_for(window) + 2) + step) if window and config.paged else pages
            for window in windows
        ]

    def cost(pages: int) -> int:
        return ring_bytes + sum(count * size for count, size in zip(shares(pages), page_bytes, strict=True))

    if options.pa_context_len:
        pages = pages_for(options.pa_context_len)
    else:
        budget = (options.pa_memory_mb or DEFAULT_CPU_CACHE_MB) * MEGABYTE
        if gpu_bytes is not None and not options.pa_memory_mb:
            budget = gpu_bytes
        # Pages beyond every row's full context only serve the prefix cache, which a default CPU run forgoes.
        bounded = None not in windows or (gpu_bytes is None and not options.pa_memory_mb)
        most = config.max_seqs * pages_for(config.max_seq_len) if bounded else 2**31 - 1
        pages = bisect_right(range(most + 1), budget, key=cost) - 1
        if pages <= footprint.head_pages:
            rings = f", of which {ring_bytes // MEGABYTE} MB grow with --max-seqs" if ring_bytes else ""
            raise ArcError(
                f"the cache has {max(0, budget) // MEGABYTE} MB but needs at least "
                f"{-(-cost(pages_for(1)) // MEGABYTE)} MB{rings}; give it more with --pa-memory-mb or "
                "--pa-memory-fraction, or lower --max-seqs or --max-step-tokens"
            )

    held = (pages - footprint.head_pages) * page_size
    if options.max_seq_len and options.max_seq_len > held:
        raise ArcError(f"--max-seq-len is {options.max_seq_len}, but the cache holds only {held} tokens")
    pool = PagePool if config.paged else ContiguousPool
    groups = [
        Group(pool(count), page_size, window, footprint.head_pages)
        for count, window in zip(shares(pages), windows, strict=True)
    ]
    return groups, min(config.max_seq_len, held)
