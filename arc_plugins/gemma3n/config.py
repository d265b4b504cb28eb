from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from arc.plugins import (
    BuildContext,
    LayerCount,
    Mlp,
    ModelSpec,
    PleConfig,
    Rope,
    Rotary,
    Size,
    read_rope,
    reading_config,
)

STREAMS = 4  # AltUp's parallel residual streams; the layers work on the first


class Gemma3nConfig(PleConfig, frozen=True, kw_only=True):
    local_rope: Rope
    mlp_widths: tuple[Size, ...]
    activation_sparsity_pattern: tuple[Annotated[float, msgspec.Meta(ge=0, lt=1)], ...]
    num_kv_shared_layers: Annotated[int, msgspec.Meta(ge=0)]
    hidden_size_per_layer_input: Size = 256
    laurel_rank: Size = 64
    altup_num_inputs: Literal[4] = 4
    altup_active_idx: Literal[0] = 0
    altup_correct_scale: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if {len(self.mlp_widths), len(self.activation_sparsity_pattern)} != {self.num_hidden_layers}:
            raise ValueError(
                "intermediate_size and activation_sparsity_pattern must have one entry per layer"
            )
        if not (self.altup_correct_scale and self.tie_word_embeddings):
            raise ValueError("altup_correct_scale and tie_word_embeddings must be true")

    def layer_rotary(self, layer: int) -> Rotary:
        return Rotary(self.local_rope if self.window(layer) else self.rope, self.head_dim)

    def mlp(self, layer: int) -> Mlp:
        return Mlp(self.mlp_widths[layer])

    def other_weights(self) -> int:
        laurel, altup = self.num_hidden_layers * self.laurel_rank, (STREAMS - 1) * self.hidden_size
        return 2 * self.hidden_size * (laurel + altup)

    def spec(self) -> ModelSpec:
        return msgspec.structs.replace(super().spec(), residual=None)  # it has four such streams


def read_config(raw: Mapping[str, Any], context: BuildContext) -> Gemma3nConfig:
    multimodal = raw.get("model_type") == "gemma3n"
    with reading_config():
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
    return Gemma3nConfig.read(text, context)
