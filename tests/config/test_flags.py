import json

import pytest

from arc.cli import load_command
from flags import CORE_FLAGS, OVERLAP, Flag, FlagError, FlagSet
from tests.config.support import arc, install_driver, model_folder, python


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *((t, True) for t in ("1", "true", " On ", "YES")),
        *((t, False) for t in ("0", "False", "off\n", "no")),
    ],
)
def test_booleans_are_read_by_value(text, value):
    state = FlagSet.read(CORE_FLAGS, {"ARC_OVERLAP": text}).state(OVERLAP)
    assert (state.requested, state.effective, state.source) == (value, value, "environment")


def test_empty_means_unset_and_lets_the_file_speak():
    assert FlagSet.read(CORE_FLAGS, {"ARC_OVERLAP": " "}).state(OVERLAP).requested is None
    state = FlagSet.read(CORE_FLAGS, {"ARC_OVERLAP": ""}, {"ARC_OVERLAP": "off"}).state(OVERLAP)
    assert (state.effective, state.source) == (False, "file")


def test_numbers_and_choices():
    depth = Flag(name="ARC_DEPTH", default=2, help="", counter="steps")
    mode = Flag(name="ARC_MODE", default="a", choices=("a", "b"), help="", counter="steps")
    flags = FlagSet.read([depth, mode], {"ARC_DEPTH": " 0", "ARC_MODE": "B"})
    assert (flags[depth], flags[mode]) == (0, "b")
    for flag, text in ((depth, "1.5"), (mode, "c")):
        with pytest.raises(FlagError, match=flag.name):
            flag.parse(text)


def test_a_bad_value_is_wrong_usage():
    result = arc("flags", env={"ARC_OVERLAP": "maybe"})
    assert result.exit_code == 2
    assert "ARC_OVERLAP" in result.stderr and "1, true, on, yes" in result.stderr


def test_an_unknown_name_gets_the_nearest_and_the_api_key_is_left_alone():
    result = arc("flags", env={"ARC_CUDA_GRAPH": "0", "ARC_API_KEY": "sesame"})
    assert result.exit_code == 0
    assert "did you mean ARC_CUDA_GRAPHS?" in result.stderr
    assert "ARC_API_KEY" not in result.output and "sesame" not in result.output


def test_json_keeps_the_request_beside_what_took_effect():
    result = arc("flags", "--json", "--device", "cpu", "cuda-graphs", env={"ARC_CUDA_GRAPHS": "1"})
    assert json.loads(result.stdout) == [
        {
            "name": "ARC_CUDA_GRAPHS",
            "type": "bool",
            "default": True,
            "requested": True,
            "effective": False,
            "source": "environment",
            "reason": "the CPU has no CUDA graphs",
        }
    ]


def test_explain_tells_the_two_caches_apart(monkeypatch, tmp_path):
    install_driver(monkeypatch)
    command = ("flags", "--explain", "ARC_TURBOQUANT_KV", "-m", model_folder(tmp_path))
    paged = arc(*command, env={"ARC_TURBOQUANT_KV": "0"})
    assert "paged cache on cuda is turboquant (default)" in paged.stdout
    assert "has no effect" in paged.stderr
    assert "eager cache on cuda is auto (default)" in arc(*command, "--paged-attn", "off").stdout


@pytest.mark.parametrize("arguments", [["--help"], ["flags"], ["flags", "--explain"], ["serve", "--help"]])
def test_quick_commands_import_nothing_slow(arguments):
    result = python("-X", "importtime", "-m", "arc", *arguments)
    assert result.returncode == 0, result.stderr
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {
        "torch",
        "triton",
        "numpy",
        "httpx",
        "aiohttp",
        "structlog",
        "tokenizers",
        "jinja2",
    }


def test_flags_takes_every_option_of_serve_and_its_table(tmp_path):
    serve, flags = (
        {name for p in load_command(each).params for name in p.opts} for each in ("serve", "flags")
    )
    assert serve <= flags
    (tmp_path / "arc.toml").write_text('hf-overrides = {rope_theta = 1e6}\n[serve]\npa-cache-type = "f8e4m3"')
    shown = arc("flags", "-p", 80, "--api-key", "sesame", "--config", tmp_path / "arc.toml").stdout
    assert ["--port", "80", "command", "line"] in [line.split() for line in shown.splitlines()]
    assert "f8e4m3 (requested)" in shown and '{"rope_theta": 1000000.0}' in shown and "sesame" not in shown


@pytest.mark.parametrize("name", ["pa-cache-type", "PA_CACHE_TYPE"])
def test_an_option_is_explained(name):
    shown = " ".join(arc("flags", "--explain", name, "--device", "cpu").stdout.split())
    assert shown.startswith("--pa-cache-type Unset means") and "requested unset, effective auto" in shown
    (entry,) = json.loads(arc("flags", "--json", name, "--pa-cache-type", "f8e4m3").stdout)
    assert (entry["effective"], entry["source"]) == ("f8e4m3", "command line")
    assert "--pa-cache-type" in arc("flags", "pa-cache-typ").stderr
