"""What `arc doctor` says of machines, real and imagined."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from arc.system import gpu
from arc.system.cpu import host_memory_bytes
from tests.config.support import GIB, QWEN3_8B, arc, install_driver, model_folder

ROOT = Path(__file__).parents[2]
QWEN3_32B = QWEN3_8B | {
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
}
V4 = json.loads((ROOT / "tests/deepseek4/published/config.json").read_text())


def doctor(folder, *options):
    return json.loads(arc("doctor", "--json", "-m", folder, *options, env={"CC": "cc"}).stdout)


@pytest.mark.parametrize(
    ("record", "arm", "config", "options", "tolerance"),
    [
        ("qwen3-8b-h100", "default", QWEN3_8B, "--gpu h100", 0.02),
        ("qwen3-32b", "bf16", QWEN3_32B, "--gpu H100 --max-seqs 32", 0.04),
        ("v4-flash", "scalar", V4, "--gpu h200 --expert-bits 3", 0.02),
        ("v4-flash-served", "mtp", V4, "--gpu h200 --expert-bits 3 --mtp-depth 2", 0.1),
    ],
)
def test_the_promise_is_near_what_start_up_got(tmp_path, record, arm, config, options, tolerance):
    arms = json.loads((ROOT / f"docs/measurements/{record}.json").read_text())["arms"]
    (measured,) = (each["cache"] for each in arms if each["name"] == arm)
    report = doctor(model_folder(tmp_path, config), *options.split())
    (promised,) = (each["tokens"] for each in report["model"]["caches"] if each["type"] == measured["type"])
    assert promised == pytest.approx(measured["tokens"], rel=tolerance) and not report["problems"]


def test_an_imagined_card_says_what_would_fit(tmp_path):
    folder = model_folder(tmp_path, QWEN3_32B)
    (problem,) = doctor(folder, "--gpu", "l40s")["problems"]
    assert "L40S" in problem and "would fit with --tp 2" in problem
    assert doctor(folder, "--gpu", "l40s", "--tp", 2)["model"]["fits"]
    assert "if there were 2 x NVIDIA L40S" in arc("doctor", "-m", folder, "--gpu", "l40s", "--tp", 2).stdout
    assert arc("doctor", "-m", folder, "--gpu", "l40s", "--device", "cpu").exit_code == 2


def test_prefills_scratch_and_working_memory_count_against_the_gpu(tmp_path):
    folder = model_folder(tmp_path, QWEN3_8B, max_position_embeddings=2**21)
    report = doctor(folder, "--gpu", "rtx-4090")
    assert report["model"]["scratch_bytes"] == pytest.approx(2**21 * 8 * 128 * 2 * 2, rel=0.01)
    assert "does not fit" in report["problems"][0] and "--max-seq-len" in report["problems"][0]
    short = ("--gpu", "rtx-4090", "--max-seq-len", 4096)
    assert doctor(folder, *short)["model"]["fits"]
    assert "probably not" in doctor(folder, *short, "--pa-memory-mb", 8000)["problems"][0]


@pytest.mark.parametrize("slices", [{2: "slice"}, {}], ids=["MIG", "unified memory"])
def test_a_gpu_without_memory_figures_is_still_a_gpu(monkeypatch, tmp_path, slices):
    library = install_driver(monkeypatch)

    def lookup(table, key):
        if key not in table:
            raise library.NVMLError
        return table[key]

    memory = {"slice": SimpleNamespace(total=10 * GIB, free=9 * GIB)}
    library.nvmlDeviceGetMemoryInfo = lambda device: lookup(memory, device)
    library.nvmlDeviceGetMaxMigDeviceCount = lambda device: 7 if slices else lookup({}, device)
    library.nvmlDeviceGetMigDeviceHandleByIndex = lambda device, index: lookup(slices, index)
    report = doctor(model_folder(tmp_path), "--dummy-weights")
    assert report["model"]["device"] == "cuda" and not report["problems"]
    assert report["gpu"]["memory_bytes"] == (10 * GIB if slices else host_memory_bytes())
    assert any("no memory figures" in warning for warning in report["warnings"]) != bool(slices)


def test_a_missing_python_header_is_a_problem(monkeypatch, tmp_path):
    install_driver(monkeypatch)
    monkeypatch.setattr(gpu.sysconfig, "get_path", lambda *arguments: str(tmp_path))
    (problem,) = doctor(model_folder(tmp_path))["problems"]
    assert "Python.h" in problem


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("pytorch_model.bin", "only safetensors"),
        ("q4.gguf", "only safetensors"),
        ("model.safetensors", "damaged"),
    ],
)
def test_weights_that_cannot_be_read_are_a_problem_and_none_are_a_warning(tmp_path, name, problem):
    folder = model_folder(tmp_path)
    report = doctor(folder)
    assert not report["problems"] and "--dummy-weights" in report["warnings"][0]
    Path(folder, name).write_text("something else")
    assert problem in doctor(folder)["problems"][0]
    assert not doctor(folder, "--dummy-weights")["problems"]
