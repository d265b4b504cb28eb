from pathlib import Path

import pytest

from arc.testing import checkpoints
from arc.testing.conformance import Conformance


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return checkpoints.write(tmp_path_factory.mktemp("seed_oss"), "seed_oss")


class TestSeedOss(Conformance):
    pass
