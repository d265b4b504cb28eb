"""The compressors' window of raw rows: pinned or resizing, and under rollback."""

import json
import random
from dataclasses import replace

import pytest
import torch

from arc.bench.driver.guards import check_engagement
from arc.cache.stores import CACHE_TYPES
from arc.cache.stores.base import CacheSettings
from arc.cache.stores.ring import RingStore
from arc.cache.stores.vectors import VectorStore
from arc.config.options import EngineOptions
from arc.config.resolve import resolve
from arc.engine.engine import Engine
from arc.testing.harness import engine_for, prompts_of, requests_for
from arc.types.step import Step
from arc_plugins.deepseek4.config import xs_window
from flags import CUDA_GRAPHS
from tests.config.support import arc, install_driver
from tests.deepseek4.support import FLASH, PIN, TINY, Passes, random_model, read_config, stores_of, v4_engine


def trace(engine, lengths=(101, 105, 229), steps=45):
    """Each step's logits and widths by ratio, and at the end all compressed rows."""
    logits, widths, compute = [], {4: set(), 128: set()}, engine.model.logits
    engine.model.logits = lambda hidden: logits.append(compute(hidden)) or logits[-1]
    cache = engine.runner.cache
    for request in requests_for(prompts_of(lengths), steps):
        engine.submit(request)
    while not engine.idle:
        engine.step()
        for store in stores_of(cache, RingStore):
            widths[store.ring.period].add(store.row_state.shape[1] // engine.config.max_seqs)
    # The last slot takes what is discarded.
    entries = [store.pages[:, :-1] for store in stores_of(cache, VectorStore) if store.stride > 1]
    return torch.cat(logits), entries, widths, engine.status()


def test_the_widths():
    assert (xs_window(4).width, xs_window(128).width) == (24, 144)
    assert read_config(FLASH).spec().max_rollback == 16


@pytest.mark.flag("ARC_V4_XS_PIN_WINDOW", "on", "off")
def test_pinned_and_resizing_are_bit_identical(tiny_v4):
    logits, entries, widths, status = trace(v4_engine(tiny_v4, {PIN: "1"}))
    free_logits, free_entries, free_widths, free_status = trace(v4_engine(tiny_v4, {PIN: "0"}))
    assert len(logits) == 3 * 45 and torch.equal(logits, free_logits)
    assert len(entries) == 3 and all(map(torch.equal, entries, free_entries)) and all(map(torch.any, entries))

    assert widths == {4: {24}, 128: {144}}
    assert len(free_widths[4]) > 1 and max(free_widths[4]) == 7
    assert len(free_widths[128]) > 30 and max(free_widths[128]) == 127
    counters, free_counters = status.counters, free_status.counters
    assert (status.cache.rings, counters.ring_resizes, counters.pinned_steps) == ("PINNED", 0, counters.steps)
    assert (free_status.cache.rings, free_counters.pinned_steps) == ("RESIZING", 0)
    assert free_counters.ring_resizes > 40


def test_graph_capture_gets_a_constant_width_with_the_flag_off(tiny_v4, monkeypatch):
    install_driver(monkeypatch)
    monkeypatch.setenv(PIN, "0")
    (state,) = json.loads(arc("flags", PIN, "--json", "-m", tiny_v4).stdout)
    assert (state["requested"], state["effective"]) == (False, True) and "graph capture" in state["reason"]

    options = EngineOptions(model_id=str(tiny_v4), max_seqs=4, pa_context_len=1024, max_step_tokens=512)
    streams = resolve(options, {PIN: "0", "ARC_CUDA_GRAPHS": "0"}).spec.streams
    assert {stream.ring.pinned for stream in streams if stream.ring} == {False}
    # What was resolved for capture, run here on the CPU. test_gpu.py captures it.
    config = resolve(options, {PIN: "0"})
    config = replace(config, device="cpu", gpu=None, flags=config.flags.override(CUDA_GRAPHS, False, ""))
    *_, widths, status = trace(Engine(config), (126,), 6)
    assert widths == {4: {24}, 128: {144}} and status.cache.rings == "PINNED"


def test_the_pin_does_not_void_a_benchmark_of_another_family(tiny_llama):
    engine = engine_for(tiny_llama, {PIN: "1"})
    engine.generate(requests_for(prompts_of([5]), 3))
    status = engine.status()
    assert status.cache.rings is None and PIN in status.unused_flags
    check_engagement(status, status.counters)


@pytest.mark.parametrize("pinned", [True, False])
@pytest.mark.parametrize("depth", [3, 16])
def test_rejected_drafts_leave_no_trace(pinned, depth):
    """Rows keep random numbers of drafts, across both ratios' boundaries. The last row is padding."""
    model, rng, starts = random_model(), random.Random(0), [1, 110, 119, 240]
    streams, texts = read_config(TINY, **{PIN: pinned}).spec().streams, torch.tensor(prompts_of([384] * 4))
    settings = CacheSettings(CACHE_TYPES["auto"], 128, 4, rollback=depth)
    expected = model(texts.flatten(), Passes(streams, settings, 4).prefill([384] * 4)).view(4, 384, -1)

    passes, lengths, step = Passes(streams, settings, 4), torch.tensor(starts), Step()
    model(torch.cat([text[:n] for text, n in zip(texts, starts, strict=True)]), passes.prefill(starts))
    while (lengths - torch.tensor(starts)).min() < 24:
        step.length_bounds = [(n, n + depth + 1) for n in lengths.tolist()]
        for store in passes.cache.stores.values():
            if store.needs_length_bounds:
                store.begin_step(step, lengths)
        positions = lengths[:, None] + torch.arange(depth + 1)
        kept = torch.tensor([rng.choice([1, 1, 2, 3, depth + 1]) for _ in starts])
        right = positions < (lengths + kept)[:, None]
        tokens = torch.where(right, texts.gather(1, positions), 2)
        positions, tokens = (
            torch.cat([x, torch.full_like(x[:1], y)]) for x, y in ((positions, -1), (tokens, 0))
        )
        hidden = model(tokens.flatten(), passes.decode(positions)).view(5, depth + 1, -1)[:4]
        wanted = expected[torch.arange(4)[:, None], positions[:4]]
        torch.testing.assert_close(hidden[right], wanted[right], atol=1e-4, rtol=0)
        assert right.all() or (hidden - wanted).abs().max() > 0.1
        lengths += kept
    assert (step.counts["ring_resizes"] > 0) != pinned
