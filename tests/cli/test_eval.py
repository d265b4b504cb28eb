import json

import pytest

from arc.models.decoder import Decoder
from tests.config.support import arc

SHORT = ("--window-tokens", 256, "--windows", 2, "--repeat-trials", 1, "--pass-key-trials", 1)


def test_the_record_ranks_the_types(talker, tmp_path):
    path = tmp_path / "record.json"
    result = arc(
        "eval", "-m", talker, "--cache-types", "turboquant-aggressive,turboquant-4", *SHORT, "--json", path
    )
    assert result.exit_code == 0, result.stderr
    record = json.loads(path.read_text())
    assert (record["format"], record["complete"], record["method"]["scored_tokens"]) == (
        "arc-eval/1",
        True,
        256,
    )
    auto, coarse, fine = record["results"]
    assert (
        auto["divergence"]["kl"]["mean"]
        == 0
        < fine["divergence"]["kl"]["mean"]
        < coarse["divergence"]["kl"]["mean"]
    )
    assert auto["turboquant_steps"] == 0 < fine["turboquant_steps"]
    for test in ("repeat_text", "repeat_random", "pass_key"):
        assert auto[test]["loss"]["mean"] != coarse[test]["loss"]["mean"]
    assert f"{coarse['divergence']['kl']['mean']:.4f} +- " in result.stdout


def test_without_a_tokenizer_it_reads_random_ids_and_says_so(tiny_llama):
    result = arc(
        "eval", "-m", tiny_llama, "--pa-cache-type", "f8e4m3", *SHORT, "--repeat-trials", 0, "--json"
    )
    record = json.loads(result.stdout)
    assert record["method"]["text"] == "random token ids" and "random token ids" in result.stderr
    _, fp8 = record["results"]
    assert fp8["divergence"]["kl"]["mean"] > 0
    assert (fp8["repeat_random"], fp8["pass_key"]) == (None, None)


def test_gsm8k_scores_generated_answers(smollm2, tmp_path):
    data = tmp_path / "problems.jsonl"
    lines = [json.dumps({"question": "Repeat this number: 7", "answer": f"#### {n}"}) for n in (7, 123456)]
    data.write_text("\ufeff" + "\r\n\r\n".join(lines))
    task = ("--task", "gsm8k", "--data", data, "--max-tokens", 12)
    result = arc("eval", "-m", smollm2, *task, "--cache-types", "auto", "--json")
    assert json.loads(result.stdout)["results"][0]["gsm8k"]["correct"] == "10"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cache-types", "turboqant"], "did you mean turboquant?"),
        (["--cache-types", "turboquant", "--pa-block-size", 16, *SHORT], "--pa-block-size"),
        (["--task", "gsm8k"], "--data"),
        (["--task", "gsm8k", "--data", __file__], "line 1"),
        (["--limit", 3], "--task gsm8k"),
        (["--window-tokens", 10**6], "context limit"),
        (["--window-tokens", 256, "--windows", 999], "--text"),
        (["--json", "no/such/folder.json"], "cannot write"),
        (["--paged-attn", "off"], "paged cache"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(talker, arguments, message):
    result = arc("eval", "-m", talker, *arguments)
    assert result.exit_code == 2 and message in result.stderr
    assert "evaluating" not in result.stderr


REPEAT = ("--task", "repeatability", "--window-tokens", 300, "--prompts", 4, "--max-tokens", 16)


def test_repeatability_runs_each_way_and_finds_no_difference(tiny_llama):
    result = arc("eval", "-m", tiny_llama, *REPEAT, "--json")
    assert result.exit_code == 0, result.stderr
    (ways,) = (each["repeatability"] for each in json.loads(result.stdout)["results"])
    assert len(ways) == 6 and not any(way["differing"] for way in ways)
    counts = {way["counter"]: way["count"] for way in ways}
    assert counts["prefix_hit_tokens"] and counts["mixed_steps"] and counts["accepted_tokens"]


def test_repeatability_fails_when_the_batch_leaks_into_an_answer(tiny_llama, monkeypatch):
    logits = Decoder.logits
    monkeypatch.setattr(Decoder, "logits", lambda model, hidden: logits(model, hidden + hidden.mean(0) / 50))
    result = arc("eval", "-m", tiny_llama, *REPEAT)
    assert result.exit_code == 1 and "of the repeated answers differ" in result.stderr
    assert "3 of 3" in result.stdout
