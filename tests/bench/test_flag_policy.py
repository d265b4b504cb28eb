"""No flag is parked: each is tested in both states, and a default follows its recorded evidence."""

import ast
import re
from dataclasses import replace
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

import pytest
from click.testing import CliRunner
from msgspec import structs

from arc.bench.record import FORMAT, format_of, load
from arc.bench.report.docs import MEASUREMENTS
from arc.cli import main
from arc.plugins import discovery
from flags import CORE_FLAGS, OVERLAP, FlagState
from tests.bench.fakes import FakeEngine
from tests.bench.flip_plugin import SHORTCUT
from tests.config.support import python

ROOT = Path(__file__).parents[2]


def own_flags():
    """Not those of outside plugins, whose tests and records are in their own repositories."""
    built_in = [each for each in discovery.plugins() if each.entry_point.value.startswith("arc_plugins.")]
    return [*CORE_FLAGS, *(flag for plugin in built_in for flag in plugin.flags)]


def parked(flags, records):
    """One message for each flag whose default disagrees with the recorded evidence."""
    proven = {record.flip.flag for record in records if record.flip and record.flip.passed}
    return [
        f"{flag.name} is on by default, but no record shows `arc bench --flip {flag.name}` passing"
        if flag.default
        else f"{flag.name} has passed its flip condition, but its default is still off"
        for flag in flags
        if flag.flip and bool(flag.default) != (flag.name in proven)
    ]


def untested_states(flags, sources):
    """The states that no `pytest.mark.flag` claims; tests/flag_marks holds each test to its claims.

    The marks are read from source, so that this holds for any selection of tests.
    """
    marked = set()
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("mark.flag"):
            name, *states = (ast.literal_eval(argument) for argument in node.args)
            marked |= {(name, state) for state in states}
    return sorted({(flag.name, state) for flag in flags for state in ("on", "off")} - marked)


def test_every_flag_has_tests_in_both_states():
    sources = [path.read_text() for path in (ROOT / "tests").rglob("test_*.py")]
    assert untested_states(own_flags(), sources) == []


def test_a_state_without_a_test_is_noticed():
    source = '@pytest.mark.flag("ARC_SHORTCUT", "on")\ndef test(): pass  # mark.flag("ARC_SHORTCUT", "off")'
    assert untested_states([SHORTCUT], [source]) == [("ARC_SHORTCUT", "off")]


MARKED_TESTS = """
import subprocess, sys
import pytest
from arc.testing.harness import engine_for, prompts_of, requests_for

both_states = pytest.mark.flag("ARC_OVERLAP", "on", "off")

def engine(overlap, **flags):
    return engine_for(MODEL, {"ARC_OVERLAP": overlap, **flags})

def generate(overlap, **flags):
    engine(overlap, **flags).generate(requests_for(prompts_of([3]), 2))

@both_states
@pytest.mark.parametrize("overlap", "01")
def test_a_case_for_each_state(overlap):
    generate(overlap)

@both_states
def test_one_state_in_a_subprocess():
    generate("1")
    subprocess.run([sys.executable, "-c", "import test_marked; test_marked.generate('0')"], check=True)

@both_states
@pytest.mark.parametrize("overlap", ["1", "on"])
def test_never_off(overlap):
    generate(overlap)

@both_states
def test_off_but_never_stepped():
    generate("1")
    engine("0")

@pytest.mark.flag("ARC_CUDA_GRAPHS", "on")
def test_requested_but_not_in_effect():
    generate("1", ARC_CUDA_GRAPHS="1")
"""


def test_a_mark_fails_its_test_unless_an_engine_really_ran_so(tiny_qwen3, tmp_path):
    (tmp_path / "test_marked.py").write_text(f"MODEL = {str(tiny_qwen3)!r}\n{MARKED_TESTS}")
    code = f"import sys, pytest; sys.path.insert(0, {str(ROOT)!r}); pytest.main(['-p', 'tests.flag_marks'])"
    output = python("-c", code, cwd=tmp_path).stdout
    assert re.findall(r"^FAILED \S+::(\S+)", output, re.MULTILINE) == [
        "test_never_off[on]",
        "test_off_but_never_stepped",
        "test_requested_but_not_in_effect",
    ], output
    assert "4 passed" in output
    assert "no engine took a step with ARC_OVERLAP off" in output
    assert "no engine took a step with ARC_CUDA_GRAPHS on" in output


def test_every_default_agrees_with_the_records():
    records = [load(path) for path in (ROOT / MEASUREMENTS).glob("*.json") if format_of(path) == FORMAT]
    assert parked(own_flags(), records) == []


@pytest.fixture
def plugin(monkeypatch):
    entries = [*entry_points(group="arc"), EntryPoint("shortcut", "tests.bench.flip_plugin", "arc")]
    monkeypatch.setattr(discovery, "entry_points", lambda group: entries)
    discovery.plugins.cache_clear()
    yield
    discovery.plugins.cache_clear()


def test_explain_shows_the_flip_condition(plugin):
    output = " ".join(CliRunner().invoke(main, ["flags", "--explain", "ARC_SHORTCUT"]).stdout.split())
    assert "spread B=4 new=12" in output and "arc bench --flip ARC_SHORTCUT" in output


class Faster(FakeEngine):
    step_seconds = 0.0097


class FasterButWrong(Faster):
    def token(self, sequence):
        return super().token(sequence) + (len(sequence.tokens) == 11)  # the last, past the timed window


class Noisy(FakeEngine):
    """Faster on average, by less than it varies."""

    def submit(self, request):
        self.step_seconds = 0.008 if len(self.seen) < 4 else 0.011
        super().submit(request)


class NeverEngages(Faster):
    def mechanisms(self):
        return {"ragged_steps": 1}


@pytest.mark.parametrize(
    ("engine", "passed", "reason"),
    [
        (Faster, True, "faster, at 1.031x"),
        (FasterButWrong, False, "the two arms' tokens were not shown to be identical"),
        (Noisy, False, "a tie"),
        (type("Slower", (FakeEngine,), {"step_seconds": 0.011}), False, "slower"),
        (NeverEngages, False, "there is no ratio"),
    ],
)
def test_a_flip_passes_only_if_faster_with_identical_tokens(bench, fakes, plugin, engine, passed, reason):
    fakes.kinds["on"] = engine
    run = bench("--flip", "ARC_SHORTCUT")
    assert run.status == (3 if engine is NeverEngages else 0)
    assert run.record.flip.passed == passed and run.record.flip.reason.startswith(reason)
    assert {cell.label for cell in run.cells} == {"spread B=4 prompt=144 new=12"}
    assert not any(engine.config.flags[OVERLAP] for _, engine in fakes.engines)

    problems = parked([SHORTCUT], [run.record]) + parked([replace(SHORTCUT, default=True)], [run.record])
    assert len(problems) == 1 and ("still off" if passed else "no record shows") in problems[0]


@pytest.mark.parametrize(
    ("changes", "setting", "counted", "passes"),
    [
        ({"counter": "decode_steps"}, "", False, True),  # as a plugin of the release had to declare it
        ({}, "", False, True),
        ({"default": True}, "", False, True),
        ({}, "ARC_SHORTCUT=1", True, True),
        ({}, "ARC_SHORTCUT=1", False, False),
        ({}, "ARC_SHORTCUT=0", True, False),
    ],
)
def test_an_outside_flag_voids_only_what_is_in_doubt(
    bench, fakes, plugin, monkeypatch, changes, setting, counted, passes
):
    class Engine(FakeEngine):
        def mechanisms(self):
            self.counters.setdefault("shortcuts", 0)
            return super().mechanisms() | {"shortcuts": int(counted)}

    declared = replace(SHORTCUT, **{"counter": "shortcuts"} | changes)
    monkeypatch.setattr("tests.bench.flip_plugin.SHORTCUT", declared)
    fakes.kinds["a"] = Engine
    assert bench("--cell", "B=2", "--arm", f"a: {setting}").status == (0 if passes else 3)


def test_a_servers_plugin_need_not_be_installed_here(bench, fakes):
    class Engine(FakeEngine):
        def status(self):
            status = super().status()
            unknown = FlagState("ARC_THEIRS", "bool", False, None, False, "default", "the default")
            return structs.replace(status, flags=[*status.flags, unknown])

    fakes.kinds["default"] = Engine
    assert bench("--cell", "B=2").status == 0
