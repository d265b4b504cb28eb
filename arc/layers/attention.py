"""Rotary grouped-query attention over a cached stream."""

import torch
from torch import Tensor, nn

from arc.cache.batch import Batch
from arc.cache.readers import Readers
from arc.kernels.attention.heads import Heads
from arc.kernels.gemm.weight_codes import dequantise
from arc.layers.linear import ColumnParallelLinear, RowParallelLinear
from arc.layers.norm import RMSNorm
from arc.types.packing import QuantFormat
from arc.types.ranks import ALONE, Ranks
from arc.types.stream import Stream


class Attention(nn.Module):
    """`layer` is the stream's place in the model's spec.

    `head_norm_eps` adds per-head norms of queries and keys, and with `value_norm` a weightless one of values.
    With `queries_only` the stream is another layer's, and `forward` takes `Batch.readers()`. Each of the
    `ranks` takes its share of the heads.
    """

    def __init__(
        self,
        hidden: int,
        stream: Stream,
        layer: int,
        bias: bool = False,
        head_norm_eps: float | None = None,
        packing: QuantFormat | None = None,
        *,
        output_bias: bool | None = None,  # by default, as `bias`
        scale: float | None = None,  # of the scores; by default, 1 / sqrt(head size)
        value_norm: bool = False,
        queries_only: bool = False,
        ranks: Ranks = ALONE,
    ) -> None:
        super().__init__()
        self.stream, self.layer, self.scale = stream.share(ranks), layer, scale or stream.head_dim**-0.5
        self._finish = (head_norm_eps or 0.0, value_norm, queries_only)
        queries, keys = stream.query_heads * stream.head_dim, stream.kv_heads * stream.head_dim
        parts = {"q_proj": queries} | ({} if queries_only else {"k_proj": keys, "v_proj": keys})
        splits = dict.fromkeys(parts, ranks.at_most(stream.kv_heads)) | {"q_proj": ranks}
        self.qkv_proj = ColumnParallelLinear(hidden, parts, bias, packing, splits)
        self.o_proj = RowParallelLinear(
            queries, hidden, bias if output_bias is None else output_bias, packing, ranks
        )
        self.q_norm = None if head_norm_eps is None else RMSNorm(stream.head_dim, head_norm_eps)
        self.k_norm = (
            None if head_norm_eps is None or queries_only else RMSNorm(stream.head_dim, head_norm_eps)
        )

    def forward(self, x: Tensor, cos_sin: Tensor, batch: Batch | Readers) -> Tensor:
        qkv = self.qkv_proj(x).unflatten(1, (-1, self.stream.head_dim))
        query_norm, key_norm = (norm.weight if norm else None for norm in (self.q_norm, self.k_norm))
        heads = Heads(qkv, cos_sin, query_norm, key_norm, *self._finish)
        return self.o_proj(batch.attend(self.layer, heads, self.scale).flatten(1))

    def key_balance(self, input_gain: Tensor) -> Tensor:
        """Factors [kv_heads, dim] that make each key channel as loud as the query channels that it meets.

        A rotation spreads one huge key channel over all the others and drowns them. Multiplying keys and
        dividing queries by these factors changes no score. They come from the weights alone, taking the
        input as white noise times `input_gain`.
        """
        heads, kv_heads, dim = self.stream.query_heads, self.stream.kv_heads, self.stream.head_dim
        energy = (dequantise(self.qkv_proj.matrix, torch.float32) * input_gain).square().sum(1)
        if self.qkv_proj.bias is not None:
            energy += self.qkv_proj.bias.float().square()

        def per_pair(energy: Tensor, norm: RMSNorm | None) -> Tensor:
            if norm:
                energy = energy / energy.mean(1, keepdim=True).clamp_min(1e-30) * norm.weight.float().square()
            energy = energy.view(kv_heads, -1, dim // 2).mean(1)  # RoPE mixes the channels of a pair
            return (
                energy + 1e-6 * energy.median(1, keepdim=True).values + 1e-30
            )  # a dead channel stays finite

        queries, keys, _ = energy.view(-1, dim).split([heads, kv_heads, kv_heads])
        logs = (per_pair(queries, self.q_norm).log() - per_pair(keys, self.k_norm).log()) / 4
        return torch.exp(logs - logs.mean(1, keepdim=True)).repeat(1, 2)
