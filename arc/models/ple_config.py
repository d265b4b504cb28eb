"""The config of a decoder with per-layer embeddings (PLE), whose last layers may share keys and values."""

from typing import Annotated, Literal

import msgspec

from arc.models.config import Count, DecoderConfig, Size
from arc.models.spec import ModelSpec, Residual, Weights


class PleConfig(DecoderConfig, frozen=True, kw_only=True):
    """Its layers are of two kinds, and it may be the text part of a multimodal checkpoint."""

    multimodal: bool
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...]
    sliding_window: Size = 512
    num_kv_shared_layers: Count = 0
    vocab_size_per_layer_input: Count = 262144
    hidden_size_per_layer_input: Count = 256  # with 0 there are no per-layer embeddings
    final_logit_softcapping: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        if len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have one entry per layer")
        if self.owners < 1 or set(self.layer_types) != set(self.layer_types[: self.owners]):
            raise ValueError("num_kv_shared_layers leaves a layer with no earlier one of its kind to read")
        if not self.text_vocab_size:
            raise ValueError("vocab_size_per_layer_input cannot be 0")

    @property
    def owners(self) -> int:
        """The number of leading layers that have keys and values of their own."""
        return self.num_hidden_layers - self.num_kv_shared_layers

    @property
    def text_vocab_size(self) -> int:
        """The ids that Arc serves. Higher ones mark images and audio, and have no per-layer embedding."""
        if not self.hidden_size_per_layer_input:
            return self.vocab_size
        return min(self.vocab_size, self.vocab_size_per_layer_input)

    def owner(self, layer: int) -> int:
        """The layer whose stream this one reads: its own, or that of the last owner of its kind."""
        if layer < self.owners:
            return layer
        return max(
            other for other in range(self.owners) if self.layer_types[other] == self.layer_types[layer]
        )

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.layer_types[layer] == "sliding_attention" else None

    def kv_projections(self, layer: int) -> int:
        return 2 if layer < self.owners else 0

    def other_weights(self) -> int:
        """The count of a family's further parameters, which every step reads and no format quantises."""
        return 0

    def spec(self) -> ModelSpec:
        spec, all_layers = super().spec(), self.num_hidden_layers * self.hidden_size_per_layer_input
        read = 3 * self.hidden_size * all_layers + self.other_weights()
        notice = "Arc serves this model for text only: its vision and audio towers are not loaded"
        return msgspec.structs.replace(
            spec,
            vocab_size=self.text_vocab_size,
            streams=spec.streams[: self.owners],
            # The layers that only read streams skip most of a prompt's tokens.
            residual=Residual(self.hidden_size, self.num_hidden_layers, self.owners),
            shares_streams=self.num_kv_shared_layers > 0,
            weights=(*spec.weights, Weights(None, read + self.vocab_size_per_layer_input * all_layers, read)),
            notices=(*spec.notices, notice) if self.multimodal else spec.notices,
        )
