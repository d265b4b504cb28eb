"""Ragged batches against transformers, which runs each sequence alone and with no cache."""

import json
import shutil

import pytest

from arc.testing.harness import prompts_of, requests_for, worst_error
from tests.deepseek4.support import PIN, v4_engine

LENGTHS = (1, 3, 4, 5, 126, 127, 128, 129, 255, 256, 257)
BOTH_STATES = pytest.mark.parametrize("flags", [{PIN: "0"}, {PIN: "1"}], ids=["resizing", "pinned"])


def error_of(folder, engine, prompts, max_tokens, **fields):
    requests = requests_for(prompts, max_tokens, **fields)
    error = worst_error(folder, requests, engine.generate(requests))
    print(f"worst logprob error {error:.1e}")
    return error


def test_concurrent_prompts_through_150_tokens(tiny_v4):
    engine = v4_engine(tiny_v4, pa_context_len=8192)
    assert error_of(tiny_v4, engine, prompts_of(LENGTHS), 150, score_from=1) < 1e-3
    counters = engine.status().counters
    assert counters.mixed_steps and counters.decoded_sequences > 10 * counters.decode_steps


def test_the_indexer_really_drops_entries(tiny_v4, tmp_path):
    shutil.copytree(tiny_v4, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"index_topk": 9}))
    assert error_of(tiny_v4, v4_engine(tmp_path), prompts_of([60]), 4) > 1e-2


@BOTH_STATES
@pytest.mark.parametrize("chunk", [7, 131])
def test_odd_prefill_chunks(tiny_v4, flags, chunk):
    engine = v4_engine(tiny_v4, flags, max_step_tokens=chunk)
    assert error_of(tiny_v4, engine, prompts_of((5, 127, 258)), 10, score_from=1) < 1e-3
    assert engine.status().counters.partial_chunks


@BOTH_STATES
@pytest.mark.parametrize("page", [128, 256])
def test_prefix_hits_refill_the_rings(tiny_v4, flags, page):
    engine = v4_engine(tiny_v4, flags, pa_block_size=page)
    (text,), (other,) = prompts_of([264]), prompts_of([300], seed=1)
    engine.generate(requests_for([text], 2))
    engine.generate(requests_for([other], 2))  # so that no row's ring still holds that text
    prompts = [text[:129], text[:130] + other[:9], text[:257], text[:256] + other[:140]]
    assert error_of(tiny_v4, engine, prompts, 10) < 1e-3
    assert engine.status().counters.prefix_hit_tokens == 2 * 256 + 2 * 128 * (page == 128)


def test_the_eager_cache(tiny_v4):
    assert error_of(tiny_v4, v4_engine(tiny_v4, paged_attn="off"), prompts_of((3, 125, 254)), 8) < 1e-3


def test_small_tiles_change_nothing(tiny_v4, monkeypatch):
    monkeypatch.setattr("arc.cache.stores.vectors.TILE_BYTES", 200_000)
    assert error_of(tiny_v4, v4_engine(tiny_v4), prompts_of((2, 3, 9, 140)), 4, score_from=1) < 1e-3
