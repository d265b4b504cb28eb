import pytest

from tests.qwen3_5.support import write


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    return write(tmp_path_factory.mktemp("qwen3_5"))


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    return write(tmp_path_factory.mktemp("qwen3_5_moe"), mixture=True)
