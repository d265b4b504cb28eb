import json

import pytest

from arc.chat.calls.json_calls import JsonCalls
from arc.chat.format import ToolUse
from arc.chat.generic import TAGGED_CALLS
from arc.chat.parser import ReplyParser, pending_reasoning
from arc.chat.reader import Reader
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
F = call("f", "{}")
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
    ('<tool_call>{"arguments":{"a":1},"name":"f"}</tool_call>', None, TAGGED, ("", "", [("f", '{"a":1}')])),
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
    ('{"a": "b" , "c": \'d\' e', None, BARE, ("", '{"a": "b" , "c": \'d\' e', [])),
    # A thought that never closes, and ends on calls.
    (f"<think>So:\n{F}\n{F}\n", THINK, TAGGED, ("So:", "", [("f", "{}")] * 2)),
    (
        f"<think>Use <tool_call> tags, {F} or\n{F}",
        THINK,
        TAGGED,
        (f"Use <tool_call> tags, {F} or", "", [("f", "{}")]),
    ),
    (f"<think>Not {F} though ", THINK, TAGGED, (f"Not {F} though ", "", [])),
    ("<think>" + F[:-15] + '"a": "b', THINK, TAGGED, (F[:-15] + '"a": "b', "", [])),
]


@pytest.mark.parametrize("text, tags, tools, expected", CASES)
def test_every_cut_gives_the_same_reply(text, tags, tools, expected):
    assert parse(list(text), tags, tools) == expected
    for cut in range(len(text) + 1):
        assert parse([text[:cut], text[cut:]], tags, tools) == expected


@pytest.mark.parametrize(
    "written, meant",
    [
        ('{"a": "x\ny\t\x01"}', {"a": "x\ny\t\x01"}),
        (r'{"a": "\d+ C:\users it\'s \u00e9"}', {"a": r"\d+ C:\users it's é"}),
        ('{"a": "say "hi" twice", "b": "x = "y""}', {"a": 'say "hi" twice', "b": 'x = "y"'}),
        ("{'a': 'it's \"so\"', b: [True, None,],}", {"a": 'it\'s "so"', "b": [True, None]}),
        ('{"a": "x"\n"b": [1 2}', {"a": "x", "b": [1, 2]}),
        ('{"a": 1}}', {"a": 1}),
        (json.dumps('{"a": "x\ny"}'), {"a": "x\ny"}),
        ("null", {}),
    ],
)
def test_nearly_right_arguments_become_the_json_that_was_meant(written, meant):
    for text in (
        call("f", written),
        f'<tool_call>{{"arguments": {written[: -1 if "}}" in written else None]}, "name": "f"}}',
    ):
        _, content, [(name, arguments)] = parse(list(text), None, TAGGED)
        assert (content, name, json.loads(arguments)) == ("", "f", meant)


@pytest.mark.parametrize(
    "body, count",
    [
        ('```json\n{"name": "f", "arguments": {"a": 1}}\n```', 1),
        ('[{"name": "f", "arguments": {"a": 1}}, {"name": "f", "args": {"a": 1}}]', 2),
        ('{"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}', 1),
        ('{"name": "f", "arguments": {"a": 1', 1),
    ],
)
@pytest.mark.parametrize("closing", ["</tool_call>", ""])
def test_a_call_in_an_unusual_wrapping_is_found(body, count, closing):
    assert parse([f"<tool_call>{body}{closing}"], None, TAGGED) == ("", "", [("f", '{"a": 1}')] * count)


def test_a_reply_that_is_cut_short_is_not_completed():
    for text, reasoning, calls in [
        (f"<think>{F}", F, []),
        (F[:-15] + '"a": 1', "", [Call(0, "f", '{"a": 1')]),
    ]:
        parser = ReplyParser(THINK, TAGGED)
        parser.feed(text, last=True, cut_short=True)
        whole = fold(parser.reply.take())
        assert (whole.reasoning, whole.calls) == (reasoning, calls)


@pytest.mark.parametrize(
    "before", ["", "<think>", "<think>a", "<think>a</think>", "a", "<tool_call>", F[:-15], F]
)
def test_white_space_is_read_once(before, monkeypatch):
    readers = []
    monkeypatch.setattr("arc.chat.parser.Reader", lambda: readers.append(Reader()) or readers[-1])
    parser = ReplyParser(THINK, TAGGED)
    for text in [before, *" \n" * 100]:
        parser.feed(text)
    assert readers[0].text == ""


def test_arguments_are_passed_on_before_the_call_ends():
    parser = ReplyParser(None, TAGGED)
    parser.feed('<tool_call>{"name": "f", "arguments": {"a": "lo')
    assert fold(parser.reply.take()).calls == [Call(0, "f", '{"a": "lo')]


def test_the_prompt_decides_where_reasoning_stands():
    prompts = ["assistant\n", "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"]
    assert [pending_reasoning(prompt, THINK) for prompt in prompts] == [THINK, ("", "</think>"), None]
