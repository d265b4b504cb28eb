"""How many pages each group gets, and so how long a sequence may be."""

from arc.config.budget import DEFAULT_CPU_CACHE_MB, MEGABYTE
from arc.config.resolve import EngineConfig
from arc.scheduler.group import Group
from arc.scheduler.pages import ContiguousPool, PagePool
from arc.types.errors import ArcError


def size_groups(
    config: EngineConfig, windows: list[int | None], gpu_bytes: int | None, overshoot: int
) -> tuple[list[Group], int]:
    """The groups, and the longest sequence that they hold. `gpu_bytes` is what the GPU has left for them."""
    options, fit = config.options, config.fit
    head_pages = fit.footprint.head_pages
    if options.pa_context_len:
        pages = fit.pages_for(options.pa_context_len + overshoot)
    else:
        budget = (options.pa_memory_mb or DEFAULT_CPU_CACHE_MB) * MEGABYTE
        if gpu_bytes is not None and not options.pa_memory_mb:
            budget = gpu_bytes
        if (pages := fit.pages_within(budget)) <= head_pages:
            ring_bytes = fit.max_seqs * fit.ring_bytes
            rings = f", of which {ring_bytes // MEGABYTE} MB grow with --max-seqs" if ring_bytes else ""
            raise ArcError(
                f"the cache has {max(0, budget) // MEGABYTE} MB but needs at least "
                f"{-(-fit.cache_bytes(fit.pages_for(1)) // MEGABYTE)} MB{rings}; give it more with "
                "--pa-memory-mb or --pa-memory-fraction, or lower --max-seqs or --max-step-tokens"
            )

    held = (pages - head_pages) * config.page_size - overshoot
    if options.max_seq_len and options.max_seq_len > held:
        raise ArcError(f"--max-seq-len is {options.max_seq_len}, but the cache holds only {held} tokens")
    pool = PagePool if config.paged else ContiguousPool
    groups = [Group(pool(fit.share(pages, w)), config.page_size, w, head_pages) for w in windows]
    return groups, min(config.max_seq_len, held)
