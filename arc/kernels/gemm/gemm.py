"""The general GEMM: M tokens times a `Matrix` of N rows by K.

The weights are the tensor cores' left operand, whose tiles are 16 or 64 rows tall, so that few tokens waste
little. It is tested through `linear`, `quant_linear`, `narrow_linear` and `run_experts`.

A token's bits depend only on the order of its sum, so tiles may follow the batch. That order is fixed by the
matrix: K is cut into segments, each is summed in order, and then so are they.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.attention import slots
from arc.kernels.branches import STREAMS, stream_number
from arc.kernels.compiling import SlowToCompile
from arc.kernels.dispatch import dependent_launch, pdl_launch_dependents, pdl_wait, prefetch
from arc.kernels.formats.fp8_inputs import Fp8Inputs, round_inputs
from arc.kernels.formats.rotate_inputs import rotate_inputs
from arc.kernels.formats.trellis import pair_steps
from arc.kernels.formats.weight_codes import (
    GROUP,
    STRIP,
    is_scaled,
    is_trellis,
    level_unit,
    load_group,
    load_rotated_group,
)
from arc.kernels.formats.weight_layout import Matrix
from arc.kernels.gemm.activation import swiglu
from arc.kernels.gemm.routes import Routes
from arc.kernels.gemm.skinny_fp8 import skinny_fp8
from arc.kernels.gemm.tiling import MULTIPROCESSORS, Tiling, dense_tiling, has_skinny_kernel, is_skinny

PROGRAMS = 2 * MULTIPROCESSORS
BAND = tl.constexpr(2048)  # tokens that meet all the weights before the next do, so that they stay in L2


@triton.jit
def _tile_rows(tile: tl.tensor, COUNT: tl.constexpr, N: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """A tile's rows or strips, of which the matrix has N. If gated, half are gates and half their ups."""
    i = tl.arange(0, COUNT)
    if GATED:
        return (tile * (COUNT // 2) + i % (COUNT // 2)) % N + i // (COUNT // 2) * N
    return (tile * COUNT + i) % N


@triton.jit
def _segment_start(
    segment: tl.tensor, K: tl.constexpr, SEGMENTS: tl.constexpr, UNIT: tl.constexpr
) -> tl.tensor:
    """Where a segment starts, in units of so many inputs. It is always on a group's edge."""
    return tl.cdiv(tl.minimum(segment * triton.cdiv(K, GROUP) // SEGMENTS * GROUP, K), UNIT)


@triton.jit
def _sum_segment(
    Inputs: tl.tensor, XScales: tl.tensor, tokens: int, mask: tl.tensor, Weight: tl.tensor, Scales: tl.tensor,
    rows: tl.tensor, segment: tl.tensor, K: tl.constexpr, LAYOUT: tl.constexpr, BITS: tl.constexpr,
    SEGMENTS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, NUM_STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    first = _segment_start(segment, K, SEGMENTS, BLOCK_K)
    end = _segment_start(segment + 1, K, SEGMENTS, BLOCK_K)
    BLOCK_M: tl.constexpr = mask.shape[0]
    GROUPS: tl.constexpr = triton.cdiv(K, GROUP)
    # A thread has two of the left operand's rows but a quarter of the right's, and loads the scale of each.
    TOKENS_LEFT: tl.constexpr = LAYOUT == "w8a8_blocks" and BLOCK_M >= 64
    acc = tl.zeros([BLOCK_M, BLOCK_N] if TOKENS_LEFT else [BLOCK_N, BLOCK_M], tl.float32)
    for k_block in tl.range(first, end, num_stages=NUM_STAGES):  # named here, it covers the scales' loads too
        if BITS:
            for i in tl.static_range(BLOCK_K // GROUP):
                group = k_block * (BLOCK_K // GROUP) + i
                k = tl.arange(0, GROUP)[None, :]
                k_mask = k >= 0 if K == GROUPS * GROUP else group * GROUP + k < K
                x = tl.trans(tl.load(Inputs + group * GROUP, mask[:, None] & k_mask, 0))
                if x.dtype == tl.int8:
                    values, scales = load_rotated_group(Weight, Scales, rows, group, GROUPS, LAYOUT, BITS)
                    if is_trellis(LAYOUT) and BLOCK_M < 16:
                        values, x = pair_steps(values), tl.trans(pair_steps(tl.trans(x)))
                    acc += tl.dot(values, x, out_dtype=tl.int32).to(tl.float32) * scales[:, None]
                else:
                    values, scales = load_group(Weight, Scales, rows, group, GROUPS, LAYOUT, x.dtype)
                    if is_scaled(LAYOUT, x.dtype):
                        acc = tl.dot(values, x, acc, input_precision="ieee")
                    else:
                        acc += tl.dot(values, x, input_precision="ieee") * scales[:, None]
        elif LAYOUT == "w8a8_blocks":
            for i in tl.static_range(BLOCK_K // GROUP):
                group = k_block * (BLOCK_K // GROUP) + i
                x = tl.load(Inputs + group * GROUP, mask[:, None], 0.0)
                Rows = Weight + rows[:, None].to(tl.int64) * K + tl.arange(0, GROUP)[None, :]
                values = tl.load(Rows + group * GROUP)
                scales = tl.load(XScales + group * tokens, mask, 0.0) * tl.load(Scales + group, mask, 0.0)
                if TOKENS_LEFT:
                    acc += tl.dot(x, tl.trans(values)) * scales[:, None]
                else:
                    acc += tl.dot(values, tl.trans(x)) * scales[None, :]
        else:
            k = tl.arange(0, BLOCK_K)[None, :]
            k_mask = k >= 0 if K % BLOCK_K == 0 else k_block * BLOCK_K + k < K
            x = tl.trans(tl.load(Inputs + k_block * BLOCK_K, mask[:, None] & k_mask, 0.0))
            Rows = Weight + rows[:, None].to(tl.int64) * K + k_block * BLOCK_K + k
            values = slots.load(Rows, k_mask, x.dtype) if LAYOUT == "fp8_rows" else tl.load(Rows, k_mask, 0.0)
            acc = tl.dot(values, x, acc, input_precision="ieee")
    return tl.trans(acc) if TOKENS_LEFT else acc


@SlowToCompile
@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["Experts"])
def _gemm(
    X: tl.tensor, XScales: tl.tensor, Weight: tl.tensor, Scales: tl.tensor, Out: tl.tensor,
    Experts: tl.tensor, Spans: tl.tensor, Order: tl.tensor, Partials: tl.tensor, Arrivals: tl.tensor,
    tokens: int, N: tl.constexpr, K: tl.constexpr, LAYOUT: tl.constexpr, BITS: tl.constexpr,
    GATED: tl.constexpr, LIMIT: tl.constexpr, STACKED: tl.constexpr, FAN_OUT: tl.constexpr,
    DIAGONAL: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    SEGMENTS: tl.constexpr, SPLIT_K: tl.constexpr, NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    TILES: tl.constexpr = triton.cdiv(N * (1 + GATED), BLOCK_N)
    UNIT: tl.constexpr = STRIP if BITS else 1
    split, program = tl.program_id(0) % SPLIT_K, tl.program_id(0) // SPLIT_K
    if Experts is None:  # programs that run together share their weights
        band, place = program // (BAND // BLOCK_M * TILES), program % (BAND // BLOCK_M * TILES)
        blocks = tl.cdiv(tl.minimum(tokens - band * BAND, BAND), BLOCK_M)
        block, tile = band * (BAND // BLOCK_M) + place % blocks, place // blocks
    else:
        block, tile = program // TILES, program % TILES
    rows = _tile_rows(tile, BLOCK_N // UNIT, N // UNIT, GATED)
    lane, first_row = tl.arange(0, BLOCK_M), tile * BLOCK_N
    if Experts is None:  # the first iteration's weights can stream while the kernel ahead ends
        PADDED_K: tl.constexpr = triton.cdiv(K, GROUP) * GROUP if BITS else K
        starts = rows[:, None].to(tl.int64) * PADDED_K + _segment_start(split, K, SEGMENTS, 1)
        if BITS:
            prefetch(Weight + starts * BITS // 2 + tl.arange(0, 2 * BITS)[None, :] * 32)
        else:
            prefetch(Weight + starts + tl.arange(0, 2)[None, :] * (BLOCK_K // 2))
    pdl_wait()
    if not GATED:  # as in `linear`
        pdl_launch_dependents()
    if Experts is None:
        token = block * BLOCK_M + lane
        mask = token < tokens
    else:
        expert = tl.load(Experts + block).to(tl.int32)
        if expert == STACKED:
            return
        first_row += expert * N
        rows += expert * (N * (1 + GATED) // UNIT)
        if Spans is None:
            token, mask = block + lane, lane == 0
        else:
            start, stop = tl.load(Spans + 2 * block), tl.load(Spans + 2 * block + 1)
            if start >= stop:
                return
            mask = start + lane < stop
            token = tl.load(Order + start + lane, mask, 0)

    BLOCKS: tl.constexpr = LAYOUT == "w8a8_blocks"
    k = tl.arange(0, GROUP if BITS or BLOCKS else BLOCK_K)[None, :]
    Inputs = X + (token // FAN_OUT).to(tl.int64)[:, None] * (DIAGONAL * K) + k
    if DIAGONAL > 1:
        Inputs += tile // (TILES // DIAGONAL) * K
    if XScales is not None:
        XScales += token // FAN_OUT
    if BLOCKS:
        XScales += tile // (TILES // DIAGONAL) * (K // GROUP) * tokens
        # The tile has one scale in each group. Triton would not load it ahead as a scalar.
        Scales += tl.broadcast_to(first_row // GROUP * (K // GROUP), (BLOCK_M,))
    if SPLIT_K == SEGMENTS:
        acc = _sum_segment(
            Inputs, XScales, tokens, mask, Weight, Scales, rows, split, K, LAYOUT, BITS, SEGMENTS, BLOCK_N,
            BLOCK_K, NUM_STAGES,
        )  # fmt: skip
    else:
        acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
        for segment in range(SEGMENTS):
            acc += _sum_segment(
                Inputs, XScales, tokens, mask, Weight, Scales, rows, segment, K, LAYOUT, BITS, SEGMENTS,
                BLOCK_N, BLOCK_K, NUM_STAGES,
            )  # fmt: skip
    pdl_launch_dependents()

    if SPLIT_K > 1:  # the last to arrive adds the parts, always in the same order
        Parts = Partials + (program * SPLIT_K * BLOCK_M + lane[None, :]) * BLOCK_N
        Parts += tl.arange(0, BLOCK_N)[:, None]
        tl.store(Parts + split * BLOCK_M * BLOCK_N, acc, mask[None, :])
        tl.debug_barrier()
        if tl.atomic_add(Arrivals + program, 1) < SPLIT_K - 1:
            return
        tl.store(Arrivals + program, 0)
        acc = tl.zeros_like(acc)
        for part in tl.static_range(SPLIT_K):
            acc += tl.load(Parts + part * BLOCK_M * BLOCK_N, mask[None, :], 0.0, cache_modifier=".cg")
    if LAYOUT == "fp8_rows" or LAYOUT == "w8a8_rows":
        acc *= tl.load(Scales + rows)[:, None]
    if XScales is not None and not BLOCKS:
        acc *= (tl.load(XScales, mask, 0.0) * (level_unit(LAYOUT, BITS) if BITS else 1.0))[None, :]
    if GATED:
        gate, up = tl.split(tl.permute(tl.reshape(acc, (2, BLOCK_N // 2, BLOCK_M)), (1, 2, 0)))
        acc = swiglu(gate, up, Out.dtype.element_ty, LIMIT)
    column = tile * acc.shape[0] + tl.arange(0, acc.shape[0])[:, None]
    tl.store(Out + token[None, :].to(tl.int64) * N + column, acc, mask[None, :] & (column < N))


@functools.cache
def _arrivals(device: torch.device) -> Tensor:
    """For each `stream_number`, one counter per tile. A launch leaves them at zero."""
    # A copy from the host is waited for, so no stream can see the counters before they are zero.
    return torch.zeros(1 + STREAMS, PROGRAMS, dtype=torch.int32).to(device)


def gemm(
    x: Tensor | Fp8Inputs, matrix: Matrix, tiling: Tiling, gated: bool = False, limit: float | None = None,
    routes: Routes | None = None, dtype: torch.dtype | None = None, segments: int = 1,
) -> Tensor:  # fmt: skip
    """Computes `x @ matrix.T`. A gated matrix stacks a gate on an up projection, and gives silu(gate) * up.

    If `x` is n times as wide as the matrix, each nth of the rows multiplies its own nth of `x`.
    """
    assert not (gated and matrix.input_group), "FP8 inputs are gated by the kernel that rounds the next ones"
    dtype = dtype or x.dtype
    x, x_scales, weight, scales = _operands(x, matrix)
    stacked, fan_out = (routes.stacked, routes.fan_out) if routes else (1, 1)
    tokens, inputs, rows = len(x), matrix.inputs, matrix.rows // stacked
    tables = (routes.experts, routes.spans, routes.order) if routes else (None, None, None)
    diagonal = x.shape[1] // inputs
    out = x.new_empty(tokens * fan_out, rows // 2 if gated else rows, dtype=dtype)
    blocks = len(routes.experts) if routes else triton.cdiv(tokens, tiling.block_m)
    tiles = blocks * triton.cdiv(rows, tiling.block_n)
    # An iteration covers whole groups if they have scales, and never straddles two segments.
    least_k = GROUP.value if matrix.in_strips or matrix.layout == "w8a8_blocks" else 32 if matrix.bits else 16
    block_k = max(least_k, min(tiling.block_k, inputs & -inputs, GROUP.value if segments > 1 else inputs))
    workspace: tuple[Tensor | None, ...] = (None, None)
    # While tiles alone would leave the GPU idle, each segment has a program of its own.
    split_k = segments if tiles <= PROGRAMS // 2 else 1
    if split_k > 1:
        size = tiles * split_k * tiling.block_m * tiling.block_n
        workspace = (x.new_empty(size, dtype=torch.float32), _arrivals(x.device)[stream_number()])
    _gemm[(tiles * split_k,)](
        x, x_scales, weight, scales, out, *tables, *workspace, tokens, out.shape[1], inputs, matrix.layout,
        matrix.bits if matrix.in_strips else 0, gated, limit, stacked, fan_out, diagonal, tiling.block_m,
        tiling.block_n, block_k, segments, split_k, tiling.num_stages, num_stages=tiling.num_stages,
        num_warps=tiling.num_warps, maxnreg=tiling.max_registers, launch_pdl=dependent_launch(),
    )  # fmt: skip
    return out


def _operands(x: Tensor | Fp8Inputs, matrix: Matrix) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None]:
    """The inputs, their scales, the weights and theirs, in the types that the kernel multiplies."""
    if isinstance(x, Tensor) and matrix.input_group:
        x = round_inputs(x, matrix.input_group)
    if isinstance(x, Fp8Inputs):
        e4m3 = torch.float8_e4m3fn
        return x.codes.view(e4m3), x.scales, matrix.weight.view(e4m3), matrix.scales
    if matrix.rotated and matrix.scales is not None:
        return *rotate_inputs(x), matrix.weight, matrix.scales.view(torch.int32)
    return x, None, matrix.weight, matrix.scales


def segments_of(matrix: Matrix) -> int:
    """Into how many segments K is cut, so that one token fills the GPU. Each must repay storing its sums."""
    if matrix.input_group and matrix.rows >= (1024 if has_skinny_kernel(matrix) else 4096):
        return 1  # as cuBLAS sums, which is worth more on many tokens than the split is on few
    tiles = triton.cdiv(matrix.rows, dense_tiling(1, matrix, torch.bfloat16).block_n)
    return max(1, min(PROGRAMS // tiles, matrix.inputs // 512))


def dense_gemm(
    x: Tensor | Fp8Inputs,
    matrix: Matrix,
    segments: int,
    gated: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """As `gemm`, for a matrix that every token meets."""
    tokens = len(x if isinstance(x, Tensor) else x.codes)
    if segments == 1 and is_skinny(tokens, matrix):
        return skinny_fp8(round_inputs(x, GROUP.value) if isinstance(x, Tensor) else x, matrix)
    return gemm(x, matrix, dense_tiling(tokens, matrix, x.dtype), gated, dtype=dtype, segments=segments)
