"""The format that a config gives each module, and the configs that are refused before any download."""

import json
import os
from pathlib import Path

import pytest

from arc.config.options import EngineOptions
from arc.config.resolve import resolve
from arc.quant.declared import declared_formats
from arc.types.context import BuildContext
from arc.types.errors import ArcError
from arc.weights.checkpoint import Checkpoint
from tests.config.support import QWEN3_8B, model_folder
from tests.families.quantise import CONFIGS

INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
FLOAT8 = {"num_bits": 8, "type": "float", "strategy": "channel"}


def compressed(weights=INT4, stored_as="pack-quantized", targets=("Linear",), inputs=None, **others):
    group = {"targets": targets, "weights": weights, "input_activations": inputs}
    settings = {"format": stored_as, "config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    return {"quant_method": "compressed-tensors"} | settings | others


def formats_of(config, modules):
    """Modules go by their names in a text model, from the layer's number on."""
    usual, rules, _ = declared_formats(json.loads(json.dumps(config)))
    context = BuildContext(dense_format=usual, stored_expert_format=usual, rules=rules)
    return {
        name: context.format_of(
            f"model.layers.{name}" if name[0].isdigit() else name,
            "head" if name == "lm_head" else "expert" if ".experts." in name else "dense",
        )
        for name in modules
    }


def resolved(folder, quantization):
    return resolve(
        EngineOptions(
            model_id=model_folder(folder, QWEN3_8B, quantization_config=quantization), device="cpu"
        ),
        {},
    )


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        (
            CONFIGS["fp8"] | {"modules_to_not_convert": ["model.language_model.layers.1.mlp.gate", "o_proj"]},
            {"1.mlp.gate": None, "1.mlp.gate_proj": "fp8", "2.self_attn.o_proj": None, "lm_head": None},
        ),
        (
            CONFIGS["awq"] | {"modules_to_not_convert": ["model.layers.1"], "group_size": 64},
            {"1.mlp.up_proj": None, "11.mlp.up_proj": "awq-g64"},
        ),
        (
            CONFIGS["gptq"] | {"modules_in_block_to_quantize": [["mlp.up_proj"]]},
            {"1.mlp.up_proj": "gptq", "1.self_attn.o_proj": None},
        ),
        (
            {"quant_algo": "FP8", "ignore": ["language_model.model.layers.1.self_attn*"]},
            {"1.self_attn.o_proj": None, "11.self_attn.o_proj": "fp8-tensor", "lm_head": "fp8-tensor"},
        ),
        ({"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"}, {"1.mlp.up_proj": None}),
        (
            compressed(ignore=["model.layers.1.mlp", "re:.*self_attn"]),
            {"1.mlp.up_proj": "pack-quantized", "1.self_attn.o_proj": None, "lm_head": "pack-quantized"},
        ),
        (
            compressed(FLOAT8, "naive-quantized", ["re:.*mlp"], sparsity_config={"format": "dense"}),
            {"1.mlp.experts.7.up_proj": "fp8-channel-w8a16", "1.self_attn.o_proj": None},
        ),
    ],
)
def test_each_tool_names_modules_in_its_own_way(quantization, expected):
    assert formats_of({"quantization_config": quantization}, expected) == expected


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        (
            {"quant_method": "bitsandbytes"},
            "bitsandbytes.*supported: .*fp8, awq, gptq, compressed-tensors, modelopt",
        ),
        ({"quant_method": "gguf"}, "gguf.*supported"),
        ("awq", "awq.*supported"),
        (CONFIGS["awq"] | {"version": "gemv"}, "version = gemv; supported: gemm"),
        (CONFIGS["awq"] | {"group_size": 16}, "group_size = 16; supported: 32, 64, 128"),
        (CONFIGS["awq"] | {"bits": "four"}, "cannot read.*bits"),
        (CONFIGS["fp8"] | {"weight_block_size": [32, 32]}, r"weight_block_size = \[32, 32\]"),
        (CONFIGS["fp8"] | {"moe_quant_algo": "W4A8"}, "moe_quant_algo = W4A8"),
        (CONFIGS["gptq"] | {"desc_act": True}, r"desc_act \(g_idx\) = True"),
        (CONFIGS["gptq"] | {"checkpoint_format": "marlin"}, "marlin"),
        (CONFIGS["gptq"] | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "bits = 8"),
        (CONFIGS["nvfp4"] | {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (
            CONFIGS["nvfp4"]
            | {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}},
            "MXFP8",
        ),
        (compressed(INT4 | {"actorder": "group"}), r"actorder \(g_idx\) = group"),
        (compressed(INT4 | {"num_bits": 8}), "num_bits = 8"),
        (compressed(INT4 | {"strategy": "channel"}), "strategy = channel"),
        (compressed(inputs=FLOAT8), "input_activations"),
        (compressed(stored_as="int-quantized"), "format = int-quantized"),
        (compressed(FLOAT8 | {"strategy": "group"}, "float-quantized"), "strategy = group"),
        (compressed(transform_config={"config_groups": {"R1": {}}}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (compressed(targets=["Linear", "Embedding"]), "embedding table"),
        (compressed(targets=["re:.*(mlp"]), "no regular expression"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, quantization, message):
    with pytest.raises(ArcError, match=message):
        resolved(tmp_path, quantization)


def test_each_format_is_sized_and_what_is_not_honoured_is_said(tmp_path):
    layers = {"self_attn": {"quant_algo": "FP8"}, "mlp": {"quant_algo": "NVFP4"}}
    config = resolved(tmp_path, {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers})
    attention, mlp = 36 * 4096 * (2 * 4096 + 2 * 1024), 36 * 3 * 4096 * 12288
    expected = {"nvfp4": mlp * 4.5 / 8, "fp8-tensor": attention, "float32": 4 * 2 * 151936 * 4096}
    assert config.weight_formats == pytest.approx(expected, rel=2e-3)
    static, four_bits = config.spec.notices
    assert "input_scale is skipped" in static and "4-bit inputs" in four_bits


QWEN_MIXED = {"3.self_attn.q_proj": "fp8-tensor", "0.linear_attn.in_proj_z": "fp8-tensor", "lm_head": "nvfp4"}
QWEN_MIXED |= {"0.linear_attn.in_proj_a": None, "mtp.fc": None, "mtp.layers.0.self_attn.q_proj": None}
BLOCKS = {"0.self_attn.q_proj": "fp8", "0.mlp.gate_proj": "fp8", "lm_head": None}
PUBLISHED = {
    "DeepSeek-V4-Flash": {"layers.0.attn.wq_a": "fp8", "lm_head": None},
    "Gemma-4-26B-A4B-NVFP4": {
        "1.experts.3.up_proj": "nvfp4",
        "1.mlp.up_proj": None,
        "1.self_attn.q_proj": None,
    },
    "Gemma-4-31B-IT-NVFP4": {"1.mlp.up_proj": "nvfp4", "1.self_attn.q_proj": None, "lm_head": None},
    "Llama-3.1-70B-Instruct-FP8": {"1.mlp.up_proj": "fp8-tensor", "lm_head": None},
    "Qwen3-30B-A3B-FP8": BLOCKS | {"0.mlp.experts.3.gate_proj": "fp8", "0.mlp.gate": None},
    "Qwen3-32B-FP8": BLOCKS,
    "Qwen3-8B-FP8": BLOCKS,
    "Qwen3-4B-AWQ": {"0.mlp.up_proj": "awq", "lm_head": None},
    "Qwen3.6-27B-NVFP4": QWEN_MIXED | {"0.mlp.up_proj": "nvfp4"},
    "Qwen3.6-35B-A3B-NVFP4": QWEN_MIXED
    | {"0.mlp.experts.9.up_proj": "nvfp4", "0.mlp.shared_expert.up_proj": "nvfp4", "0.mlp.gate": None},
    "Qwen3.8-27B-FP8": BLOCKS
    | {"0.linear_attn.in_proj_qkv": "fp8", "0.linear_attn.in_proj_a": None, "mtp.fc": None},
    # The hub's summary of this one has no strategy and no activations, so the spelling of FP8 is the default.
    "Qwen3.8-27B-NVFP4-unsloth": {"55.mlp.up_proj": "nvfp4-pack-quantized", "0.linear_attn.in_proj_a": None}
    | dict.fromkeys(
        ["56.mlp.up_proj", "0.linear_attn.in_proj_z", "3.self_attn.o_proj", "lm_head"], "fp8-tensor-w8a16"
    )
    | {"mtp.layers.0.mlp.up_proj": None},
    "format-ct-fp8-dynamic-Llama-4-Scout": {"0.feed_forward.experts.0.up_proj": "fp8-channel"}
    | {"0.self_attn.q_proj": None, "lm_head": None},
    "format-ct-pack-quantized-Kimi-K2.5": {"1.mlp.experts.0.up_proj": "pack-quantized-g32"}
    | {"1.mlp.shared_experts.up_proj": None, "0.mlp.up_proj": None, "lm_head": None},
}


@pytest.mark.skipif("PUBLISHED_CONFIGS" not in os.environ, reason="needs a folder of published configs")
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_configs(name):
    """Each has a subfolder, with its config.json or else what the hub's API says of it."""
    folder = Path(os.environ["PUBLISHED_CONFIGS"], name)
    if (folder / "config.json").is_file():
        config = Checkpoint.open(str(folder)).config
    else:
        config = json.loads((folder / "hub-info.json").read_text())["config"]
    assert formats_of(config, PUBLISHED[name]) == PUBLISHED[name]
