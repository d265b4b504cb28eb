"""Packed linears and experts against their references, which the `device` fixture does on every call."""

import pytest
import torch

from arc.kernels.experts import choose_experts, run_experts
from arc.kernels.narrow_linear import narrow_linear
from arc.kernels.packed_linear import packed_linear
from arc.kernels.weight_formats import Matrix, expand, pack_codes, pack_scales
from tests.kernels.conftest import TARGET, on_gpu_only


def random_matrix(rows, inputs, bits, dtype, device):
    if not bits:
        return Matrix((torch.randn(rows, inputs, device=device) / inputs**0.5).to(dtype))
    codes = torch.randint(2**bits, (rows, inputs), dtype=torch.uint8, device=device)
    scales = (torch.rand(rows, inputs // 128, device=device) + 0.5) / inputs**0.5
    if bits == 8:
        return Matrix(pack_codes(codes.masked_fill(codes % 128 == 127, 0), 8), scales[::128] / 100)
    zeros = torch.randint(16, scales.shape, dtype=torch.uint8, device=device)
    return Matrix(pack_codes(codes, 4), pack_scales(scales / 6, zeros).contiguous())


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    ("tokens", "rows", "inputs", "gated"),
    [
        (3, 128, 1024, True),
        *(on_gpu_only(n, 5120, 8192, False) for n in (1, 32, 50, 300, 600)),
        *(on_gpu_only(n, 19456, 2560, True) for n in (1, 130, 600)),
    ],
)
def test_packed_linear(device, half, bits, tokens, rows, inputs, gated):
    matrix = random_matrix(rows, inputs, bits, half, device)
    for dtype in {half, half if TARGET else torch.float16}:
        x = torch.randn(tokens, inputs, device=device).to(dtype)
        for _ in range(2):  # the second launch finds the counters as the first left them
            assert packed_linear(x, matrix, gated).shape == (tokens, rows // (1 + gated))


@pytest.mark.parametrize("bits", [8, 4])
def test_expanding_changes_no_value(device, bits):
    """Exactly, since a norm would hide a mistake in e4m3's subnormals."""
    matrix = random_matrix(128, 256, bits, None, device)
    expected, got = expand(matrix, torch.float32), expand.launch(matrix, torch.float32)
    assert TARGET in ("sm_80", "sm_90") or torch.equal(got, expected)


@pytest.mark.parametrize(
    ("tokens", "experts", "count", "hidden", "width", "bits", "limit", "dtype"),
    [
        (1, 16, 2, 128, 128, 8, None, None),
        (19, 4, 2, 40, 24, 0, 0.5, None),
        on_gpu_only(19, 4, 2, 40, 24, 0, 0.5, torch.float32),
        *(on_gpu_only(n, 128, 8, 2048, 768, b, None, None) for n in (1, 32, 300, 3000) for b in (0, 8)),
        on_gpu_only(40, 8, 2, 256, 128, 4, 1.0, torch.float16),
    ],
)
def test_experts(device, half, tokens, experts, count, hidden, width, bits, limit, dtype):
    dtype = dtype or half
    x, logits = (torch.randn(tokens, n, device=device).to(dtype) for n in (hidden, experts))
    logits[:, 1] += 9  # a crowded expert, which needs several blocks
    logits[:, 2] -= 9  # and an idle one
    chosen, weights = choose_experts(logits, count, limit is None)
    gate_up = random_matrix(experts * 2 * width, hidden, bits, dtype, device)
    down = random_matrix(experts * hidden, width, bits, dtype, device)
    assert run_experts(x, chosen, weights, gate_up, down, limit).abs().max() > 0.1


@pytest.mark.skipif(TARGET in ("sm_80", "sm_90"), reason="nothing runs")
def test_nans_still_choose_experts_that_exist(device, half):
    logits = torch.full((2, 6), -1, dtype=torch.int16, device=device).view(half)
    chosen, _ = choose_experts.launch(logits, 3, True)
    assert chosen.tolist() == [[0, 1, 2]] * 2


@pytest.mark.parametrize(
    ("tokens", "rows", "inputs"),
    [
        (2, 3, 200),
        (17, 72, 1056),
        on_gpu_only(1, 5120, 25600),
        on_gpu_only(32, 128, 2048),
        on_gpu_only(9, 2048, 16384),
    ],
)
def test_narrow_linear(device, half, tokens, rows, inputs):
    x, weight = (
        torch.randn(tokens, inputs, device=device).to(half),
        random_matrix(rows, inputs, 0, half, device).weight,
    )
    assert narrow_linear(x, weight).shape == (tokens, rows)
