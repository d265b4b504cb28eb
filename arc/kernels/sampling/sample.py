"""Drawing one token per row of logits, with no sort and no host sync.

The draw is the Gumbel-max trick, with noise hashed from (seed, position, token), so it depends neither
on the batch nor on how often the request was preempted. Tokens tied with the last one that top-k or
top-p keeps are kept too.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.dispatch import kernel_for

_MASK = 0xFFFFFFFF


def _scramble_reference(x: Tensor) -> Tensor:
    x = (x ^ x >> 16) * 0x7FEB352D & _MASK
    x = (x ^ x >> 15) * 0x846CA68B & _MASK
    return x ^ x >> 16


def sample_reference(
    logits: Tensor, rows: Tensor, settings: Tensor, seeds: Tensor, positions: Tensor
) -> Tensor:
    """`rows` index `settings` (temperature, top-k, top-p, min-p) and `seeds`. `positions` are the tokens'."""
    chosen = logits.argmax(-1)
    for i, row in enumerate(rows.tolist()):
        temperature, top_k, top_p, min_p = settings[row].tolist()
        if temperature == 0:
            continue
        scaled = (logits[i].float() - logits[i].max()) / temperature
        ranked = scaled.sort(descending=True).values
        floor = torch.tensor(min_p, device=logits.device).log()
        if 0 < top_k < len(ranked):
            ranked = ranked[ranked >= ranked[int(top_k) - 1]]
        if top_p < 1:
            mass = ranked.double().softmax(0)
            ranked = ranked[: 1 + int((mass.cumsum(0) < top_p).sum())]  # never empty, even for NaNs
        key = _scramble_reference(_scramble_reference(seeds[row] & _MASK) + positions[i] & _MASK)
        token = torch.arange(len(scaled), device=logits.device)
        bits = _scramble_reference(_scramble_reference(token ^ key) + (seeds[row] >> 32) + key & _MASK)
        noise = -(-(((bits >> 9).float() + 0.5) * 2.0**-23).log()).log()
        chosen[i] = (scaled + noise).where(scaled >= torch.maximum(floor, ranked[-1]), -torch.inf).argmax()
    return chosen


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16


@triton.jit
def _logits(Row: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    token = start + tl.arange(0, BLOCK)
    return tl.load(Row + token, token < VOCAB, float("-inf")).to(tl.float32)


@triton.jit
def _weigh(
    Row: tl.tensor,
    cut: tl.tensor,
    top: tl.tensor,
    sharpness: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weight of the logits from `cut` up, the least of them, and the greatest of the rest.

    A logit weighs exp((logit - top) * sharpness), so a sharpness of 0 counts.
    """
    weight = tl.zeros([BLOCK], tl.float32)
    above, below = tl.full([BLOCK], float("inf"), tl.float32), tl.full([BLOCK], float("-inf"), tl.float32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
        x = _logits(Row, start, VOCAB, BLOCK)
        kept = x >= cut
        weight += tl.where(kept, tl.exp((x - top) * sharpness), 0.0)
        above, below = (
            tl.where(kept, tl.minimum(above, x), above),
            tl.where(kept, below, tl.maximum(below, x)),
        )
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def _highest_cut(
    Row: tl.tensor, low: tl.tensor, top: tl.tensor, sharpness: tl.tensor, wanted: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Bisects for the greatest cut that keeps the `wanted` weight. Both ends snap to real logits."""
    high = top
    while low < high:
        middle = 0.5 * low + 0.5 * high
        weight, above, below = _weigh(Row, tl.where(middle > low, middle, high), top, sharpness, VOCAB, BLOCK)
        low, high = tl.where(weight >= wanted, above, low), tl.where(weight >= wanted, high, below)
    return low


@triton.jit(do_not_specialize_on_alignment=["Rows", "Positions"])
def _sample(
    Logits: tl.tensor, Rows: tl.tensor, Settings: tl.tensor, Seeds: tl.tensor, Positions: tl.tensor,
    Chosen: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, Row = tl.load(Rows + tl.program_id(0)), Logits + tl.program_id(0).to(tl.int64) * VOCAB
    temperature, lane = tl.load(Settings + 4 * row), tl.arange(0, BLOCK)
    best, where = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
        x = _logits(Row, start, VOCAB, BLOCK)
        best, where = tl.maximum(best, x), tl.where(x > best, start + lane, where)
    if temperature > 0:
        top, sharpness = tl.max(best), 1 / temperature
        top_k, top_p = tl.load(Settings + 4 * row + 1), tl.load(Settings + 4 * row + 2)
        cut = top - 32 * temperature  # the noise spans less than 20, so nothing lower could be drawn
        if (top_k > 0) & (top_k < VOCAB):
            cut = _highest_cut(Row, cut, top, 0.0, top_k, VOCAB, BLOCK)
        if top_p < 1:
            mass, lowest, _ = _weigh(Row, cut, top, sharpness, VOCAB, BLOCK)
            cut = _highest_cut(Row, lowest, top, sharpness, top_p * mass, VOCAB, BLOCK)
        cut = tl.maximum(cut, top + temperature * tl.log(tl.load(Settings + 4 * row + 3)))
        seed = tl.load(Seeds + row)
        key = _scramble(_scramble(seed.to(tl.uint32)) + tl.load(Positions + tl.program_id(0)).to(tl.uint32))
        best = tl.full([BLOCK], float("-inf"), tl.float32)
        for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
            x = _logits(Row, start, VOCAB, BLOCK)
            bits = _scramble(_scramble((start + lane).to(tl.uint32) ^ key) + (seed >> 32).to(tl.uint32) + key)
            noise = -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))
            x = tl.where(x >= cut, (x - top) * sharpness + noise, float("-inf"))
            best, where = tl.maximum(best, x), tl.where(x > best, start + lane, where)
    # NaN logits match nothing; the fallback keeps the id inside the vocabulary.
    tl.store(Chosen + tl.program_id(0), tl.min(tl.where(best == tl.max(best), where, VOCAB - 1)))


@kernel_for(sample_reference)
def sample(logits: Tensor, rows: Tensor, settings: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    count, vocab = logits.shape
    chosen = rows.new_empty(count)
    _sample[(count,)](logits, rows, settings, seeds, positions, chosen, vocab, 8192, num_warps=32)
    return chosen
