"""The llguidance grammar of a constrained reply: free reasoning, then JSON or tool calls."""

import json
from collections.abc import Callable, Mapping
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


def _bounded_json(schema: Mapping[str, Any]) -> str:
    text = json.dumps(schema, separators=(",", ":"))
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
) -> str | None:
    """The reply's Lark grammar, or None if it is free. An empty opening tag means reasoning has begun."""
    syntax, use = tools or (None, ToolUse(schemas={}))
    if schema is None and not (use.required or use.strict):
        return None
    use = _enforced(use, optional=schema is None and not use.required)
    for each in (schema or {}, *use.schemas.values()):
        _bounded_json(each)  # before any work is spent on it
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
        if use.required or schema is not None:
            answers.append(f"{literal(syntax.opening)} calls")
        elif syntax.opening:
            answers += ["TEXT", f"{text_through('preamble', syntax.opening.lstrip())} calls"]
        else:
            answers += [r"/[^{\s](?s:.*)/", "calls"]
    if schema is not None and not use.required:
        answers.append("value")
        rules.append(f"value: {json_rule(schema)}")

    reasoning = ""
    if reasoning_tags:
        opening, closing = reasoning_tags
        thought = rf"{text_through('thought', closing)} /\n{{1,2}}/?"
        reasoning = f"({literal(opening)} {thought})?" if opening else thought
    return "\n".join([f"start: {reasoning} ({' | '.join(answers)})", *rules])
