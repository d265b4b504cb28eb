"""A schema that compiles slowly harms no other request."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from llguidance import LLMatcher

import arc
from arc.chat.grammar import reply_grammar
from arc.chat.tokenizer import Tokenizer
from arc.engine import grammar
from arc.frontend import grammar_check
from arc.types.errors import RequestError
from arc.types.request import Limits
from tests.chat.tiny_tokenizer import EOS, TOKENIZER, ids
from tests.server.harness import PATIENCE, eventually, model_folder

TEXT = "/v1/completions"
ENDLESS = {"type": "object", "patternProperties": {f"^k{at}_.*$": {"type": "integer"} for at in range(1000)}}


def constrained(schema):
    return {"max_tokens": 8, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def test_slow_schemas_keep_out_no_other_and_end_with_their_clients(launch):
    server = launch().ready()
    slow = [
        server.send(TEXT, {"prompt": "x", **constrained(ENDLESS)}) for _ in range(grammar_check.MAX_SLOW + 1)
    ]
    eventually(lambda: "status=429" in server.log)
    assert server.fetch(TEXT, {"prompt": "x", **constrained({"const": 1})}).status == 200
    for connection in slow:
        connection.close()
    eventually(lambda: len(server.children) <= 2)  # the engine, and perhaps a checker that is idle
    assert server.log.count("status=499") == grammar_check.MAX_SLOW

    children = server.children
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(PATIENCE) == 0
    assert not any(Path(f"/proc/{pid}").exists() for pid in children)


def test_the_python_api_refuses_a_schema_at_the_deadline_and_never_reads_the_tokenizer_again(tmp_path):
    options = arc.EngineOptions(model_id=str(model_folder(tmp_path)), dummy_weights=True, max_seq_len=64)
    with arc.LLM(options) as llm:
        (tmp_path / "tokenizer.json").write_text("{}")
        with pytest.raises(RequestError, match=r"response_format.*more than 5 s to compile"):
            llm.complete("x", **constrained(ENDLESS))
        assert llm.complete("x", **constrained({"const": True})).text == "true"
        checker_pid = llm.service.frontend._checker._idle[0].child.pid
    assert not Path(f"/proc/{checker_pid}").exists()


def test_the_engines_process_never_reads_the_tokenizer(tiny):
    path = tiny.model / "tokenizer.json"
    hidden = path.rename(path.with_suffix(".hidden"))
    try:
        assert (
            tiny.fetch(TEXT, {"prompt": "x", **constrained({"const": False})}).json["choices"][0]["text"]
            == "false"
        )
    finally:
        hidden.rename(path)


def test_a_grammar_is_tried_once_and_a_lost_process_is_replaced():
    checker, text = grammar_check.GrammarChecker(512), reply_grammar(str, {"type": "null"})
    assert checker.fault(text) is None
    (process,) = checker._idle
    process.kill()
    assert checker.fault(text) is None and checker._idle == [process]
    assert "nonsense" in checker.fault(reply_grammar(str, {"type": "nonsense"}))


def test_a_grammar_that_crashes_its_process_is_refused():
    checker = grammar_check.GrammarChecker(512)
    checker.fault(reply_grammar(str, {}))
    (process,) = checker._idle
    with ThreadPoolExecutor() as pool:
        fault = pool.submit(checker.fault, reply_grammar(str, ENDLESS))
        eventually(lambda: not checker._idle)
        time.sleep(0.05)
        os.kill(process.child.pid, signal.SIGABRT)  # as Rust does when it is refused memory
    assert "MiB to compile" in fault.result()


@pytest.fixture
def grammars():
    limits = Limits(vocab_size=512, max_seq_len=64, eos_token_ids=(EOS,))
    grammars = grammar.Grammars(SimpleNamespace(model_id="tiny"), limits)
    grammars.tokenizer = Tokenizer(TOKENIZER.to_str(), 512, [EOS]).guidance
    yield grammars
    grammars.close()


def collect(grammars, count):
    results = {}
    eventually(lambda: results.update(grammars.finished()) or len(results) == count)
    return results


def test_choices_share_one_compilation_and_then_go_their_own_ways(grammars, monkeypatch):
    compiled = []
    monkeypatch.setattr(
        grammar, "LLMatcher", lambda *args, **how: compiled.append(1) or LLMatcher(*args, **how)
    )
    for name in ("left", "a", "c"):
        grammars.start(name, 'start: "ab" | "cd"')
    grammars.forget("left")
    assert collect(grammars, 2).keys() == {"a", "c"} and len(compiled) == 1
    for name in "ac":
        grammars.advance(name, ids(name))
        grammars.ask(name, (), grammar.MAX_FORCED)
    grammars.await_masks("ac")
    guidance = collect(grammars, 2)
    for name, following in (("a", "b"), ("c", "d")):
        allowed = [token for token in range(512) if guidance[name].masks[0, token // 32] >> token % 32 & 1]
        assert allowed == ids(following)


def test_a_mask_that_never_comes_ends_its_request(grammars, monkeypatch):
    monkeypatch.setattr(grammar, "DEADLINE_SECONDS", 0)
    errors = {}
    with ThreadPoolExecutor(1) as grammars._compilers:
        grammars._compilers.submit(eventually, lambda: errors)
        grammars.start("a", 'start: "a"')
        errors = collect(grammars, 1)
    assert "no mask within" in errors["a"]
