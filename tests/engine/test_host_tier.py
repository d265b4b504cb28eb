"""The host tier beside other features. The conformance suite has each family's case."""

import json

import pytest
import torch

from arc.cache import host
from arc.testing.conformance import ON_GPU
from arc.testing.harness import config_for, engine_for, prompts_of, requests_for
from arc.testing.host_tier import assert_host_tier_changes_nothing
from arc.types.errors import ArcError
from arc.types.step import Copy, Transfer
from tests.config.support import QWEN3_8B, arc, model_folder
from tests.qwen3_5.support import write

DEVICES = ["cpu", pytest.param("cuda", marks=ON_GPU)]


@pytest.mark.parametrize("device", DEVICES)
def test_pages_come_back_whole_in_any_order_and_alignment(monkeypatch, device):
    monkeypatch.setattr(host, "STAGING_BYTES", 500)  # three slots at a time
    wide, odd = torch.randn(3, 9, 4, 2, device=device), torch.randint(255, (2, 9, 5), device=device).byte()
    views = [wide.transpose(0, 1), odd.transpose(0, 1)]
    memory, before = host.HostMemory([views], [8], torch.device(device)), [view.clone() for view in views]
    pages, slots, targets = [8, 0, 3, 4, 6], [2, 3, 4, 7, 0], [1, 2, 5, 7, 8]
    stores = [Copy(0, page, slot) for page, slot in zip(pages, slots, strict=True)]
    memory.launch(
        Transfer(1, stores, [Copy(0, page, slot) for page, slot in zip(targets, slots, strict=True)])
    )
    memory.close()
    assert memory.poll() == 1
    for view, old in zip(views, before, strict=True):
        assert view[targets].equal(old[pages]) and view[[0, 3, 4, 6]].equal(old[[0, 3, 4, 6]])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cache_type", ["auto", "f8e4m3"])
def test_the_other_cache_types(tiny_qwen3, device, cache_type):
    dtype = "bfloat16" if device == "cuda" else "float32"
    assert_host_tier_changes_nothing(tiny_qwen3, device=device, dtype=dtype, pa_cache_type=cache_type)


@pytest.mark.gpu
@pytest.mark.parametrize("closed", [True, False])
def test_its_memory_is_unpinned_before_it_is_freed(closed):
    pages = torch.zeros(4, 1, 1024, device="cuda")
    tier = host.HostMemory([[pages]], [64], pages.device)
    memory = tier.memory
    assert memory.is_pinned()
    if closed:
        tier.close()
    else:
        del tier
    assert not memory.is_pinned()


def test_a_draft_model_goes_on_as_well_after_a_swap_or_a_hit(tiny_qwen3):
    counters = assert_host_tier_changes_nothing(tiny_qwen3, draft=str(tiny_qwen3), mtp_depth=1)
    assert counters.accepted_tokens == counters.draft_tokens > 0


def test_recurrent_state_with_an_mtp_block(tmp_path):
    assert assert_host_tier_changes_nothing(write(tmp_path), draft="mtp", mtp_depth=1).draft_tokens


def test_two_ranks(tiny_qwen3):
    assert assert_host_tier_changes_nothing(tiny_qwen3, tp=2).parallel_steps


def test_a_salt_keeps_its_pages_to_itself(tiny_qwen3):
    engine = engine_for(tiny_qwen3, pa_context_len=256, pa_host_memory_mb=8)

    def cached(seed, salt):
        return engine.generate(requests_for(prompts_of([250], seed), 1, cache_salt=salt))[0].cached_tokens

    assert [cached(0, "a"), cached(1, "a"), cached(0, "b"), cached(0, "a")] == [0, 0, 0, 192]
    counters = engine.status().counters
    assert (counters.host_hit_tokens, counters.host_stored_tokens) == (192, 3 * 192)


def test_doctor_and_start_up_count_the_same_tokens(tiny_qwen3):
    options = ("--pa-context-len", 1024, "--pa-host-memory-mb", 8, "--max-seqs", 8, "--device", "cpu")
    report = json.loads(arc("doctor", "-m", tiny_qwen3, *options, "--json").stdout)
    [promised] = [each["host_tokens"] for each in report["model"]["caches"] if each["type"] == "auto"]
    cache = engine_for(tiny_qwen3, pa_context_len=1024, pa_host_memory_mb=8).status().cache
    assert cache.host_tokens == promised > 1024 and 7.5 * 2**20 < cache.host_bytes <= 8 * 2**20
    assert f"{promised:,} in host memory" in arc("doctor", "-m", tiny_qwen3, *options).stdout


def test_what_cannot_be_had_is_refused(tiny_qwen3, tmp_path):
    with pytest.raises(ArcError, match="this machine or its container has"):
        config_for(tiny_qwen3, pa_host_memory_mb=2**30)
    with pytest.raises(ArcError, match="needs the paged cache"):
        config_for(tiny_qwen3, pa_host_memory_mb=8, paged_attn="off")
    deep = model_folder(tmp_path, QWEN3_8B, vocab_size=8, hidden_size=8, intermediate_size=8)
    with pytest.raises(ArcError, match="too small"):
        engine_for(deep, dummy_weights=True, pa_context_len=64, pa_host_memory_mb=1)
