"""TurboQuant for single vectors that are already rotated.

A packed vector is a little-endian string of codes, `bits` each, and then a float32 scale. The scale is
|x|²/⟨x, levels⟩, under which inner products are unbiased.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.dispatch import kernel_for
from arc.kernels.kv_quant.page_format import codebook, levels_of, quantise_reference, regroup


def pack_vectors_reference(vectors: Tensor, bits: int) -> Tensor:
    """Packs [n, dim] into bytes [n, dim * bits / 8 + 4]."""
    codes, scales = quantise_reference(vectors.float(), bits)
    return torch.cat([regroup(codes, bits, 8), scales[:, None].view(torch.uint8)], 1)


def gather_packed(pages: Tensor, slots: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """Unpacks the vectors in these slots of `pages` [slots, bytes]. A negative slot counts from the end."""
    used, inverse = slots.unique(return_inverse=True)
    packed = pages[used]
    vectors = levels_of(regroup(packed[:, :-4], 8, bits), bits) * packed.view(torch.float32)[:, -1:]
    return vectors.to(dtype)[inverse]


@triton.jit
def _magnitude(index: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    magnitude = tl.zeros(index.shape, tl.float32)
    for i in tl.static_range(1 << BITS - 1):
        magnitude = tl.where(index == i, _level(BITS, i), magnitude)
    return magnitude


@triton.constexpr_function
def _level(bits: int, index: int) -> float:
    return codebook(bits).magnitudes[index] * codebook(bits).unit


@triton.constexpr_function
def _edge(bits: int, index: int) -> float:
    return codebook(bits).edges[index]


@triton.jit
def _pack_vectors(Vectors: tl.tensor, Out: tl.tensor, DIM: tl.constexpr, BITS: tl.constexpr) -> None:
    word, lane = tl.arange(0, DIM // 8)[:, None], tl.arange(0, 8)[None, :]
    vector = tl.program_id(0).to(tl.int64)
    x = tl.load(Vectors + vector * DIM + word * 8 + lane).to(tl.float32)
    norm_squared = tl.sum(tl.sum(x * x, 1), 0)
    rms = tl.sqrt(norm_squared / DIM)
    index = tl.zeros(x.shape, tl.int32)
    for i in tl.static_range((1 << BITS - 1) - 1):
        index += (tl.abs(x) > rms * _edge(BITS, i)).to(tl.int32)
    overlap = tl.sum(tl.sum(tl.abs(x) * _magnitude(index, BITS), 1), 0)
    codes = index + tl.where(x < 0, 1 << BITS - 1, 0)
    words = tl.sum(codes << lane * BITS, 1)[:, None]
    Out += vector * (DIM * BITS // 8 + 4)
    tl.store(Out + word * BITS + lane, (words >> lane % 4 * 8 & 255).to(tl.uint8), lane < BITS)
    Scale = (Out + DIM * BITS // 8).to(tl.pointer_type(tl.float32))
    tl.store(Scale, norm_squared / tl.maximum(overlap, 1e-30))


@kernel_for(pack_vectors_reference)
def pack_vectors(vectors: Tensor, bits: int) -> Tensor:
    count, dim = vectors.shape
    out = vectors.new_empty(count, dim * bits // 8 + 4, dtype=torch.uint8)
    _pack_vectors[(count,)](vectors.contiguous(), out, dim, bits, num_warps=1)
    return out


@triton.jit
def unpack_vectors(Packed: tl.tensor, mask: tl.tensor, DIM: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Unpacks float32 [n, DIM] from pointers [n, 1] to the vectors' bytes."""
    channel = tl.arange(0, DIM)[None, :]
    pair = tl.load(Packed + channel * BITS // 8, mask, 0).to(tl.int32)
    if 8 % BITS:  # a code may straddle two bytes
        pair |= tl.load(Packed + channel * BITS // 8 + 1, mask, 0).to(tl.int32) << 8
    codes = pair >> channel * BITS % 8
    magnitudes = _magnitude(codes & (1 << BITS - 1) - 1, BITS)
    scales = tl.load((Packed + DIM * BITS // 8).to(tl.pointer_type(tl.float32)), mask, 0.0)
    return tl.where(codes >> BITS - 1 & 1 != 0, -magnitudes, magnitudes) * scales
