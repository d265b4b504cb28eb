"""The GEMM behind quantised linears, narrow ones and experts: M tokens times a `Matrix` of N rows by K.

The weights are the tensor cores' left operand, whose tiles are 16 or 64 rows tall, so that few tokens waste
little. It is tested through `quant_linear`, `narrow_linear` and `run_experts`.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.dispatch import dependent_launch, pdl_launch_dependents, pdl_wait, prefetch
from arc.kernels.gemm.linear import swiglu
from arc.kernels.gemm.rotate_inputs import rotate_inputs
from arc.kernels.gemm.weight_codes import GROUP, STRIP, load_group, load_rotated_group
from arc.kernels.gemm.weight_layout import Matrix
from arc.kernels.kv_quant.page_format import codebook

PROGRAMS = 264  # two for each multiprocessor of an H100


class Tiling(NamedTuple):
    block_m: int  # tokens
    block_n: int  # rows of the weight
    num_stages: int
    num_warps: int = 4
    split_k: int = 1  # programs that share a tile's inputs, so that a narrow output still fills the GPU
    block_k: int = 128  # inputs per iteration; of a quantised matrix, at least one group
    max_registers: int | None = None  # per thread, at most

    def with_split_k(self, tokens: int, rows: int, inputs: int) -> "Tiling":
        """Splits K as far as fills the GPU, while each split is long enough to repay storing its sums."""
        tiles = triton.cdiv(tokens, self.block_m) * triton.cdiv(rows, self.block_n)
        return self._replace(split_k=max(1, min(PROGRAMS // tiles, inputs // max(512, 8 * self.block_m))))


class Routes(NamedTuple):
    """Which of a stack of matrices each output row uses. Output row r reads input row r // fan_out."""

    experts: Tensor  # per block; one past the last stands for none, and its outputs are not written
    spans: Tensor | None  # [blocks, 2]: its range of `order`; without them, block r is output row r alone
    order: Tensor | None
    stacked: int  # how many matrices there are
    fan_out: int = 1


@triton.jit
def _tile_rows(tile: tl.tensor, COUNT: tl.constexpr, N: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """A tile's rows or strips, of which the matrix has N. If gated, half are gates and half their ups."""
    i = tl.arange(0, COUNT)
    if GATED:
        return (tile * (COUNT // 2) + i % (COUNT // 2)) % N + i // (COUNT // 2) * N
    return (tile * COUNT + i) % N


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["Experts"])
def _gemm(
    X: tl.tensor, XScales: tl.tensor, Weight: tl.tensor, Scales: tl.tensor, Out: tl.tensor,
    Experts: tl.tensor, Spans: tl.tensor, Order: tl.tensor, Partials: tl.tensor, Arrivals: tl.tensor,
    tokens: int, N: tl.constexpr, K: tl.constexpr, LAYOUT: tl.constexpr, BITS: tl.constexpr,
    GATED: tl.constexpr, LIMIT: tl.constexpr, STACKED: tl.constexpr, FAN_OUT: tl.constexpr,
    DIAGONAL: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr, NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    TILES: tl.constexpr = triton.cdiv(N * (1 + GATED), BLOCK_N)
    K_BLOCKS: tl.constexpr = triton.cdiv(K, BLOCK_K)
    UNIT: tl.constexpr = STRIP if BITS else 1
    split, program = tl.program_id(0) % SPLIT_K, tl.program_id(0) // SPLIT_K
    if Experts is None:  # programs that run together share their weights
        blocks = tl.cdiv(tokens, BLOCK_M)
        block, tile = program % blocks, program // blocks
    else:
        block, tile = program // TILES, program % TILES
    first, end = split * K_BLOCKS // SPLIT_K, (split + 1) * K_BLOCKS // SPLIT_K
    rows = _tile_rows(tile, BLOCK_N // UNIT, N // UNIT, GATED)
    lane = tl.arange(0, BLOCK_M)
    if Experts is None:  # the first iteration's weights can stream while the kernel ahead ends
        starts = rows[:, None].to(tl.int64) * K + first * BLOCK_K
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
        rows += expert * (N * (1 + GATED) // UNIT)
        if Spans is None:
            token, mask = block + lane, lane == 0
        else:
            start, stop = tl.load(Spans + 2 * block), tl.load(Spans + 2 * block + 1)
            if start >= stop:
                return
            mask = start + lane < stop
            token = tl.load(Order + start + lane, mask, 0)

    k = tl.arange(0, GROUP if BITS else BLOCK_K)[None, :]
    Inputs = X + (token // FAN_OUT).to(tl.int64)[:, None] * (DIAGONAL * K) + k
    if DIAGONAL > 1:
        Inputs += tile // (TILES // DIAGONAL) * K
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for k_block in tl.range(first, end, num_stages=NUM_STAGES):  # named here, it covers the scales' loads too
        if BITS:
            for i in tl.static_range(BLOCK_K // GROUP):
                group = k_block * (BLOCK_K // GROUP) + i
                x = tl.trans(tl.load(Inputs + group * GROUP, mask[:, None], 0))
                if XScales is None:
                    values, scales = load_group(Weight, Scales, rows, group, K // GROUP, LAYOUT, x.dtype)
                    acc += tl.dot(values, x, input_precision="ieee") * scales[:, None]
                else:
                    values, scales = load_rotated_group(Weight, Scales, rows, group, K // GROUP, BITS)
                    acc += tl.dot(values, x, out_dtype=tl.int32).to(tl.float32) * scales[:, None]
        else:
            k_mask = k >= 0 if K % BLOCK_K == 0 else k_block * BLOCK_K + k < K
            x = tl.trans(tl.load(Inputs + k_block * BLOCK_K, mask[:, None] & k_mask, 0.0))
            values = tl.load(Weight + rows[:, None].to(tl.int64) * K + k_block * BLOCK_K + k, k_mask, 0.0)
            acc = tl.dot(values, x, acc, input_precision="ieee")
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
    if XScales is not None:
        acc *= (tl.load(XScales + token // FAN_OUT, mask, 0.0) * codebook(BITS).unit)[None, :]
    if GATED:
        gate, up = tl.split(tl.permute(tl.reshape(acc, (2, BLOCK_N // 2, BLOCK_M)), (1, 2, 0)))
        acc = swiglu(gate, up, LIMIT)
    column = tile * acc.shape[0] + tl.arange(0, acc.shape[0])[:, None]
    tl.store(Out + token[None, :].to(tl.int64) * N + column, acc, mask[None, :] & (column < N))


@functools.cache
def _arrivals(device: torch.device) -> Tensor:
    """One counter per tile. A launch leaves them at zero, and launches on a device never overlap."""
    return torch.zeros(PROGRAMS, dtype=torch.int32, device=device)


def gemm(
    x: Tensor, matrix: Matrix, tiling: Tiling, gated: bool = False, limit: float | None = None,
    routes: Routes | None = None, dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """Computes `x @ matrix.T`. A gated matrix stacks a gate on an up projection, and gives silu(gate) * up.

    If `x` is n times as wide as the matrix, each nth of the rows multiplies its own nth of `x`.
    """
    stacked, fan_out = (routes.stacked, routes.fan_out) if routes else (1, 1)
    tokens, inputs, rows = len(x), matrix.inputs, matrix.rows // stacked
    tables = (routes.experts, routes.spans, routes.order) if routes else (None, None, None)
    diagonal = x.shape[1] // inputs
    out = x.new_empty(tokens * fan_out, rows // 2 if gated else rows, dtype=dtype)
    x_scales, scales = None, matrix.scales
    if matrix.rotated and scales is not None:
        x, x_scales = rotate_inputs(x)
        scales = scales.view(torch.int32)
    blocks = len(routes.experts) if routes else triton.cdiv(tokens, tiling.block_m)
    tiles = blocks * triton.cdiv(rows, tiling.block_n)
    block_k = max(GROUP.value if matrix.bits else 16, min(tiling.block_k, inputs & -inputs))
    workspace: tuple[Tensor | None, ...] = (None, None)
    if tiling.split_k > 1:
        assert tiles <= PROGRAMS
        size = tiles * tiling.split_k * tiling.block_m * tiling.block_n
        workspace = (x.new_empty(size, dtype=torch.float32), _arrivals(x.device))
    _gemm[(tiles * tiling.split_k,)](
        x, x_scales, matrix.weight, scales, out, *tables, *workspace, tokens, out.shape[1], inputs,
        matrix.layout, matrix.bits, gated, limit, stacked, fan_out, diagonal, tiling.block_m, tiling.block_n,
        block_k, tiling.split_k, tiling.num_stages, num_stages=tiling.num_stages, num_warps=tiling.num_warps,
        maxnreg=tiling.max_registers, launch_pdl=dependent_launch(),
    )  # fmt: skip
    return out
