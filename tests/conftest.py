import os

import pytest
import torch

from arc.testing import checkpoints


def pytest_collection_modifyitems(items):
    # By far the longest file goes first, so that under xdist no core idles while it ends.
    items.sort(key=lambda item: item.path.name != "test_without_gpu.py" or "KERNEL_TARGET" in os.environ)
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session")
def tiny_qwen3(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("tiny-qwen3"), "qwen3")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("tiny-llama"), "llama")


@pytest.fixture(scope="session")
def smollm2():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"
