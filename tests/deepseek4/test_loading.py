"""The published checkpoint formats, and the configs that are served or refused."""

import json
import math
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from arc.engine.config import resolve
from arc.engine.options import EngineOptions
from arc.testing.harness import prompts_of, requests_for, worst_error
from arc.types.errors import ArcError, UsageError
from arc.weights import load
from arc.weights.shard import StoredTensor
from arc_plugins.deepseek4.config import V4Config
from arc_plugins.deepseek4.model import DeepseekV4
from tests.config.support import install_driver, model_folder
from tests.deepseek4.support import FLASH, PUBLISHED, TINY, random_model, v4_engine

# Wide enough that a matrix has several tiles each way, and a partial one.
WIDE = {"hidden_size": 160, "q_lora_rank": 256}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def listing():
    for line in (PUBLISHED / "tensors.tsv").read_text().splitlines()[1:]:
        name, dtype, shape = line.split("\t")
        for expert in range(256 if "{E}" in name else 1):
            yield name.replace("{E}", str(expert)), dtype, tuple(map(int, shape.split(",")))


def kind_of(name):
    return re.sub(r"\d+\.", "N.", name.replace("w1.", "w3.").replace("w2.", "w3."))


def write_published(folder, base=False, **config):
    """Each tensor takes the type that its like has in V4-Flash. Returns the tensors that these stand for."""
    types, stored, exact = {kind_of(name): dtype for name, dtype, _ in listing()}, {}, {}
    torch.manual_seed(0)
    for name, tensor in random_model(mtp=True, **WIDE).checkpoint_tensors().items():
        dtype = types[kind_of(name)]
        if dtype not in ("I8", "F8_E4M3"):
            stored[name] = tensor.to(load.DTYPES[dtype], copy=True)
            exact[name] = stored[name].to(tensor.dtype, copy=True)
            continue
        row, column = torch.meshgrid(*map(torch.arange, tensor.shape), indexing="ij")
        if dtype == "I8" and not base:
            codes, row, column = torch.randint(16, tensor.shape), row, column // 32
            stored[name] = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
            values = E2M1[codes]
        else:
            stored[name] = (3 * torch.randn(tensor.shape)).to(torch.float8_e4m3fn)
            values, row, column = stored[name].float(), row // 128, column // 128
        exponents = torch.randint(-7, -4, (row.max() + 1, column.max() + 1))
        scales = 2.0**exponents if base else (exponents + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
        stored[name.replace(".weight", ".scale")] = scales
        exact[name] = values * 2.0 ** exponents[row, column]
    save(folder, stored, quantization_config=FLASH["quantization_config"], **config)
    return exact


def save(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(TINY | WIDE | config))
    return folder


@pytest.mark.parametrize("base", [False, True], ids=["mxfp4", "base"])
def test_a_published_checkpoint_matches_its_dequantised_twin(tmp_path, base):
    exact = write_published(tmp_path / "published", base)
    engine = v4_engine(tmp_path / "published")
    loaded = engine.model.checkpoint_tensors()
    assert loaded.keys() == {name for name in exact if not name.startswith("mtp.")}
    assert all(torch.equal(tensor, exact[name]) for name, tensor in loaded.items())
    requests = requests_for(prompts_of((5, 131)), 4)
    assert worst_error(save(tmp_path / "twin", exact), requests, engine.generate(requests)) < 1e-3

    model = random_model(mtp=True, **WIDE)
    load.load_weights(engine.config.checkpoint, model.checkpoint_tensors(), model.ignores, model.conversions)
    assert all(torch.equal(tensor, exact[name]) for name, tensor in model.checkpoint_tensors().items())


def test_another_drafter_is_skipped_and_damage_is_named(tmp_path):
    write_published(tmp_path, dspark_block_size=5)
    tensors = load_file(tmp_path / "model.safetensors") | {"mtp.2.markov.weight": torch.zeros(3)}
    save(tmp_path, tensors, dspark_block_size=5)
    spec = v4_engine(tmp_path).config.spec
    assert spec.mtp is None and "DSpark" in spec.notices[-1]

    del tensors["layers.1.ffn.experts.3.w2.scale"]
    with pytest.raises(ArcError, match=r"layers\.1\.ffn\.experts\.3\.w2\.scale is missing"):
        v4_engine(save(tmp_path / "damaged", tensors))


def test_every_published_tensor_is_accounted_for(monkeypatch):
    """The loader checks all headers, and then hands its reads to a pool, which here drops them."""
    stored = [StoredTensor(name, Path(), dtype, shape, 0, 0) for name, dtype, shape in listing()]
    assert len(stored) == 69_187
    monkeypatch.setattr(load, "read_header", lambda path: stored)
    monkeypatch.setattr(load.ThreadPoolExecutor, "map", lambda *arguments: [])
    checkpoint = SimpleNamespace(model_id="V4-Flash", weight_files=lambda: [Path()])
    config = V4Config.read(FLASH)
    with torch.device("meta"):
        model = DeepseekV4(config)
        model.attach_mtp()
    targets = model.checkpoint_tensors()
    load.load_weights(checkpoint, targets, lambda name: False, model.conversions)

    spec = config.spec()
    held = sum(math.prod(tensor.shape) for tensor in targets.values())
    assert spec.parameters + spec.mtp.parameters == pytest.approx(held, rel=1e-4)
    assert round(spec.parameters / 1e9) == 284 and round(spec.parameters_per_step / 1e9) == 13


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
    assert (config.cache_type.name, config.page_size, config.max_seq_len) == ("auto", 128, 16384)
    assert "compressed already" in config.cache.reason and "expanded" in config.spec.notices[0]
    with pytest.raises(UsageError, match=r"--pa-block-size is 64.*accepts 128, 256"):
        resolve(EngineOptions(model_id=config.options.model_id, pa_block_size=64), {})
    with pytest.raises(ArcError, match=r"the weights take 568\.\d GB.*expanded"):
        resolve(EngineOptions(model_id=model_folder(tmp_path, FLASH)), {})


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
        V4Config.read(TINY | change)
