"""The network of a block drafter, under its checkpoint's tensor names."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn

from arc.cache.batch import Batch
from arc.cache.writer import Writer
from arc.kernels.attention.heads import Heads
from arc.layers.attention import Attention
from arc.layers.linear import GatedMLP, Linear
from arc.layers.norm import RMSNorm
from arc.layers.rotary import rotary_cos_sin
from arc.models.causal_lm import Loadable
from arc.models.decoder import Decoder
from arc.speculative.block_config import BlockConfig, DFlash2Config, DSparkConfig

# Draws each sequence's drafts with these numbers, counted from 0, from their logits [..., sequences, vocab].
Draw = Callable[[int | slice, Tensor], Tensor]
Sublayer = Callable[[Tensor], Tensor]


def _table(entries: int, width: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(torch.empty(entries, width))


class DynamicConv(nn.Module):
    """DFlash 2's causal convolutions within a block, before and after a sublayer. Its input sets the taps."""

    def __init__(self, config: DFlash2Config) -> None:
        super().__init__()
        self.group_size = config.conv_group_size
        self.base_kernel = nn.Parameter(torch.empty(2, config.conv_kernel_size, config.hidden_size))
        self.kernel_projection = Linear(config.hidden_size, config.corrections)

    def forward(self, sublayer: Sublayer, x: Tensor, rows: int) -> Tensor:
        base = self.base_kernel.unflatten(2, (-1, self.group_size))
        corrections = self.kernel_projection(x).view(-1, rows, *base.shape[:3], 1)
        before, after = (base + corrections).flatten(4).unbind(2)
        return self._filter(sublayer(self._filter(x, before)), after)

    @staticmethod
    def _filter(x: Tensor, taps: Tensor) -> Tensor:
        """Convolves the blocks in `x` with `taps` [sequences, rows, taps, hidden]."""
        blocks = x.view_as(taps[:, :, 0])
        out = blocks * taps[:, :, 0]
        for lag in range(1, taps.shape[2]):
            out[:, lag:].addcmul_(blocks[:, :-lag], taps[:, lag:, lag])
        return out.flatten(0, 1)


class BlockLayer(nn.Module):
    def __init__(self, config: BlockConfig, index: int) -> None:
        super().__init__()
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self.input_layernorm, self.post_attention_layernorm = RMSNorm(hidden, eps), RMSNorm(hidden, eps)
        self.self_attn = Attention(hidden, config.stream(index), index, config.attention_bias, eps)
        self.mlp = GatedMLP(hidden, config.intermediate_size)
        self.attention_conv, self.mlp_conv = (
            DynamicConv(config) if isinstance(config, DFlash2Config) else None for _ in range(2)
        )

    def forward(
        self, x: Tensor, residual: Tensor | None, cos_sin: Tensor, batch: Batch, rows: int
    ) -> tuple[Tensor, Tensor]:
        def attend(x: Tensor) -> Tensor:
            return self.self_attn(x, cos_sin, batch)

        x, residual = self.input_layernorm(x, residual)
        x = self.attention_conv(attend, x, rows) if self.attention_conv else attend(x)
        x, residual = self.post_attention_layernorm(x, residual)
        return self.mlp_conv(self.mlp, x, rows) if self.mlp_conv else self.mlp(x), residual

    def context_heads(self, context: Tensor, cos_sin: Tensor) -> Heads:
        """The keys and values of context, which has no queries."""
        attention, projection = self.self_attn, self.self_attn.qkv_proj
        assert attention.k_norm
        queries = projection.parts["q_proj"]
        matrix = projection.matrix.part(queries, projection.rows - queries)
        bias = None if projection.bias is None else projection.bias[queries:]
        kv = projection.method.linear(context, matrix, bias, gated=False)
        kv = kv.unflatten(1, (-1, attention.stream.head_dim))
        return Heads(kv, cos_sin, None, attention.k_norm.gain, attention.k_norm.eps)


class BlockNetwork(Loadable):
    """DFlash, which draws all of a block's drafts at once."""

    def __init__(self, config: BlockConfig, target: Decoder, stored: Collection[str]) -> None:
        """`stored` are the checkpoint's tensors: it has embeddings and a head, or borrows the target's."""
        super().__init__()
        self.config, hidden, eps = config, config.hidden_size, config.rms_norm_eps
        self.fc = Linear(len(config.target_layer_ids) * hidden, hidden)
        self.hidden_norm, self.norm = RMSNorm(hidden, eps), RMSNorm(hidden, eps)
        self.blocks = [BlockLayer(config, index) for index in range(config.num_hidden_layers)]
        self.layers = nn.ModuleList(self.blocks)
        # The target's are methods, so that its weights are not registered again.
        self.embed_tokens: Sublayer = (
            _table(config.vocab_size, hidden)
            if "embed_tokens.weight" in stored
            else target.embed_tokens.forward
        )
        self.lm_head: Sublayer = (
            Linear(hidden, config.vocab_size, role="head")
            if "lm_head.weight" in stored
            else target.raw_logits
        )

    def write_context(self, tapped: Tensor, writer: Writer) -> None:
        """Caches every layer's keys and values for the tokens whose states the target has handed over."""
        cos_sin = rotary_cos_sin(writer.positions, *self.config.layer_rotary(0))
        context, _ = self.hidden_norm(self.fc(tapped), None)
        for index, layer in enumerate(self.blocks):
            writer.write(index, layer.context_heads(context, cos_sin))

    def forward(self, anchors: Tensor, rows: int, batch: Batch) -> Tensor:
        """Runs a block of so many rows from each anchor. Returns the states [drafts, sequences, hidden]."""
        config, residual = self.config, None
        cos_sin = rotary_cos_sin(batch.positions, *config.layer_rotary(0))
        tokens = anchors.new_full((len(anchors), rows), config.mask_token_id)
        tokens[:, 0] = anchors
        x = self.embed_tokens(tokens.flatten())
        if config.input_embedding_scale != 1:
            x = x * config.input_embedding_scale
        for layer in self.blocks:
            x, residual = layer(x, residual, cos_sin, batch, rows)
        hidden = self.norm(x, residual)[0].unflatten(0, tokens.shape)
        return hidden[:, config.unused_rows :].transpose(0, 1).contiguous()

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.lm_head(hidden.flatten(0, 1)).unflatten(0, hidden.shape[:2])
        if self.config.output_multiplier != 1:
            logits.mul_(self.config.output_multiplier)
        cap = self.config.final_logit_softcapping
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def drafts(self, hidden: Tensor, anchors: Tensor, draw: Draw) -> Tensor:
        """Draws the drafts [drafts, sequences] that follow the anchors."""
        return draw(slice(None), self.logits(hidden))

    def confidence(self, hidden: Tensor, previous: Tensor) -> Tensor | None:
        """Each draft's chance to be kept if the `previous` token is, where the network estimates that."""
        return None


class CandidateSelector(nn.Module):
    def __init__(self, config: DFlash2Config) -> None:
        super().__init__()
        self.hidden_projection = Linear(config.hidden_size, config.selector_rank)
        self.predecessor_codebook = nn.Parameter(torch.empty(config.vocab_size, config.selector_rank))
        self.successor_codebook = nn.Parameter(torch.empty(config.vocab_size, config.selector_rank))


class DFlash2Network(BlockNetwork):
    """Scores each row's likeliest tokens again, by how well they follow the draft before."""

    config: DFlash2Config

    def __init__(self, config: DFlash2Config, target: Decoder, stored: Collection[str]) -> None:
        super().__init__(config, target, stored)
        self.candidate_selector = CandidateSelector(config)

    def drafts(self, hidden: Tensor, anchors: Tensor, draw: Draw) -> Tensor:
        selector, logits, tokens = self.candidate_selector, self.logits(hidden), [anchors]
        scores, candidates = logits.topk(self.config.selector_top_k, sorted=False)
        projected = selector.hidden_projection(hidden.flatten(0, 1)).unflatten(0, hidden.shape[:2])
        successors = selector.successor_codebook[candidates] * projected[:, :, None]
        logits.fill_(-torch.inf)  # the candidates go back among all tokens, since the noise follows their ids
        for draft in range(len(hidden)):
            fits = (successors[draft] * selector.predecessor_codebook[tokens[-1], None]).sum(2)
            tokens.append(draw(draft, logits[draft].scatter_(1, candidates[draft], scores[draft] + fits)))
        return torch.stack(tokens[1:])


class DSparkNetwork(BlockNetwork):
    """Adds to each row's logits a low-rank bigram table's, for the draft before."""

    config: DSparkConfig

    def __init__(self, config: DSparkConfig, target: Decoder, stored: Collection[str]) -> None:
        super().__init__(config, target, stored)
        rank, vocab = config.markov_rank, config.vocab_size
        self.markov_head = nn.ModuleDict(
            {"markov_w1": _table(vocab, rank), "markov_w2": Linear(rank, vocab, role="head")}
        )
        if config.enable_confidence_head:
            inputs = config.hidden_size + rank * config.confidence_head_with_markov
            self.confidence_head = nn.ModuleDict({"proj": nn.Linear(inputs, 1)})

    def drafts(self, hidden: Tensor, anchors: Tensor, draw: Draw) -> Tensor:
        encode, decode = self.markov_head.values()
        tokens = [anchors]
        for draft, logits in enumerate(self.logits(hidden)):
            tokens.append(draw(draft, decode(encode(tokens[-1])).add_(logits)))
        return torch.stack(tokens[1:])

    def confidence(self, hidden: Tensor, previous: Tensor) -> Tensor | None:
        if not self.config.enable_confidence_head:
            return None
        if self.config.confidence_head_with_markov:
            hidden = torch.cat([hidden, self.markov_head["markov_w1"](previous)], 2)
        return self.confidence_head["proj"](hidden)[..., 0].float().sigmoid()


def build_network(config: BlockConfig, target: Decoder, stored: Collection[str]) -> BlockNetwork:
    if isinstance(config, DFlash2Config):
        return DFlash2Network(config, target, stored)
    if isinstance(config, DSparkConfig):
        return DSparkNetwork(config, target, stored)
    return BlockNetwork(config, target, stored)
