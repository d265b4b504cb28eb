"""On a GPU, where steps are replayed from CUDA graphs: the tiny model, and a few layers of the real one."""

import json

import pytest
import torch

from arc.engine.engine import Engine
from arc.kernels import dispatch
from arc.testing.conformance import AGREE
from arc.testing.harness import config_for, distributions, kl, prompts_of, requests_for, worst_error
from tests.deepseek4.support import FLASH, PIN, v4_engine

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
    # 16 bits also flip choices of entries and experts.
    for dtype, most in (("float32", 2e-3), ("bfloat16", 0.1)):
        engine = v4_engine(tiny_v4, device="cuda", pa_cache_type=name, dtype=dtype)
        divergence = kl(expected, distributions(engine, prompts, 1))
        print(f"{name} {dtype}: KL against the CPU {divergence:.1e}")
        assert divergence < most and engine.status().counters.graph_chunks


@pytest.mark.parametrize(
    ("stored", "bits", "activations"),
    [("fp8", None, "off"), *(("fp4", bits, "off") for bits in (None, 3, 2)), ("fp4", 3, "on")],
)
def test_layers_at_the_real_widths_agree_with_the_references(
    tmp_path, monkeypatch, stored, bits, activations
):
    """One of each kind, with fewer experts, and so far into a sequence that the indexer must choose.

    Rounding to 16 bits now and then changes a token's experts, so the median has the tighter limit. With FP8
    activations, a slightly different input may round to the next code. That makes the KL some 20 times as
    large, even between two runs of the references.
    """
    limit = 10 * AGREE if activations == "on" else AGREE
    layers = {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1}
    shapes = FLASH | layers | {"vocab_size": 512, "n_routed_experts": 24, "expert_dtype": stored}
    (tmp_path / "config.json").write_text(json.dumps(shapes))
    options = {"device": "cuda", "dummy_weights": True, "expert_bits": bits, "prefix_cache_n": 0}
    options |= {"max_seqs": 1, "max_seq_len": 4096, "max_step_tokens": 1024, "fp8_activations": activations}
    tuned = Engine(config_for(tmp_path, **options))
    plain = Engine(config_for(tmp_path, {"ARC_CUDA_GRAPHS": "0"}, **options), tuned.model)

    def run(engine):
        prompts = prompts_of([2570])
        return [distributions(engine, prompts, 2400, as_decoding=False), distributions(engine, prompts, 2550)]

    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "runs_triton", lambda tensor: False)
        expected = run(plain)

    def divergences():
        return [(a.exp() * (a - b)).sum(1) for a, b in zip(expected, run(tuned), strict=True)]

    intact = divergences()
    for kind, each in zip(("prefill", "decoding"), intact, strict=True):
        print(f"{stored} {bits} {kind}: KL has median {each.median():.1e} and mean {each.mean():.1e}")
        assert 0 < each.median() < limit and each.mean() < 5 * limit
    assert tuned.status().counters.graph_chunks
    with torch.inference_mode():
        tuned.model.layers[1].ffn.experts.down.weight.zero_()
    assert all(a.median() > 2 * max(AGREE, b.median()) for a, b in zip(divergences(), intact, strict=True))
