"""`--expert-bits` and `arc convert`."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from arc.config.options import EngineOptions
from arc.config.resolve import resolve
from arc.engine.build import load_model
from arc.kernels.formats.weight_layout import dequantise_reference
from arc.models.loading import projections
from arc.system.textfile import replacing
from arc.testing.harness import (
    config_for,
    distributions,
    held_bytes,
    kl,
    prompts_of,
    requests_for,
    worst_error,
)
from arc.types.errors import ArcError, UsageError
from arc.weights import save as saving
from tests.config.support import SMALL, arc, install_driver, model_folder
from tests.deepseek4.published_format import BLOCKS, save, write_published
from tests.deepseek4.support import FLASH, v4_engine


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    return folder, write_published(folder)


def read_as_documented(stream, scales, bits):
    """The saved format, from docs/experts.md alone."""
    single_bits = (stream[..., None].long() >> torch.arange(8) & 1).flatten(1)
    codes = (single_bits.unflatten(1, (-1, bits)) << torch.arange(bits)).sum(2)
    sizes = {3: torch.tensor([14, 45, 79, 127]) * 2.152, 2: torch.tensor([38, 127]) * 1.5104}[bits] / 127
    turned = torch.cat([sizes, -sizes])[codes].unflatten(1, (-1, 128)) * scales.float()[..., None]
    hadamard = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(128)] for i in range(128)])
    signs = torch.tensor([(-1) ** (0x243F6A8885A308D313198A2E03707344 >> i & 1) for i in range(128)])
    return (turned @ hadamard * signs / 128**0.5).flatten(1)


@pytest.mark.parametrize(("bits", "least", "most"), [(3, 0.125, 0.19), (2, 0.25, 0.37)])
def test_it_is_saved_as_documented_and_serves_what_was_saved(
    published, tmp_path, monkeypatch, bits, least, most
):
    (source, exact), folder = published, tmp_path / "new" / "saved"
    monkeypatch.setattr(saving, "SHARD_BYTES", 2**20)
    assert arc("convert", folder, "-m", source, "--expert-bits", bits).exit_code == 0
    shards = [load_file(path) for path in folder.glob("*.safetensors")]
    saved, twin = {name: x for shard in shards for name, x in shard.items()}, dict(exact)
    assert len(shards) > 3 and len({path.stat().st_mode for path in folder.iterdir()}) == 1
    for name in (name.removesuffix("weight") for name in exact if ".experts." in name):
        twin[f"{name}weight"] = read_as_documented(saved[f"{name}codes"], saved[f"{name}code_scales"], bits)
        error = (twin[f"{name}weight"] - exact[f"{name}weight"]).norm() / exact[f"{name}weight"].norm()
        assert least < error < most and f"{name}weight" not in saved

    rounding, reloaded = v4_engine(source, expert_bits=bits, mtp_depth=1), v4_engine(folder, mtp_depth=1)
    assert rounding.status().expert_bits == reloaded.status().expert_bits == bits
    assert all(map(torch.equal, rounding.model.parameters(), reloaded.model.parameters()))
    requests = requests_for(prompts_of((5, 131)), 4)
    outputs = reloaded.generate(requests)
    assert worst_error(save(tmp_path / "twin", twin, **BLOCKS), requests, outputs) < 1e-3
    assert worst_error(save(tmp_path / "exact", exact, **BLOCKS), requests, outputs) > 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [None, 3, 2])
def test_a_gpu_loads_and_rounds_as_the_cpu_does(published, tmp_path, bits):
    """But for a few codes that lie on the edge between two."""

    def weights(folder, device, bits):
        config = config_for(folder, device=device, dtype="float32", expert_bits=bits, mtp_depth=1)
        model = load_model(config)
        assert {x.device.type for x in model.parameters()} == {device}
        return torch.cat(
            [dequantise_reference(p.matrix, torch.float32).flatten().cpu() for p in projections(model)]
        )

    source = published[0]
    on_gpu, on_cpu, exact = (
        weights(source, "cuda", bits),
        weights(source, "cpu", bits),
        weights(source, "cpu", None),
    )
    assert (on_gpu - on_cpu).norm() <= 0.05 * (exact - on_cpu).norm()
    if bits:
        assert (
            arc(
                "convert", tmp_path / "saved", "-m", source, "--expert-bits", bits, "--device", "cuda"
            ).exit_code
            == 0
        )
        assert torch.equal(weights(tmp_path / "saved", "cuda", None), on_gpu)


def test_fewer_bits_take_less_and_lose_more(published):
    engines = [v4_engine(published[0], expert_bits=bits) for bits in (None, 3, 2)]
    exact, three, two = (distributions(engine, prompts_of([100]), 1) for engine in engines)
    assert 0 < kl(exact, three) < kl(exact, two)
    held = [held_bytes(engine.model) for engine in engines]
    assert held == sorted(held, reverse=True)
    assert held == pytest.approx([engine.config.budget.weight_bytes for engine in engines], rel=0.02)


@pytest.mark.parametrize("bits", [None, 3, 2])
def test_dummy_experts_keep_their_scale(published, bits):
    experts = v4_engine(published[0], dummy_weights=True, expert_bits=bits).model.layers[0].ffn.experts
    assert 0.7 < dequantise_reference(experts.down.matrix, torch.float32).norm(dim=1).mean() < 1.4


def test_a_failed_conversion_leaves_nothing(published, tmp_path, monkeypatch):
    def full(*arguments):
        assert not (tmp_path / "saved").exists()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(saving, "save_file", full)
    result = arc("convert", tmp_path / "saved", "-m", published[0], "--expert-bits", 3)
    assert result.exit_code == 1 and "No space left" in result.stderr and not list(tmp_path.iterdir())


def test_of_two_writers_of_one_folder_only_one_publishes(tmp_path):
    with pytest.raises(ArcError, match="cannot write"), replacing(tmp_path / "saved") as slow:
        slow.mkdir()
        with replacing(tmp_path / "saved") as quick:
            quick.mkdir()
            (quick / "quick").touch()
        (slow / "slow").touch()
    assert [path.name for path in tmp_path.rglob("*")] == ["saved", "quick"]


def test_refusals(published, tmp_path):
    source, saved = published[0], tmp_path / "saved"
    assert arc("convert", saved, "-m", source, "--expert-bits", 2).exit_code == 0
    for words, message in [
        ((saved, "-m", source, "--expert-bits", 3), "exists already"),
        ((tmp_path / "again", "-m", saved, "--expert-bits", 2), "requantised already"),
        ((tmp_path / "again", "-m", source, "--expert-bits", 4), "accepts 3, 2"),
        ((tmp_path / "again", "-m", model_folder(tmp_path, SMALL), "--expert-bits", 3), "has none"),
    ]:
        result = arc("convert", *words)
        assert result.exit_code == 2 and message in result.stderr
    with pytest.raises(UsageError, match="holds 2-bit"):
        v4_engine(saved, expert_bits=3)

    shutil.copytree(saved, later := tmp_path / "later")
    config = json.loads((saved / "config.json").read_text())
    assert config["arc_experts"] == {"format": "arc-experts/1", "bits": 2}
    (later / "config.json").write_text(json.dumps(config | {"arc_experts": {"format": "arc-experts/9"}}))
    with pytest.raises(ArcError, match="arc-experts/9"):
        v4_engine(later)


def test_flash_is_refused_on_one_h200_with_the_options_that_would_fit(tmp_path, monkeypatch):
    install_driver(monkeypatch, cards=(140,))
    folder = model_folder(tmp_path, FLASH)
    with pytest.raises(
        ArcError, match=r"take 15\d\.\d GB.*--tp 2 \(.*--expert-bits 3 \(.*--expert-bits 2 \("
    ):
        resolve(EngineOptions(model_id=folder), {})
    assert resolve(EngineOptions(model_id=folder, expert_bits=3), {}).budget.tokens > 1_000_000


def test_eval_compares_weight_formats_through_saved_logprobs(published, tmp_path):
    short = ("-m", published[0], "--window-tokens", 64, "--windows", 2, "--repeat-trials", 0)
    file = tmp_path / "published.safetensors"
    assert arc("eval", *short, "--save-logprobs", file).exit_code == 0
    records = [
        json.loads(arc("eval", *short, "--against", file, *more, "--json").stdout)
        for more in ((), ("--expert-bits", 3))
    ]
    same, rounded = (record["results"][0]["divergence"]["kl"]["mean"] for record in records)
    assert same == 0 < rounded and records[1]["expert_bits"] == 3
    assert str(published[0]) in records[1]["method"]["against"]
    assert "named twice" in arc("eval", *short, "--against", file, "--json", file).stderr
    os.mkfifo(pipe := tmp_path / "pipe")
    assert "ordinary file" in arc("eval", *short, "--save-logprobs", pipe).stderr
    assert "other tokens" in arc("eval", *short, "--against", file, "--seed", 1).stderr
    assert "has the format" in arc("eval", *short, "--against", published[0] / "model.safetensors").stderr
