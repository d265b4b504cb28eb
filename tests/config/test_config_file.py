import json
import os

import pytest

from arc.cli import load_command
from tests.config.support import arc

SAMPLE = 'max-seqs = 4\npa-cache-type = "f8e4m3"\ndummy-weights = true\n\n[flags]\nARC_OVERLAP = false\n'


@pytest.fixture
def file(tmp_path):
    def file(content):
        path = tmp_path / "arc.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return file


def given(result):
    """The rows of the tables that `arc flags` prints, by their first cell."""
    assert result.exit_code == 0, result.stderr
    return {words[0]: words[1:] for words in map(str.split, result.stdout.splitlines()) if words}


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE,
        "\ufeff\r\n" + SAMPLE.replace("\n", "\r\n"),
        SAMPLE.encode("utf-16"),
        SAMPLE.encode("utf-16-le"),
        SAMPLE.replace("-", "_"),
        SAMPLE.replace("true", '"True"').replace("false", '"off"').replace("= 4", '= "4"'),
        SAMPLE.replace("ARC_OVERLAP = false", "overlap = 0"),
        SAMPLE.replace("[flags]", ""),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(file, content):
    rows = given(arc("flags", "--config", file(content)))
    assert rows["--max-seqs"] == ["4", "file"]
    assert rows["--pa-cache-type"] == ["f8e4m3", "file"]
    assert rows["--dummy-weights"] == ["on", "file"]
    assert rows["ARC_OVERLAP"][:4] == ["on", "off", "off", "file"]


def test_the_command_line_and_the_environment_beat_the_file(file):
    path = file("pa-memory-mb = 64\n" + SAMPLE)
    typed = ("--max-seqs", 2, "--pa-context-len", 512, "--no-dummy-weights")
    rows = given(arc("flags", *typed, "--config", path, env={"ARC_OVERLAP": "1"}))
    assert rows["--max-seqs"] == ["2", "command", "line"]
    assert rows["--dummy-weights"][0] == "off"
    assert "--pa-memory-mb" not in rows
    assert rows["ARC_OVERLAP"][2:4] == ["on", "environment"]


def test_an_option_may_need_another_of_the_file(file):
    path = file('[bench]\ndraft = "ngram"\nsimulated-acceptance = 0.7\n[convert]\nexpert-bits = 3\n')
    assert load_command("convert").make_context("convert", ["x", "--config", path]).params["expert_bits"] == 3


def test_one_file_serves_every_command(file, monkeypatch):
    monkeypatch.delenv("ARC_API_KEY", raising=False)
    path = file(
        "port = 8000\nmax-seqs = 4\n[serve]\nmax-seqs = 8\nprice-prompt = 0.0000002\n"
        'datacenter = ["US", "DE"]\n[wait]\ntimeout = 5\n'
    )
    serve = load_command("serve").make_context("serve", ["--config", path]).params
    assert (serve["port"], serve["max_seqs"]) == (8000, 8)
    assert (serve["price_prompt"], serve["datacenter"]) == ("0.0000002", ("US", "DE"))
    wait = load_command("wait").make_context("wait", ["--config", path]).params
    assert (wait["port"], wait["timeout"]) == (8000, 5)
    flags = arc("flags", "--json", "--config", path)
    assert json.loads(flags.stdout) and not flags.stderr
    assert "port is for arc serve" in arc("doctor", "-m", os.path.dirname(path), "--config", path).stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\nmax-seq = 4", "line 2: max-seq is not an option; did you mean max-seqs?"),
        ("overlap = false", "the flag is written ARC_OVERLAP"),
        ("[flags]\nARC_OVERLPA = 1", "line 2: ARC_OVERLPA is not a flag; did you mean ARC_OVERLAP?"),
        ("[flags]\nport = 1", "options go above"),
        ('[flags]\nARC_OVERLAP = "maybe"', "line 2: ARC_OVERLAP is set to 'maybe'"),
        ("[serv]\nport = 1", "line 1: [serv] is not a command; did you mean serve?"),
        ("[serve]\nprot = 1", "line 2: prot is not an option of arc serve; did you mean port?"),
        ("max-seqs = 1.5", "line 1: max-seqs: '1.5' is not a valid integer"),
        ("max-seqs = 0", "line 1: max-seqs"),
        ("max-seqs = true", "line 1: max-seqs: it takes a value"),
        ("max-seqs = 1\nmax_seqs = 2", "line 2: max_seqs is set twice"),
        ("\ndevice = cpu", "line 2"),
        ("max-seqs =\u00a04", "no-break space"),
        (b"\n# caf\xe9\n", "line 2: this is not UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_line(file, content, message):
    result = arc("flags", "--config", file(content))
    assert result.exit_code == 2
    assert message in result.stderr
