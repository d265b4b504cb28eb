"""The config.json of a block drafter: DFlash, DFlash 2 or DSpark."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, structs

from arc.models.config import Count, DecoderConfig, Size
from arc.models.spec import ModelSpec, Weights
from arc.types.context import BuildContext
from arc.types.errors import ArcError
from arc.types.stream import Stream

Factor = Annotated[float, Meta(gt=0, le=1e9)]


class BlockConfig(DecoderConfig, frozen=True, kw_only=True):
    """DFlash's config: a few Qwen3 layers, and the target's layers whose outputs are their context."""

    model_type: Literal["qwen3", "llama"] = "qwen3"  # either way, the layers are Qwen3's
    block_size: Size = 16
    mask_token_id: Count
    target_layer_ids: Annotated[tuple[Count, ...], Meta(min_length=1)]
    num_target_layers: Size | None = None
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = ()
    sliding_window: Size | None = None
    causal: bool | None = None  # `is_causal`, which the base class would refuse
    sample_from_anchor: bool = False  # the anchor's row gives the first draft, and not the first mask's
    input_embedding_scale: Factor = 1.0
    output_multiplier: Factor = 1.0
    final_logit_softcapping: Annotated[float, Meta(ge=0, le=1e9)] = 0.0
    tie_word_embeddings: bool = True  # it uses the target's embeddings and head

    def __post_init__(self) -> None:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have one entry per layer")
        if "sliding_attention" in self.layer_types and (self.sliding_window or 0) < self.block_size:
            raise ValueError("sliding layers need a sliding_window of at least block_size")
        if self.mask_token_id >= self.vocab_size:
            raise ValueError("mask_token_id is beyond the vocabulary")
        if self.max_depth < 1:
            raise ValueError("block_size leaves no room for a draft")

    @property
    def max_depth(self) -> int:
        return self.block_size - self.unused_rows

    @property
    def unused_rows(self) -> int:
        """The leading rows of a block that give no draft."""
        return 0 if self.sample_from_anchor else 1

    def window(self, layer: int) -> int | None:
        slides = self.layer_types and self.layer_types[layer] == "sliding_attention"
        return self.sliding_window if slides else None

    def stream(self, layer: int) -> Stream:
        causal = self.window(layer) is not None if self.causal is None else self.causal
        return structs.replace(super().stream(layer), causal=causal)

    def extra_parameters(self) -> int:
        """The count of a variant's parameters beyond DFlash's."""
        return 0

    def spec(self) -> ModelSpec:
        hidden = self.hidden_size
        held = sum(shape.rows * shape.inputs for shape in self.shapes(self.ranks))
        held += len(self.target_layer_ids) * hidden * hidden + self.extra_parameters()
        held += 0 if self.tie_word_embeddings else self.vocab_size * hidden
        return structs.replace(super().spec(), weights=(Weights(None, held, held),))


class DFlash2Config(BlockConfig, frozen=True, kw_only=True):
    conv_kernel_size: Size
    conv_group_size: Size
    selector_rank: Size
    selector_top_k: Size

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden_size % self.conv_group_size:
            raise ValueError("conv_group_size must divide hidden_size")
        if self.selector_top_k > self.vocab_size:
            raise ValueError("selector_top_k is beyond the vocabulary")

    @property
    def corrections(self) -> int:
        """The outputs of a convolution's projection: one for each side, tap and group of channels."""
        return 2 * self.conv_kernel_size * self.hidden_size // self.conv_group_size

    def extra_parameters(self) -> int:
        convolutions = 2 * self.num_hidden_layers * self.corrections * self.hidden_size
        return convolutions + self.selector_rank * (self.hidden_size + 2 * self.vocab_size)


class DSparkConfig(BlockConfig, frozen=True, kw_only=True):
    sample_from_anchor: bool = True
    markov_rank: Size
    markov_head_type: Literal["vanilla"] = "vanilla"
    enable_confidence_head: bool = True
    confidence_head_with_markov: bool = True

    def extra_parameters(self) -> int:
        return 2 * self.markov_rank * self.vocab_size


# Their `model_type` is that of a plain decoder, so only this tells them apart.
ARCHITECTURES: dict[str, type[BlockConfig]] = {
    "DFlashDraftModel": BlockConfig,
    "DFlash2DraftModel": DFlash2Config,
    "Qwen3DSparkModel": DSparkConfig,
    "DSparkDraftModel": DSparkConfig,
}


def read_block_config(raw: Mapping[str, Any]) -> BlockConfig | None:
    """Reads a block drafter's config, or refuses it. None if it is no block drafter's."""
    listed = raw.get("architectures")
    architecture = str(listed[0]) if isinstance(listed, list) and listed else ""
    if architecture not in ARCHITECTURES:
        if "dflash" in architecture.lower() or "dspark" in architecture.lower():
            raise ArcError(f"it is a {architecture}; supported: {', '.join(ARCHITECTURES)}")
        return None
    if "transformer_layer_config" in raw:
        raise ArcError("it is in the speculators format, which Arc does not read")
    if raw.get("quantization_config"):
        raise ArcError("it is quantised, and a block drafter's weights must be plain floats")
    if not isinstance(own := raw.get("dflash_config") or {}, dict):
        raise ArcError("its dflash_config is not an object")
    settings = {**raw, **own}
    settings["causal"] = settings.pop("is_causal", None)
    # Only until the weights are there, which show whether it has embeddings and a head of its own.
    settings["tie_word_embeddings"] = architecture != "Qwen3DSparkModel"
    return ARCHITECTURES[architecture].read(settings, BuildContext())
