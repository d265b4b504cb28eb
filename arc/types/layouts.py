"""The layouts in memory that kernels read, as far as sizes can be computed from them without torch."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

# How a quantised matrix is held; `arc.kernels.formats.weight_layout` has each. Stored formats share them.
WeightLayout = Literal[
    "fp8", "fp8_groups", "fp8_rows", "w8a8_rows", "w8a8_blocks",
    "int4g128", "int4g64", "int4g32", "nvfp4", "mxfp4", "rotated3", "rotated2", "trellis3", "trellis2",
]  # fmt: skip
ROW_MAJOR: tuple[WeightLayout, ...] = ("fp8_rows", "w8a8_rows", "w8a8_blocks")  # the others are in strips
INT4_GROUPS: dict[WeightLayout, int] = {"int4g128": 128, "int4g64": 64, "int4g32": 32}  # inputs to a scale
# In 16 bits, their weights are scaled before the product, as those of a dequantised copy are.
SCALED_FIRST: tuple[WeightLayout, ...] = ("fp8", "fp8_groups", "nvfp4", *INT4_GROUPS)
TRELLIS: tuple[WeightLayout, ...] = ("trellis3", "trellis2")
BITS: dict[WeightLayout, int] = {
    "fp8": 8,
    "fp8_groups": 8,
    "nvfp4": 4,
    "mxfp4": 4,
    "rotated3": 3,
    "rotated2": 2,
    "trellis3": 3,
    "trellis2": 2,
}
BITS |= dict.fromkeys(ROW_MAJOR, 8)
BITS |= dict.fromkeys(INT4_GROUPS, 4)
STRIP_ROWS, BLOCK = 16, 128  # a matrix in strips is held in tiles of so many rows by so many inputs
NVFP4_GROUP = 16  # inputs that share a scale
DENSE_TILE = 64  # tokens of unpacked pages that decode attention plans by
EXACT_GRID = 256  # no prompt's exact window reaches back past a multiple of this, so a hit can resume there
STATE_BLOCK = 32  # a prompt enters a recurrent state in blocks of so many tokens
CONV_TAPS = 4  # of the convolution before a recurrent state
FP8_GROUP = 64  # channels of a latent that share a scale
# Two slots follow a stream's entries, so that no shape depends on which tokens are padding.
BLANK, DISCARD = -2, -1  # one always reads as zeros; a write to the other is skipped, or never read


@dataclass(frozen=True)
class PageLayout:
    """One KV head's share of a TurboQuant page.

    The offsets are fields so that they are part of the key under which Triton caches a kernel.
    """

    tokens: int
    dim: int
    key_bits: int
    value_bits: int
    # Where each section starts, in bytes. The keys' codes come first, at 0.
    values: int
    mean: int
    key_scales: int
    value_scales: int
    mean_scale: int  # eight copies of it, so that every head starts on a memory sector
    size: int

    @classmethod
    def of(cls, tokens: int, dim: int, key_bits: int, value_bits: int) -> "PageLayout":
        plane = tokens * dim // 8
        sections = (key_bits * plane, value_bits * plane, dim, 2 * tokens, 2 * tokens, 32)
        return cls(tokens, dim, key_bits, value_bits, *accumulate(sections))
