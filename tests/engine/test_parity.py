"""In float32 with the unquantised cache, a batch gets the logprobs that transformers gives each alone."""

import pytest

from tests import checkpoints
from tests.engine.support import LENGTHS, engine_for, prompts_of, requests_for, worst_error

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
SLIDING = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def sliding_qwen3(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("sliding"), "qwen3", **SLIDING)


@pytest.fixture(
    params=[
        ("smollm2", "cpu"),
        ("tiny_qwen3", "cpu"),
        ("sliding_qwen3", "cpu"),
        pytest.param(("sliding_qwen3", "cuda"), marks=pytest.mark.gpu),
    ],
    ids="-".join,
)
def run(request):
    """Runs 8 unequal prompts at once, checks them, and returns the counters."""
    model, device = request.getfixturevalue(request.param[0]), request.param[1]

    def run(repeats=1, lengths=LENGTHS, fields=None, **options):
        engine = engine_for(
            model, device=device, dtype="float32", pa_cache_type="auto", pa_block_size=8, **options
        )
        requests = requests_for(prompts_of(lengths), **fields or {})
        for _ in range(repeats):
            assert worst_error(model, requests, engine.generate(requests)) < 1e-3
        assert engine.status().cache.pages_used == 0
        return engine.status().counters

    return run


def test_ragged_batch(run):
    counters = run(max_step_tokens=1024, fields={"score_from": 1})
    assert counters.decoded_sequences == 8 * counters.decode_steps > 0
    assert counters.partial_chunks == counters.prefix_hit_tokens == counters.preemptions == 0


def test_small_chunks_mixed_with_decoding(run):
    counters = run(max_step_tokens=37, fields={"score_from": 1})
    assert counters.partial_chunks > 8
    assert counters.mixed_steps > 8


def test_prefix_hits(run):
    counters = run(repeats=2)
    assert counters.prefix_hit_tokens == sum((length - 1) // 8 * 8 for length in LENGTHS)


@pytest.mark.parametrize("prefix_cache_n", [None, 0])
def test_preemption(run, prefix_cache_n):
    counters = run(
        lengths=range(2, 10), fields={"max_tokens": 30}, pa_context_len=160, prefix_cache_n=prefix_cache_n
    )
    assert counters.preemptions > 0
    assert counters.generated_tokens == 8 * 30


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True, "shard_size": "200KB"}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 48, "num_key_value_heads": 4}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
        ("qwen3", {"head_dim": 128, "num_attention_heads": 6, "attention_bias": True}),
    ],
)
def test_variants(tmp_path, device, model_type, config):
    model = checkpoints.write(tmp_path, model_type, **config)
    requests = requests_for(prompts_of(), score_from=1)
    engine = engine_for(model, device=device, dtype="float32", pa_cache_type="auto")
    assert worst_error(model, requests, engine.generate(requests)) < 1e-3


def test_the_check_notices_a_different_model(tmp_path, tiny_llama):
    scaled = checkpoints.write(tmp_path, "llama", rope_parameters=LLAMA3_ROPE)
    requests = requests_for(prompts_of())
    assert worst_error(scaled, requests, engine_for(tiny_llama).generate(requests)) > 0.01
