"""In float32 with the unquantised cache, a batch gets the logprobs that transformers gives each alone."""

import pytest

from arc.testing import checkpoints
from arc.testing.conformance import Parity
from arc.testing.harness import engine_for, prompts_of, requests_for, worst_error

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 64}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class TestRealWeights(Parity):
    @pytest.fixture
    def checkpoint(self, smollm2):
        return smollm2

    @pytest.fixture
    def device(self):
        return "cpu"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True, "shard_size": "200KB"}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 48, "num_key_value_heads": 4}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
        ("qwen3", {"head_dim": 128, "num_attention_heads": 6, "attention_bias": True}),
        ("qwen3", {"rope_parameters": YARN, "max_position_embeddings": 128}),  # the prompts go beyond that
        ("qwen3_moe", {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 48}),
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


@pytest.mark.parametrize("device", DEVICES)
def test_a_long_steps_last_mlp_runs_only_on_the_tokens_that_need_logits(tiny_llama, device):
    model = tiny_llama
    engine = engine_for(model, {"ARC_CUDA_GRAPHS": "0"}, device=device, dtype="float32", pa_cache_type="auto")
    seen = {layer.mlp: [] for layer in engine.model.layers}
    for mlp in seen:
        mlp.register_forward_hook(lambda mlp, inputs, output: seen[mlp].append(len(output)))
    requests = requests_for(prompts_of([100, 28]), 2)
    assert worst_error(model, requests, engine.generate(requests)) < 1e-3
    assert [sizes[0] for sizes in seen.values()] == [128] * (len(seen) - 1) + [32]
