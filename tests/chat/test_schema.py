"""Schemas as pydantic, zod and TypeBox write them."""

import json

import pytest
from llguidance import LLMatcher

from arc.chat.format import ChatFormat, Conversation
from arc.chat.generic import TAGGED_CALLS
from arc.chat.grammar import reply_grammar
from arc.chat.schema import LENIENT, MAX_LEADING_OPTIONAL, MAX_OPTIONAL
from arc.chat.tokenizer import Tokenizer
from arc.frontend.conversation import tool_use
from arc.frontend.request import ChatRequest, Settings
from arc.types.errors import RequestError
from tests.chat.support import accepts
from tests.chat.tiny_tokenizer import EOS, TOKENIZER, ids

TINY = Tokenizer(TOKENIZER.to_str(), 512, [EOS])
TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
COUNTS = {"type": "object", "additionalProperties": NUMBER}
UUID = "12345678-1234-4234-9234-123456789abc"


def grammar_of(schema):
    return reply_grammar(TINY.grammar_literal, schema)


@pytest.mark.parametrize(
    "schema, allowed, refused",
    [
        (COUNTS | {"propertyNames": TEXT}, [{"a": 1}], [{"a": "b"}]),
        (COUNTS | {"propertyNames": {"enum": ["a", "b"]}}, [{"b": 1}], [{"c": 1}]),
        (
            COUNTS | {"propertyNames": {"$ref": "#/$defs/k"}, "$defs": {"k": TEXT | {"enum": ["a"]}}},
            [{"a": 1}],
            [{"c": 1}],
        ),
        (COUNTS | {"propertyNames": TEXT | {"pattern": "^x"}}, [{"xy": 1}], [{"y": 1}]),
        (COUNTS | {"propertyNames": {"minLength": 2}}, [{"xy": 1}], [{"y": 1}]),
        ({"anyOf": [{"not": {}}, TEXT]}, ["a"], [1]),
        ({"properties": {"never": {"not": {}}}}, [{}], [{"never": 1}]),
        (
            {"properties": {"format": NUMBER, "title": {"const": {"not": {}}}}},
            [{"title": {"not": {}}}],
            [{"format": "a"}],
        ),
        (TEXT | {"format": "path"}, ["a b"], [1]),
        (TEXT | {"format": "uuid4"}, [UUID], [UUID.replace("-4", "-1"), "a"]),
        (TEXT | {"format": "date", "pattern": "^2023"}, ["2023-02-28"], ["2023-02-29", "2024-01-01"]),
        ({"type": "array", "uniqueItems": False}, [[1, 1]], [1]),
        (
            {"properties": {"a": {"anyOf": [{"not": {}}, NUMBER]}, "b": {"$ref": "#/properties/a/anyOf/1"}}},
            [{"b": 1}],
            [{"b": "x"}],
        ),
        ({"$id": "Node", "type": "array", "items": {"$ref": "Node"}}, [[[], [[]]]], [[1]]),
        ({"$ref": "#n", "definitions": {"a/b": NUMBER | {"$anchor": "n"}}}, [1], ["a"]),
        ({"$ref": "#/definitions/a~1b%20c", "definitions": {"a/b c": NUMBER}}, [1], ["a"]),
    ],
)
def test_what_a_schema_allows(schema, allowed, refused):
    grammar = grammar_of(schema)
    assert [value for value in allowed + refused if accepts(TINY, grammar, json.dumps(value))] == allowed


@pytest.mark.parametrize("pattern", ["^a$", "^(a|b)$", "^[a-b]$", "^a$|^b$"])
def test_a_pattern_that_only_declared_properties_match_leads_to_no_dead_end(pattern):
    schema = {"properties": {"a": NUMBER, "b": NUMBER}, "patternProperties": {pattern: {"minimum": 3}}}
    grammar = grammar_of(schema | {"type": "object", "additionalProperties": False})
    assert accepts(TINY, grammar, '{"a":3,"b":4}') and not accepts(TINY, grammar, '{"a":2}')
    matcher = LLMatcher(TINY.guidance, grammar, log_level=0)
    assert matcher.consume_tokens(ids('{"a":3,"b":4')) and not matcher.compute_logit_bias()[ids(",")[0]]


@pytest.mark.parametrize(
    "schema", [{"$ref": "#/nowhere"}, {"$ref": "other.json"}, {"properties": [1]}, {"$ref": 1}]
)
def test_a_broken_schema_is_refused(schema):
    with pytest.raises(RequestError):
        grammar_of(schema)


@pytest.mark.parametrize("required, limit", [([], MAX_LEADING_OPTIONAL), (["a"], MAX_OPTIONAL + 1)])
def test_an_object_that_would_fail_in_mid_answer_is_refused_first(required, limit):
    def nested(count):
        properties = dict.fromkeys(["a", *map(str, range(1, count))], NUMBER)
        return {"properties": {"o": {"properties": properties, "required": required}}}

    for schema in (nested(limit), nested(limit + 20) | LENIENT):
        assert accepts(TINY, grammar_of(schema), '{"o":{"a":1,"1":2}}')
    with pytest.raises(RequestError, match="too many optional"):
        grammar_of(nested(limit + 1))


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [{"type": "object"}, {"required": ["b"]}]},
        {"properties": {"a": TEXT, "b": TEXT}, "minProperties": 1},
        {"patternProperties": {"^a": TEXT, "b$": TEXT}, "additionalProperties": False},
        {"properties": {"a": {"format": "regex", "not": NUMBER}}},
    ],
)
def test_what_cannot_be_enforced_is_refused_unless_the_schema_is_lenient(schema):
    assert LLMatcher.validate_grammar(grammar_of(schema))
    assert accepts(TINY, grammar_of(schema | LENIENT), '{"a":"x"}')


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_strict_is_per_function(tool_choice):
    def grammar(strict_tags):
        tags = {"type": "array", "items": TEXT | {"pattern": "^(?!-)"}, "uniqueItems": True}
        functions = [
            {"name": "weather", "parameters": {"properties": {"x": TEXT}}, "strict": True},
            {"name": "tag", "parameters": {"properties": {"x": tags}}, "strict": strict_tags},
        ]
        conversation = Conversation(messages=[], tools=[{"function": function} for function in functions])
        request = ChatRequest(conversation=conversation, settings=Settings(), tool_choice=tool_choice)
        tools = tool_use(request, ChatFormat(summary="", render=str, tools=TAGGED_CALLS))
        return reply_grammar(TINY.grammar_literal, None, tools)

    def may_call(name, x):
        call = json.dumps({"name": name, "arguments": {"x": x}})
        return accepts(TINY, grammar(False), f"<tool_call>\n{call}\n</tool_call>")

    assert may_call("weather", "a") and not may_call("weather", 1)
    assert may_call("tag", ["a"]) and may_call("tag", 1) == (tool_choice == "auto")
    assert "uniqueItems" in LLMatcher.validate_grammar(grammar(True))
