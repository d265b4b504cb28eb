from dataclasses import replace

import pytest

from arc.chat.calls.json_calls import JsonCalls
from arc.chat.format import ToolUse
from arc.chat.generic import TAGGED_CALLS
from arc.chat.grammar import reply_grammar
from arc.chat.tokenizer import Tokenizer
from tests.chat.support import accepts
from tests.chat.tiny_tokenizer import EOS, TOKENIZER

SCHEMA = {
    "$defs": {"count": {"type": "integer"}},
    "type": "object",
    "properties": {"n": {"$ref": "#/$defs/count"}},
    "required": ["n"],
    "additionalProperties": False,
}
THINK = ("<think>", "</think>")
REQUIRED = (TAGGED_CALLS, ToolUse(schemas={"f": SCHEMA, "g": {}}, required=True))
SINGLE = (TAGGED_CALLS, replace(REQUIRED[1], parallel=False))
OPTIONAL = (TAGGED_CALLS, ToolUse(schemas={"f": SCHEMA}, strict=True))
BARE = (JsonCalls(arguments_key="parameters"), OPTIONAL[1])
CALL = '<tool_call>\n{"name": "f", "arguments": {"n": 5}}\n</tool_call>'


@pytest.fixture(scope="module", params=["tags are tokens", "tags are text"])
def tokenizer(request):
    source = TOKENIZER.to_str()
    if request.param == "tags are text":
        source = source.replace("think>", "unused>").replace("tool_call>", "spare>")
    return Tokenizer(source, 512, [EOS])


@pytest.mark.parametrize(
    "schema, tools, tags, allowed, refused",
    [
        (SCHEMA, None, None, ['{"n": 5}', '{\n  "n":5\n}'], ['{"n": "5"}', "{}", '{"n":' + " " * 40 + "5}"]),
        (SCHEMA, None, THINK, ['<think>\n{ hm\n</think>\n\n{"n":5}', '{"n":5}'], ["<think>a</think>no"]),
        (SCHEMA, None, ("", "</think>"), ['hm</think>{"n":5}'], ['{"n":5}']),
        (
            None,
            REQUIRED,
            THINK,
            [CALL, f"<think>x</think>{CALL}\n{CALL}"],
            ["no", CALL.replace('"f"', '"h"')],
        ),
        (None, SINGLE, None, [CALL], [f"{CALL}\n{CALL}", CALL.replace("5", "[]")]),
        (None, OPTIONAL, None, ["a < b", CALL, f"Well.\n{CALL}"], [CALL.replace("5", "[]")]),
        (
            None,
            OPTIONAL,
            THINK,
            ["hi", "<think>x</think>\n\nhi", f"<think>x</think>\n\n{CALL}"],
            ["a<tool_call>b"],
        ),
        (
            {"type": "array", "items": {"type": "string", "format": "date"}},
            None,
            None,
            ['["2024-02-29", "2000-02-29", "2022-02-28", "2022-12-31"]'],
            ['["2022-02-29"]', '["1900-02-29"]', '["2022-04-31"]'],
        ),
        (SCHEMA, OPTIONAL, None, ['{"n": 5}', CALL], ["prose"]),
        (None, BARE, None, ["prose {", '{"name": "f", "parameters": {"n": 5}}'], ['{"name": "h"}']),
    ],
)
def test_what_a_grammar_lets_the_model_write(tokenizer, schema, tools, tags, allowed, refused):
    grammar = reply_grammar(tokenizer.grammar_literal, schema, tools, tags)

    assert [text for text in allowed + refused if accepts(tokenizer, grammar, text)] == allowed


def test_optional_calls_are_free_unless_a_tool_is_strict(tokenizer):
    assert (
        reply_grammar(tokenizer.grammar_literal, None, (TAGGED_CALLS, ToolUse(schemas={"f": SCHEMA}))) is None
    )
