"""Takes a tool's schema apart, for call syntaxes that write each parameter by itself and strings raw."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

from arc.chat.grammar import choice_rule, regex_rule
from arc.chat.schema import Schema, part_of, simplify
from arc.types.errors import RequestError

MAX_DEPTH = 64  # schemas that one value must satisfy at once, through references and combinations
MAX_GRAMMAR_BYTES = 16 << 20  # each parameter's rule repeats the definitions that it refers to

_TOO_COMPLEX = "its anyOf, allOf and $ref combine in too many ways"
_STRUCTURAL = {
    *("type", "properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("$ref", "$defs", "anyOf", "oneOf", "allOf", "x-guidance"),
}
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    **{"null": (type(None),), "boolean": (bool,), "integer": (int,), "number": (int, float)},
    **{"string": (str,), "array": (list,), "object": (dict,)},
}
_ANY = "(?s:.*)"
_PATTERN_ATOM = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|.", re.DOTALL)
_DATE = r"[0-9]{4}-((0[13578]|1[02])-31|(0[13-9]|1[0-2])-30|(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]))"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_URI_TEXT = "([A-Za-z0-9._~:/?@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*"
# The usual spellings of each format. A string in any other can still be written as JSON.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})*",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*://[A-Za-z0-9.-]*(:[0-9]+)?([/?]{_URI_TEXT})?(#{_URI_TEXT})?",
}


class Signature(NamedTuple):
    """One set of parameters that a tool accepts. Each schema in it stands alone."""

    parameters: dict[str, Schema]
    required: set[str]
    others: Schema | None  # that of parameters with any other name, if the tool expects some


class Items(NamedTuple):
    """One kind of array that a schema accepts."""

    schema: Schema  # of each item; it stands alone
    fewest: int
    most: int | None


class Shapes(NamedTuple):
    """The values that a schema accepts, for a syntax that has strings, objects and arrays of its own."""

    string: str | None  # see `raw_string`
    objects: list[Signature]
    arrays: list[Items]
    rest: Schema | None  # numbers and constants, and whatever only JSON can be held to


def signatures(schema: Schema) -> Iterator[Signature]:
    """One signature for each branch of the schema's root."""
    root = simplify(schema)
    if not (found := [each for parts in _branches(root, "object") if (each := _signature(root, parts))]):
        raise RequestError("no object of arguments satisfies it")
    yield from found


def shapes(schema: Schema) -> Shapes:
    root, string = simplify(schema), raw_string(schema)
    objects, arrays = _branches(root, "object"), _branches(root, "array")
    if not all(_is_structural(part) for parts in objects + arrays for part in parts):
        return Shapes(string, [], [], root)
    kinds = ["number", "integer", "boolean", "null", *([] if string else ["string"])]
    kinds = [kind for kind in kinds if _branches(root, kind)]
    return Shapes(
        string,
        [each for parts in objects if (each := _signature(root, parts))],
        [_items(root, parts) for parts in arrays],
        root | {"type": kinds} if kinds else None,
    )


def _signature(root: Schema, parts: list[Schema]) -> Signature | None:
    """The objects that satisfy all these parts, if any can."""
    required = [name for part in parts for name in part.get("required", ())]
    names = dict.fromkeys([*(name for part in parts for name in part.get("properties", ())), *required])
    values = {name: _all_of([_property(part, name) for part in parts]) for name in names}
    if any(values[name] is False for name in required):
        return None
    others = _all_of([part.get("additionalProperties", "patternProperties" not in part) for part in parts])
    # A list of properties is taken as complete, unless the schema says otherwise.
    expects_others = any("additionalProperties" in part for part in parts) or not names
    parameters = {name: part_of(root, value) for name, value in values.items() if value is not False}
    open_ended = expects_others and others is not False
    return Signature(parameters, set(required), part_of(root, others) if open_ended else None)


def _items(root: Schema, parts: list[Schema]) -> Items:
    fewest, most = ([part[key] for part in parts if key in part] for key in ("minItems", "maxItems"))
    if not all(type(count) is int for count in fewest + most):
        raise RequestError("its minItems or maxItems has a value of the wrong type")
    schema = part_of(root, _all_of([part.get("items", True) for part in parts]))
    return Items(schema, max([0, *fewest]), min(most, default=None))


def _is_structural(part: Schema) -> bool:
    """Whether a `Signature` or `Items` can say all that this asks of an object or an array."""
    return part.keys() <= _STRUCTURAL and (part.get("items", True) is True or isinstance(part["items"], dict))


def raw_string(schema: Schema) -> str | None:
    """A Lark expression for the unquoted strings that a signature's schema accepts. None if it has none."""
    branches = []
    for parts in _branches(simplify(schema), "string"):
        rules = [_string_rule(key, value) for part in parts for key, value in part.items()]
        if None not in rules:
            branches.append("(" + " & ".join([*filter(None, rules)] or [regex_rule(_ANY)]) + ")")
    return f"({' | '.join(branches)})" if branches else None


def value_types(schema: Schema) -> set[str]:
    """The JSON types of the values that a signature's schema may accept."""
    root = simplify(schema)

    def lists_one(part: Schema, kind: str) -> bool:
        listed = [part["const"]] if "const" in part else part.get("enum")
        return listed is None or any(type(value) in _PYTHON_TYPES[kind] for value in listed)

    return {
        kind
        for kind in _PYTHON_TYPES
        if any(all(lists_one(part, kind) for part in parts) for parts in _branches(root, kind))
    }


def _property(schema: Schema, name: str) -> Any:
    others = "patternProperties" in schema or schema.get("additionalProperties", True)
    return schema.get("properties", {}).get(name, others)


def _all_of(schemas: list[Any]) -> Any:
    binding = [schema for schema in schemas if schema is not True]
    if False in binding or len(binding) < 2:
        return False not in binding and (binding[0] if binding else {})
    return {"allOf": binding}


def _branches(root: Schema, kind: str) -> list[list[Schema]]:
    """The ways in which a value of this type can satisfy a simplified schema: each is all of some parts."""
    budget = 256 + len(repr(root)) // 4  # combinations multiply, and the work must follow the schema's size

    def expand(schema: Any, path: tuple[str | None, ...]) -> list[list[Schema]]:
        nonlocal budget
        if isinstance(schema, bool):
            return [[]] if schema else []
        reference = schema.get("$ref")
        if kind not in schema.get("type", kind) or (reference and reference in path):
            return []
        if len(path := (*path, reference)) > MAX_DEPTH or (budget := budget - 1) < 0:
            raise RequestError(_TOO_COMPLEX)
        factors = [expand(part, path) for part in schema.get("allOf", ())]
        if reference:
            factors.append(expand(root["$defs"][reference.rpartition("/")[2]], path))
        for key in ("anyOf", "oneOf"):
            if key in schema:
                factors.append([branch for part in schema[key] for branch in expand(part, path)])
        branches = []
        for choice in product(*factors):
            branches.append([schema, *(part for parts in choice for part in parts)])
            if len(branches[-1]) > MAX_DEPTH or (budget := budget - 1) < 0:
                raise RequestError(_TOO_COMPLEX)
        return branches

    return expand(root, ())


def _string_rule(keyword: str, value: Any) -> str | None:
    """What a keyword asks of a raw string: empty if nothing, and None if only JSON can be held to it."""
    if keyword in ("const", "enum"):
        choices = [each for each in (value if keyword == "enum" else [value]) if isinstance(each, str)]
        return choice_rule(choices) if choices else None
    if keyword in ("minLength", "maxLength"):
        return regex_rule(
            f"(?s:.){{{int(value)},}}" if keyword == "minLength" else f"(?s:.){{0,{int(value)}}}"
        )
    if keyword == "format":
        return regex_rule(_FORMATS[value]) if value in _FORMATS else None
    if keyword == "pattern":
        return _whole_match(value)
    return None if keyword in ("not", "if") else ""


def _whole_match(pattern: str) -> str | None:
    """Lark matches all of a text, and a schema's pattern any part of it. None if an anchor is in a group."""
    branches: list[list[str]] = [[]]
    depth = 0
    for atom in _PATTERN_ATOM.findall(pattern):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(atom)
    for atoms in branches:
        atoms[:] = atoms[1:] if atoms[:1] == ["^"] else [_ANY, *atoms]
        atoms[:] = atoms[:-1] if atoms[-1:] == ["$"] else [*atoms, _ANY]
        if "^" in atoms or "$" in atoms:
            return None
    return regex_rule("|".join(f"(?:{''.join(atoms)})" for atoms in branches))


def signature_rules(
    schemas: Mapping[str, Mapping[str, Any]],
    rules_of: Callable[[str, str, Signature, list[Signature]], Iterable[str]],
) -> list[str]:
    """The Lark rule `signature`, which takes any of any tool's, and the rules that it needs.

    `rules_of(name, tool, signature, all of the tool's)` gives those of one, which is to have that name.
    """
    rules, names, size = list[str](), list[str](), 0
    for tool, schema in schemas.items():
        choices = list(signatures(dict(schema)))
        for signature in choices:
            names.append(name := f"call_{len(names)}")
            for rule in rules_of(name, tool, signature, choices):
                rules.append(rule)
                if (size := size + len(rule)) > MAX_GRAMMAR_BYTES:
                    raise RequestError(f"the tools' grammar has more than {MAX_GRAMMAR_BYTES} bytes")
    return [f"signature: {' | '.join(names)}", *rules]
