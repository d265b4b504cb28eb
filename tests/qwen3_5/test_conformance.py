import pytest

from arc.testing.conformance import Conformance


class TestQwen35(Conformance):
    page_size = 64  # a hit needs a snapshot, and those lie between the state's blocks
    lengths = (1, 2, 65, 128, 200)
    can_draft = False

    @pytest.fixture(params=["dense", "mixture"])
    def checkpoint(self, request):
        return request.getfixturevalue(request.param)
