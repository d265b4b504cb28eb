import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from arc.testing import checkpoints
from arc.testing.conformance import SAME, Conformance
from arc.testing.harness import engine_for, held_bytes, prompts_of, requests_for, worst_error
from arc.types.context import BuildContext
from arc.types.errors import ArcError
from arc_plugins.gemma4.config import FULL, SLIDING, read_config
from tests.families import quantise

GLOBAL_HEADS = {"global_head_dim": 128, "num_global_key_value_heads": 1}
LARGE = GLOBAL_HEADS | {
    "layer_types": [SLIDING, FULL],
    "sliding_window": 40,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
}
MIXTURE = LARGE | {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
}
SMALL = LARGE | {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "attention_k_eq_v": False,
    "vocab_size_per_layer_input": 512,
    "hidden_size_per_layer_input": 16,
}


def write(folder, config, model_type="gemma4_text"):
    def edit(model):
        for index, layer in enumerate(model.model.layers):
            layer.layer_scalar.fill_(0.7 + 0.2 * index)  # a buffer, which `write` leaves at 1
            if config.get("enable_moe_block"):  # `write` draws these around 0, which would hide the router
                layer.router.scale.add_(1).mul_(10)
                layer.router.per_expert_scale.add_(1)

    # Gemma does not divide its scores by the root of the head size.
    return checkpoints.write(folder, model_type, 0.4, edit, **config)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return write(tmp_path_factory.mktemp("mixture"), MIXTURE)


class TestMixture(Conformance):
    """The 26B, which has all that the 31B has."""

    lengths = (1, 33, 65, 100, 200)

    @pytest.fixture
    def checkpoint(self, mixture):
        return mixture


class TestSmall(Conformance):
    lengths, can_draft = TestMixture.lengths, False

    @pytest.fixture(scope="class")
    @classmethod
    def checkpoint(cls, tmp_path_factory):
        return write(tmp_path_factory.mktemp("small"), SMALL)


@pytest.mark.parametrize(
    ("model_type", "config", "tower"),
    [
        ("gemma4", SMALL, "audio_tower"),
        ("gemma4", MIXTURE, "vision_tower"),
        ("gemma4_unified", LARGE, "vision_embedder"),
    ],
)
def test_a_multimodal_checkpoint_loads_for_text(tmp_path, model_type, config, tower):
    """In the published layout, with the published keys for the full layers' heads."""
    source = write(tmp_path / "text", config, f"{model_type}_text")
    text = json.loads((source / "config.json").read_text()) | GLOBAL_HEADS
    del text["per_layer_config"]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "text_config": text}))
    tensors = load_file(source / "model.safetensors")
    tensors = {name.replace("model.", "model.language_model.", 1): x for name, x in tensors.items()}
    save_file(tensors | {f"model.{tower}.weight": torch.ones(1)}, tmp_path / "model.safetensors")
    engine, requests = engine_for(tmp_path), requests_for(prompts_of([70]))
    assert worst_error(source, requests, engine.generate(requests)) < SAME
    assert "text only" in engine.config.spec.notices[0]
    held = sum(parameter.numel() for parameter in engine.model.parameters())
    assert held == pytest.approx(engine.config.spec.parameters, rel=0.01)


def test_a_quantised_checkpoint_matches_its_twin_and_its_promised_size(tmp_path):
    packed = quantise.write(write(tmp_path, LARGE | {"intermediate_size": 256}), "fp8")
    engine, requests = engine_for(packed), requests_for(prompts_of([70]), 4)
    assert worst_error(tmp_path, requests, engine.generate(requests)) < SAME
    assert held_bytes(engine.model) == pytest.approx(engine.config.budget.weight_bytes, rel=0.02)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"top_k_experts": 5}, "top_k_experts"),
        ({"moe_intermediate_size": None}, "moe_intermediate_size"),
        ({"hidden_activation": "silu"}, "hidden_activation"),
        ({"layer_types": [FULL, SLIDING]}, "layer_types"),
        ({"per_layer_config": {"1": {"sliding_window": 8}}}, "sliding_window"),
        ({"per_layer_config": {"1": {"num_key_value_heads": 3}}}, "per_layer_config"),
        ({"rope_parameters": {"rope_theta": 1e4}}, "rope_parameters"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2}}, "rope_scaling"),
    ],
)
def test_refused_configs(mixture, changes, message):
    with pytest.raises(ArcError, match=message):
        read_config(json.loads((mixture / "config.json").read_text()) | changes, BuildContext())
