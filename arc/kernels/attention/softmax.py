"""Attention over exact keys and values: its definition, and one tile of an online softmax."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.attention.slots import padded
from arc.kernels.dispatch import NO_SCORE, ordered_sum


def attention_reference(queries: Tensor, kv: Tensor, visible: Tensor, scale: float) -> Tensor:
    """Attends queries [n, heads, dim] to `kv` [m, kv_heads, 2, dim], where `visible` [n, m] allows."""
    keys, values = kv.float().permute(2, 1, 0, 3)[:, None]
    out = torch.nn.functional.scaled_dot_product_attention(
        queries.float().transpose(0, 1)[None], keys, values, visible, scale=scale, enable_gqa=True
    )
    return out[0].transpose(0, 1).to(queries.dtype)


@triton.jit
def init_softmax(BLOCK_M: tl.constexpr, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Starts an online softmax: (acc, row_max, row_sum) before any tile."""
    acc = tl.zeros([BLOCK_M, padded(DIM)], tl.float32)
    return acc, tl.full([BLOCK_M], NO_SCORE, tl.float32), tl.zeros([BLOCK_M], tl.float32)


@triton.jit
def weigh_tile(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, visible: tl.tensor, scale: float, acc: tl.tensor,
    row_max: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Adds a tile's weighted values to `acc`, in base 2. `visible` may be None.

    Returns (acc, row_max, alpha, probs). The caller scales its sums by `alpha`, and adds `probs` to them.
    """
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    alpha = tl.exp2(row_max - new_max)
    probs = tl.exp2(scores * scale - new_max[:, None])
    acc = tl.dot(probs.to(values.dtype), values, acc * alpha[:, None], input_precision="ieee")
    return acc, new_max, alpha, probs


@triton.jit
def attend_tile(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, visible: tl.tensor, scale: float, acc: tl.tensor,
    row_max: tl.tensor, row_sum: tl.tensor, ORDERED: tl.constexpr = True,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Adds a tile to an online softmax in base 2, whose result is `acc / row_sum`. `visible` may be None.

    A kernel that has one tiling for all batches need not be `ORDERED`.
    """
    acc, row_max, alpha, probs = weigh_tile(queries, keys, values, visible, scale, acc, row_max)
    return acc, row_max, row_sum * alpha + (ordered_sum(probs) if ORDERED else tl.sum(probs, 1))
