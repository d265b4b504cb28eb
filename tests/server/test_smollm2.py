"""Real weights, through the openai client."""

import subprocess
import sys

import pytest

from tests.server.harness import ROOT, Server


@pytest.fixture(scope="module")
def smol(smollm2, tmp_path_factory):
    with Server(smollm2, "--pa-context-len", 2048, logs=tmp_path_factory.mktemp("smol")) as server:
        yield server.ready()


def test_a_streamed_answer_is_sensible(smol):
    _, content, _, _ = smol.chat_both_ways("What is the capital of France?", temperature=0, max_tokens=10)
    assert "Paris" in content


def test_sampled_answers_follow_their_schemas(smol):
    command = [sys.executable, ROOT / "scripts/schema_check.py", "--url", smol.url, "--answers", "8"]
    result = subprocess.run([*command, "--max-tokens", "40"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
