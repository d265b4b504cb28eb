"""A few tokens times FP8 weights with a scale per block, on Hopper. It gives the bits of an unsplit `gemm`.

There each group's product is awaited before the next starts, and a program cannot keep up with memory. Gluon,
Triton's lower level, lets several run at once, while the copy engine (TMA) fetches the operands.
"""

import torch
import triton
import triton.experimental.gluon.language as gl
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from arc.kernels.compiling import SlowToCompile
from arc.kernels.dispatch import pdl_launch_dependents, pdl_wait
from arc.kernels.formats.fp8_inputs import Fp8Inputs
from arc.kernels.formats.weight_codes import GROUP
from arc.kernels.formats.weight_layout import Matrix
from arc.kernels.gemm.tiling import MULTIPROCESSORS, is_one_wave
from arc.kernels.gluon import reinterpret, tma_load

ROWS = gl.constexpr(64)
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
SHARED_BYTES = 225 * 1024  # that a multiprocessor's programs may share


@gluon.jit
def _fetch(
    Source: tma.tensor_descriptor, tiles: gl.shared_memory_descriptor, filled: gl.shared_memory_descriptor,
    step: gl.tensor, row: gl.tensor, first_group: gl.tensor,
) -> None:  # fmt: skip
    """Starts to copy one operand's groups of a step."""
    stage, corner = step % tiles.shape[0], [first_group + step * tiles.shape[1], row, 0]
    tma_load(Source, corner, filled.index(stage), tiles.index(stage))


@gluon.jit
def _group_of(tile: gl.shared_memory_descriptor, INDEX: gl.constexpr) -> gl.shared_memory_descriptor:
    return tile.reshape([tile.shape[0] * tile.shape[1], GROUP]).slice(INDEX * tile.shape[1], tile.shape[1])


@SlowToCompile
@gluon.jit(do_not_specialize=["tokens"])
def _skinny_fp8(
    X: tma.tensor_descriptor, XScales: gl.tensor, Weight: tma.tensor_descriptor, Scales: gl.tensor,
    Out: gl.tensor, tokens: int, GROUPS: gl.constexpr, DIAGONAL: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    AT_ONCE: gl.constexpr = X.block_shape[0]
    BLOCK_M: gl.constexpr = X.block_shape[1]
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_M, 32])
    STAGE_BYTES: gl.constexpr = AT_ONCE * (ROWS + BLOCK_M) * GROUP
    PADDED: gl.constexpr = triton.next_power_of_2(GROUPS)
    row, first_token = gl.program_id(1) * ROWS, gl.program_id(0) * BLOCK_M
    first_group = gl.program_id(1) * DIAGONAL // gl.num_programs(1) * GROUPS  # of the inputs
    weights = gl.allocate_shared_memory(Weight.dtype, [STAGES, AT_ONCE, ROWS, GROUP], Weight.layout)
    inputs = gl.allocate_shared_memory(X.dtype, [STAGES, AT_ONCE, BLOCK_M, GROUP], X.layout)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
        mbarrier.init(filled.index(i), count=1)
    hopper.fence_async_shared()
    for step in range(STAGES):  # the weights stream while the kernel ahead ends
        mbarrier.expect(filled.index(step), STAGE_BYTES)
        _fetch(Weight, weights, filled, step, row, 0)
    entry = gl.arange(0, PADDED * BLOCK_M, gl.BlockedLayout([1], [32], [4], [0]))
    group, token = entry // BLOCK_M, first_token + entry % BLOCK_M
    weight_scales = gl.load(Scales + row // GROUP * GROUPS + group, group < GROUPS, 0.0)
    pdl_wait()
    pdl_launch_dependents()
    Entries = XScales + (first_group + group) * tokens + token
    x_scales = gl.load(Entries, (group < GROUPS) & (token < tokens), 0.0)
    for step in range(STAGES):
        _fetch(X, inputs, filled, step, first_token, first_group)
    flat_scales = gl.allocate_shared_memory(gl.float32, [PADDED * BLOCK_M], FLAT, x_scales * weight_scales)
    scales = reinterpret(flat_scales, gl.float32, [PADDED, BLOCK_M], FLAT)
    tl.debug_barrier()

    acc = gl.zeros([ROWS, BLOCK_M], gl.float32, PRODUCT)
    for step in range(GROUPS // AT_ONCE):
        stage, started = step % STAGES, ()
        mbarrier.wait(filled.index(stage), step // STAGES & 1)
        for i in gl.static_range(AT_ONCE):
            left = _group_of(weights.index(stage), i)
            right = _group_of(inputs.index(stage), i).permute([1, 0])
            product = hopper.warpgroup_mma(left, right, gl.zeros_like(acc), use_acc=False, is_async=True)
            factors = scales.index(step * AT_ONCE + i).load(gl.SliceLayout(0, PRODUCT))
            started += ((product, factors),)  # type: ignore[assignment]
        for i in gl.static_range(AT_ONCE):
            product, factors = started[i]
            acc += hopper.warpgroup_mma_wait(AT_ONCE - 1 - i, [product]) * factors[None, :]
        if step + STAGES < GROUPS // AT_ONCE:
            tl.debug_barrier()
            mbarrier.expect(filled.index(stage), STAGE_BYTES)
            _fetch(Weight, weights, filled, step + STAGES, row, 0)
            _fetch(X, inputs, filled, step + STAGES, first_token, first_group)
    column = row + gl.arange(0, ROWS, gl.SliceLayout(1, PRODUCT))[:, None]
    out_token = first_token + gl.arange(0, BLOCK_M, gl.SliceLayout(0, PRODUCT))[None, :]
    gl.store(Out + out_token * gl.num_programs(1) * ROWS + column, acc, out_token < tokens)


def _tiling(tokens: int, matrix: Matrix, groups: int) -> tuple[int, int, int]:
    """Chooses a tile's tokens, the groups that run at once, and the stages, as measured on an H100."""
    block_m = 16 if tokens <= 16 or is_one_wave(tokens, matrix, 16, ROWS.value) else 32
    if tokens <= 8:
        block_m = 8  # which leaves more room for weights
    sharing = min(3, triton.cdiv(triton.cdiv(tokens, block_m) * matrix.rows // ROWS.value, MULTIPROCESSORS))
    room = SHARED_BYTES // sharing - 4 * block_m * triton.next_power_of_2(groups)
    held = max(2, room // ((ROWS.value + block_m) * GROUP.value))
    at_once = min(groups & -groups, 4 if held >= 12 else 2 if held >= 4 else 1)
    return block_m, at_once, min(held, groups) // at_once


def _by_group(codes: Tensor, groups: int, rows: int) -> TensorDescriptor:
    """Describes tiles [groups, rows, 128] of e4m3 codes."""
    grouped = codes.view(torch.float8_e4m3fn).unflatten(1, (-1, GROUP.value)).transpose(0, 1)
    return TensorDescriptor.from_tensor(grouped, [groups, rows, GROUP.value], gl.NVMMASharedLayout(128, 8, 3))


def skinny_fp8(x: Fp8Inputs, matrix: Matrix) -> Tensor:
    """As `gemm`. It is tested through `quant_linear` and `diagonal_linear`."""
    tokens, groups = len(x.codes), matrix.inputs // GROUP.value
    block_m, at_once, stages = _tiling(tokens, matrix, groups)
    out = x.codes.new_empty(tokens, matrix.rows, dtype=x.dtype)
    _skinny_fp8[triton.cdiv(tokens, block_m), matrix.rows // ROWS.value](
        _by_group(x.codes, at_once, block_m), x.scales, _by_group(matrix.weight, at_once, ROWS.value),
        matrix.scales, out, tokens, groups, len(x.scales) // groups, stages, launch_pdl=True,
    )  # fmt: skip
    return out
