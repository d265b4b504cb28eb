"""Gemma 4's thoughts and calls, parsed and enforced."""

import json
import random

import pytest
from jsonschema import Draft202012Validator
from llguidance import LLMatcher

from arc.chat.format import ToolUse
from arc.chat.grammar import reply_grammar
from arc.chat.parser import pending_reasoning
from arc.chat.template import Template
from arc.types.errors import RequestError
from arc_plugins.gemma4.calls import CALL, END_CALL, QUOTE, RESULT
from arc_plugins.gemma4.chat import CHANNEL, END_CHANNEL, chat_format
from tests.chat.support import accepts
from tests.chat.test_family_calls import tokenizer_with
from tests.chat.test_parser import parse
from tests.chat.tiny_tokenizer import EOS

FORMAT = chat_format(Template({}, f"{CALL} enable_thinking"))
TAGS, TOOLS = FORMAT.reasoning_tags, (FORMAT.tools, ToolUse(schemas={"f": {}}))
SCHEMA = {
    "$defs": {
        "tree": {
            "type": "object",
            "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}},
        }
    },
    "type": "object",
    "properties": {
        "unit": {"enum": ["C", "F"]},
        "city": {"type": "string", "maxLength": 8},
        "days": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, {"type": "null"}]},
        "list": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
        "pair": {"type": "array", "prefixItems": [{"const": "a"}], "items": False},
        "odd: key": {"const": 1},
        "tree": {"$ref": "#/$defs/tree"},
    },
    "required": ["city"],
}


def call(body):
    return f"{CALL}call:f{body}{END_CALL}".replace("`", QUOTE)


@pytest.fixture(scope="module", params=["tags are tokens", "tags are text"])
def tokenizer(request):
    tags = [CALL, END_CALL, QUOTE, CHANNEL, END_CHANNEL]
    return tokenizer_with(tags if request.param == "tags are tokens" else [])


def grammar_for(tokenizer, schema, **use):
    tools = (FORMAT.tools, ToolUse(schemas={"f": schema}, required=True, **use))
    return reply_grammar(tokenizer.grammar_literal, None, tools, TAGS)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{CHANNEL}thought\nHm.\n{END_CHANNEL}Yes.", ("Hm.", "Yes.", [])),
        (
            f"Well. {call('{}')}{call('{a:1}')}{RESULT}made up",
            ("", "Well.", [("f", "{}"), ("f", '{"a": 1}')]),
        ),
        (
            call('{a b:`"},\n`,c:[1.5,null,{`d`:true}]}'),
            ("", "", [("f", r'{"a b": "\"},\n", "c": [1.5, null, {"d": true}]}')]),
        ),
        (call('{"a": "b", c: [1,'), ("", "", [("f", '{"a": "b", "c": [1]}')])),
        (f"{CALL}call:f{{a:{QUOTE}cut", ("", "", [("f", '{"a": "cut')])),
        (f"{CALL} is a tag", ("", f"{CALL} is a tag", [])),
    ],
)
def test_a_reply_is_the_same_whole_and_streamed(text, expected):
    assert parse([text], TAGS, TOOLS) == parse(text, TAGS, TOOLS) == expected


def test_the_prompt_may_open_or_close_the_channel():
    assert pending_reasoning(f"{CHANNEL}thought\n", TAGS) == ("", END_CHANNEL)
    assert pending_reasoning(f"{CHANNEL}thought\n{END_CHANNEL}", TAGS) is None
    assert FORMAT.efforts["none"] == {"enable_thinking": False}


def test_calls_are_held_to_their_schema(tokenizer):
    grammar = grammar_for(tokenizer, SCHEMA)
    full = '{city:`a"b`,days:3,list:[true,false],"odd: key":1,pair:["a"],tree:{kids:[{},{kids:[]}]},unit:`C`}'
    for text in (
        call(full),
        call("{city:``,days:null}") * 2,
        f"{CHANNEL}thought\nHm{END_CHANNEL}{call(full)}",
    ):
        assert accepts(tokenizer, grammar, text), text
    wrong = [
        "days:0",
        "days:`3`",
        "list:[]",
        "list:[true,true,true]",
        "unit:`K`",
        "tree:{kids:[1]}",
        "x:1",
        "",
    ]
    for body in ("{}", "{days:3}", "{city:`123456789`}", *(f"{{city:`a`,{member}}}" for member in wrong)):
        assert not accepts(tokenizer, grammar, call(body)), body
    assert not accepts(tokenizer, grammar_for(tokenizer, SCHEMA, parallel=False), call(full) * 2)
    assert accepts(tokenizer, grammar_for(tokenizer, {}), call("{a:[1,`b`,{c:null}],d:{}}"))


def test_whatever_the_grammar_allows_parses_to_valid_arguments(tokenizer):
    rng, grammar = random.Random(0), grammar_for(tokenizer, SCHEMA, parallel=False)
    keys = set()
    for _ in range(40):
        matcher, tokens = LLMatcher(tokenizer.guidance, grammar, log_level=0), []
        start = tokenizer.encode(f"{CALL}call:", add_special_tokens=False)
        while EOS not in tokens:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            tokens.append(start.pop(0) if start else rng.choice(allowed))
            assert matcher.consume_token(tokens[-1])
        [(_, arguments)] = parse([tokenizer.decode(tokens[:-1])], TAGS, TOOLS)[2]
        Draft202012Validator(SCHEMA).validate(json.loads(arguments))
        keys |= json.loads(arguments).keys()
    assert len(keys) > 4


def test_a_grammar_has_a_bounded_size(tokenizer):
    names = [f"p{number}" for number in range(5000)]
    with pytest.raises(RequestError, match="too large"):
        grammar_for(tokenizer, {"properties": dict.fromkeys(names, True), "required": names})
