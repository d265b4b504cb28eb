import json
import time

import pytest
import torch
from safetensors.torch import save_file

from arc.types.errors import ArcError
from arc.types.ranks import Cut, Ranks
from arc.weights import load
from arc.weights.checkpoint import INDEX_FILE, Checkpoint
from arc.weights.shard import read_headers

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def tensors():
    generator = torch.Generator().manual_seed(0)
    shapes = {"q": (37, 16), "k": (5, 16), "norm": (16,), "scale": ()}
    return {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()}


def save(folder, stored, sharded=False):
    (folder / "config.json").write_text("{}")
    if sharded:
        for name, tensor in stored.items():
            save_file({name: tensor}, folder / f"{name}.safetensors")
        (folder / INDEX_FILE).write_text(json.dumps({"weight_map": {n: f"{n}.safetensors" for n in stored}}))
    else:
        save_file(stored, folder / "model.safetensors")
    return Checkpoint.open(str(folder))


def fill(checkpoint, targets, ignored=lambda name: False, cuts=None):
    stored = read_headers(checkpoint.weight_files())
    loads = [load.Load.copy(name, target, (cuts or {}).get(name)) for name, target in targets.items()]
    load.check_headers(checkpoint.model_id, stored, loads, ignored)
    load.load_weights(stored, loads)


def blank():
    return {name: torch.zeros(tensor.shape) for name, tensor in tensors().items()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sharded", [False, True])
def test_chunks_land_in_views_of_a_fused_parameter(tmp_path, monkeypatch, sharded, device):
    monkeypatch.setattr(load, "CHUNK_BYTES", 100)
    stored = tensors()
    checkpoint = save(tmp_path, stored | {"rotary": torch.ones(3)}, sharded)
    save_file({"other": torch.ones(1)}, tmp_path / "consolidated.safetensors")
    fused = torch.nn.Parameter(torch.zeros(42, 16, device=device))
    targets = {name: tensor.to(device) for name, tensor in blank().items()} | {
        "q": fused[:37],
        "k": fused[37:],
    }
    fill(checkpoint, targets, ignored=lambda name: name == "rotary")
    assert torch.equal(fused.cpu(), torch.cat([stored["q"], stored["k"]]).float())
    assert all(torch.equal(targets[name].cpu(), stored[name].float()) for name in ("norm", "scale"))


@pytest.mark.parametrize("device", DEVICES)
def test_a_rank_reads_its_own_rows_or_columns(tmp_path, monkeypatch, device):
    monkeypatch.setattr(load, "CHUNK_BYTES", 50)
    whole = torch.randn(21, 12).bfloat16()
    checkpoint = save(tmp_path, {"rows": whole, "columns": whole.clone()})
    for index in range(3):
        targets = {"rows": torch.zeros(7, 12, device=device), "columns": torch.zeros(21, 4, device=device)}
        fill(checkpoint, targets, cuts={"rows": Cut(0, Ranks(index, 3)), "columns": Cut(1, Ranks(index, 3))})
        assert torch.equal(targets["rows"].cpu(), whole.float().chunk(3, 0)[index])
        assert torch.equal(targets["columns"].cpu(), whole.float().chunk(3, 1)[index])


@pytest.mark.parametrize("axis", [0, 1])
def test_a_rank_reads_its_span_of_each_joined_tensor(tmp_path, monkeypatch, axis):
    monkeypatch.setattr(load, "CHUNK_BYTES", 50)
    whole = torch.randn(20, 20).bfloat16()
    checkpoint = save(tmp_path, {"joined": whole})
    for index in range(2):
        expected = torch.cat([part.chunk(2, axis)[index] for part in whole.split([4, 4, 12], axis)], axis)
        target = torch.zeros(expected.shape)
        fill(checkpoint, {"joined": target}, cuts={"joined": Cut(axis, Ranks(index, 2), (1, 1, 3))})
        assert torch.equal(target, expected.float())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": None}, "k is missing"),
        ({"extra": torch.ones(1)}, "extra is unexpected"),
        ({"k": torch.ones(1, 16)}, r"k has shape \[1, 16\], not \[5, 16\]"),
        ({"k": torch.ones(5, 16, dtype=torch.int8)}, "k is stored as I8"),
    ],
)
def test_a_mismatch_is_named_before_anything_is_copied(tmp_path, changes, message):
    checkpoint = save(tmp_path, {name: t for name, t in (tensors() | changes).items() if t is not None})
    targets = blank()
    with pytest.raises(ArcError, match=message):
        fill(checkpoint, targets)
    assert not any(target.any() for target in targets.values())


@pytest.mark.parametrize("kept", [0, 20, -1])
def test_a_truncated_shard_is_named(tmp_path, kept):
    checkpoint = save(tmp_path, tensors(), sharded=True)
    shard = tmp_path / "k.safetensors"
    shard.write_bytes(shard.read_bytes()[:kept])
    with pytest.raises(ArcError, match=r"k\.safetensors is truncated"):
        fill(checkpoint, blank())


def test_readers_together_hold_no_more_than_the_largest_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(load.os, "cpu_count", lambda: 4)
    checkpoint = save(tmp_path, {name: torch.ones(8 if name == "a" else 4) for name in "abcde"})
    stored, held, peaks = read_headers(checkpoint.weight_files()), [], []

    def convert(values):
        held.append(len(values))
        time.sleep(0.02)  # for the other threads to start, if they may
        peaks.append(sum(held))
        held.remove(len(values))
        return [values]

    copies = [load.Load.copy(name, torch.zeros(tensor.shape)) for name, tensor in stored.items()]
    load.load_weights(stored, [each._replace(convert=convert) for each in copies])
    assert len(peaks) == 5 and max(peaks) == 8


def test_missing_files_are_named(tmp_path):
    checkpoint = save(tmp_path, tensors(), sharded=True)
    (tmp_path / "k.safetensors").unlink()
    with pytest.raises(ArcError, match=r"lacks k\.safetensors"):
        checkpoint.weight_files()
    (tmp_path / INDEX_FILE).unlink()
    with pytest.raises(ArcError, match="--dummy-weights"):
        checkpoint.weight_files()
    with pytest.raises(ArcError, match="does not exist"):
        Checkpoint.open(str(tmp_path / "elsewhere"))


def test_both_configs_name_end_tokens(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": 0}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 0]}')
    assert Checkpoint.open(str(tmp_path)).eos_token_ids == (7, 0)


@pytest.mark.parametrize("device", DEVICES)
def test_dummy_weights_are_seeded_and_well_scaled(device):
    def made(seed):
        shapes = {"up.weight": (64, 400), "q_norm.weight": (64,), "q.bias": (64,)}
        targets = {name: torch.empty(shape, device=device) for name, shape in shapes.items()}
        load.fill_dummy(targets, seed)
        return targets

    weights = made(1)
    assert weights["up.weight"].std().item() == pytest.approx(0.05, rel=0.05)
    assert (weights["q_norm.weight"] - 1).abs().max() < 0.2 and weights["q.bias"].abs().max() < 0.2
    assert torch.equal(weights["up.weight"], made(1)["up.weight"])
    assert not torch.equal(weights["up.weight"], made(2)["up.weight"])
