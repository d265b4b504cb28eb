"""A drafter, a weight format, a store or a counter is added by one module, and the line that registers it."""

import ast
import json
from pathlib import Path

import pytest
import tomli
import torch
from safetensors.torch import load_file, save_file

import arc.cache.stores
from arc.cache.stores import CACHE_TYPES
from arc.cache.stores.dense import DenseStore
from arc.config.options import CHOICES
from arc.config.resolve import EngineConfig
from arc.quant import METHODS
from arc.quant.fp8 import BlockFp8
from arc.system.messages import decode, encode
from arc.testing import checkpoints
from arc.testing.conformance import SAME
from arc.testing.harness import config_for, engine_for, prompts_of, requests_for, worst_error
from arc.types.errors import UsageError
from arc.types.stream import CacheType
from arc.weights.load import Source
from tests.config.test_plugins import install  # noqa: F401
from tests.deepseek4.support import write_with_transformers
from tests.families import quantise

ROOT = Path(__file__).parents[2]
DRAFTER = """
from arc.plugins import Drafter, DraftPlan, hookimpl

class Repeat(Drafter):
    name = "repeat"

    @staticmethod
    def plan(request):
        return DraftPlan() if request.name == "repeat" else None

    def propose(self, rows, depth):
        newest = self.rows.tokens[rows[:, None], self.rows.span(rows, 0, 1)]
        self.rows.tokens[rows[:, None], self.rows.span(rows, 1, depth)] = newest

@hookimpl
def arc_register_drafters(register):
    register(Repeat)
"""
FAMILY = """
from arc.plugins import DecoderConfig, Family, hookimpl
from flags import Flag

LOUD = Flag(name="ARC_LOUD", default=False, help="A toy.", counter="loud_steps")

def build(config, context):
    from arc_plugins.llama.config import LlamaConfig
    from arc_plugins.llama.model import Llama

    model = Llama(LlamaConfig.read(config, context))
    model.counts = lambda step: {"loud_steps": int(context.flag(LOUD))}
    return model

@hookimpl
def arc_register_families(register):
    describe = lambda config, context: DecoderConfig.read(config, context).spec()
    register(Family(name="toy", model_types=("toy",), describe=describe, build=build))

@hookimpl
def arc_register_flags(register):
    register(LOUD)
"""


def test_a_plugin_adds_a_drafter(install, tiny_qwen3):  # noqa: F811
    install(DRAFTER)
    engine, requests = engine_for(tiny_qwen3, draft="repeat", mtp_depth=2), requests_for(prompts_of(), 20)
    assert worst_error(tiny_qwen3, requests, engine.generate(requests)) < SAME
    assert 0 < engine.status().counters.accepted_tokens < engine.status().counters.draft_tokens


@pytest.mark.parametrize("on", [False, True])
def test_a_plugin_is_given_its_flag_and_adds_a_counter(install, tiny_llama, tmp_path, on):  # noqa: F811
    install(FAMILY)
    config = json.loads((tiny_llama / "config.json").read_text()) | {"model_type": "toy"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    engine = engine_for(tmp_path, {"ARC_LOUD": str(on)}, dummy_weights=True)
    assert engine.status().counters.loud_steps == 0
    engine.generate(requests_for(prompts_of([3]), 4))
    assert engine.status().counters.loud_steps == (4 if on else 0)


class Fp8Divided(BlockFp8):
    """The same codes, with scales that divide, under other names."""

    name = "fp8_divided"

    def is_stored(self, stored_type):
        return stored_type("codes8") is not None

    def sources(self, rows, inputs):
        scales = Source((rows // 128, inputs // 128), torch.float32)
        return {"codes8": Source((rows, inputs), torch.float8_e4m3fn), "divisor": scales}

    def repack(self, codes, divisors):
        return super().repack(codes, 1 / divisors)


def test_every_family_gets_a_new_weight_format_and_it_may_differ_by_module(tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "fp8_divided", Fp8Divided())
    folder = quantise.write(checkpoints.write(tmp_path, "llama", intermediate_size=256), "fp8")
    tensors = load_file(folder / "model.safetensors")
    for name in [name.removesuffix(".weight") for name in tensors if name.endswith("down_proj.weight")]:
        tensors[f"{name}.codes8"] = tensors.pop(f"{name}.weight")
        tensors[f"{name}.divisor"] = 1 / tensors.pop(f"{name}.weight_scale_inv").float()
    save_file(tensors, folder / "model.safetensors")
    engine, requests = engine_for(folder), requests_for(prompts_of([9]))
    assert worst_error(tmp_path, requests, engine.generate(requests)) < SAME
    mlp = engine.model.layers[0].mlp
    assert (mlp.gate_up_proj.method.name, mlp.down_proj.method.name) == ("fp8", "fp8_divided")


class HalfStore(DenseStore):
    cache_types = (CacheType("half", "16-bit floats"),)

    @staticmethod
    def holds(stream, cache_type):
        return cache_type.name == "half"

    def obstacle(self):
        return "it has no windows" if self.stream.window else None

    @property
    def page_bytes(self):
        return 2 * self.page_size * self.stream.values_per_token

    def _empty(self, *shape):
        return self.scratch.new_empty(shape, dtype=torch.float16)


def test_a_new_store_is_sized_served_and_refused_by_its_own_word(tiny_qwen3, tmp_path, monkeypatch):
    monkeypatch.setattr(arc.cache.stores, "STORES", (HalfStore, *arc.cache.stores.STORES))
    monkeypatch.setitem(CACHE_TYPES, "half", HalfStore.cache_types[0])
    monkeypatch.setitem(CHOICES, "pa_cache_type", tuple(CACHE_TYPES))
    engine, requests = engine_for(tiny_qwen3, pa_cache_type="half"), requests_for(prompts_of([70]))
    assert 1e-5 < worst_error(tiny_qwen3, requests, engine.generate(requests)) < 0.05
    cache = engine.status().cache
    assert (
        cache.bytes
        == engine.config.budget.cache_bytes(cache.pages_total) + engine.config.budget.scratch_bytes
    )
    sliding = checkpoints.write(
        tmp_path, "qwen3", use_sliding_window=True, sliding_window=8, max_window_layers=0
    )
    with pytest.raises(UsageError, match="half cannot be honoured: it has no windows"):
        config_for(sliding, pa_cache_type="half")


@pytest.mark.parametrize("family", ["qwen3", "v4"])
@pytest.mark.parametrize("cache_type", ["auto", "f8e4m3", "turboquant"])
def test_a_stores_views_are_all_of_a_sequence(tiny_qwen3, tmp_path, family, cache_type):
    """It is copied out, the whole cache is wiped, and it is copied in again."""
    model = tiny_qwen3 if family == "qwen3" else write_with_transformers(tmp_path)

    @torch.inference_mode()
    def logprobs(wipe, restore):
        engine = engine_for(model, {"ARC_OVERLAP": "0"}, pa_cache_type=cache_type)
        engine.submit(*requests_for(prompts_of([270]), 3))
        engine.step()
        cache, [sequence] = engine.runner.cache, engine.scheduler.running
        owned = [[*table.pages.values()] for table in sequence.block_tables] + [[], [sequence.row]]
        views = [(view, own) for kind, own in zip(cache.views(), owned, strict=True) for view in kind]
        saved = [view[own] for view, own in views]
        for store in cache.stores.values():
            for tensor in (store.pages, store.row_state):
                if wipe and tensor is not None:
                    tensor.zero_()
        for (view, own), copy in zip(views, saved, strict=True):
            if restore:
                view[own] = copy
        return [output.logprobs for _ in range(2) for output in engine.step()]

    assert logprobs(False, False) == logprobs(True, True) != logprobs(True, False)


def test_a_configuration_reaches_another_process_whole(tiny_qwen3, tiny_llama):
    config = config_for(tiny_qwen3, {"ARC_OVERLAP": "0"}, draft=str(tiny_llama), pa_cache_type="turboquant")
    assert decode(encode(config), EngineConfig) == config


def test_deferred_imports_point_down_the_layout_too():
    """import-linter takes them for annotations' imports, and passes over them."""
    contract = tomli.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]
    depth = {name: i for i, layer in enumerate(contract["layers"]) for name in layer.split(" | ")}
    deferring = [path for path in (ROOT / "arc").glob("*/**/*.py") if "\nimport_on_use(" in path.read_text()]
    assert deferring
    for path in deferring:
        own = path.relative_to(ROOT).parts[1]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("arc."):
                other = node.module.split(".")[1]
                assert other in (own, "compat") or depth[other] > depth[own], (path, node.module)
