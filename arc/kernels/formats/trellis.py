"""A bit-shift trellis with a computed codebook (Tseng et al., QTIP, 2024). docs/experts.md defines it.

The codes of 64 weights form a ring of bits, called a run. Each step of four weights has a state: the 16 bits
from its own codes on. A hash of the state gives its four int8 levels as one word, which is a register of the
tensor cores' operand. A run is all that one thread holds of a tile, so decoding needs no exchange.
"""

from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.kv_quant.page_format import regroup
from arc.types.layouts import BLOCK

STATES, STEPS, STEP_WEIGHTS = 2**16, 16, 4
RUN_WEIGHTS = STEPS * STEP_WEIGHTS


@triton.constexpr_function
def trellis_book(bits: int) -> SimpleNamespace:
    """The hash's two factors, and what one int8 step is worth. Saved weights depend on them.

    They left the least error on Gaussian weights, of the random ones that were tried. The numbers stand here
    because Triton's cache key covers this function's text.
    """
    first, second, unit = {2: (0x3DE23027, 0x0A88DEEB, 0.02), 3: (0xDCA86633, 0xDD3F17AD, 0.0216)}[bits]
    return SimpleNamespace(first=first, second=second, unit=unit)


def state_levels_reference(states: Tensor, bits: int) -> Tensor:
    """The int8 levels [..., 4] of int64 states. Each is a sum of two bytes, so that few are extreme."""
    book = trellis_book(bits)
    first = states * book.first & 0xFFFFFFFF
    second = (first >> 16) * book.second
    words = (first & 0x7F7F7F7F) + (second | 0x80808080)
    return words.int()[..., None].view(torch.int8)


@triton.jit
def state_levels(states: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """As `state_levels_reference`, from uint32 states to words of four levels."""
    first = states * tl.full([], trellis_book(BITS).first, tl.uint32)
    second = (first >> 16) * tl.full([], trellis_book(BITS).second, tl.uint32)
    return (first & 0x7F7F7F7F) + (second | tl.full([], 0x80808080, tl.uint32))


def run_columns(device: torch.device) -> Tensor:
    """The columns [4, 32] of a group that the same runs cover."""
    return torch.arange(BLOCK, device=device).view(8, 4, 4).transpose(0, 1).flatten(1)


def to_runs(x: Tensor) -> Tensor:
    """Arranges [rows, 32], on one set of `run_columns`, as runs [rows / 2, 64]."""
    return x.reshape(-1, 2, 8, 32).transpose(1, 2).reshape(-1, RUN_WEIGHTS)


def from_runs(runs: Tensor) -> Tensor:
    return runs.reshape(-1, 8, 2, 32).transpose(1, 2).reshape(-1, 32)


# From (strip, half of the rows, lane row, group, step, lane column, weight of the step) to runs.
_TILE_ORDER = (0, 3, 2, 5, 1, 4, 6)


def tiles_to_runs(x: Tensor) -> Tensor:
    """Arranges a matrix as runs [strips, groups, 32, 64], which are numbered as a warp's threads are."""
    return x.reshape(len(x) // 16, 2, 8, -1, 8, 4, 4).permute(_TILE_ORDER).flatten(4).flatten(2, 3)


def runs_to_tiles(runs: Tensor) -> Tensor:
    ordered = runs.reshape(*runs.shape[:2], 8, 4, 2, 8, 4)
    return ordered.permute([_TILE_ORDER.index(axis) for axis in range(7)]).reshape(16 * len(runs), -1)


def run_levels(codes: Tensor, bits: int) -> Tensor:
    """The float32 levels of runs' codes [..., 64]. They have about unit variance."""
    places = bits * torch.arange(STEP_WEIGHTS, device=codes.device)
    own = (codes.unflatten(-1, (STEPS, STEP_WEIGHTS)).long() << places).sum(-1)
    states = (own | own.roll(-1, -1) << STEP_WEIGHTS * bits) % STATES
    return state_levels_reference(states, bits).flatten(-2) * float(trellis_book(bits).unit)


def interleave_runs(codes: Tensor, bits: int) -> Tensor:
    """Lays out uint8 codes [rows, inputs] as a matrix's words. Each of `bits` planes has 8 bytes of a run."""
    runs = tiles_to_runs(codes)
    octets = regroup(runs.reshape(-1, RUN_WEIGHTS), bits, 8).view(*runs.shape[:3], bits, 8)
    return octets.transpose(2, 3).flatten(2).view(torch.int32)


def trellis_levels(words: Tensor, bits: int) -> Tensor:
    """The levels [rows, groups, 128] of a matrix's words."""
    octets = words.view(torch.uint8).unflatten(2, (bits, 32, 8)).transpose(2, 3)
    codes = regroup(octets.reshape(-1, 8 * bits), 8, bits).view(*octets.shape[:3], RUN_WEIGHTS)
    return runs_to_tiles(run_levels(codes, bits)).unflatten(1, (-1, BLOCK))


@triton.jit
def _levels_of_steps(run: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """The levels of some steps of a run's words, with an axis for each bit of the step, the lowest first."""
    if COUNT > 1:
        early = _levels_of_steps(run, FIRST, COUNT // 2)
        levels = tl.join(early, _levels_of_steps(run, FIRST + COUNT // 2, COUNT // 2))
    else:
        BITS: tl.constexpr = len(run) // 2
        WORD: tl.constexpr = 4 * BITS * FIRST // 32
        SHIFT: tl.constexpr = 4 * BITS * FIRST % 32
        states = run[WORD] >> SHIFT
        if SHIFT > 16:
            states |= run[(WORD + 1) % len(run)] << 32 - SHIFT
        levels = state_levels(states & 0xFFFF, BITS)
    return levels


@triton.jit
def decode_runs(a: tl.tensor, b: tl.tensor, c: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Decodes planes [strips, 64] to words of four levels [rows, 32]. At 2 bits `c` is not read."""
    STRIPS: tl.constexpr = a.shape[0]
    a0, a1 = tl.split(tl.reshape(a, (STRIPS, 32, 2)))
    b0, b1 = tl.split(tl.reshape(b, (STRIPS, 32, 2)))
    if BITS == 2:
        words = _levels_of_steps((a0, a1, b0, b1), 0, 16)
    else:
        c0, c1 = tl.split(tl.reshape(c, (STRIPS, 32, 2)))
        words = _levels_of_steps((a0, a1, b0, b1, c0, c1), 0, 16)
    # From (strip, lane row, lane column, the step's three lower bits, half of the rows).
    words = tl.permute(tl.reshape(words, (STRIPS, 8, 4, 2, 2, 2, 2)), (0, 6, 1, 5, 4, 3, 2))
    return tl.reshape(words, (STRIPS * 16, 32))


@triton.jit
def pair_steps(x: tl.tensor) -> tl.tensor:
    """Reorders the columns of [rows, 128] so that those of two steps of a run are adjacent.

    With few tokens, the tensor cores' instruction gives a thread eight adjacent columns and not four. Integer
    sums are exact, so reordering both operands changes no bit.
    """
    steps = tl.reshape(x, (x.shape[0], 4, 2, 4, 4))
    return tl.reshape(tl.permute(steps, (0, 1, 3, 2, 4)), x.shape)
