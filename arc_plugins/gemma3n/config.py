from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from arc.plugins import (
    ArcError,
    BuildContext,
    DecoderConfig,
    LayerCount,
    Mlp,
    ModelSpec,
    Rope,
    Size,
    Weights,
    read_rope,
)

STREAMS = 4  # AltUp's parallel residual streams; the layers work on the first


class Gemma3nConfig(DecoderConfig, frozen=True, kw_only=True):
    multimodal: bool
    local_rope: Rope
    mlp_widths: tuple[Size, ...]
    activation_sparsity_pattern: tuple[Annotated[float, msgspec.Meta(ge=0, lt=1)], ...]
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...]
    num_kv_shared_layers: Annotated[int, msgspec.Meta(ge=0)]
    vocab_size_per_layer_input: Size = 262144
    hidden_size_per_layer_input: Size = 256
    sliding_window: Size = 512
    laurel_rank: Size = 64
    final_logit_softcapping: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    altup_num_inputs: Literal[4] = 4
    altup_active_idx: Literal[0] = 0
    altup_correct_scale: bool = True
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        lists = (self.mlp_widths, self.activation_sparsity_pattern, self.layer_types)
        if {len(values) for values in lists} != {self.num_hidden_layers}:
            raise ValueError(
                "intermediate_size, activation_sparsity_pattern and layer_types must have one entry per layer"
            )
        if self.owners < 1 or set(self.layer_types) != set(self.layer_types[: self.owners]):
            raise ValueError("num_kv_shared_layers leaves a layer with no earlier one of its kind to read")
        if not (self.altup_correct_scale and self.tie_word_embeddings):
            raise ValueError("altup_correct_scale and tie_word_embeddings must be true")

    @property
    def owners(self) -> int:
        """The number of leading layers that have keys and values of their own."""
        return self.num_hidden_layers - self.num_kv_shared_layers

    @property
    def text_vocab_size(self) -> int:
        """The ids that Arc serves. Higher ones mark images and audio, and have no per-layer embedding."""
        return min(self.vocab_size, self.vocab_size_per_layer_input)

    def owner(self, layer: int) -> int:
        """The layer whose stream this one reads: its own, or that of the last owner of its kind."""
        alike = [other for other in range(self.owners) if self.layer_types[other] == self.layer_types[layer]]
        return layer if layer < self.owners else alike[-1]

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.layer_types[layer] == "sliding_attention" else None

    def mlp(self, layer: int) -> Mlp:
        return Mlp(self.mlp_widths[layer])

    def spec(self) -> ModelSpec:
        spec, hidden, layers = super().spec(), self.hidden_size, self.num_hidden_layers
        added = (
            layers * (3 * self.hidden_size_per_layer_input + 2 * self.laurel_rank)
            + 2 * (STREAMS - 1) * hidden
        )
        read = hidden * (added - sum(stream.values_per_token for stream in spec.streams[self.owners :]))
        tables = self.vocab_size_per_layer_input * layers * self.hidden_size_per_layer_input
        notice = "Arc serves this model for text only: its vision and audio towers are not loaded"
        return msgspec.structs.replace(
            spec,
            vocab_size=self.text_vocab_size,
            streams=spec.streams[: self.owners],
            shares_streams=self.num_kv_shared_layers > 0,
            weights=(*spec.weights, Weights(None, read + tables, read)),
            notices=(*spec.notices, notice) if self.multimodal else spec.notices,
        )


def read_config(raw: Mapping[str, Any], context: BuildContext) -> Gemma3nConfig:
    multimodal = raw.get("model_type") == "gemma3n"
    try:
        text = {"final_logit_softcapping": 30.0, **(raw["text_config"] if multimodal else raw)}
        widths, layers = text["intermediate_size"], msgspec.convert(text["num_hidden_layers"], LayerCount)
        widths = widths if isinstance(widths, list) else [widths] * layers
        # transformers 5 writes one entry per kind of layer; before it there were three keys.
        ropes = text.pop("rope_parameters", None) or {}
        if not ropes.keys() <= {"full_attention", "sliding_attention"}:
            raise ValueError(
                "rope_parameters takes an entry for full_attention, and one for sliding_attention"
            )
        local = {
            "rope_theta": text.get("rope_local_base_freq"),
            "rope_parameters": ropes.get("sliding_attention"),
        }
        text |= {
            "multimodal": multimodal,
            "mlp_widths": widths,
            "intermediate_size": max(widths),
            "rope_parameters": {"rope_theta": text.get("rope_theta") or 1e6}
            | (ropes.get("full_attention") or {}),
            "local_rope": read_rope(text | local | {"rope_scaling": None}),
        }
    except (
        msgspec.ValidationError,
        AttributeError,
        KeyError,
        TypeError,
        ValueError,
        ArithmeticError,
    ) as error:
        raise ArcError(f"Arc cannot serve this config.json: {error!r}") from None
    return Gemma3nConfig.read(text, context)
