"""What prefill and decoding share: a layer's inputs and memory, and the steps around the rule itself.

For each value head, with S a matrix [key_dim, value_dim] that starts at zero, a token does

    S = exp(g) S;  u = beta (v - S'k);  S = S + k u';  o = S'q

Before that, q, k and v pass through a causal convolution and SiLU, and q and k are normalised. After it, o
is normalised and multiplied by SiLU(z).
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.norm import rms_norm
from arc.types.layouts import CONV_TAPS
from arc.types.stream import Recurrence

TAPS = tl.constexpr(CONV_TAPS)
L2_EPS = tl.constexpr(1e-6)


class DeltaInputs(NamedTuple):
    """A layer's projections of the step's tokens, and its small weights."""

    qkvz: Tensor  # [tokens, channels]: all the heads' queries, then their keys, their values and their z
    ba: Tensor  # [tokens, 2 * value heads]: what gives each head's beta, then what gives its g
    conv: Tensor  # [taps, q, k and v channels]; the last tap is the current token's
    a_log: Tensor  # [value heads]
    dt_bias: Tensor
    norm: Tensor  # [value_dim]
    eps: float


class DeltaMemory(NamedTuple):
    """What a layer keeps of each sequence. Each value head has all of its own, so programs share nothing."""

    states: Tensor  # float32 [sequences, value heads, key_dim, value_dim]
    # [sequences, value heads, slots, entry_width]: the head's q, k, v, b and a as projected, with position p
    # in slot p % slots. The slots of positions before 0 start as zeros.
    rings: Tensor


def by_value_head(channels: Tensor, shape: Recurrence) -> Tensor:
    """Regroups [n, q, k and v channels] as [value heads, n, q + k + v]."""
    keys, values = shape.key_channels, shape.value_channels
    q, k, v = channels[:, : 2 * keys + values].split([keys, keys, values], 1)
    group = shape.value_heads // shape.key_heads
    q, k = (x.unflatten(1, (shape.key_heads, -1)).repeat_interleave(group, 1) for x in (q, k))
    return torch.cat([q, k, v.unflatten(1, (shape.value_heads, -1))], 2).transpose(0, 1)


def entries_of(inputs: DeltaInputs, tokens: slice, shape: Recurrence) -> Tensor:
    """These tokens as a ring holds them: [value heads, tokens, q + k + v + b + a]."""
    gates = inputs.ba[tokens].unflatten(1, (2, -1)).permute(2, 0, 1)
    return torch.cat([by_value_head(inputs.qkvz[tokens], shape), gates], 2)


def read_ring(ring: Tensor, start: int, end: int, shape: Recurrence) -> Tensor:
    """One sequence's entries for these positions."""
    return ring[:, [position % ring.shape[1] for position in range(start, end)], : shape.head_channels + 2]


def write_ring(ring: Tensor, entries: Tensor, end: int) -> None:
    """Keeps as many as fit of the entries, which end at this position."""
    kept = entries[:, -ring.shape[1] :]
    slots = [position % ring.shape[1] for position in range(end - kept.shape[1], end)]
    ring[:, slots, : kept.shape[2]] = kept


def activate(entries: Tensor, inputs: DeltaInputs, shape: Recurrence) -> tuple[Tensor, ...]:
    """The float32 q, k, v, beta and g [value heads, tokens, ...] of all but the first taps - 1 entries."""
    taps = by_value_head(inputs.conv, shape).float().transpose(1, 2)[:, None]
    convolved = F.silu((entries[..., :-2].float().unfold(1, CONV_TAPS, 1) * taps).sum(-1))
    q, k, v = convolved.split([shape.key_dim, shape.key_dim, shape.value_dim], 2)
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPS.value) for x in (q, k))
    b, a = entries[:, CONV_TAPS - 1 :, -2:].float().split(1, 2)
    rate, bias = inputs.a_log.float().exp()[:, None, None], inputs.dt_bias.float()[:, None, None]
    return q * shape.key_dim**-0.5, k, v, b.sigmoid(), -rate * F.softplus(a + bias)


def gated_outputs(o: Tensor, inputs: DeltaInputs, tokens: slice) -> Tensor:
    """Norms and gates these tokens' o [value heads, tokens, value_dim], and joins their heads."""
    normed = rms_norm(o, inputs.norm, inputs.eps).transpose(0, 1).flatten(1)
    return normed * F.silu(inputs.qkvz[tokens, -normed.shape[1] :].float())


class Sizes(NamedTuple):
    """A layer's shape as the kernels take it."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    slots: int
    entry_width: int

    @classmethod
    def of(cls, shape: Recurrence, memory: DeltaMemory) -> "Sizes":
        return cls(
            shape.key_heads, shape.value_heads, shape.key_dim, shape.value_dim, *memory.rings.shape[2:]
        )


@triton.jit
def head_columns(
    head: tl.tensor, HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Where a value head's q, k, v and z start in a token's projection."""
    key_head = head // (HV // HK)
    return key_head * K, (HK + key_head) * K, 2 * HK * K + head * V, 2 * HK * K + (HV + head) * V


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Takes log(1 + y) by its series where adding 1 would round y away: slow decays lie there."""
    y = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(y < 0.01, y * (1 - y * (0.5 - y / 3)), tl.log(1 + y))


@triton.jit
def keep_entries(
    Ring: tl.tensor, QKVZ: tl.tensor, BA: tl.tensor, head: tl.tensor, start: tl.tensor, end: tl.tensor,
    HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, SLOTS: tl.constexpr,
    ENTRY: tl.constexpr,
) -> None:  # fmt: skip
    """Copies as many as fit of the positions from `start` to `end` to a head's ring.

    `QKVZ` and `BA` point to where position 0 would lie.
    """
    back = tl.arange(0, triton.next_power_of_2(SLOTS))[:, None]
    position = end - 1 - back
    kept = (back < SLOTS) & (position >= start)
    Tokens, Entries = QKVZ + position * (2 * (HK * K + HV * V)), Ring + position % SLOTS * ENTRY
    q_column, k_column, v_column, _ = head_columns(head, HK, HV, K, V)
    key, value, gate = tl.arange(0, K)[None, :], tl.arange(0, V)[None, :], tl.arange(0, 2)[None, :]
    q, k = tl.load(Tokens + q_column + key, kept), tl.load(Tokens + k_column + key, kept)
    v = tl.load(Tokens + v_column + value, kept)
    gates = tl.load(BA + (2 * position + gate) * HV + head, kept)
    tl.store(Entries + key, q, kept)
    tl.store(Entries + K + key, k, kept)
    tl.store(Entries + 2 * K + value, v, kept)
    tl.store(Entries + 2 * K + V + gate, gates, kept)
