"""Llama and Qwen3, plain and quantised, through the conformance suite."""

import pytest

from arc.testing import checkpoints
from arc.testing.conformance import Conformance

SLIDING = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
MIXTURE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "norm_topk_prob": True}


class TestLlama(Conformance):
    @pytest.fixture
    def checkpoint(self, tiny_llama):
        return tiny_llama


class TestSlidingQwen3(Conformance):
    @pytest.fixture(scope="class")
    @classmethod
    def checkpoint(cls, tmp_path_factory):
        return checkpoints.write(tmp_path_factory.mktemp("sliding"), "qwen3", **SLIDING)


class TestQwen3Mixture(Conformance):
    """Its middle layer is dense."""

    @pytest.fixture(scope="class")
    @classmethod
    def checkpoint(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("mixture")
        return checkpoints.write(folder, "qwen3_moe", num_hidden_layers=3, mlp_only_layers=[1], **MIXTURE)
