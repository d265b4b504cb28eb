from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from arc.plugins import (
    BuildContext,
    Count,
    LayerCount,
    Mlp,
    PleConfig,
    Ranks,
    Rope,
    Rotary,
    Shape,
    Size,
    Stream,
    mlp_shapes,
    read_rope,
    reading_config,
)

FULL, SLIDING = "full_attention", "sliding_attention"
ROPES: dict[str, dict[str, Any]] = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]


class HeadShape(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What `per_layer_config` may change in a layer."""

    head_dim: Annotated[int, msgspec.Meta(ge=2, le=512, multiple_of=2)] | None = None
    num_key_value_heads: Size | None = None


class Gemma4Config(PleConfig, frozen=True, kw_only=True):
    ropes: dict[str, tuple[Rope, Share]]  # by kind of layer, with the share of the pairs that turn
    per_layer_config: dict[int, HeadShape]
    attention_k_eq_v: bool = False  # in the full layers
    use_double_wide_mlp: bool = False  # in the layers that share keys and values
    enable_moe_block: bool = False
    num_experts: Count = 0
    top_k_experts: Count = 0
    moe_intermediate_size: Count = 0
    use_bidirectional_attention: Literal["vision"] | None = None
    rope_scaling: None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layer_types[-1] != FULL:
            raise ValueError(f"the last of layer_types must be {FULL}")
        if (mixture := self.mixture) and not (mixture.width and 0 < mixture.active < mixture.experts):
            raise ValueError(
                "enable_moe_block needs moe_intermediate_size, and top_k_experts below num_experts"
            )
        for layer, stream in enumerate(self.streams):
            if stream.query_heads % stream.kv_heads or stream != self.stream(self.owner(layer)):
                raise ValueError(
                    f"per_layer_config or num_global_key_value_heads does not suit layer {layer}"
                )

    def stream(self, layer: int) -> Stream:
        stream, own = super().stream(layer), self.per_layer_config.get(layer, HeadShape())
        return msgspec.structs.replace(
            stream,
            head_dim=own.head_dim or stream.head_dim,
            kv_heads=own.num_key_value_heads or stream.kv_heads,
        )

    def layer_rotary(self, layer: int) -> Rotary:
        rope, share = self.ropes[self.layer_types[layer]]
        return Rotary(rope, self.stream(layer).head_dim, share)

    def keys_as_values(self, layer: int) -> bool:
        return self.attention_k_eq_v and self.layer_types[layer] == FULL

    def kv_projections(self, layer: int) -> int:
        return 1 if self.keys_as_values(layer) and layer < self.owners else super().kv_projections(layer)

    def mlp(self, layer: int) -> Mlp:
        return Mlp(self.intermediate_size * (2 if self.use_double_wide_mlp and layer >= self.owners else 1))

    @property
    def mixture(self) -> Mlp | None:
        """The experts that each layer has beside its dense MLP."""
        if not self.enable_moe_block:
            return None
        return Mlp(self.moe_intermediate_size, self.num_experts, self.top_k_experts)

    @property
    def mlps(self) -> list[Mlp]:
        return super().mlps + ([self.mixture] * self.num_hidden_layers if self.mixture else [])

    def mlp_shapes(self, layer: int, ranks: Ranks) -> list[Shape]:
        shapes = super().mlp_shapes(layer, ranks)
        if self.mixture:
            shapes += mlp_shapes(f"model.layers.{layer}.experts", self.hidden_size, ranks, *self.mixture)
        return shapes


def read_config(raw: Mapping[str, Any], context: BuildContext) -> Gemma4Config:
    model_type = str(raw.get("model_type"))
    multimodal = not model_type.endswith("_text")
    with reading_config():
        text = {"head_dim": 256, **(raw["text_config"] if multimodal else raw), "multimodal": multimodal}
        if "unified" in model_type:
            text.setdefault("sliding_window", 1024)
            text |= {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
        layers = msgspec.convert(text["num_hidden_layers"], LayerCount)
        usual = [SLIDING if number % 6 and number < layers else FULL for number in range(1, layers + 1)]
        text["layer_types"] = text.get("layer_types") or usual
        ropes = text.pop("rope_parameters", None) or ROPES
        if not ropes.keys() >= set(text["layer_types"]):
            raise ValueError("rope_parameters needs an entry for each of the layer_types")
        text["ropes"] = {kind: _rope(text, ropes[kind]) for kind in set(text["layer_types"])}
        text["per_layer_config"] = _head_shapes(text)
    return Gemma4Config.read(text, context)


def _rope(text: Mapping[str, Any], settings: Mapping[str, Any]) -> tuple[Rope, float]:
    """Reads one kind of layer's settings. Proportional RoPE is linear, with only a share of pairs turning."""
    share = 1.0
    if settings.get("rope_type") == "proportional":
        settings = {"factor": 1.0, **settings, "rope_type": "linear"}
        share = settings.pop("partial_rotary_factor", 1.0)
    return read_rope({**text, "rope_scaling": None, "rope_parameters": settings}), share


def _head_shapes(text: Mapping[str, Any]) -> dict[int, Any]:
    """`per_layer_config`, which transformers saves in place of the two published keys for the full layers."""
    if "per_layer_config" in text:
        return {int(layer): shape for layer, shape in (text["per_layer_config"] or {}).items()}
    shape = {"head_dim": text.get("global_head_dim", 512)}
    if text.get("attention_k_eq_v"):
        shape["num_key_value_heads"] = text.get("num_global_key_value_heads")
    return {layer: shape for layer, kind in enumerate(text["layer_types"]) if kind == FULL}
