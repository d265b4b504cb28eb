from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from arc.plugins import (
    BLOCK,
    ArcError,
    BuildContext,
    Cut,
    DecoderConfig,
    Mlp,
    ModelSpec,
    Ranks,
    Recurrence,
    Rotary,
    Shape,
    Size,
    Stream,
    mlp_shapes,
    weights_of,
)

StateDim = Literal[16, 32, 64, 128]


class Qwen35Config(DecoderConfig, frozen=True, kw_only=True):
    """Most layers are Gated DeltaNet, and the others gated attention."""

    multimodal: bool
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] = ()
    full_attention_interval: Size = 4  # unless `layer_types` says otherwise
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.25
    attn_output_gate: bool = True
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: StateDim = 128
    linear_value_head_dim: StateDim = 128
    linear_conv_kernel_dim: Literal[4] = 4
    output_gate_type: Literal["swish", "silu"] = "swish"
    mtp_num_hidden_layers: int = 0
    mtp_use_dedicated_embeddings: bool = False

    def __post_init__(self) -> None:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have one entry per layer")
        if all(map(self.is_recurrent, range(self.num_hidden_layers))):
            raise ValueError("layer_types must have a full_attention layer")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        if self.rotary_dim % 2 or not self.rotary_dim:
            raise ValueError("partial_rotary_factor must leave whole pairs of channels to rotate")
        if not self.attn_output_gate:
            raise ValueError("attn_output_gate must be true")

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.partial_rotary_factor)

    @property
    def recurrence(self) -> Recurrence:
        return Recurrence(
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
        )

    @property
    def mtp(self) -> "Qwen35Config":
        """The MTP block, as a model of one layer."""
        return replace(self, num_hidden_layers=1, layer_types=("full_attention",), mtp_num_hidden_layers=0)

    def is_recurrent(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "linear_attention"
        return (layer + 1) % self.full_attention_interval > 0

    def layer_rotary(self, layer: int) -> Rotary:
        return Rotary(self.rope, self.rotary_dim)

    def stream(self, layer: int) -> Stream:
        if self.is_recurrent(layer):
            return Stream(row="state", head_dim=self.linear_value_head_dim, recurrence=self.recurrence)
        return super().stream(layer)

    def divides(self, ranks: int) -> bool:
        # Queries, keys and values are stored as one matrix, and no block of it may span two ranks' shares.
        whole_blocks = ranks * BLOCK if self.build_context.dense_format else 1
        shape = self.recurrence
        return shape.key_heads % ranks == shape.key_channels % whole_blocks == 0 and super().divides(ranks)

    def attention_shapes(self, layer: int, ranks: Ranks) -> list[Shape]:
        if not self.is_recurrent(layer):
            queries, *others = super().attention_shapes(layer, ranks)
            return [queries._replace(rows=2 * queries.rows), *others]  # with their gates
        name, hidden, shape = f"model.layers.{layer}.linear_attn", self.hidden_size, self.recurrence
        return [
            Shape(
                f"{name}.in_proj_qkv", 2 * shape.key_channels + shape.value_channels, hidden, Cut(0, ranks)
            ),
            Shape(f"{name}.in_proj_z", shape.value_channels, hidden, Cut(0, ranks)),
            Shape(f"{name}.out_proj", hidden, shape.value_channels, Cut(1, ranks)),
        ]

    def spec(self) -> ModelSpec:
        spec, shape = super().spec(), self.recurrence.share(self.ranks)
        # Prefill holds a token's projection, its output, and three keys and a value for each value head.
        recurrent = 2 * shape.key_channels + 4 * shape.value_channels + 3 * shape.value_heads * shape.key_dim
        notice = "Arc serves this model for text only: its vision tower is not loaded"
        has_mtp = self.mtp_num_hidden_layers == 1 and not self.mtp_use_dedicated_embeddings
        return replace(
            spec,
            activations=max(spec.activations, 4 * self.hidden_size + recurrent),
            mtp=self._mtp_spec() if has_mtp else None,
            notices=(*spec.notices, notice) if self.multimodal else spec.notices,
        )

    def _mtp_spec(self) -> ModelSpec:
        """The embeddings and the head are the model's."""
        block, hidden = self.mtp, self.hidden_size
        own = block.attention_shapes(0, self.ranks) + block.mlp_shapes(0, self.ranks)
        shapes = [each._replace(name=each.name.replace("model.", "mtp.", 1)) for each in own]
        shapes.append(Shape("mtp.fc", hidden, 2 * hidden, role=None))
        return replace(block.spec(), weights=tuple(weights_of(self.build_context, shapes)))


class Qwen35MoeConfig(Qwen35Config, frozen=True, kw_only=True):
    num_experts: Size
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    shared_expert_intermediate_size: Size

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.num_experts_per_tok <= self.num_experts > 1:
            raise ValueError("num_experts must be at least 2, and at least num_experts_per_tok")

    def mlp(self, layer: int) -> Mlp:
        return Mlp(self.moe_intermediate_size, self.num_experts, self.num_experts_per_tok)

    def divides(self, ranks: int) -> bool:
        return self.shared_expert_intermediate_size % ranks == 0 and super().divides(ranks)

    def mlp_shapes(self, layer: int, ranks: Ranks) -> list[Shape]:
        name, width = f"model.layers.{layer}.mlp.shared_expert", self.shared_expert_intermediate_size
        return mlp_shapes(name, self.hidden_size, ranks, width) + super().mlp_shapes(layer, ranks)


def read_config(raw: Mapping[str, Any], context: BuildContext) -> Qwen35Config:
    multimodal = not raw["model_type"].endswith("_text")
    text = raw.get("text_config") if multimodal else raw
    if not isinstance(text, Mapping):
        raise ArcError("Arc cannot serve this config.json: text_config must be an object")
    given = {"head_dim": 256, **text, "multimodal": multimodal}
    # For text the three M-RoPE positions are equal, so mrope_section changes nothing.
    for place in ("rope_parameters", "rope_scaling"):
        if isinstance(rope := given.get(place), Mapping) and "partial_rotary_factor" in rope:
            given[place] = rope = dict(rope)
            given["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    given["tie_word_embeddings"] = raw.get("tie_word_embeddings") or text.get("tie_word_embeddings")
    if "moe" in raw["model_type"]:
        return Qwen35MoeConfig.read(
            given | {"intermediate_size": given.get("moe_intermediate_size")}, context
        )
    return Qwen35Config.read(given, context)
