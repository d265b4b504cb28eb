"""A request's JSON in any protocol: its limits, and the spellings that mean the same."""

import codecs
from collections.abc import Collection
from typing import Any

import msgspec

from arc.types.errors import RequestError

MAX_BODY_BYTES = 32 << 20
MAX_NESTING = 64
MAX_BRACKETS = 1 << 20  # no other thread runs while the lists and objects that they open are built


def load_json(data: bytes) -> Any:
    """Decodes JSON, and refuses any that is too large or too deep to work on."""
    if data.count(b"[") + data.count(b"{") > MAX_BRACKETS:
        raise RequestError(f"the body has more than {MAX_BRACKETS} opening brackets")
    too_deep = RequestError(f"the body is nested more than {MAX_NESTING} levels deep")
    try:
        value = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8))
    except RecursionError:
        raise too_deep from None
    except (msgspec.DecodeError, ValueError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from error
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        level = [
            item
            for parent in level
            for item in (parent.values() if type(parent) is dict else parent)
            if type(item) is dict or type(item) is list
        ]
        if not level:
            return value
    raise too_deep


def normalise(value: Any, verbatim: Collection[str]) -> Any:
    """Drops null fields and makes 2.0 an integer, since that is how pandas writes a column with gaps.

    The values of the `verbatim` keys are data, such as a schema, and stay as they were sent.
    """
    if type(value) is float and value.is_integer():
        return int(value)
    if isinstance(value, dict):
        present = ((key, item) for key, item in value.items() if item is not None)
        return {key: item if key in verbatim else normalise(item, verbatim) for key, item in present}
    if isinstance(value, list) and set(map(type, value)) != {int}:  # token ids are many
        return [normalise(item, verbatim) for item in value]
    return value
