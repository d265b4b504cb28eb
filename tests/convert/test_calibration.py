"""Calibration in `arc convert`, and resuming."""

import pytest
import torch
from safetensors.torch import load_file

from arc.convert import layers
from arc.convert.checkpoint import convert
from arc.convert.draft import draft_of, resuming
from arc.quant.calibration import Traffic
from arc.quant.feedback import round_with_feedback
from arc.quant.rotated import EXPERT_CODES
from arc.testing import checkpoints
from arc.testing.harness import config_for, distributions, engine_for, kl, prompts_of
from tests.config.support import arc
from tests.convert.support import write_mixture
from tests.deepseek4.published_format import write_published
from tests.families import test_gemma4
from tests.families.test_near_llama import CONFIGS
from tests.qwen3_5 import support as qwen3_5

WRITERS = {
    "qwen3_moe": write_mixture,
    "granitemoe": lambda folder: checkpoints.write(folder, "granitemoe", **CONFIGS["granitemoe"]),
    "gemma4": lambda folder: test_gemma4.write(folder, test_gemma4.MIXTURE | {"moe_intermediate_size": 128}),
    "qwen3_5": lambda folder: qwen3_5.write(folder, mixture=True),
    "deepseek4": write_published,
}
SHORT = ("--expert-bits", 2, "--calibrate", "--calibration-tokens", 200)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return write_mixture(tmp_path_factory.mktemp("mixture"))


def weights_of(folder):
    return {name: x for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}


@pytest.mark.parametrize("code", EXPERT_CODES)
def test_feedback_lessens_the_error_on_correlated_inputs(code):
    torch.manual_seed(0)
    method, weight = EXPERT_CODES[code][2], torch.randn(32, 256)
    inputs = torch.randn(2000, 24) @ torch.randn(24, 256) + torch.randn(2000, 256)
    codes, scales, rounded = round_with_feedback(method, weight[None], (inputs.T @ inputs)[None])
    torch.testing.assert_close(method.dequantise(*method.stored(codes[0], scales[0])), rounded[0])
    plain = method.dequantise(*method.quantise(weight))
    assert (inputs @ (rounded[0] - weight).T).norm() < 0.7 * (inputs @ (plain - weight).T).norm()


def test_an_expert_that_no_token_reached_is_fitted_to_its_layer():
    traffic = Traffic(torch.randn(3000, 8), torch.zeros(3000, 1, dtype=torch.long), torch.ones(3000, 1))
    (idle, idle_weights), (_, busy_weights) = traffic.of_expert(1), traffic.of_expert(0)
    assert torch.equal(idle, traffic.x) and 0 < idle_weights.square().sum() < busy_weights.square().sum() / 10


@pytest.mark.parametrize("family", WRITERS)
def test_every_mixture_is_calibrated_on_all_the_text_and_loses_less(tmp_path, family):
    """The text has few distinct tokens, so that random weights give correlated inputs."""
    (source := tmp_path / "source").mkdir()
    WRITERS[family](source)
    config = config_for(source, expert_bits=2)
    reports = convert(config, tmp_path / "fitted", prompts_of((150, 150, 70), vocab=9))
    reached = [report for report in reports if "mtp" not in report.layer]
    assert reached and all(each.tokens == 370 and each.output_error < each.weight_error for each in reached)
    engines = (engine_for(source), engine_for(source, expert_bits=2), engine_for(tmp_path / "fitted"))
    exact, plain, fitted = (distributions(each, prompts_of([150], 1, vocab=9), 1, False) for each in engines)
    assert 0 < kl(exact, fitted) < 0.9 * kl(exact, plain)


def test_an_interrupted_conversion_resumes_to_the_same_weights(mixture, tmp_path, monkeypatch):
    whole = arc("convert", tmp_path / "whole", "-m", mixture, *SHORT)
    assert whole.exit_code == 0 and "OUTPUT ERROR" in whole.stdout and whole.stdout.count(" 200 ") == 2
    folder, save, saved = tmp_path / "resumed", layers.save_tensors, []

    def save_one_layer(path, *rest):
        if saved:
            raise OSError(28, "No space left on device")
        saved.append(save(path, *rest))

    monkeypatch.setattr(layers, "save_tensors", save_one_layer)
    assert "No space left" in arc("convert", folder, "-m", mixture, *SHORT).stderr and not folder.exists()
    other = arc("convert", folder, "-m", mixture, "--expert-bits", 2)
    assert other.exit_code == 2 and "another calibration" in other.stderr
    saved.clear()
    assert arc("convert", folder, "-m", mixture, *SHORT).stdout == whole.stdout
    torch.testing.assert_close(weights_of(folder), weights_of(tmp_path / "whole"), rtol=0, atol=0)
    assert not draft_of(folder).exists()


def test_a_second_conversion_to_one_folder_is_refused(mixture, tmp_path):
    with resuming(tmp_path / "saved", config_for(mixture, expert_bits=2), []):
        result = arc("convert", tmp_path / "saved", "-m", mixture, "--expert-bits", 2)
    assert result.exit_code == 2 and "another conversion is writing" in result.stderr


def test_refusals(mixture, tmp_path):
    (empty := tmp_path / "empty.txt").touch()
    without_tokenizer = WRITERS["granitemoe"](tmp_path / "granite")
    for words, message in [
        (("-m", mixture, "--calibration", empty), "no text"),
        (("-m", mixture, "--calibration-tokens", 9), "needs --calibrate"),
        (("-m", without_tokenizer, "--calibrate"), "needs a tokenizer"),
    ]:
        result = arc("convert", tmp_path / "saved", "--expert-bits", 2, *words)
        assert result.exit_code == 2 and message in result.stderr
