"""Quantised caches: close to the unquantised one, and the same cache however it was filled."""

from importlib.resources import files

import pytest
import torch
from msgspec.structs import replace

from arc.cache.stores import CACHE_TYPES
from arc.config.resolve import resolve
from arc.engine.engine import Engine
from arc.layers.attention import Attention
from arc.testing import checkpoints
from arc.testing.harness import distributions, engine_for, kl, prompts_of, requests_for
from arc.types.request import Sampling

PROMPTS = prompts_of((330, 400, 290))
SCORE_FROM = 250


def scored(model, cache_type, **options):
    return distributions(engine_for(model, pa_cache_type=cache_type, **options), PROMPTS, SCORE_FROM)


@pytest.fixture(scope="module")
def exact(tiny_qwen3):
    return scored(tiny_qwen3, "auto")


def test_fewer_bits_lose_more(tiny_qwen3, exact):
    order = ["f8e4m3", "turboquant-4", "turboquant", "turboquant-3", "turboquant-aggressive"]
    assert {*order, "auto"} == set(CACHE_TYPES)
    losses = [kl(exact, scored(tiny_qwen3, cache_type)) for cache_type in order]
    assert losses == sorted(losses)
    assert 1e-5 < losses[0] < losses[-1] < 0.25


@pytest.mark.parametrize("cache_type", ["turboquant", "f8e4m3"])
@pytest.mark.parametrize(
    "sliding", [{}, {"use_sliding_window": True, "sliding_window": 150, "max_window_layers": 1}]
)
def test_scoring_reads_the_cache_as_decoding_does(tmp_path, cache_type, sliding):
    model = checkpoints.write(tmp_path, "qwen3", **sliding)
    engine = engine_for(model, pa_cache_type=cache_type, pa_block_size=32, prefix_cache_n=0)
    [prompt] = prompts_of([100])
    [output] = engine.generate(requests_for([prompt], 120, sampling=Sampling(temperature=1, seed=0)))
    decoded = torch.tensor([entry.logprob for entry in output.logprobs])

    def gap(engine):
        logprobs = distributions(engine, [prompt + output.tokens], len(prompt), as_decoding=False)
        return (logprobs[range(120), output.tokens] - decoded).abs().mean()

    assert gap(engine) < 0.05 * gap(engine_for(model))


@pytest.mark.parametrize("window", [None, 150])
def test_what_a_prompts_query_reads_does_not_depend_on_its_chunk(tmp_path, window):
    sliding = {"use_sliding_window": True, "sliding_window": window, "max_window_layers": 1} if window else {}
    model = checkpoints.write(tmp_path, "qwen3", **sliding)
    exact, whole, cut = (
        distributions(engine_for(model, pa_cache_type=name, max_step_tokens=size), PROMPTS, 1, False)
        for name, size in (("auto", 2048), ("turboquant", 2048), ("turboquant", 37))
    )
    assert kl(whole, cut) < 1e-5 < 1e-3 < kl(exact, whole)


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_balancing_makes_outlier_keys_harmless(tmp_path, monkeypatch, model_type):
    plain = checkpoints.write(tmp_path / "plain", model_type)
    loud = checkpoints.write(tmp_path / "loud", model_type, edit=checkpoints.add_key_outliers)
    exact = scored(plain, "auto")
    assert kl(exact, scored(loud, "auto")) < 1e-6
    usual = kl(exact, scored(plain, "turboquant"))
    assert kl(exact, scored(loud, "turboquant")) < 1.25 * usual
    monkeypatch.setattr(Attention, "key_balance", lambda self, _: torch.ones(2, 64))
    assert kl(exact, scored(loud, "turboquant")) > 3 * usual


def test_a_prefix_hit_resumes_on_the_grid_and_changes_nothing(tiny_qwen3, exact):
    engine = engine_for(tiny_qwen3, pa_cache_type="turboquant", max_seqs=3)
    cold = distributions(engine, PROMPTS, 270, as_decoding=False)
    engine.generate(requests_for(prompts_of([200] * 3, seed=1)))  # overwrites every row's ring
    warm = distributions(engine, PROMPTS, 270, as_decoding=False)
    assert engine.status().counters.prefix_hit_tokens == 3 * 256
    assert kl(cold, warm) < 1e-5


def test_a_repeated_prompt_takes_all_but_256_tokens_from_the_cache(tmp_path):
    model = checkpoints.write(tmp_path, "qwen3", max_position_embeddings=8192, num_hidden_layers=1)
    engine = engine_for(model, pa_cache_type="turboquant", pa_context_len=8192)
    cached = [engine.generate(requests_for(prompts_of([4096]), 1))[0].cached_tokens for _ in range(2)]
    assert cached == [0, 3840]


@pytest.mark.parametrize("prefix_cache_n", [None, 0])
def test_a_preempted_request_replays_its_answer_as_it_was_decoded(tiny_qwen3, prefix_cache_n):
    requests = requests_for(prompts_of((270, 250, 200)), 150, sampling=Sampling(temperature=1, seed=0))
    options = {"pa_cache_type": "turboquant", "pa_block_size": 32, "prefix_cache_n": prefix_cache_n}
    roomy, tight = (engine_for(tiny_qwen3, pa_context_len=size, **options) for size in (4096, 960))
    expected, got = (
        torch.tensor([[entry.logprob for entry in output.logprobs] for output in engine.generate(requests)])
        for engine in (roomy, tight)
    )
    assert tight.status().counters.preemptions > roomy.status().counters.preemptions == 0
    assert (expected - got).abs().mean() < 1e-3


def test_forks_share_their_prompt_and_agree_with_it(tiny_qwen3):
    engine = engine_for(tiny_qwen3, pa_cache_type="turboquant", max_step_tokens=2048)
    first, *forks = engine.generate(requests_for([PROMPTS[1]] * 3, 4))
    assert [output.cached_tokens for output in (first, *forks)] == [0, 256, 256]
    assert forks[0].logprobs == forks[1].logprobs
    assert forks[0].logprobs[0].top[0][1] == pytest.approx(first.logprobs[0].top[0][1], abs=0.01)


@pytest.mark.flag("ARC_TURBOQUANT_KV", "on", "off")
@pytest.mark.parametrize(("flag", "cache_type"), [("0", "auto"), ("1", "turboquant")])
def test_the_eager_cache_gives_what_the_paged_one_does(tiny_qwen3, flag, cache_type):
    engine = engine_for(tiny_qwen3, {"ARC_TURBOQUANT_KV": flag}, paged_attn="off")
    assert kl(scored(tiny_qwen3, cache_type), distributions(engine, PROMPTS, SCORE_FROM)) < 1e-6
    status = engine.status()
    assert (status.cache.type, status.cache.paged) == (cache_type, False)
    assert bool(status.counters.eager_turboquant_steps) == (flag == "1")
    assert status.counters.prefix_query_tokens == 0


@pytest.mark.parametrize("cache_type", CACHE_TYPES)
def test_capacity_is_that_of_the_tensors_and_within_the_budget(tiny_qwen3, cache_type):
    engine = engine_for(tiny_qwen3, pa_cache_type=cache_type, pa_context_len=None, pa_memory_mb=8)
    cache = engine.status().cache
    assert 0.97 * 2**23 < cache.bytes - engine.config.budget.scratch_bytes < 1.001 * 2**23
    assert cache.bytes_per_token == cache.bytes / cache.tokens >= cache.page_bytes_per_token


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_prompt_that_nearly_fills_a_packed_cache_is_scored_in_chunks(tiny_qwen3, device):
    engine = engine_for(
        tiny_qwen3, device=device, pa_cache_type="turboquant", pa_context_len=2048, max_step_tokens=300
    )
    if device == "cuda":
        reserved = torch.cuda.max_memory_allocated()  # warm-up's peak, and the cache
        reserved += engine.status().cache.bytes
    [output] = engine.generate(requests_for(prompts_of([2047]), 5, score_from=1))
    assert (len(output.prompt_logprobs), len(output.tokens), output.finish_reason) == (2046, 1, "length")
    assert all(-50 < entry.logprob < 0 for entry in output.prompt_logprobs)
    if device == "cuda":
        assert torch.cuda.max_memory_allocated() <= reserved


def test_real_weights_keep_their_quality_after_a_hit(smollm2):
    from transformers import AutoTokenizer

    text = files("arc.eval").joinpath("default_text.txt").read_text("utf-8")
    tokens = AutoTokenizer.from_pretrained(smollm2)(text).input_ids
    windows, score_from = [tokens[:512], tokens[1500:2012]], 260
    plain = engine_for(smollm2)
    exact = distributions(plain, windows, score_from, as_decoding=False)
    packed = Engine(resolve(replace(plain.config.options, pa_cache_type="turboquant"), {}), plain.model)
    packed.generate(requests_for([window[:score_from] for window in reversed(windows)], 1))
    assert 1e-4 < kl(exact, distributions(packed, windows, score_from, as_decoding=False)) <= 0.006
    assert packed.status().counters.prefix_hit_tokens == 2 * 256
