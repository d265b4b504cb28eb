"""Reading a stream of vectors inside a kernel, whichever cache type holds it."""

from dataclasses import dataclass

import triton
import triton.language as tl

from arc.kernels.attention import slots
from arc.kernels.kv_quant.vectors import unpack_vectors
from arc.types.layouts import FP8_GROUP

_FP8_GROUP = tl.constexpr(FP8_GROUP)


@dataclass(frozen=True)
class VectorLayout:
    """The sizes by which a kernel finds a vector. Its store defines the bytes."""

    dim: int
    size: int  # in bytes
    per_page: int
    fp8_channels: int = 0
    bits: int = 0  # of TurboQuant's codes


@triton.jit
def load_vectors(
    Pages: tl.tensor, Row: tl.tensor, entries: tl.tensor, live: tl.tensor, dtype: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads entries of the sequence whose page table is `Row`, as [n, padded dim] with zeros for padding."""
    pages = tl.load(Row + entries // LAYOUT.per_page, live, 0).to(tl.int64)
    slot = (pages * LAYOUT.per_page + entries % LAYOUT.per_page)[:, None]
    live = live[:, None]
    channel = tl.arange(0, slots.padded(LAYOUT.dim))[None, :]
    if LAYOUT.bits:
        vectors = unpack_vectors(Pages + slot * LAYOUT.size, live, LAYOUT.dim, LAYOUT.bits)
    elif LAYOUT.fp8_channels:
        FP8_DIM: tl.constexpr = LAYOUT.fp8_channels
        Bytes = Pages + slot * LAYOUT.size
        is_fp8 = live & (channel < FP8_DIM)
        exponents = tl.load(Bytes + (2 * LAYOUT.dim - FP8_DIM) + channel // _FP8_GROUP, is_fp8, 0)
        scales = (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        Rotary = (Bytes - FP8_DIM).to(tl.pointer_type(tl.uint16)) + channel
        rotary = tl.load(Rotary, live & (channel >= FP8_DIM) & (channel < LAYOUT.dim), 0)
        vectors = slots.load(Bytes + channel, is_fp8, tl.float32) * scales
        vectors += (rotary.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        Values = Pages.to(tl.pointer_type(dtype)) + slot * LAYOUT.dim + channel
        vectors = tl.load(Values, live & (channel < LAYOUT.dim), 0.0)
    return vectors.to(dtype)
