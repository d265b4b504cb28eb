"""`arc run`, and the Python API under it."""

import os
import pickle
import signal
import sys
from pathlib import Path

import pytest

from arc import LLM, ArcError, BatchError, EngineOptions
from arc.frontend.generation import InProcessClient
from arc.system.stdio import input_is_waiting

ENDLESS = {"ignore_eos": True, "max_tokens": 12}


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
        (lambda: LLM(talker, max_seq=4), "did you mean max_seqs"),
        (lambda: llm.complete(["one", "two"]), "complete_many"),
        (lambda: llm.chat(None), "messages"),
        (lambda: llm.chat_many(["a", "b"], [{}]), "2 dicts"),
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
    assert "context limit" in result.stderr and "interrupted" in result.stderr
    assert result.exit_code == 1 and "2 of the turns" in result.stderr


def test_keywords_are_engine_options(llm, talker):
    assert llm.status().max_seqs == 2
    with LLM(EngineOptions(max_seqs=5, seed=7), model_id=Path(talker), max_seqs=3, device="cpu") as other:
        assert (other.status().max_seqs, other.config.options.seed) == (3, 7)


def test_each_prompt_has_its_own_settings_and_counts(llm):
    prompts = [[5] * 150, [6, 7], [8]]
    answers = llm.complete_many(prompts, each=[{"max_tokens": 2.0}, {"n": 2}, {"max_tokens": 1}], **ENDLESS)
    counts = [(answer.prompt_tokens, answer.completion_tokens) for answer in answers]
    assert counts == [(150, 2), (2, 12), (2, 12), (1, 1)]
    assert (answers[0].cached_tokens, llm.complete(prompts[0]).cached_tokens) == (0, 128)


def test_a_failed_prompt_is_named_and_costs_no_other(llm):
    with pytest.raises(BatchError, match=r"prompt 1: .*token id.*2 of 4") as raised:
        llm.complete_many([[5], [10**6], [6], None], n=2, **ENDLESS)
    failure = pickle.loads(pickle.dumps(raised.value))  # as a process pool would
    assert list(failure.errors) == [1, 3]
    first, second = (llm.complete([token], **ENDLESS) for token in (5, 6))
    assert failure.answers == [first, first, None, None, second, second, None, None]


def test_a_dash_joins_stdin_to_the_prompt(run, monkeypatch):
    asked, chunks = [], LLM.chunks

    def noting(self, messages, **settings):
        asked.append(messages[-1]["content"])
        return chunks(self, messages, **settings)

    monkeypatch.setattr(LLM, "chunks", noting)
    result = run("--max-tokens", 1, "--quiet", "Sum this up", "-", input="one\r\ntwo\r\n")
    assert (result.exit_code, result.stderr, asked) == (0, "", ["Sum this up\n\none\ntwo"])
    for words, piped in (
        (["Sum", "-"], "\n"),
        (["Sum", "this"], "x"),
        (["-", "Sum"], "x"),
        (["-", "-"], "x"),
    ):
        assert run(*words, input=piped).exit_code == 2


def test_waiting_input_is_seen_but_not_read(monkeypatch, tmp_path):
    (notes := tmp_path / "notes").write_text("one\n")
    reading, writing = os.pipe()
    with (
        open(reading) as pipe,
        open(writing, "wb", 0) as feed,
        notes.open() as file,
        open(os.devnull) as null,
    ):
        for idle in (pipe, null):
            monkeypatch.setattr(sys, "stdin", idle)
            assert not input_is_waiting()
        feed.write(b"one\n")
        for stdin in (pipe, file):
            monkeypatch.setattr(sys, "stdin", stdin)
            assert input_is_waiting()
            assert stdin.readline() == "one\n"
            assert not input_is_waiting()
