"""The call syntaxes of Mistral and Granite, and histories under templates that drop calls."""

import re
from dataclasses import replace

import pytest

from arc.chat.format import Conversation, ToolUse
from arc.chat.generic import generic_format
from arc.chat.grammar import reply_grammar
from arc.chat.template import Template
from arc.chat.tokenizer import Tokenizer
from arc_plugins.granite import chat as granite
from arc_plugins.mistral import chat as mistral
from tests.chat import tiny_tokenizer
from tests.chat.histories import ASK, calls, result
from tests.chat.support import accepts
from tests.chat.test_grammar import SCHEMA
from tests.chat.test_parser import parse

USE = ToolUse(schemas={"f": SCHEMA, "g": {}})
F, G = '{"name": "f", "arguments": {"n": 5}}', '{"name": "g", "arguments": {}}'
TWO_CALLS = {
    "granite": (granite.CALLS, f"<|tool_call|>[{F}, {G}]"),
    "mistral": (mistral.LISTED_CALLS, f"[TOOL_CALLS] [{F}, {G}]"),
    "named": (mistral.NamedCalls(), '[TOOL_CALLS]f[ARGS]{"n": 5}[TOOL_CALLS]g[CALL_ID]abcde1234[ARGS]{}'),
}
each_syntax = pytest.mark.parametrize(("syntax", "text"), TWO_CALLS.values(), ids=TWO_CALLS)


def tokenizer_with(tags):
    backend = tiny_tokenizer.build()
    backend.add_special_tokens(list(tags))
    return Tokenizer(backend.to_str(), 512, [tiny_tokenizer.EOS], tags)


@each_syntax
def test_calls_are_parsed_whole_and_streamed(syntax, text):
    expected = ("", "Well.", [("f", '{"n": 5}'), ("g", "{}")])
    assert parse([f"Well. {text}"], None, (syntax, USE)) == expected
    assert parse(f"Well. {text}", None, (syntax, USE)) == expected
    assert parse([text], None, (syntax, replace(USE, parallel=False)))[2] == expected[2][:1]
    assert parse([mention := f"{syntax.opening}is a tag"], None, (syntax, USE)) == ("", mention, [])


def test_the_id_that_mistral_writes_is_dropped():
    text = f'[TOOL_CALLS][{F[:-1]}, "id": "abcde1234"}}]'
    assert parse(text, None, (mistral.LISTED_CALLS, USE)) == ("", "", [("f", '{"n": 5}')])


@each_syntax
def test_calls_are_enforced(syntax, text):
    tokenizer = tokenizer_with(["<|tool_call|>", mistral.CALLS, mistral.CALL_ID, mistral.ARGS])

    def allows(text, **use):
        grammar = reply_grammar(tokenizer.grammar_literal, None, (syntax, replace(USE, **use)))
        return accepts(tokenizer, grammar, text)

    assert allows(text, required=True) and allows(f"Well.{text}", strict=True) and allows("No.", strict=True)
    assert not allows("No.", required=True)
    assert not allows(text, required=True, parallel=False)
    assert not allows(text.replace("5", "[]"), strict=True)


@pytest.mark.parametrize(
    ("choose", "tag", "written"),
    [
        (generic_format, "<tool_call>", '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>'),
        (granite.chat_format, "<|tool_call|>", '<|tool_call|>[{"name": "weather", "arguments": {}}]'),
    ],
)
def test_a_template_that_shows_only_content_still_shows_past_calls(choose, tag, written):
    template = Template({}, f"{{# {tag} #}}{{{{ messages[1].content }}}}")
    assert choose(template).render(Conversation(messages=[ASK, calls({}), result("12")])) == written


def test_mistral_s_template_gets_matching_ids_of_nine_characters():
    source = "{# [TOOL_CALLS] #}{% for call in messages[1].tool_calls %}{{ call.id }} {% endfor %}"
    source += "{{ messages[2].tool_call_id }}"
    chat = mistral.chat_format(Template({}, source))
    first, second, answered = chat.render(
        Conversation(messages=[ASK, calls({}, {}), result("12", 1)])
    ).split()
    assert first != second == answered and re.fullmatch("[0-9a-z]{9}", answered)
    assert chat.tools is mistral.LISTED_CALLS
    assert isinstance(mistral.chat_format(Template({}, source + "[ARGS]")).tools, mistral.NamedCalls)
