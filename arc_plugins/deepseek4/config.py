"""V4's config.json, as DeepSeek or transformers writes it, and the streams that follow from it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from arc.models.config import Rope, Size
from arc.models.spec import ModelSpec, Routing, Weights
from arc.types.errors import ArcError
from arc.types.packing import BLOCK, EXPERTS_KEY, QuantFormat, Requantised
from arc.types.ranks import ALONE, RANKS_KEY, Ranks, rank_counts
from arc.types.stream import Ring, Stream

INDEXED_RATIO = 4  # its groups overlap, and an indexer chooses among its entries
ROLLBACK_MARGIN = 16
_LAYER_RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": 4,
    "heavily_compressed_attention": 128,
}


def xs_window(ratio: int) -> Ring:
    """The raw rows that a compressor keeps. Its `width` is 24 at ratio 4, and 144 at ratio 128."""
    return Ring(period=ratio, groups=2 if ratio == INDEXED_RATIO else 1, margin=ROLLBACK_MARGIN)


class V4Config(msgspec.Struct, frozen=True, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Size
    max_position_embeddings: Size
    rms_norm_eps: float = 1e-6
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
    hc_eps: float = 1e-6

    num_nextn_predict_layers: int = 0
    dspark_block_size: int | None = None  # its presence means that `mtp.*` is another drafter
    quantization_config: dict[str, Any] = {}
    expert_dtype: str = "fp4"  # early configs do not say
    requantised: Requantised | None = msgspec.field(default=None, name=EXPERTS_KEY)
    ranks: Ranks = msgspec.field(default=ALONE, name=RANKS_KEY)

    @classmethod
    def read(cls, raw: Mapping[str, Any]) -> "V4Config":
        given = {key: value for key, value in raw.items() if value is not None}
        try:
            config = msgspec.convert(given | _layer_kinds(given) | _rotaries(given), cls)
        except KeyError as error:
            raise ArcError(f"Arc cannot serve this config.json: {error} is missing or unknown") from None
        except (msgspec.ValidationError, TypeError, ValueError, AttributeError) as error:
            raise ArcError(f"Arc cannot serve this config.json: {error}") from None
        demands = {
            "compress_ratios and mlp_layer_types need an entry for each layer": config.num_hidden_layers
            <= min(len(config.compress_ratios), len(config.hashed)),
            "num_attention_heads must be a multiple of o_groups": config.num_attention_heads % config.o_groups
            == 0,
            "qk_rope_head_dim exceeds a head": config.qk_rope_head_dim
            <= min(config.head_dim, config.index_head_dim),
            "num_experts_per_tok exceeds n_routed_experts": config.num_experts_per_tok
            <= config.n_routed_experts,
            f"requantised experts need widths that are multiples of {BLOCK}": not config.requantised
            or config.hidden_size % BLOCK == config.moe_intermediate_size % BLOCK == 0,
            "norm_topk_prob must be true": given.get("norm_topk_prob", True),
            "biases are not supported": not (given.get("attention_bias") or given.get("mlp_bias")),
            "tied embeddings are not supported": not config.tie_word_embeddings,
            "weight_block_size must be [128, 128]": config.quantization_config.get(
                "weight_block_size", [128, 128]
            )
            == [128, 128],
        }
        if unmet := [demand for demand, met in demands.items() if not met]:
            raise ArcError(f"Arc cannot serve this config.json: {unmet[0]}")
        return config

    @property
    def ratios(self) -> tuple[int, ...]:
        """The published list goes on past the trunk, with the MTP block's."""
        return self.compress_ratios[: self.num_hidden_layers]

    @property
    def packing(self) -> QuantFormat | None:
        """Of the projections that a quantised checkpoint holds in FP8. Odd widths expand instead."""
        return "fp8" if self.quantization_config and self._in_blocks(1) else None

    @property
    def expert_packing(self) -> QuantFormat | None:
        if self.requantised:
            return self.requantised.packing
        return "mxfp4" if self.packing and self.expert_dtype == "fp4" else self.packing

    def divides(self, ranks: int) -> bool:
        sizes = (self.o_groups, self.n_routed_experts, self.moe_intermediate_size)
        return all(size % ranks == 0 for size in sizes) and (
            not self.quantization_config or self._in_blocks(ranks)
        )

    def streams(self, ratio: int) -> list[Stream]:
        """A layer's window; then its compressor's raw rows and entries; then the same of its indexer."""
        latent = Stream(row="latent", head_dim=self.head_dim, rotary_dim=self.qk_rope_head_dim)
        streams = [msgspec.structs.replace(latent, window=self.sliding_window)]
        if ratio:
            streams += [self._raw(ratio, self.head_dim), msgspec.structs.replace(latent, stride=ratio)]
        if ratio == INDEXED_RATIO:
            keys = Stream(row="plain", head_dim=self.index_head_dim, stride=ratio)
            streams += [self._raw(ratio, self.index_head_dim), keys]
        return streams

    def spec(self) -> ModelSpec:
        """Parameter counts leave out norms, biases and routing tables, which are under a thousandth."""
        table, notices = self.vocab_size * self.hidden_size, []
        head = table // self.ranks.dividing(self.vocab_size).count
        if self.quantization_config and not self.packing:
            notices.append(
                f"quantised weights are expanded to --dtype: their widths are not multiples of {BLOCK}"
            )
        if self.dspark_block_size is not None:
            notices.append("mtp.* is skipped: in this checkpoint it is the DSpark drafter, not an MTP block")
        experts, projections = self.n_routed_experts, 2 * self.hidden_size**2
        mtp = ModelSpec(
            vocab_size=self.vocab_size,
            max_positions=self.max_position_embeddings,
            streams=tuple(msgspec.structs.replace(stream, drafter=True) for stream in self.streams(0)),
            # The head is the trunk's: read, but not held again.
            weights=(
                Weights(None, 0, head),
                Weights(self.packing, projections, projections),
                *self._weights(0),
            ),
        )
        return ModelSpec(
            vocab_size=self.vocab_size,
            max_positions=self.max_position_embeddings,
            streams=tuple(stream for ratio in self.ratios for stream in self.streams(ratio)),
            weights=(Weights(None, table + head, head), *(w for r in self.ratios for w in self._weights(r))),
            routing=Routing(
                len(self.ratios), experts, self.num_experts_per_tok, self.ranks.share(experts), self._expert()
            ),
            rank_counts=rank_counts(self.divides),
            mtp=mtp if self.num_nextn_predict_layers and self.dspark_block_size is None else None,
            default_cache_type=("auto", "its rows are compressed already"),
            notices=tuple(notices),
        )

    def _in_blocks(self, ranks: int) -> bool:
        """Whether every side of the FP8 projections is whole blocks, on each of so many ranks."""
        sides = [self.hidden_size, self.head_dim, self.q_lora_rank, self.o_lora_rank]
        sides += [self.index_n_heads * self.index_head_dim, self.moe_intermediate_size // ranks]
        return all(side % BLOCK == 0 for side in sides)

    def _raw(self, ratio: int, dim: int) -> Stream:
        """A value and a score for each group that pools the token. A prefix hit needs them only where it
        needs the attention window, so their tails share its short-lived pages."""
        ring = xs_window(ratio)
        return Stream(row="plain", head_dim=2 * ring.groups * dim, ring=ring, window=self.sliding_window)

    def _expert(self) -> Weights:
        return Weights(self.expert_packing, 3 * self.hidden_size * self.moe_intermediate_size, 0)

    def _weights(self, ratio: int) -> list[Weights]:
        """Of one layer."""
        hidden, indexed, expert = self.hidden_size, ratio == INDEXED_RATIO, self._expert().held
        outputs = sum(stream.head_dim for stream in self.streams(ratio) if stream.ring)
        outputs += (
            2 * (2 + self.hc_mult) * self.hc_mult**2 + self.n_routed_experts + self.index_n_heads * indexed
        )
        whole = hidden * (self.q_lora_rank + self.head_dim)
        whole += self.index_n_heads * self.index_head_dim * self.q_lora_rank * indexed
        split = self.num_attention_heads * self.head_dim * (self.q_lora_rank + self.o_lora_rank)
        split += self.o_groups * self.o_lora_rank * hidden + expert
        projections = whole + self.ranks.share(split)
        routed = (
            self.ranks.share(expert * count) for count in (self.n_routed_experts, self.num_experts_per_tok)
        )
        return [
            Weights(None, hidden * outputs, hidden * outputs),
            Weights(self.packing, projections, projections),
            Weights(self.expert_packing, *routed),
        ]


def _layer_kinds(given: dict[str, Any]) -> dict[str, Any]:
    kinds: dict[str, Any] = {}
    if "layer_types" in given and "compress_ratios" not in given:
        rates = _LAYER_RATIOS | given.get("compress_rates", {})
        if any(rates[kind] != ratio for kind, ratio in _LAYER_RATIOS.items()):
            raise ValueError("compress_rates must be 4 and 128")
        # Only transformers writes this form, and it drops the MTP block while keeping its count.
        kinds = {
            "compress_ratios": [rates[kind] for kind in given["layer_types"]],
            "num_nextn_predict_layers": 0,
        }
    if "mlp_layer_types" in given:
        return kinds | {
            "hashed": [{"hash_moe": True, "moe": False}[kind] for kind in given["mlp_layer_types"]]
        }
    return kinds | {
        "hashed": [layer < given["num_hash_layers"] for layer in range(given["num_hidden_layers"])]
    }


def _rotaries(given: dict[str, Any]) -> dict[str, Any]:
    scaling = given.get("rope_scaling") or given.get("rope_parameters") or {}
    if "main" in scaling:
        plain, compressed = scaling["main"], scaling["compress"]
    else:
        # V4's YaRN does not scale magnitudes.
        plain = {"rope_theta": given["rope_theta"]}
        compressed = {"rope_type": scaling.get("type", "default"), "attention_factor": 1, **scaling}
        compressed["rope_theta"] = given["compress_rope_theta"]
    whole = {"partial_rotary_factor": 1}  # of the `qk_rope_head_dim` channels that turn
    return {"plain_rotary": plain | whole, "compressed_rotary": compressed | whole}
