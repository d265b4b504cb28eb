import json
import random

import pytest

from arc.chat.format import ToolUse
from arc.chat.generic import TAGGED_CALLS
from arc.chat.json_calls import JsonCalls
from arc.chat.parser import ReplyParser, pending_reasoning
from arc.frontend.events import Call, fold

THINK = ("<think>", "</think>")
USE = ToolUse(schemas={"f": {}, "g": {}})
TAGGED, BARE = (TAGGED_CALLS, USE), (JsonCalls(), USE)


def parse(pieces, tags, tools):
    parser = ReplyParser(tags, tools)
    deltas = []
    for piece, last in [*((piece, False) for piece in pieces), ("", True)]:
        parser.feed(piece, last)
        deltas += parser.reply.take()
    whole = fold(deltas)
    assert [call.index for call in whole.calls] == list(range(len(whole.calls)))
    return whole.reasoning, whole.text, [(call.name, call.arguments) for call in whole.calls]


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


TRICKY = json.dumps({"s": '}</tool_call> \\" {', "t": [{"u": "é\\"}]}, ensure_ascii=False)
CASES = [
    (" plain <b> \n", THINK, TAGGED, ("", " plain <b> \n", [])),
    ("<think>\na < b\n</think>\n\nyes", THINK, None, ("a < b", "yes", [])),
    ("<think>\nunfinished </thi", THINK, None, ("unfinished </thi", "", [])),
    ("begun</think>done", ("", "</think>"), None, ("begun", "done", [])),
    ("say <think> twice", THINK, None, ("", "say <think> twice", [])),
    ("<thin", THINK, None, ("", "<thin", [])),
    (call("f", "{}"), None, None, ("", call("f", "{}"), [])),
    (f"<think>{call('f', '{}')}</think>no", THINK, TAGGED, (call("f", "{}"), "no", [])),
    ("Well.\n" + call("f", '{"n": 5}'), THINK, TAGGED, ("", "Well.", [("f", '{"n": 5}')])),
    (
        call("f", TRICKY) + "\n" + call("g", "{}") + "\nok",
        None,
        TAGGED,
        ("", "ok", [("f", TRICKY), ("g", "{}")]),
    ),
    ('<tool_call>{"arguments":{"a":1},"name":"f"}</tool_call>', None, TAGGED, ("", "", [("f", '{"a": 1}')])),
    ('<tool_call>{"name":"f"}</tool_call>', None, TAGGED, ("", "", [("f", "{}")])),
    (call("f", '"{\\"a\\":1}"'), None, TAGGED, ("", "", [("f", '{"a":1}')])),
    ('<tool_call>{"name":"f","arguments":{"a":1}</tool_call>', None, TAGGED, ("", "", [("f", '{"a":1}')])),
    ('<tool_call>{"name":"f","arguments":{"a":', None, TAGGED, ("", "", [("f", '{"a":')])),
    ("<tool_call> oops</tool_call>", None, TAGGED, ("", "<tool_call> oops</tool_call>", [])),
    ('<tool_call>{"nam', None, TAGGED, ("", '<tool_call>{"nam', [])),
    (
        ' {"name": "f", "parameters": {"a": 1}}; {"name": "g"}',
        None,
        BARE,
        ("", "", [("f", '{"a": 1}'), ("g", "{}")]),
    ),
    ('{"name": "Ada", "parameters": {}} !', None, BARE, ("", '{"name": "Ada", "parameters": {}} !', [])),
    (" hello {", None, BARE, ("", " hello {", [])),
]


@pytest.mark.parametrize("text, tags, tools, expected", CASES)
def test_every_cut_gives_the_same_reply(text, tags, tools, expected):
    assert parse(list(text), tags, tools) == expected
    for cut in range(len(text) + 1):
        assert parse([text[:cut], text[cut:]], tags, tools) == expected


@pytest.mark.parametrize("tools", [TAGGED, BARE])
def test_garbled_replies_parse_the_same_however_they_are_cut(tools):
    fragments = [
        *THINK,
        "<tool_call>",
        "</tool_call>",
        '{"name": "f", "arguments": {',
        *'{}[]"\\ \n<x;',
        "}}",
    ]
    rng, with_calls = random.Random(0), 0
    for _ in range(1500):
        text = "".join(rng.choices(fragments, [2, 2, 4, 2, 6] + [1] * 12, k=rng.randrange(12)))
        whole = parse([text], THINK, tools)
        assert parse(list(text), THINK, tools) == whole, text
        with_calls += bool(whole[2])
    assert with_calls > 50


def test_arguments_are_passed_on_before_the_call_ends():
    parser = ReplyParser(None, TAGGED)
    parser.feed('<tool_call>{"name": "f", "arguments": {"a": "lo')
    assert fold(parser.reply.take()).calls == [Call(0, "f", '{"a": "lo')]


def test_the_prompt_decides_where_reasoning_stands():
    prompts = ["assistant\n", "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"]
    assert [pending_reasoning(prompt, THINK) for prompt in prompts] == [THINK, ("", "</think>"), None]
