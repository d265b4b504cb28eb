from torch import Tensor, nn

from arc.plugins import Mlp
from arc.plugins.kernels import choose_experts
from arc.plugins.layers import Attention, Decoder, DecoderLayer, Experts, GatedMLP, Linear
from arc_plugins.qwen3.config import Qwen3Config, Qwen3MoeConfig


class Qwen3(Decoder):
    """Llama's decoder, with each query and key head normalised before RoPE."""

    def __init__(self, config: Qwen3Config) -> None:
        super().__init__(config, (_layer(config, index) for index in range(config.num_hidden_layers)))


class SparseMLP(nn.Module):
    def __init__(self, config: Qwen3MoeConfig, mlp: Mlp) -> None:
        super().__init__()
        self.active, self.normalise = mlp.active, config.norm_topk_prob
        self.gate = Linear(config.hidden_size, mlp.experts)
        self.experts = Experts(mlp.experts, config.hidden_size, mlp.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, *choose_experts(self.gate(x), self.active, self.normalise))


def _layer(config: Qwen3Config, index: int) -> DecoderLayer:
    hidden, mlp = config.hidden_size, config.mlp(index)
    attention = Attention(hidden, config.stream(index), index, config.attention_bias, config.rms_norm_eps)
    if isinstance(config, Qwen3MoeConfig) and mlp.experts > 1:
        return DecoderLayer(config, attention, SparseMLP(config, mlp))
    return DecoderLayer(config, attention, GatedMLP(hidden, mlp.width))
