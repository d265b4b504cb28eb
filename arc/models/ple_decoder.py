"""The embeddings, head and tensor names of a decoder with per-layer embeddings. `forward` is the family's."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from arc.layers.linear import Linear, tied_logits
from arc.layers.norm import RMSNorm
from arc.models.decoder import Decoder
from arc.models.ple_config import PleConfig

_TOWERS = ("vision_tower", "vision_embedder", "audio_tower", "embed_vision", "embed_audio")


class PleDecoder(Decoder):
    config: PleConfig

    def __init__(self, config: PleConfig, layers: Iterable[nn.Module]) -> None:
        super().__init__(config, layers)
        if width := config.hidden_size_per_layer_input:
            table = torch.empty(config.vocab_size_per_layer_input, config.num_hidden_layers * width)
            self.embed_tokens_per_layer = nn.Embedding.from_pretrained(table)
            self.per_layer_model_projection = Linear(config.hidden_size, table.shape[1])
            self.per_layer_projection_norm = RMSNorm(width, config.rms_norm_eps)

    def embed(self, tokens: Tensor) -> Tensor:
        return super().embed(tokens) * self.config.hidden_size**0.5

    def per_layer_inputs(self, tokens: Tensor, x: Tensor) -> Tensor:
        """What each layer is told of the tokens, whose embeddings are `x`: [tokens, layers, width]."""
        if not (width := self.config.hidden_size_per_layer_input):
            return x.new_empty(len(x), self.config.num_hidden_layers, 0)
        projected = self.per_layer_model_projection(x) * x.shape[1] ** -0.5
        normed = self.per_layer_projection_norm(projected.view(-1, width), None)[0].view_as(projected)
        total = torch.add(normed, self.embed_tokens_per_layer(tokens), alpha=width**0.5)
        return (total * 0.5**0.5).unflatten(1, (-1, width))

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self.raw_logits(hidden), self.config.final_logit_softcapping
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def raw_logits(self, hidden: Tensor) -> Tensor:
        served = self.config.text_vocab_size
        if self.lm_head:
            return self.lm_head(hidden)[:, :served].contiguous()
        return tied_logits(hidden, self.embed_tokens.weight[:served], self.config.ranks)

    def stored_name(self, path: str) -> str:
        nested = self.config.multimodal and not path.startswith("lm_head")
        return super().stored_name(f"language_model.{path}" if nested else path)

    def ignores(self, name: str) -> bool:
        shared = range(self.config.owners, self.config.num_hidden_layers)
        unused = (f"layers.{i}.self_attn.{part}." for i in shared for part in ("k_proj", "v_proj", "k_norm"))
        towers = (f"model.{tower}." for tower in _TOWERS)
        return name.startswith((*towers, *map(self.stored_name, unused))) or super().ignores(name)
