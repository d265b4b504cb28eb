import json

import pytest

from arc.plugins import discovery
from arc.types.errors import ArcError
from tests.config.support import arc

GOOD = """
from arc.plugins import hookimpl
from arc.plugins.family import Family
from flags import Flag

@hookimpl
def arc_register_families(register):
    register(Family(name="toy", model_types=("toy",), describe=dict, build=dict))

@hookimpl
def arc_register_flags(register):
    register(Flag(name="ARC_TOY", default=False, help="A toy.", counter="steps"))
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(source):
        module = f"plugin_{tmp_path.name}"
        (tmp_path / f"{module}.py").write_text(source)
        metadata = tmp_path / "toy-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Name: toy\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[arc]\na_toy = {module}\n")
        monkeypatch.syspath_prepend(tmp_path)
        discovery.plugins.cache_clear()

    yield install
    discovery.plugins.cache_clear()


def test_an_outside_plugin_adds_a_family_and_a_flag(install):
    install(GOOD)
    assert discovery.find_family("toy").name == "toy"
    assert json.loads(arc("flags", "--json", "ARC_TOY", env={"ARC_TOY": "1"}).stdout)[0]["effective"] is True
    listed = {plugin["name"]: plugin for plugin in json.loads(arc("plugins", "--json").stdout)}
    assert (listed["a_toy"]["package"], listed["a_toy"]["flags"]) == ("toy", ["ARC_TOY"])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_module", "no_such_module"),
        (GOOD + "    1 / 0\n", "ZeroDivisionError"),
        (GOOD.replace("arc_register_flags", "arc_register_flag"), "unknown hook"),
        (GOOD.replace('("toy",)', '("toy", "llama")'), "llama is already registered"),
        (GOOD.replace("ARC_TOY", "ARC_OVERLAP"), "ARC_OVERLAP is already registered"),
    ],
    ids=["import", "raises", "hook", "family", "flag"],
)
def test_a_broken_plugin_is_reported_and_stops_no_other(install, source, cause):
    install(source)
    assert discovery.find_family("llama").name == "llama"
    with pytest.raises(ArcError, match=cause):
        discovery.find_family("toy")
    listing, flags = arc("plugins"), arc("flags")
    assert (listing.exit_code, flags.exit_code) == (1, 0)
    assert "qwen3" in listing.stdout and cause in listing.stderr and cause in flags.stderr
