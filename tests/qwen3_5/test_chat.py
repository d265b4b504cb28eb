"""Qwen3.5's prompts, and its calls, parsed and enforced."""

import json
import random

import pytest
from jsonschema import Draft202012Validator

from arc.chat.format import Conversation, ToolUse
from arc.chat.grammar import reply_grammar
from arc.chat.parser import ReplyParser, pending_reasoning
from arc.chat.reader import CallArguments
from arc.chat.template import Template
from arc.types.errors import RequestError
from arc_plugins.qwen3_5.chat import chat_format
from tests.chat.support import accepts
from tests.chat.test_family_calls import tokenizer_with
from tests.chat.test_fuzz import TINY, random_answer, random_schema
from tests.chat.test_parser import parse

# As strict as Qwen3.8's own about roles and efforts.
TEMPLATE = """\
{#- Calls are written <function=NAME>. -#}
{% set effort = reasoning_effort | default('xhigh') %}
{% if effort not in ('low', 'medium', 'xhigh') %}{{ raise_exception('effort') }}{% endif %}
[{{ effort }}]
{%- for message in messages %}
{% if message.role not in ('user', 'assistant') and not loop.first %}{{ raise_exception('role') }}{% endif %}
{{ message.role }}: {{ message.content }};
{%- endfor %}<think>{% if enable_thinking is false %}</think>{% endif %}"""
FORMAT = chat_format(Template({}, TEMPLATE))
SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "maxLength": 12},
        "count": {"type": "integer", "minimum": 1},
        "flag": {"type": "boolean"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "level": {"enum": ["1", "2"]},
        "list": {"$ref": "#/$defs/list"},
        "any": {},
    },
    "required": ["text"],
    "$defs": {"list": {"type": "array", "items": {"type": "string"}}},
}
TOOLS = (FORMAT.tools, ToolUse(schemas={"f": SCHEMA}))


def call(**values):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


def render(*roles, **options):
    messages = [{"role": role, "content": str(at)} for at, role in enumerate(roles)]
    return FORMAT.render(Conversation(messages=messages, options=options))


def test_every_effort_gets_the_nearest_that_the_template_has():
    prompts = {effort: render("user", **options) for effort, options in FORMAT.efforts.items()}
    levels = [prompts[effort].partition("]")[0][1:] for effort in ("minimal", "low", "medium", "high", "max")]
    assert levels == ["low", "low", "medium", "xhigh", "xhigh"]
    assert pending_reasoning(prompts["high"], FORMAT.reasoning_tags) == ("", "</think>")
    assert pending_reasoning(prompts["none"], FORMAT.reasoning_tags) is None


def test_system_and_developer_messages_may_come_anywhere():
    assert render("system", "system", "user") == render("developer", "system", "user")
    assert "system: 0\n\n1;user: 2;user: 3;user: 4;" in render(
        "system", "developer", "user", "system", "developer"
    )


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, {}),
        ({"text": "5", "count": "5", "level": "1"}, {"text": "5", "count": 5, "level": "1"}),
        ({"text": '\n  "a"\n', "flag": "True"}, {"text": '\n  "a"\n', "flag": True}),
        ({"text": "", "maybe": "null", "list": "['a',]"}, {"text": "", "maybe": None, "list": ["a"]}),
        ({"maybe": "nullable", "any": '{"a": 1}'}, {"maybe": "nullable", "any": {"a": 1}}),
        ({"maybe": "7", "any": "[1, 2", "count": "many"}, {"maybe": "7", "any": "[1, 2", "count": "many"}),
        ({"text": "a\n</parameter>\nb", "unknown": "1.5"}, {"text": "a\n</parameter>\nb", "unknown": 1.5}),
    ],
)
def test_values_take_their_schema_s_types(values, expected):
    text = f"Hm.\n</think>\n\nWell.\n\n{call(**values)}\n{call()}"
    calls = [("f", json.dumps(expected)), ("f", "{}")]
    assert (
        parse([text], ("", "</think>"), TOOLS)
        == parse(text, ("", "</think>"), TOOLS)
        == ("Hm.", "Well.", calls)
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (call(text="a").replace("</parameter>\n", ""), ("", [("f", '{"text": "a"}')])),
        (call(count=1).replace("\n", ""), ("", [("f", '{"count": 1}')])),
        (call(text="cut").partition("\n</p")[0], ("", [("f", '{"text": "cut')])),
        ("<tool_call> is a tag", ("<tool_call> is a tag", [])),
    ],
)
def test_slips(text, expected):
    assert parse([text], None, TOOLS)[1:] == parse(text, None, TOOLS)[1:] == expected


def test_a_string_streams_before_it_ends():
    parser = ReplyParser(None, TOOLS)
    parser.feed(call(maybe="so far").partition("\n</p")[0])
    assert parser.reply.take()[-1] == CallArguments(0, '{"maybe": "so far')


def grammar_for(tokenizer, schema, **use):
    tools = (FORMAT.tools, ToolUse(schemas={"f": schema}, **{"required": True} | use))
    return reply_grammar(tokenizer.grammar_literal, None, tools)


@pytest.mark.parametrize("tags", [["<tool_call>", "</tool_call>"], []])
def test_calls_are_held_to_their_schema(tags):
    tokenizer = tokenizer_with(tags)
    grammar = grammar_for(tokenizer, SCHEMA)
    full = call(text='a\n"b" <c>', count=3, flag="true", maybe="null", level=2, list='["a"]', any="{ x")
    for text in (full, f"{call(text='')}\n{call(text='null', maybe='nullable')}"):
        assert accepts(tokenizer, grammar, text), text
    for wrong in ({"count": 0}, {"count": "x"}, {"level": 3}, {"list": "[1]"}, {"x": 1}, {"text": "x" * 13}):
        assert not accepts(tokenizer, grammar, call(**{"text": "a"} | wrong)), wrong
    assert not accepts(tokenizer, grammar, call(count=1))
    assert not accepts(tokenizer, grammar_for(tokenizer, SCHEMA, parallel=False), f"{full}\n{full}")
    optional = grammar_for(tokenizer, SCHEMA, required=False, strict=True)
    assert accepts(tokenizer, optional, f"Well.\n\n{full}") and not accepts(tokenizer, optional, call())
    assert accepts(tokenizer, grammar_for(tokenizer, {}), call(a="[x", b=1))


def test_whatever_the_grammar_allows_parses_to_valid_arguments():
    rng, answers = random.Random(0), 0
    for _ in range(150):
        schema = {"properties": {"a": random_schema(rng, 2)}, "required": ["a"]}
        schema["$defs"] = {"d": {"type": "string", "minLength": 1, "maxLength": 3}}
        try:
            grammar = grammar_for(TINY, schema, parallel=False)
        except RequestError:
            continue
        if (text := random_answer(rng, grammar)) is not None:
            [(_, arguments)] = parse([text], None, (FORMAT.tools, ToolUse(schemas={"f": schema})))[2]
            assert Draft202012Validator(schema).is_valid(json.loads(arguments)), (schema, text)
            answers += 1
    assert answers > 50
