"""One pass over a layer's projected heads: norms, RoPE, the cache write and TurboQuant's query."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from arc.kernels.attention import slots
from arc.kernels.compiling import SlowToCompile
from arc.kernels.dispatch import dependent_launch, kernel_for, pdl_launch_dependents, pdl_wait
from arc.kernels.kv_quant import codes
from arc.kernels.kv_quant.page_format import hadamard
from arc.kernels.norm import rms_norm


class Heads(NamedTuple):
    """A layer's queries, keys and values as projected, and what is still to be done to them."""

    qkv: Tensor  # [tokens, query heads + 2 * kv heads, dim]; there may be no query heads
    cos_sin: Tensor  # [tokens, pairs, 2]: they rotate channel i with i + pairs; any later channels stay
    query_norm: Tensor | None = None  # [dim]
    key_norm: Tensor | None = None
    eps: float = 0.0
    value_norm: bool = False  # it has no weight
    queries_only: bool = False  # `qkv` has no keys and values, and nothing is written
    gated: bool = False  # in `qkv`, each query head is followed by its gate, which is not read here

    def part(self, tokens: slice) -> "Heads":
        return self._replace(qkv=self.qkv[tokens], cos_sin=self.cos_sin[tokens])


class Writes(NamedTuple):
    storage: Tensor  # [slots, ...]; for heads, [slots, kv_heads, 2, dim]
    slots: Tensor  # one per token; a negative one writes nowhere


class Queries(NamedTuple):
    exact: Tensor  # [tokens, heads, dim]
    # In the packed keys' basis, as int8 with a scale per head; None without gains.
    rotated: Tensor | None = None
    scales: Tensor | None = None


def finish_heads_reference(
    heads: Heads, cache: Writes, scratch: Writes | None = None, gains: Tensor | None = None
) -> Queries:
    """Applies norms and RoPE, writes keys and values to `cache` and `scratch`, and returns the queries."""
    qkv, kv_heads = heads.qkv, cache.storage.shape[1]
    cos, sin = heads.cos_sin[:, None].unbind(-1)

    def norm_and_rope(x: Tensor, weight: Tensor | None) -> Tensor:
        normed, pairs = x if weight is None else rms_norm(x, weight, heads.eps), cos.shape[-1]
        a, b, still = normed.tensor_split((pairs, 2 * pairs), -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, still], -1)

    queries = qkv.float()
    if not heads.queries_only:
        queries, keys, values = queries.tensor_split((-2 * kv_heads, -kv_heads), 1)
        if heads.value_norm:
            values = rms_norm(values, values.new_ones(()), heads.eps)
        kv = torch.stack([norm_and_rope(keys, heads.key_norm), values], 2).to(qkv.dtype)
        for storage, targets in filter(None, (cache, scratch)):
            storage[targets[targets >= 0]] = slots.narrow(kv[targets >= 0], storage.dtype)
    queries = norm_and_rope(queries[:, ::2] if heads.gated else queries, heads.query_norm)
    if gains is None:
        return Queries(queries.to(qkv.dtype))
    rotated = queries / gains[:, 0].repeat_interleave(queries.shape[1] // kv_heads, 0)
    rotated = rotated @ hadamard(qkv.shape[-1], qkv.device)
    scales = rotated.abs().amax(-1).clamp_min(1e-20) / 127
    return Queries(queries.to(qkv.dtype), (rotated / scales[..., None] + 0.5).floor().to(torch.int8), scales)


@triton.jit
def _partners(DIM: tl.constexpr, PAIRS: tl.constexpr) -> tl.tensor:
    """The channel with which each is rotated. One that stays gets any, which a sine of 0 cancels."""
    return (slots.channels(DIM) + PAIRS) % (2 * PAIRS)


@triton.jit
def _rope_factors(
    Weight: tl.tensor, CosSin: tl.tensor, DIM: tl.constexpr, PAIRS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Loads what multiplies each channel and its partner: the cosine and sine, times the norm's weight."""
    channel = slots.channels(DIM)
    cos = tl.load(CosSin + channel % PAIRS * 2)
    sin = tl.load(CosSin + channel % PAIRS * 2 + 1)
    if 2 * PAIRS < DIM:
        cos, sin = tl.where(channel < 2 * PAIRS, cos, 1.0), tl.where(channel < 2 * PAIRS, sin, 0.0)
    if Weight is not None:
        cos *= tl.load(Weight + channel).to(tl.float32)
        sin *= tl.load(Weight + _partners(DIM, PAIRS)).to(tl.float32)
    return cos, tl.where(channel < PAIRS, -sin, sin)


@triton.jit
def _inverse_rms(x: tl.tensor, eps: float, DIM: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(slots.without_repeats(x * x, DIM), 1, keep_dims=True) / DIM + eps)


@triton.jit
def _norm_and_rope(
    X: tl.tensor, cos: tl.tensor, sin: tl.tensor, eps: float, NORMED: tl.constexpr, DIM: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    x = tl.load(X + slots.channels(DIM)).to(tl.float32)
    roped = x * cos + tl.load(X + _partners(DIM, PAIRS)).to(tl.float32) * sin
    return roped * _inverse_rms(x, eps, DIM) if NORMED else roped


@triton.jit
def _write(
    Storage: tl.tensor, slot: tl.tensor, head: tl.tensor, key: tl.tensor, value: tl.tensor,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    Keys = slots.keys_at(Storage, slot, head, KV_HEADS, DIM)
    slots.store(Keys, key, slot[:, None] >= 0)
    slots.store(Keys + DIM, value, slot[:, None] >= 0)


@SlowToCompile
@triton.jit(do_not_specialize_on_alignment=["CacheSlots", "ScratchSlots"])
def _finish_heads(
    QKV: tl.tensor, CosSin: tl.tensor, QueryNorm: tl.tensor, KeyNorm: tl.tensor, eps: float, Cache: tl.tensor,
    CacheSlots: tl.tensor, Scratch: tl.tensor, ScratchSlots: tl.tensor, Gains: tl.tensor, Exact: tl.tensor,
    Rotated: tl.tensor, Scales: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    PAIRS: tl.constexpr, VALUE_NORM: tl.constexpr, WRITES: tl.constexpr, QUERY_STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    MEMBERS: tl.constexpr = max(GROUP, 1)  # without queries, a key stands in for one, and is not stored
    member, channel = tl.arange(0, triton.next_power_of_2(MEMBERS)), slots.channels(DIM)
    mask = (member < GROUP)[:, None]
    one = tl.arange(0, 1)
    query_factors = _rope_factors(QueryNorm, CosSin + token * 2 * PAIRS, DIM, PAIRS)
    key_factors = _rope_factors(KeyNorm, CosSin + token * 2 * PAIRS, DIM, PAIRS)
    slot = tl.load(CacheSlots + token + one)
    if Gains is not None:
        query_gains = 1 / tl.load(Gains + head * 2 * DIM + channel)
    pdl_wait()
    pdl_launch_dependents()
    Token = QKV + token * (GROUP * QUERY_STRIDE + 2 * WRITES) * KV_HEADS * DIM
    if WRITES:
        Key = Token + (GROUP * QUERY_STRIDE * KV_HEADS + head + one[:, None]) * DIM
        value = tl.load(Key + KV_HEADS * DIM + channel)
        key = _norm_and_rope(Key, *key_factors, eps, KeyNorm is not None, DIM, PAIRS).to(value.dtype)
        if VALUE_NORM:
            value = (value * _inverse_rms(value.to(tl.float32), eps, DIM)).to(value.dtype)
    Group = Token + (head * GROUP + member[:, None] % MEMBERS) * QUERY_STRIDE * DIM
    queries = _norm_and_rope(Group, *query_factors, eps, QueryNorm is not None, DIM, PAIRS)
    query = (token * KV_HEADS + head) * GROUP + member
    if Gains is not None:
        rotated, scales = codes.to_int8(codes.rotate(queries * query_gains))
        tl.store(Rotated + query[:, None] * DIM + channel, rotated, mask)
        tl.store(Scales + query, scales, member < GROUP)
    tl.store(Exact + query[:, None] * DIM + channel, queries, mask)
    if WRITES:
        _write(Cache, slot, head, key, value, KV_HEADS, DIM)
    if WRITES and Scratch is not None:
        _write(Scratch, tl.load(ScratchSlots + token + one), head, key, value, KV_HEADS, DIM)


@kernel_for(finish_heads_reference)
def finish_heads(
    heads: Heads, cache: Writes, scratch: Writes | None = None, gains: Tensor | None = None
) -> Queries:
    qkv, kv_heads = heads.qkv, cache.storage.shape[1]
    tokens, total_heads, dim = qkv.shape
    query_stride = 2 if heads.gated else 1
    query_heads = (total_heads - (0 if heads.queries_only else 2 * kv_heads)) // query_stride
    exact = qkv.new_empty(tokens, query_heads, dim)
    queries = Queries(exact)
    if gains is not None:
        queries = Queries(exact, torch.empty_like(exact, dtype=torch.int8), gains.new_empty(exact.shape[:2]))
    _finish_heads[tokens, kv_heads](
        qkv, heads.cos_sin, heads.query_norm, heads.key_norm, heads.eps, *cache, *(scratch or (None, None)),
        gains, *queries, kv_heads, query_heads // kv_heads, dim, heads.cos_sin.shape[1], heads.value_norm,
        not heads.queries_only, query_stride, num_warps=4 if dim > 256 else 1, launch_pdl=dependent_launch(),
    )  # fmt: skip
    return queries
