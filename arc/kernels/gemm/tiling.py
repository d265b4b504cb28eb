"""How a GEMM is cut into tiles. The choices were measured on an H100, and none changes a token's bits.

That needs at least 64 rows in a quantised tile: with fewer, Hopper takes other instructions.
"""

import math
from typing import NamedTuple

import torch

from arc.kernels.dispatch import has_large_shared_memory, is_hopper
from arc.kernels.formats.weight_layout import Matrix

MULTIPROCESSORS = 132
WIDE = 8192  # with more rows, several programs share a multiprocessor and hide each other's waits


class Tiling(NamedTuple):
    block_m: int  # tokens
    block_n: int  # rows of the weight
    num_stages: int
    num_warps: int = 4
    block_k: int = 128  # inputs per iteration; of a quantised matrix, at least one group
    max_registers: int | None = None  # per thread, at most


FLOAT32_TILING = Tiling(16, 32, 2, block_k=32)


def dense_tiling(tokens: int, matrix: Matrix, dtype: torch.dtype) -> Tiling:
    """The tiling for a matrix that every token meets."""
    if matrix.input_group:
        tiling = _fp8_inputs(tokens, matrix)
    elif dtype == torch.float32:
        tiling = FLOAT32_TILING
    else:
        tiling = _quantised(tokens, matrix) if matrix.bits else _plain(tokens, matrix)
    if tokens > 32 and not has_large_shared_memory():
        return tiling._replace(block_m=min(tiling.block_m, 64), num_stages=min(tiling.num_stages, 3))
    return tiling


def _plain(tokens: int, matrix: Matrix) -> Tiling:
    if tokens <= 32:
        return Tiling(16 if tokens <= 16 else 32, 64, 4)
    if matrix.rows > WIDE:
        if tokens <= 128:
            return Tiling(64, 64, 6) if tokens <= 64 else Tiling(128, 64, 4)
        return Tiling(128, 128, 3, num_warps=8, block_k=64)
    if tokens <= 128:
        return Tiling(64, 64, 6)
    for block_m, block_n in (128, 64), (64, 128):
        if is_one_wave(tokens, matrix, block_m, block_n):  # a second wave would idle
            return Tiling(block_m, block_n, 4)
    return Tiling(128, 128, 6, num_warps=8, block_k=64)


def _quantised(tokens: int, matrix: Matrix) -> Tiling:
    if tokens > (64 if matrix.bits == 8 else 128):
        return Tiling(128, 128, 3, num_warps=8)
    if tokens > 64:
        return Tiling(128, 64, 3)
    if tokens > 32:
        return Tiling(64, 64, 3)
    if tokens > 16:  # a matrix that is split by segments has only two programs for each multiprocessor
        return Tiling(32, 128, 4, num_warps=8 if matrix.bits == 4 and matrix.rows <= 2 * WIDE else 4)
    # At 4 bits instructions are the limit, not memory, and a taller tile has fewer of them per weight.
    return Tiling(16, 128, 3, max_registers=128) if matrix.bits == 4 else Tiling(16, 64, 5)


def _fp8_inputs(tokens: int, matrix: Matrix) -> Tiling:
    if tokens <= 16 and matrix.rows <= WIDE and has_large_shared_memory():
        return Tiling(16, 64, 4, block_k=512)
    if tokens <= 32:
        return Tiling(16, 64, 4, block_k=256)
    if is_one_wave(tokens, matrix):
        return Tiling(64, 64, 4, block_k=256)
    return Tiling(64, 64, 4) if tokens <= 128 else Tiling(128, 128, 4, num_warps=8)


def has_skinny_kernel(matrix: Matrix) -> bool:
    return matrix.layout == "w8a8_blocks" and is_hopper()


def is_skinny(tokens: int, matrix: Matrix) -> bool:
    """Whether `skinny_fp8` is the faster."""
    return has_skinny_kernel(matrix) and (tokens <= 32 or is_one_wave(tokens, matrix, block_m=32))


def is_one_wave(tokens: int, matrix: Matrix, block_m: int = 64, block_n: int = 64) -> bool:
    """Whether each tile has a multiprocessor to itself. cuBLAS's larger tiles leave some idle."""
    return math.ceil(tokens / block_m) * matrix.rows <= block_n * MULTIPROCESSORS


def expert_tiling(tokens_per_expert: float, matrix: Matrix, dtype: torch.dtype) -> Tiling:
    if matrix.input_group:
        if tokens_per_expert > 12:
            return Tiling(64, 128, 4 if has_large_shared_memory() else 3)
        return Tiling(16, 64, 4)
    if dtype == torch.float32:
        return FLOAT32_TILING
    if 0 < matrix.bits <= 4:  # as measured on an H200: instructions are the limit, and tall tiles save some
        if tokens_per_expert > 12:
            return Tiling(32 if tokens_per_expert <= 28 else 64, 128, 3)
        if matrix.rotated:  # a group of its codes is few bytes, so an iteration takes two
            if tokens_per_expert < 1 / 16:
                return Tiling(8, 64, 4, block_k=256)
            return (
                Tiling(8, 128, 4, block_k=256) if tokens_per_expert <= 4 else Tiling(16, 128, 3, block_k=256)
            )
        if tokens_per_expert > 1 / 8:
            return Tiling(16, 128, 3, max_registers=128)
    if tokens_per_expert > 64:
        return Tiling(128, 64, 3) if matrix.bits else Tiling(128, 128, 3, num_warps=8, block_k=64)
    if tokens_per_expert > 12:
        return Tiling(64, 128, 3, num_warps=8, block_k=64)
    return Tiling(16, 64, 4)
