from collections.abc import Mapping
from typing import Any

from arc.plugins import ArcError, BuildContext, Mlp, Size, SlidingConfig


class Qwen3MoeConfig(SlidingConfig, frozen=True, kw_only=True):
    num_experts: Size
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not self.num_experts_per_tok <= self.num_experts > 1:
            raise ValueError("num_experts must be at least 2, and at least num_experts_per_tok")

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def mlp(self, layer: int) -> Mlp:
        if layer in self.mlp_only_layers or (layer + 1) % self.decoder_sparse_step:
            return Mlp(self.intermediate_size)
        return Mlp(self.moe_intermediate_size, self.num_experts, self.num_experts_per_tok)


def read_config(raw: Mapping[str, Any], context: BuildContext) -> SlidingConfig:
    given = {"sliding_window": 4096, **raw}  # absent is not the same as null
    if raw.get("model_type") != "qwen3_moe":
        return SlidingConfig.read(given, context)
    # transformers 5 has another name for the number of experts.
    experts, other = raw.get("num_experts"), raw.get("num_local_experts")
    if experts and other and experts != other:
        raise ArcError(f"config.json: num_experts is {experts}, but num_local_experts is {other}")
    return Qwen3MoeConfig.read(given | {"num_experts": experts or other}, context)
