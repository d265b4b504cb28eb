import pytest
import torch

from arc.kernels.kv_quant.vectors import gather_packed, pack_vectors


@pytest.mark.parametrize("bits", [3, 4])
def test_packed_vectors(device, half, bits):
    x = (torch.randn(6, 512, device=device) * torch.logspace(-2, 1, 6, device=device)[:, None]).to(half)
    x[4] = 0
    slots = torch.tensor([[5, 0, 3, 3, -2], [1, 2, -1, 4, 0]], device=device)
    back = gather_packed(pack_vectors(x, bits), slots, bits, half).float()
    assert ((back - x[slots]).norm(dim=2) <= {3: 0.23, 4: 0.14}[bits] * x[slots].float().norm(dim=2)).all()
