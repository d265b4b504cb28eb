"""How an adapter's files are found, and what is refused in them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from arc import ArcError
from arc.testing.harness import config_for, engine_for, prompts_of, requests_for, worst_error
from arc.weights.adapter import CONFIG_FILE, WEIGHTS_FILE

LAYER = "base_model.model.model.layers.0"
Q_A = f"{LAYER}.self_attn.q_proj.lora_A.weight"


@pytest.fixture
def adapter(adapters, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(adapters["whole"], tmp_path / "adapter")


def set_keys(folder, **keys):
    path = folder / CONFIG_FILE
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def pair(module):
    return {f"{module}.lora_A.weight": torch.ones(8, 4), f"{module}.lora_B.weight": torch.ones(4, 8)}


@pytest.mark.parametrize("holds_base", [False, True])
def test_an_adapter_named_as_the_model_is_served_on_its_base(base, adapters, adapter, holds_base):
    if holds_base:
        shutil.copytree(base, adapter, dirs_exist_ok=True)
        set_keys(adapter, base_model_name_or_path="./gone")
    requests = requests_for(prompts_of([20]), 4)
    outputs = engine_for(adapter).generate(requests)
    assert worst_error(base, requests, outputs, {"": adapters["whole"]}) < 1e-3
    assert worst_error(base, requests, outputs) > 1e-2


@pytest.mark.parametrize("name", [None, "./gone"])
def test_a_base_that_cannot_be_found_is_asked_for(adapter, name):
    set_keys(adapter, base_model_name_or_path=name)
    with pytest.raises(ArcError, match="-m BASE --lora NAME="):
        config_for(adapter)


@pytest.mark.parametrize(
    "keys, words",
    [
        ({"use_dora": True}, "DoRA.*merge"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save.*merge"),
        ({"target_parameters": ["experts.down_proj"]}, "experts.*merge"),
        ({"bias": "all"}, "biases.*merge"),
        ({"peft_type": "IA3"}, "IA3.*merge"),
        ({"init_lora_weights": "pissa"}, "pissa.*merge"),
        ({"r": 4}, "the rank is 4"),
        ({"r": "8"}, "cannot read the adapter_config.json"),
        ({"rank_pattern": {"(": 8}}, "cannot read the adapter_config.json"),
    ],
)
def test_a_config_that_cannot_be_applied_is_refused_by_name(base, adapter, keys, words):
    set_keys(adapter, **keys)
    with pytest.raises(ArcError, match=words):
        config_for(base, lora=(f"a={adapter}",))


@pytest.mark.parametrize(
    "tensors, words",
    [
        (pair("base_model.model.lm_head"), "the head.*merge"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(8, 4)}, "embeddings.*merge"),
        (pair(f"{LAYER}.mlp.experts.0.up_proj"), "experts.*merge"),
        ({f"{LAYER}.input_layernorm.weight": torch.ones(4)}, "input_layernorm.*merge"),
        (pair(f"{LAYER}.self_attn.other_proj"), "other_proj.*no such projection"),
        ({Q_A: torch.ones(8, 4)}, "a base of other shapes.*merge"),
        ({Q_A: None}, "lacks .*q_proj.lora_A"),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_refused_by_name(base, adapter, tensors, words):
    tensors = load_file(adapter / WEIGHTS_FILE) | tensors
    save_file({name: each for name, each in tensors.items() if each is not None}, adapter / WEIGHTS_FILE)
    with pytest.raises(ArcError, match=words):
        engine_for(base, lora=(f"a={adapter}",))


@pytest.mark.parametrize(
    "lora, words",
    [(("a",), "NAME=PATH"), (("=b",), "NAME=PATH"), (("a=b", "a=c"), "twice"), (("default=b",), "itself")],
)
def test_each_adapter_needs_a_name_of_its_own(base, lora, words):
    with pytest.raises(ArcError, match=words):
        config_for(base, lora=lora)
