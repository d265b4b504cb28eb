from arc.plugins import SlidingConfig
from arc.plugins.layers import Attention, Decoder, DecoderLayer, GatedMLP, SparseMLP
from arc_plugins.qwen3.config import Qwen3MoeConfig


class Qwen3(Decoder):
    """Llama's decoder, with each query and key head normalised before RoPE."""

    def __init__(self, config: SlidingConfig) -> None:
        super().__init__(config, (_layer(config, index) for index in range(config.num_hidden_layers)))


def _layer(config: SlidingConfig, index: int) -> DecoderLayer:
    hidden, mlp = config.hidden_size, config.mlp(index)
    attention = Attention(hidden, config.stream(index), index, config.attention_bias, config.rms_norm_eps)
    if isinstance(config, Qwen3MoeConfig) and mlp.experts > 1:
        return DecoderLayer(config, attention, SparseMLP(hidden, *mlp, normalise=config.norm_topk_prob))
    return DecoderLayer(config, attention, GatedMLP(hidden, mlp.width))
