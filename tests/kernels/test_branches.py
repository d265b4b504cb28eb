import pytest
import torch

from arc.kernels import branches
from arc.kernels.branches import Branch, stream_number
from arc.kernels.gemm.narrow_linear import narrow_linear


def test_a_branch_gives_its_result(device):
    x = torch.ones(3, 2, device=device)
    branch = Branch(lambda x, factor: (x * factor, stream_number()), x, 2)
    result, number = branch.join()
    assert result.tolist() == [[2, 2]] * 3 and bool(number) == x.is_cuda and stream_number() == 0


@pytest.mark.gpu
def test_split_products_side_by_side_give_the_bits_that_they_give_in_turn(monkeypatch):
    x = torch.randn(2, 8192, device="cuda", dtype=torch.bfloat16)
    weights = torch.randn(6, 256, 8192, device="cuda", dtype=torch.bfloat16)

    def products():
        started = [Branch(narrow_linear, x + 0, weight) for weight in weights[1:]]
        return torch.stack([narrow_linear(x, weights[0]), *(each.join() for each in started)])

    with monkeypatch.context() as patch:
        patch.setattr(branches, "MAX_TOKENS", 0)
        expected = products()
    graph = torch.cuda.CUDAGraph()  # only a replay launches them fast enough to overlap
    with torch.cuda.graph(graph):
        result = products()
    for _ in range(20):
        graph.replay()
        assert torch.equal(result, expected)
