"""Quantised checkpoints give what their dequantised twins give, and stay packed."""

import json
import os
import shutil
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from structlog.testing import capture_logs

from arc.config.describe import rounds_inputs
from arc.config.machine import resolve_machine
from arc.config.resolve import resolve_model
from arc.engine.build import load_model
from arc.kernels.formats.weight_layout import dequantise_reference
from arc.models.loading import projections
from arc.quant import projection
from arc.quant.nvfp4 import check_range
from arc.testing import checkpoints
from arc.testing.conformance import AGREE, LONG_PROMPTS, SAME, UNROUNDED, Conformance
from arc.testing.harness import (
    config_for,
    distributions,
    engine_for,
    held_bytes,
    kl,
    prompts_of,
    requests_for,
    rerouted_share,
    worst_error,
)
from arc.types.errors import ArcError
from arc.types.ranks import Ranks
from tests.families import compress, quantise
from tests.families.quantise import CONFIGS, awq, fp8_tensor, gptq, nvfp4
from tests.families.test_decoders import MIXTURE

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_key_value_heads": 4}
ODD = {"hidden_size": 192, "intermediate_size": 320}  # as 704 and 2112 are, whole halves of 128
BIASED = {"attention_bias": True, "mlp_bias": True}
ODD_MIXTURE = ODD | MIXTURE | {"moe_intermediate_size": 192}


def defined(method, packers=None, **changes):
    return partial(quantise.write, method=method, packers=packers, config=CONFIGS[method] | changes)


def compressed(scheme):
    return partial(compress.write, targets={scheme: ["Linear"]})


def modelopt_mixed(source):
    """As NVIDIA's are, and with the settings only where its older ones have them."""
    layers = {"lm_head": "W4A16_NVFP4"}
    for name in ("model.layers.0", "model.layers.1"):
        layers |= {f"{name}.self_attn.{part}_proj": "FP8" for part in "qkvo"} | {f"{name}.mlp": "NVFP4"}
    settings = {"quant_algo": "MIXED_PRECISION", "exclude_modules": ["*.mlp.gate"]}
    settings["quantized_layers"] = {name: {"quant_algo": algo} for name, algo in layers.items()}
    packers = {"self_attn.._proj": fp8_tensor, "_proj|lm_head": nvfp4}
    folder = quantise.write(source, "modelopt", packers, config={})
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    return folder


# The groups overlap, `ignore` names a parent, and both fused projections have parts in several formats.
MIXED = {
    "fp8-channel": ["re:.*self_attn\\.(q|o)_proj$", "re:.*layers\\.1\\.mlp\\.gate_proj$"],
    "pack-quantized-asym-g64": ["model.layers.0.self_attn.k_proj", "model.layers.0.mlp.down_proj"],
    "nvfp4-pack-quantized": ["re:.*mlp\\.(gate|up|down)_proj$", "lm_head"],
}
# The family, its shape, how it is packed, and the formats that it is then held in.
CASES = {
    "fp8": ("llama", WIDE | BIASED, defined("fp8"), {"fp8"}),
    "fp8-experts": ("qwen3_moe", WIDE | MIXTURE, defined("fp8"), {"fp8"}),
    "fp8-odd": ("qwen3_moe", ODD_MIXTURE, defined("fp8"), {"fp8_groups"}),
    "awq": ("llama", WIDE | BIASED, defined("awq"), {"awq"}),
    "awq-g32": (
        "qwen3_moe",
        ODD_MIXTURE,
        defined("awq", {"_proj": partial(awq, group=32)}, group_size=32),
        {"awq-g32"},
    ),
    "gptq": ("qwen2", WIDE, defined("gptq"), {"gptq"}),
    "gptq-v2": (
        "qwen3_moe",
        ODD_MIXTURE,
        defined(
            "gptq",
            {
                "v_proj": None,
                "o_proj": partial(gptq, group=64, version=2),
                "_proj|lm_head": partial(gptq, version=2),
            },
            checkpoint_format="gptq_v2",
            lm_head=True,
            dynamic={"-:.*v_proj": {}, "+:.*o_proj": {"group_size": 64}},
        ),
        {"gptq_v2", "gptq_v2-g64"},
    ),
    "modelopt-mixed": ("qwen3_moe", ODD_MIXTURE, modelopt_mixed, {"fp8-tensor", "nvfp4"}),
    "compressed-mixed": (
        "llama",
        ODD | BIASED | {"intermediate_size": 384},
        partial(compress.write, targets=MIXED, ignore=["model.layers.0.self_attn"]),
        set(MIXED),
    ),
    **{
        f"compressed-{scheme}": (model_type, shape, compressed(scheme), {scheme})
        for scheme, model_type, shape in [
            ("fp8-tensor", "qwen3", ODD),
            ("fp8-block", "qwen3", WIDE),
            ("fp8-channel-w8a16", "qwen3_moe", ODD_MIXTURE),
            ("pack-quantized", "qwen3", WIDE),
            ("pack-quantized-g32", "qwen3_moe", ODD_MIXTURE),
            ("nvfp4-pack-quantized", "qwen3_moe", ODD_MIXTURE),
        ]
    },
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Writes a case's checkpoint on first use. Its twin is its parent folder."""

    @cache
    def folder(case):
        model_type, shape, pack, _ = CASES[case]
        return pack(checkpoints.write(tmp_path_factory.mktemp(case), model_type, **shape))

    return folder


@pytest.mark.parametrize("case", CASES)
def test_it_matches_its_twin_in_the_memory_that_its_config_promises(folders, case, monkeypatch):
    monkeypatch.setattr(projection, "SLAB_WEIGHTS", 1)  # so that most matrices are converted in several slabs
    with capture_logs() as logs:
        engine = engine_for(folders(case), pa_cache_type="auto")
    assert not [entry for entry in logs if "config.json says" in entry["event"]]
    requests = requests_for(prompts_of((1, 33)), 2, score_from=1)
    assert worst_error(folders(case).parent, requests, engine.generate(requests)) < SAME
    held = {part.method.name for part in projections(engine.model)} - {None}
    assert held == CASES[case][3] == set(engine.config.weight_formats) - {"float32"}
    assert held_bytes(engine.model) == pytest.approx(engine.config.budget.weight_bytes, rel=0.02)
    twin = config_for(folders(case).parent)
    assert engine.status().weight_bytes_per_step < 0.45 * twin.spec.weight_bytes_per_step(4)


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_hold_their_shares_of_the_twin(folders, case):
    """Or else a share would be part of a group, and --tp is refused."""
    config, twin = config_for(folders(case)), load_file(folders(case).parent / "model.safetensors")
    if 2 not in config.whole.rank_counts:
        assert case in ("fp8-odd", "gptq-v2")
        return
    model = load_model(
        resolve_model(replace(resolve_machine(config.options, {}), ranks=Ranks(1, 2)), config.checkpoint)
    )
    for part in projections(model):
        expected = twin[part.name("weight")]
        share = expected.chunk(2, part.cut.axis)[1] if part.cut else expected
        torch.testing.assert_close(
            dequantise_reference(part.matrix, torch.float32), share, rtol=1e-5, atol=1e-7
        )


class TestConformance(Conformance):
    """With EVERY_FORMAT=1, on every case that two ranks divide."""

    EVERY = ("compressed-mixed", "modelopt-mixed", "gptq", *(case for case in CASES if "compressed" in case))

    @pytest.fixture(params=list(dict.fromkeys(EVERY)) if os.environ.get("EVERY_FORMAT") else EVERY[:1])
    def checkpoint(self, request, folders):
        return folders(request.param)

    @pytest.fixture
    def twin(self, checkpoint):
        return checkpoint.parent


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_the_kernels_agree_with_the_twin(folders, case):
    options = {"device": "cuda", **UNROUNDED}
    twin, packed = (engine_for(m, dtype="float16", **options) for m in (folders(case).parent, folders(case)))
    for as_decoding in (True, False):
        expected, got = (distributions(engine, LONG_PROMPTS, 1, as_decoding) for engine in (twin, packed))
        assert kl(expected, got, rerouted_share(packed)) < AGREE / 4
    assert packed.status().counters.graph_chunks and held_bytes(packed.model) < held_bytes(twin.model)


@pytest.mark.parametrize("case", ["fp8", "compressed-mixed"])
def test_turboquant_balances_keys_as_the_twin_does(folders, case):
    twin, model = (engine_for(folder).model for folder in (folders(case).parent, folders(case)))
    torch.testing.assert_close(model.key_balance(0), twin.key_balance(0))


@pytest.mark.parametrize("case", ["fp8", "fp8-odd", "awq-g32", "modelopt-mixed", "compressed-mixed"])
def test_dummy_weights_have_the_formats_and_keep_activations_near_one(folders, case):
    model = engine_for(folders(case), dummy_weights=True, dtype="float16").model
    assert {part.method.name for part in projections(model)} - {None} == CASES[case][3]
    for part in projections(model):
        assert 0.7 < dequantise_reference(part.matrix, torch.float32).norm(dim=1).mean() < 1.4


@pytest.mark.parametrize(
    ("case", "auto"),
    [("modelopt-mixed", True), ("compressed-mixed", True), ("compressed-fp8-channel-w8a16", False)],
)
def test_fp8_inputs_are_rounded_where_the_checkpoint_asks(folders, case, auto):
    assert rounds_inputs(config_for(folders(case)).spec, "auto") == auto
    engine, requests = (
        engine_for(folders(case), fp8_activations="on"),
        requests_for([[5] * 9], 1, score_from=1),
    )
    assert SAME < worst_error(folders(case).parent, requests, engine.generate(requests)) < 1


def test_experts_are_requantised_from_any_format(folders, tmp_path):
    source = checkpoints.write(tmp_path, "qwen3_moe", **WIDE | MIXTURE)
    models = [engine_for(folder, expert_bits=3).model for folder in (defined("gptq")(source), source)]
    ours, twins = ([p.matrix.weight for p in projections(model) if p.method.requantises] for model in models)
    assert ours and all(torch.equal(a, b) for a, b in zip(ours, twins, strict=True))


def test_what_the_kernels_cannot_hold_is_expanded_with_a_notice(tmp_path):
    """A head whose rows are not whole strips, and experts that differ in format."""
    source = checkpoints.write(tmp_path, "qwen3_moe", vocab_size=515, **MIXTURE)
    packers = {"experts.1.up_proj": fp8_tensor, "_proj|lm_head": nvfp4}
    with capture_logs() as logs:
        engine = engine_for(defined("nvfp4", packers, ignore=["*.mlp.gate"])(source))
    assert any("differ in format" in entry["event"] for entry in logs)
    assert any(
        "expanded to --dtype" in each and "lm_head is 515" in each for each in engine.config.spec.notices
    )
    requests = requests_for(prompts_of((9,)), 2, score_from=1)
    assert worst_error(source, requests, engine.generate(requests)) < SAME


def edited(folder, target, edit):
    """A copy, after `edit` has changed its tensors."""
    shutil.copytree(folder, target, dirs_exist_ok=True)
    edit(tensors := load_file(folder / "model.safetensors"))
    save_file(tensors, target / "model.safetensors")
    return target


def test_the_tensors_overrule_the_config_and_cache_scales_are_skipped(folders, tmp_path):
    folder, name = folders("modelopt-mixed"), "model.layers.0.self_attn.k_proj"

    def edit(tensors):
        del tensors[f"{name}.input_scale"]
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"].float() * tensors.pop(f"{name}.weight_scale")
        tensors[f"{name}.k_scale"] = torch.tensor(0.1)

    with capture_logs() as logs:
        engine = engine_for(edited(folder, tmp_path, edit))
    said = " ".join(entry["event"] for entry in logs)
    assert "k_proj.weight is stored as plain floats, not as fp8-tensor" in said and "1 k_scale" in said
    requests = requests_for(prompts_of((9,)), 2, score_from=1)
    assert worst_error(folder.parent, requests, engine.generate(requests)) < SAME


O_PROJ = "model.layers.1.self_attn.o_proj"


@pytest.mark.parametrize(
    ("case", "suffix", "tensor", "message"),
    [
        ("gptq", "g_idx", torch.arange(256).int() % 2, "g_idx is not what config.json implies"),
        ("gptq", "bias", torch.ones(256), "bias is not what config.json implies"),
        ("gptq", "qzeros", None, "qzeros is missing"),
        ("awq", "input_scale", torch.ones(()), "input_scale is unexpected"),
        ("modelopt-mixed", "pre_quant_scale", torch.ones(256), "pre_quant_scale is unexpected"),
        ("compressed-pack-quantized", "weight_g_idx", torch.zeros(256).int(), "weight_g_idx is unexpected"),
        ("compressed-nvfp4-pack-quantized", "weight_global_scale", None, "weight_global_scale is missing"),
    ],
)
def test_a_tensor_that_would_be_misread_is_named(folders, tmp_path, case, suffix, tensor, message):
    def edit(tensors):
        name = f"{O_PROJ}.{suffix}"
        tensors.pop(name) if tensor is None else tensors.update({name: tensor})

    with pytest.raises(ArcError, match=message):
        engine_for(edited(folders(case), tmp_path, edit))


def test_lost_zero_points_are_not_taken_for_symmetric_weights(folders, tmp_path):
    name = "model.layers.0.mlp.down_proj.weight_zero_point"
    with pytest.raises(ArcError, match="weight_zero_point is missing"):
        engine_for(edited(folders("compressed-mixed"), tmp_path, lambda tensors: tensors.pop(name)))


def test_a_share_of_a_group_is_refused_even_if_the_config_hid_the_format(tmp_path):
    """Half of 448 rows has half as many blocks as the whole, so the tensors' shapes would not show it."""
    source = checkpoints.write(tmp_path, "llama", intermediate_size=448)
    config = config_for(quantise.write(source, "fp8", {"up_proj": quantise.fp8}, config={}))
    machine = replace(resolve_machine(config.options, {}), ranks=Ranks(1, 2))
    with pytest.raises(ArcError, match=r"would cut .*up_proj.weight within its fp8 groups of 128"):
        load_model(resolve_model(machine, config.checkpoint))


@pytest.mark.parametrize("method", CONFIGS)
def test_plain_weights_under_a_quantised_config_are_refused(folders, method):
    with pytest.raises(ArcError, match=r"stored as plain floats, .* none is quantised"):
        engine_for(folders("awq").parent, hf_overrides={"quantization_config": CONFIGS[method]})


@pytest.mark.parametrize(("scale", "message"), [(448, "reach 4.48"), (-1, "negative"), (torch.nan, "NaN")])
def test_nvfp4_scales_that_a_gpu_would_misread_are_refused(scale, message):
    check_range(torch.tensor([0, 256]).to(torch.float8_e4m3fn), torch.tensor(0.01))
    with pytest.raises(ArcError, match=message):
        check_range(torch.tensor([1, scale]).to(torch.float8_e4m3fn), torch.tensor(0.01))
