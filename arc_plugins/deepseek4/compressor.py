"""Pooling groups of tokens into entries, and choosing which entries a query reads."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from arc.cache.batch import Batch
from arc.layers.linear import Linear
from arc.layers.norm import RMSNorm
from arc_plugins.deepseek4.config import INDEXED_RATIO, V4Config, xs_window
from arc_plugins.deepseek4.precision import wide_parameter, wide_product
from arc_plugins.deepseek4.rotary import turn, turns_of


class Compressor(nn.Module):
    """Owns two streams: the raw rows at `stream`, and the entries after it."""

    def __init__(self, config: V4Config, ratio: int, dim: int, stream: int) -> None:
        super().__init__()
        self.config, self.ratio, self.raw, self.entries = config, ratio, stream, stream + 1
        width = xs_window(ratio).groups * dim
        self.proj = Linear(config.hidden_size, {"wkv": width, "wgate": width})
        self.ape = wide_parameter(ratio, width)
        self.norm = RMSNorm(dim, config.rms_norm_eps)

    def forward(self, x: Tensor, batch: Batch) -> None:
        """Writes an entry for each group that these tokens close."""
        spans = batch.ring(self.raw).exchange(wide_product(x, self.proj.weight))
        if not len(spans):
            return
        values, scores = spans.unflatten(1, (-1, self.ratio)).chunk(2, -1)  # [entries, groups, ratio, width]
        scores = scores + self.ape
        if self.ratio == INDEXED_RATIO:
            first = batch.tokens.closing(self.ratio).positions < self.ratio
            scores[:, 0].masked_fill_(first[:, None, None], -torch.inf)
            values, scores = _overlap(values), _overlap(scores)
        pooled = (values.flatten(1, 2) * scores.flatten(1, 2).softmax(1)).sum(1)
        turns = turns_of(batch.tokens, self.config, self.ratio, stride=self.ratio)
        batch.vectors(self.entries).write(turn(self.norm(pooled.to(x.dtype), None)[0], turns))


def _overlap(rows: Tensor) -> Tensor:
    """A token offers the second half of its channels to its own group, and the first half to the next."""
    for_next, for_own = rows.chunk(2, -1)
    return torch.stack([for_next[:, 0], for_own[:, 1]], 1)


class Indexer(nn.Module):
    def __init__(self, config: V4Config, stream: int) -> None:
        super().__init__()
        self.heads, self.dim, self.top = config.index_n_heads, config.index_head_dim, config.index_topk
        self.compressor = Compressor(config, INDEXED_RATIO, self.dim, stream)
        self.wq_b = Linear(config.q_lora_rank, self.heads * self.dim)
        self.weights_proj = Linear(config.hidden_size, self.heads)

    def forward(self, x: Tensor, low_rank_queries: Tensor, turns: Tensor, batch: Batch) -> Tensor:
        """The entries [tokens, index_topk] that each token reads, best first, and then -1."""
        self.compressor(x, batch)
        keys = batch.vectors(self.compressor.entries)
        queries = turn(self.wq_b(low_rank_queries).unflatten(1, (self.heads, self.dim)), turns[:, None])
        # The published scale of these weights is positive, so it cannot change the order.
        weights = wide_product(x, self.weights_proj.weight)
        chosen = []
        for tile, count in keys.tiles(token_bytes=8 * self.top, entry_bytes=4 * (self.dim + self.heads + 16)):
            entries = keys.complete(tile, count)
            matches = wide_product(queries[tile], keys.read(tile, entries)).relu_()
            scores = (weights[tile, None] @ matches)[:, 0].masked_fill_(entries < 0, -torch.inf)
            best = entries.gather(1, scores.topk(min(self.top, count)).indices)
            chosen.append(F.pad(best, (0, self.top - best.shape[1]), value=-1))
        return torch.cat(chosen)
