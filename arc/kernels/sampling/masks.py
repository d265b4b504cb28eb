"""Applying grammars' token masks to logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.dispatch import kernel_for

BLOCK = 4096


def apply_masks_reference(logits: Tensor, index: Tensor, words: Tensor) -> None:
    """Sets `logits[index[i], t]` to -inf unless bit t % 32 of `words[i, t // 32]` is set."""
    bits = (words[..., None] >> torch.arange(32, device=words.device, dtype=torch.int32) & 1).flatten(1)
    logits[index] = logits[index].masked_fill_(bits[:, : logits.shape[1]] == 0, -torch.inf)


@triton.jit(do_not_specialize_on_alignment=["Index"])
def _apply_masks(
    Logits: tl.tensor, Index: tl.tensor, Words: tl.tensor, VOCAB: tl.constexpr, WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    mask, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(Words + mask * WORDS + token // 32, token < VOCAB, -1)
    tl.store(Logits + tl.load(Index + mask) * VOCAB + token, float("-inf"), (words >> token % 32 & 1) == 0)


@kernel_for(apply_masks_reference)
def apply_masks(logits: Tensor, index: Tensor, words: Tensor) -> None:
    vocab = logits.shape[1]
    _apply_masks[len(index), triton.cdiv(vocab, BLOCK)](logits, index, words, vocab, words.shape[1], BLOCK)
