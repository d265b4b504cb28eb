"""The config.json fields that pre-norm decoders with rotary grouped-query attention have in common."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec

from arc.types.errors import ArcError
from arc.types.model import ModelSpec
from arc.types.packing import BLOCK, Packing, packed_weights, read_packing
from arc.types.stream import Stream

Size = Annotated[int, msgspec.Meta(ge=1)]
Config = TypeVar("Config", bound="DecoderConfig")


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    rope_theta: float
    factor: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192
    partial_rotary_factor: Annotated[float, msgspec.Meta(ge=1, le=1)] = 1.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = (
        None  # YaRN multiplies cosines and sines by this; by default, from `factor`
    )
    mscale: None = None  # a variant of that, which is refused


class Mlp(NamedTuple):
    width: int
    experts: int = 1
    active: int = 1  # experts per token


class DecoderConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A family subclasses this with its own fields and defaults."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Annotated[int, msgspec.Meta(ge=2, le=256, multiple_of=2)]
    max_position_embeddings: Size
    rope: Rope
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    tie_word_embeddings: bool = False
    packing: Packing | None = None

    @classmethod
    def read(cls: type[Config], raw: Mapping[str, Any]) -> Config:
        given = {key: value for key, value in raw.items() if value is not None}
        try:
            given.setdefault("num_key_value_heads", given.get("num_attention_heads"))
            if "head_dim" not in given and given.get("num_attention_heads"):
                given["head_dim"] = given.get("hidden_size", 0) // given["num_attention_heads"]
            # transformers 5 writes `rope_parameters`; before it there were two keys, and `type`.
            rope = {"rope_theta": given.get("rope_theta", 10000.0)}
            rope |= given.get("rope_scaling") or given.get("rope_parameters") or {}
            rope.setdefault("rope_type", rope.get("type", "default"))
            rope.setdefault("original_max_position_embeddings", given.get("max_position_embeddings", 1))
            config = msgspec.convert(given | {"rope": rope, "packing": read_packing(given)}, cls)
        except (msgspec.ValidationError, TypeError, ValueError) as error:
            raise ArcError(f"Arc cannot serve this config.json: {error}") from None
        if config.num_attention_heads % config.num_key_value_heads:
            raise ArcError("config.json: num_attention_heads must be a multiple of num_key_value_heads")
        if config.packing and (odd := [width for width in config.widths() if width % BLOCK]):
            raise ArcError(
                f"{config.packing} weights need widths that are multiples of {BLOCK}, not {odd[0]}"
            )
        return config

    def widths(self) -> list[int]:
        """Every side of the layers' projections."""
        heads = (self.num_attention_heads, self.num_key_value_heads)
        mlps = (self.mlp(layer).width for layer in range(self.num_hidden_layers))
        return [self.hidden_size, *(count * self.head_dim for count in heads), *mlps]

    def mlp(self, layer: int) -> Mlp:
        return Mlp(self.intermediate_size)

    def window(self, layer: int) -> int | None:
        return None

    def stream(self, layer: int) -> Stream:
        return Stream(
            query_heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            window=self.window(layer),
        )

    def spec(self) -> ModelSpec:
        """Parameter counts leave out norms, biases and routers, which are under a hundredth of them."""
        attention = 2 * (self.num_attention_heads + self.num_key_value_heads) * self.head_dim
        mlps = [self.mlp(layer) for layer in range(self.num_hidden_layers)]
        held = self.hidden_size * sum(attention + 3 * mlp.width * mlp.experts for mlp in mlps)
        read = self.hidden_size * sum(attention + 3 * mlp.width * mlp.active for mlp in mlps)
        table, rope, positions = self.vocab_size * self.hidden_size, self.rope, self.max_position_embeddings
        if rope.rope_type == "yarn":
            positions = max(positions, int(rope.factor * rope.original_max_position_embeddings))
        return ModelSpec(
            vocab_size=self.vocab_size,
            max_positions=positions,
            streams=tuple(self.stream(layer) for layer in range(self.num_hidden_layers)),
            parameters=held + table * (1 if self.tie_word_embeddings else 2),
            parameters_per_step=read + table,
            packed=packed_weights(self.packing, held, read),
        )
