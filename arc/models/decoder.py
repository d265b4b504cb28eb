"""The pre-norm decoder that many families share, under transformers' tensor names."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from arc.cache.batch import Batch
from arc.compat import released
from arc.layers.attention import Attention
from arc.layers.experts import SparseMLP
from arc.layers.linear import GatedMLP, Head, Linear, tied_logits
from arc.layers.norm import RMSNorm
from arc.layers.rotary import rotary_cos_sin
from arc.models.causal_lm import CausalLM
from arc.models.config import DecoderConfig, Rotary


@released
class DecoderLayer(nn.Module):
    def __init__(self, config: DecoderConfig, attention: Attention, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp

    def forward(
        self, x: Tensor, residual: Tensor | None, cos_sin: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        return self.feed_forward(*self.attend(x, residual, cos_sin, batch))

    def attend(
        self, x: Tensor, residual: Tensor | None, cos_sin: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        normed, residual = self.input_layernorm.feeding(_reader(self.self_attn), x, residual)
        return self.self_attn(normed, cos_sin, batch), residual

    def feed_forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        normed, residual = self.post_attention_layernorm.feeding(_reader(self.mlp), x, residual)
        return self.mlp(normed), residual


def _reader(block: nn.Module) -> Linear | None:
    """The projection that a norm is `feeding` in a block, if known. A subclass may have other readers."""
    if type(block) is Attention:
        return block.qkv_proj
    if type(block) is SparseMLP:
        return block.experts.gate_up
    return block.gate_up_proj if type(block) is GatedMLP else None


class Decoder(CausalLM):
    def __init__(self, config: DecoderConfig, layers: Iterable[nn.Module]) -> None:
        """Each layer has a `self_attn`, which reads what its `input_layernorm` gives."""
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding.from_pretrained(torch.empty(config.vocab_size, config.hidden_size))
        self._blocks: list[Any] = list(layers)
        self.layers = nn.ModuleList(self._blocks)
        self.rotaries = [config.layer_rotary(index) for index in range(len(self._blocks))]
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head: Head | None = None
        if not config.tie_word_embeddings:
            self.untie()

    def tied_names(self) -> tuple[str, str] | None:
        return (
            None
            if self.lm_head
            else (self.stored_name("embed_tokens.weight"), self.stored_name("lm_head.weight"))
        )

    def untie(self) -> None:
        with self.config.build_context.active():
            head = Head(self.config.hidden_size, self.config.vocab_size)
        self.lm_head = head.to(self.embed_tokens.weight.dtype)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embed_tokens(tokens)

    def cos_sin(self, positions: Tensor) -> dict[Rotary, Tensor]:
        """The cosines and sines of each distinct one of the layers' `rotaries`."""
        return {each: rotary_cos_sin(positions, *each) for each in dict.fromkeys(self.rotaries)}

    def forward(self, tokens: Tensor, batch: Batch) -> Tensor:
        x, residual = self.embed(tokens), None
        cos_sin = self.cos_sin(batch.positions)
        *earlier, (last, last_rotary) = zip(self.layers, self.rotaries, strict=True)
        for layer, rotary in earlier:
            x, residual = layer(x, residual, cos_sin[rotary], batch)
        # The last MLP only serves the logits. Experts still see every token, which calibration needs.
        if batch.few_wanted and type(last) is DecoderLayer and type(last.mlp) is GatedMLP:
            attended = last.attend(x, residual, cos_sin[last_rotary], batch)
            wanted = batch.wanted()
            return wanted.spread(self.norm(*last.feed_forward(*map(wanted.select, attended)))[0])
        return self.norm(*last(x, residual, cos_sin[last_rotary], batch))[0]

    def residual_stream(self, output: Any) -> Tensor:
        """The residual stream after a layer, from what the layer returns."""
        x, residual = output
        return x + residual

    @property
    def can_be_tapped(self) -> bool:
        """A family with a `forward` of its own must say what its layers return, in `residual_stream`."""
        own = type(self)
        return own.forward is Decoder.forward or own.residual_stream is not Decoder.residual_stream

    def forward_tapped(self, tokens: Tensor, batch: Batch, taps: Sequence[int]) -> tuple[Tensor, Tensor]:
        """As `forward`. Also returns the residual stream after each of the layers `taps`, side by side."""
        streams: dict[nn.Module, Tensor] = {}

        def keep(layer: nn.Module, inputs: Any, output: Any) -> None:
            streams[layer] = self.residual_stream(output)

        with ExitStack() as hooks:
            for tap in set(taps):
                hooks.enter_context(self.layers[tap].register_forward_hook(keep))
            hidden = self(tokens, batch)
        return hidden, torch.cat([streams[self.layers[tap]] for tap in taps], 1)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.raw_logits(hidden)

    def raw_logits(self, hidden: Tensor) -> Tensor:
        """The product with the head, before any scale or cap of the family's."""
        if self.lm_head:
            return self.lm_head(hidden)
        return tied_logits(hidden, self.embed_tokens.weight, self.config.ranks)

    def key_balance(self, layer: int) -> Tensor:
        block = self._blocks[layer]
        return block.self_attn.key_balance(block.input_layernorm.gain)

    def stored_name(self, path: str) -> str:
        return path if path.startswith("lm_head") else f"model.{path}"

    def ignores(self, name: str) -> bool:
        return name.endswith("rotary_emb.inv_freq") or (
            name == self.stored_name("lm_head.weight") and self.lm_head is None
        )
