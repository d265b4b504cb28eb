from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from arc.plugins import BuildContext, DecoderConfig, Mlp, Size

Multiplier = Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]


class GraniteConfig(DecoderConfig, frozen=True, kw_only=True):
    embedding_multiplier: Multiplier = 1.0
    attention_multiplier: Multiplier = 1.0  # of the scores, in place of 1 / sqrt(head size)
    residual_multiplier: Multiplier = 1.0  # of each sublayer's output
    logits_scaling: Multiplier = 1.0  # a divisor
    mlp_bias: bool = False


class GraniteMoeConfig(GraniteConfig, frozen=True, kw_only=True):
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def __post_init__(self) -> None:
        if not self.num_experts_per_tok <= self.num_local_experts > 1:
            raise ValueError("num_local_experts must be at least 2, and at least num_experts_per_tok")

    def mlp(self, layer: int) -> Mlp:
        return Mlp(self.intermediate_size, self.num_local_experts, self.num_experts_per_tok)


def read_config(raw: Mapping[str, Any], context: BuildContext) -> GraniteConfig:
    return (GraniteMoeConfig if raw.get("model_type") == "granitemoe" else GraniteConfig).read(raw, context)
