"""Drawing one token from each vector of logits, with no sort and no host sync.

The draw is the Gumbel-max trick, with noise hashed from (seed, position, token), so it depends neither
on the batch nor on how often the request was preempted. Tokens tied with the last one that top-k or
top-p keeps are kept too.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.dispatch import kernel_for
from arc.types.step import NOT_FINITE

_MASK = 0xFFFFFFFF
_NOT_FINITE = tl.constexpr(NOT_FINITE)


def _hash_reference(x: Tensor) -> Tensor:
    x = (x ^ x >> 16) * 0x7FEB352D & _MASK
    x = (x ^ x >> 15) * 0x846CA68B & _MASK
    return x ^ x >> 16


def sample_reference(
    logits: Tensor, rows: Tensor, settings: Tensor, seeds: Tensor, positions: Tensor
) -> Tensor:
    """Draws for `positions`. `rows` index `seeds` and `settings` (temperature, top-k, top-p, min-p).

    Logits with a NaN or +inf, or with nothing above -inf, draw `NOT_FINITE`.
    """
    chosen = logits.argmax(-1).int().masked_fill_(~logits.amax(-1).isfinite(), NOT_FINITE)
    for i, row in enumerate(rows.tolist()):
        temperature, top_k, top_p, min_p = settings[row].tolist()
        if temperature == 0 or chosen[i] == NOT_FINITE:
            continue
        scaled = (logits[i].float() - logits[i].max()) / temperature
        ranked = scaled.sort(descending=True).values
        floor = torch.tensor(min_p, device=logits.device).log()
        if 0 < top_k < len(ranked):
            ranked = ranked[ranked >= ranked[int(top_k) - 1]]
        if top_p < 1:
            probs = ranked.double().softmax(0)
            ranked = ranked[: 1 + int((probs.cumsum(0) < top_p).sum())]
        key = _hash_reference(_hash_reference(seeds[row] & _MASK) + positions[i] & _MASK)
        token = torch.arange(len(scaled), device=logits.device)
        bits = _hash_reference(_hash_reference(token ^ key) + (seeds[row] >> 32) + key & _MASK)
        noise = -(-(((bits >> 9).float() + 0.5) * 2.0**-23).log()).log()
        chosen[i] = (scaled + noise).where(scaled >= torch.maximum(floor, ranked[-1]), -torch.inf).argmax()
    return chosen


@triton.jit
def _hash(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16


@triton.jit
def load_logits(Logits: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    token = start + tl.arange(0, BLOCK)
    return tl.load(Logits + token, token < VOCAB, float("-inf")).to(tl.float32)


@triton.jit
def _mass_from(
    Logits: tl.tensor, cutoff: tl.tensor, max_logit: tl.tensor, inv_temp: tl.tensor, VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Sums the mass of the logits from `cutoff` up; also finds their least, and the greatest of the rest.

    A logit's mass is exp((logit - max_logit) * inv_temp), so an `inv_temp` of 0 counts the logits.
    """
    mass = tl.zeros([BLOCK], tl.float32)
    above = tl.full([BLOCK], float("inf"), tl.float32)
    below = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
        x = load_logits(Logits, start, VOCAB, BLOCK)
        kept = x >= cutoff
        mass += tl.where(kept, tl.exp((x - max_logit) * inv_temp), 0.0)
        above = tl.where(kept, tl.minimum(above, x), above)
        below = tl.where(kept, below, tl.maximum(below, x))
    # As integers, since the order of a float sum would follow the logits' type, and that the batch.
    total = tl.sum((mass * 2.0**32).to(tl.int64)).to(tl.float32) * 2.0**-32
    return total, tl.min(above), tl.max(below)


@triton.jit
def _highest_cutoff(
    Logits: tl.tensor, low: tl.tensor, max_logit: tl.tensor, inv_temp: tl.tensor, wanted: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Bisects for the greatest cutoff that keeps the `wanted` mass. Both ends snap to real logits."""
    high = max_logit
    while low < high:
        middle = 0.5 * low + 0.5 * high
        cutoff = tl.where(middle > low, middle, high)
        mass, above, below = _mass_from(Logits, cutoff, max_logit, inv_temp, VOCAB, BLOCK)
        low, high = tl.where(mass >= wanted, above, low), tl.where(mass >= wanted, high, below)
    return low


@triton.jit(do_not_specialize_on_alignment=["Rows", "Positions"])
def _sample(
    Logits: tl.tensor, Rows: tl.tensor, Settings: tl.tensor, Seeds: tl.tensor, Positions: tl.tensor,
    Chosen: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.load(Rows + tl.program_id(0))
    Logits += tl.program_id(0).to(tl.int64) * VOCAB
    temperature, lane = tl.load(Settings + 4 * row), tl.arange(0, BLOCK)
    best, argmax = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
        x = load_logits(Logits, start, VOCAB, BLOCK)
        x = tl.where(x == x, x, float("inf"))  # a maximum would pass over a NaN
        best, argmax = tl.maximum(best, x), tl.where(x > best, start + lane, argmax)
    max_logit = tl.max(best)
    finite = tl.abs(max_logit) < float("inf")
    if (temperature > 0) & finite:
        inv_temp = 1 / temperature
        top_k, top_p = tl.load(Settings + 4 * row + 1), tl.load(Settings + 4 * row + 2)
        cutoff = max_logit - 32 * temperature  # the noise spans less than 20, so nothing lower could be drawn
        if (top_k > 0) & (top_k < VOCAB):
            cutoff = _highest_cutoff(Logits, cutoff, max_logit, 0.0, top_k, VOCAB, BLOCK)
        if top_p < 1:
            mass, lowest, _ = _mass_from(Logits, cutoff, max_logit, inv_temp, VOCAB, BLOCK)
            cutoff = _highest_cutoff(Logits, lowest, max_logit, inv_temp, top_p * mass, VOCAB, BLOCK)
        cutoff = tl.maximum(cutoff, max_logit + temperature * tl.log(tl.load(Settings + 4 * row + 3)))
        seed = tl.load(Seeds + row)
        key = _hash(_hash(seed.to(tl.uint32)) + tl.load(Positions + tl.program_id(0)).to(tl.uint32))
        best = tl.full([BLOCK], float("-inf"), tl.float32)
        for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
            x = load_logits(Logits, start, VOCAB, BLOCK)
            bits = _hash(_hash((start + lane).to(tl.uint32) ^ key) + (seed >> 32).to(tl.uint32) + key)
            noise = -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))
            x = tl.where(x >= cutoff, (x - max_logit) * inv_temp + noise, float("-inf"))
            best, argmax = tl.maximum(best, x), tl.where(x > best, start + lane, argmax)
    token = tl.min(tl.where(best == tl.max(best), argmax, VOCAB - 1))
    tl.store(Chosen + tl.program_id(0), tl.where(finite, token, _NOT_FINITE))


@kernel_for(sample_reference)
def sample(logits: Tensor, rows: Tensor, settings: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    count, vocab = logits.shape
    chosen = rows.new_empty(count, dtype=torch.int32)
    _sample[(count,)](logits, rows, settings, seeds, positions, chosen, vocab, 8192, num_warps=32)
    return chosen
