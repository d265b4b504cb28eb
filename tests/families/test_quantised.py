"""FP8 and AWQ checkpoints give what their dequantised twins give, and stay packed."""

import json

import pytest
import torch

from arc.config.options import EngineOptions
from arc.config.resolve import resolve
from arc.testing import checkpoints
from arc.testing.conformance import AGREE, LONG_PROMPTS, SAME
from arc.testing.harness import (
    distributions,
    engine_for,
    held_bytes,
    kl,
    prompts_of,
    requests_for,
    worst_error,
)
from arc.types.errors import ArcError
from tests.families import quantise
from tests.families.test_decoders import MIXTURE

WIDE = {"hidden_size": 256, "intermediate_size": 384}
MODELS = {"llama": {"attention_bias": True, "mlp_bias": True}, "qwen3": {}, "qwen3_moe": MIXTURE}


@pytest.fixture(scope="module", params=[(m, q) for m in MODELS for q in quantise.CONFIGS], ids="-".join)
def packed(request, tmp_path_factory):
    """Its twin is its parent folder."""
    model_type, method = request.param
    source = checkpoints.write(tmp_path_factory.mktemp(method), model_type, **WIDE, **MODELS[model_type])
    return quantise.write(source, method)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_matches_its_twin(packed, device):
    engine = engine_for(packed, device=device, dtype="float32", pa_cache_type="auto")
    requests = requests_for(prompts_of((1, 33, 70)), 6, score_from=1)
    assert worst_error(packed.parent, requests, engine.generate(requests)) < SAME


@pytest.mark.gpu
@pytest.mark.parametrize("as_decoding", [True, False])
def test_the_packed_kernels_agree_with_the_twin(packed, as_decoding):
    engines = [
        engine_for(m, device="cuda", dtype="float16", pa_cache_type="auto") for m in (packed.parent, packed)
    ]
    assert 0 < kl(*(distributions(engine, LONG_PROMPTS, 1, as_decoding) for engine in engines)) < AGREE
    assert engines[1].status().counters.graph_chunks


def test_turboquant_balances_keys_as_the_twin_does(packed):
    twin, model = (engine_for(folder).model for folder in (packed.parent, packed))
    torch.testing.assert_close(model.key_balance(1), twin.key_balance(1))


def test_it_takes_the_memory_that_its_config_promises(packed):
    twin, engine = engine_for(packed.parent), engine_for(packed)
    held = held_bytes(engine.model)
    assert held == pytest.approx(engine.config.budget.weight_bytes, rel=0.02)
    assert held < 0.45 * twin.config.budget.weight_bytes
    assert engine.status().weight_bytes_per_step < 0.45 * twin.status().weight_bytes_per_step


def test_dummy_weights_keep_activations_near_one(packed):
    model = engine_for(packed, dummy_weights=True, dtype="float16").model
    with torch.inference_mode():
        assert 0.7 < model.layers[0].self_attn.o_proj(torch.randn(8, 256).half()).std() < 1.4


def edited(source, folder, **changes):
    (folder / "config.json").write_text(
        json.dumps(json.loads((source / "config.json").read_text()) | changes)
    )
    return folder


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "gptq"}, "gptq.*supported: .*fp8, awq"),
        ("int4", "int4.*supported"),
        (quantise.CONFIGS["awq"] | {"version": "gemv"}, "version = gemv; supported: gemm"),
        (quantise.CONFIGS["awq"] | {"group_size": 64}, "group_size = 64; supported: 128"),
        ({"quant_method": "fp8"}, r"weight_block_size = None; supported: \[128, 128\]"),
        (quantise.CONFIGS["fp8"] | {"modules_to_not_convert": ["lm_head", "o_proj"]}, "leaves o_proj"),
        (quantise.CONFIGS["fp8"], "multiples of 128, not 192"),
    ],
)
def test_what_is_not_supported_is_refused_from_the_config_alone(tmp_path, tiny_qwen3, quantization, message):
    folder = edited(tiny_qwen3, tmp_path, quantization_config=quantization)
    with pytest.raises(ArcError, match=message):
        resolve(EngineOptions(model_id=str(folder), device="cpu"), {})


@pytest.mark.parametrize(
    ("method", "message"), [("fp8", "scale_inv is missing"), ("awq", "qweight is missing")]
)
def test_plain_weights_under_a_quantised_config_are_refused(tmp_path, method, message):
    folder = checkpoints.write(tmp_path, "qwen3", **WIDE)
    with pytest.raises(ArcError, match=message):
        engine_for(edited(folder, folder, quantization_config=quantise.CONFIGS[method]))
