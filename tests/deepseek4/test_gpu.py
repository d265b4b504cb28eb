"""The tiny model on a GPU, where decode steps are replayed from CUDA graphs."""

import pytest

from arc.testing.harness import distributions, kl, prompts_of, requests_for, worst_error
from tests.deepseek4.support import PIN, v4_engine

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("graphs", "rings"), [("1", "PINNED"), ("0", "RESIZING")])
def test_logprobs_match_transformers(tiny_v4, graphs, rings):
    engine = v4_engine(tiny_v4, {PIN: "0", "ARC_CUDA_GRAPHS": graphs}, device="cuda", pa_context_len=8192)
    requests = requests_for(prompts_of((1, 3, 4, 5, 127, 128, 129, 255, 257)), 150)
    for _ in range(2):  # the second time with prefix hits
        error = worst_error(tiny_v4, requests, engine.generate(requests))
        print(f"graphs={graphs}: worst logprob error {error:.1e}")
        assert error < 1e-3
    status = engine.status()
    assert status.cache.rings == rings and status.counters.prefix_hit_tokens
    assert (status.counters.graph_steps > 280) == (status.counters.ring_resizes == 0) == (graphs == "1")


@pytest.mark.parametrize("name", ["auto", "f8e4m3", "turboquant", "turboquant-3"])
def test_each_cache_type_agrees_with_the_cpu(tiny_v4, name):
    prompts = prompts_of((140, 131))
    expected = distributions(v4_engine(tiny_v4, pa_cache_type=name), prompts, 1)
    for dtype, most in (
        ("float32", 2e-3),
        ("bfloat16", 0.1),
    ):  # 16 bits also flip choices of entries and experts
        engine = v4_engine(tiny_v4, device="cuda", pa_cache_type=name, dtype=dtype)
        divergence = kl(expected, distributions(engine, prompts, 1))
        print(f"{name} {dtype}: KL against the CPU {divergence:.1e}")
        assert divergence < most and engine.status().counters.graph_steps > 100
