"""V4's config.json, as DeepSeek or transformers writes it, and the streams that follow from it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec

from arc.plugins import (
    BLOCK,
    TILE_BYTES,
    BuildContext,
    Epsilon,
    LayerCount,
    ModelSpec,
    Ranks,
    Ring,
    Rope,
    Routing,
    Size,
    Stream,
    Weights,
    rank_counts,
    read_rope,
    reading_config,
)
from arc_plugins.deepseek4.pin import XS_PIN_WINDOW

INDEXED_RATIO = 4  # its blocks overlap, and an indexer chooses among its entries
ROLLBACK_MARGIN = 16
_LAYER_RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": 4,
    "heavily_compressed_attention": 128,
}


def xs_window(ratio: int, pinned: bool = True) -> Ring:
    """The ring of a compressor's raw inputs. Its `width` is 24 at ratio 4, and 144 at ratio 128."""
    return Ring(
        period=ratio, groups=2 if ratio == INDEXED_RATIO else 1, margin=ROLLBACK_MARGIN, pinned=pinned
    )


class V4Config(msgspec.Struct, frozen=True, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: LayerCount
    max_position_embeddings: Size
    rms_norm_eps: Epsilon = 1e-6
    tie_word_embeddings: bool = False

    num_attention_heads: Size
    num_key_value_heads: Literal[1] = 1
    head_dim: Annotated[int, msgspec.Meta(ge=2, multiple_of=2)]
    qk_rope_head_dim: Annotated[int, msgspec.Meta(ge=2, multiple_of=2)]
    q_lora_rank: Size
    o_groups: Size
    o_lora_rank: Size
    sliding_window: Size
    compress_ratios: tuple[Literal[0, 4, 128], ...]
    index_n_heads: Size
    index_head_dim: Size
    index_topk: Size
    plain_rotary: Rope  # of layers with no compressor
    compressed_rotary: Rope

    n_routed_experts: Size
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    hashed: tuple[bool, ...]  # for each layer, whether the token's id chooses its experts
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    hidden_act: Literal["silu"] = "silu"
    routed_scaling_factor: float = 1.5
    swiglu_limit: float = 10.0

    hc_mult: Literal[2, 4, 8] = 4
    hc_sinkhorn_iters: Size = 20
    hc_eps: Epsilon = 1e-6

    num_nextn_predict_layers: int = 0
    dspark_block_size: int | None = None  # its presence means that `mtp.*` is another drafter
    quantization_config: dict[str, Any] = {}
    expert_dtype: str = "fp4"  # early configs do not say
    context: BuildContext = BuildContext()

    @classmethod
    def read(cls, raw: Mapping[str, Any], context: BuildContext) -> "V4Config":
        """Reads a config.json, or refuses it with the reason."""
        given = {key: value for key, value in raw.items() if value is not None}
        with reading_config():
            # transformers moves it there.
            if dtype := given.get("quantization_config", {}).get("expert_dtype"):
                given["expert_dtype"] = dtype
            config = msgspec.convert(
                given | _layer_kinds(given) | _rotaries(given) | {"context": context}, cls
            )
            if obstacle := next(config._obstacles(given), None):
                raise ValueError(obstacle)
        # Weights whose sides are not whole blocks are dequantised while loading.
        dense = context.dense_format if config._in_blocks(1) else None
        experts = "mxfp4" if dense == "fp8" and config.expert_dtype == "fp4" else dense
        rules = context.rules if dense else ()
        context = replace(context, dense_format=dense, stored_expert_format=experts, rules=rules)
        return msgspec.structs.replace(config, context=context)

    def _obstacles(self, given: Mapping[str, Any]) -> Iterator[str]:
        if self.num_hidden_layers > min(len(self.compress_ratios), len(self.hashed)):
            yield "compress_ratios and mlp_layer_types need an entry for each layer"
        if self.num_attention_heads % self.o_groups:
            yield "num_attention_heads must be a multiple of o_groups"
        if self.qk_rope_head_dim > min(self.head_dim, self.index_head_dim):
            yield "qk_rope_head_dim exceeds a head"
        if self.num_experts_per_tok > self.n_routed_experts:
            yield "num_experts_per_tok exceeds n_routed_experts"
        if self.context.requantised and (self.hidden_size % BLOCK or self.moe_intermediate_size % BLOCK):
            yield f"requantised experts need widths that are multiples of {BLOCK}"
        if not given.get("norm_topk_prob", True):
            yield "norm_topk_prob must be true"
        if given.get("attention_bias") or given.get("mlp_bias"):
            yield "biases are not supported"
        if self.tie_word_embeddings:
            yield "tied embeddings are not supported"
        if self.quantization_config.get("weight_block_size", [128, 128]) != [128, 128]:
            yield "weight_block_size must be [128, 128]"
        for key, supported in (("fmt", "e4m3"), ("activation_scheme", "dynamic")):
            if (value := self.quantization_config.get(key, supported)) != supported:
                yield f"quantization_config has {key} = {value}; supported: {supported}"
        if self.quantization_config and self.expert_dtype not in ("fp4", "fp8"):
            yield f"expert_dtype is {self.expert_dtype}; supported: fp4, fp8"

    @property
    def ratios(self) -> tuple[int, ...]:
        """Each layer's compression ratio. The published list goes on with the MTP block's."""
        return self.compress_ratios[: self.num_hidden_layers]

    @property
    def ranks(self) -> Ranks:
        return self.context.ranks

    def divides(self, ranks: int) -> bool:
        sizes = (self.o_groups, self.n_routed_experts, self.moe_intermediate_size)
        return all(size % ranks == 0 for size in sizes) and (
            not self.quantization_config or self._in_blocks(ranks)
        )

    def streams(self, ratio: int) -> list[Stream]:
        """A layer's streams: its window, its compressor's raw inputs and entries, and its indexer's."""
        latent = Stream(row="latent", head_dim=self.head_dim, rotary_dim=self.qk_rope_head_dim)
        streams = [msgspec.structs.replace(latent, window=self.sliding_window)]
        if ratio:
            streams += [self._raw(ratio, self.head_dim), msgspec.structs.replace(latent, stride=ratio)]
        if ratio == INDEXED_RATIO:
            keys = Stream(row="plain", head_dim=self.index_head_dim, stride=ratio)
            streams += [self._raw(ratio, self.index_head_dim), keys]
        return streams

    def spec(self) -> ModelSpec:
        """Describes the model. Counts leave out norms, biases and routing tables, under a thousandth."""
        table, notices = self.vocab_size * self.hidden_size, []
        head = table // self.ranks.dividing(self.vocab_size).count
        if self.quantization_config and not self.context.dense_format:
            notices.append(
                f"quantised weights are expanded to --dtype: their widths are not multiples of {BLOCK}"
            )
        if self.dspark_block_size is not None:
            notices.append("mtp.* is skipped: in this checkpoint it is the DSpark drafter, not an MTP block")
        experts, projections = self.n_routed_experts, 2 * self.hidden_size**2
        residual, heads = self.hc_mult * self.hidden_size, self.num_attention_heads * self.head_dim
        activations = 3 * residual + 2 * self.ranks.share(heads)
        mtp = ModelSpec(
            vocab_size=self.vocab_size,
            max_positions=self.max_position_embeddings,
            streams=tuple(msgspec.structs.replace(stream, drafter=True) for stream in self.streams(0)),
            # The head is the trunk's: read, but not held again.
            weights=(
                Weights(None, 0, head),
                Weights(self.context.dense_format, projections, projections),
                *self._weights(0, "mtp"),
            ),
            activations=activations + 3 * residual,  # the trunk's states, their projection, and its input
        )
        return ModelSpec(
            vocab_size=self.vocab_size,
            max_positions=self.max_position_embeddings,
            streams=tuple(stream for ratio in self.ratios for stream in self.streams(ratio)),
            weights=(Weights(None, table + head, head), *(w for r in self.ratios for w in self._weights(r))),
            routing=Routing(
                len(self.ratios), experts, self.num_experts_per_tok, self.ranks.share(experts), self._expert()
            ),
            activations=activations,
            working_bytes=TILE_BYTES if INDEXED_RATIO in self.ratios else 0,  # the indexer's scores
            rank_counts=rank_counts(self.divides),
            mtp=mtp if self.num_nextn_predict_layers and self.dspark_block_size is None else None,
            default_cache_type=("auto", "its rows are compressed already"),
            unused_flags=() if any(self.ratios) else (XS_PIN_WINDOW.name,),
            notices=tuple(notices),
        )

    def _in_blocks(self, ranks: int) -> bool:
        """Whether every side of the FP8 projections is whole blocks, on each of so many ranks."""
        sides = [self.hidden_size, self.head_dim, self.q_lora_rank, self.o_lora_rank]
        sides += [self.index_n_heads * self.index_head_dim, self.moe_intermediate_size // ranks]
        return all(side % BLOCK == 0 for side in sides)

    def _raw(self, ratio: int, dim: int) -> Stream:
        """A compressor's raw inputs: a value and a score for each block that pools the token.

        A prefix hit needs them only where it needs the attention window, so they share its short-lived pages.
        """
        ring = xs_window(ratio, self.context.flag(XS_PIN_WINDOW))
        return Stream(row="plain", head_dim=2 * ring.groups * dim, ring=ring, window=self.sliding_window)

    def _expert(self, blocks: str = "layers") -> Weights:
        """One routed expert, of the trunk's "layers" or of the "mtp" block."""
        packing = self.context.format_of(f"{blocks}.0.ffn.experts.0.w1", "expert")
        return Weights(packing, 3 * self.hidden_size * self.moe_intermediate_size, 0)

    def _weights(self, ratio: int, blocks: str = "layers") -> list[Weights]:
        """The parameters of one layer."""
        hidden, expert = self.hidden_size, self._expert().held
        outputs = sum(stream.head_dim for stream in self.streams(ratio) if stream.ring)
        outputs += 2 * (2 + self.hc_mult) * self.hc_mult**2 + self.n_routed_experts
        whole = hidden * (self.q_lora_rank + self.head_dim)
        if ratio == INDEXED_RATIO:
            outputs += self.index_n_heads
            whole += self.index_n_heads * self.index_head_dim * self.q_lora_rank
        split = self.num_attention_heads * self.head_dim * (self.q_lora_rank + self.o_lora_rank)
        split += self.o_groups * self.o_lora_rank * hidden + expert
        projections = whole + self.ranks.share(split)
        routed = (
            self.ranks.share(expert * count) for count in (self.n_routed_experts, self.num_experts_per_tok)
        )
        return [
            Weights(None, hidden * outputs, hidden * outputs),
            Weights(self.context.dense_format, projections, projections),
            Weights(self._expert(blocks).packing, *routed),
        ]


def _layer_kinds(given: dict[str, Any]) -> dict[str, Any]:
    kinds: dict[str, Any] = {}
    layers, rates = msgspec.convert(given["num_hidden_layers"], LayerCount), given.get("compress_rates", {})
    older_rates = (given.get("compress_rate_csa", 4), given.get("compress_rate_hca", 128))
    if older_rates != (4, 128) or any(
        rates.get(kind, ratio) != ratio for kind, ratio in _LAYER_RATIOS.items()
    ):
        raise ValueError("compress_rates must be 4 and 128")
    if "layer_types" in given:
        ratios = [_LAYER_RATIOS[kind] for kind in given["layer_types"]]
        if "compress_ratios" not in given:
            # Only transformers writes this form, and it drops the MTP block while keeping its count.
            kinds = {"compress_ratios": ratios, "num_nextn_predict_layers": 0}
        elif list(given["compress_ratios"][:layers]) != ratios[:layers]:
            raise ValueError("layer_types and compress_ratios disagree")
    if "mlp_layer_types" in given:
        return kinds | {
            "hashed": [{"hash_moe": True, "moe": False}[kind] for kind in given["mlp_layer_types"]]
        }
    return kinds | {"hashed": [layer < given["num_hash_layers"] for layer in range(layers)]}


def _rotaries(given: dict[str, Any]) -> dict[str, Any]:
    """Each kind of layer's rotary embedding. DeepSeek writes one flat entry, transformers one for each."""
    entries = [given.get(key) or {} for key in ("rope_scaling", "rope_parameters")]
    nested: Any = next((entry for entry in entries if "main" in entry), {"main": {}, "compress": {}})
    # A flat entry is the compressed layers', but for its theta. V4's YaRN does not scale magnitudes.
    flat = next(({"attention_factor": 1} | entry for entry in entries if entry and "main" not in entry), {})

    shares = (each.get("partial_rotary_factor") for each in (given, flat, nested["main"], nested["compress"]))
    widths = {int(given["head_dim"] * msgspec.convert(share, float)) for share in shares if share is not None}
    if "qk_rope_head_dim" in given or not widths:
        widths.add(given["qk_rope_head_dim"])
    if len(widths) > 1:
        raise ValueError("partial_rotary_factor and qk_rope_head_dim disagree")

    def rope(theta_key: str, parameters: dict[str, Any], scaling: dict[str, Any]) -> Rope:
        whole = {"partial_rotary_factor": None}  # of the `qk_rope_head_dim` channels, all turn
        return read_rope(
            {
                "max_position_embeddings": given["max_position_embeddings"],
                "rope_parameters": parameters
                | whole
                | {"rope_theta": parameters.get("rope_theta") or given[theta_key]},
                "rope_scaling": scaling | whole | {"rope_theta": None},
            }
        )

    return {
        "qk_rope_head_dim": widths.pop(),
        "plain_rotary": rope("rope_theta", nested["main"], {}),
        "compressed_rotary": rope("compress_rope_theta", nested["compress"], flat),
    }
