import json

import pytest
from safetensors.torch import save_file

from arc.models.loading import checkpoint_tensors
from tests.deepseek4.support import TINY, random_model, write_with_transformers


@pytest.fixture(scope="session")
def tiny_v4(tmp_path_factory):
    return write_with_transformers(tmp_path_factory.mktemp("tiny-v4"))


@pytest.fixture(scope="session")
def tiny_v4_with_mtp(tmp_path_factory):
    """In float32, under the published names."""
    folder, tensors = tmp_path_factory.mktemp("tiny-v4-mtp"), checkpoint_tensors(random_model(mtp=True))
    save_file(
        {name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    (folder / "config.json").write_text(json.dumps(TINY))
    return folder
