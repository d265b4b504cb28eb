"""Every released command, option, flag, route, field and importable name is still there."""

import json
import pkgutil

import pytest

from tests.released import support
from tests.released.support import ENGINE, arc, fields, stored


@pytest.mark.parametrize("command", stored("commands.json"))
def test_options(command):
    released, today = stored("commands.json")[command], support.spellings(support.commands()[command])
    assert released.keys() - today.keys() == set()
    for name, facts in released.items():
        option = today[name]
        assert getattr(option, "is_flag", False) == facts.get("is_flag", False), name
        assert option.multiple or not facts.get("multiple"), name
        if "envvar" in facts:
            assert facts["envvar"] in ([option.envvar] if isinstance(option.envvar, str) else option.envvar)
        for choice in facts.get("choices", ()):
            option.type.convert(choice, option, None)  # raises if it is refused
    required = {name for name, option in today.items() if option.required}
    assert {name for name in required if not released.get(name, {}).get("required")} == set()


def test_flags():
    released = stored("flags.json")
    asked = {flag["name"]: not flag["default"] for flag in released}
    asked["ARC_TURBOQUANT_KV"] = False
    today = json.loads(arc(f"flags {ENGINE} --json", **{name: str(int(on)) for name, on in asked.items()}))
    assert asked.items() <= {flag["name"]: flag["requested"] for flag in today}.items()
    assert fields(released) - fields(today) == set()


def test_built_in_plugins():
    released, today = stored("plugins.json"), json.loads(arc("plugins --json"))
    assert fields(released) - fields(today) == set()
    for plugin in released:
        assert set(plugin["model_types"]) <= {name for each in today for name in each["model_types"]}


@pytest.mark.parametrize("name", stored("names.json"))
def test_python_name(name):
    assert pkgutil.resolve_name(name) is not None
    if released := stored("names.json")[name]:
        today, positional = support.signature(name), released["positional"]
        today.bind(**dict.fromkeys(released["required"]))
        today.bind(**dict.fromkeys(positional + released["keyword"]))
        bound = today.bind(*positional, **dict.fromkeys(released["keyword"])).arguments
        assert [each for each in positional if bound.get(each, each) != each] == []


def test_routes_with_their_fields_and_metrics():
    with support.server() as port:
        for case, released in stored("http.json").items():
            status, names = support.ask(port, released["route"], released["body"])
            assert (status, set(released["names"]) - names) == (released["status"], set()), case
