"""The config.json fields that pre-norm decoders with rotary grouped-query attention have in common."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec

from arc.models.spec import ModelSpec, Routing, Weights
from arc.types.errors import ArcError
from arc.types.packing import BLOCK, EXPERTS_KEY, QuantFormat, Requantised, read_packing
from arc.types.ranks import ALONE, RANKS_KEY, Ranks, rank_counts
from arc.types.rope import Rope
from arc.types.stream import Stream

Size = Annotated[int, msgspec.Meta(ge=1)]
Config = TypeVar("Config", bound="DecoderConfig")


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
    packing: QuantFormat | None = None
    requantised: Requantised | None = msgspec.field(default=None, name=EXPERTS_KEY)
    ranks: Ranks = msgspec.field(default=ALONE, name=RANKS_KEY)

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
        for packing, widths in config.widths(1):
            if packing and (odd := [width for width in widths if width % BLOCK]):
                raise ArcError(f"{packing} weights need widths that are multiples of {BLOCK}, not {odd[0]}")
        return config

    @property
    def mlps(self) -> list[Mlp]:
        return [self.mlp(layer) for layer in range(self.num_hidden_layers)]

    def mlp_packing(self, mlp: Mlp) -> QuantFormat | None:
        return self.requantised.packing if self.requantised and mlp.experts > 1 else self.packing

    def widths(self, ranks: int) -> list[tuple[QuantFormat | None, list[int]]]:
        """Every side of the projections that one of so many ranks holds, with their formats."""
        heads = (self.num_attention_heads // ranks, max(1, self.num_key_value_heads // ranks))
        return [
            (self.packing, [self.hidden_size, *(count * self.head_dim for count in heads)]),
            *(
                (self.mlp_packing(mlp), [self.hidden_size, mlp.width // (ranks if mlp.experts == 1 else 1)])
                for mlp in set(self.mlps)
            ),
        ]

    def divides(self, ranks: int) -> bool:
        """Ranks share out the heads, and each MLP's experts or else its width."""
        sizes = [
            self.num_attention_heads,
            *(mlp.width if mlp.experts == 1 else mlp.experts for mlp in self.mlps),
        ]
        return (
            all(size % ranks == 0 for size in sizes)
            and max(ranks, self.num_key_value_heads) % min(ranks, self.num_key_value_heads) == 0
            and all(w % BLOCK == 0 for packing, widths in self.widths(ranks) if packing for w in widths)
        )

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
        hidden, count = self.hidden_size, self.ranks.count
        rope, positions = self.rope, self.max_position_embeddings
        streams = tuple(self.stream(layer).share(self.ranks) for layer in range(self.num_hidden_layers))
        attention = sum(2 * (s.query_heads + s.kv_heads) * s.head_dim * hidden for s in streams)
        table = self.vocab_size * hidden
        head = table // self.ranks.dividing(self.vocab_size).count
        weights = [Weights(None, table + head * (not self.tie_word_embeddings), head)]
        weights.append(Weights(self.packing, attention, attention))
        routing = None
        for mlp, layers in Counter(self.mlps).items():
            size, packing = 3 * hidden * mlp.width, self.mlp_packing(mlp)
            weights.append(Weights(packing, *(layers * size * n // count for n in (mlp.experts, mlp.active))))
            if mlp.experts > 1:
                routing = Routing(
                    layers, mlp.experts, mlp.active, mlp.experts // count, Weights(packing, size, 0)
                )
        if rope.rope_type == "yarn":
            positions = max(positions, int(rope.factor * rope.original_max_position_embeddings))
        return ModelSpec(
            vocab_size=self.vocab_size,
            max_positions=positions,
            streams=streams,
            weights=tuple(weights),
            routing=routing,
            rank_counts=rank_counts(self.divides),
        )
