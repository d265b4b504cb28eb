from arc.layers.attention import Attention
from arc.layers.decoder import Decoder, DecoderLayer
from arc.layers.linear import GatedMLP
from arc_plugins.qwen3.config import Qwen3Config


class Qwen3(Decoder):
    """Llama's decoder, with each query and key head normalised before it is turned."""

    def __init__(self, config: Qwen3Config) -> None:
        super().__init__(config, (_layer(config, index) for index in range(config.num_hidden_layers)))


def _layer(config: Qwen3Config, index: int) -> DecoderLayer:
    attention = Attention(
        config.hidden_size,
        config.stream(index),
        index,
        config.attention_bias,
        head_norm_eps=config.rms_norm_eps,
    )
    return DecoderLayer(config, attention, GatedMLP(config.hidden_size, config.intermediate_size))
