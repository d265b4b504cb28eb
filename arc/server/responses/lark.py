"""Turns a custom tool's Lark grammar into a regular expression.

The model writes the tool's input inside a JSON string, where a schema's `pattern` can hold it and a grammar
cannot. Lark's operators are those of a regular expression, so each rule is written out where it is used.
"""

import json
import re
from functools import cache

MAX_PATTERN_LENGTH = 1 << 16

_TOKEN = re.compile(
    r"""
    (?P<skipped> \s+ | //.* | \#.* | ->[ \t]*\w+ )
    | (?P<imported> %import[ \t]+common[ \t]*(?:\.\w+|\([\w, \t]+\)) )
    | (?P<head> [?!]?\w+(?:\.\d+)?[ \t]*: | %ignore\b )
    | (?P<range> "\w"\.\."\w" )
    | (?P<string> "(?:\\.|[^"\\\n])*"i? )
    | (?P<regex> /(?:\\.|[^/\\\n])+/[is]* )
    | (?P<repeat> [?*+] | \{\d+(?:,[ ]?\d*)?\} | ~[ ]?\d+(?:\.\.\d+)? )
    | (?P<bracket> [|()\[\]] )
    | (?P<name> \w+ )
    """,
    re.VERBOSE,
)
_BRACKETS = {"|": "|", "(": "(?:", ")": ")", "[": "(?:", "]": ")?"}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_COMMON = {
    **{"DIGIT": "[0-9]", "HEXDIGIT": "[0-9a-fA-F]", "INT": "[0-9]+", "SIGNED_INT": "[+-]?[0-9]+"},
    **{"NUMBER": _NUMBER, "SIGNED_NUMBER": f"[+-]?{_NUMBER}", "DECIMAL": r"[0-9]+\.[0-9]*|\.[0-9]+"},
    **{"LETTER": "[a-zA-Z]", "LCASE_LETTER": "[a-z]", "UCASE_LETTER": "[A-Z]", "WORD": "[a-zA-Z]+"},
    **{"CNAME": "[a-zA-Z_][a-zA-Z0-9_]*", "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"'},
    **{"WS": r"[ \t\f\r\n]+", "WS_INLINE": r"[ \t]+", "CR": r"\r", "LF": r"\n", "NEWLINE": r"(?:\r?\n)+"},
}

Token = tuple[str, str]  # its kind, and its text


class NotRegular(Exception):
    """The grammar cannot be written as a regular expression, and the message says why."""


def as_regex(grammar: str) -> str:
    if len(grammar) > MAX_PATTERN_LENGTH:
        raise NotRegular("it is too large")
    rules, open_rules = _rules(grammar), set()

    @cache
    def expand(name: str) -> str:
        if name not in rules or name in open_rules:
            raise NotRegular(f"{name[:100]} is {'recursive' if name in rules else 'not defined'}")
        open_rules.add(name)
        # What is ignored may stand before each terminal of a rule, and never inside a terminal.
        gap = (
            f"{expand('%ignore')}*"
            if "%ignore" in rules and not (name.isupper() or name == "%ignore")
            else ""
        )
        pattern = ""
        for kind, text in rules[name]:
            if kind == "bracket":
                pattern += _BRACKETS[text]
            elif kind == "repeat":
                pattern += re.sub("~(.*)", r"{\1}", text.replace("..", ",").replace(" ", ""))
            elif kind == "name" and not text.isupper():
                pattern += expand(text)
            else:
                pattern += f"(?:{gap}{expand(text) if kind == 'name' else _terminal(kind, text)})"
            if len(pattern) > MAX_PATTERN_LENGTH:
                raise NotRegular("it is too large")
        open_rules.remove(name)
        return f"(?:{pattern})"

    try:
        return expand("start")
    except (RecursionError, ValueError):
        raise NotRegular("it is nested too deeply, or has a string that cannot be read") from None


def _rules(grammar: str) -> dict[str, list[Token]]:
    """The tokens of each rule, by its name. Several `%ignore` lines are the branches of one rule."""
    rules: dict[str, list[Token]] = {}
    body: list[Token] = []
    at = 0
    while at < len(grammar):
        if (found := _TOKEN.match(grammar, at)) is None:
            raise NotRegular(f"Arc cannot read {grammar[at : at + 20]!r}")
        kind, text, at = str(found.lastgroup), found[0], found.end()
        if kind == "imported":
            names = _COMMON.keys() & set(re.findall(r"\w+", text))
            rules |= {name: [("regex", f"/{_COMMON[name]}/")] for name in names}
        elif kind == "head":
            body = rules.setdefault(re.findall(r"%?\w+", text)[0], [])
            body += [("bracket", "|")] if body else []
        elif kind != "skipped":
            body.append((kind, text))
    return rules


def _terminal(kind: str, text: str) -> str:
    if kind == "range":
        return f"[{text[1]}-{text[-2]}]"
    inside, _, flags = text[1:].rpartition(text[0])
    if kind == "string":
        inside = re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", json.loads(f'"{inside}"', strict=False))
    return f"(?{flags}:{inside})"
