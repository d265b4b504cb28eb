"""What each rank reads and holds, and which numbers of ranks are refused. No process is started."""

from dataclasses import replace

import pytest
import torch

from arc.config.machine import resolve_machine
from arc.config.options import EngineOptions
from arc.config.resolve import resolve, resolve_model
from arc.distributed.launch import Launch
from arc.engine.build import load_model
from arc.kernels.formats.weight_layout import dequantise_reference
from arc.models.loading import projections
from arc.testing import checkpoints
from arc.testing.harness import held_bytes
from arc.types.errors import UsageError
from arc.types.ranks import Ranks
from arc.weights.checkpoint import Checkpoint
from arc.weights.load import Reader
from tests.config.support import QWEN3_8B, install_driver, model_folder
from tests.deepseek4.published_format import write_published
from tests.deepseek4.support import FLASH
from tests.families import quantise
from tests.families.test_decoders import MIXTURE

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4}


def write(folder, kind):
    if kind.startswith("v4"):
        write_published(folder)
        return folder
    model_type, method = kind.split("-")
    checkpoints.write(folder, model_type, **WIDE | (MIXTURE if model_type == "qwen3_moe" else {}))
    return folder if method == "plain" else quantise.write(folder, method)


@pytest.mark.parametrize(
    "kind", ["llama-plain", "qwen3-fp8", "qwen3-awq", "qwen3_moe-awq", "v4", "v4-3-bits"]
)
def test_each_rank_reads_and_holds_half_of_what_is_split(tmp_path, monkeypatch, kind):
    folder, reads, copy = write(tmp_path, kind), [], Reader._copy
    monkeypatch.setattr(Reader, "_copy", lambda *arguments: reads.append(size := copy(*arguments)) or size)
    setup = resolve_machine(
        EngineOptions(model_id=str(folder), expert_bits=3 if "bits" in kind else None), {}
    )

    def load(ranks):
        reads.clear()
        config = resolve_model(replace(setup, ranks=ranks), Checkpoint.open(str(folder)))
        model = load_model(config)
        assert held_bytes(model) == pytest.approx(config.budget.weight_bytes, rel=0.03)
        values = {
            p.name("weight"): (dequantise_reference(p.matrix, torch.float32), p.cut)
            for p in projections(model)
        }
        return values, sum(reads)

    whole, read_alone = load(Ranks())
    shares, bytes_read = zip(*(load(Ranks(index, 2)) for index in range(2)), strict=True)
    split = 0
    for name, (expected, _) in whole.items():
        parts = [share[name] for share in shares if name in share]
        if cut := parts[0][1]:
            assert torch.equal(torch.cat([x for x, _ in parts], cut.axis), expected)
            assert parts[0][0].shape == parts[1][0].shape
        else:
            assert all(torch.equal(x, expected) for x, _ in parts) and len(parts) == 2 - (".experts." in name)
        split += expected.numel() * bool(cut or len(parts) == 1)
    assert split > 0.8 * sum(x.numel() for x, _ in whole.values())
    assert bytes_read[0] == bytes_read[1] < 0.72 * read_alone


@pytest.mark.parametrize(
    ("config", "cards", "tp", "message"),
    [
        (QWEN3_8B, 8, 3, "does not divide .*; it accepts 1, 2, 4, 8$"),
        (QWEN3_8B, 3, 4, "3 are visible; it accepts 1, 2$"),
        (QWEN3_8B, 1, 2, "1 is visible; it accepts 1$"),
        (FLASH, 16, 16, "it accepts 1, 2, 4, 8$"),
        (FLASH | {"moe_intermediate_size": 192}, 2, 2, "it accepts 1$"),  # a rank would get part of a block
        (
            QWEN3_8B | {"intermediate_size": 9728, "quantization_config": quantise.CONFIGS["awq"]},
            8,
            8,
            "1, 2, 4$",
        ),
    ],
)
def test_a_number_that_cannot_work_is_refused_with_those_that_can(
    tmp_path, monkeypatch, config, cards, tp, message
):
    install_driver(monkeypatch, cards=(80,) * cards)
    with pytest.raises(UsageError, match=message):
        resolve(EngineOptions(model_id=model_folder(tmp_path, config), tp=tp), {})


def test_under_torchrun_each_rank_takes_its_own_gpu(tmp_path, monkeypatch):
    install_driver(monkeypatch, cards=(80,) * 3)
    launch = Launch(rank=3, count=4, local_rank=1, local_count=2, host="first.invalid", port=1)
    environ, folder = launch.environ() | {"CUDA_VISIBLE_DEVICES": "0,2"}, model_folder(tmp_path, QWEN3_8B)
    config = resolve(EngineOptions(model_id=folder), environ)
    assert (config.gpu.name, config.ranks, config.launch) == ("Card 2", Ranks(3, 4, True), launch)
    with pytest.raises(UsageError, match="torchrun started 4 ranks"):
        resolve(EngineOptions(model_id=folder, tp=2), environ)
    assert not resolve(EngineOptions(model_id=folder), {"RANK": "3", "WORLD_SIZE": "4"}).ranks.joined
