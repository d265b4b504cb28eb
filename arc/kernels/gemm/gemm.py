"""The kernel behind packed linears, narrow ones and experts: a block of tokens times some rows of a `Matrix`.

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
    tokens: int
    rows: int  # of the weight, per program
    stages: int
    warps: int = 4
    splits: int = 1  # programs that share a tile's inputs, so that a narrow output still fills the GPU
    depth: int = 128  # inputs per turn of the loop; of a packed matrix, at least one group
    registers: int | None = None  # per thread, at most

    def filling(self, tokens: int, rows: int, inputs: int) -> "Tiling":
        """With as many splits as fill the GPU, while each has enough turns to repay storing its sums."""
        tiles = triton.cdiv(tokens, self.tokens) * triton.cdiv(rows, self.rows)
        return self._replace(splits=max(1, min(PROGRAMS // tiles, inputs // max(512, 8 * self.tokens))))


class Routes(NamedTuple):
    """Which of a stack of matrices each output row uses. Output row r reads input row r // fan_out."""

    experts: Tensor  # per block; one past the last stands for none, and its outputs are not written
    spans: Tensor | None  # [blocks, 2]: its range of `order`; without them, block r is output row r alone
    order: Tensor | None
    stacked: int  # how many matrices there are
    fan_out: int = 1


@triton.jit
def _first_rows(tile: tl.tensor, COUNT: tl.constexpr, OUT: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """A tile's rows or strips, of which the matrix has OUT. Gated: half are gates, and half their ups."""
    i = tl.arange(0, COUNT)
    if GATED:
        return (tile * (COUNT // 2) + i % (COUNT // 2)) % OUT + i // (COUNT // 2) * OUT
    return (tile * COUNT + i) % OUT


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["Experts"])
def _gemm(
    X: tl.tensor, Steps: tl.tensor, Weight: tl.tensor, Scales: tl.tensor, Out: tl.tensor, Experts: tl.tensor,
    Spans: tl.tensor, Order: tl.tensor, Partials: tl.tensor, Arrivals: tl.tensor, tokens: int,
    OUT: tl.constexpr, IN: tl.constexpr, LAYOUT: tl.constexpr, BITS: tl.constexpr, GATED: tl.constexpr,
    LIMIT: tl.constexpr, STACKED: tl.constexpr, FAN_OUT: tl.constexpr, DIAGONAL: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    TILES: tl.constexpr = triton.cdiv(OUT * (1 + GATED), ROWS)
    TURNS: tl.constexpr = triton.cdiv(IN, DEPTH)
    UNIT: tl.constexpr = STRIP if BITS else 1
    split, program = tl.program_id(0) % SPLITS, tl.program_id(0) // SPLITS
    if Experts is None:  # programs that run together share their weights
        blocks = tl.cdiv(tokens, TOKENS)
        block, tile = program % blocks, program // blocks
    else:
        block, tile = program // TILES, program % TILES
    first, end = split * TURNS // SPLITS, (split + 1) * TURNS // SPLITS
    rows, lane = _first_rows(tile, ROWS // UNIT, OUT // UNIT, GATED), tl.arange(0, TOKENS)
    if Experts is None:  # the first turn's weights can stream while the kernel ahead ends
        starts = rows[:, None].to(tl.int64) * IN + first * DEPTH
        if BITS:
            prefetch(Weight + starts * BITS // 2 + tl.arange(0, 2 * BITS)[None, :] * 32)
        else:
            prefetch(Weight + starts + tl.arange(0, 2)[None, :] * (DEPTH // 2))
    pdl_wait()
    if not GATED:  # as in `linear`
        pdl_launch_dependents()
    if Experts is None:
        token = block * TOKENS + lane
        live = token < tokens
    else:
        expert = tl.load(Experts + block).to(tl.int32)
        if expert == STACKED:
            return
        rows += expert * (OUT * (1 + GATED) // UNIT)
        if Spans is None:
            token, live = block + lane, lane == 0
        else:
            start, stop = tl.load(Spans + 2 * block), tl.load(Spans + 2 * block + 1)
            if start >= stop:
                return
            live = start + lane < stop
            token = tl.load(Order + start + lane, live, 0)

    k = tl.arange(0, GROUP if BITS else DEPTH)[None, :]
    Inputs = X + (token // FAN_OUT).to(tl.int64)[:, None] * (DIAGONAL * IN) + k
    if DIAGONAL > 1:
        Inputs += tile // (TILES // DIAGONAL) * IN
    sums = tl.zeros([ROWS, TOKENS], tl.float32)
    for turn in tl.range(first, end, num_stages=STAGES):  # named here, it covers the scales' loads too
        if BITS:
            for i in tl.static_range(DEPTH // GROUP):
                group = turn * (DEPTH // GROUP) + i
                x = tl.trans(tl.load(Inputs + group * GROUP, live[:, None], 0))
                if Steps is None:
                    values, scales = load_group(Weight, Scales, rows, group, IN // GROUP, LAYOUT, x.dtype)
                    sums += tl.dot(values, x, input_precision="ieee") * scales[:, None]
                else:
                    values, scales = load_rotated_group(Weight, Scales, rows, group, IN // GROUP, BITS)
                    sums += tl.dot(values, x, out_dtype=tl.int32).to(tl.float32) * scales[:, None]
        else:
            within = k >= 0 if IN % DEPTH == 0 else turn * DEPTH + k < IN
            x = tl.trans(tl.load(Inputs + turn * DEPTH, live[:, None] & within, 0.0))
            values = tl.load(Weight + rows[:, None].to(tl.int64) * IN + turn * DEPTH + k, within, 0.0)
            sums = tl.dot(values, x, sums, input_precision="ieee")
    pdl_launch_dependents()

    if SPLITS > 1:  # the last to arrive adds the parts, always in the same order
        Parts = Partials + (program * SPLITS * TOKENS + lane[None, :]) * ROWS + tl.arange(0, ROWS)[:, None]
        tl.store(Parts + split * TOKENS * ROWS, sums, live[None, :])
        tl.debug_barrier()
        if tl.atomic_add(Arrivals + program, 1) < SPLITS - 1:
            return
        tl.store(Arrivals + program, 0)
        sums = tl.zeros_like(sums)
        for part in tl.static_range(SPLITS):
            sums += tl.load(Parts + part * TOKENS * ROWS, live[None, :], 0.0, cache_modifier=".cg")
    if Steps is not None:
        sums *= (tl.load(Steps + token // FAN_OUT, live, 0.0) * codebook(BITS).unit)[None, :]
    if GATED:
        gate, up = tl.split(tl.permute(tl.reshape(sums, (2, ROWS // 2, TOKENS)), (1, 2, 0)))
        sums = swiglu(gate, up, LIMIT)
    column = tile * sums.shape[0] + tl.arange(0, sums.shape[0])[:, None]
    tl.store(Out + token[None, :].to(tl.int64) * OUT + column, sums, live[None, :] & (column < OUT))


@functools.cache
def _arrivals(device: torch.device) -> Tensor:
    """One counter per tile. A launch leaves them at zero, and launches on a device never overlap."""
    return torch.zeros(PROGRAMS, dtype=torch.int32, device=device)


def gemm(
    x: Tensor,
    matrix: Matrix,
    tiling: Tiling,
    gated: bool = False,
    limit: float | None = None,
    routes: Routes | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """A gated matrix stacks a gate on an up projection, and gives silu(gate) * up.

    If `x` is n times as wide as the matrix, each nth of the rows multiplies its own nth of `x`.
    """
    stacked, fan_out = (routes.stacked, routes.fan_out) if routes else (1, 1)
    tokens, inputs, rows = len(x), matrix.inputs, matrix.rows // stacked
    tables, diagonal = routes[:3] if routes else (None, None, None), x.shape[1] // inputs
    out, steps, scales = x.new_empty(tokens * fan_out, rows // (1 + gated), dtype=dtype), None, matrix.scales
    if matrix.rotated and scales is not None:
        (x, steps), scales = rotate_inputs(x), scales.view(torch.int32)
    blocks = len(routes.experts) if routes else triton.cdiv(tokens, tiling.tokens)
    tiles = blocks * triton.cdiv(rows, tiling.rows)
    depth = max(GROUP.value if matrix.bits else 16, min(tiling.depth, inputs & -inputs))
    shared: tuple[Tensor | None, ...] = (None, None)
    if tiling.splits > 1:
        assert tiles <= PROGRAMS
        size = tiles * tiling.splits * tiling.tokens * tiling.rows
        shared = (x.new_empty(size, dtype=torch.float32), _arrivals(x.device))
    _gemm[(tiles * tiling.splits,)](
        x, steps, matrix.weight, scales, out, *tables, *shared, tokens, out.shape[1], inputs, matrix.layout,
        matrix.bits, gated, limit, stacked, fan_out, diagonal,
        tiling.tokens, tiling.rows, depth, tiling.splits, tiling.stages,
        num_stages=tiling.stages, num_warps=tiling.warps, maxnreg=tiling.registers,
        launch_pdl=dependent_launch(),
    )  # fmt: skip
    return out
