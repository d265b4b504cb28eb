import json

import pytest
from structlog.testing import capture_logs

from arc.config.announce import announce
from arc.config.options import EngineOptions
from arc.config.resolve import resolve
from arc.system import gpu
from arc.types.errors import ArcError, UsageError
from flags import CORE_FLAGS, CUDA_GRAPHS, TURBOQUANT_KV
from tests.config.support import QWEN3_8B, SMALL, arc, install_driver, model_folder
from tests.families.test_gemma4 import LARGE

EAGER_TURBOQUANT = {"ARC_TURBOQUANT_KV": "1"}
QWEN3_32B = QWEN3_8B | {
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
}


@pytest.fixture
def resolved(tmp_path, monkeypatch):
    install_driver(monkeypatch)

    def resolved(environ=None, config=SMALL, **options):
        return resolve(EngineOptions(model_id=model_folder(tmp_path, config), **options), environ or {})

    return resolved


def test_defaults_follow_the_device(resolved):
    def summary(c):
        return c.device, c.dtype, c.cache_type.name, c.max_seqs, c.max_step_tokens, c.flags[CUDA_GRAPHS]

    assert summary(resolved()) == ("cuda", "bfloat16", "turboquant", 256, 8192, True)
    assert summary(resolved(device="cpu")) == ("cpu", "float32", "auto", 16, 512, False)


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [({"head_dim": 80}, {}, "head size"), ({}, {"pa_block_size": 16}, "--pa-block-size")],
)
def test_turboquant_falls_back_only_when_unset(resolved, changes, options, cause):
    options |= {"config": SMALL | changes}
    cache = resolved(**options).cache
    assert (cache.type.name, cache.source) == ("auto", "default") and cause in cache.reason
    assert resolved(pa_cache_type="f8e4m3", **options).cache.source == "requested"
    with pytest.raises(UsageError, match=cause):
        resolved(pa_cache_type="turboquant-3", **options)
    with pytest.raises(UsageError, match=f"ARC_TURBOQUANT_KV.*{cause}"):
        resolved(EAGER_TURBOQUANT, paged_attn="off", **options)


def test_the_flag_governs_only_the_eager_cache(resolved):
    eager = resolved(paged_attn="off")
    assert (eager.cache_type.name, eager.paged, eager.prefix_cache) == ("auto", False, False)
    assert resolved(EAGER_TURBOQUANT, paged_attn="off").cache_type.name == "turboquant"
    paged = resolved(EAGER_TURBOQUANT, pa_cache_type="auto")
    assert paged.cache_type.name == "auto" and not paged.flags[TURBOQUANT_KV]
    assert "no effect" in paged.warnings[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"paged_attn": "off", "pa_cache_type": "auto"}, "ARC_TURBOQUANT_KV"),
        ({"paged_attn": "off", "prefix_cache_n": 4}, "--prefix-cache-n"),
        ({"pa_context_len": 64, "pa_memory_mb": 1}, "only one"),
        ({"pa_memory_fraction": 0.5, "device": "cpu"}, "--pa-memory-mb"),
        ({"pa_memory_fraction": float("nan")}, "above 0"),
        ({"pa_cache_type": "int4"}, "f8e4m3"),
        ({"pa_block_size": 48}, "--pa-block-size"),
        ({"max_step_tokens": 64, "max_mixed_tokens": 65}, "cannot exceed"),
        ({"max_seqs": 0}, "at least 1"),
        ({"max_seq_len": 40961}, "40960"),
    ],
)
def test_refused_options(resolved, options, message):
    with pytest.raises(UsageError, match=message):
        resolved(**options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2'; supported: .*llama"),
        ({"model_type": None}, "no model_type"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq.*supported"),
    ],
)
def test_refused_models(resolved, changes, message):
    with pytest.raises(ArcError, match=message):
        resolved(config=SMALL | changes)


@pytest.mark.parametrize(
    ("driver", "environ", "cause"),
    [
        ({"cards": ()}, {}, "sees no GPU"),
        ({}, {"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES"),
        ({}, {"CUDA_VISIBLE_DEVICES": "-1"}, "CUDA_VISIBLE_DEVICES"),
        ({}, {"CUDA_VISIBLE_DEVICES": "1"}, "CUDA_VISIBLE_DEVICES"),
        ({"capability": (7, 5)}, {}, "capability 8.0"),
        ({"torch_cuda": None}, {}, "not a CUDA build"),
        ({"driver_cuda": 12080}, {}, "at most 12.8"),
        ({"capability": (12, 0), "torch_cuda": "12.6"}, {}, "no code for it"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_explained(resolved, monkeypatch, driver, environ, cause):
    install_driver(monkeypatch, **driver)
    config = resolved(environ)
    assert config.device == "cpu" and cause in config.device_reason
    with pytest.raises(UsageError, match=cause):
        resolved(environ, device="cuda")


@pytest.mark.parametrize("visible", ["1", "1,0", "GPU-1a"])
def test_the_first_visible_card_is_used(monkeypatch, visible):
    install_driver(monkeypatch, cards=(24, 80))
    assert gpu.visible_gpu({"CUDA_VISIBLE_DEVICES": visible}).name == "Card 1"


def test_torch_build_agrees_with_torch():
    import torch

    assert gpu.torch_build() == gpu.TorchBuild(torch.__version__, torch.version.cuda)


@pytest.mark.parametrize(
    ("cards", "options", "message"),
    [
        ((12,), {}, "weights take 16.4 GB"),
        ((16,), {}, "--pa-memory-fraction"),
        ((24,), {"pa_context_len": 10**6}, "cache asked for"),
        ((24,), {"pa_memory_mb": 20000}, "cache asked for"),
        ((24,), {"max_seqs": 512}, "lower --max-seqs"),
    ],
)
def test_what_cannot_fit_is_refused(resolved, monkeypatch, cards, options, message):
    install_driver(monkeypatch, cards)
    with pytest.raises(ArcError, match=f"does not fit.*{message}"):
        resolved(config=QWEN3_8B, **options)


def test_max_seqs_is_lowered_only_when_unset_and_says_so(resolved):
    assert resolved(config=QWEN3_8B).max_seqs == 256
    assert resolved(config=QWEN3_32B, pa_cache_type="auto").max_seqs == 256
    assert resolved(config=QWEN3_32B, max_seqs=256).max_seqs == 256
    with capture_logs() as logs:
        announce(resolved(config=QWEN3_32B))
    (line,) = (line for line in logs if line.get("option") == "--max-seqs")
    assert (line["value"], line["source"]) == (128, "default") and "33.6 MB" in line["reason"]


def test_start_up_announces_every_flag_and_the_cache_type(resolved):
    with capture_logs() as logs:
        announce(resolved({"ARC_OVERLAP": "0"}, pa_cache_type="turboquant"))
    flags = {line["name"]: line for line in logs if line["event"] == "flag"}
    assert flags.keys() >= {flag.name for flag in CORE_FLAGS}
    assert (flags["ARC_OVERLAP"]["default"], flags["ARC_OVERLAP"]["requested"]) == ("on", "off")
    (cache,) = (line for line in logs if line["event"] == "cache type")
    assert (cache["type"], cache["source"]) == ("turboquant", "requested")


def test_doctor_sizes_each_cache_from_the_config_alone(monkeypatch, tmp_path):
    install_driver(monkeypatch)
    result = arc("doctor", "--json", "-m", model_folder(tmp_path, QWEN3_8B), env={"CC": "cc"})
    report = json.loads(result.stdout)
    assert (result.exit_code, report["problems"], report["gpu"]["name"]) == (0, [], "Card 0")
    caches = {cache["type"]: cache for cache in report["model"]["caches"]}
    assert caches["auto"]["page_bytes_per_token"] == 36 * 8 * 128 * 2 * 2
    assert caches["auto"]["tokens"] == pytest.approx((0.9 * 85.9e9 - 16.4e9 - 3.9e9) / 147456, rel=0.01)
    assert 3.5 < caches["turboquant"]["tokens"] / caches["auto"]["tokens"] < 4.3


@pytest.mark.parametrize(
    ("driver", "problem"),
    [
        ({"used": 70}, "is free"),
        ({"cards": (12,)}, "does not fit"),
        ({"torch_cuda": None}, "not a CUDA build"),
    ],
)
def test_doctor_fails_on_a_problem(monkeypatch, tmp_path, driver, problem):
    install_driver(monkeypatch, **driver)
    result = arc("doctor", "-m", model_folder(tmp_path, QWEN3_8B))
    assert result.exit_code == 1
    assert any(line.startswith("Problem:") and problem in line for line in result.stdout.splitlines())


def test_the_widest_heads_get_smaller_pages_where_shared_memory_is_small(resolved, monkeypatch):
    wide = (
        SMALL
        | LARGE
        | {
            "model_type": "gemma4_text",
            "num_hidden_layers": 2,
            "global_head_dim": 512,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
        }
    )
    assert resolved(config=wide).page_size == 64
    install_driver(monkeypatch, capability=(8, 9))
    config = resolved(config=wide)
    assert (config.page_size, config.cache_type.name) == (32, "turboquant")
    assert "shared memory" in config.page_size_reason
    assert resolved(config=wide, pa_cache_type="auto").page_size == resolved().page_size == 64
    with pytest.raises(UsageError, match=r"--pa-block-size is 64, but .* shared memory"):
        resolved(config=wide, pa_block_size=64)
