"""Rotary grouped-query attention over a cached stream."""

import torch
from torch import Tensor, nn

from arc.cache.batch import Batch
from arc.cache.readers import Readers
from arc.compat import released
from arc.kernels.attention.gate import gate_heads
from arc.kernels.attention.heads import Heads
from arc.kernels.formats.fp8_inputs import Fp8Inputs
from arc.layers.linear import ColumnParallelLinear, RowParallelLinear
from arc.layers.norm import RMSNorm
from arc.types.context import current_context
from arc.types.stream import Stream


@released
class Attention(nn.Module):
    """Attention over `stream`, which is number `layer` in the model's spec. Ranks share out the heads.

    `head_norm_eps` adds per-head norms of queries and keys, and with `value_norm` a weightless one of values.
    With `keys_as_values` the keys' projection gives the values too, before any norm or rotation.
    With `queries_only` the stream is another layer's, and `forward` takes `Batch.readers()`.
    If `gated`, each head's rows of `q_proj` are followed by as many for a sigmoid gate on its output.
    """

    def __init__(
        self,
        hidden: int,
        stream: Stream,
        layer: int,
        bias: bool = False,
        head_norm_eps: float | None = None,
        *,
        output_bias: bool | None = None,  # by default, as `bias`
        scale: float | None = None,  # of the scores; by default, 1 / sqrt(head size)
        value_norm: bool = False,
        keys_as_values: bool = False,
        queries_only: bool = False,
        gated: bool = False,
        norm: type[RMSNorm] = RMSNorm,  # of the heads
    ) -> None:
        super().__init__()
        ranks, dim = current_context().ranks, stream.head_dim
        self.stream, self.layer, self.scale = stream.share(ranks), layer, scale or dim**-0.5
        self.head_norm_eps, self.value_norm, self.queries_only = head_norm_eps, value_norm, queries_only
        self.gated, width = gated, stream.query_heads * dim
        parts = {"q_proj": 2 * width if gated else width}
        self.keys_as_values = keys_as_values and not queries_only
        if not queries_only:
            parts |= dict.fromkeys(
                ["k_proj"] if keys_as_values else ["k_proj", "v_proj"], stream.kv_heads * dim
            )
        kv_ranks = dict.fromkeys(("k_proj", "v_proj"), self.stream.kv_ranks)
        self.qkv_proj = ColumnParallelLinear(hidden, parts, bias, part_ranks=kv_ranks)
        self.o_proj = RowParallelLinear(width, hidden, bias if output_bias is None else output_bias)
        self.q_norm = None if head_norm_eps is None else norm(dim, head_norm_eps)
        self.k_norm = None if head_norm_eps is None or queries_only else norm(dim, head_norm_eps)

    def forward(self, x: Tensor | Fp8Inputs, cos_sin: Tensor, batch: Batch | Readers) -> Tensor:
        qkv = self.qkv_proj(x).unflatten(1, (-1, self.stream.head_dim))
        if self.keys_as_values:
            qkv = torch.cat([qkv, qkv[:, -self.stream.kv_heads :]], 1)
        query_norm, key_norm = (norm.gain if norm else None for norm in (self.q_norm, self.k_norm))
        eps = self.head_norm_eps or 0.0
        heads = Heads(qkv, cos_sin, query_norm, key_norm, eps, self.value_norm, self.queries_only, self.gated)
        attended = batch.attend(self.layer, heads, self.scale)
        return self.o_proj((gate_heads(attended, qkv) if self.gated else attended).flatten(1))

    def key_balance(self, input_gain: Tensor, rotary_dim: int | None = None) -> Tensor:
        """Factors [kv_heads, dim] that make each key channel as loud as the query channels that it meets.

        A rotation spreads one huge key channel over all the others and drowns them. Multiplying keys and
        dividing queries by these factors changes no score. They come from the weights alone, taking the
        input as white noise times `input_gain`. RoPE turns the first `rotary_dim` channels: by default, all.
        """
        heads, kv_heads, dim = self.stream.query_heads, self.stream.kv_heads, self.stream.head_dim
        pairs, query_stride = (rotary_dim or dim) // 2, 2 if self.gated else 1
        energy = (self.qkv_proj.dequantised() * input_gain).square().sum(1)
        if self.qkv_proj.bias is not None:
            energy += self.qkv_proj.bias.float().square()

        def per_channel(energy: Tensor, norm: RMSNorm | None) -> Tensor:
            if norm:
                energy = energy / energy.mean(1, keepdim=True).clamp_min(1e-30) * norm.gain.float().square()
            first, second, still = (
                energy.reshape(kv_heads, -1, dim).mean(1).tensor_split((pairs, 2 * pairs), 1)
            )
            mixed = (first + second) / 2  # RoPE mixes the channels of a pair
            energy = torch.cat([mixed, mixed, still], 1)
            floor = 1e-6 * energy.median(1, keepdim=True).values  # so that a dead channel stays finite
            return energy + floor + 1e-30

        energy, end = energy.view(-1, dim), query_stride * heads
        queries, keys = energy[:end:query_stride], energy[end : end + kv_heads]
        logs = (per_channel(queries, self.q_norm).log() - per_channel(keys, self.k_norm).log()) / 4
        return torch.exp(logs - logs.mean(1, keepdim=True))
