"""Quantised linears, experts and adapters. The `device` fixture compares every call with its reference."""

import pytest
import torch

from arc.kernels.dispatch import is_hopper
from arc.kernels.formats.fp8_inputs import round_inputs
from arc.kernels.formats.rotate_inputs import rotate_inputs
from arc.kernels.formats.weight_codes import dequantise
from arc.kernels.formats.weight_layout import Matrix, interleave_codes, interleave_scales
from arc.kernels.gemm import cublas
from arc.kernels.gemm.activation import silu_gate
from arc.kernels.gemm.linear import linear
from arc.kernels.gemm.lora import Lora, TokenGroups, add_lora
from arc.kernels.gemm.narrow_linear import narrow_linear
from arc.kernels.gemm.quant_linear import diagonal_linear, quant_linear
from arc.kernels.gemm.segmented_linear import segmented_linear
from arc.kernels.moe.experts import Mixture, choose_experts, run_experts
from arc.kernels.norm import add_rms_norm, add_rms_norm_fp8
from arc.layers.lora import AdapterPool, PackedAdapter
from arc.types.layouts import BITS, INT4_GROUPS, ROW_MAJOR
from tests.kernels.conftest import KERNELS_RUN, TARGET, needs_fp8_arithmetic, on_gpu_only


def random_matrix(rows, inputs, layout, dtype, device):
    if not layout:
        return Matrix((torch.randn(rows, inputs, device=device) / inputs**0.5).to(dtype))
    codes = torch.randint(2 ** BITS[layout], (rows, inputs), dtype=torch.uint8, device=device)
    padding = 0 if layout in ROW_MAJOR else -inputs % 128
    groups = (inputs + padding) // INT4_GROUPS.get(layout, 128)
    scales = (torch.rand(rows, groups, device=device) + 0.5) / inputs**0.5
    if BITS[layout] == 8:
        codes = codes.masked_fill(codes % 128 == 127, 0)
        if layout == "fp8_groups":
            return Matrix(interleave_codes(codes, 8), interleave_scales(scales / 100), layout, padding)
        by_row = (torch.rand(rows, 1, device=device) + 0.5) / inputs**0.5
        scales = (by_row if layout.endswith("rows") else scales[::128]) / 100
        return Matrix(interleave_codes(codes, 8) if layout == "fp8" else codes, scales, layout)
    if layout in INT4_GROUPS:
        scales = (scales / 6).view(torch.int32) & -16 | torch.randint_like(scales, 16, dtype=torch.int32)
    elif layout == "nvfp4":
        blocks = torch.randint(127, (rows, 8 * groups), dtype=torch.uint8, device=device)
        scales = torch.cat([blocks.view(torch.int32), (scales[:, :1] / 300).view(torch.int32)], 1)
    elif layout == "mxfp4":
        exponents = torch.randint(118, 124, (rows, inputs // 32), dtype=torch.uint8, device=device)
        scales = exponents.view(torch.int32)
    else:
        scales = scales.bfloat16()
    return Matrix(interleave_codes(codes, BITS[layout]), interleave_scales(scales), layout, padding)


@pytest.mark.parametrize("layout", ["fp8", "int4g128", "nvfp4", *ROW_MAJOR])
@pytest.mark.parametrize(
    ("tokens", "rows", "inputs", "gated"),
    [
        (3, 128, 1024, True),
        *(on_gpu_only(n, 5120, 8192, False) for n in (1, 32, 50, 300, 600)),
        *(on_gpu_only(n, 19456, 2560, True) for n in (1, 130, 600)),
    ],
)
def test_quant_linear(device, half, layout, tokens, rows, inputs, gated):
    needs_fp8_arithmetic(layout)
    matrix = random_matrix(rows, inputs, layout, half, device)
    for dtype in {half, half if TARGET else torch.float16}:
        x = torch.randn(tokens, inputs, device=device).to(dtype)
        for _ in range(2):  # the second launch finds the counters as the first left them
            assert quant_linear(x, matrix, gated).shape == (tokens, rows // (1 + gated))


@pytest.mark.parametrize(
    ("tokens", "rows", "inputs", "gated", "layout"),
    [
        (3, 96, 192, True, "int4g64"),
        (3, 80, 1056, False, "int4g32"),
        (3, 80, 144, False, "fp8_groups"),
        *(on_gpu_only(n, 2816, 2112, False, layout) for n in (1, 200) for layout in ("nvfp4", "int4g32")),
    ],
)
def test_sides_that_are_not_multiples_of_128(device, half, tokens, rows, inputs, gated, layout):
    matrix = random_matrix(rows, inputs, layout, half, device)
    x = torch.full((tokens + 1, inputs), torch.nan, device=device).to(half)  # so that reading too far shows
    assert quant_linear(x[:tokens].normal_(), matrix, gated).isfinite().all()
    assert dequantise(matrix, half).shape == (rows, inputs)


@pytest.mark.parametrize(
    ("tokens", "rows", "inputs", "blocks"),
    [(3, 256, 128, 2), *(on_gpu_only(n, 8192, 4096, 8) for n in (1, 32, 128, 600))],
)
@pytest.mark.parametrize("layout", ["fp8", "w8a8_blocks"])
def test_diagonal_linear(device, half, layout, tokens, rows, inputs, blocks):
    needs_fp8_arithmetic(layout)
    x = torch.randn(tokens, blocks * inputs, device=device).to(half)
    assert diagonal_linear(x, random_matrix(rows, inputs, layout, half, device)).shape == (tokens, rows)


@pytest.mark.parametrize("layout", ["fp8_rows", "w8a8_rows"])
def test_a_scale_for_each_row_allows_any_sides(device, half, layout):
    needs_fp8_arithmetic(layout)
    x = torch.randn(2, 176, device=device).to(half)
    assert quant_linear(x, random_matrix(72, 176, layout, half, device)).shape == (2, 72)


@pytest.mark.parametrize(("width", "group"), [(2304, 128), (576, 576), on_gpu_only(12288, 12288)])
def test_rounding_inputs(device, half, width, group):
    x = torch.randn(3, width, device=device).to(half)
    x[1] = 0
    rounded = round_inputs(x, group)
    assert torch.equal(rounded.codes, round_inputs.reference(x, group).codes)
    assert 0.01 < (rounded.widen() - x).norm() / x.float().norm() < 0.04
    assert round_inputs(x.repeat(1, 2), group, True, 0.5).widen().abs().max() < 0.2
    assert add_rms_norm_fp8(x, x, x[0], 1e-6, group)[0].scales.shape == (width // group, 3)
    kept, _ = add_rms_norm_fp8(x, x, x[0], 1e-6, group, keep=True)
    assert torch.equal(kept.source, add_rms_norm(x, x, x[0], 1e-6)[0])
    assert torch.equal(kept.codes, round_inputs(kept.source, group).codes)


@pytest.mark.skipif(not KERNELS_RUN, reason="nothing runs")
def test_rounding_hides_no_nan(device, half):
    x = torch.ones(2, 256, device=device).to(half)
    x[1, 200] = torch.nan
    assert round_inputs.launch(x, 128).scales.isnan().tolist() == [[False, False], [False, True]]


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [None, "fp8", "int4g128", "int4g32", "nvfp4", *ROW_MAJOR])
@pytest.mark.parametrize(
    ("rows", "inputs", "gated"), [(1024, 4096, False), (12288, 2048, True), (17408, 1024, True)]
)
def test_a_token_has_the_same_bits_at_every_size(layout, rows, inputs, gated):
    needs_fp8_arithmetic(layout)
    matrix, x = random_matrix(rows, inputs, layout, torch.bfloat16, "cuda"), torch.randn(2304, inputs)
    x, sizes = x.to("cuda", torch.bfloat16), (1, 24, 32, 64, 128, 256, 640, 2304)
    cublas.compare(matrix, sizes, x.dtype)
    results = [
        quant_linear(x[:n], matrix, gated) if layout else linear(x[:n], matrix.weight, gated) for n in sizes
    ]
    assert [len(each) for each in results if not torch.equal(each, results[-1][: len(each)])] == []


@pytest.mark.gpu
def test_a_diagonal_has_the_same_bits_from_cublas():
    if not is_hopper():
        pytest.skip("cuBLAS takes block scales only on Hopper")
    matrix = random_matrix(8192, 4096, "w8a8_blocks", torch.bfloat16, "cuda")
    x = torch.randn(4096, 8 * 4096, dtype=torch.bfloat16, device="cuda")
    cublas.compare(matrix, [len(x)], x.dtype, diagonal=8)
    assert cublas.serves(cublas.Product(len(x), 8192, 4096, x.dtype, 128, 8))
    assert torch.equal(diagonal_linear(x, matrix)[:600], diagonal_linear(x[:600], matrix))


@pytest.mark.skipif(TARGET not in (None, "interpreter", "reference", "sm_90"), reason="only Hopper takes it")
@pytest.mark.parametrize(("tokens", "rows", "inputs"), [(130, 144, 600), on_gpu_only(2300, 2816, 2112)])
def test_segmented_linear(device, half, tokens, rows, inputs):
    if not TARGET and not is_hopper():
        pytest.skip("only Hopper takes it")
    x, weight = (torch.randn(n, inputs, device=device).to(half) for n in (tokens, rows))
    assert segmented_linear(x, weight, 3).shape == (tokens, rows)


def test_a_limited_gate_and_rotated_inputs(device, half):
    x = torch.randn(3, 384, device=device).to(half)
    assert silu_gate(x, 0.5).abs().max() < 0.2 < silu_gate(x).abs().max()
    levels, scales = rotate_inputs(x)
    torch.testing.assert_close(levels.float().norm(dim=1) * scales, x.float().norm(dim=1), rtol=0.01, atol=0)


@pytest.mark.parametrize("layout", ["fp8", "int4g128", "int4g32", "nvfp4", "mxfp4"])
def test_dequantising_changes_no_value(device, layout):
    """Exactly, since a norm would hide a mistake in e4m3's subnormals."""
    matrix = random_matrix(128, 256, layout, None, device)
    assert torch.equal(dequantise(matrix, torch.float32), dequantise.reference(matrix, torch.float32))


@pytest.mark.parametrize(
    ("tokens", "experts", "count", "hidden", "width", "layout", "limit", "dtype"),
    [
        *((1, 25, 3, 128, 128, layout, None, None) for layout in ("fp8", "mxfp4", "rotated2", "trellis2")),
        *((3, 4, 2, 128, 256, layout, None, None) for layout in ("w8a8_blocks", "w8a8_rows")),
        *((3, 4, 3, 256, 128, layout, 0.5, None) for layout in ("rotated3", "trellis3")),
        (19, 4, 2, 40, 24, None, 0.5, None),
        on_gpu_only(19, 4, 2, 40, 24, None, 0.5, torch.float32),
        on_gpu_only(19, 4, 2, 128, 128, "rotated3", 0.5, torch.float32),
        *(
            on_gpu_only(n, 128, 8, 2048, 768, p, None, None)
            for n in (1, 32, 300, 3000)
            for p in (None, "fp8", "w8a8_blocks")
        ),
        on_gpu_only(40, 8, 2, 256, 128, "int4g128", 1.0, torch.float16),
        (3, 4, 3, 144, 48, "nvfp4", None, None),
        *(on_gpu_only(n, 128, 8, 2816, 704, p, None, None) for n in (1, 300) for p in ("nvfp4", "int4g32")),
        *(
            on_gpu_only(n, 64, 6, 4096, 2048, layout, 10.0, None)
            for n in (1, 8, 32, 200, 2000)
            for layout in ("mxfp4", "rotated3", "rotated2", "trellis3", "trellis2")
        ),
    ],
)
def test_experts(device, half, tokens, experts, count, hidden, width, layout, limit, dtype):
    needs_fp8_arithmetic(layout)
    dtype = dtype or half
    x, logits = (torch.randn(tokens, n, device=device).to(dtype) for n in (hidden, experts))
    logits[:, 1] += 9  # a crowded expert, which needs several blocks
    logits[:, 2] -= 9  # an idle one
    logits[0, -1] = logits[0, 1]  # and the last, which stands for another rank's
    chosen, weights = choose_experts(logits, count, limit is None)
    used = torch.zeros(experts - 1, dtype=torch.int8, device=device)
    gate_up = random_matrix(len(used) * 2 * width, hidden, layout, dtype, device)
    down = random_matrix(len(used) * hidden, width, layout, dtype, device)
    plus = None if limit is None else x / 100
    if gate_up.input_group and tokens % 2:  # as a norm gives them
        x = round_inputs(x, gate_up.input_group)._replace(source=x)
    assert run_experts(x, chosen, weights, Mixture(gate_up, down, limit, used), plus).abs().max() > 0.1
    assert used.nonzero()[:, 0].tolist() == chosen.unique().tolist()[:-1]


@pytest.mark.parametrize(
    ("tokens", "experts", "count", "hidden", "width"),
    [(5, 4, 2, 64, 32), *(on_gpu_only(n, 128, 8, 2816, 704) for n in (1, 32, 3000))],
)
def test_experts_gated_by_gelu(device, half, tokens, experts, count, hidden, width):
    x, logits = (torch.randn(tokens, n, device=device).to(half) for n in (hidden, experts))
    gate_up = random_matrix(experts * 2 * width, hidden, None, half, device)
    down = random_matrix(experts * hidden, width, None, half, device)
    mixture = Mixture(gate_up, down, None, torch.zeros(experts, dtype=torch.int8, device=device), gelu=True)
    routes = choose_experts(logits, count, True)
    with_silu = run_experts.reference(x, *routes, mixture._replace(gelu=False))
    assert (run_experts(x, *routes, mixture) - with_silu).norm() > 0.05 * with_silu.norm()


@pytest.mark.skipif(not KERNELS_RUN, reason="nothing runs")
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
        random_matrix(rows, inputs, None, half, device).weight,
    )
    assert narrow_linear(x, weight).shape == (tokens, rows)


def random_lora(inputs, widths, ranks, dtype, device):
    """Slot n + 1 has an adapter of `ranks[n]`. The second lacks the first part."""
    adapters = {}
    for index, rank in enumerate(ranks):
        pairs = {
            part: (torch.randn(rank, inputs) / inputs**0.5, torch.randn(width, rank) / rank**0.5)
            for part, width in enumerate(widths)
            if (index, part) != (1, 1)
        }
        adapters[index] = PackedAdapter.of(pairs, len(widths), dtype, pinned=False)
    pool = AdapterPool(adapters, len(ranks), device)
    pool.weights.fill_(torch.nan)  # what an earlier adapter left must not be read
    for index in adapters:
        pool.load(index + 1, index)
    return Lora(pool.weights.flatten(), pool.table, widths, max(ranks))


QWEN3_8B = [(4096, (4096, 1024, 1024), False), (4096, (12288, 12288), True), (12288, (4096,), False)]


@pytest.mark.parametrize(
    ("tokens", "inputs", "widths", "gated", "ranks", "dtype"),
    [
        (30, 1100, (136, 3, 40), False, (5, 16), None),
        (260, 128, (72, 72), True, (70, 8), None),
        on_gpu_only(40, 200, (72, 72), True, (20, 8, 1), torch.float32),
        *(
            on_gpu_only(tokens, *shape, ranks, None)
            for tokens, ranks in ((1, (16,)), (32, (16,) * 8), (200, (256, 8, 64)), (8192, (16, 32, 4)))
            for shape in QWEN3_8B
        ),
    ],
)
def test_lora(device, half, tokens, inputs, widths, gated, ranks, dtype):
    dtype = dtype or half
    lora = random_lora(inputs, widths, ranks, dtype, device)
    x, y = (torch.randn(tokens, n, device=device).to(dtype) for n in (inputs, sum(widths)))
    slots = torch.randint(len(ranks) + 1, (tokens,), device=device)
    slots[::2] = 1  # a crowded adapter, which needs several blocks
    plain = silu_gate.reference(y) if gated else y.clone()
    changed = (add_lora(x, y, lora, TokenGroups.of(slots, len(ranks)), gated) - plain).abs().amax(1) > 0.2
    assert torch.equal(changed, slots > 0)


@pytest.mark.gpu
@pytest.mark.skipif(bool(TARGET), reason="only a GPU shows the order of its sums, or a race")
@pytest.mark.parametrize("ranks", [(16,) * 8, (256, 8, 64)])
@pytest.mark.parametrize(("inputs", "widths", "gated"), QWEN3_8B)
def test_an_adapter_gives_a_token_the_same_bits_in_any_batch(inputs, widths, gated, ranks):
    lora = random_lora(inputs, widths, ranks, torch.bfloat16, "cuda")
    weight = random_matrix(sum(widths), inputs, None, torch.bfloat16, "cuda").weight
    x = torch.randn(20000, inputs, device="cuda").bfloat16()
    slots = torch.randint(len(ranks) + 1, (len(x),), device="cuda")

    def project(tokens):
        groups = TokenGroups.of(slots[:tokens], len(ranks))
        return add_lora(x[:tokens], linear(x[:tokens], weight), lora, groups, gated)

    whole, plain = project(len(x)), linear(x, weight, gated)
    assert torch.equal((whole != plain).any(1), slots > 0)
    for tokens in (1, 7, 32, 33, 256, 257, 2048):
        assert torch.equal(project(tokens), whole[:tokens]), tokens
