"""config.json and its neighbours, read as their authors meant them."""

import json
from pathlib import Path

import pytest

from arc.config.options import EngineOptions
from arc.config.resolve import resolve
from arc.frontend.frontend import Frontend
from arc.frontend.request import PromptRequest, Settings
from arc.types.context import BuildContext
from arc.types.errors import ArcError
from arc.types.request import Limits
from arc.weights.checkpoint import Checkpoint
from arc_plugins.deepseek4.config import V4Config
from arc_plugins.gemma3n.config import read_config as read_gemma
from arc_plugins.qwen3.config import read_config as read_qwen
from tests.config.support import SMALL, arc, model_folder
from tests.config.test_doctor import V4
from tests.families.test_gemma3n import TINY

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GEMMA = SMALL | TINY | {"model_type": "gemma3n_text"}


def write(tmp_path, config=SMALL, **files):
    folder = model_folder(tmp_path, config)
    for name, content in files.items():
        Path(folder, f"{name}.json").write_text(json.dumps(content))
    return folder


def resolved(folder, **options):
    return resolve(EngineOptions(model_id=folder, device="cpu", **options), {})


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_theta": 5e5, "rope_parameters": {"rope_type": "default"}},
        {"rope_theta": 5e5, "rope_parameters": {"rope_theta": 1e6}},
        {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_scaling": YARN | {"type": "linear", "rope_theta": 1e6}},
        {"rope_parameters": YARN, "rope_scaling": None},
        {"rope_parameters": YARN, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {"rope_scaling": YARN | {"attention_factor": None, "beta_fast": None}},
        {"rope_scaling": YARN, "original_max_position_embeddings": 4096},
        {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}},
        {"rope_scaling": YARN | {"factor": None}},
    ],
)
def test_each_spelling_of_rope_gives_transformers_angles(changes):
    import torch
    from transformers import AutoConfig
    from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

    from arc.layers.rotary import rotary_cos_sin

    positions = torch.tensor([1, 50])
    ours = rotary_cos_sin(positions, read_qwen(SMALL | changes, BuildContext()).rope, 128)
    theirs = Qwen3RotaryEmbedding(AutoConfig.for_model(**json.loads(json.dumps(SMALL | changes))))
    cos, sin = theirs(torch.zeros(1), positions[None])
    torch.testing.assert_close(ours, torch.stack([cos, sin], -1)[0, :, :64], atol=1e-4, rtol=0)


def test_an_added_rope_scaling_keeps_theta_in_every_family():
    qwen = read_qwen(SMALL | {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": YARN}, BuildContext())
    assert (qwen.rope.rope_type, qwen.rope.rope_theta, qwen.spec().notices) == ("yarn", 1e6, ())

    ropes = {"full_attention": {"rope_theta": 5e5}, "sliding_attention": {"rope_theta": 2e4}}
    gemma = read_gemma(GEMMA | {"rope_parameters": ropes, "rope_scaling": YARN}, BuildContext())
    assert [(r.rope_type, r.rope_theta) for r in (gemma.rope, gemma.local_rope)] == [
        ("yarn", 5e5),
        ("default", 2e4),
    ]

    v4 = V4Config.read(
        V4 | {"rope_parameters": {"main": {"rope_theta": 2e4}, "compress": {"rope_theta": 5e5}}},
        BuildContext(),
    )
    assert [(r.rope_type, r.rope_theta) for r in (v4.plain_rotary, v4.compressed_rotary)] == [
        ("default", 2e4),
        ("yarn", 5e5),
    ]


def test_an_absent_key_has_transformers_default():
    assert (
        read_qwen(SMALL | {"use_sliding_window": True, "max_window_layers": 0}, BuildContext()).window(0)
        == 4096
    )
    bare = {key: value for key, value in GEMMA.items() if key != "final_logit_softcapping"}
    assert read_gemma(bare, BuildContext()).final_logit_softcapping == 30


@pytest.mark.parametrize(
    ("config", "files", "message"),
    [
        (SMALL | {"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor is 0.5"),
        (
            SMALL | {"rope_theta": 1e4, "rope_parameters": {"rope_theta": 1e6}, "rope_scaling": YARN},
            {},
            "but in rope_p",
        ),
        (SMALL | {"rope_parameters": {"full_attention": YARN}}, {}, "rope_parameters must be one object"),
        (SMALL | {"rope_scaling": {"type": "linear"}}, {}, "needs a factor"),
        (SMALL | {"is_causal": False}, {}, "is_causal"),
        (
            SMALL | {"model_type": "qwen3_moe", "num_experts": 4, "num_local_experts": 8},
            {},
            "num_local_experts",
        ),
        (GEMMA | {"rope_parameters": {"rope_theta": 5e5}}, {}, "an entry for full_attention"),
        (V4 | {"partial_rotary_factor": 0.5}, {}, "qk_rope_head_dim disagree"),
        (V4 | {"layer_types": ["sliding_attention"] * 43}, {}, "compress_ratios disagree"),
        (V4 | {"expert_dtype": "nvfp4"}, {}, "expert_dtype is nvfp4"),
        (SMALL | {"quantization": {"bits": 4}}, {}, "quantization in config.json"),
        (SMALL | {"compression_config": {"format": "dense"}}, {}, "compression_config"),
        (SMALL, {"hf_quant_config": {"quant_algo": "FP8"}}, "hf_quant_config.json"),
        (SMALL, {"quantize_config": {"bits": 4}}, "quantize_config.json"),
        (SMALL, {"adapter_config": {}}, "adapter_config.json"),
    ],
)
def test_what_would_be_misread_is_refused_by_name(tmp_path, config, files, message):
    with pytest.raises(ArcError, match=message):
        resolved(write(tmp_path, config, **files))


def test_overrides_are_merged_and_one_that_is_beaten_is_noticed(tmp_path):
    folder = write(tmp_path, SMALL | {"rope_parameters": {"rope_theta": 1e6, "rope_type": "default"}})
    config = resolved(folder, hf_overrides={"rope_parameters": YARN, "torch_dtype": None})
    assert config.max_seq_len == 131072 and "torch_dtype" not in config.checkpoint.config
    assert config.checkpoint.config["rope_parameters"]["rope_theta"] == 1e6
    (notice,) = resolved(folder, hf_overrides={"rope_theta": 5e5}).spec.notices
    assert "rope_theta is 500000.0" in notice


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--hf-overrides", "{rope_theta: 1}"), "not JSON"),
        (("--default-chat-template-kwargs", "[]"), "JSON object"),
        (("--revision", "v2"), "is a folder"),
        (("--tokenizer", ""), "is empty"),
    ],
)
def test_bad_overrides_are_wrong_usage(tmp_path, options, message):
    result = arc("flags", "-m", write(tmp_path), *options)
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"tokenizer_config": {"eos_token": "<|im_end|>"}}, (2, 9)),
        ({"special_tokens_map": {"eos_token": {"content": "<|im_end|>"}}}, (2, 9)),
        ({"tokenizer_config": {"eos_token": "</s>"}}, (2, 5)),
        ({"tokenizer_config": {"eos_token": "<beyond>"}}, (2,)),
        ({"generation_config": {"eos_token_id": [-1, 3]}}, (3, 2)),
    ],
)
def test_end_tokens_come_from_every_file_of_the_tokenizer_in_use(tmp_path, files, expected):
    added = [{"id": 9, "content": "<|im_end|>"}, {"id": 600, "content": "<beyond>"}]
    tokenizer = {"added_tokens": added, "model": {"vocab": {"</s>": 5}}}
    folder = write(tmp_path, SMALL | {"eos_token_id": 2}, tokenizer=tokenizer, **files)
    assert Checkpoint.open(folder).eos_token_ids == expected
    (other := tmp_path / "other").mkdir()
    other = write(other, tokenizer=tokenizer)
    assert set(Checkpoint.open(folder, tokenizer=other).eos_token_ids) <= {2, 3}


def test_generation_config_is_checked_and_nothing_in_it_is_dropped_unsaid(tmp_path):
    stated = {
        "top_k": 20,
        "min_p": None,
        "do_sample": False,
        "max_new_tokens": 64,
        "num_beams": 4,
        "typical_p": 1,
    }
    defaults = Checkpoint.open(write(tmp_path, generation_config=stated)).generation_defaults
    assert defaults.sampling == {"top_k": 20, "temperature": 0}
    assert (defaults.max_new_tokens, defaults.not_applied) == (64, ("num_beams",))
    for key, value in [("top_p", 7), ("max_new_tokens", 0), ("temperature", "warm")]:
        result = arc("doctor", "-m", write(tmp_path, generation_config={key: value}))
        assert result.exit_code == 1 and "generation_config.json" in result.stdout and key in result.stdout


def test_max_new_tokens_limits_only_a_request_that_sets_no_limit(tmp_path):
    config = resolved(write(tmp_path, generation_config={"max_new_tokens": 5}))
    frontend = Frontend(config, None, Limits(vocab_size=512, max_seq_len=100, eos_token_ids=()))

    def limit(**settings):
        generation = frontend.prepare(PromptRequest(prompts=[[1]], settings=Settings(**settings)))
        return generation.choices[0].request.max_tokens

    assert (limit(), limit(max_tokens=9), limit(min_tokens=7)) == (5, 9, 7)
