"""Prefill attention for queries far into a context, on Hopper. It is tested through `prefill_attention`.

The schedule is FlashAttention-3's (Shah et al., 2024), which needs Triton's lower level, Gluon. One warp
fetches keys and values. Two groups of warps have half of the queries each, and take turns at the tensor
cores. Each also starts a tile's scores before it multiplies the last tile's values.
"""

import triton.experimental.gluon.language as gl
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from arc.kernels.attention.prefill_plan import Contexts, exact_from, tile_span
from arc.kernels.compiling import SlowToCompile
from arc.kernels.dispatch import LOG2_E, NO_SCORE
from arc.kernels.gluon import tma_load

FAR = 512  # from this position on, a query has keys enough to repay the longer start
DIM, KEYS, ROWS = gl.constexpr(128), gl.constexpr(128), gl.constexpr(64)  # ROWS: of a group of warps
PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
OPERAND = gl.constexpr(gl.DotOperandLayout(0, PRODUCT.value, 2))
BY_ROW = gl.constexpr(gl.SliceLayout(1, PRODUCT.value))
BY_COLUMN = gl.constexpr(gl.SliceLayout(0, PRODUCT.value))
COALESCED = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
STAGES = gl.constexpr(2)


@gluon.jit
def _open_queue(Scratch: tma.tensor_descriptor) -> gl.tuple:
    """Buffers for tiles, with a barrier for each that says it is filled, and one that says it is free."""
    tiles = gl.allocate_shared_memory(Scratch.dtype, [STAGES, 1, KEYS, DIM], Scratch.layout)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(free.index(stage), count=2)
    return tiles, filled, free


@gluon.jit
def _put(
    queue: gl.tuple, number: gl.tensor, Scratch: tma.tensor_descriptor, slot: gl.tensor, count: gl.tensor,
    column: gl.tensor,
) -> None:  # fmt: skip
    """Fetches `count` slots as the queue's tile of this number, and zeros after them."""
    tiles, filled, free = queue
    stage, lap = number % STAGES, number // STAGES
    mbarrier.wait(free.index(stage), lap & 1 ^ 1)
    mbarrier.expect(filled.index(stage), Scratch.block_type.nbytes)
    corner = [slot + count - KEYS, KEYS - count, column]
    tma_load(Scratch, corner, filled.index(stage), tiles.index(stage))


@gluon.jit
def _take(queue: gl.tuple, number: gl.tensor) -> gl.shared_memory_descriptor:
    tiles, filled, _ = queue
    stage = number % STAGES
    mbarrier.wait(filled.index(stage), number // STAGES & 1)
    return tiles.index(stage).reshape([KEYS, DIM])


@gluon.jit
def _release(queue: gl.tuple, number: gl.tensor) -> None:
    mbarrier.arrive(queue[2].index(number % STAGES))


@gluon.jit
def _fetch(
    Scratch: tma.tensor_descriptor, keys: gl.tuple, values: gl.tuple, runs: gl.tuple, column: gl.tensor
) -> None:
    """Queues the tiles of each run of positions, which is (its base in scratch, start, end)."""
    number = 0
    for run in gl.static_range(len(runs)):
        base, first, end = runs[run]
        for start in range(first, end, KEYS):
            count = gl.minimum(end - start, KEYS)
            _put(keys, number, Scratch, base + start, count, column)
            _put(values, number, Scratch, base + start, count, column + DIM)
            number += 1


@gluon.jit
def _softmax(scores: gl.tensor, scale: float, row_max: gl.tensor, row_sum: gl.tensor) -> gl.tuple:
    """One tile of an online softmax: its probabilities, the factor on what went before, and new totals."""
    new_max = gl.maximum(row_max, gl.max(scores, 1) * scale)
    alpha, probs = gl.exp2(row_max - new_max), gl.exp2(scores * scale - new_max[:, None])
    return probs, alpha, new_max, row_sum * alpha + gl.sum(probs, 1)


@gluon.jit
def _pairs(probs: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Rounds to 16 bits, two to a word. Carried singly round a loop, they would be repacked each time."""
    low, high = gl.split(gl.reshape(probs, [ROWS, KEYS // 2, 2]))
    return gl.inline_asm_elementwise(
        "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;",
        "=r,f,f", [low, high], gl.uint32, True, 1,
    )  # fmt: skip


@gluon.jit
def _operand(pairs: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    halves = gl.reshape(gl.join(pairs.to(gl.uint16), (pairs >> 16).to(gl.uint16)), [ROWS, KEYS])
    return gl.convert_layout(halves.to(dtype, bitcast=True), OPERAND, assert_trivial=True)


@gluon.jit
def _attend_between(
    queries: gl.shared_memory_descriptor, keys: gl.tuple, values: gl.tuple, turns: gl.tuple, scale: float,
    state: gl.tuple, first: gl.tensor, end: gl.tensor, begins: gl.tensor, ends: gl.tensor,
) -> gl.tuple:  # fmt: skip
    """Takes the tiles from `first` to `end`. Each query sees its own `begins` to `ends`, or else all.

    The probabilities in `state` are of the last tile, and have not met its values yet.
    """
    number, acc, pairs, row_max, row_sum = state
    for start in range(first, end, KEYS):
        last_probs = _operand(pairs, queries.dtype)
        tile, last_tile = _take(keys, number).permute([1, 0]), _take(values, number - 1)
        mbarrier.wait(turns[0], number & 1 ^ 1)
        scores = hopper.warpgroup_mma(queries, tile, gl.zeros_like(acc), use_acc=False, is_async=True)
        sums = hopper.warpgroup_mma(last_probs, last_tile, acc, is_async=True)
        mbarrier.arrive(turns[1])
        scores = hopper.warpgroup_mma_wait(1, [scores])
        _release(keys, number)
        if ends is not None:
            position = start + gl.arange(0, KEYS, BY_COLUMN)[None, :]
            visible = (position >= begins[:, None]) & (position < ends[:, None])
            scores = gl.where(visible, scores, float("-inf"))
        probs, alpha, row_max, row_sum = _softmax(scores, scale, row_max, row_sum)
        _take(values, number - 1)  # its loop keeps the assembler from moving the next wait above the softmax
        acc, last_probs, probs = hopper.warpgroup_mma_wait(0, [sums, last_probs, probs])
        _release(values, number - 1)
        acc, pairs = acc * alpha[:, None], _pairs(probs, queries.dtype)
        number += 1
    return number, acc, pairs, row_max, row_sum


@gluon.jit
def _attend(
    tile: gl.tuple, queries: gl.shared_memory_descriptor, queues: gl.tuple, turns: gl.tuple,
    ROW: gl.constexpr, HEADS: gl.constexpr, BLOCK_H: gl.constexpr, PAGE: gl.constexpr,
) -> None:  # fmt: skip
    """Attends the tile's rows from ROW on. It waits at the first of the `turns`, and opens the second.

    `queries` is its own buffer, through which the results leave too.
    """
    Queries, Out, first, end, last_exact, scale = tile
    keys, values = queues
    row = ROW + gl.arange(0, ROWS, gl.SliceLayout(1, COALESCED))[:, None]
    channel = gl.arange(0, DIM, gl.SliceLayout(0, COALESCED))[None, :]
    offsets = (row // BLOCK_H * HEADS + row % BLOCK_H) * DIM + channel
    queries.store(gl.load(Queries + offsets, row // BLOCK_H < end - first, 0.0))
    hopper.fence_async_shared()
    tl.debug_barrier()

    acc, number = gl.zeros([ROWS, DIM], gl.float32, PRODUCT), gl.to_tensor(0)
    scores = hopper.warpgroup_mma(queries, _take(keys, number).permute([1, 0]), acc, use_acc=False)
    _release(keys, number)
    row_max, row_sum = gl.full([ROWS], NO_SCORE, gl.float32, BY_ROW), gl.zeros([ROWS], gl.float32, BY_ROW)
    probs, _, row_max, row_sum = _softmax(scores, scale, row_max, row_sum)
    state = (number + 1, acc, _pairs(probs, queries.dtype), row_max, row_sum)
    if ROW > 0:
        mbarrier.arrive(turns[1])

    # The tiles that all the queries see need no mask.
    done = (first if PAGE is None else exact_from(first, PAGE)) // KEYS * KEYS
    state = _attend_between(queries, keys, values, turns, scale, state, KEYS, done, None, None)
    positions = first + (ROW + gl.arange(0, ROWS, BY_ROW)) // BLOCK_H
    begins = gl.zeros_like(positions)
    if PAGE is not None:
        exact = exact_from(positions, PAGE)
        state = _attend_between(queries, keys, values, turns, scale, state, done, last_exact, begins, exact)
        begins = exact
    number, acc, pairs, _, row_sum = _attend_between(
        queries, keys, values, turns, scale, state, done, end, begins, positions + 1
    )
    acc = hopper.warpgroup_mma(_operand(pairs, queries.dtype), _take(values, number - 1), acc)
    queries.store((acc * (1 / row_sum)[:, None]).to(queries.dtype))
    gl.store(Out + offsets, queries.load(COALESCED), row // BLOCK_H < end - first)


@SlowToCompile
@gluon.jit
def _attend_far(
    Queries: gl.tensor, Scratch: tma.tensor_descriptor, Spans: gl.tensor, Tiles: gl.tensor, Out: gl.tensor,
    scale: float, HEADS: gl.constexpr, KV_HEADS: gl.constexpr, PAGE: gl.constexpr, BLOCK_H: gl.constexpr,
    START: gl.constexpr,
) -> None:  # fmt: skip
    Span, place, first, end = tile_span(Spans, Tiles, 2 * ROWS // BLOCK_H, START, None)
    if first >= end:
        return
    head, base, zero = gl.program_id(0) * BLOCK_H, gl.load(Span + 3).to(gl.int32), gl.to_tensor(0)
    if PAGE is None:
        runs: gl.tuple = ((base, zero, end),)
    else:
        exact = (gl.load(Span + 4).to(gl.int32), exact_from(first, PAGE) // KEYS * KEYS, end)
        runs = ((base, zero, exact_from(end - 1, PAGE)), exact)
    keys, values = _open_queue(Scratch), _open_queue(Scratch)
    queries = gl.allocate_shared_memory(Scratch.dtype, [2, ROWS, DIM], gl.NVMMASharedLayout(128, 16))
    turns = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    upper, lower = turns.index(0), turns.index(1)
    mbarrier.init(upper, count=1)
    mbarrier.init(lower, count=1)
    hopper.fence_async_shared()
    origin, queues = (place * HEADS + head) * DIM, (keys, values)
    tile = (Queries + origin, Out + origin, first, end, runs[0][2], scale * LOG2_E)
    gl.warp_specialize(
        [
            (_attend, (tile, queries.index(0), queues, (upper, lower), 0, HEADS, BLOCK_H, PAGE)),
            (_attend, (tile, queries.index(1), queues, (lower, upper), ROWS, HEADS, BLOCK_H, PAGE)),
            (_fetch, (Scratch, keys, values, runs, head // (HEADS // KV_HEADS) * 2 * DIM)),
        ],
        worker_num_warps=[4, 1], worker_num_regs=[240, 24],
    )  # fmt: skip


def attend_far(
    queries: Tensor, scratch: Tensor, contexts: Contexts, scale: float, block_h: int, out: Tensor
) -> None:
    """Writes the results of the queries from `FAR` on. A tile has `block_h` heads side by side."""
    (slots, kv_heads, *_), heads, width = scratch.shape, queries.shape[1], scratch.stride(0)
    # Overlapping windows of slots. A fetch that runs off one's end gets zeros, and not a neighbour's NaNs.
    layout = gl.NVMMASharedLayout(128, 16, rank=3)
    windows = TensorDescriptor(
        scratch, [slots, KEYS.value, width], [width, width, 1], [1, KEYS.value, DIM.value], layout
    )
    _attend_far[heads // block_h, len(contexts.tiles)](
        queries, windows, contexts.spans, contexts.tiles, out, scale, heads, kv_heads, contexts.page,
        block_h, FAR, maxnreg=168,  # a third of the registers for each group of warps, until they trade some
    )  # fmt: skip
