"""V4's config.json, as DeepSeek or transformers writes it, and the streams that follow from it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from arc.types.decoder import Rope, Size
from arc.types.errors import ArcError
from arc.types.model import ModelSpec
from arc.types.stream import Ring, Stream

INDEXED_RATIO = 4  # its groups overlap, and an indexer chooses among its entries
ROLLBACK_MARGIN = 16
DEFAULT_SEQ_LEN = 16384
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

    hc_mult: Size = 4
    hc_sinkhorn_iters: Size = 20
    hc_eps: float = 1e-6

    num_nextn_predict_layers: int = 0
    dspark_block_size: int | None = None  # its presence means that `mtp.*` is another drafter
    quantization_config: dict[str, Any] = {}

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
        if self.quantization_config:
            notices.append(
                "FP8 and MXFP4 weights are expanded to --dtype as they load, and take that much memory"
            )
        if self.dspark_block_size is not None:
            notices.append("mtp.* is skipped: in this checkpoint it is the DSpark drafter, not an MTP block")
        limit = (DEFAULT_SEQ_LEN, "each decode step of this model costs as if its sequences were this long")
        return ModelSpec(
            vocab_size=self.vocab_size,
            max_positions=self.max_position_embeddings,
            streams=tuple(stream for ratio in self.ratios for stream in self.streams(ratio)),
            parameters=2 * table + sum(self._parameters(r, self.n_routed_experts) for r in self.ratios),
            parameters_per_step=table
            + sum(self._parameters(r, self.num_experts_per_tok) for r in self.ratios),
            mtp=self._mtp_spec()
            if self.num_nextn_predict_layers and self.dspark_block_size is None
            else None,
            default_cache_type=("auto", "its rows are compressed already"),
            default_seq_len=limit if self.max_position_embeddings > DEFAULT_SEQ_LEN else None,
            notices=tuple(notices),
        )

    def _mtp_spec(self) -> ModelSpec:
        projections = 2 * self.hidden_size**2
        head = self.vocab_size * self.hidden_size  # the trunk's: read, but not held again
        return ModelSpec(
            vocab_size=self.vocab_size,
            max_positions=self.max_position_embeddings,
            streams=tuple(msgspec.structs.replace(stream, drafter=True) for stream in self.streams(0)),
            parameters=projections + self._parameters(0, self.n_routed_experts),
            parameters_per_step=projections + head + self._parameters(0, self.num_experts_per_tok),
        )

    def _raw(self, ratio: int, dim: int) -> Stream:
        """A value and a score for each group that pools the token. A prefix hit needs them only where it
        needs the attention window, so their tails share its short-lived pages."""
        ring = xs_window(ratio)
        return Stream(row="plain", head_dim=2 * ring.groups * dim, ring=ring, window=self.sliding_window)

    def _parameters(self, ratio: int, experts: int) -> int:
        """Of one layer."""
        hidden, queries = self.hidden_size, self.num_attention_heads * self.head_dim
        outputs = self.q_lora_rank + self.head_dim + self.o_groups * self.o_lora_rank
        outputs += sum(stream.head_dim for stream in self.streams(ratio) if stream.ring)
        outputs += 2 * (2 + self.hc_mult) * self.hc_mult**2
        outputs += self.n_routed_experts + 3 * (experts + 1) * self.moe_intermediate_size
        indexer = self.index_n_heads * (self.index_head_dim * self.q_lora_rank + hidden)
        return (
            hidden * outputs
            + queries * (self.q_lora_rank + self.o_lora_rank)
            + indexer * (ratio == INDEXED_RATIO)
        )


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
