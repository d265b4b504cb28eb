"""Seeded fuzzing of the reply parsers and the schema simplifier. FUZZ_SCALE multiplies the rounds."""

import json
import os
import random

import pytest
from jsonschema import Draft202012Validator
from llguidance import LLMatcher

from arc.chat.calls.json_calls import JsonCalls
from arc.chat.calls.json_text import repaired
from arc.chat.format import ToolUse
from arc.chat.generic import TAGGED_CALLS
from arc.chat.grammar import reply_grammar
from arc.chat.parser import ReplyParser
from arc.chat.tokenizer import Tokenizer
from arc.frontend.events import fold
from arc.types.errors import RequestError
from arc_plugins.deepseek4 import dsml
from arc_plugins.gemma4 import calls as gemma
from arc_plugins.mistral.chat import NamedCalls
from arc_plugins.qwen3_5.calls import XmlCalls
from tests.chat import tiny_tokenizer
from tests.chat.tiny_tokenizer import EOS

SCALE = int(os.environ.get("FUZZ_SCALE", 1))
THINK = ("<think>", "</think>")
NOISE = [*THINK, *"{}[]\"'\\ \n\xa0<>x1,:;`é", "\\u", "\\ud800", "True", "1e999", "[" * 200]
SYNTAXES = {
    "tagged": (TAGGED_CALLS, ["<tool_call>", "</tool_call>", '{"name": "f", "arguments": {', '"function": ']),
    "bare": (JsonCalls(), ['{"name": "f", "arguments": {', '"name": "f"']),
    "named": (NamedCalls(), ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "f"]),
    "gemma": (gemma.GemmaCalls(), [gemma.CALL, gemma.END_CALL, gemma.QUOTE, "call:f{"]),
    "xml": (XmlCalls(), ["<tool_call>", "<function=f>", "<parameter=", "</parameter>", "</function>"]),
    "dsml": (
        dsml.DsmlCalls(),
        [dsml.CALLS, dsml.END_CALLS, dsml.INVOKE + 'f">', dsml.PARAMETER, dsml.END_INVOKE],
    ),
}
TINY = Tokenizer(tiny_tokenizer.TOKENIZER.to_str(), 512, [EOS])


def random_value(rng, depth=2):
    if depth and rng.random() < 0.5:
        items = [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
        return rng.choice([items, dict(zip(rng.sample(["a", "b'", 'c"'], 3), items, strict=False))])
    return rng.choice([None, True, -1.5e-9, 7, "".join(rng.choices(NOISE[2:-1], k=rng.randrange(5)))])


def in_gemma_s_syntax(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{in_gemma_s_syntax(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(in_gemma_s_syntax, value))}]"
    return gemma.QUOTE + value + gemma.QUOTE if isinstance(value, str) else json.dumps(value)


def written(kind, arguments):
    if kind == "dsml":
        return dsml.write_calls([{"function": {"name": "f", "arguments": arguments}}])
    if kind == "gemma":
        return f"{gemma.CALL}call:f{in_gemma_s_syntax(arguments)}{gemma.END_CALL}"
    if kind == "xml":
        texts = {
            key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()
        }
        body = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
        return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"
    if kind == "named":
        return f"[TOOL_CALLS]f[ARGS]{json.dumps(arguments)}"
    text = json.dumps({"name": "f", "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{text}\n</tool_call>" if kind == "tagged" else text


def parse(syntax, pieces, cut_short=False):
    parser = ReplyParser(THINK, (syntax, ToolUse(schemas={"f": {}})))
    deltas = []
    for piece in pieces:
        parser.feed(piece)
        deltas += parser.reply.take()
    parser.feed("", last=True, cut_short=cut_short)
    return fold(deltas + parser.reply.take()), parser.reply.malformed


@pytest.mark.parametrize("kind", SYNTAXES)
def test_a_damaged_call_parses_the_same_however_it_is_cut_and_is_valid_or_flagged(kind):
    (syntax, markers), rng, valid, flagged = SYNTAXES[kind], random.Random(0), 0, 0
    for _ in range(700 * SCALE):
        arguments = {key: random_value(rng) for key in "ab"[: rng.randrange(3)]}
        if kind == "xml":  # without a schema, a string that reads as JSON is taken for that
            arguments = {
                key: f"s{each}" if isinstance(each, str) else each for key, each in arguments.items()
            }
        text = written(kind, arguments)
        assert [json.loads(call.arguments) for call in parse(syntax, [text])[0].calls] == [arguments]
        text = rng.choice(["", "", "<think>"]) + text * rng.randint(1, 2)
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(text) + 1)
            text = (
                text[:at]
                + rng.choice(rng.choice([NOISE, markers, [""]]))
                + text[at + rng.choice([0, 1, 9]) :]
            )
        cut_short = rng.random() < 0.2
        whole, malformed = parse(syntax, [text], cut_short)
        assert parse(syntax, text, cut_short) == (whole, malformed), text
        repr(whole).encode()
        if not malformed:
            valid += len([json.loads(call.arguments) for call in whole.calls])
        flagged += malformed
    assert valid > 50 and flagged > 5


def test_valid_json_needs_no_repair():
    rng = random.Random(0)
    for _ in range(500 * SCALE):
        text = json.dumps(random_value(rng, 3), indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5)
        assert repaired(text) == text


def random_schema(rng, depth):
    def part():
        return random_schema(rng, depth - 1)

    leaves = [
        *({}, {"not": {}}, {"type": "null"}, {"type": "boolean"}, {"enum": ["a", 1]}, {"$ref": "#/$defs/d"}),
        {"type": "integer", "minimum": 1, "maximum": 3},
        {"type": ["string", "null"], "maxLength": 2, "format": "path"},
        {"type": "string", "pattern": "^[ab]{1,2}$"},
    ]
    if not depth or rng.random() < 0.3:
        return rng.choice(leaves)
    if (kind := rng.choice(["anyOf", "allOf", "array", "object", "object"])) == "object":
        return random_object(rng, part)
    return {"type": "array", "items": part(), "maxItems": 2} if kind == "array" else {kind: [part(), part()]}


def random_object(rng, part):
    keywords = {
        "properties": {name: part() for name in rng.sample("ab", rng.randint(1, 2))},
        "required": ["a"],
        "additionalProperties": rng.choice([False, False, part()]),
        "patternProperties": {rng.choice(["^a$", "^[ab]$", "^c"]): part()},
        "propertyNames": rng.choice([{"type": "string"}, {"enum": ["a", "b"]}, {"pattern": "^[ab]$"}]),
    }
    return {"type": "object"} | {key: value for key, value in keywords.items() if rng.random() < 0.5}


def random_answer(rng, grammar):
    """What a model that draws from each mask writes. None if the schema is refused, or it runs long."""
    matcher, tokens = LLMatcher(TINY.guidance, grammar, log_level=0), []
    likely = [EOS, *tiny_tokenizer.ids('"}],<>/ab')]
    while len(tokens) < 300:
        mask = matcher.compute_logit_bias()
        if matcher.is_error():
            assert not tokens, f"a dead end after {TINY.decode(tokens)!r}"
            return None
        allowed = [token for token in likely if mask[token]] * (rng.random() < 0.7)
        if (token := rng.choice(allowed or [token for token, bit in enumerate(mask) if bit])) == EOS:
            return TINY.decode(tokens)
        matcher.consume_token(token)
        tokens.append(token)
    return None


@pytest.mark.parametrize("kind", ["json", "dsml"])
def test_whatever_a_simplified_schema_lets_a_model_write_is_valid(kind):
    rng, answers, syntax = random.Random(0), 0, SYNTAXES["dsml"][0]
    for _ in range(150 * SCALE):
        schema = random_object(rng, lambda: random_schema(rng, 2))
        schema["$defs"] = {"d": rng.choice([{"not": {}}, {"type": "string", "minLength": 1}])}
        if kind == "dsml":  # where only each parameter's own schema is enforced
            schema = {
                key: value
                for key, value in schema.items()
                if key not in ("patternProperties", "propertyNames")
            }
        tools = (syntax, ToolUse(schemas={"f": schema}, required=True, parallel=False))
        try:
            grammar = reply_grammar(TINY.grammar_literal, *((schema,) if kind == "json" else (None, tools)))
        except RequestError:
            continue
        if (text := random_answer(rng, grammar)) is not None:
            value = json.loads(text if kind == "json" else parse(syntax, [text])[0].calls[0].arguments)
            assert Draft202012Validator(schema).is_valid(value), (schema, text)
            answers += 1
    assert answers > 50


def test_a_garbled_schema_is_refused_or_enforced():
    keywords = "$ref $id type format pattern enum const not anyOf allOf items required minLength properties"
    keywords = [*keywords.split(), "patternProperties", "propertyNames", "additionalProperties", "a"]
    leaves = [
        None,
        True,
        False,
        -1,
        "",
        "#",
        "#/properties/a",
        "#/anyOf/9",
        "string",
        "object",
        "^[z-a]$",
        "(",
        "date",
    ]
    rng, refused = random.Random(0), 0

    def garbled(depth):
        if depth < 3 and (not depth or rng.random() < 0.35):
            return rng.choice(leaves)
        items = {rng.choice(keywords): garbled(depth - 1) for _ in range(rng.randrange(4))}
        return items if depth == 3 or rng.random() < 0.75 else list(items.values())

    for _ in range(1500 * SCALE):
        schema = rng.choice([garbled(3), {"properties": {"a": garbled(3)}}])
        use = ToolUse(schemas={"f": schema}, required=True, lax=frozenset(rng.choice(["f", ""])))
        try:
            grammar = reply_grammar(TINY.grammar_literal, None, (SYNTAXES[rng.choice([*SYNTAXES])][0], use))
        except RequestError:
            refused += 1
        else:
            assert "panic" not in LLMatcher.validate_grammar(grammar).partition("\n")[0], schema
    assert 0 < refused < 1400 * SCALE
