import pytest

from tests.deepseek4.support import write_with_transformers


@pytest.fixture(scope="session")
def tiny_v4(tmp_path_factory):
    return write_with_transformers(tmp_path_factory.mktemp("tiny-v4"))
