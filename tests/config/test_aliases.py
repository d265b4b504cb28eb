"""Launch lines that were written for vLLM."""

import json
import shlex

import pytest

from arc.cli import load_command
from arc.cli.aliases import ALIASES, Means
from arc.cli.launch_line import LaunchLine
from tests.config.support import arc, model_folder


def served(line):
    """The values that `arc serve` gets from a line."""
    command = load_command("serve")
    return command.make_context("serve", LaunchLine(command, shlex.split(line)).words).params


@pytest.fixture(autouse=True)
def flags_are_restored(monkeypatch):
    for name in ("ARC_CUDA_GRAPHS", "ARC_OVERLAP"):
        monkeypatch.setenv(name, "")


@pytest.mark.parametrize(
    "theirs, ours",
    [
        ("a/b -tp 2 --max-num-seqs=8", "-m a/b --tp 2 --max-seqs 8"),
        ("a/b --enable-lora --lora-modules x=y z=w -tp 2", "-m a/b --lora x=y --lora z=w --tp 2"),
        ("""a/b --lora-modules '{"name": "x", "path": "y"}'""", "-m a/b --lora x=y"),
        ("--port 8000 a/b --max_model_len 32k", "-m a/b -p 8000 --max-seq-len 32000"),
        (
            "--model a/b --max-model-len 32K --max-num-batched-tokens 1.5k",
            "-m a/b --max-seq-len 32768 --max-step-tokens 1500",
        ),
        ("--max-model-len -1 --quantization awq -pp 1", ""),
        (
            "--gpu-memory-utilization 0.8 --kv-cache-dtype fp8",
            "--pa-memory-fraction 0.8 --pa-cache-type f8e4m3",
        ),
        ("--kv-cache-memory-bytes 2G --block-size 32", "--pa-memory-mb 2048 --pa-block-size 32"),
        ("--dtype half --no-enable-prefix-caching", "--dtype float16 --prefix-cache-n 0"),
        ("--quantization fp8", "--quantize fp8"),
        ("--load-format dummy --dtype=bfloat16", "--dummy-weights --dtype bfloat16"),
        ("a/b --served-model-name x y", "-m a/b --served-model-name x --served-model-name y"),
        (
            """--speculative-config '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'""",
            "--draft mtp --mtp-depth 2",
        ),
        ("""--speculative-config '{"model": "a/c"}'""", "--draft a/c"),
    ],
)
def test_a_line_of_vllms_means_a_line_of_arcs(theirs, ours):
    command = load_command("serve")
    assert served(theirs) == command.make_context("serve", shlex.split(ours)).params


def test_every_alias_names_options_that_exist_and_hides_none():
    options = {name for param in load_command("serve").params for name in param.opts}
    for alias in ALIASES:
        assert options & set(alias.names.split()) <= {"--dtype"}
        for meaning in (alias.meaning, *alias.by_value.values()):
            words = meaning.words.split() if isinstance(meaning, Means) else []
            assert {word.partition("=")[0] for word in words} <= options


@pytest.mark.parametrize(
    "name, line",
    [
        ("run", "-q hello --system --max-tokens 3 -"),
        ("run", "-m a -- --enforce-eager"),
        ("bench", "--isolate --arm 'a: --max-seqs 2' -m x"),
        ("bench", "show record.json --view full"),
        ("flags", "--explain ARC_OVERLAP"),
        ("serve", "-p8000 -ma/b --api-key -tp --seed -1"),
    ],
)
def test_arcs_own_lines_are_left_alone(name, line):
    assert LaunchLine(load_command(name), shlex.split(line)).words == shlex.split(line)


def test_what_is_not_needed_is_announced_and_a_flag_is_set(tmp_path):
    line = "--enable-auto-tool-choice --tool-call-parser hermes --trust-remote-code --enforce-eager --json"
    result = arc("flags", model_folder(tmp_path), "ARC_CUDA_GRAPHS", *line.split())
    assert result.stderr.count("does nothing") == 3 and "never runs a checkpoint's code" in result.stderr
    assert json.loads(result.stdout)[0]["requested"] is False


def test_all_that_cannot_be_honoured_is_refused_at_once():
    line = "a/b -pp 2 --rope-scaling a b --kv-cache-dtype fp8_e5m2 --max-model-len big --hf-token secret --x"
    result = arc("serve", *line.split())
    named = [line.split()[0].rstrip(":") for line in result.stderr.splitlines()[1:]]
    assert named == ["-pp", "--rope-scaling", "--kv-cache-dtype", "--max-model-len", "--hf-token", "--x"]
    assert result.exit_code == 2 and "with --tp" in result.stderr and "secret" not in result.stderr


@pytest.mark.parametrize(
    "line, words",
    [
        ("a/b -m c/d", "given twice"),
        ("a/b c/d", "given twice"),
        ("--served-model-name x a/b", "put the model before it"),
        ("a/b --max-num-seqs", "needs a value"),
        ("a/b --max-seq 8", "No such option"),
    ],
)
def test_a_line_with_no_clear_meaning_is_wrong_usage(line, words):
    result = arc("serve", *line.split())
    assert result.exit_code == 2 and words in result.stderr
