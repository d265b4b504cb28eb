"""The llguidance grammar of a constrained reply: free reasoning, then a shaped answer or tool calls."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from arc.chat.format import ToolSyntax, ToolUse
from arc.chat.schema import LENIENT, simplify
from arc.types.errors import RequestError

# llguidance recurses along a chain of references, and a stack overflow would end the whole process.
# Threads that compile grammars get twice the stack that the deepest schema of this size needed.
MAX_SCHEMA_BYTES = 256 << 10
THREAD_STACK_BYTES = 128 << 20
# Unbounded white space would let a model pad an answer for ever.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,20}"}
_ANY_ARGUMENTS = {"type": "object"}


def json_rule(schema: Mapping[str, Any]) -> str:
    simple = simplify(schema)
    simple["x-guidance"] = simple.get("x-guidance", {}) | _JSON_OPTIONS
    return f"%json {_bounded_json(simple)}"


def regex_rule(pattern: str) -> str:
    """A Lark expression for the texts that the pattern matches in full."""
    from llguidance import regex_to_lark  # every plugin imports this module, and must start quickly

    return f"/{regex_to_lark(pattern, 'dw')}/"


def choice_rule(choices: Sequence[str]) -> str:
    return f"({' | '.join(json.dumps(choice, ensure_ascii=False) for choice in choices)})"


def grammar_rule(grammar: str) -> str:
    """A Lark expression for a whole grammar in Lark or GBNF, whose rules keep their names to themselves."""
    from llguidance.gbnf_to_lark import gbnf_to_lark

    _check_size(grammar)
    if not re.search(r"(?m)^[ \t]*[?!]?start[ \t]*:(?!:)", grammar):
        try:
            grammar = gbnf_to_lark(grammar)
        except Exception as error:  # the converter raises plain Exceptions
            raise RequestError(f"it has no Lark rule `start`, and is no GBNF: {str(error)[:200]}") from None
    return f"%lark {{\n{grammar}\n}}"


def _bounded_json(schema: Mapping[str, Any]) -> str:
    return _check_size(json.dumps(schema, separators=(",", ":")))


def _check_size(text: str) -> str:
    if len(text) > MAX_SCHEMA_BYTES:
        raise RequestError(f"it has {len(text)} bytes, and the limit is {MAX_SCHEMA_BYTES}")
    return text


def _enforced(use: ToolUse, optional: bool) -> ToolUse:
    """Gives each tool the schema that its calls are held to. Only a strict tool's is binding in full."""
    schemas = dict(use.schemas)
    for name in use.lax & schemas.keys():
        schemas[name] = _ANY_ARGUMENTS if optional else {**schemas[name], **LENIENT}
    return replace(use, schemas=schemas)


def reply_grammar(
    literal: Callable[[str], str],
    schema: Mapping[str, Any] | None,
    tools: tuple[ToolSyntax, ToolUse] | None = None,
    reasoning_tags: tuple[str, str] | None = None,
    rule: str | None = None,
) -> str | None:
    """The reply's Lark grammar, or None if it is free. An empty opening tag means reasoning has begun.

    The answer is held to `schema`, or else to `rule`, a Lark expression.
    """
    shaped = schema is not None or rule is not None
    syntax, use = tools or (None, ToolUse(schemas={}))
    if not shaped and not (use.required or use.strict):
        return None
    use = _enforced(use, optional=not shaped and not use.required)
    for each in (schema or {}, *use.schemas.values()):
        _bounded_json(each)  # before any work is spent on it
    _check_size(rule or "")
    rules = ["TEXT: /(?s:.*)/"]

    def text_through(name: str, tag: str) -> str:
        # Free text ends by itself at a tag that is a token. Before any other it must be told to.
        lead, token, rest = literal(tag).partition("<[")
        if token:  # what a tag has before its token must be part of the text, which would swallow it
            rules.extend([f"{name}: {name.upper()} {token}{rest}", f"{name.upper()}: TEXT {lead}"])
        else:
            rules.append(f"{name}[lazy]: TEXT {lead}")
        return name

    answers = []
    if syntax is not None:
        rules.append(syntax.grammar(use, literal))
        if use.required or shaped:
            answers.append(f"{literal(syntax.opening)} calls")
        elif syntax.opening:
            answers += ["TEXT", f"{text_through('preamble', syntax.opening.lstrip())} calls"]
        else:
            answers += [r"/[^{\s](?s:.*)/", "calls"]
    if shaped and not use.required:
        answers.append("value")
        rules.append(f"value: {rule if schema is None else json_rule(schema)}")

    reasoning = ""
    if reasoning_tags:
        opening, closing = reasoning_tags
        thought = rf"{text_through('thought', closing)} /\n{{1,2}}/?"
        reasoning = f"({literal(opening)} {thought})?" if opening else thought
    return "\n".join([f"start: {reasoning} ({' | '.join(answers)})", *rules])
