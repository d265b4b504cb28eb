"""The config.json fields that pre-norm decoders with rotary grouped-query attention have in common."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec

from arc.compat import released, released_context
from arc.models.rope import overruled_settings, read_rope
from arc.models.spec import ModelSpec, Routing, Weights
from arc.quant import METHODS
from arc.types.context import BuildContext
from arc.types.errors import ArcError
from arc.types.layouts import BLOCK
from arc.types.ranks import Ranks, rank_counts
from arc.types.rope import Rope
from arc.types.stream import Stream

Size = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
LayerCount = Annotated[int, msgspec.Meta(ge=1, le=4096)]
Epsilon = Annotated[float, msgspec.Meta(ge=0, le=1)]
Config = TypeVar("Config", bound="DecoderConfig")


class Mlp(NamedTuple):
    width: int
    experts: int = 1
    active: int = 1  # experts per token


class Rotary(NamedTuple):
    """A layer's rotary embedding, as the arguments of `rotary_cos_sin`."""

    rope: Rope
    dim: int
    share: float = 1.0  # of the pairs of channels, those that turn


@released
class DecoderConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The config of such a decoder. A family subclasses this with its own fields and defaults."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: LayerCount
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Annotated[int, msgspec.Meta(ge=2, le=256, multiple_of=2)]
    max_position_embeddings: Size
    rope: Rope
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: Epsilon = 1e-6
    attention_bias: bool = False
    tie_word_embeddings: bool = False
    rope_notices: tuple[str, ...] = ()
    build_context: BuildContext = BuildContext()

    @classmethod
    def read(cls: type[Config], raw: Mapping[str, Any], context: BuildContext | None = None) -> Config:
        """Reads a config.json, or refuses it with the reason."""
        given = {key: value for key, value in raw.items() if value is not None}
        context = context or released_context(raw)
        try:
            given.setdefault("num_key_value_heads", given.get("num_attention_heads"))
            if "head_dim" not in given and given.get("num_attention_heads"):
                given["head_dim"] = given.get("hidden_size", 0) // given["num_attention_heads"]
            # A subclass with such a field applies the factor itself.
            own = {"partial_rotary_factor": None} if "partial_rotary_factor" in cls.__struct_fields__ else {}
            rope = read_rope(given | own)
            given |= {"rope": rope, "rope_notices": overruled_settings(given | own, rope)}
            METHODS[context.dense_format].check(given.get("quantization_config") or {})
            config = msgspec.convert(given | {"build_context": context}, cls)
        except (msgspec.ValidationError, TypeError, ValueError, ArithmeticError) as error:
            raise ArcError(f"Arc cannot serve this config.json: {error}") from None
        if config.num_attention_heads % config.num_key_value_heads:
            raise ArcError("config.json: num_attention_heads must be a multiple of num_key_value_heads")
        if given.get("is_causal") is False:
            raise ArcError("config.json: is_causal is false, and Arc serves only causal attention")
        for name, width in config._quantised_widths(1):
            if width % BLOCK:
                raise ArcError(f"{name} weights need widths that are multiples of {BLOCK}, not {width}")
        return config

    @property
    def ranks(self) -> Ranks:
        return self.build_context.ranks

    @property
    def streams(self) -> list[Stream]:
        return [self.stream(layer) for layer in range(self.num_hidden_layers)]

    @property
    def mlps(self) -> list[Mlp]:
        return [self.mlp(layer) for layer in range(self.num_hidden_layers)]

    def mlp_format(self, mlp: Mlp) -> str | None:
        return self.build_context.expert_format if mlp.experts > 1 else self.build_context.dense_format

    def _quantised_widths(self, ranks: int) -> list[tuple[str, int]]:
        """Every side of the quantised projections that one of so many ranks holds, with its format."""
        attention = [self.hidden_size]
        for stream in dict.fromkeys(self.streams):
            heads = (stream.query_heads // ranks, max(1, stream.kv_heads // ranks))
            attention += [count * stream.head_dim for count in heads]
        sides = [(self.build_context.dense_format, width) for width in attention]
        for mlp in set(self.mlps):
            share = mlp.width // ranks if mlp.experts == 1 else mlp.width
            sides += [(self.mlp_format(mlp), width) for width in (self.hidden_size, share)]
        return [(name, width) for name, width in sides if name and METHODS[name].side_multiple == BLOCK]

    def divides(self, ranks: int) -> bool:
        """Whether so many ranks can share out the heads, and each MLP's experts or else its width."""
        sizes = [mlp.width if mlp.experts == 1 else mlp.experts for mlp in self.mlps]
        return (
            all(size % ranks == 0 for size in (self.num_attention_heads, *sizes))
            and all(max(ranks, each.kv_heads) % min(ranks, each.kv_heads) == 0 for each in self.streams)
            and all(width % BLOCK == 0 for _, width in self._quantised_widths(ranks))
        )

    def mlp(self, layer: int) -> Mlp:
        return Mlp(self.intermediate_size)

    def window(self, layer: int) -> int | None:
        return None

    def layer_rotary(self, layer: int) -> Rotary:
        return Rotary(self.rope, self.head_dim)

    def stream(self, layer: int) -> Stream:
        return Stream(
            query_heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            window=self.window(layer),
        )

    def kv_projections(self, layer: int) -> int:
        """How many of the projections to keys and to values this layer has."""
        return 2

    def spec(self) -> ModelSpec:
        """Describes the model. Counts leave out norms, biases and routers, under a hundredth of it."""
        hidden, count = self.hidden_size, self.ranks.count
        rope, positions = self.rope, self.max_position_embeddings
        streams = tuple(stream.share(self.ranks) for stream in self.streams)
        attention = hidden * sum(
            (2 * stream.query_heads + self.kv_projections(layer) * stream.kv_heads) * stream.head_dim
            for layer, stream in enumerate(streams)
        )
        table = self.vocab_size * hidden
        head = table // self.ranks.dividing(self.vocab_size).count
        weights = [
            Weights(None, table if self.tie_word_embeddings else table + head, head),
            Weights(self.build_context.dense_format, attention, attention),
        ]
        routing = None
        for mlp, layers in Counter(self.mlps).items():
            one = Weights(self.mlp_format(mlp), 3 * hidden * mlp.width, 0)
            held, read = (layers * one.held * experts // count for experts in (mlp.experts, mlp.active))
            weights.append(Weights(one.packing, held, read))
            if mlp.experts > 1:
                routing = Routing(layers, mlp.experts, mlp.active, mlp.experts // count, one)
        dense = max((mlp.width for mlp in self.mlps if mlp.experts == 1), default=0) // count
        if rope.rope_type == "yarn":
            positions = max(positions, int(rope.factor * rope.original_max_position_embeddings))
        return ModelSpec(
            vocab_size=self.vocab_size,
            max_positions=positions,
            streams=streams,
            weights=tuple(weights),
            routing=routing,
            activations=4 * hidden + 3 * max(mlp.active * mlp.width for mlp in self.mlps) // count,
            # A long step expands the quantised gate and up matrices to 16 bits; its graph has a copy too.
            working_bytes=8 * hidden * dense if self.build_context.dense_format else 0,
            rank_counts=rank_counts(self.divides),
            notices=self.rope_notices,
        )


class SlidingConfig(DecoderConfig, frozen=True, kw_only=True):
    """The config of a decoder in which some layers may attend only to a window."""

    use_sliding_window: bool = False
    sliding_window: Size | None = None
    max_window_layers: int = 28  # the layers from this one on slide, unless `layer_types` says otherwise
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = ()

    def __post_init__(self) -> None:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have one entry per layer")

    def window(self, layer: int) -> int | None:
        if self.layer_types:
            slides = self.layer_types[layer] == "sliding_attention"
        else:
            slides = layer >= self.max_window_layers
        return self.sliding_window if self.use_sliding_window and slides else None
