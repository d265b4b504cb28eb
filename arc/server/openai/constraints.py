"""Reads the one field with which a body shapes its answer: OpenAI's, or one of vLLM's."""

from typing import Any

from msgspec import structs

from arc.chat.grammar import choice_rule, grammar_rule, regex_rule
from arc.server.body import load_json
from arc.server.fields import refusal
from arc.server.openai import wire
from arc.types.errors import RequestError

_RULES: dict[str, Any] = {"regex": regex_rule, "choice": choice_rule, "grammar": grammar_rule}


def constraint(body: wire.GenerationBody) -> dict[str, Any]:
    """The fields of `Settings` that hold the answer to a schema or a grammar."""
    asked = [(f"guided_{kind}", kind, getattr(body, f"guided_{kind}")) for kind in ("json", *_RULES)]
    if body.structured_outputs:
        fields = structs.asdict(body.structured_outputs)
        asked += [(f"structured_outputs.{kind}", kind, value) for kind, value in fields.items()]
    asked.append(("response_format", "json", _response_schema(body.response_format)))
    asked = [each for each in asked if each[2] is not None and each[2] is not False]
    if not asked:
        return {}
    (where, kind, value), *others = asked
    if others:
        raise refusal(where, f"{where} and {others[0][0]} each shape the answer; give only one")
    param = where.partition(".")[0]
    try:
        if kind in _RULES:
            return {"response_rule": _RULES[kind](value), "format_param": param}
        return {"response_schema": _schema(value), "format_param": param}
    except RequestError as error:
        raise RequestError(f"{where} cannot be enforced: {error}", param) from error


def _schema(value: dict[str, Any] | str | bool) -> dict[str, Any]:
    if value is True:
        return {"type": "object"}
    schema = load_json(value.encode()) if isinstance(value, str) else value
    if not isinstance(schema, dict):
        raise RequestError("a schema is a JSON object")
    return schema


def _response_schema(response_format: wire.ResponseFormat | None) -> dict[str, Any] | None:
    if response_format is None or response_format.type == "text":
        return None
    if response_format.type == "json_object":
        return {"type": "object"}
    if response_format.json_schema is None:
        raise RequestError("a response_format of type json_schema needs json_schema", "response_format")
    return response_format.json_schema.schema
