"""The config.json fields that pre-norm decoders with rotary grouped-query attention have in common."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec

from arc.compat import released, released_context
from arc.models.rope import overruled_settings, read_rope
from arc.models.shapes import Shape, can_cut, mlp_shapes, one_expert, shape_notices, weights_of
from arc.models.spec import ModelSpec, Residual, Routing, Weights
from arc.types.context import BuildContext
from arc.types.errors import ArcError
from arc.types.ranks import Cut, Ranks, rank_counts
from arc.types.rope import Rope
from arc.types.stream import Stream

Size = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
LayerCount = Annotated[int, msgspec.Meta(ge=1, le=4096)]
Epsilon = Annotated[float, msgspec.Meta(ge=0, le=1)]
Config = TypeVar("Config", bound="DecoderConfig")


@contextmanager
def reading_config() -> Iterator[None]:
    """Refuses a config.json whose values raise an error while they are read."""
    try:
        yield
    except KeyError as error:
        raise ArcError(f"Arc cannot serve this config.json: {error} is missing or unknown") from None
    except (msgspec.ValidationError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ArcError(f"Arc cannot serve this config.json: {error}") from None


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
        with reading_config():
            given.setdefault("num_key_value_heads", given.get("num_attention_heads"))
            hidden, heads = given.get("hidden_size"), given.get("num_attention_heads")
            # Sizes of another type are left to `convert`, whose error names the key.
            if isinstance(hidden, int) and isinstance(heads, int) and heads:
                given.setdefault("head_dim", hidden // heads)
            # A subclass with such a field applies the factor itself.
            own = {"partial_rotary_factor": None} if "partial_rotary_factor" in cls.__struct_fields__ else {}
            rope = read_rope(given | own)
            given |= {"rope": rope, "rope_notices": overruled_settings(given | own, rope)}
            config = msgspec.convert(given | {"build_context": context}, cls)
        if config.num_attention_heads % config.num_key_value_heads:
            raise ArcError("config.json: num_attention_heads must be a multiple of num_key_value_heads")
        if given.get("is_causal") is False:
            raise ArcError("config.json: is_causal is false, and Arc serves only causal attention")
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

    def divides(self, ranks: int) -> bool:
        """Whether so many ranks can share out the heads, and each MLP's experts or else its width."""
        context = self.build_context
        sizes = [mlp.width if mlp.experts == 1 else mlp.experts for mlp in self.mlps]
        return (
            all(size % ranks == 0 for size in (self.num_attention_heads, *sizes))
            and all(max(ranks, each.kv_heads) % min(ranks, each.kv_heads) == 0 for each in self.streams)
            and (not context.dense_format or can_cut(context, self.shapes(Ranks(0, ranks))))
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

    def attention_shapes(self, layer: int, ranks: Ranks) -> list[Shape]:
        stream, hidden, name = self.stream(layer), self.hidden_size, f"model.layers.{layer}.self_attn"
        queries, keys = stream.query_heads * stream.head_dim, stream.kv_heads * stream.head_dim
        kv_cut = Cut(0, ranks.at_most(stream.kv_heads))
        kv_parts = ("k_proj", "v_proj")[: self.kv_projections(layer)]
        return [
            Shape(f"{name}.q_proj", queries, hidden, Cut(0, ranks)),
            *(Shape(f"{name}.{part}", keys, hidden, kv_cut) for part in kv_parts),
            Shape(f"{name}.o_proj", hidden, queries, Cut(1, ranks)),
        ]

    def mlp_shapes(self, layer: int, ranks: Ranks) -> list[Shape]:
        mlp = self.mlp(layer)
        name = f"model.layers.{layer}.mlp" + (".experts" if mlp.experts > 1 else "")
        return mlp_shapes(name, self.hidden_size, ranks, *mlp)

    def shapes(self, ranks: Ranks) -> list[Shape]:
        """The projections that a checkpoint may quantise, as so many ranks would share them."""
        shapes = []
        for layer in range(self.num_hidden_layers):
            shapes += self.attention_shapes(layer, ranks) + self.mlp_shapes(layer, ranks)
        if not self.tie_word_embeddings:
            cut = Cut(0, ranks.dividing(self.vocab_size))
            shapes.append(Shape("lm_head", self.vocab_size, self.hidden_size, cut, "head"))
        return shapes

    def spec(self) -> ModelSpec:
        """Describes the model. Counts leave out norms, biases and routers, under a hundredth of it."""
        hidden, count = self.hidden_size, self.ranks.count
        rope, positions = self.rope, self.max_position_embeddings
        streams = tuple(stream.share(self.ranks) for stream in self.streams)
        context, shapes = self.build_context, self.shapes(self.ranks)
        table = self.vocab_size * hidden
        tied_head = table // self.ranks.dividing(self.vocab_size).count if self.tie_word_embeddings else 0
        routing = None
        for mlp, layers in Counter(self.mlps).items():
            if mlp.experts > 1:
                one = one_expert(context, [shape for shape in shapes if shape.role == "expert"][-3:])
                routing = Routing(layers, mlp.experts, mlp.active, mlp.experts // count, one)
        dense = max((mlp.width for mlp in self.mlps if mlp.experts == 1), default=0) // count
        if rope.rope_type == "yarn":
            positions = max(positions, int(rope.factor * rope.original_max_position_embeddings))
        return ModelSpec(
            vocab_size=self.vocab_size,
            max_positions=positions,
            streams=streams,
            weights=(Weights(None, table, tied_head), *weights_of(context, shapes)),
            routing=routing,
            residual=Residual(hidden, self.num_hidden_layers, self.num_hidden_layers),
            activations=4 * hidden + 3 * max(mlp.active * mlp.width for mlp in self.mlps) // count,
            # A long step expands the quantised gate and up matrices to 16 bits; its graph has a copy too.
            working_bytes=8 * hidden * dense if context.dense_format else 0,
            rank_counts=rank_counts(self.divides),
            notices=(*self.rope_notices, *shape_notices(context, shapes)),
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
