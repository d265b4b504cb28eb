"""What the release stored opens whole, and what Arc writes today has all its fields."""

import json
import shutil

import pytest

from arc import LLM, EngineOptions
from tests.released.support import BATCH, BENCH, DATA, ENGINE, EVAL, arc, fields, stored


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DATA, tmp_path / "data")


@pytest.mark.parametrize("name", ["experts-3", "experts-2"])
def test_requantised_experts(name):
    released = stored("answers.json")[name]
    assert stored(f"{name}/config.json")["arc_experts"]["format"] == "arc-experts/1"
    with LLM(EngineOptions(model_id=str(DATA / name), device="cpu", pa_context_len=2048)) as llm:
        answer = llm.complete(released["prompt"], max_tokens=4, temperature=0, logprobs=0, echo=True)
    assert answer.token_ids == released["token_ids"]
    assert answer.logprobs["token_logprobs"][1:] == pytest.approx(released["logprobs"], abs=1e-3)


def test_a_benchmark_record_is_shown_and_compared():
    record = stored("bench.json")
    assert record["format"] == "arc-bench/1"
    for line in ("bench show bench.json", "bench compare bench.json bench.json"):
        shown = arc(line).replace(",", "")
        for cell in record["cells"]:
            assert cell["arm"] in shown
            assert f"{cell['tok_s']:.1f}" in shown or f"{cell['tok_s']:.0f}" in shown
    assert "<svg" in arc("bench show bench.json --svg -")


def test_a_benchmark_record_keeps_its_fields(folder):
    # A busy machine may void the cell, which then has no rates or times.
    arc(f"{BENCH} --json today.json", cwd=folder, status=(0, 3))
    missing = fields(stored("bench.json")) - fields(json.loads((folder / "today.json").read_text()))
    assert {path for path in missing if not (path.startswith(".cells[].") and path.count(".") > 2)} == set()


def test_saved_logprobs_and_the_evaluation_record():
    released = stored("eval.json")
    today = json.loads(arc(f"{EVAL} --cache-types turboquant --against logprobs.safetensors --json"))
    assert released["format"] == "arc-eval/1"
    assert fields(released) - fields(today) == set()
    assert "experts-3" in today["method"]["against"]
    then, now = (record["results"][0]["divergence"] for record in (released, today))
    assert now["kl"]["mean"] == pytest.approx(0, abs=1e-5)
    assert now["perplexity"] == pytest.approx(then["perplexity"], rel=1e-3)


def test_the_doctors_report():
    released, today = stored("doctor.json"), json.loads(arc(f"doctor {ENGINE} --json"))
    assert released["format"] == "arc-doctor/1"
    assert fields(released) - fields(today) == set()
    for key in ("id", "family", "dtype", "parameters", "max_seq_len", "fits"):
        assert today["model"][key] == released["model"][key]


def test_the_config_file():
    flags = json.loads(arc("flags --config config.toml --json", ARC_RAGGED_ADMISSION="1"))
    states = {flag["name"]: (flag["effective"], flag["source"]) for flag in flags}
    assert states["ARC_OVERLAP"] == (False, "file")
    assert states["ARC_RAGGED_ADMISSION"] == (True, "environment")
    model = json.loads(arc("doctor --config config.toml --json"))["model"]
    assert (model["id"], model["cache_type"], model["max_seq_len"]) == ("experts-3", "turboquant-4", 512)
    assert {cache["max_seqs"] for cache in model["caches"]} == {5}


def test_a_batch_resumes_from_its_results(folder):
    requests, results = folder / "requests.jsonl", folder / "results.jsonl"
    released = {json.loads(line)["custom_id"]: line for line in results.read_bytes().splitlines()}
    # One answer is kept, one is torn off, and the bad request fails again.
    results.write_bytes(b"\n".join([released["bad"], released["chat"], released[2][:40]]))
    arc(BATCH, cwd=folder, status=(1,))
    lines = results.read_bytes().splitlines()
    assert len(lines) == 3
    assert released["chat"] in lines
    today = {result["custom_id"]: result for result in map(json.loads, lines)}
    for custom_id, line in released.items():
        assert fields(json.loads(line)) - fields(today[custom_id]) == set()
    assert today["bad"]["error"]["line"] == 3
    then, now = (result["response"]["body"]["choices"][0] for result in (json.loads(released[2]), today[2]))
    assert now["token_ids"] == then["token_ids"]

    # With the bad request gone, the released file needs no more work.
    requests.write_bytes(b"".join(requests.read_bytes().splitlines(keepends=True)[:2]))
    shutil.copy(DATA / "results.jsonl", results)
    arc(BATCH, cwd=folder)
    assert set(results.read_bytes().splitlines()) == {released["chat"], released[2]}
