"""Rewrites a JSON schema, as libraries write it, into the part of the standard that llguidance reads."""

import re
from collections.abc import Iterator, Mapping
from itertools import product
from math import prod
from typing import Any
from urllib.parse import unquote

from arc.types.errors import RequestError

Schema = dict[str, Any]

LENIENT = {"x-guidance": {"lenient": True}}  # in a schema's root: leave out what cannot be enforced
# Optional properties in a row, at an object's start and later. A row of llguidance's parser holds 2000 items.
MAX_LEADING_OPTIONAL, MAX_OPTIONAL = 498, 1990

_HOLD_ONE = {"items", "additionalItems", "additionalProperties", "propertyNames", "not"}
_HOLD_LIST = {"items", "prefixItems", "anyOf", "oneOf", "allOf"}
_HOLD_MAP = {"properties", "patternProperties"}
_ANNOTATIONS = {
    *("$schema", "$id", "id", "$anchor", "$comment", "$defs", "definitions", "x-guidance", "discriminator"),
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
}
_VALUE_TYPES: dict[str, Any] = {
    **{"$ref": str, "pattern": str, "format": str, "type": str | list, "enum": list, "required": list},
    **{"minLength": int | float, "maxLength": int | float, "anyOf": list, "oneOf": list, "allOf": list},
    "additionalProperties": dict | bool,
}
# The value with which a keyword asks for nothing.
_IDLE = {
    **{"uniqueItems": False, "minProperties": 0, "not": False},
    **{"dependencies": {}, "dependentRequired": {}, "dependentSchemas": {}},
    **{"unevaluatedProperties": True, "unevaluatedItems": True, "propertyNames": True},
}
_STANDARD_FORMATS = {
    *("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
    *("uri-reference", "iri-reference", "uri-template", "json-pointer", "relative-json-pointer", "regex"),
}
_UUID_VERSIONS = {f"uuid{n}": f"^.{{14}}{n}.{{4}}[89abAB]" for n in range(1, 9)}
_NARROWER_FORMATS = {"idn-email": "email", "idn-hostname": "hostname", "iri": "uri", "url": "uri"}
# llguidance allows 29 February in any year.
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_REAL_DATE = f"^([0-9]{{4}}-(0[13-9]|1|02-([01]|2[0-8]))|{_LEAP_YEAR}-02-29)"
_FORMAT_PATTERNS = {"date": _REAL_DATE, "date-time": _REAL_DATE, **_UUID_VERSIONS}

_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[bBk1-9]")  # look-around and back-references
_CHOICE = re.compile(r"(?:\((?:\?:)?([\w|-]+)\)|\[([\w-]+)\]|([\w :/@-])|\\([^\w]))(\??)")
_MAX_NAMES = 256


def simplify(schema: Mapping[str, Any]) -> Schema:
    """A schema that accepts nothing more than this one does, and whose references all point into `$defs`."""
    try:
        return _Simplifier(schema).run()
    except (TypeError, AttributeError, RecursionError) as error:  # a keyword's value is of the wrong type
        raise RequestError("it is not a valid JSON schema") from error


def part_of(root: Schema, part: Schema | bool) -> Schema:
    """Makes a part of a simplified schema stand alone."""
    shared = {key: root[key] for key in ("$defs", "x-guidance") if key in root}
    return shared | (part if isinstance(part, dict) else {"allOf": [part]})


class _Simplifier:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._lenient = root.get("x-guidance") == LENIENT["x-guidance"]
        self._named: dict[str, Any] | None = None
        self._targets: list[Any] = []
        self._numbers: dict[int, int] = {}  # each target's place, by its identity

    def run(self) -> Schema:
        root = self._simplify(self._root)
        # The list grows meanwhile, so a long chain of references needs no recursion.
        definitions = {str(number): self._simplify(target) for number, target in enumerate(self._targets)}
        shared = ({"$defs": definitions} if definitions else {}) | (LENIENT if self._lenient else {})
        return part_of(shared, {} if root is True else root)

    def _simplify(self, schema: Any) -> Schema | bool:
        if isinstance(schema, bool):
            return schema
        simple = {key: self._keyword(key, value) for key, value in schema.items() if key not in _ANNOTATIONS}
        simple = {key: value for key, value in simple.items() if key not in _IDLE or value != _IDLE[key]}
        for key in ("anyOf", "oneOf"):
            if key in simple:
                simple[key] = [branch for branch in simple[key] if branch is not False]
        if simple.get("not") is True or [] in (simple.get("anyOf"), simple.get("oneOf")):
            return False
        _simplify_format(simple)
        _simplify_property_names(simple)
        _fold_exhausted_patterns(simple)
        if self._lenient:
            _drop_unenforceable(simple)
        elif _has_too_many_optional(simple):
            raise RequestError("an object has too many optional properties in a row")
        return simple or True

    def _keyword(self, key: str, value: Any) -> Any:
        if not isinstance(value, _VALUE_TYPES.get(key, object)) or (
            key == "required" and not all(isinstance(name, str) for name in value)
        ):
            raise RequestError(f"its {key} has a value of the wrong type")
        if key == "propertyNames" and isinstance(value, dict) and value.keys() == {"$ref"}:
            target = self._resolve(value["$ref"])  # as pydantic writes a dictionary keyed by an enum
            value = target if isinstance(target, dict) and "propertyNames" not in target else value
        if key == "$ref":
            target = self._resolve(value)
            if id(target) not in self._numbers:
                self._numbers[id(target)] = len(self._targets)
                self._targets.append(target)
            return f"#/$defs/{self._numbers[id(target)]}"
        if key in _HOLD_MAP:
            return {name: self._simplify(part) for name, part in value.items()}
        if key in _HOLD_LIST and isinstance(value, list):
            return [self._simplify(part) for part in value]
        return self._simplify(value) if key in _HOLD_ONE | _HOLD_LIST else value

    def _resolve(self, reference: str) -> Any:
        base, _, fragment = reference.partition("#")
        try:
            if fragment and not fragment.startswith("/"):
                return self._by_name(f"#{fragment}")
            target: Any = self._by_name(base) if base else self._root
            for step in unquote(fragment).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, ValueError, TypeError):
            raise RequestError(f"$ref {reference[:200]!r} points to nothing in it") from None
        return target

    def _by_name(self, name: str) -> Any:
        if self._named is None:
            self._named = dict(_named_parts(self._root))
        return self._named[name if name.startswith("#") else name.rpartition("/")[2]]


def _named_parts(value: Any) -> Iterator[tuple[str, Any]]:
    """The parts that have an `$anchor` or an `$id`. Of a URL only the end counts, as in a relative one."""
    if isinstance(value, Mapping):
        if isinstance(name := value.get("$id", value.get("id")), str):
            yield name.removesuffix("#").rpartition("/")[2], value
        if isinstance(name := value.get("$anchor"), str):
            yield f"#{name}", value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _named_parts(item)


def _simplify_format(schema: Schema) -> None:
    """Drops a format that the standard does not define, since it is a library's note to itself."""
    if (name := schema.pop("format", None)) is None:
        return
    known = "uuid" if name in _UUID_VERSIONS else _NARROWER_FORMATS.get(name, name)
    if known in _STANDARD_FORMATS:
        schema["format"] = known
    if (pattern := _FORMAT_PATTERNS.get(name)) and schema.setdefault("pattern", pattern) != pattern:
        schema["allOf"] = [*schema.get("allOf", ()), {"pattern": schema["pattern"]}]
        schema["pattern"] = pattern


def _simplify_property_names(schema: Schema) -> None:
    """Restates the `propertyNames` of a dictionary as the properties that it may have."""
    names = schema.get("propertyNames")
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    rules = names.keys() - {"type"}
    if rules:
        if schema.get("properties") or schema.get("patternProperties"):
            return
        values = schema.get("additionalProperties", True)
        if rules in ({"enum"}, {"const"}):
            keys = names["enum"] if "enum" in names else [names["const"]]
            schema["properties"] = {key: values for key in keys if isinstance(key, str)}
        elif rules == {"pattern"}:
            schema["patternProperties"] = {names["pattern"]: values}
        elif rules <= {"minLength", "maxLength"}:
            lengths = f"{names.get('minLength', 0)},{names.get('maxLength', '')}"
            schema["patternProperties"] = {f"^(?s:.){{{lengths}}}$": values}
        else:
            return
        schema["additionalProperties"] = False
    del schema["propertyNames"]


def _has_too_many_optional(schema: Schema) -> bool:
    """Whether llguidance's parser would overflow on reaching this object, perhaps in mid-answer."""
    required = set(schema.get("required", ()))
    runs = "".join("|" if name in required else "o" for name in schema.get("properties", ())).split("|")
    return len(runs[0]) > MAX_LEADING_OPTIONAL or max(map(len, runs)) > MAX_OPTIONAL


def _drop_unenforceable(schema: Schema) -> None:
    """Drops what llguidance refuses even when it is told to be lenient."""
    if _NOT_REGULAR.search(schema.get("pattern", "")):
        del schema["pattern"]
    patterns = schema.get("patternProperties", {})
    if len(patterns) > 1 or any(map(_NOT_REGULAR.search, patterns)) or _has_too_many_optional(schema):
        for key in ("patternProperties", "additionalProperties"):  # two patterns may overlap
            schema.pop(key, None)
    if _has_too_many_optional(schema):
        del schema["properties"]
    if schema.get("properties"):
        for key in ("minProperties", "maxProperties"):
            schema.pop(key, None)


def _fold_exhausted_patterns(schema: Schema) -> None:
    """Moves a pattern that matches only declared properties into them.

    llguidance would let the model begin one more property, and then have no name to offer it.
    """
    declared = (
        {*schema.get("properties", ()), *schema.get("required", ())} if "patternProperties" in schema else ()
    )
    for pattern, values in list(schema.get("patternProperties", {}).items()):
        if (names := _all_matches(pattern)) and all(name in declared for name in names):
            del schema["patternProperties"][pattern]
            properties = schema.setdefault("properties", {})
            for name in names:
                properties[name] = {"allOf": [properties.get(name, True), values]}


def _all_matches(pattern: str) -> list[str]:
    """The names that an anchored pattern of letters and plain choices matches. Empty for any other."""
    if not (pattern.startswith("^") and pattern.endswith("$")):
        return []
    names: list[str] = []
    for branch in pattern[1:-1].split("$|^"):
        at, choices = 0, []
        while at < len(branch):
            if not (found := _CHOICE.match(branch, at)):
                return []
            words, letters, letter, escaped, optional = found.groups()
            options = words.split("|") if words else _letters(letters) if letters else [letter or escaped]
            choices.append([*options, ""] if optional else options)
            at = found.end()
        if len(names) + prod(map(len, choices)) > _MAX_NAMES:
            return []
        names += map("".join, product(*choices))
    return names


def _letters(character_class: str) -> list[str]:
    ranges = re.findall(r"(.)(?:-(.))?", character_class)[: _MAX_NAMES + 1]
    codes = (range(ord(first), ord(last or first) + 1)[: _MAX_NAMES + 1] for first, last in ranges)
    return [chr(code) for each in codes for code in each]
