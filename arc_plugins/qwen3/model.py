from torch import Tensor, nn

from arc.kernels.experts import choose_experts
from arc.layers.attention import Attention
from arc.layers.decoder import Decoder, DecoderLayer
from arc.layers.experts import Experts
from arc.layers.linear import GatedMLP, Linear
from arc_plugins.qwen3.config import Qwen3Config, Qwen3MoeConfig


class Qwen3(Decoder):
    """Llama's decoder, with each query and key head normalised before it is turned."""

    def __init__(self, config: Qwen3Config) -> None:
        super().__init__(config, (_layer(config, index) for index in range(config.num_hidden_layers)))


class SparseMLP(nn.Module):
    def __init__(self, config: Qwen3MoeConfig) -> None:
        super().__init__()
        self.active, self.normalise = config.num_experts_per_tok, config.norm_topk_prob
        self.gate = Linear(config.hidden_size, config.num_experts)
        self.experts = Experts(
            config.num_experts, config.hidden_size, config.moe_intermediate_size, packing=config.packing
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, *choose_experts(self.gate(x), self.active, self.normalise))


def _layer(config: Qwen3Config, index: int) -> DecoderLayer:
    attention = Attention(
        config.hidden_size,
        config.stream(index),
        index,
        config.attention_bias,
        head_norm_eps=config.rms_norm_eps,
        packing=config.packing,
    )
    if isinstance(config, Qwen3MoeConfig) and config.mlp(index).experts > 1:
        return DecoderLayer(config, attention, SparseMLP(config))
    return DecoderLayer(
        config, attention, GatedMLP(config.hidden_size, config.intermediate_size, packing=config.packing)
    )
