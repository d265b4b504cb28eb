from arc.plugins.layers import Attention, Decoder, DecoderLayer, GatedMLP
from arc_plugins.smollm3.config import SmolLM3Config


class SmolLM3(Decoder):
    """Llama's decoder, in which some layers have no rotary embedding."""

    def __init__(self, config: SmolLM3Config) -> None:
        super().__init__(config, (_layer(config, index) for index in range(config.num_hidden_layers)))


def _layer(config: SmolLM3Config, index: int) -> DecoderLayer:
    attention = Attention(config.hidden_size, config.stream(index), index, config.attention_bias)
    mlp = GatedMLP(config.hidden_size, config.intermediate_size, config.mlp_bias)
    return DecoderLayer(config, attention, mlp)
