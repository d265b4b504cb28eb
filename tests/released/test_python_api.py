"""`import arc`, as the released quick start describes it."""

import pytest

import arc
from tests.released.support import DATA, stored

MODEL = str(DATA / "experts-3")
GREEDY = {"max_tokens": 6, "temperature": 0, "logit_bias": {"70": 100, "71": 100}}


@pytest.fixture(scope="module")
def llm():
    options = arc.EngineOptions(model_id=MODEL, device="cpu", max_seqs=4, pa_context_len=2048, draft="ngram")
    with arc.LLM(options, flags={"ARC_OVERLAP": False}) as llm:
        yield llm


def test_chat_and_stream(llm):
    answer = llm.chat("Hi", logprobs=True, **GREEDY)
    assert isinstance(answer, arc.Answer)
    assert (answer.reasoning, answer.tool_calls, answer.finish_reason) == ("", [], "length")
    assert len(answer.text) == len(answer.token_ids) == len(answer.logprobs["content"]) == 6
    assert llm.chat([{"role": "user", "content": "Hi"}], **GREEDY).text == answer.text
    assert "".join(llm.stream("Hi", **GREEDY)) == answer.text


def test_tool_calls(llm):
    body = next(case["body"] for case in stored("http.json").values() if "tools" in (case["body"] or ()))
    answer = llm.chat(**body)
    assert answer.finish_reason == "tool_calls"
    assert [(call["type"], call["function"]["name"]) for call in answer.tool_calls] == [("function", "f")]


def test_complete(llm):
    assert len(llm.complete("Hi", ignore_eos=True).token_ids) == 16
    assert llm.complete([39, 72], temperature=0).token_ids == llm.complete("Hi", temperature=0).token_ids


def test_many_answers_come_in_order(llm):
    echoed = llm.complete_many(["one", "two"], n=2, echo=True, **GREEDY)
    assert [answer.text[:3] for answer in echoed] == ["one", "one", "two", "two"]
    assert len(llm.chat_many(["one", [{"role": "user", "content": "two"}]], n=2, **GREEDY)) == 4


def test_status(llm):
    before = llm.status().counters.generated_tokens
    llm.complete("Hi", **GREEDY)
    status = llm.status()
    assert status.counters.generated_tokens == before + 6
    assert status.cache.pages_used == 0
    assert {flag.name: flag.effective for flag in status.flags}["ARC_OVERLAP"] is False
    (reply,) = (case for case in stored("http.json").values() if case["route"] == "/v1/arc/status")
    for _, part, *names in (path.split(".") for path in reply["names"]):
        if part in ("counters", "cache") and names:
            assert hasattr(getattr(status, part), names[0].removesuffix("[]"))


def test_mistakes_raise_arc_error(llm):
    with pytest.raises(arc.ArcError):
        llm.chat("Hi", no_such_field=1)
    with pytest.raises(arc.ArcError):
        arc.LLM(MODEL, flags={"ARC_NO_SUCH_FLAG": True})


def test_a_model_by_name_and_closing():
    llm = arc.LLM(str(DATA / "experts-2"))
    assert len(llm.complete([5], max_tokens=2, ignore_eos=True).token_ids) == 2
    llm.close()
    with pytest.raises(arc.ArcError):
        llm.complete([5])
