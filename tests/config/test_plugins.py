import json
import re

import pytest

from arc.plugins import discovery
from arc.testing.harness import config_for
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
    def install(source, name="toy"):
        module = f"{name}_{tmp_path.name}"
        (tmp_path / f"{module}.py").write_text(source)
        metadata = tmp_path / f"{name}-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[arc]\na_{name} = {module}\n")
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


def test_an_outside_plugin_wins_a_built_in_model_type_and_says_so(install, tiny_llama):
    assert config_for(tiny_llama).spec.notices == ()
    source = GOOD.replace(
        '("toy",), describe=dict', '("llama",), describe=lambda raw: Config.read(raw).spec()'
    )
    install("from arc.plugins import DecoderConfig as Config" + source)
    config = config_for(tiny_llama)
    assert config.family.name == "toy" and not discovery.failures()
    assert re.fullmatch(
        "the plugin a_toy .* serves llama, in place of Arc's own family", *config.spec.notices
    )


def test_two_outside_plugins_cannot_share_a_model_type(install):
    install(GOOD)
    install(GOOD.replace("ARC_TOY", "ARC_TWIN"), "twin")
    assert "toy is already registered by the plugin a_toy" in discovery.failures()[0]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_module", "no_such_module"),
        (GOOD + "    1 / 0\n", "ZeroDivisionError"),
        (GOOD.replace("arc_register_flags", "arc_register_flag"), "unknown hook"),
        (GOOD.replace("ARC_TOY", "ARC_OVERLAP"), "ARC_OVERLAP is already registered"),
    ],
    ids=["import", "raises", "hook", "flag"],
)
def test_a_broken_plugin_is_reported_and_stops_no_other(install, source, cause):
    install(source)
    assert discovery.find_family("llama").name == "llama"
    with pytest.raises(ArcError, match=cause):
        discovery.find_family("toy")
    listing, flags = arc("plugins"), arc("flags")
    assert (listing.exit_code, flags.exit_code) == (1, 0)
    assert "qwen3" in listing.stdout and cause in listing.stderr and cause in flags.stderr
