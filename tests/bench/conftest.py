import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from click.testing import CliRunner

from arc.bench import record
from arc.cli import main
from tests.bench.fakes import Clock, FakeSessions

CONFIG = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "eos_token_id": 2,
}


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    path: Path

    @property
    def record(self):
        return record.load(self.path)

    @property
    def cells(self):
        return self.record.cells


@pytest.fixture(autouse=True)
def no_inherited_flags(monkeypatch):
    for name in [name for name in os.environ if name.startswith("ARC_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def model(tmp_path):
    """A folder with only a config.json, for dummy weights."""
    folder = tmp_path / "Tiny"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return str(folder)


@pytest.fixture
def arc(tmp_path):
    """Runs `arc bench` with just these arguments."""

    def run(*arguments, path=None):
        result = CliRunner().invoke(main, ["bench", *map(str, arguments)], catch_exceptions=False)
        return Outcome(result.exit_code, result.stdout, result.stderr, path)

    return run


@pytest.fixture
def bench(arc, model, tmp_path):
    """Runs `arc bench` on the tiny model, and keeps each run's record."""
    paths = (tmp_path / f"record-{index}.json" for index in range(100))

    def run(*arguments):
        path = next(paths)
        shared = ["-m", model, "--dummy-weights", "--device", "cpu", "--max-tokens", 20, "--json", path]
        return arc(*shared, *arguments, path=path)

    return run


@pytest.fixture
def fakes(monkeypatch):
    """Every arm gets a `FakeEngine`, and time is theirs, so each figure is known exactly."""
    sessions = FakeSessions(clock := Clock())
    monkeypatch.setattr("arc.bench.driver.run.open_session", sessions)
    for name in ("load.clock", "target.clock", "target.time"):
        monkeypatch.setattr(f"arc.bench.driver.{name}", clock)
    return sessions
