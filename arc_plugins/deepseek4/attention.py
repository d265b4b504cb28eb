"""V4's attention: low-rank queries and outputs around one shared vector per token."""

from torch import Tensor, nn

from arc.plugins import Cut
from arc.plugins.kernels import Branch, diagonal_linear
from arc.plugins.layers import Batch, ColumnParallelLinear, Linear, RMSNorm, RowParallelLinear
from arc_plugins.deepseek4.attend import Memory, attend
from arc_plugins.deepseek4.compressor import Compressor
from arc_plugins.deepseek4.config import INDEXED_RATIO, V4Config
from arc_plugins.deepseek4.indexer import Indexer
from arc_plugins.deepseek4.precision import fp32_parameter
from arc_plugins.deepseek4.rotary import Norm, apply_rope, cos_sin_of, rope_feeding


class Attention(nn.Module):
    """One layer's attention. Its streams are those of `V4Config.streams`, numbered from `stream`.

    Ranks share out the groups of query heads. Each computes and holds all that the layer remembers.
    """

    def __init__(self, config: V4Config, ratio: int, stream: int) -> None:
        super().__init__()
        self.config, self.ratio, self.stream = config, ratio, stream
        hidden, heads, dim = config.hidden_size, config.num_attention_heads, config.head_dim
        ranks, mixed = config.ranks, config.o_groups * config.o_lora_rank
        self.first = Linear(hidden, {"wq_a": config.q_lora_rank, "wkv": dim}, role="dense")
        self.q_norm = RMSNorm(config.q_lora_rank, config.rms_norm_eps)
        self.kv_norm = RMSNorm(dim, config.rms_norm_eps)
        self.wq_b = ColumnParallelLinear(config.q_lora_rank, heads * dim)
        self.attn_sink = fp32_parameter(ranks.share(heads))
        self.cuts = {"attn_sink": Cut(0, ranks)}
        self.wo_a = ColumnParallelLinear(heads * dim // config.o_groups, mixed)
        self.wo_a.diagonal = ranks.share(config.o_groups)
        self.wo_b = RowParallelLinear(mixed, hidden)
        self.compressor = Compressor(config, ratio, dim, stream + 1) if ratio else None
        self.indexer = Indexer(config, stream + 3) if ratio == INDEXED_RATIO else None

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        config, eps, indexer = self.config, self.config.rms_norm_eps, self.indexer
        cos_sin, window = cos_sin_of(batch.tokens, config, self.ratio), batch.vectors(self.stream)
        # All that the layer remembers is written in branches, beside the making of the queries.
        compressing = self.compressor and Branch(self.compressor, x, batch)
        prepared = indexer and indexer.prepare(x, batch)
        unnormed, vectors = self.first(x).tensor_split([config.q_lora_rank], 1)
        kv_norm = Norm(eps, self.kv_norm.weight)
        writing = Branch(lambda vectors: window.write(apply_rope(vectors, cos_sin, kv_norm)), vectors)
        readers = [self.wq_b, *([indexer.wq_b] if indexer else [])]
        low_rank = rope_feeding(readers, unnormed, None, Norm(eps, self.q_norm.weight))
        choosing = indexer and Branch(indexer, cos_sin, low_rank, prepared, batch)
        # The heads keep one name throughout, since in a long step each copy is half a gigabyte.
        heads = self.wq_b(low_rank).unflatten(1, (-1, config.head_dim))

        # Joined ahead of the queries' last kernel, so that `attend` can fetch its entries beside that one.
        writing.join()
        compressed = compressing.join() if compressing else None
        chosen = choosing.join() if choosing else None
        heads = apply_rope(heads, cos_sin, Norm(eps))
        store, memory = window.store, Memory(window, config.sliding_window, compressed, chosen)
        heads = store.from_basis(attend(store.to_basis(heads), self.attn_sink, memory))
        # The values were rotated as keys, so their sum is rotated back by the query's position.
        turned_back = rope_feeding([self.wo_a], heads, cos_sin, inverse=True)
        return self.wo_b(diagonal_linear(turned_back, self.wo_a.matrix))
