import json
import shutil

import pytest

from tests.chat import tiny_tokenizer


@pytest.fixture(scope="session")
def talker(tiny_qwen3, tmp_path_factory):
    """A tiny random model with a tokenizer and a chat template."""
    folder = tmp_path_factory.mktemp("talker")
    shutil.copytree(tiny_qwen3, folder, dirs_exist_ok=True)
    tiny_tokenizer.save(folder)
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": False}))
    return str(folder)
