"""Hyper-connections: residual streams [tokens, streams, hidden] that are mixed around each sublayer."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor, nn

from arc.kernels.dispatch import await_inputs, dependent_launch, kernel_for, release_next
from arc.kernels.norm import rms_norm
from arc.kernels.slots import padded
from arc.layers.norm import RMSNorm
from arc_plugins.deepseek4.config import V4Config
from arc_plugins.deepseek4.precision import wide_parameter

PART = 512  # channels of a token's streams whose mixes one program sums


class Mixer(NamedTuple):
    """The mixes are: each stream's weight; then, around a sublayer, each one's gain, and the flows."""

    fn: Tensor
    base: Tensor
    scale: Tensor  # one for each of those kinds
    config: V4Config


class Collapse(nn.Module):
    """Weighs the streams into one, and normalises it."""

    def __init__(self, config: V4Config, more_mixes: int = 0, more_scales: int = 0) -> None:
        super().__init__()
        self.config = config
        self.fn = wide_parameter(config.hc_mult + more_mixes, config.hc_mult * config.hidden_size)
        self.base = wide_parameter(config.hc_mult + more_mixes)
        self.scale = wide_parameter(1 + more_scales)

    def collapse(self, streams: Tensor, norm: RMSNorm) -> tuple[Tensor, Tensor]:
        """The streams may be flattened."""
        streams = streams.reshape(len(streams), self.config.hc_mult, self.config.hidden_size).contiguous()
        return collapse(streams, Mixer(self.fn, self.base, self.scale, self.config), norm.weight)


class HyperConnection(Collapse):
    def __init__(self, config: V4Config) -> None:
        super().__init__(config, config.hc_mult + config.hc_mult**2, 2)

    def forward(self, streams: Tensor, norm: RMSNorm, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        x, flows = self.collapse(streams, norm)
        return spread(streams, sublayer(x), flows)


def collapse_reference(streams: Tensor, mixer: Mixer, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The one stream; and the flows [tokens, streams + 1, streams], which are empty without a sublayer.

    flows[j, k] carries stream j into stream k, and the last row carries the sublayer's output.
    """
    (fn, base, scale, config), count, wide = mixer, streams.shape[1], streams.float()
    mixes = F.linear(torch.rms_norm(wide.flatten(1), fn.shape[1:], eps=config.rms_norm_eps), fn)
    weights = (mixes[:, :count] * scale[0] + base[:count]).sigmoid() + config.hc_eps
    x = rms_norm((weights[..., None] * wide).sum(1), weight, config.rms_norm_eps).to(streams.dtype)
    if len(fn) == count:
        return x, mixes.new_empty(len(x), 0, count)
    gains = 2 * (mixes[:, count : 2 * count] * scale[1] + base[count : 2 * count]).sigmoid()
    logits = (mixes[:, 2 * count :] * scale[2] + base[2 * count :]).view(-1, count, count)
    # Sinkhorn's iterations make them nearly doubly stochastic, so the residual neither grows nor shrinks.
    flows = logits.softmax(2) + config.hc_eps
    for axis in [1, *[2, 1] * (config.hc_sinkhorn_iters - 1)]:
        flows /= flows.sum(axis, keepdim=True).add_(config.hc_eps)
    return x, torch.cat([flows, gains[:, None]], 1)


@triton.jit(do_not_specialize=["tokens"])
def _sum_mixes(
    Streams: tl.tensor, Fn: tl.tensor, Parts: tl.tensor, tokens: int, WIDTH: tl.constexpr,
    MIXES: tl.constexpr, PART: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Parts [tokens, parts, padded]: the mixes before the norm, and after them the sum of squares."""
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    mix = tl.arange(0, padded(MIXES + 1))
    await_inputs()
    release_next()
    sums, squares = tl.zeros([TOKENS, mix.shape[0]], tl.float32), tl.zeros([TOKENS, 64], tl.float32)
    for start in range(0, PART, 64):
        k = tl.program_id(1) * PART + start + tl.arange(0, 64)[None, :]
        x = tl.load(Streams + token * WIDTH + k, (token < tokens) & (k < WIDTH), 0.0).to(tl.float32)
        fn = tl.load(Fn + mix[:, None] * WIDTH + k, (mix[:, None] < MIXES) & (k < WIDTH), 0.0)
        sums = tl.dot(x, tl.trans(fn), sums, input_precision="tf32x3")
        squares += x * x
    sums = tl.where(mix[None, :] == MIXES, tl.sum(squares, 1)[:, None], sums)
    Part = Parts + (token * tl.num_programs(1) + tl.program_id(1)) * mix.shape[0]
    tl.store(Part + mix[None, :], sums, token < tokens)


@triton.jit
def _total(Parts: tl.tensor, mix: tl.tensor, PARTS: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """Unrolled, so that each thread adds up its own mixes, and all of its loads are in flight at once."""
    total = tl.load(Parts + mix)
    for part in tl.static_range(1, PARTS):
        total += tl.load(Parts + part * STRIDE + mix)
    return total


@triton.jit
def _collapse(
    Streams: tl.tensor, Parts: tl.tensor, Base: tl.tensor, Scale: tl.tensor, Weight: tl.tensor,
    Out: tl.tensor, Flows: tl.tensor, COUNT: tl.constexpr, HIDDEN: tl.constexpr, MIXES: tl.constexpr,
    PARTS: tl.constexpr, NORM_EPS: tl.constexpr, EPS: tl.constexpr, ITERATIONS: tl.constexpr,
) -> None:  # fmt: skip
    """A token's first program makes the one stream while its second makes the flows."""
    STRIDE: tl.constexpr = padded(MIXES + 1)
    token = tl.program_id(0).to(tl.int64)
    Parts += token * PARTS * STRIDE
    await_inputs()
    release_next()
    size = tl.rsqrt(_total(Parts, MIXES, PARTS, STRIDE) / (COUNT * HIDDEN) + NORM_EPS)
    if tl.program_id(1) == 0:
        channel = tl.arange(0, triton.next_power_of_2(HIDDEN))
        x, live = tl.zeros(channel.shape, tl.float32), channel < HIDDEN
        for stream in tl.static_range(COUNT):
            logit = _total(Parts, stream, PARTS, STRIDE) * size * tl.load(Scale) + tl.load(Base + stream)
            values = tl.load(Streams + (token * COUNT + stream) * HIDDEN + channel, live, 0.0)
            x += (tl.sigmoid(logit) + EPS) * values.to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x) / HIDDEN + NORM_EPS) * tl.load(Weight + channel, live).to(tl.float32)
        tl.store(Out + token * HIDDEN + channel, x, live)
    elif MIXES > COUNT:
        k = tl.arange(0, COUNT)
        Flows += token * (COUNT + 1) * COUNT
        gains = _total(Parts, COUNT + k, PARTS, STRIDE) * size * tl.load(Scale + 1) + tl.load(
            Base + COUNT + k
        )
        tl.store(Flows + COUNT * COUNT + k, 2 * tl.sigmoid(gains))
        cell = k[:, None] * COUNT + k[None, :]
        logits = _total(Parts, 2 * COUNT + cell, PARTS, STRIDE) * size * tl.load(Scale + 2)
        logits += tl.load(Base + 2 * COUNT + cell)
        flows = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        flows = flows / tl.sum(flows, 1, keep_dims=True) + EPS
        flows /= tl.sum(flows, 0, keep_dims=True) + EPS
        for _ in range(ITERATIONS - 1):
            flows /= tl.sum(flows, 1, keep_dims=True) + EPS
            flows /= tl.sum(flows, 0, keep_dims=True) + EPS
        tl.store(Flows + cell, flows)


@kernel_for(collapse_reference)
def collapse(streams: Tensor, mixer: Mixer, weight: Tensor) -> tuple[Tensor, Tensor]:
    (fn, base, scale, config), (tokens, count, hidden) = mixer, streams.shape
    (mixes, width), block, around = fn.shape, 16 if tokens <= 256 else 64, len(fn) > count
    parts = fn.new_empty(tokens, triton.cdiv(width, PART), padded(mixes + 1))
    out, flows = streams.new_empty(tokens, hidden), fn.new_empty(tokens, (count + 1) * around, count)
    _sum_mixes[triton.cdiv(tokens, block), parts.shape[1]](
        streams, fn, parts, tokens, width, mixes, PART, block, num_stages=4, launch_pdl=dependent_launch()
    )
    _collapse[tokens, 1 + around](
        streams, parts, base, scale, weight, out, flows, count, hidden, mixes, parts.shape[1],
        config.rms_norm_eps, config.hc_eps, config.hc_sinkhorn_iters, launch_pdl=dependent_launch(),
    )  # fmt: skip
    return out, flows


def spread_reference(streams: Tensor, output: Tensor, flows: Tensor) -> Tensor:
    return (flows.mT @ torch.cat([streams, output[:, None]], 1).float()).to(streams.dtype)


@triton.jit
def _spread(
    Streams: tl.tensor, Output: tl.tensor, Flows: tl.tensor, Out: tl.tensor, COUNT: tl.constexpr,
    HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    k, live = tl.arange(0, COUNT)[:, None], channel < HIDDEN
    Flows += token * (COUNT + 1) * COUNT + k
    await_inputs()
    release_next()
    mixed = tl.load(Flows + COUNT * COUNT) * tl.load(Output + token * HIDDEN + channel, live).to(tl.float32)
    for j in tl.static_range(COUNT):
        stream = tl.load(Streams + (token * COUNT + j) * HIDDEN + channel, live)
        mixed += tl.load(Flows + j * COUNT) * stream.to(tl.float32)
    tl.store(Out + (token * COUNT + k) * HIDDEN + channel, mixed, live)


@kernel_for(spread_reference)
def spread(streams: Tensor, output: Tensor, flows: Tensor) -> Tensor:
    (tokens, count, hidden), out = streams.shape, torch.empty_like(streams)
    _spread[tokens, triton.cdiv(hidden, 1024)](
        streams, output, flows, out, count, hidden, 1024, launch_pdl=dependent_launch()
    )
    return out
