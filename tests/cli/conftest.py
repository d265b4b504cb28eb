import json
import shutil

import pytest

from arc import LLM
from arc.system.logs import configure_logging
from tests.chat import tiny_tokenizer
from tests.config.support import arc


@pytest.fixture(autouse=True)
def logging_as_usual():
    yield
    configure_logging()  # or one test's --quiet would reach the next


@pytest.fixture(scope="session")
def talker(tiny_qwen3, tmp_path_factory):
    """A tiny random model with a tokenizer and a chat template."""
    folder = tmp_path_factory.mktemp("talker")
    shutil.copytree(tiny_qwen3, folder, dirs_exist_ok=True)
    tiny_tokenizer.save(folder)
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": False}))
    return str(folder)


@pytest.fixture(scope="module")
def llm(talker):
    with LLM(talker, max_seqs=2, device="cpu") as llm:
        yield llm


@pytest.fixture
def run(talker):
    return lambda *arguments, **keywords: arc("run", "-m", talker, "--device", "cpu", *arguments, **keywords)
