"""The config.json fields that pre-norm decoders with rotary grouped-query attention have in common."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from arc.types.errors import ArcError
from arc.types.model import ModelSpec
from arc.types.stream import Stream

Size = Annotated[int, msgspec.Meta(ge=1)]
Config = TypeVar("Config", bound="DecoderConfig")


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    rope_type: Literal["default", "linear", "llama3"] = "default"
    rope_theta: float
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192
    partial_rotary_factor: Annotated[float, msgspec.Meta(ge=1, le=1)] = 1.0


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
            config = msgspec.convert(given | {"rope": rope}, cls)
        except (msgspec.ValidationError, TypeError, ValueError) as error:
            raise ArcError(f"Arc cannot serve this config.json: {error}") from None
        if config.num_attention_heads % config.num_key_value_heads:
            raise ArcError("config.json: num_attention_heads must be a multiple of num_key_value_heads")
        return config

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
        """Parameter counts leave out norms and biases, which are under a thousandth of them."""
        attention = 2 * (self.num_attention_heads + self.num_key_value_heads) * self.head_dim
        per_step = self.hidden_size * (
            self.num_hidden_layers * (attention + 3 * self.intermediate_size) + self.vocab_size
        )
        return ModelSpec(
            vocab_size=self.vocab_size,
            max_positions=self.max_position_embeddings,
            streams=tuple(self.stream(layer) for layer in range(self.num_hidden_layers)),
            parameters=per_step + (0 if self.tie_word_embeddings else self.vocab_size * self.hidden_size),
            parameters_per_step=per_step,
        )
