"""`arc run`, and the Python API under it."""

import json
import signal

import pytest

from arc import LLM, ArcError, EngineOptions
from arc.frontend.generation import InProcessClient
from tests.config.support import arc, python

ENDLESS = {"ignore_eos": True, "max_tokens": 12}


@pytest.fixture(scope="module")
def llm(talker):
    with LLM(EngineOptions(model_id=talker, max_seqs=2, device="cpu")) as llm:
        yield llm


@pytest.fixture
def run(talker):
    return lambda *arguments, **keywords: arc("run", "-m", talker, "--device", "cpu", *arguments, **keywords)


def test_many_answers_come_in_order_and_equal_single_ones(llm):
    prompts = [f"question {'x' * length}" for length in (40, 1, 25, 7, 13)]
    together = [answer.token_ids for answer in llm.chat_many(prompts, **ENDLESS)]
    assert together == [llm.chat(prompt, **ENDLESS).token_ids for prompt in prompts]
    assert len(set(map(tuple, together))) > 1
    answer = llm.complete([5, 6, 7], logprobs=1, **ENDLESS)
    assert (len(answer.logprobs["tokens"]), answer.finish_reason) == (12, "length")


def test_a_half_read_stream_survives_another_call(llm):
    whole = llm.chat("hello", **ENDLESS).text
    stream = llm.stream("hello", **ENDLESS)
    first = next(stream)
    llm.chat("something else", **ENDLESS)
    assert first != whole == first + "".join(stream)


def test_closing_a_stream_cancels_it(llm):
    before = llm.status().counters.cancellations
    stream = llm.stream("hello", ignore_eos=True, max_tokens=200)
    next(stream)
    stream.close()
    llm.chat("hello", **ENDLESS)
    status = llm.status()
    assert (status.counters.cancellations - before, status.running) == (1, 0)


def test_mistakes_raise(llm, talker):
    for call, message in (
        (lambda: llm.chat("hello", temprature=0), "temprature"),
        (lambda: llm.chat("hello", n=2), "chat_many"),
        (lambda: llm.chat_many("hello"), "a list"),
        (lambda: llm.complete([10**6]), "token id"),
        (lambda: LLM(EngineOptions(max_seqs="4")), "max_seqs"),
        (lambda: LLM(talker, flags={"ARC_OVERLPA": False}), "did you mean ARC_OVERLAP"),
    ):
        with pytest.raises(ArcError, match=message):
            call()


def test_one_answer_from_an_argument_or_stdin(run, llm):
    expected = llm.chat("hello", max_tokens=12).text
    assert expected
    for result in (run("--max-tokens", 12, "hello"), run("--max-tokens", 12, input="\ufeffhello\r\n")):
        assert result.stdout_bytes.decode() == expected + "\n"
        assert "tok/s" in result.stderr and "\x1b" not in result.stderr
    assert run(input="\n").exit_code == 2


def test_a_chat_keeps_its_history_and_outlives_an_error_and_ctrl_c(run, monkeypatch):
    asked = []
    chunks, step = LLM.chunks, InProcessClient.step

    def noting(self, messages, **settings):
        asked.append([message["content"] for message in messages if message["role"] != "assistant"])
        return chunks(self, messages, **settings | ENDLESS)

    def interrupting(self):
        if asked[-1][-1] == "stop me":
            signal.raise_signal(signal.SIGINT)
        step(self)

    monkeypatch.setattr(LLM, "chunks", noting)
    monkeypatch.setattr(InProcessClient, "step", interrupting)
    long = "x" * 300
    turns = f"a\n{long}\nstop me\n/clear\nb\n/exit\nc\n"
    result = run("--chat", "--system", "s", "--max-seq-len", 256, input=turns)
    assert asked == [["s", "a"], ["s", "a", long], ["s", "a", "stop me"], ["s", "b"]]
    assert result.exit_code == 0 and "context limit" in result.stderr and "interrupted" in result.stderr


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
    assert [r["error"]["line"] for r in results if r["error"]] == [3, 4, 5, 6]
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
