"""The bytes of a TurboQuant page, with the torch code that defines them. docs/kv-cache.md has the method.

One KV head's share holds, in order: key codes [tokens, dim], value codes [dim, tokens], the mean key in int8,
the keys' and the values' scales in float16, and the mean's scale. Codes lie as a warp feeds the tensor cores.
"""

import functools
import math
from types import SimpleNamespace

import torch
import triton
from torch import Tensor

from arc.types.layouts import PageLayout

SINKS = 4
FP16_MAX = 65504.0


@triton.constexpr_function
def codebook(bits: int) -> SimpleNamespace:
    """Lloyd-Max levels for a unit Gaussian, as int8 so that they feed the integer tensor cores.

    A code is a sign bit over the index of a magnitude. `unit` is what one int8 step is worth, and `edges`
    part the magnitudes. The numbers stand here because Triton's cache key covers this function's text.
    """
    exact = {
        2: (0.4528, 1.5104),
        3: (0.2451, 0.7560, 1.3440, 2.1520),
        4: (0.1284, 0.3881, 0.6568, 0.9424, 1.2562, 1.6181, 2.0690, 2.7326),
    }[bits]
    unit = exact[-1] / 127
    magnitudes = tuple(round(level / unit) for level in exact)
    edges = tuple((magnitudes[i - 1] + magnitudes[i]) / 2 * unit for i in range(1, len(magnitudes)))
    levels = magnitudes + tuple(-level for level in magnitudes)
    return SimpleNamespace(unit=unit, magnitudes=magnitudes, levels=levels, edges=edges)


def sink_dtype(dtype: torch.dtype) -> torch.dtype:
    """The sinks' type: 16 bits even in a float32 model, so that they fit the smallest page."""
    return torch.float16 if dtype == torch.float32 else dtype


def sinks_of(head_page: Tensor, layout: PageLayout, dtype: torch.dtype) -> Tensor:
    """The exact first tokens, as a view [SINKS, heads, 2, dim] of a head page [heads, bytes]."""
    values = head_page.view(sink_dtype(dtype))[:, : SINKS * 2 * layout.dim]
    return values.unflatten(1, (SINKS, 2, layout.dim)).transpose(0, 1)


@functools.cache
def hadamard(dim: int, device: torch.device) -> Tensor:
    """The Hadamard matrix, which is orthonormal and symmetric, and so its own inverse."""
    matrix = torch.ones(1, 1)
    while len(matrix) < dim:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix * dim**-0.5).to(device)


def encode(exact: Tensor, skip: int, gains: Tensor, layout: PageLayout) -> Tensor:
    """Packs one page [tokens, heads, 2, dim] into bytes [heads, size]. The mean leaves out `skip` sinks."""
    rotated = (exact.float() * gains) @ hadamard(layout.dim, exact.device)
    keys, values = rotated.permute(2, 1, 0, 3)
    mean = keys[:, skip:].mean(1)
    mean_scale = mean.abs().amax(-1, keepdim=True).clamp_min(1e-20) / 127
    mean = (mean / mean_scale + 0.5).floor()
    key_codes, key_scales = quantise_reference(keys - (mean * mean_scale)[:, None], layout.key_bits)
    value_codes, value_scales = quantise_reference(values, layout.value_bits)
    sections = (
        _pack_tile(key_codes, layout.key_bits),
        _pack_tile(value_codes.mT, layout.value_bits),
        mean.to(torch.int8),
        key_scales.clamp_max(FP16_MAX).half(),
        value_scales.clamp_max(FP16_MAX).half(),
        mean_scale.expand(-1, 8),
    )
    return torch.cat([section.contiguous().view(torch.uint8) for section in sections], -1)


def decode(pages: Tensor, gains: Tensor, layout: PageLayout) -> Tensor:
    """Unpacks bytes [pages, heads, size] to float32 [pages * tokens, heads, 2, dim], in the model's basis."""
    cuts = (layout.values, layout.mean, layout.key_scales, layout.value_scales, layout.mean_scale)
    keys, values, mean, key_scales, value_scales, mean_scale = pages.tensor_split(cuts, -1)
    keys = _tile_levels(keys, layout.key_bits, layout.tokens, layout.dim)
    values = _tile_levels(values, layout.value_bits, layout.dim, layout.tokens).mT
    mean = mean.view(torch.int8) * mean_scale.view(torch.float32)[..., :1]
    keys = keys * key_scales.view(torch.float16)[..., None] + mean[..., None, :]
    values = values * value_scales.view(torch.float16)[..., None]
    rotated = torch.stack([keys.transpose(1, 2), values.transpose(1, 2)], -2).flatten(0, 1)
    return rotated @ hadamard(layout.dim, pages.device) / gains


def quantise_reference(x: Tensor, bits: int, refits: int = 0) -> tuple[Tensor, Tensor]:
    """Quantises vectors to codes, and the scale |x|²/⟨x, levels⟩ under which inner products are unbiased.

    Each of the `refits` chooses the codes again, for the scale that fitted the last ones best.
    """
    book, magnitudes = codebook(bits), x.abs()
    norm_squared = x.square().sum(-1, keepdim=True)
    fitted = (norm_squared / x.shape[-1]).sqrt()
    for _ in range(1 + refits):
        index = torch.zeros_like(x, dtype=torch.uint8)
        for edge in book.edges:
            index += magnitudes > edge * fitted
        levels = x.new_tensor(book.magnitudes)[index.int()]
        overlap = (magnitudes * levels).sum(-1, keepdim=True) * book.unit
        fitted = overlap / (levels.square().sum(-1, keepdim=True) * book.unit**2)
    return index + (x < 0).byte() * len(book.magnitudes), (norm_squared / overlap.clamp_min(1e-30))[..., 0]


@triton.constexpr_function
def fragment_shape(m: int, n: int) -> tuple[int, int, int]:
    """Cuts an eighth of a tile into (blocks down, a block's height, blocks of 32 across).

    It is stored block by block, which is how a warp holds a tensor core's left operand: its threads read
    neighbouring bytes, with no bank conflict.
    """
    height = min(8, m // 8)
    return m // 8 // height, height, n // 32


@functools.cache
def _storage_order(m: int, n: int, device: torch.device) -> Tensor:
    """Where in the flattened tile each stored code belongs, quarter by quarter."""
    cells = torch.arange(m * n, device=device).view(4, 2, *fragment_shape(m, n), 8, 4)
    # A 32-bit word holds four columns from each half of its quarter.
    return cells.permute(0, 2, 4, 3, 5, 1, 6).flatten()


def regroup(fields: Tensor, bits: int, new_bits: int) -> Tensor:
    """Cuts little-endian bit strings [n, fields] of `bits` a field into fields of `new_bits`."""
    span = math.lcm(bits, new_bits)
    old = torch.arange(0, span, bits, dtype=torch.int32, device=fields.device)
    new = torch.arange(0, span, new_bits, dtype=torch.int32, device=fields.device)
    runs = (fields.unflatten(1, (-1, len(old))).int() << old).sum(2, keepdim=True, dtype=torch.int32)
    return (runs >> new & (1 << new_bits) - 1).to(torch.uint8).flatten(1)


def to_planes(codes: Tensor, bits: int) -> Tensor:
    """Stores codes [..., n] as `bits` planes of nibbles.

    The codes fall into four quarters. Quarter q fills the low bits of plane q's nibbles, and the quarters
    that have no plane of their own share the bits that are left.
    """
    quarters = codes.chunk(4, -1)
    if bits == 4:
        planes = list(quarters)
    elif bits == 3:
        planes = [quarters[q] | (quarters[3] >> q & 1) << 3 for q in range(3)]
    else:
        planes = [quarters[q] | quarters[q + 2] << 2 for q in range(2)]
    nibbles = torch.cat(planes, -1)
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def from_planes(stored: Tensor, bits: int) -> Tensor:
    """Undoes `to_planes`."""
    planes = torch.stack([stored & 15, stored >> 4], -1).flatten(-2).chunk(bits, -1)
    quarters = [plane & (1 << bits) - 1 for plane in planes]
    if bits == 3:
        quarters.append(planes[0] >> 3 | planes[1] >> 3 << 1 | planes[2] >> 3 << 2)
    elif bits == 2:
        quarters += [plane >> 2 for plane in planes]
    return torch.cat(quarters, -1)


def levels_of(codes: Tensor, bits: int) -> Tensor:
    """Maps codes to their Lloyd-Max levels, which have unit variance."""
    book = codebook(bits)
    levels = torch.tensor(book.levels, device=codes.device) * book.unit
    return levels.index_select(0, codes.flatten().int()).view(codes.shape)


def _pack_tile(codes: Tensor, bits: int) -> Tensor:
    return to_planes(codes.flatten(-2)[..., _storage_order(*codes.shape[-2:], codes.device)], bits)


def _tile_levels(packed: Tensor, bits: int, m: int, n: int) -> Tensor:
    stored = from_planes(packed, bits)
    codes = torch.empty_like(stored).index_copy_(-1, _storage_order(m, n, packed.device), stored)
    return levels_of(codes, bits).unflatten(-1, (m, n))
