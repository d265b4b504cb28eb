"""Qwen2, Mistral, SmolLM3 and Granite, each with all that sets it apart from Llama."""

import json

import pytest

from arc.testing import checkpoints
from arc.testing.conformance import SAME, Conformance
from arc.testing.harness import config_for, engine_for, prompts_of, requests_for, worst_error
from arc.types.errors import ArcError

MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.3,
    "logits_scaling": 1.5,
    "rms_norm_eps": 0.01,  # large enough to show if it is not rescaled with the stream
}
CONFIGS = {
    "qwen2": {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    "mistral": {"sliding_window": 150},
    "ministral": {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
    "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": 0},
    "granite": MULTIPLIERS | {"mlp_bias": True, "attention_bias": True},
    "granitemoe": MULTIPLIERS | {"num_local_experts": 4, "intermediate_size": 128},
}


class TestFamily(Conformance):
    lengths = (1, 33, 65, 100, 200)

    @pytest.fixture(scope="class", params=["qwen2", "mistral", "smollm3", "granitemoe"])
    @classmethod
    def checkpoint(cls, request, tmp_path_factory):
        return checkpoints.write(
            tmp_path_factory.mktemp(request.param), request.param, **CONFIGS[request.param]
        )


@pytest.mark.parametrize("model_type", ["granite", "ministral"])
def test_a_family_s_other_model_type_matches_transformers(tmp_path, model_type):
    folder = checkpoints.write(tmp_path, model_type, **CONFIGS[model_type])
    requests = requests_for(prompts_of((7, 100)), score_from=1)
    assert worst_error(folder, requests, engine_for(folder).generate(requests)) < SAME


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("qwen2", "hidden_act", "gelu"),
        ("mistral", "layer_types", ["full_attention"]),
        ("smollm3", "use_sliding_window", True),
        ("smollm3", "no_rope_layers", [1]),
        ("granite", "residual_multiplier", 0),
        ("granitemoe", "num_experts_per_tok", 9),
    ],
)
def test_what_would_change_the_model_is_refused_by_name(tmp_path, model_type, key, value):
    (tmp_path / "config.json").write_text(
        json.dumps(checkpoints.SHAPE | {"model_type": model_type, key: value})
    )
    with pytest.raises(ArcError, match=key):
        config_for(tmp_path)
