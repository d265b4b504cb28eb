import pytest

from arc.testing.conformance import Conformance


class TestDeepseekV4(Conformance):
    page_size = 128
    can_draft = False

    @pytest.fixture
    def checkpoint(self, tiny_v4):
        return tiny_v4

    @pytest.mark.parametrize(("pin", "prefix_cache_n"), [("0", None), ("1", None), ("0", 0)])
    def test_preemption(self, run, pin, prefix_cache_n):
        """The suite's own prompts leave too much room in pages of this size."""
        options = {"pa_context_len": 11 * 128, "prefix_cache_n": prefix_cache_n}
        flags = {"ARC_V4_XS_PIN_WINDOW": pin}
        assert run(lengths=(250, 253, 254, 255), flags=flags, **options).preemptions
