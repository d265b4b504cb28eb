"""A seeded fuzz of the request parsers: whatever is sent is either served or refused, and never a crash."""

import json
import os
import random
import socket
from collections import Counter
from contextlib import suppress

import msgspec
import pytest

from arc.engine.process import Submit
from arc.server.registry import PROTOCOLS
from arc.system.messages import decode, encode
from arc.types.errors import RequestError
from tests.server.harness import PATIENCE, local_service, model_folder, user

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1500))
SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "format": "date"}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "f", "strict": True, "parameters": SCHEMA}}]
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
HISTORY = [*user([{"type": "text", "text": "x"}]), {"role": "assistant", "content": "", "tool_calls": [CALL]}]
HISTORY += [{"role": "tool", "tool_call_id": "c", "content": "y"}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
SAMPLING = {"max_tokens": 2, "n": 2, "seed": 1, "temperature": 1, "top_k": 3, "top_p": 0.5, "stop": ["e"]}
SAMPLING |= {"logit_bias": {"5": 1}, "stop_token_ids": [7], "stream_options": {"include_usage": True}}
CHAT = {"messages": HISTORY, "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
ITEMS = [*user([{"type": "input_text", "text": "x"}]), {"type": "reasoning", "summary": []}]
ITEMS += [{"type": "custom_tool_call", "call_id": "c", "name": "g", "input": "i"}]
ITEMS += [{"type": "function_call_output", "call_id": "c", "output": "y"}]
CUSTOM = {"type": "custom", "name": "g", "format": {"type": "grammar", "definition": 'start: "a"+'}}
RESPONSES_TOOLS = [CUSTOM, {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]}]
BLOCKS = [{"type": "thinking", "thinking": "t"}, {"type": "tool_use", "id": "c", "name": "f", "input": {}}]
RESULT = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "y"}]}
MESSAGES = {"messages": [*user("x"), {"role": "assistant", "content": BLOCKS}, *user([RESULT])]}
MESSAGES |= {"tools": [{"name": "f", "input_schema": {}}], "tool_choice": {"type": "any"}, "system": "s"}
MESSAGES |= {"thinking": {"type": "enabled", "budget_tokens": 2}, "max_tokens": 4, "stop_sequences": ["e"]}
SEEDS = {
    "/v1/completions": [
        SAMPLING | {"prompt": ["x", [5, 6]], "logprobs": 1, "min_tokens": 1, "model": "default"},
        {"prompt": "x", "echo": True, "response_format": FORMAT},
        {"prompt": "x", "structured_outputs": {"grammar": 'root ::= "a"'}, "prompt_logprobs": 1},
        {"prompt": "x", "guided_choice": ["a", "b"]},
    ],
    "/v1/chat/completions": [
        SAMPLING
        | {"messages": user("x"), "logprobs": True, "top_logprobs": 1, "reasoning": {"effort": "low"}},
        CHAT | {"tool_choice": {"type": "function", "function": {"name": "f"}}},
    ],
    "/v1/responses": [
        {"input": "x", "instructions": "s", "text": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        {"input": ITEMS, "tools": RESPONSES_TOOLS, "reasoning": {"effort": "low", "max_tokens": 3}}
        | {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": RESPONSES_TOOLS[:1]}},
    ],
    "/v1/messages": [MESSAGES, {"messages": [*user("x"), {"role": "assistant", "content": "<think>a"}]}],
    "/v1/messages/count_tokens": [MESSAGES, {"messages": user("x"), "model": "default"}],
    "/tokenize": [{"prompt": "x", "add_special_tokens": False}, CHAT],
    "/detokenize": [{"tokens": [5, 300], "model": "default"}],
}
ODD = [
    None,
    True,
    False,
    0,
    -1,
    2.0,
    0.5,
    1e308,
    1e-320,
    2**31,
    2**63,
    -(2**64),
    10**400,
    "",
    " ",
    "\0",
    "雪",
]
ODD += [
    "<|im_end|>",
    "{",
    "%s{{",
    "x" * 2000,
    "none",
    "auto",
    [],
    [[]],
    [None],
    [1.5],
    {},
    {"": {}},
    {"$ref": "#"},
]


def places(value):
    """Each container and key inside a JSON value."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def mutated(body, rng):
    body = json.loads(json.dumps(body))
    for _ in range(rng.randint(1, 2)):
        everywhere = list(places(body)) or [(body, "prompt")]
        (parent, key), (other, name) = rng.choices(everywhere, k=2)
        with suppress(KeyError):
            value = rng.choice([rng.choice(ODD), rng.choice(ODD), other[name], [parent[key]]])
            if rng.random() < 0.15:
                del parent[key]
            else:
                moved = isinstance(parent, dict) and rng.random() < 0.15
                parent[str(name) if moved else key] = json.loads(json.dumps(value))
    return damaged(json.dumps(body).encode(), rng) if rng.random() < 0.15 else json.dumps(body).encode()


def damaged(data, rng):
    at = rng.randrange(len(data))
    insert = rng.choice([b"", rng.randbytes(1), b"\\ud800", b"\r\n", b"9" * 30, b"-", data[:at]])
    return data[:at] + insert + data[at + rng.choice([0, 1, 5]) :]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    return local_service(model_folder(tmp_path_factory.mktemp("fuzz")))


def serve(protocol, path, service, data):
    if path in protocol.queries:
        return protocol.queries[path](service, data)
    responder = protocol.responders[path](service, data)
    generation = responder.prepare()
    requests = [choice.request for choice in generation.choices]
    assert decode(encode(Submit.pack(requests)), Submit).unpack() == requests
    for request in requests:
        service.frontend.limits.check(request)


@pytest.mark.parametrize(
    "protocol, path", [(each, path) for each in PROTOCOLS for path in (*each.responders, *each.queries)]
)
def test_a_body_is_served_or_refused(service, protocol, path):
    rng, outcomes = random.Random(path), Counter()
    for _ in range(ROUNDS):
        data = mutated(rng.choice(SEEDS[path]), rng)
        try:
            msgspec.json.encode(serve(protocol, path, service, data))
            outcomes["served"] += 1
        except RequestError as error:
            msgspec.json.encode([str(error), error.param])
            outcomes["refused"] += 1
        except Exception as error:
            raise AssertionError(data) from error
    assert min(outcomes["served"], outcomes["refused"]) > ROUNDS / 20


def test_damaged_http_gets_no_5xx_and_leaves_nothing_held(scripted):
    rng, body = random.Random(0), b'{"prompt": "x", "max_tokens": 1}'
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nX-Request-Id: r\r\nContent-Encoding: identity\r\n"
    whole = head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
    chunked = head + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    statuses = Counter()
    for _ in range(ROUNDS // 10):
        with socket.create_connection(("127.0.0.1", scripted.port), PATIENCE) as client:
            client.sendall(damaged(rng.choice([whole, chunked]), rng))
            client.settimeout(0.1)  # some are still unfinished
            with suppress(TimeoutError, ConnectionError):
                statuses[client.recv(10)[9:]] += 1
    assert b"4" in statuses and b"5" not in statuses
    scripted.wait_idle()
    assert scripted.fetch("/v1/completions", body).status == 200
