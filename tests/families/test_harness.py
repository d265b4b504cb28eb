import pytest
import torch

from arc.testing.harness import kl


@pytest.mark.parametrize(("logprob", "left_out"), [(-9.0, True), (torch.nan, False), (-torch.inf, False)])
def test_only_a_finite_divergence_is_left_out_as_one_of_the_worst(logprob, left_out):
    reference = torch.zeros(20, 8).log_softmax(-1)
    other = reference.clone()
    other[3, 0] = logprob
    assert not kl(reference, other) < 0.01
    assert (kl(reference, other, without_worst=0.1) < 0.01) == left_out
