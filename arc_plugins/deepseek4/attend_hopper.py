"""`attend` for 64 heads at once over 16-bit entries, on Hopper. It is tested through that.

Both groups of warps need half of the channels for their sums. In plain Triton each would then compute all the
scores; its lower level, Gluon, lets them share those out too.
"""

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from arc.plugins.kernels import LOG2_E, NO_SCORE, SlowToCompile, async_load, pdl_launch_dependents, pdl_wait

BLOCK, DIM = gl.constexpr(64), gl.constexpr(512)  # BLOCK: a tile's heads, and its entries
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 256, 16]))
COALESCED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))


@gluon.jit
def _locate(
    tile: gl.tensor, window: gl.tuple, entries: gl.tuple, Chosen: gl.tensor, WINDOW_PAGE: gl.constexpr,
    ENTRY_PAGE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:  # fmt: skip
    """Points to the vectors of the split's tile of this number, and counts them. The window's come first."""
    Window, WindowRow, first, end, step = window
    lane = gl.arange(0, BLOCK, gl.SliceLayout(1, COALESCED))
    window_tiles = gl.cdiv(gl.maximum(end - first, 0), step)
    index, count = first + tile * step + lane, end - first - tile * step
    pages = gl.load(WindowRow + index // WINDOW_PAGE, lane < count, 0).to(gl.int64)
    Vectors = Window + (pages * WINDOW_PAGE + index % WINDOW_PAGE) * DIM
    if entries is not None:  # noqa: SIM102 - the first test is a constant
        if tile >= window_tiles:
            Entries, EntryRow, first_entry, entry_count = entries
            start = first_entry + (tile - window_tiles) * step
            index, count = start + lane, entry_count - start
            if Chosen is not None:
                index = gl.load(Chosen + index, lane < count, 0)
            pages = gl.load(EntryRow + index // ENTRY_PAGE, lane < count, 0).to(gl.int64)
            Vectors = Entries + (pages * ENTRY_PAGE + index % ENTRY_PAGE) * DIM
    return Vectors, count


@gluon.jit
def _fetch(tile: gl.shared_memory_descriptor, Vectors: gl.tensor, count: gl.tensor) -> None:
    """Starts to copy the first `count` vectors, and zeros after them."""
    lane = gl.arange(0, BLOCK, gl.SliceLayout(1, COALESCED))[:, None]
    channel = gl.arange(0, DIM, gl.SliceLayout(0, COALESCED))[None, :]
    async_load(tile, gl.multiple_of(Vectors, 16)[:, None] + channel, lane < count)
    async_copy.commit_group()


@SlowToCompile
@gluon.jit(
    do_not_specialize=["table_width"],
    do_not_specialize_on_alignment=["Sinks", "Rows", "Positions", "WindowTable", "EntryTable"],
)
def attend_split(
    Queries: gl.tensor, Sinks: gl.tensor, Rows: gl.tensor, Positions: gl.tensor, Window: gl.tensor,
    WindowTable: gl.tensor, Entries: gl.tensor, EntryTable: gl.tensor, Chosen: gl.tensor, Out: gl.tensor,
    Lse: gl.tensor, table_width: int, HEADS: gl.constexpr, WINDOW_SIZE: gl.constexpr, RATIO: gl.constexpr,
    TOP_K: gl.constexpr, WINDOW_LAYOUT: gl.constexpr, ENTRY_LAYOUT: gl.constexpr,
) -> None:  # fmt: skip
    dtype: gl.constexpr = Queries.dtype.element_ty
    WINDOW_PAGE: gl.constexpr = WINDOW_LAYOUT.per_page
    ENTRY_PAGE: gl.constexpr = None if Entries is None else ENTRY_LAYOUT.per_page
    block, split, splits = gl.program_id(0).to(gl.int64), gl.program_id(1), gl.num_programs(1)
    token, head = block // (HEADS // BLOCK), gl.arange(0, BLOCK, gl.SliceLayout(1, SCORES))
    sinks = gl.where(split == 0, gl.load(Sinks + block * BLOCK % HEADS + head) * LOG2_E, NO_SCORE)
    length, row = gl.load(Positions + token).to(gl.int32) + 1, gl.load(Rows + token) * table_width
    first, step = gl.maximum(length - WINDOW_SIZE, 0) + split * BLOCK, splits * BLOCK
    window = (Window.to(Queries.dtype), WindowTable + row, first, length, step)
    tiles = gl.cdiv(gl.maximum(length - first, 0), step)
    if Entries is None:
        entries: gl.constexpr = None
    else:
        entry_count = length // RATIO if Chosen is None else gl.minimum(length // RATIO, TOP_K)
        entries = (Entries.to(Queries.dtype), EntryTable + row, (splits - 1 - split) * BLOCK, entry_count)
        tiles += gl.cdiv(gl.maximum(entry_count - entries[2], 0), step)
    if Chosen is not None:
        Chosen += token * TOP_K

    queries = gl.allocate_shared_memory(dtype, [BLOCK, DIM], SWIZZLED)
    vectors = gl.allocate_shared_memory(dtype, [2, BLOCK, DIM], SWIZZLED)
    shared_probs = gl.allocate_shared_memory(dtype, [BLOCK, BLOCK], SWIZZLED)
    Vectors, count = _locate(gl.to_tensor(0), window, entries, Chosen, WINDOW_PAGE, ENTRY_PAGE)
    _fetch(vectors.index(0), Vectors, count)
    Vectors, next_count = _locate(gl.to_tensor(1), window, entries, Chosen, WINDOW_PAGE, ENTRY_PAGE)
    pdl_wait()  # only for the queries: see `Attention.forward`
    pdl_launch_dependents()
    query = block * BLOCK + gl.arange(0, BLOCK, gl.SliceLayout(1, COALESCED))
    _fetch(queries, Queries + query * DIM, BLOCK * (tiles > 0))
    acc, sums = gl.zeros([BLOCK, DIM], gl.float32, SUMS), gl.zeros([BLOCK, BLOCK], gl.float32, SCORES)
    row_max = sinks
    for tile in range(tiles):
        async_copy.wait_group(0)
        hopper.fence_async_shared()
        tl.debug_barrier()
        kv = vectors.index(tile % 2)
        started = hopper.warpgroup_mma(
            queries, kv.permute([1, 0]), gl.zeros_like(sums), use_acc=False, is_async=True
        )
        if tile + 1 < tiles:
            _fetch(vectors.index(1 - tile % 2), Vectors, next_count)
        visible, count = gl.arange(0, BLOCK, gl.SliceLayout(0, SCORES))[None, :] < count, next_count
        Vectors, next_count = _locate(tile + 2, window, entries, Chosen, WINDOW_PAGE, ENTRY_PAGE)
        scores = gl.where(
            visible, hopper.warpgroup_mma_wait(0, [started]) * (DIM**-0.5 * LOG2_E), float("-inf")
        )
        new_max = gl.maximum(row_max, gl.max(scores, 1))
        alpha, probs = gl.exp2(row_max - new_max), gl.exp2(scores - new_max[:, None])
        row_max, sums = new_max, sums * alpha[:, None] + probs
        shared_probs.store(probs.to(dtype))
        hopper.fence_async_shared()
        acc *= gl.convert_layout(alpha, gl.SliceLayout(1, SUMS))[:, None]
        tl.debug_barrier()
        acc = hopper.warpgroup_mma(shared_probs, kv, acc)

    async_copy.wait_group(0)
    row_sum = gl.maximum(gl.sum(sums, 1) + gl.where(split == 0, gl.exp2(sinks - row_max), 0.0), 1e-30)
    queries.store((acc * gl.convert_layout(1 / row_sum, gl.SliceLayout(1, SUMS))[:, None]).to(dtype))
    channel = gl.arange(0, DIM, gl.SliceLayout(0, COALESCED))[None, :]
    gl.store(Out + (query * splits + split)[:, None] * DIM + channel, queries.load(COALESCED))
    if Lse is not None:
        gl.store(Lse + (block * BLOCK + head) * splits + split, row_max + gl.log2(row_sum))
