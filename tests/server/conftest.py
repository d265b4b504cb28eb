import json
import warnings
from contextlib import ExitStack

import pytest

from tests.server.harness import Server, model_folder


@pytest.fixture(autouse=True)
def completions_are_not_deprecated_here():
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)  # the openai client's view of them


@pytest.fixture(scope="package")
def scripted(tmp_path_factory):
    """Four sequences at a time and four in the queue, from an engine that says what it is told to."""
    folder = model_folder(tmp_path_factory.mktemp("scripted"))
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "top_k": 20}))
    options = ["--max-seqs", 4, "--max-queue", 4, "--log-interval", 0.2]
    with Server(folder, *options, logs=folder, scripted=True) as server:
        yield server.ready()


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    """The real engine, with random weights and a cache for two sequences of 256 tokens."""
    folder = model_folder(tmp_path_factory.mktemp("tiny"))
    options = ["--max-seqs", 8, "--max-queue", 8, "--max-seq-len", 320, "--pa-context-len", 512]
    with Server(folder, "--dummy-weights", "--pa-block-size", 16, *options, logs=folder) as server:
        yield server.ready()


@pytest.fixture
def launch(tmp_path):
    """Starts a server of the test's own, by default on the scripted engine."""
    model_folder(tmp_path)
    with ExitStack() as stack:
        yield lambda *options, model=tmp_path, scripted=True, **how: stack.enter_context(
            Server(model, *options, logs=tmp_path, scripted=scripted, **how)
        )
