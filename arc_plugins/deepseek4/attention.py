"""One softmax over a sliding window, compressed entries and a sink. Each vector is both key and value."""

import torch
from torch import Tensor, nn

from arc.cache.batch import Batch
from arc.cache.vectors import VectorLayer
from arc.layers.linear import Linear
from arc.layers.norm import RMSNorm
from arc_plugins.deepseek4.compressor import Compressor, Indexer
from arc_plugins.deepseek4.config import INDEXED_RATIO, V4Config
from arc_plugins.deepseek4.precision import unit_rms, wide_parameter, wide_product
from arc_plugins.deepseek4.rotary import turn, turns_of


class Attention(nn.Module):
    """Its streams are those of `V4Config.streams`, numbered from `stream`."""

    def __init__(self, config: V4Config, ratio: int, stream: int) -> None:
        super().__init__()
        self.config, self.ratio, self.stream = config, ratio, stream
        hidden, heads, dim = config.hidden_size, config.num_attention_heads, config.head_dim
        self.wq_a = Linear(hidden, config.q_lora_rank)
        self.q_norm = RMSNorm(config.q_lora_rank, config.rms_norm_eps)
        self.wq_b = Linear(config.q_lora_rank, heads * dim)
        self.wkv = Linear(hidden, dim)
        self.kv_norm = RMSNorm(dim, config.rms_norm_eps)
        self.attn_sink = wide_parameter(heads)
        self.wo_a = Linear(heads * dim // config.o_groups, config.o_groups * config.o_lora_rank)
        self.wo_b = Linear(config.o_groups * config.o_lora_rank, hidden)
        self.compressor = Compressor(config, ratio, dim, stream + 1) if ratio else None
        self.indexer = Indexer(config, stream + 3) if ratio == INDEXED_RATIO else None

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        config, turns = self.config, turns_of(batch.tokens, self.config, self.ratio)
        window, compressed = batch.vectors(self.stream), None
        window.write(turn(self.kv_norm(self.wkv(x), None)[0], turns))
        if self.compressor:
            self.compressor(x, batch)
            compressed = batch.vectors(self.compressor.entries)
        low_rank = self.q_norm(self.wq_a(x), None)[0]
        chosen = self.indexer(x, low_rank, turns, batch) if self.indexer else None

        queries = self.wq_b(low_rank).unflatten(1, (-1, config.head_dim))
        recent = batch.positions[:, None] - torch.arange(config.sliding_window, device=x.device)
        heads = torch.empty_like(queries)
        # A row is held twice, in up to 4 bytes a channel, and so are its scores.
        row_bytes = 8 * (config.head_dim + config.num_attention_heads)
        fixed_rows = (
            config.sliding_window + 2 * config.num_attention_heads + config.index_topk * bool(self.indexer)
        )
        growth = row_bytes if compressed and not self.indexer else 0
        for tile, count in (compressed or window).tiles(fixed_rows * row_bytes, growth):
            reads = [(window, recent[tile])]
            if compressed and count:
                reads.append(
                    (compressed, compressed.complete(tile, count) if chosen is None else chosen[tile, :count])
                )
            heads[tile] = self._attend(queries[tile], turns[tile, None], tile, reads)

        groups = heads.view(len(x), config.o_groups, -1).transpose(0, 1)
        mixed = groups @ self.wo_a.weight.unflatten(0, (config.o_groups, -1)).mT
        return self.wo_b(mixed.transpose(0, 1).flatten(1).contiguous())

    def _attend(
        self, queries: Tensor, turns: Tensor, tile: slice, reads: list[tuple[VectorLayer, Tensor]]
    ) -> Tensor:
        rows = torch.cat([vectors.read(tile, entries) for vectors, entries in reads], 1)
        absent = torch.cat([entries for _, entries in reads], 1) < 0
        stored = reads[0][0].store.format
        queries = stored.to_basis(turn(unit_rms(queries, self.config.rms_norm_eps), turns).to(rows.dtype))
        scores = (
            wide_product(queries, rows)
            .mul_(self.config.head_dim**-0.5)
            .masked_fill_(absent[:, None], -torch.inf)
        )
        sinks = self.attn_sink[:, None].expand(len(scores), -1, 1)
        shares = torch.cat([scores, sinks], 2).softmax(2)[..., :-1]
        # The values were turned as keys, so their sum is turned back by the query's position.
        return turn(stored.from_basis(shares.to(rows.dtype) @ rows), turns.conj())
