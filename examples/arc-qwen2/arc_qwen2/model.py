from arc.plugins.layers import Attention, Decoder, DecoderLayer, GatedMLP
from arc_qwen2.config import Qwen2Config


class Qwen2(Decoder):
    def __init__(self, config: Qwen2Config) -> None:
        super().__init__(config, (layer(config, index) for index in range(config.num_hidden_layers)))


def layer(config: Qwen2Config, index: int) -> DecoderLayer:
    attention = Attention(config.hidden_size, config.stream(index), index, bias=True, output_bias=False)
    return DecoderLayer(config, attention, GatedMLP(config.hidden_size, config.intermediate_size))
