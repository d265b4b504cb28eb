"""Hyper-connections: residual streams [tokens, streams, hidden] that are mixed around each sublayer."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor, nn

from arc.plugins.kernels import (
    dependent_launch,
    kernel_for,
    padded,
    pdl_launch_dependents,
    pdl_relay,
    pdl_wait,
    rms_norm,
)
from arc.plugins.layers import RMSNorm
from arc_plugins.deepseek4.config import V4Config
from arc_plugins.deepseek4.precision import fp32_parameter

BLOCK_K = 256  # channels of a token's streams whose mixes one program sums


class Mixer(NamedTuple):
    """The weights of the mixes: each stream's share; then, around a sublayer, its gain, and the flows."""

    fn: Tensor
    base: Tensor
    scale: Tensor  # one for each of those kinds
    config: V4Config


class Collapse(nn.Module):
    """Weighs the streams into one, and normalises it."""

    def __init__(self, config: V4Config, more_mixes: int = 0, more_scales: int = 0) -> None:
        super().__init__()
        self.config = config
        self.fn = fp32_parameter(config.hc_mult + more_mixes, config.hc_mult * config.hidden_size)
        self.base = fp32_parameter(config.hc_mult + more_mixes)
        self.scale = fp32_parameter(1 + more_scales)

    def collapse(self, streams: Tensor, norm: RMSNorm) -> tuple[Tensor, Tensor]:
        """Returns the one stream and the mixes' logits. The streams may be flattened."""
        streams = streams.reshape(len(streams), self.config.hc_mult, self.config.hidden_size).contiguous()
        return collapse(streams, Mixer(self.fn, self.base, self.scale, self.config), norm.weight)


class HyperConnection(Collapse):
    def __init__(self, config: V4Config) -> None:
        super().__init__(config, config.hc_mult + config.hc_mult**2, 2)

    def forward(self, streams: Tensor, norm: RMSNorm, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        x, logits = self.collapse(streams, norm)
        return spread(streams, sublayer(x), logits, self.config)


def collapse_reference(streams: Tensor, mixer: Mixer, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Sums the streams into one and normalises it. Also returns the logits of all the mixes."""
    fn, base, scale, config = mixer
    count, wide = streams.shape[1], streams.float()
    mixes = F.linear(torch.rms_norm(wide.flatten(1), fn.shape[1:], eps=config.rms_norm_eps), fn)
    logits = mixes * scale[(torch.arange(len(fn), device=fn.device) // count).clamp_max(2)] + base
    weights = logits[:, :count].sigmoid() + config.hc_eps
    return rms_norm((weights[..., None] * wide).sum(1), weight, config.rms_norm_eps).to(streams.dtype), logits


@triton.jit(do_not_specialize=["tokens"])
def _sum_mixes(
    Streams: tl.tensor, Fn: tl.tensor, Parts: tl.tensor, tokens: int, WIDTH: tl.constexpr,
    MIXES: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    """Writes partial sums [tokens, parts, padded]: the mixes before the norm, then the sum of squares."""
    mix, k = tl.arange(0, padded(MIXES + 1))[None, :], tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K)
    fn = tl.load(Fn + mix * WIDTH + k[:, None], (mix < MIXES) & (k[:, None] < WIDTH), 0.0)
    # As two terms of the streams' type, it keeps twice their precision on the tensor cores.
    high = fn.to(Streams.dtype.element_ty)
    low = (fn - high.to(tl.float32)).to(high.dtype)
    lane = tl.arange(0, BLOCK_M)
    pdl_relay(tokens)
    for start in range(tl.program_id(1) * BLOCK_M, tokens, tl.num_programs(1) * BLOCK_M):
        token = (start + lane).to(tl.int64)[:, None]
        x = tl.load(Streams + token * WIDTH + k[None, :], (token < tokens) & (k[None, :] < WIDTH), 0.0)
        acc = tl.dot(x, high, input_precision="ieee") + tl.dot(x, low, input_precision="ieee")
        products = tl.dot(x, tl.trans(x), input_precision="ieee")
        squares = tl.sum(tl.where(lane[:, None] == lane[None, :], products, 0.0), 1)
        acc = tl.where(mix == MIXES, squares[:, None], acc)
        Part = Parts + (token * tl.num_programs(0) + tl.program_id(0)) * mix.shape[1]
        tl.store(Part + mix, acc, token < tokens)


@triton.jit
def _collapse(
    Streams: tl.tensor, Parts: tl.tensor, Base: tl.tensor, Scale: tl.tensor, Weight: tl.tensor,
    Out: tl.tensor, Logits: tl.tensor, STREAMS: tl.constexpr, HIDDEN: tl.constexpr, MIXES: tl.constexpr,
    PARTS: tl.constexpr, NORM_EPS: tl.constexpr, EPS: tl.constexpr,
) -> None:  # fmt: skip
    token, mix = tl.program_id(0).to(tl.int64), tl.arange(0, padded(MIXES + 1))
    part, channel = tl.arange(0, padded(PARTS))[:, None], tl.arange(0, triton.next_power_of_2(HIDDEN))
    mask, streams = channel < HIDDEN, ()
    scale = tl.load(Scale + tl.minimum(mix // STREAMS, 2), mix < MIXES, 0.0)
    base, weight = tl.load(Base + mix, mix < MIXES, 0.0), tl.load(Weight + channel, mask)
    pdl_relay(tl.num_programs(0))
    for j in tl.static_range(STREAMS):  # one by one: as a single tile, they spill out of the registers
        values = tl.load(Streams + (token * STREAMS + j) * HIDDEN + channel, mask, 0.0)
        streams += (values,)  # type: ignore[assignment]
    sums = tl.sum(tl.load(Parts + (token * PARTS + part) * mix.shape[0] + mix[None, :], part < PARTS, 0.0), 0)
    inv_rms = tl.rsqrt(tl.sum(tl.where(mix == MIXES, sums, 0.0)) / (STREAMS * HIDDEN) + NORM_EPS)
    logits = sums * inv_rms * scale + base
    tl.store(Logits + token * MIXES + mix, logits, mix < MIXES)
    x, weights = tl.zeros(channel.shape, tl.float32), tl.sigmoid(logits) + EPS
    for j in tl.static_range(STREAMS):
        x += tl.sum(tl.where(mix == j, weights, 0.0)) * streams[j].to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x) / HIDDEN + NORM_EPS) * weight.to(tl.float32)
    tl.store(Out + token * HIDDEN + channel, x, mask)


@kernel_for(collapse_reference)
def collapse(streams: Tensor, mixer: Mixer, weight: Tensor) -> tuple[Tensor, Tensor]:
    fn, base, scale, config = mixer
    tokens, count, hidden = streams.shape
    mixes, width = fn.shape
    parts = triton.cdiv(width, BLOCK_K)
    sums = fn.new_empty(tokens, parts, padded(mixes + 1))
    out, logits = streams.new_empty(tokens, hidden), fn.new_empty(tokens, mixes)
    block = 16 if tokens <= 256 or streams.dtype == torch.float32 else 64
    _sum_mixes[parts, min(triton.cdiv(tokens, block), 8)](
        streams, fn, sums, tokens, width, mixes, BLOCK_K, block, num_stages=2, launch_pdl=dependent_launch()
    )
    _collapse[(tokens,)](
        streams, sums, base, scale, weight, out, logits, count, hidden, mixes, parts, config.rms_norm_eps,
        config.hc_eps, launch_pdl=dependent_launch(),
    )  # fmt: skip
    return out, logits


def spread_reference(streams: Tensor, output: Tensor, logits: Tensor, config: V4Config) -> Tensor:
    """Mixes new streams: flows[j, k] carries stream j into stream k, and each gains some of the output."""
    _, gains, flows = logits.unflatten(1, (-1, streams.shape[1])).tensor_split((1, 2), 1)
    # Sinkhorn's iterations make them nearly doubly stochastic, so the residual neither grows nor shrinks.
    flows = flows.softmax(2) + config.hc_eps
    for axis in [1, *[2, 1] * (config.hc_sinkhorn_iters - 1)]:
        flows /= flows.sum(axis, keepdim=True).add_(config.hc_eps)
    mixed = flows.mT @ streams.float() + 2 * gains.mT.sigmoid() * output[:, None].float()
    return mixed.to(streams.dtype)


@triton.jit
def _spread(
    Streams: tl.tensor, Output: tl.tensor, Logits: tl.tensor, Out: tl.tensor, STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr, EPS: tl.constexpr, ITERATIONS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Mixes new streams. The logits predate the sublayer, so Sinkhorn's iterations run while that ends."""
    token, k = tl.program_id(0).to(tl.int64), tl.arange(0, STREAMS)
    Logits += token * (2 + STREAMS) * STREAMS
    gains = 2 * tl.sigmoid(tl.load(Logits + STREAMS + k))
    flows = tl.load(Logits + (2 + k[:, None]) * STREAMS + k[None, :])
    flows = tl.exp(flows - tl.max(flows, 1, keep_dims=True))
    flows = flows / tl.sum(flows, 1, keep_dims=True) + EPS
    flows /= tl.sum(flows, 0, keep_dims=True) + EPS
    for _ in range(ITERATIONS - 1):
        flows /= tl.sum(flows, 1, keep_dims=True) + EPS
        flows /= tl.sum(flows, 0, keep_dims=True) + EPS
    pdl_wait()
    pdl_launch_dependents()
    for start in range(tl.program_id(1) * BLOCK, HIDDEN, tl.num_programs(1) * BLOCK):
        channel = start + tl.arange(0, BLOCK)[None, :]
        mask = channel < HIDDEN
        mixed = gains[:, None] * tl.load(Output + token * HIDDEN + channel, mask).to(tl.float32)
        for j in tl.static_range(STREAMS):
            stream = tl.load(Streams + (token * STREAMS + j) * HIDDEN + channel, mask).to(tl.float32)
            mixed += tl.sum(tl.where(k[:, None] == j, flows, 0.0), 0)[:, None] * stream
        tl.store(Out + (token * STREAMS + k[:, None]) * HIDDEN + channel, mixed, mask)


@kernel_for(spread_reference)
def spread(streams: Tensor, output: Tensor, logits: Tensor, config: V4Config) -> Tensor:
    tokens, count, hidden = streams.shape
    out, block = torch.empty_like(streams), 1024
    # Each program repeats the iterations, which is worth it only while tokens alone leave the GPU idle.
    _spread[tokens, triton.cdiv(hidden, block) if tokens <= 256 else 1](
        streams, output, logits, out, count, hidden, config.hc_eps, config.hc_sinkhorn_iters, block,
        launch_pdl=dependent_launch(),
    )  # fmt: skip
    return out
