"""TurboQuant's rotation and codes inside a kernel. `page_format` defines the same things in torch.

The reshapes and joins here only rename registers, so a tile goes from shared memory to the tensor
cores without passing through it again.
"""

import triton
import triton.language as tl

from arc.kernels.dispatch import log2
from arc.kernels.kv_quant.page_format import FP16_MAX, codebook, fragment_shape

_FP16_MAX = tl.constexpr(FP16_MAX)


@triton.constexpr_function
def _table_word(bits: int, index: int) -> int:
    """Four int8 entries of the table that `prmt` reads: all the levels, or at 4 bits their magnitudes."""
    return sum((level & 255) << 8 * i for i, level in enumerate(codebook(bits).levels[4 * index :][:4]))


@triton.jit
def rotate(x: tl.tensor) -> tl.tensor:
    """Applies the orthonormal Hadamard transform to each vector of [n, dim], as butterflies."""
    count: tl.constexpr = x.shape[0]
    dim: tl.constexpr = x.shape[1]
    second = tl.arange(0, 2)[None, :, None] == 1
    for stage in tl.static_range(log2(dim)):
        pairs = tl.reshape(x, (count * dim >> stage + 1, 2, 1 << stage))
        total = tl.sum(pairs, 1, keep_dims=True)
        x = tl.reshape(tl.where(second, total - 2 * pairs, total), (count, dim))
    return x * dim**-0.5


@triton.jit
def hadamard_signs(i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """Entries of the Hadamard matrix of any size up to 4096: -1 where `i & j` has odd parity."""
    bits = i & j
    return 1 - 2 * (0x6996 >> (bits ^ bits >> 4 ^ bits >> 8) % 16 & 1)


@triton.jit
def _permute_bytes(low: tl.tensor, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """Makes four lookups in an 8-byte table. A selector's top bit asks for the entry's sign instead."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selectors], tl.uint32, True, 1
    )


@triton.jit
def _look_up(nibbles: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Maps the four codes in the low half of each word to four int8 levels."""
    low = tl.full(nibbles.shape, _table_word(BITS, 0), tl.uint32)
    high = tl.full(nibbles.shape, _table_word(BITS, 1), tl.uint32)
    levels = _permute_bytes(low, high, nibbles)
    if BITS == 4:
        # The magnitudes' sign is 0, so a code gives its magnitude in one of the two lookups and 0 in the
        # other. Adding 128 keeps the subtraction from borrowing across bytes.
        levels = (levels + 0x80808080 - _permute_bytes(low, high, nibbles ^ 0x88888888)) ^ 0x80808080
    return levels


@triton.jit
def _stack(top: tl.tensor, bottom: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(top, bottom), (2, 0, 1)), (2 * top.shape[0], top.shape[1]))


@triton.jit
def _halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.permute(tl.reshape(x, (2, x.shape[0] // 2, x.shape[1])), (1, 2, 0)))


@triton.jit
def look_up_halves(nibbles: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    codes = nibbles & 0x11111111 * ((1 << BITS) - 1)
    return _look_up(codes, BITS), _look_up(codes >> 16, BITS)


@triton.jit
def _quarter(nibbles: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    low, high = look_up_halves(nibbles, BITS)
    return _stack(low, high)


@triton.jit
def fourth_quarter(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Gathers the fourth quarter of 3-bit codes from the top bit of each plane's nibbles."""
    return a >> 3 & 0x11111111 | b >> 2 & 0x22222222 | c >> 1 & 0x44444444


@triton.jit
def bytes_of(words: tl.tensor) -> tl.tensor:
    """Splits 32-bit words [m, n] into int8 [m, 4 * n]."""
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    return tl.reshape(tl.join(even, odd), (words.shape[0], 4 * words.shape[1]))


@triton.jit
def _plane_words(Planes: tl.tensor, plane: tl.constexpr, WORDS: tl.constexpr) -> tl.tensor:
    return Planes.to(tl.pointer_type(tl.uint32)) + plane * WORDS + tl.arange(0, WORDS)


@triton.jit
def _load_plane(Planes: tl.tensor, plane: tl.constexpr, M: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    words = tl.load(_plane_words(Planes, plane, M * N // 32))
    shape: tl.constexpr = fragment_shape(M, N)
    words = tl.reshape(words, (shape[0], shape[2], shape[1], 8))
    return tl.reshape(tl.permute(words, (0, 2, 1, 3)), (M // 8, N // 4))


@triton.jit
def _store_plane(
    Planes: tl.tensor, plane: tl.constexpr, words: tl.tensor, M: tl.constexpr, N: tl.constexpr
) -> None:
    shape: tl.constexpr = fragment_shape(M, N)
    words = tl.reshape(words, (shape[0], shape[1], shape[2], 8))
    words = tl.reshape(tl.permute(words, (0, 2, 1, 3)), (M * N // 32,))
    tl.store(_plane_words(Planes, plane, M * N // 32), words)


@triton.jit
def load_levels(Planes: tl.tensor, M: tl.constexpr, N: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Loads a tile of codes as int8 levels [M, N]."""
    a, b = _load_plane(Planes, 0, M, N), _load_plane(Planes, 1, M, N)
    if BITS == 2:
        c, d = a >> 2, b >> 2
    elif BITS == 3:
        c = _load_plane(Planes, 2, M, N)
        d = fourth_quarter(a, b, c)
    else:
        c, d = _load_plane(Planes, 2, M, N), _load_plane(Planes, 3, M, N)
    top = _stack(_quarter(a, BITS), _quarter(b, BITS))
    bottom = _stack(_quarter(c, BITS), _quarter(d, BITS))
    return bytes_of(_stack(top, bottom))


@triton.jit
def _nibbles(quarter: tl.tensor) -> tl.tensor:
    low, high = _halves(quarter)
    return low | high << 16


@triton.jit
def store_codes(Planes: tl.tensor, codes: tl.tensor, BITS: tl.constexpr) -> None:
    M: tl.constexpr = codes.shape[0]
    N: tl.constexpr = codes.shape[1]
    shifts = 4 * tl.arange(0, 4).to(tl.uint32)
    top, bottom = _halves(tl.sum(tl.reshape(codes, (M, N // 4, 4)) << shifts[None, None, :], 2))
    a, b = _halves(top)
    c, d = _halves(bottom)
    a, b, c, d = _nibbles(a), _nibbles(b), _nibbles(c), _nibbles(d)
    if BITS == 2:
        a, b = a | c << 2, b | d << 2
    elif BITS == 3:
        a, b, c = a | (d & 0x11111111) << 3, b | (d & 0x22222222) << 2, c | (d & 0x44444444) << 1
    planes = (a, b, c, d)
    for plane in tl.static_range(BITS):
        _store_plane(Planes, plane, planes[plane], M, N)


@triton.jit
def quantise(x: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Quantises vectors [n, dim] to their codes, and an unbiased scale for each."""
    book: tl.constexpr = codebook(BITS)
    norm_squared = tl.sum(x * x, 1)
    rms = tl.sqrt(norm_squared / x.shape[1])[:, None]
    magnitude = tl.abs(x)
    codes = tl.where(x < 0, 1 << BITS - 1, 0).to(tl.uint32)
    levels = tl.full(x.shape, book.magnitudes[0], tl.float32)
    for i in tl.static_range((1 << BITS - 1) - 1):
        above = magnitude > book.edges[i] * rms
        codes += above.to(tl.uint32)
        levels = tl.where(above, book.magnitudes[i + 1], levels)
    scales = norm_squared / tl.maximum(tl.sum(magnitude * levels, 1) * book.unit, 1e-30)
    return codes, tl.minimum(scales, _FP16_MAX).to(tl.float16)


@triton.jit
def to_int8(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Quantises vectors [n, dim] to int8, and a scale for each: 1/127 of its largest magnitude."""
    scale = tl.maximum(tl.max(tl.abs(x), 1), 1e-20) / 127
    return tl.floor(x / scale[:, None] + 0.5).to(tl.int8), scale


@triton.jit
def section(Page: tl.tensor, offset: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return (Page + offset).to(tl.pointer_type(dtype))


@triton.jit
def sinks(Page: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Points to one head's [SINKS, 2, dim] in a head page, for a model whose type is `dtype`."""
    return section(Page, 0, tl.float16 if dtype == tl.float32 else dtype)
