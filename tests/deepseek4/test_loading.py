"""The published checkpoint formats, and the configs that are served or refused."""

import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from arc.config.options import EngineOptions
from arc.config.resolve import resolve
from arc.kernels.formats.weight_layout import dequantise_reference
from arc.models.loading import checkpoint_tensors, hold_as_stored, plan_loads, projections
from arc.testing.harness import prompts_of, requests_for, worst_error
from arc.types.errors import ArcError, UsageError
from arc.weights.shard import StoredTensor
from arc_plugins.deepseek4.model import DeepseekV4
from tests.config.support import install_driver, model_folder
from tests.deepseek4.published_format import BLOCKS, ODD, listing, save, write_published
from tests.deepseek4.support import FLASH, TINY, read_config, v4_engine
from tests.families.quantise import nvfp4


def values_of(model):
    tensors = {name: x for name, x in checkpoint_tensors(model).items() if not name.endswith(".scales")}
    return tensors | {
        p.name("weight"): dequantise_reference(p.matrix, torch.float32) for p in projections(model)
    }


@pytest.mark.parametrize(
    ("shape", "base", "packings"),
    [
        (BLOCKS, False, {None, "fp8", "mxfp4"}),
        (BLOCKS, True, {None, "fp8"}),  # although its config says that the experts are FP4
        (ODD, False, {None}),
        (ODD, True, {None}),
    ],
)
def test_a_published_checkpoint_matches_its_dequantised_twin(tmp_path, shape, base, packings):
    exact = write_published(tmp_path / "published", base, shape)
    engine = v4_engine(tmp_path / "published")
    assert {part.matrix.layout for part in projections(engine.model)} == packings
    assert any("expanded" in notice for notice in engine.config.spec.notices) == (shape is ODD)
    assert values_of(engine.model).keys() == {name for name in exact if not name.startswith("mtp.")}
    requests = requests_for(prompts_of((5, 131)), 4)
    assert worst_error(save(tmp_path / "twin", exact, **shape), requests, engine.generate(requests)) < 1e-3

    loaded = values_of(v4_engine(tmp_path / "published", mtp_depth=1).model)
    assert all(torch.equal(loaded[name], tensor) for name, tensor in exact.items())


def test_the_nvfp4_release_has_new_experts_in_all_but_its_mtp_block(tmp_path):
    exact = write_published(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in exact if name.startswith("layers.") and ".experts." in name]:
        del tensors[name.replace(".weight", ".scale")]
        packed, exact[name] = nvfp4(exact[name])
        tensors |= {name.removesuffix("weight") + suffix: x.contiguous() for suffix, x in packed.items()}
    settings = FLASH["quantization_config"] | {"moe_quant_algo": "NVFP4", "quant_algo": "MIXED_PRECISION"}
    engine = v4_engine(save(tmp_path / "nvfp4", tensors, **BLOCKS, quantization_config=settings), mtp_depth=1)
    assert {part.matrix.layout for part in projections(engine.model)} == {None, "fp8", "nvfp4", "mxfp4"}
    assert engine.config.whole.routing.expert.packing == "nvfp4"
    assert engine.config.whole.mtp.weights[-1].packing == "mxfp4"
    torch.testing.assert_close(values_of(engine.model), exact)


def test_another_drafter_is_skipped_and_damage_is_named(tmp_path):
    write_published(tmp_path, dspark_block_size=5)
    tensors = load_file(tmp_path / "model.safetensors") | {"mtp.2.markov.weight": torch.zeros(3)}
    save(tmp_path, tensors, **BLOCKS, dspark_block_size=5)
    spec = v4_engine(tmp_path).config.spec
    assert spec.mtp is None and "DSpark" in spec.notices[-1]

    del tensors["layers.1.ffn.experts.3.w2.scale"]
    with pytest.raises(ArcError, match=r"layers\.1\.ffn\.experts\.3\.w2\.scale is missing"):
        v4_engine(save(tmp_path / "damaged", tensors, **BLOCKS))


def test_every_published_tensor_is_accounted_for():
    stored = {name: StoredTensor(name, Path(), dtype, shape, 0, 0) for name, dtype, shape in listing()}
    assert len(stored) == 69_187
    config = read_config(FLASH)
    with torch.device("meta"):
        model = DeepseekV4(config)
        model.attach_mtp()
    hold_as_stored(model, "V4-Flash", stored)
    assert {name for load in plan_loads(model, "V4-Flash", stored) for name in load.sources} == stored.keys()

    spec = config.spec()
    weights = [x for name, x in stored.items() if not name.endswith(".scale")]
    held = sum(math.prod(x.shape) * (2 if x.dtype == "I8" else 1) for x in weights)
    assert spec.parameters + spec.mtp.parameters == pytest.approx(held, rel=1e-4)
    assert spec.weight_bytes(2) + spec.mtp.weight_bytes(2) == pytest.approx(159_609_485_896, rel=1e-3)
    assert round(spec.parameters / 1e9) == 284 and round(sum(w.read for w in spec.weights) / 1e9) == 13


def test_transformers_drops_the_mtp_block(tiny_v4):
    assert resolve(EngineOptions(model_id=str(tiny_v4), device="cpu")).spec.mtp is None


def test_dummy_weights_spread_over_distinct_experts(tmp_path):
    engine = v4_engine(model_folder(tmp_path, TINY), dummy_weights=True, dtype="bfloat16")
    table = engine.model.layers[0].ffn.gate.tid2eid
    assert (table[:, 0] != table[:, 1]).all() and table.flatten().bincount(minlength=8).min() > 90
    assert engine.model.layers[0].hc_attn.fn.dtype == torch.float32
    (output,) = engine.generate(requests_for(prompts_of([130]), 3))
    assert all(-20 < entry.logprob < 0 for entry in output.logprobs)


def test_defaults_on_a_gpu(tmp_path, monkeypatch):
    install_driver(monkeypatch, cards=(140,))
    config = resolve(EngineOptions(model_id=model_folder(tmp_path, FLASH, num_hidden_layers=4)), {})
    assert (config.cache_type.name, config.page_size, config.max_seq_len) == ("auto", 128, 2**20)
    assert "compressed already" in config.cache.reason
    with pytest.raises(UsageError, match=r"--pa-block-size is 64.*accepts 128, 256"):
        resolve(EngineOptions(model_id=config.options.model_id, pa_block_size=64), {})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"compress_ratios": [0, 4]}, "an entry for each layer"),
        ({"compress_ratios": [0, 4, 64]}, "compress_ratios"),
        ({"scoring_func": "sigmoid"}, "scoring_func"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"rope_scaling": 3}, "cannot serve"),
        ({"num_hash_layers": None}, "num_hash_layers"),
        ({"o_groups": 3}, "o_groups"),
        ({"quantization_config": {"weight_block_size": [32, 32]}}, "weight_block_size"),
    ],
)
def test_refused_configs(change, message):
    with pytest.raises(ArcError, match=message):
        read_config(TINY | change)
