"""`--quantize fp8` and `--fp8-activations`."""

from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

from arc.config.machine import resolve_machine
from arc.config.options import EngineOptions
from arc.config.resolve import resolve, resolve_model
from arc.eval.repeatability import RepeatabilityTask
from arc.system.cards import imagined_gpu
from arc.testing import checkpoints
from arc.testing.conformance import AGREE, LONG_PROMPTS, SAME
from arc.testing.harness import (
    config_for,
    distributions,
    engine_for,
    held_bytes,
    kl,
    prompts_of,
    requests_for,
    worst_error,
)
from arc.types.errors import UsageError
from arc.weights.checkpoint import Checkpoint
from tests.families import quantise
from tests.families.test_decoders import MIXTURE

WIDE = {"hidden_size": 256, "intermediate_size": 384}


@pytest.fixture(scope="module", params=["qwen3", "qwen3_moe"])
def plain(request, tmp_path_factory):
    sizes = MIXTURE if request.param == "qwen3_moe" else {}
    return checkpoints.write(tmp_path_factory.mktemp("plain"), request.param, **WIDE, **sizes)


@pytest.fixture(scope="module", params=["rows", "blocks"])
def fp8(request, plain):
    """A model with FP8 weights, and the options that it needs."""
    return (plain, {"quantize": "fp8"}) if request.param == "rows" else (quantise.write(plain, "fp8"), {})


def test_rounding_while_loading_gives_the_model_that_was_rounded_beforehand(tmp_path):
    """Its widths are no multiples of 128."""
    source, twin = (checkpoints.write(tmp_path / name, "llama", intermediate_size=200) for name in "ab")
    tensors = load_file(source / "model.safetensors")
    for name, weight in tensors.items():
        if name.endswith("_proj.weight"):
            scales = weight.abs().amax(1, keepdim=True) * (1 / 448)
            tensors[name] = (weight * scales.reciprocal()).to(torch.float8_e4m3fn).float() * scales
    save_file(tensors, twin / "model.safetensors", {"format": "pt"})
    engine, requests = engine_for(source, quantize="fp8"), requests_for(prompts_of((1, 33)), 6, score_from=1)
    outputs = engine.generate(requests)
    assert worst_error(twin, requests, outputs) < SAME < worst_error(source, requests, outputs)
    assert held_bytes(engine.model) == pytest.approx(engine.config.budget.weight_bytes, rel=0.03)
    assert (engine.status().quantize, engine.status().fp8_activations) == ("fp8", False)


def test_rounded_inputs_lose_a_little(fp8):
    model, options = fp8
    engines = [engine_for(model, fp8_activations=mode, **options) for mode in ("auto", "on")]
    assert [engine.status().fp8_activations for engine in engines] == [False, True]
    assert held_bytes(engines[0].model) == held_bytes(engines[1].model)
    assert 1e-6 < kl(*(distributions(engine, LONG_PROMPTS, 1) for engine in engines)) < 0.05


def test_two_ranks_round_their_own_shares(tiny_qwen3):
    options = {"quantize": "fp8", "fp8_activations": "on"}
    requests = requests_for(prompts_of((33,)), 2, score_from=1)
    with closing(engine_for(tiny_qwen3, tp=2, **options)) as engine:
        assert SAME < worst_error(tiny_qwen3, requests, engine.generate(requests)) < 1


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["on", "off"])
def test_on_a_gpu_it_agrees_with_the_cpu_and_repeats_its_bits(fp8, mode):
    model, options = fp8[0], fp8[1] | {"fp8_activations": mode, "dtype": "bfloat16", "pa_cache_type": "auto"}
    exact, cpu, gpu = (
        distributions(engine_for(model, **options | changes), LONG_PROMPTS, 1)
        for changes in ({"dtype": "float32", "fp8_activations": "off"}, {}, {"device": "cuda"})
    )
    assert 0 < kl(exact, gpu) < max(AGREE, 2 * kl(exact, cpu))
    config = config_for(model, device="cuda", max_seqs=40, **options)
    task = RepeatabilityTask(config, text=None, window_tokens=300, prompts=6, max_tokens=64)
    assert not [each for each in task.measure(config) if each.differing]


@pytest.mark.parametrize(("card", "rounded"), [("a100", False), ("l40s", True), ("h100", True)])
def test_auto_rounds_inputs_where_the_gpu_can(fp8, card, rounded):
    model, options = fp8

    def on_card(**changes):
        machine = resolve_machine(
            EngineOptions(model_id=str(model), **options, **changes), {}, imagined_gpu(card, 1)
        )
        return resolve_model(machine, Checkpoint.open(str(model)))

    assert on_card().fp8_activations == rounded
    assert not on_card(fp8_activations="off").fp8_activations
    if not rounded:
        with pytest.raises(UsageError, match="needs sm_89"):
            on_card(fp8_activations="on")


def test_what_cannot_be_honoured_is_refused(tmp_path):
    folder = checkpoints.write(tmp_path, "qwen3", **WIDE)

    def config(model, **options):
        return resolve(EngineOptions(model_id=str(model), device="cpu", **options), {})

    with pytest.raises(UsageError, match="needs FP8 weights"):
        config(folder, fp8_activations="on")
    with pytest.raises(UsageError, match="already quantised, as awq"):
        config(quantise.write(folder, "awq"), quantize="fp8")
    assert config(quantise.write(folder, "fp8"), quantize="fp8").quantize is None
