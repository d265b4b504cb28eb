from collections.abc import Mapping
from typing import Any, Literal

from arc.plugins import BuildContext, DecoderConfig, Rope, Rotary, Size


class SmolLM3Config(DecoderConfig, frozen=True, kw_only=True):
    no_rope_layers: tuple[Literal[0, 1], ...] = ()  # in spite of its name, 1 where a layer has RoPE
    no_rope_layer_interval: Size = 4  # without that list
    mlp_bias: bool = False
    tie_word_embeddings: bool = True
    use_sliding_window: Literal[False] = False
    layer_types: tuple[Literal["full_attention"], ...] = ()

    def __post_init__(self) -> None:
        if 0 < len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers must have an entry for each layer")

    def layer_rotary(self, layer: int) -> Rotary:
        has_rope = (
            self.no_rope_layers[layer] if self.no_rope_layers else (layer + 1) % self.no_rope_layer_interval
        )
        if has_rope:
            return Rotary(self.rope, self.head_dim)
        return Rotary(Rope(rope_theta=1), self.head_dim, share=0)


def read_config(raw: Mapping[str, Any], context: BuildContext) -> SmolLM3Config:
    return SmolLM3Config.read(raw if raw.get("rope_parameters") else {"rope_theta": 2e6, **raw}, context)
