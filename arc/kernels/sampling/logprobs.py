"""Logprobs of given tokens and of the likeliest ones. torch's own sums and ties would follow the batch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.dispatch import kernel_for
from arc.kernels.sampling.sample import load_logits


class Scores(NamedTuple):
    log_total: Tensor  # [n]: what a logit exceeds its logprob by
    chosen: Tensor  # [n]
    top_tokens: Tensor  # [n, count]: likeliest first, and of equals the lower id
    top: Tensor


def _likeliest(logits: Tensor, count: int) -> Tensor:
    """The first `count` columns of a stable descending argsort, without sorting the whole vocabulary."""
    least = logits.topk(min(max(count, 1), logits.shape[1])).values[:, -1:]
    candidates = (~(logits < least)).any(0).nonzero()[:, 0]  # those of any row, with ties and NaNs
    return candidates[logits[:, candidates].argsort(descending=True, stable=True)[:, :count]]


def score_tokens_reference(logits: Tensor, tokens: Tensor, count: int) -> Scores:
    """Scores `tokens` [n] under `logits` [n, vocab]. An id outside the vocabulary gets any score."""
    logits = logits.float()
    log_total = logits.logsumexp(-1, keepdim=True)
    top_tokens = _likeliest(logits, count)
    top = logits.gather(1, top_tokens)
    chosen = logits.gather(1, tokens.long().clamp(0, logits.shape[1] - 1)[:, None])
    return Scores(log_total[:, 0], (chosen - log_total)[:, 0], top_tokens.int().contiguous(), top - log_total)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["Tokens"])
def _score_tokens(
    Logits: tl.tensor, Tokens: tl.tensor, LogTotal: tl.tensor, Chosen: tl.tensor, TopTokens: tl.tensor,
    Top: tl.tensor, count: int, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, lane = tl.program_id(0), tl.arange(0, BLOCK)
    Logits += row.to(tl.int64) * VOCAB
    maxima, sums = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
        maxima = tl.maximum(maxima, load_logits(Logits, start, VOCAB, BLOCK))
    max_logit = tl.max(maxima)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
        sums += tl.exp(load_logits(Logits, start, VOCAB, BLOCK) - max_logit)
    log_total = max_logit + tl.log(tl.sum(sums))
    token = tl.minimum(tl.maximum(tl.load(Tokens + row), 0), VOCAB - 1)
    tl.store(LogTotal + row, log_total)
    tl.store(Chosen + row, tl.load(Logits + token).to(tl.float32) - log_total)

    last_logit, last_token = max_logit, tl.full([], -1, tl.int32)
    for rank in range(count):  # each pass finds the best of those that rank below the last
        best, argmax = tl.full([BLOCK], float("-inf"), tl.float32), tl.full([BLOCK], VOCAB - 1, tl.int32)
        for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
            x = load_logits(Logits, start, VOCAB, BLOCK)
            better = (x > best) & ((x < last_logit) | (x == last_logit) & (start + lane > last_token))
            best, argmax = tl.where(better, x, best), tl.where(better, start + lane, argmax)
        last_logit = tl.max(best)
        last_token = tl.min(tl.where(best == last_logit, argmax, VOCAB - 1))
        tl.store(TopTokens + row * count + rank, last_token)
        tl.store(Top + row * count + rank, last_logit - log_total)


@kernel_for(score_tokens_reference)
def score_tokens(logits: Tensor, tokens: Tensor, count: int) -> Scores:
    rows, vocab = logits.shape
    log_total, chosen, top = (
        logits.new_empty(shape, dtype=torch.float32) for shape in (rows, rows, (rows, count))
    )
    scores = Scores(log_total, chosen, torch.empty_like(top, dtype=torch.int32), top)
    _score_tokens[(rows,)](logits, tokens.int().contiguous(), *scores, count, vocab, 8192, num_warps=32)
    return scores
