import json
import shutil

import pytest

from arc.testing.adapters import write_adapters
from tests.chat import tiny_tokenizer


@pytest.fixture(scope="package")
def base(tiny_qwen3, tmp_path_factory):
    """A tiny random model with a tokenizer and a chat template."""
    folder = shutil.copytree(tiny_qwen3, tmp_path_factory.mktemp("lora") / "base")
    tiny_tokenizer.save(folder)
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": False}))
    return folder


@pytest.fixture(scope="package")
def adapters(base):
    pytest.importorskip("peft")
    return write_adapters(base.parent, base)
