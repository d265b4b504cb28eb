"""Prompt lookup: guesses that a sequence goes on as it did the last time that it ended this way."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.dispatch import kernel_for

MAX_NGRAM = 4


def look_up_reference(tokens: Tensor, rows: Tensor, lengths: Tensor, count: int) -> Tensor:
    """Drafts what followed the latest of the longest matches of each row's end, at `lengths[row]`."""
    drafts = tokens.new_zeros(len(rows), count)
    for i, row in enumerate(rows.tolist()):
        last = int(lengths[row])
        if last > 0:
            earlier = torch.arange(last, device=tokens.device)
            back = torch.arange(MAX_NGRAM, device=tokens.device)[:, None]
            suffix = tokens[row, (last - back).clamp_min(0)]
            equal = (tokens[row, (earlier - back).clamp_min(0)] == suffix) & (earlier >= back)
            match = int((equal.cumprod(0).sum(0) * last + earlier).argmax())
            # A continuation that runs into the end repeats itself.
            drafts[i] = tokens[row, [match + 1 + step % (last - match) for step in range(count)]]
    return drafts


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["Rows"])
def _look_up(
    Tokens: tl.tensor, Rows: tl.tensor, Lengths: tl.tensor, Drafts: tl.tensor, count: int, width: tl.int64,
    MAX_NGRAM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, lane = tl.load(Rows + tl.program_id(0)), tl.arange(0, BLOCK)
    Row, last = Tokens + row * width, tl.load(Lengths + row).to(tl.int32)
    best = tl.zeros([BLOCK], tl.int32)
    for start in range(0, last, BLOCK):
        earlier = start + lane
        equal, score = earlier < last, tl.where(earlier < last, earlier, 0)
        for back in tl.static_range(MAX_NGRAM):
            equal &= earlier >= back
            equal &= tl.load(Row + earlier - back, equal) == tl.load(Row + tl.maximum(last - back, 0))
            score += tl.where(equal, last, 0)
        best = tl.maximum(best, score)
    match = tl.max(best) % tl.maximum(last, 1)
    drafts = tl.load(Row + match + 1 + lane % tl.maximum(last - match, 1), (lane < count) & (last > 0), 0)
    tl.store(Drafts + tl.program_id(0) * count + lane, drafts, lane < count)


@kernel_for(look_up_reference)
def look_up(tokens: Tensor, rows: Tensor, lengths: Tensor, count: int) -> Tensor:
    drafts = tokens.new_empty(len(rows), count)
    _look_up[(len(rows),)](
        tokens, rows, lengths, drafts, count, tokens.stride(0), MAX_NGRAM, 2048, num_warps=8
    )
    return drafts
