"""Anthropic's Messages protocol, through its own package."""

import anthropic
import pytest
from anthropic.types import Message

from tests.chat.tiny_tokenizer import EOS, ids, text_of
from tests.server.harness import eventually, user
from tests.server.scripted import CACHED_TOKENS
from tests.server.test_responses import SCHEMA, call, says

TOOL = {"name": "f", "input_schema": SCHEMA}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def create(server, script, messages="x", **fields):
    messages = user(messages) if isinstance(messages, str) else messages
    fields = {"model": "default", "max_tokens": 500, "messages": messages, "extra_body": script} | fields
    return server.claude.messages.create(**fields)


def both_ways(server, text, messages="x", **fields):
    """The whole message, which must equal what the package assembles from its stream."""
    whole = create(server, says(server, text), messages, **fields)
    Message.model_validate(whole.to_dict())
    fields = {
        "messages": user(messages) if isinstance(messages, str) else messages,
        "max_tokens": 500,
    } | fields
    with server.claude.messages.stream(model="default", extra_body=says(server, text), **fields) as stream:
        streamed = stream.get_final_message()
    ids_apart = {
        "exclude": {"id": True, "content": {"__all__": {"id"}}},
        "exclude_none": True,
        "warnings": False,
    }
    assert streamed.model_dump(**ids_apart) == whole.model_dump(**ids_apart)
    return whole


def sent(server, messages="x", **fields):
    create(server, script := server.script([EOS]), messages, **fields)
    return server.received(script)[0]


def test_thinking_text_and_calls_come_as_blocks(scripted):
    text = f"<think>hm</think>ok{call('f', n=1)}{call('f')}"
    message = both_ways(scripted, text, tools=[TOOL])
    thought, words, first, second = message.content
    assert (thought.thinking, words.text, first.input, second.input) == ("hm", "ok", {"n": 1}, {})
    assert thought.signature and first.id != second.id and message.stop_reason == "tool_use"
    usage = message.usage
    counted = scripted.claude.messages.count_tokens(model="default", messages=user("x"), tools=[TOOL])
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (
        counted.input_tokens - CACHED_TOKENS,
        CACHED_TOKENS,
    )
    assert (usage.output_tokens, usage.output_tokens_details.thinking_tokens) == (len(ids(text)) + 1, 2)


@pytest.mark.parametrize(
    "fields, text, reason, stop",
    [
        ({}, "abc<|", "end_turn", None),
        ({"max_tokens": 2}, "ab", "max_tokens", None),
        ({"stop_sequences": ["z", "bc"]}, "a", "stop_sequence", "bc"),
        ({"stop_sequences": ["<|im_start|>"]}, "abc", "stop_sequence", "<|im_start|>"),
    ],
)
def test_each_way_to_end_has_its_stop_reason(scripted, fields, text, reason, stop):
    message = both_ways(scripted, "abc<|im_start|><|", **fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (text, reason, stop)


def test_the_end_of_the_context_has_a_stop_reason_of_its_own(tiny):
    message = create(tiny, {"logit_bias": {EOS: -100}}, "x" * 295)
    assert message.stop_reason == "model_context_window_exceeded"


def test_a_call_that_is_cut_off_keeps_its_text(scripted):
    message = create(scripted, says(scripted, call("f", n=12)), tools=[TOOL], max_tokens=35)
    assert message.stop_reason == "max_tokens" and message.content[0].input == {"arguments": '{"n": 1'}


def test_a_quiet_stream_has_pings_and_each_event_has_its_name(scripted):
    script = scripted.script(ids("a"), *["wait"] * 300, [EOS])
    body = scripted.fetch("/v1/messages", {"messages": user("x"), "stream": True, **script}).body.decode()
    events = [event.split("\n") for event in body.strip().split("\n\n")]
    assert all(f'"type":"{name.removeprefix("event: ")}"' in data for name, data in events)
    names = [name.removeprefix("event: ") for name, _ in events]
    assert "ping" in names and [name for name in names if name != "ping"] == [
        *("message_start", "content_block_start", "content_block_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]


def test_a_last_assistant_turn_is_continued(scripted):
    history = [*user("x"), {"role": "assistant", "content": "It is"}]
    assert text_of(sent(scripted, history)["prompt"]).endswith("<|im_start|>assistant\nIt is")
    assert both_ways(scripted, " so", history).content[0].text == " so"


def test_choices_and_thinking_reach_the_engine(scripted):
    assert sent(scripted, tools=[TOOL])["grammar"] is None
    several, one = (
        sent(scripted, tools=[TOOL], tool_choice=choice)["grammar"]
        for choice in ({"type": "any"}, {"type": "tool", "name": "f"})
    )
    serial = {"type": "any", "disable_parallel_tool_use": True}
    assert several != one == sent(scripted, tools=[TOOL], tool_choice=serial)["grammar"]
    assert sent(scripted, tools=[TOOL], tool_choice={"type": "none"})["prompt"] == sent(scripted)["prompt"]
    assert sent(scripted, thinking={"type": "enabled", "budget_tokens": 7})["thinking"][0] == 8
    assert text_of(sent(scripted, thinking={"type": "disabled"})["prompt"]).endswith("</think>")
    assert (
        "integer"
        in sent(scripted, output_config={"format": {"type": "json_schema", "schema": SCHEMA}})["grammar"]
    )


def test_hints_and_a_vendors_tool_leave_the_prompt_alone(scripted):
    hint = {"cache_control": {"type": "ephemeral"}}
    system = [{"type": "text", "text": text, **hint} for text in ("x-anthropic-billing-header: n=1;", "s")]
    hinted = sent(
        scripted,
        user([{"type": "text", "text": "x", **hint}]),
        system=system,
        tools=[TOOL | hint, SEARCH],
        **hint,
    )
    assert hinted["prompt"] == sent(scripted, system="s", tools=[TOOL])["prompt"]
    eventually(lambda: "'web_search_20250305' are left out" in scripted.log)


def test_a_text_document_and_a_failed_call_reach_the_prompt(scripted):
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": "gone", "is_error": True}
    prompt = text_of(sent(scripted, user([result, document]))["prompt"])
    assert "<tool_response>Error: gone" in prompt and "user\nT\nD" in prompt


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    "fields, status, kind, words",
    [
        ({"messages": user([IMAGE])}, 400, "invalid_request_error", "only text"),
        (
            {"messages": user([{"type": "tool_result", "tool_use_id": "c", "content": [IMAGE]}])},
            400,
            None,
            "only text",
        ),
        ({"messages": "x" * 40000}, 400, None, r"prompt is too long: \d+ tokens > 32767 maximum"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, 400, None, "client"),
        ({"tools": [{"name": "f"}]}, 400, None, "input_schema"),
        ({"model": "another"}, 404, "not_found_error", "not served here"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_have_anthropics_shape(scripted, fields, status, kind, words):
    with pytest.raises(anthropic.APIStatusError, match=words) as caught:
        create(scripted, None, **fields)
    error = caught.value
    assert (error.status_code, error.body["type"]) == (status, "error") and error.request_id
    assert error.body["error"]["type"] == (kind or "invalid_request_error")


def test_a_failure_in_a_stream_is_raised(scripted):
    with pytest.raises(anthropic.APIStatusError, match="scripted refusal"):
        list(create(scripted, scripted.script(ids("a"), "refuse"), stream=True))
