from typing import Literal

from arc.types.decoder import DecoderConfig, Size


class Qwen3Config(DecoderConfig, frozen=True, kw_only=True):
    use_sliding_window: bool = False
    sliding_window: Size | None = None
    max_window_layers: int = 28  # the layers from this one on slide, unless `layer_types` says otherwise
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = ()

    def __post_init__(self) -> None:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have one entry per layer")

    def window(self, layer: int) -> int | None:
        slides = (
            self.layer_types[layer] == "sliding_attention"
            if self.layer_types
            else layer >= self.max_window_layers
        )
        return self.sliding_window if self.use_sliding_window and slides else None
