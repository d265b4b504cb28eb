"""Checkpoints as they are published, what is refused, and the memory that the state takes."""

import json
import os
from contextlib import closing
from pathlib import Path

import pytest

from arc.config.describe import open_checkpoint, target_context
from arc.config.machine import resolve_machine
from arc.config.options import EngineOptions
from arc.config.resolve import resolve_model
from arc.engine.build import build_model
from arc.models.loading import checkpoint_tensors, on_meta_device
from arc.models.stored import usual_name
from arc.testing import checkpoints
from arc.testing.conformance import SAME
from arc.testing.harness import config_for, engine_for, held_bytes, prompts_of, requests_for, worst_error
from arc.types.errors import ArcError
from tests.config.support import arc
from tests.families import quantise
from tests.qwen3_5.support import DENSE, MIXTURE, as_published, write

WIDE = {"linear_key_head_dim": 128, "linear_value_head_dim": 64, "linear_num_value_heads": 4, "head_dim": 128}
SIZES_27B = {
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 48,
    "max_position_embeddings": 262144,
    "dtype": "bfloat16",
}
QUANTISED = "_proj|in_proj_qkv|in_proj_z"
REQUESTS = requests_for(prompts_of([3, 70]), 4, score_from=1)


def test_a_multimodal_checkpoint_with_tied_embeddings(tmp_path):
    twin = write(tmp_path / "text", tie_word_embeddings=True)
    engine = engine_for(as_published(twin, tmp_path))
    assert worst_error(twin, REQUESTS, engine.generate(REQUESTS)) < SAME
    assert "vision tower" in engine.config.spec.notices[0]


@pytest.mark.parametrize(("method", "tp"), [("fp8", 2), ("nvfp4", 1)])
def test_a_quantised_mixture_matches_its_twin_and_takes_what_its_config_promises(tmp_path, method, tp):
    twin = write(tmp_path / "text", mixture=True, shared_expert_intermediate_size=256, **WIDE)
    packed = quantise.write(twin, method, {QUANTISED: getattr(quantise, method)})
    with closing(engine_for(as_published(packed, tmp_path), tp=tp, draft="mtp", mtp_depth=1)) as engine:
        assert worst_error(twin, REQUESTS, engine.generate(REQUESTS)) < SAME
    assert held_bytes(engine.model) == pytest.approx(engine.config.budget.weight_bytes, rel=0.04)


@pytest.mark.skipif("PUBLISHED_CONFIGS" not in os.environ, reason="Arc does not ship the published index")
def test_every_name_in_the_published_index_is_loaded_or_of_the_vision_tower():
    folder = Path(os.environ["PUBLISHED_CONFIGS"]) / "Qwen3.8-27B"
    options = EngineOptions(model_id=str(folder), dummy_weights=True, device="cpu")
    config = resolve_model(resolve_machine(options), open_checkpoint(options))
    model = build_model(config)
    with on_meta_device(config.dtype), target_context(config, config.checkpoint).active():
        model.attach_mtp()
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    names = {usual_name(model, name) for name in index}
    vision = {name for name in names if "visual." in name}
    assert names - vision == checkpoint_tensors(model).keys() and vision and all(map(model.ignores, vision))


def test_a_save_that_has_lost_its_mtp_block_converts_but_does_not_draft(tmp_path):
    saved = checkpoints.write(tmp_path / "saved", "qwen3_5_moe_text", **MIXTURE)
    assert arc("convert", "-m", saved, "--expert-bits", 3, tmp_path / "converted").exit_code == 0
    assert engine_for(tmp_path / "converted").generate(requests_for([[3, 4]], 2))[0].tokens
    with pytest.raises(ArcError, match=r"mtp\..* is missing"):
        engine_for(saved, draft="mtp")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("layer_types", ["linear_attention"] * 3),
        ("linear_num_value_heads", 5),
        ("linear_key_head_dim", 96),
        ("linear_conv_kernel_dim", 3),
        ("attn_output_gate", False),
        ("output_gate_type", "sigmoid"),
        ("partial_rotary_factor", 0.01),
    ],
)
def test_what_would_change_the_model_is_refused_by_name(tmp_path, key, value):
    config = checkpoints.SHAPE | DENSE | {"model_type": "qwen3_5_text", key: value}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ArcError, match=key):
        config_for(tmp_path)


def test_the_state_sizes_max_seqs_and_turboquant_stays_the_default(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": SIZES_27B}))
    model = json.loads(arc("doctor", "-m", tmp_path, "--gpu", "H100", "--dummy-weights", "--json").stdout)[
        "model"
    ]
    [cache] = [each for each in model["caches"] if each["type"] == model["cache_type"] == "turboquant"]
    assert model["state_bytes"] == 144 * 2**20 and model["parameters"] == pytest.approx(26.9e9, rel=0.005)
    assert cache["max_seqs"] == 32 and cache["snapshots"] > 8


def test_the_budget_counts_states_and_snapshots_and_a_benchmark_their_traffic(dense, tmp_path):
    engine = engine_for(dense, pa_context_len=None, pa_memory_mb=2)
    cache, budget = engine.status().cache, engine.config.budget
    assert cache.snapshots > 2 and cache.state_bytes == 2 * 6 * 32 * 16 * 4
    assert engine.runner.cache.bytes == pytest.approx(budget.cache_bytes(cache.pages_total), rel=0.005)

    record = tmp_path / "record.json"
    arc(
        "bench",
        "-m",
        dense,
        "--device",
        "cpu",
        "--dummy-weights",
        "--cell",
        "B=1,3 prompt=2 new=6",
        "--json",
        record,
    )
    one, three = (cell["bytes_per_step"] for cell in json.loads(record.read_text())["cells"])
    assert three - one == pytest.approx(2 * 2 * cache.state_bytes, rel=0.15)
