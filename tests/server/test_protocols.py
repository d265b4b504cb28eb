"""What the three protocols have in common."""

import json

import anthropic
import pytest

from arc.server.anthropic.responder import MessagesResponder
from arc.server.openai.responders import ChatResponder
from arc.server.responses.responder import ResponsesResponder
from tests.chat.tiny_tokenizer import ids
from tests.config.support import arc
from tests.server.harness import eventually, local_service, model_folder, user

SCHEMA = {"type": "object", "properties": {"n": {"type": "number", "default": 1.0}}}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA}
ARGUMENTS = '{"n": 2.0, "m": null}'
CHAT = {
    "tools": [{"type": "function", "function": FUNCTION}],
    "messages": [
        {"role": "system", "content": "s"},
        *user("x"),
        {"role": "assistant", "reasoning": "hm", "content": "ok"}
        | {
            "tool_calls": [{"id": "c", "type": "function", "function": {"name": "f", "arguments": ARGUMENTS}}]
        },
        {"role": "tool", "tool_call_id": "c", "content": "r"},
        *user("y"),
    ],
}
RESPONSES = {
    "tools": [{"type": "function", **FUNCTION}],
    "instructions": "s",
    "input": [
        *user("x"),
        {
            "type": "reasoning",
            "id": "rs",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "hm"}],
        },
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "ok"}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": ARGUMENTS},
        {"type": "function_call_output", "call_id": "c", "output": "r"},
        *user([{"type": "input_text", "text": "y"}]),
    ],
}
BLOCKS = [{"type": "thinking", "thinking": "hm", "signature": "any"}, {"type": "text", "text": "ok"}]
BLOCKS += [{"type": "tool_use", "id": "c", "name": "f", "input": json.loads(ARGUMENTS)}]
MESSAGES = {
    "tools": [{"name": "f", "description": "d", "input_schema": SCHEMA}],
    "system": "s",
    "messages": [
        *user("x"),
        {"role": "assistant", "content": BLOCKS},
        *user([{"type": "tool_result", "tool_use_id": "c", "content": "r"}, {"type": "text", "text": "y"}]),
    ],
}
NEW = {"/v1/responses": {"input": "x"}, "/v1/messages": {"messages": user("x")}}


def test_one_conversation_is_the_same_to_a_template_that_shows_everything(tmp_path):
    template = "{{ tools | tojson }}{{ messages | tojson(sort_keys=True) }}{# <tool_call> tool_calls #}"
    (model_folder(tmp_path) / "chat_template.jinja").write_text(template)
    service = local_service(tmp_path)
    kinds = [(ChatResponder, CHAT), (ResponsesResponder, RESPONSES), (MessagesResponder, MESSAGES)]
    prompts = [kind(service, body).prepare().choices[0].request.prompt for kind, body in kinds]
    chat, *others = map(service.frontend.detokenize, prompts)
    assert others == [chat, chat] and '"reasoning_content": "hm"' in chat and "2.0" in chat


def test_one_conversation_gives_the_same_tokens_through_all_three(tiny):
    def answers(seed):
        extra = {"seed": seed, "logit_bias": dict.fromkeys(ids("abcdefghijklmnop"), 30)}
        fields = {"model": "default", "extra_body": extra}
        chat = tiny.client.chat.completions.create(**CHAT, max_tokens=12, **fields)
        response = tiny.client.responses.create(**RESPONSES, max_output_tokens=12, **fields)
        message = tiny.claude.messages.create(**MESSAGES, max_tokens=12, **fields)
        return {chat.choices[0].message.content, response.output_text, message.content[0].text}

    (first,), (second,) = answers(1), answers(2)
    assert first != second and len(first) == 12  # a letter for each token


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", NEW)
def test_hanging_up_cancels_and_is_logged(scripted, path, stream):
    scripted.wait_idle()
    name = f"left-{path}-{stream}"
    connection = scripted.send(path, NEW[path] | {"stream": stream}, {"X-Request-Id": name})
    scripted.wait_for(running=1)
    connection.close()
    scripted.wait_idle()
    eventually(lambda: f"{name} path={path} status=499" in scripted.log)


def test_the_key_the_queue_and_the_metrics_are_those_of_chat(launch):
    server = launch("--api-key", "k", "--max-seqs", 1, "--max-queue", 0, key="k").ready()
    short = {"model": "default", "messages": user("x"), "max_tokens": 2}
    server.claude.messages.create(**short)
    assert server.fetch("/v1/messages", short).status == 200  # as a bearer token
    server.client.responses.create(model="default", input="x", max_output_tokens=2)
    assert server.metric("vllm:request_generation_tokens_sum{.*}") == 6
    with pytest.raises(anthropic.AuthenticationError, match="x-api-key: KEY"):
        server.claude.with_options(api_key="wrong").messages.count_tokens(model="default", messages=user("x"))
    assert server.fetch("/v1/responses", {"input": "x"}, {}).status == 401
    with server.client.responses.create(model="default", input="x", stream=True):
        server.wait_for(running=1)
        with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
            server.claude.messages.create(**short)
        assert server.fetch("/v1/responses", {"input": "x"}).status == 429


@pytest.mark.parametrize("remote", [False, True])
def test_a_batch_file_takes_both(tiny, tmp_path, remote):
    limits = {"/v1/responses": {"max_output_tokens": 3}, "/v1/messages": {"max_tokens": 3}}
    letter = {"logit_bias": {ids("q")[0]: 100}}
    lines = [{"custom_id": url, "url": url, "body": body | limits[url] | letter} for url, body in NEW.items()]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    engine = ["--url", tiny.url] if remote else ["-m", tiny.model, "--dummy-weights", "--pa-context-len", 256]
    result = arc("run", *engine, "--requests", tmp_path / "in")
    bodies = {
        each["custom_id"]: each["response"]["body"] for each in map(json.loads, result.stdout.splitlines())
    }
    assert bodies["/v1/responses"]["output"][0]["content"][0]["text"] == "qqq"
    assert bodies["/v1/messages"]["content"] == [{"type": "text", "text": "qqq"}]
    assert "cut_short=2" in result.stderr and "completion_tokens=6" in result.stderr
