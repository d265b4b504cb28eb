"""What the two plugins must do. `test_plugins.py` runs this in a process that has them installed."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import arc
from arc.testing import checkpoints, conformance, harness

TOKENIZER = Path(__file__).parent / "data" / "experts-3" / "tokenizer.json"
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def edited(source, target, edit, **config):
    shutil.copytree(source, target)
    save_file(edit(load_file(source / "model.safetensors")), target / "model.safetensors", {"format": "pt"})
    (target / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return target


def round_to_fp8(model):
    for name, parameter in model.named_parameters():
        if "_proj" in name and parameter.dim() > 1:
            parameter.copy_((parameter * 64).to(torch.float8_e4m3fn).float() / 64)


def as_fp8(tensors):
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[f"{name}_scale_inv"] = torch.full([side // 128 for side in tensors[name].shape], 1 / 64)
        tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
    return tensors


def renamed(tensors):
    return {f"wrapped.{name}": x for name, x in tensors.items()} | {"vision.weight": torch.ones(2)}


def generate(model, **options):
    engine = harness.engine_for(model, dtype="float32", pa_cache_type="auto", **options)
    requests = harness.requests_for(harness.prompts_of((5, 40)), 4)
    try:
        return requests, engine.generate(requests)
    finally:
        engine.close()


def error(twin, model, **options):
    return harness.worst_error(twin, *generate(model, **options))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen2")
    return checkpoints.write(folder, "qwen2", edit=round_to_fp8, intermediate_size=256)


@pytest.fixture(scope="module")
def qwen3_moe(tmp_path_factory):
    shape = {"intermediate_size": 256, "moe_intermediate_size": 128, "mlp_only_layers": [0]}
    shape |= {"num_key_value_heads": 4}  # so that two ranks divide FP8 blocks
    shape |= {"num_experts": 4, "num_experts_per_tok": 2, "use_sliding_window": True, "sliding_window": 16}
    return checkpoints.write(tmp_path_factory.mktemp("moe"), "qwen3_moe", edit=round_to_fp8, **shape)


@pytest.fixture(scope="module")
def moe(qwen3_moe, tmp_path_factory):
    folder = edited(
        qwen3_moe, tmp_path_factory.mktemp("own") / "m", renamed, model_type="released_moe", experts=4
    )
    shutil.copy(TOKENIZER, folder)
    return folder


class TestQwen2(conformance.Conformance):
    @pytest.fixture
    def device(self):
        return "cpu"


def test_qwen2_reads_fp8(checkpoint, tmp_path):
    assert error(checkpoint, edited(checkpoint, tmp_path / "m", as_fp8, quantization_config=FP8)) < 1e-3


def test_moe_matches_transformers(qwen3_moe, moe):
    assert error(qwen3_moe, moe) < 1e-3


def test_moe_reads_fp8_on_two_ranks(qwen3_moe, moe, tmp_path):
    assert error(qwen3_moe, edited(moe, tmp_path / "m", as_fp8, quantization_config=FP8), tp=2) < 1e-3


def test_moe_is_refused_a_quantisation_that_it_does_not_list(moe, tmp_path):
    with pytest.raises(arc.ArcError, match="awq"):
        generate(edited(moe, tmp_path / "m", dict, quantization_config={"quant_method": "awq"}))


def test_moe_requantises_its_experts_as_qwen3_does(qwen3_moe, moe):
    ours, theirs = (error(qwen3_moe, model, expert_bits=3) for model in (moe, qwen3_moe))
    assert ours > 1e-2
    assert ours == pytest.approx(theirs, abs=1e-3)


def test_moe_finishes_its_dummy_weights(moe):
    _, outputs = generate(moe, dummy_weights=True)
    assert [entry.logprob for entry in outputs[0].logprobs] == pytest.approx([-math.log(512)] * 4)


def test_moe_has_its_chat_format_and_its_flag(moe):
    options = arc.EngineOptions(model_id=str(moe), device="cpu", pa_context_len=1024)
    with arc.LLM(options, flags={"ARC_RELEASED_MOE": True}) as llm:
        chat = llm.chat("hello", max_tokens=6, temperature=0).token_ids
        loud, quiet = (llm.complete(text, max_tokens=6, temperature=0) for text in ("HELLO", "hello"))
        assert loud.token_ids == chat != quiet.token_ids
        assert {flag.name: flag.effective for flag in llm.status().flags}["ARC_RELEASED_MOE"] is True
