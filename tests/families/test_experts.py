"""What the core's experts offer any family: requantising, and a count of those that a step reads."""

import json

import pytest

from arc.testing import checkpoints
from arc.testing.harness import distributions, engine_for, kl, prompts_of, requests_for
from tests.config.support import arc
from tests.families import quantise
from tests.families.test_decoders import MIXTURE


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("moe"), "qwen3_moe", intermediate_size=256, **MIXTURE)


def test_packed_experts_are_requantised_as_their_twins_are(mixture):
    packed, prompts = quantise.write(mixture, "awq"), prompts_of([40])
    exact, twin, rounded = (
        distributions(engine_for(folder, expert_bits=bits), prompts, 1)
        for folder, bits in [(mixture, None), (mixture, 3), (packed, 3)]
    )
    assert kl(twin, rounded) < 1e-6 < 1e-4 < kl(exact, rounded) < 0.1


def test_the_count_is_of_distinct_experts(mixture):
    """Two sequences with the same tokens choose the same experts."""

    def read_per_layer(prompts):
        engine = engine_for(mixture)
        engine.generate(requests_for(prompts, 9))
        status = engine.status()
        return status.counters.expert_reads / status.counters.decode_steps / status.routing.layers

    active = MIXTURE["num_experts_per_tok"]
    assert read_per_layer(prompts_of([5]) * 2) == active < read_per_layer(prompts_of([5, 5])) <= 2 * active


def test_a_record_sets_the_count_beside_that_of_uniform_routing(mixture, tmp_path):
    cells = ("--cell", "B=1,4 prompt=8 new=12")
    result = arc("bench", "-m", mixture, "--device", "cpu", *cells, "--json", tmp_path / "record.json")
    assert result.exit_code == 0 and "experts read" in result.stdout
    one, four = json.loads((tmp_path / "record.json").read_text())["cells"]
    experts, active = MIXTURE["num_experts"], MIXTURE["num_experts_per_tok"]
    assert one["experts_per_layer"] == pytest.approx(one["uniform_experts_per_layer"]) == active
    assert four["uniform_experts_per_layer"] == pytest.approx(experts * (1 - (1 - active / experts) ** 4))
    assert (
        four["bytes_per_step"] - one["bytes_per_step"] > (four["experts_per_layer"] - active) * 3 * 4 * 128**2
    )
