"""The conformance suite's check of the host tier."""

from contextlib import closing
from pathlib import Path
from typing import Any

from arc.engine.engine import Engine
from arc.engine.status import Counters
from arc.testing.harness import config_for, engine_for, prompts_of, requests_for
from arc.types.layouts import EXACT_GRID

NEW_TOKENS = 8


def evict_from_device(engine: Engine) -> None:
    """Takes every page on the device, as other requests would, so that only the host tier can hit."""
    assert engine.scheduler.host
    for pool in engine.scheduler.host.pools:
        for page in pool.take(pool.total):
            pool.release(page)


def assert_host_tier_changes_nothing(checkpoint: Path, **options: Any) -> Counters:
    """Compares an engine that swaps and hits in host memory with one that has room for all.

    On a GPU it compares bits. It returns the first one's counters.
    """
    options = {"max_seqs": 3} | options
    config = config_for(checkpoint, **options)
    page, head = config.page_size, config.budget.head_pages
    # The prompts fit two at a time, with one page to spare, and soon each needs another.
    pages = EXACT_GRID // page + 1
    requests = requests_for(prompts_of([pages * page - 4] * 3), NEW_TOKENS)
    tight: dict[str, Any] = {"pa_context_len": (2 * pages + head + 1) * page - 4, "pa_host_memory_mb": 64}
    with closing(engine_for(checkpoint, **options)) as engine:
        expected = engine.generate(requests)
    with closing(engine_for(checkpoint, None, **options | tight)) as engine:
        first = engine.generate(requests)
        evict_from_device(engine)
        again, status = engine.generate(requests), engine.status()

    counters = status.counters
    assert counters.swaps == counters.preemptions and counters.host_hit_tokens >= EXACT_GRID
    # Sliding windows alone free pages as fast as they take them.
    assert counters.swaps or all(stream.window for stream in config.spec.streams)
    assert counters.prefill_tokens + counters.prefix_hit_tokens == counters.prompt_tokens, "work was redone"
    assert all(output.cached_tokens >= EXACT_GRID for output in again)
    assert status.cache.pages_used == 0 < status.cache.host_pages_used
    tolerance = 0 if config.gpu else 1e-3 if config.cache_type.name == "auto" else 0.05
    for ours, theirs in zip(first + again, expected * 2, strict=True):
        assert ours.tokens == theirs.tokens
        for one, other in zip(ours.logprobs, theirs.logprobs, strict=True):
            assert abs(one.logprob - other.logprob) <= tolerance
    return counters
