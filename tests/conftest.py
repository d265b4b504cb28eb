import signal

import pytest
import torch

from arc.testing import checkpoints
from tests import flag_marks


def pytest_configure(config):
    config.pluginmanager.register(flag_marks)
    # A script starts a background job with SIGINT ignored. Every process of a test would inherit that.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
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
