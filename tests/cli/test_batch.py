"""`arc run --requests`."""

import errno
import json
import os
import shutil
import stat
from pathlib import Path

import filelock
import pytest

from arc import ArcError, EngineOptions
from arc.cli.batch.results import ResultFile
from arc.config import origin
from arc.config.resolve import resolve
from arc.frontend.choice import Choice
from arc.system import progress
from tests.config.support import arc, python
from tests.released.support import DATA

ENDLESS = {"ignore_eos": True, "max_tokens": 12}


def line(custom_id, **body):
    body = {"messages": [{"role": "user", "content": custom_id}], **ENDLESS, **body}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body})


def test_bad_lines_cost_no_others(run, llm, tmp_path):
    requests = tmp_path / "requests.jsonl"
    lines = [line("a"), "", "{broken", line("a"), line("hot", temperature=-1), "caf\udce9", line("b")]
    requests.write_bytes(("\ufeff" + "\r\n".join(lines)).encode(errors="surrogateescape"))
    result = run("--requests", requests)
    results = [json.loads(text) for text in result.stdout.splitlines()]
    assert result.exit_code == 1 and "4 of 6" in result.stderr
    assert sorted(r["error"]["line"] for r in results if r["error"]) == [3, 4, 5, 6]
    answers = {
        r["custom_id"]: r["response"]["body"]["choices"][0]["message"] for r in results if r["response"]
    }
    assert {key: message["content"] for key, message in answers.items()} == {
        key: llm.chat(key, **ENDLESS).text for key in "ab"
    }


def test_resuming_redoes_only_what_has_no_answer(run, tmp_path):
    requests, output = tmp_path / "requests.jsonl", tmp_path / "results.jsonl"
    command = ("--requests", requests, "--output", output)
    requests.write_text("\n".join([line("a", top_p=7), line("b"), line("c")]))
    assert run(*command).exit_code == 1
    failed, kept, torn = output.read_text().splitlines()
    output.write_text(f"{failed}\n{kept}\n{torn[:60]}")

    requests.write_text("\n".join(map(line, "abc")))
    assert run(*command).exit_code == 0
    finished = output.read_text()
    assert finished.startswith(kept)
    assert sorted(json.loads(text)["custom_id"] for text in finished.splitlines()) == ["a", "b", "c"]
    assert "cache type" not in run(*command).stderr  # nothing to do, so no engine

    requests.write_text(line("a", max_tokens=3))
    assert "another model or request" in run(*command).stderr
    assert output.read_text() == finished


@pytest.mark.parametrize(
    "content", ["my notes", line("a"), '{"id": 1, "custom_id": "x", "response": null}\n']
)
def test_another_file_is_never_overwritten(run, tmp_path, content):
    requests, output = tmp_path / "requests.jsonl", tmp_path / "precious"
    requests.write_text(line("a"))
    output.write_text(content)
    assert run("--requests", requests, "--output", output).exit_code == 2
    assert output.read_text() == content


def test_a_long_chain_of_references_overflows_no_stack(talker, tmp_path):
    chain = {f"{at}": {"allOf": [{"$ref": f"#/$defs/{at + 1}"}, {}]} for at in range(5000)}
    schema = {"name": "deep", "schema": {"$ref": "#/$defs/0", "$defs": chain | {"5000": {"type": "null"}}}}
    body = {
        "messages": [{"role": "user", "content": "x"}],
        "chat_template_kwargs": {"enable_thinking": False},
    }
    body["response_format"] = {"type": "json_schema", "json_schema": schema}
    requests, results = tmp_path / "requests.jsonl", tmp_path / "results.jsonl"
    requests.write_text(
        json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body})
    )
    result = python(
        "-m", "arc", "run", "-m", talker, "--device", "cpu", "--requests", requests, "--output", results
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(results.read_text())["response"]["body"]["choices"][0]["message"]["content"] == "null"


@pytest.fixture
def job(talker, tmp_path, monkeypatch):
    """Runs a file of one request on a copy of the model, `q3`, in the working directory."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(talker, "q3")
    Path("in").write_text(line("a", max_tokens=2.0))
    return lambda *more: arc("run", "-m", "q3", "--device", "cpu", "--requests", "in", "-o", "out", *more)


def test_a_resume_is_refused_if_the_answers_would_differ(job):
    assert job().exit_code == 0
    finished = Path("out").read_text()
    assert json.loads(finished)["format"] == "arc-batch/2"
    Path("template").write_text("{{ messages[0].content }}")
    for options, named in [
        ("--dummy-weights", "weights"),
        ("--pa-cache-type turboquant", "cache_type"),
        ("--dtype bfloat16", "dtype"),
        ("--seed 1", "seed"),
        ("--chat-template template", "tokenizer_and_template"),
        ('--hf-overrides {"rms_norm_eps":0.1}', "config"),
    ]:
        result = job(*options.split())
        assert result.exit_code == 2 and f"({named}: " in result.stderr

    shutil.copytree("q3", "moved")
    for options in ("-m q3/", f"-m {Path.cwd()}/q3", "-m moved", "--max-seqs 3 --max-seq-len 200"):
        result = job(*options.split())
        assert result.exit_code == 0 and "already_done=1" in result.stderr

    weights = bytearray(Path("q3/model.safetensors").read_bytes())
    weights[len(weights) // 2] ^= 1
    Path("q3/model.safetensors").write_bytes(weights)
    assert "(weights: " in job().stderr
    assert Path("out").read_text() == finished


def test_a_blob_of_the_hub_is_known_by_its_name(tmp_path):
    (tmp_path / "blobs").mkdir()
    (copy := tmp_path / "copy").write_text("weights")
    (blob := tmp_path / "blobs" / origin.hash_file(copy)).write_text("never read")
    (link := tmp_path / "model.safetensors").symlink_to(blob)
    assert origin.hash_file(link) == origin.hash_file(copy)


def test_the_releases_results_resume_under_any_spelling_of_their_model(job):
    shutil.copytree(DATA / "experts-3", "experts-3")
    Path("in").write_text("".join((DATA / "requests.jsonl").read_text().splitlines(keepends=True)[:2]))
    shutil.copy(DATA / "results.jsonl", "out")
    assert "model: experts-3 then, q3 now" in job().stderr
    result = job("-m", "./experts-3/")
    assert (
        result.exit_code == 0
        and "already_done=2" in result.stderr
        and "only their model's name" in result.stderr
    )


def test_a_later_format_is_refused(job):
    later = json.dumps({"id": "batch_req_1", "custom_id": "a", "response": None, "format": "arc-batch/3"})
    Path("out").write_text(later)
    assert "cannot read 'arc-batch/3'" in job().stderr and Path("out").read_text() == later


@pytest.mark.parametrize("content", ["", '{"id": "batch_req_torn'])
def test_a_second_run_is_refused_under_any_name(job, content):
    Path("out").write_text(content)
    with ResultFile(Path("out")) as first:
        first.resume([], "q3", dict)  # which replaces a file that is torn
        os.link("out", "hard")
        os.symlink("out", "soft")
        for name in ("out", "hard", "soft"):
            result = job("-o", name)
            assert result.exit_code == 1 and "another arc run" in result.stderr
    assert Path("out").read_text() == ""
    assert job().exit_code == 0


def test_a_file_system_without_locks_gets_a_warning(job, monkeypatch):
    def unsupported(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock, "lock_descriptor", unsupported)
    result = job()
    assert result.exit_code == 0 and "cannot be locked" in result.stderr


def test_a_file_that_is_deleted_meanwhile_is_a_failure(job, monkeypatch):
    append = ResultFile.append
    monkeypatch.setattr(ResultFile, "append", lambda self, text: (self.path.unlink(), append(self, text)))
    result = job()
    assert result.exit_code == 1 and "was deleted" in result.stderr


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_resume_keeps_the_files_mode(job, mode):
    Path("out").write_text('{"id": "batch_req_torn')
    os.chmod("out", mode)
    assert job().exit_code == 0
    assert stat.S_IMODE(os.stat("out").st_mode) == mode


def test_a_fault_in_one_answer_costs_no_other(job, monkeypatch):
    def absorb(self, output, sound=Choice.absorb):
        if self.request.max_tokens == 3:
            raise KeyError("a parser's bug")
        sound(self, output)

    monkeypatch.setattr(Choice, "absorb", absorb)
    Path("in").write_text(f"{line('a', max_tokens=3)}\n{line('b')}")
    assert job().exit_code == 1
    failed, answered = map(json.loads, Path("out").read_text().splitlines())
    assert (failed["error"]["code"], answered["response"]["status_code"]) == ("server_error", 200)


def test_a_log_gets_progress_and_a_summary_unless_it_is_quiet(job, monkeypatch):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0.001)
    log = job().stderr
    assert "task=Requests done=0 of=1" in log
    assert all(part in log.splitlines()[-1] for part in ("summary", "answered=1", "completion_tokens=2"))
    result = job("--quiet", "-o", "-")
    assert (result.exit_code, result.stderr, json.loads(result.stdout)["custom_id"]) == (0, "", "a")


def test_a_server_does_not_vouch_for_files_that_changed_under_it(job):
    config = resolve(EngineOptions(model_id="q3", device="cpu"))
    asked, unasked = origin.LoadedOrigin(config), origin.LoadedOrigin(config)
    loaded = asked.get()
    Path("q3/model.safetensors").write_text("the next checkpoint")
    assert asked.get() == loaded != origin.origin_of(config)
    with pytest.raises(ArcError, match="restart the server"):
        unasked.get()
