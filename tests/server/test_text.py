"""What becomes of exact tokens: text, stops, reasoning, tool calls and logprobs."""

import json

import openai
import pytest

from tests.chat.tiny_tokenizer import EOS, TURN, ids, word

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in "fg"]
CALL = '<tool_call>\n{"name": "f", "arguments": {"n": 5}}\n</tool_call>'


def one_by_one(text):
    return [[token] for token in ids(text)]


def both_ways(server, script, **fields):
    whole = server.complete(extra=script, **fields)
    chunks = [chunk.choices[0] for chunk in server.complete(extra=script, stream=True, **fields)]
    assert "".join(chunk.text for chunk in chunks) == whole.choices[0].text
    assert [chunk.finish_reason for chunk in chunks if chunk.finish_reason] == [
        whole.choices[0].finish_reason
    ]
    return whole.choices[0].text, whole.choices[0].finish_reason, whole.usage.completion_tokens


def test_characters_spread_over_tokens_wait_for_their_last_byte(scripted):
    script = scripted.script(*one_by_one("🫠龜"), [EOS])
    assert both_ways(scripted, script) == ("🫠龜", "stop", 8)
    assert both_ways(scripted, script, max_tokens=6) == ("🫠\ufffd", "length", 6)
    assert scripted.chat_both_ways(extra=script, max_tokens=6) == ("", "🫠\ufffd", [], "length")


@pytest.mark.parametrize("at_once", [False, True])
def test_a_stop_string_across_tokens_ends_the_answer_and_the_engine_request(scripted, at_once):
    tokens = [word(piece) for piece in ("ok", " E", "ND", "!x", "ok")]
    script = scripted.script(*([tokens] if at_once else [[token] for token in tokens]))
    before = scripted.wait_idle()["counters"]["cancellations"]
    assert both_ways(scripted, script, stop=["END!"], max_tokens=30000) == ("ok ", "stop", 4)
    assert scripted.wait_idle()["counters"]["cancellations"] == before + 2


def test_text_held_for_a_stop_is_released_at_the_end(scripted):
    script = scripted.script([word("ok")], [word(" E")], [EOS])
    assert both_ways(scripted, script, stop="END!") == ("ok E", "stop", 3)
    assert both_ways(scripted, script, stop=[*"12345", "END!"], max_tokens=2) == ("ok E", "length", 2)


def test_min_tokens_holds_off_stop_strings(scripted):
    script = scripted.script(*one_by_one("a.b.c.d"))
    assert both_ways(scripted, script | {"min_tokens": 3}, stop=".") == ("a.b", "stop", 4)


def test_special_tokens_and_ids_that_the_tokenizer_lacks_have_no_text(scripted):
    script = scripted.script([word("ok"), 511, TURN], [EOS])
    assert both_ways(scripted, script) == ("ok", "stop", 4)
    assert both_ways(scripted, script | {"skip_special_tokens": False})[0] == "ok<|im_start|>"
    choice = scripted.complete(extra=script | {"return_token_ids": True}).choices[0]
    assert choice.token_ids == [word("ok"), 511, TURN, EOS]


def test_logprobs_are_finite_and_tell_partial_characters_apart(scripted):
    script = scripted.script(*one_by_one("é!"), [EOS])
    body = {"prompt": "x", "logprobs": 20, **script}
    logprobs = scripted.fetch("/v1/completions", body).json["choices"][0]["logprobs"]
    assert logprobs["tokens"] == ["bytes:\\xc3", "bytes:\\xa9", "!", "<|im_end|>"]
    assert logprobs["text_offset"] == [0, 0, 1, 2]
    assert sorted(logprobs["top_logprobs"][0].values()) == [-9999] * 19 + [-0.5]

    whole = scripted.chat(extra=script, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    chunks = scripted.chat(extra=script, logprobs=True, top_logprobs=2, stream=True)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == whole
    assert bytes(whole[0].bytes + whole[1].bytes).decode() == "é"
    assert [other.logprob for other in whole[0].top_logprobs] == [-0.5, -9999]


@pytest.mark.parametrize("last_step", [1, 4, 9, 1000])
def test_a_tool_call_is_the_same_however_its_steps_fall(scripted, last_step):
    tokens = [*ids(CALL), EOS]
    script = scripted.script(*([token] for token in tokens[:-last_step]), tokens[-last_step:])
    assert scripted.chat_both_ways(extra=script, tools=TOOLS) == ("", "", [["f", '{"n": 5}']], "tool_calls")
    assert scripted.chat(extra=script, tools=TOOLS).choices[0].message.content is None


def test_parallel_calls_after_reasoning_and_content(scripted):
    text = f"<think>\nhm\n</think>\n\nSure.\n{CALL}\n{CALL.replace('f', 'g')}"
    script = scripted.script(*one_by_one(text), [EOS])
    calls = [["f", '{"n": 5}'], ["g", '{"n": 5}']]
    assert scripted.chat_both_ways(extra=script, tools=TOOLS) == ("hm", "Sure.", calls, "tool_calls")
    assert scripted.chat_both_ways(extra=script, tools=TOOLS, parallel_tool_calls=False)[2:] == (
        calls[:1],
        "tool_calls",
    )
    assert (
        len({call.id for call in scripted.chat(extra=script, tools=TOOLS).choices[0].message.tool_calls}) == 2
    )


def test_the_sdk_assembles_a_streamed_call_and_can_send_it_back(scripted):
    script = scripted.script(*one_by_one(f"<think>hm</think>{CALL}"), [EOS])
    messages = [{"role": "user", "content": "x"}]
    with scripted.client.chat.completions.stream(
        model="default", messages=messages, tools=TOOLS, extra_body=script
    ) as stream:
        message = stream.get_final_completion().choices[0].message
    assert json.loads(message.tool_calls[0].function.arguments) == {"n": 5}
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "6"}
    assert (
        scripted.chat([*messages, message.model_dump(), result], max_tokens=1).choices[0].message.content
        == "a"
    )


def test_a_call_cut_short_ends_with_length_and_tool_choice_none_parses_nothing(scripted):
    script = scripted.script(*one_by_one(CALL), [EOS])
    assert scripted.chat_both_ways(extra=script, tools=TOOLS, max_tokens=32)[2:] == ([["f", '{"n']], "length")
    assert scripted.chat_both_ways(extra=script, tools=TOOLS, tool_choice="none") == ("", CALL, [], "stop")


def test_reasoning_follows_the_template(scripted):
    plain = scripted.script(*one_by_one("Paris"), [EOS])
    thinking = scripted.script(*one_by_one("<think>\nLet me see</think>Paris"), [EOS])
    off = plain | {"chat_template_kwargs": {"enable_thinking": False}}
    assert scripted.chat_both_ways(extra=off) == ("", "Paris", [], "stop")
    assert scripted.chat_both_ways(extra=thinking, max_tokens=5) == ("Let", "", [], "length")
    assert scripted.chat_both_ways(extra=thinking) == ("Let me see", "Paris", [], "stop")
    assert scripted.chat_both_ways(extra=thinking | {"reasoning": {"exclude": True}})[:2] == ("", "Paris")
    opened = plain | {"chat_template_kwargs": {"opened": True}}
    assert scripted.chat_both_ways(extra=opened) == ("Paris", "", [], "stop")


def test_the_event_stream_is_framed_as_clients_expect(scripted):
    script = scripted.script(*["wait"] * 400, *one_by_one("hi"), [EOS])
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"messages": [{"role": "user", "content": "x"}], "stream": True, "stream_options": options}
    answer = scripted.fetch("/v1/chat/completions", body | script)
    *events, done, end = answer.body.decode().split("\n\n")
    assert (done, end, answer.headers["Content-Type"]) == ("data: [DONE]", "", "text/event-stream")
    # Until the first token there are only comments, so that nothing stops a client's clock early.
    assert events[0] == ": keep-alive"
    chunks = [json.loads(event.removeprefix("data: ")) for event in events if event != ": keep-alive"]
    first = chunks[0]["choices"][0]["delta"]
    assert first["role"] == "assistant" and first["content"].startswith("h")
    assert all(chunk["usage"]["completion_tokens"] for chunk in chunks)
    assert chunks[-1]["choices"] == [] and chunks[-1]["usage"]["completion_tokens"] == 3


def test_a_request_that_the_engine_refuses_fails_alone(scripted):
    script = scripted.script(ids("a"), "refuse")
    with pytest.raises(openai.BadRequestError, match="scripted refusal"):
        scripted.complete(extra=script)
    with pytest.raises(openai.APIError, match="scripted refusal"):
        list(scripted.complete(extra=script, stream=True))
    assert scripted.complete(max_tokens=2).choices[0].text == "aa"
