import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from arc.cli import COMMANDS, load_command
from arc.config.options import BENCH_OPTIONS, EngineOptions
from tests.config.support import arc

DOCS = Path(__file__).parents[2] / "docs"


def test_the_references_are_current():
    for page, text in runpy.run_path(str(DOCS / "generate_reference.py"))["pages"]().items():
        assert page.read_text() == text, "run: python docs/generate_reference.py"


def test_every_engine_option_is_on_the_command_line():
    names = {param.name for param in load_command("flags").params}
    assert set(EngineOptions.__struct_fields__) - names == {"file_flags", *BENCH_OPTIONS}


def test_the_options_offered_to_users_of_other_engines_exist():
    table = (DOCS / "configuration.md").read_text().partition("## Coming from")[2]
    offered = set(re.findall(r"^\| `(--[a-z-]+)", table, re.MULTILINE))
    assert offered and offered <= {name for param in load_command("serve").params for name in param.opts}


@pytest.mark.parametrize("name", COMMANDS)
def test_help(name):
    result = arc(name, "--help")
    assert result.exit_code == 0 and f"arc {name}" in result.stdout


def test_a_mistyped_command_gets_a_suggestion():
    result = arc("serv")
    assert result.exit_code == 2 and "serve" in result.stderr


@pytest.mark.parametrize(
    ("line", "offer"),
    [("arc do", "doctor"), ("arc serve --pa-cache-type f", "f8e4m3"), ("arc flags ARC_O", "ARC_OVERLAP")],
)
def test_completion(line, offer):
    assert "_ARC_COMPLETE" in arc("completion", "fish").stdout
    env = {"_ARC_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    assert arc(env=env).stdout == f"plain,{offer}\n"


@pytest.mark.parametrize(
    ("words", "redirection", "reason"),
    [
        ("--help", ">/dev/full", "No space left on device"),
        ("--version", ">&- <&-", "Bad file descriptor"),
        ("flags --json", ">/dev/full", "No space left on device"),
        ("completion fish", "", "Broken pipe"),
        (f"bench show {DOCS}/measurements/serving.json --markdown -", ">&-", "Bad file descriptor"),
    ],
)
def test_a_stdout_that_takes_nothing_is_one_line_and_a_failure(words, redirection, reason):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing) as unread:
        command = f"{sys.executable} -m arc {words} {redirection}"
        done = subprocess.run(command, shell=True, stdout=unread, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, f"Error: cannot write to stdout: {reason}\n")


def test_an_error_cannot_steer_the_terminal():
    assert "\\x1b]0;title\\x07" in arc("bench", "show", "\x1b]0;title\x07").stderr
