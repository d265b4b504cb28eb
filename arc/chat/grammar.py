"""The llguidance grammar of a constrained reply: free reasoning, then JSON or tool calls."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from arc.chat.format import ToolSyntax, ToolUse
from arc.types.errors import RequestError

# llguidance recurses along a chain of references, and a stack overflow would end the whole process.
# Threads that compile grammars get twice the stack that the deepest schema of this size needed.
MAX_SCHEMA_BYTES = 256 << 10
THREAD_STACK_BYTES = 128 << 20
# Unbounded white space would let a model pad an answer for ever.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,20}"}

_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_REAL_DATE = f"^([0-9]{{4}}-(0[13-9]|1|02-([01]|2[0-8]))|{_LEAP_YEAR}-02-29)"


def _with_real_dates(schema: Any) -> Any:
    """Adds a pattern to each date format, since llguidance allows 29 February in any year."""
    if isinstance(schema, list):
        return [_with_real_dates(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    pattern = {"pattern": _REAL_DATE} if schema.get("format") in ("date", "date-time") else {}
    # `const` and `enum` hold data, not schemas.
    return pattern | {k: v if k in ("const", "enum") else _with_real_dates(v) for k, v in schema.items()}


def json_rule(schema: Mapping[str, Any]) -> str:
    text = json.dumps({**_with_real_dates(schema), "x-guidance": _JSON_OPTIONS}, separators=(",", ":"))
    if len(text) > MAX_SCHEMA_BYTES:
        raise RequestError(f"it has {len(text)} bytes, and the limit is {MAX_SCHEMA_BYTES}")
    return f"%json {text}"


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
