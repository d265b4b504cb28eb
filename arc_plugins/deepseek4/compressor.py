"""Pooling blocks of tokens into compressed entries."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from arc.plugins.kernels import dependent_launch, kernel_for, pdl_launch_dependents, pdl_wait
from arc.plugins.layers import Batch, Linear, RingLayer, RMSNorm, VectorLayer
from arc_plugins.deepseek4.config import V4Config, xs_window
from arc_plugins.deepseek4.precision import fp32_linear, fp32_parameter
from arc_plugins.deepseek4.rotary import Norm, apply_rope, cos_sin_of


class Compressor(nn.Module):
    """Pools blocks of `ratio` tokens. It owns two streams: raw entries at `stream`, and pooled ones next."""

    def __init__(self, config: V4Config, ratio: int, dim: int, stream: int) -> None:
        super().__init__()
        self.config, self.ratio, self.raw, self.entries = config, ratio, stream, stream + 1
        width = xs_window(ratio).groups * dim
        self.proj = Linear(config.hidden_size, {"wkv": width, "wgate": width})
        self.ape = fp32_parameter(ratio, width)
        self.norm = RMSNorm(dim, config.rms_norm_eps)

    def plan(self, batch: Batch) -> Tensor:
        """Makes the step's plans that `forward` reads, and returns the cosines and sines among them.

        Compressors share the plans, and run side by side.
        """
        _ = batch.ring(self.raw).plan, batch.vectors(self.entries).write_slots
        return cos_sin_of(batch.tokens, self.config, self.ratio, stride=self.ratio)

    def forward(self, x: Tensor, batch: Batch) -> VectorLayer:
        """Writes an entry for each block that these tokens close, and returns all the entries."""
        entries, cos_sin = batch.vectors(self.entries), self.plan(batch)
        ring, raw = batch.ring(self.raw), self.proj.adapt(x, fp32_linear(x, self.proj.weight))
        if len(cos_sin):
            pooled = pool(raw, ring, self.ape, x.dtype)
            norm = Norm(self.norm.eps, self.norm.weight)
            entries.write(apply_rope(pooled, cos_sin, norm))
        ring.write(raw)
        return entries


def pool_reference(raw: Tensor, ring: RingLayer, ape: Tensor, dtype: torch.dtype) -> Tensor:
    """Pools each closing token's span of values, weighted channel by channel by a softmax of their scores."""
    ratio = len(ape)
    spans = ring.spans(raw).unflatten(1, (-1, ratio))
    values, scores = spans.chunk(2, -1)  # [entries, blocks, ratio, width]
    scores = scores + ape
    if values.shape[1] == 2:
        first = ring.tokens.closing(ratio).positions < ratio
        scores[:, 0].masked_fill_(first[:, None, None], -torch.inf)
        values, scores = _overlap(values), _overlap(scores)
    return (values.flatten(1, 2) * scores.flatten(1, 2).softmax(1)).sum(1).to(dtype)


def _overlap(raw: Tensor) -> Tensor:
    """Gives the second half of a token's channels to its own block, and the first half to the next."""
    for_next, for_own = raw.chunk(2, -1)
    return torch.stack([for_next[:, 0], for_own[:, 1]], 1)


@triton.jit
def _pool(
    Raw: tl.tensor, Buffer: tl.tensor, Fed: tl.tensor, StepIndex: tl.tensor, Slots: tl.tensor,
    Positions: tl.tensor, Ape: tl.tensor, Out: tl.tensor, RATIO: tl.constexpr, BLOCKS: tl.constexpr,
    DIM: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    SPAN: tl.constexpr = BLOCKS * RATIO
    WIDTH: tl.constexpr = BLOCKS * DIM
    entry, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    place = tl.arange(0, SPAN)[:, None]
    column = place // RATIO * DIM + channel[None, :]
    pdl_wait()
    pdl_launch_dependents()
    pooled, last = tl.zeros([BLOCK_D], tl.float32), tl.load(Positions + entry)
    if last >= 0:  # most decoding rows close no block
        index = entry * SPAN + place
        mask = (last + place >= SPAN - 1) & (channel[None, :] < DIM)
        fed = tl.load(Fed + index)
        Source = tl.where(fed, Raw, Buffer)
        Source += tl.where(fed, tl.load(StepIndex + index), tl.load(Slots + index)) * 2 * WIDTH
        scores = tl.load(Source + WIDTH + column, mask, -1e30)
        scores += tl.load(Ape + place % RATIO * WIDTH + column, mask, 0.0)
        probs = tl.exp(scores - tl.max(scores, 0, keep_dims=True))
        pooled = tl.sum(probs * tl.load(Source + column, mask, 0.0), 0) / tl.sum(probs, 0)
    tl.store(Out + entry * DIM + channel, pooled, channel < DIM)


@kernel_for(pool_reference)
def pool(raw: Tensor, ring: RingLayer, ape: Tensor, dtype: torch.dtype) -> Tensor:
    ratio, plan, blocks = len(ape), ring.plan, ring.store.ring.groups
    positions, dim = ring.tokens.closing(ratio).positions, ape.shape[1] // blocks
    out = raw.new_empty(len(positions), dim, dtype=dtype)
    block_d = 128 if ratio < 32 else 32
    _pool[len(out), triton.cdiv(dim, block_d)](
        raw, ring.buffer, plan.fed, plan.step_index, plan.read_slots, positions, ape, out, ratio, blocks,
        dim, block_d, launch_pdl=dependent_launch(),
    )  # fmt: skip
    return out
