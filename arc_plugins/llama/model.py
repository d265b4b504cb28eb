from arc.plugins.layers import Attention, Decoder, DecoderLayer, GatedMLP
from arc_plugins.llama.config import LlamaConfig


class Llama(Decoder):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config, (_layer(config, index) for index in range(config.num_hidden_layers)))


def _layer(config: LlamaConfig, index: int) -> DecoderLayer:
    attention = Attention(config.hidden_size, config.stream(index), index, config.attention_bias)
    mlp = GatedMLP(config.hidden_size, config.intermediate_size, config.mlp_bias)
    return DecoderLayer(config, attention, mlp)
